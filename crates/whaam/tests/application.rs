//! The crate as an application uses it.

use std::ops::ControlFlow;

use whaam::{
    AdamW, CrossEntropy, Data, ErrorKind, Fit, LoRA, Model, Options, Result, Session, Tensor,
    TensorView, Trainer,
};

const DIGITS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/digits");

fn model() -> Result<Model> {
    Model::load(format!("{DIGITS}/model.onnx"))
}

fn trainer(options: &Options) -> Result<Trainer> {
    Trainer::with_options(&model()?, CrossEntropy::new("logits"), AdamW::new(), options)
}

fn pixels(rows: usize) -> Result<Tensor> {
    let values = Vec::from_iter((0..rows * 64).map(|at| (at * rows % 17) as f32));
    Tensor::new(&values, &[rows, 64])
}

fn step(trainer: &mut Trainer, labels: [i64; 2]) -> Result<f64> {
    let pixels = pixels(2)?;
    let batch = [("pixels", pixels.view()), ("labels", TensorView::new(&labels, &[2])?)];
    Ok(trainer.step(&batch)?.loss)
}

#[test]
fn eight_threads_share_a_session() -> Result<()> {
    let run = |session: &Session, rows| session.run(&[("pixels", pixels(rows)?.view())]);
    let shared = Session::new(&model()?)?;
    let alone = Session::new(&model()?)?;
    let run_all = |session| (1..12).map(|rows| run(session, rows)).collect::<Result<Vec<_>>>();
    let expected = run_all(&alone)?;
    std::thread::scope(|scope| {
        for thread in [(); 8].map(|()| scope.spawn(|| run_all(&shared))) {
            assert_eq!(thread.join().unwrap().unwrap(), expected);
        }
    });
    Ok(())
}

#[test]
fn a_failed_step_leaves_the_whole_state_as_it_was() -> Result<()> {
    let mut trainer = trainer(&Options::new())?;
    step(&mut trainer, [1, 2])?;
    let before = trainer.checkpoint_bytes()?;
    assert_eq!(step(&mut trainer, [1, 10]).unwrap_err().kind(), ErrorKind::Input);
    assert!(trainer.checkpoint_bytes()? == before);
    Ok(())
}

#[test]
fn a_checkpoint_in_memory_goes_on_in_another_thread() -> Result<()> {
    let mut first = trainer(&Options::new())?;
    let mut second = trainer(&Options::new())?;
    step(&mut first, [1, 2])?;
    second.load_checkpoint_bytes(&first.checkpoint_bytes()?)?;
    let moved = std::thread::spawn(move || step(&mut second, [3, 4]).and(second.weights()));
    step(&mut first, [3, 4])?;
    assert_eq!(moved.join().unwrap()?, first.weights()?);
    Ok(())
}

#[test]
fn an_adapter_in_memory_restores_what_was_learnt() -> Result<()> {
    let options = Options::new().lora(LoRA::new(2).target("head.*"));
    let mut first = trainer(&options)?;
    let mut second = trainer(&options)?;
    step(&mut first, [1, 2])?;
    assert_ne!(first.weights()?, second.weights()?);
    second.load_adapter_bytes(&first.adapter_bytes()?)?;
    assert_eq!(first.weights()?, second.weights()?);
    Ok(())
}

#[test]
fn a_callback_stops_a_run() -> Result<()> {
    let data = Data::from_path(format!("{DIGITS}/test.csv"));
    let mut seen = Vec::new();
    let history = trainer(&Options::new())?.fit_with(&data, &Fit::new(), |progress| {
        seen.push(progress.step);
        if progress.step < 2 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    assert_eq!((seen, history.len()), (vec![1, 2], 1));
    Ok(())
}

#[test]
fn strings_must_fit_their_shape() -> Result<()> {
    assert_eq!(Tensor::from_strings(["a", "bc"], &[2])?.strings()?, ["a", "bc"]);
    assert!(Tensor::from_strings(["a"], &[2]).is_err());
    Ok(())
}
