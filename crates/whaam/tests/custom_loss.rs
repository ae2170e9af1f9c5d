//! Custom losses and Jacobians through the crate's own interface.

use whaam::{Builder, Call, DType, Dimension, Grad, Model, SGD, Session, Tensor, Trainer, Value};

const PIXELS: usize = 64;
const CLASSES: usize = 10;

fn digits() -> whaam::Result<Model> {
    Model::load(concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/digits/model.onnx"))
}

/// Two pictures, whose pixels count from 0 to 127.
fn pictures() -> whaam::Result<Tensor> {
    let values: Vec<_> = (0..2 * PIXELS).map(|value| value as f32).collect();
    Tensor::new(&values, &[2, PIXELS])
}

/// The value on the pictures of the loss that `build` makes from them.
fn evaluate(build: impl FnOnce(&mut Builder, &Model, &Value) -> Value) -> whaam::Result<f64> {
    let model = digits()?;
    let mut b = Builder::new();
    let x = b.input("x", DType::F32, &[Dimension::Named("n".into()), Dimension::Fixed(PIXELS)]);
    let value = build(&mut b, &model, &x);
    let total = b.sum(&value, &[]);
    // The biases start at zero, and give the trainer something to train.
    let bias = b.parameter("head.bias");
    let zero = b.sum(&bias, &[]);
    let loss = b.op("Add", &[&total, &zero], &[]);
    let trainer = Trainer::new(&model, b.finish(&loss), SGD::new())?;
    Ok(trainer.evaluate(&[("x", pictures()?.view())])?.loss)
}

#[test]
fn slices_comparisons_and_reductions() -> whaam::Result<()> {
    assert_eq!(evaluate(|b, _, x| b.index(x, 1, -1))?, 63.0 + 127.0);
    assert_eq!(evaluate(|b, _, x| b.slice(x, 1, 1..3))?, 1.0 + 2.0 + 65.0 + 66.0);
    assert_eq!(evaluate(|b, _, x| b.slice(x, -1, -2..=-1))?, 62.0 + 63.0 + 126.0 + 127.0);
    let row_means = evaluate(|b, _, x| {
        let rows = b.reshape(x, &[-1, 32]);
        b.mean(&rows, &[1])
    });
    assert_eq!(row_means?, 15.5 + 47.5 + 79.5 + 111.5);
    let count_below_mean = evaluate(|b, _, x| {
        let mean = b.mean(x, &[]);
        b.op("Less", &[x, &mean], &[])
    });
    assert_eq!(count_below_mean?, 64.0);
    Ok(())
}

#[test]
fn a_gradient_for_the_last_layers_input_is_its_weight() -> whaam::Result<()> {
    let weights = Trainer::new(&digits()?, "logits", SGD::new())?.weights_with_buffers()?;
    let weight: &[f32] = weights["head.weight"].as_slice()?;
    let first_row: f32 = weight[..weight.len() / CLASSES].iter().sum();

    let slopes = evaluate(|b, model, x| {
        let call = Call::new().input("pixels", x).outputs(["logits", "features"]);
        let tensors = b.call_with(model, call);
        let first_class = b.index(&tensors["logits"], 1, 0);
        b.grad(&first_class, &tensors["features"])
    })?;
    assert!((slopes - 2.0 * f64::from(first_row)).abs() < 1e-4);

    let model = whaam::jacobian(&digits()?, &Grad::new("logits", ["features"]))?;
    let outputs = Session::new(&model)?.run(&[("pixels", pictures()?.view())])?;
    assert_eq!(outputs["jacobian/features"].as_slice::<f32>()?, weight.repeat(2));
    Ok(())
}
