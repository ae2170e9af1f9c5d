//! Checks every gradient rule against central differences in f64.
//!
//! Each case is a small function of random inputs. Its gradient is checked, and then the gradient of
//! that gradient, which covers the ops that the rules themselves emit.

use fastrand::Rng;
use whaam_ir::mask::{Dropout, Mask};
use whaam_ir::{
    Activation, Attention, Binary, Builder, Combine, Composite, DType, Dim, Graph, Op, Pads,
    Reduction, Span, Tensor, TensorType, Unary, Val, Window, WindowAxis,
};
use whaam_train::backpropagate;

/// How far an input is moved each way.
const STEP: f64 = 1e-6;
const TOLERANCE: f64 = 1e-6;

/// Numbers from -2 to 2.
fn random(rng: &mut Rng, shape: &[usize]) -> Tensor {
    let values = (0..shape.iter().product()).map(|_| rng.f64() * 4.0 - 2.0);
    Tensor::from_floats(DType::F64, shape, values).unwrap()
}

/// A randomly weighted sum of all float outputs, so that no two errors can cancel.
fn random_projection<'b>(rng: &mut Rng, outputs: &[Val<'b>]) -> Val<'b> {
    let mut terms = Vec::new();
    for output in outputs.iter().filter(|output| output.dtype().is_float()) {
        let weights = output.builder.constant(random(rng, &output.ty().sizes().unwrap()));
        terms.push((output.cast(DType::F64) * weights).sum_to(&[]));
    }
    terms.into_iter().reduce(|sum, term| sum + term).unwrap()
}

/// The gradient of `scalar` for each of `inputs`.
fn gradients<'b>(scalar: Val<'b>, inputs: &[Val<'b>]) -> Vec<Val<'b>> {
    let b = scalar.builder;
    let found = backpropagate(b, &[(scalar, b.scalar(DType::F64, 1.0))], inputs).unwrap();
    found.iter().zip(inputs).map(|(gradient, x)| gradient.unwrap_or(x.zeros_like())).collect()
}

/// The slope of the scalar `function` along one `element` of the input at `position`.
fn central_difference(function: &Graph, inputs: &[Tensor], position: usize, element: usize) -> f64 {
    let value_at = |shift: f64| {
        let mut values = inputs[position].floats();
        values[element] += shift;
        let mut moved = inputs.to_vec();
        moved[position] =
            Tensor::from_floats(DType::F64, inputs[position].shape(), values).unwrap();
        whaam_reference::run(function, &moved).unwrap()[0].floats()[0]
    };
    (value_at(STEP) - value_at(-STEP)) / (2.0 * STEP)
}

/// `graph` gives a scalar, followed by what should be its gradient for each input.
fn assert_gradients_match(graph: &Graph, inputs: &[Tensor], name: &str) {
    let outputs = whaam_reference::run(graph, inputs).unwrap();
    assert_eq!(outputs.len(), 1 + inputs.len());
    let function = graph.sliced(&graph.outputs[..1]);
    for (position, gradient) in outputs[1..].iter().enumerate() {
        for (element, found) in gradient.floats().into_iter().enumerate() {
            let expected = central_difference(&function, inputs, position, element);
            assert!(
                (found - expected).abs() <= TOLERANCE * (1.0 + expected.abs()),
                "{name}: input {position}, element {element}: {found}, expected {expected}"
            );
        }
    }
}

/// Checks the first and the second derivatives of `function`, on inputs of these `shapes`.
fn check(
    name: &str,
    shapes: &[&[usize]],
    function: impl for<'b> Fn(&'b Builder, &[Val<'b>]) -> Vec<Val<'b>>,
) {
    let mut rng = Rng::with_seed(7);
    let tensors: Vec<_> = shapes.iter().map(|shape| random(&mut rng, shape)).collect();
    for order in 1..=2 {
        let b = Builder::default();
        let inputs: Vec<_> = tensors.iter().map(|tensor| b.input(tensor.ty())).collect();
        let mut outputs = function(&b, &inputs);
        b.check().unwrap();

        // Each round differentiates a scalar that is made from the outputs of the round before.
        let mut scalar_and_gradients = Vec::new();
        for _ in 0..order {
            let projection = random_projection(&mut rng, &outputs);
            // Bending the result makes the gradient that enters each rule depend on the inputs.
            let scalar = projection + (projection * 0.1).apply(Unary::Sin);
            outputs = gradients(scalar, &inputs);
            scalar_and_gradients = [&[scalar], &outputs[..]].concat();
        }

        let graph = b.finish(&scalar_and_gradients).unwrap();
        graph.verify().unwrap();
        assert_gradients_match(&graph, &tensors, &format!("{name}, order {order}"));
    }
}

/// [`check`] for a single op.
fn check_op(op: impl Into<Op>, shapes: &[&[usize]]) {
    let op = op.into();
    check(&format!("{op:?}"), shapes, |b, x| b.node(op.clone(), x, Vec::new()));
}

fn dims(shape: &[usize]) -> Vec<Dim> {
    shape.iter().map(|&len| len.into()).collect()
}

fn indices<'b>(b: &'b Builder, values: &[i64], shape: &[usize]) -> Val<'b> {
    b.constant(Tensor::new(values, shape).unwrap())
}

/// A window with a stride, a dilation and uneven padding. It takes an image of 4 x 5 to 2 x 4.
fn window() -> Window {
    vec![
        WindowAxis { size: 3, stride: 2, dilation: 1, pads: Pads::new(1, 0) },
        WindowAxis { size: 2, stride: 1, dilation: 2, pads: Pads::new(0, 1) },
    ]
}

#[test]
fn unary_functions() {
    use Unary::*;
    for function in [Neg, Abs, Sign, Floor, Ceil, Round, Exp, Expm1, Sin, Cos, Tanh, Erf] {
        check_op(function, &[&[5]]);
    }
    // The shift makes the input positive.
    for function in [Sqrt, Log, Log1p] {
        check(&format!("{function:?}"), &[&[5]], |_, x| vec![(x[0] + 2.5).apply(function)]);
    }
}

#[test]
fn binary_functions_with_broadcasts() {
    use Binary::*;
    for function in [Add, Sub, Mul, Div, Rem, Pow, Min, Max] {
        check(&format!("{function:?}"), &[&[2, 1, 3], &[2, 1]], |_, x| {
            vec![(x[0] + 2.5).binary(function, x[1] + 2.5)]
        });
    }
    check("Max of a tie", &[&[3]], |_, x| vec![x[0].max(x[0]), x[0].min(x[0])]);
    check("Select", &[&[2, 3], &[3]], |_, x| vec![x[0].greater(0.0).select(x[0] * x[0], x[1])]);
    check("Cast", &[&[3]], |_, x| vec![x[0].apply(Op::Cast(DType::F64))]);
    check("Assert", &[&[3]], |b, x| {
        vec![b.op(Op::Assert { diverged: false, message: String::new() }, &[x[0], x[0].less(9.0)])]
    });
}

#[test]
fn views_and_movement() {
    let span = Span { axis: 1, start: 4.into(), len: 2.into(), step: -3 };
    check_op(Op::Reshape(dims(&[3, 2])), &[&[2, 3]]);
    check_op(Op::Permute(vec![2, 0, 1]), &[&[2, 3, 2]]);
    check_op(Op::Broadcast(dims(&[2, 3, 2])), &[&[3, 1]]);
    check_op(Op::SumTo(dims(&[3, 1])), &[&[2, 3, 2]]);
    check_op(Op::Slice(span), &[&[2, 5]]);
    check_op(Op::UpdateSlice(span, Combine::Add), &[&[2, 5], &[2, 2]]);
    check_op(Op::UpdateSlice(span, Combine::Replace), &[&[2, 5], &[2, 2]]);
    check_op(Op::Concat(1), &[&[2, 1], &[2, 0], &[2, 3]]);
    check_op(Op::Unfold { window: window(), fill: 0.5.into() }, &[&[1, 2, 4, 5]]);
    check_op(Op::Fold { window: window(), shape: dims(&[1, 1, 4, 5]) }, &[&[1, 1, 6, 2, 4]]);
    // The indices 7 and -1 are out of range, and so stand for no row.
    check("Gather", &[&[2, 3, 2]], |b, x| vec![x[0].gather(1, indices(b, &[2, 0, 2, 7], &[2, 2]))]);
    check("ScatterAdd", &[&[3, 2], &[3, 2]], |b, x| {
        vec![b.op(Op::ScatterAdd(0), &[x[0], indices(b, &[1, -1, 1], &[3]), x[1]])]
    });
}

#[test]
fn windows_that_wrap_around() {
    check("DynamicSlice", &[&[3, 2, 4]], |b, x| {
        let op = Op::DynamicSlice { axes: vec![2, 0], sizes: dims(&[3, 2]) };
        vec![b.op(op, &[x[0], indices(b, &[2, 2], &[2])])]
    });
    for combine in [Combine::Add, Combine::Replace] {
        check("DynamicUpdate", &[&[3, 2, 4], &[2, 2, 3]], |b, x| {
            let op = Op::DynamicUpdate { axes: vec![2, 0], combine, overlaps: true };
            vec![b.op(op, &[x[0], indices(b, &[2, 2], &[2]), x[1]])]
        });
    }
}

#[test]
fn reductions() {
    for reduction in [Reduction::Sum, Reduction::Max, Reduction::Min, Reduction::Product] {
        check_op(Op::Reduce(reduction, vec![0, 2]), &[&[2, 3, 2]]);
    }
    check_op(Op::CumSum(1), &[&[2, 4]]);
}

#[test]
fn a_product_with_zeros_has_a_gradient() {
    let b = Builder::default();
    let input = Tensor::new(&[0.0, 2.0, 3.0, 0.0, 0.0, 5.0], &[2, 3]).unwrap();
    let x = b.input(input.ty());
    let y = x.reduce(Reduction::Product, &[1]).sum_to(&[]);
    let gradient = backpropagate(&b, &[(y, b.scalar(DType::F64, 1.0))], &[x]).unwrap()[0].unwrap();
    assert_gradients_match(&b.finish(&[y, gradient]).unwrap(), &[input], "Product");
}

#[test]
fn matmuls_and_convolutions() {
    check_op(Op::MatMul(None), &[&[2, 3], &[3, 2], &[2, 2]]);
    check_op(Op::MatMul(None), &[&[2, 2, 3], &[3, 2]]);
    check_op(Op::MatMul(None), &[&[2, 1, 3], &[2, 3, 2]]);

    let x: &[usize] = &[1, 2, 4, 5];
    let w: &[usize] = &[4, 1, 3, 2];
    let y: &[usize] = &[1, 4, 2, 4];
    check_op(Op::Conv { window: window(), groups: 2 }, &[x, w, y]);
    check_op(Op::ConvInputGrad { window: window(), groups: 2, shape: dims(x) }, &[y, w, x]);
    check_op(Op::ConvWeightGrad { window: window(), groups: 2 }, &[x, y]);
}

#[test]
fn composites() {
    use Activation::*;
    for function in [Relu, Clamp((-1.0).into(), 1.0.into()), Sigmoid, Silu, Gelu, GeluTanh] {
        check_op(function, &[&[8]]);
    }
    check_op(Composite::Softmax, &[&[2, 4]]);
    check_op(Composite::GuardedSoftmax, &[&[2, 4]]);
    check_op(Composite::LogSoftmax, &[&[2, 4]]);
    check_op(Composite::MaxPool(window()), &[&[1, 2, 4, 5]]);
    check("CrossEntropy", &[&[3, 4]], |b, x| {
        vec![b.op(Composite::CrossEntropy, &[x[0], indices(b, &[3, -100, 0], &[3, 1])])]
    });
}

#[test]
fn layer_norm() {
    let op = |centred| Composite::LayerNorm { epsilon: 1e-3.into(), centred };
    let shapes: &[&[usize]] = &[&[2, 4], &[4], &[4]];

    // With only the first output in use, the rule applies; with all, the decomposition does.
    check("LayerNorm", shapes, |b, x| vec![b.op(op(true), x)]);
    check("LayerNorm with its statistics", shapes, |b, x| b.ops::<3>(op(true), x).to_vec());
    check("RMSNorm", shapes, |b, x| vec![b.op(op(false), x)]);
    check("LayerNorm of one value twice", &[&[4], &[4]], |b, x| {
        b.ops::<3>(op(true), &[x[0], x[1], x[1]]).to_vec()
    });
}

#[test]
fn attention_with_shared_heads_and_a_learned_mask() {
    for (kv_heads, guarded) in [(2, false), (1, true)] {
        let query = [1, 2, 2, 3];
        let key = [1, kv_heads, 3, 3];
        let value = [1, kv_heads, 3, 2];
        let mask = [1, 2, 2, 3];
        check("Attention", &[&query, &key, &value, &mask], |b, x| {
            vec![b.op(Composite::Attention(Attention::new(0.7, guarded)), x)]
        });
    }
}

#[test]
fn attention_with_a_learned_zoned_mask() {
    let shapes: [&[usize]; 4] = [&[1, 1, 3, 2], &[1, 1, 4, 2], &[1, 1, 4, 2], &[1, 1, 4, 4]];
    check("zoned Attention", &shapes, |b, x| {
        let &[query, key, value, bias] = x else { unreachable!() };
        let queries = b.positions(&query.shape(), 2).unsqueeze(0).unsqueeze(0);
        let boundaries = b.concat(&[queries + 1.0, 2.0 - queries], 3);
        let is_kept = b.positions(&bias.shape(), 2).less(3.0);
        let keep = is_kept.cast(DType::F64).broadcast(&bias.shape());
        let mask = Mask { keep: Some(keep), boundaries: Some(boundaries), ..Mask::added(bias) };
        vec![Attention::new(0.7, false).apply([query, key, value], mask)]
    });
}

#[test]
fn attention_with_dropout() {
    let shapes: [&[usize]; 4] = [&[1, 1, 3, 2], &[1, 1, 4, 2], &[1, 1, 4, 2], &[1, 1, 3, 4]];
    check("Attention with dropout", &shapes, |b, x| {
        let &[query, key, value, bias] = x else { unreachable!() };
        let per_query = query.shape_with(3, 1);
        let dropout = Dropout {
            key: b.filled(DType::I64, &per_query, 5.0),
            first_counter: (b.positions(&per_query, 2) * 4.0).broadcast(&per_query),
            ratio: b.filled(DType::F64, &per_query, 0.4),
        };
        let mask = Mask { dropout: Some(dropout), ..Mask::added(bias) };
        vec![Attention::new(0.7, false).apply([query, key, value], mask)]
    });
}

#[test]
fn rotary_embedding() {
    let shape: &[usize] = &[1, 2, 1, 4];
    for transposed in [false, true] {
        check_op(Composite::Rotary(whaam_ir::Rotary { transposed }), &[shape; 3]);
    }
}

#[test]
fn gru() {
    for used_outputs in 1..=2 {
        check("Gru", &[&[2, 1, 8], &[6, 2], &[1, 2]], |b, x| {
            b.ops::<2>(Composite::Gru, x)[..used_outputs].to_vec()
        });
    }
}

#[test]
fn lstm() {
    for used_outputs in 1..=3 {
        check("Lstm", &[&[2, 1, 8], &[8, 2], &[1, 2], &[1, 2]], |b, x| {
            b.ops::<3>(Composite::Lstm, x)[..used_outputs].to_vec()
        });
    }
}

#[test]
fn a_branch_that_is_not_taken_lets_no_nan_through() {
    for condition in [false, true] {
        check("If", &[&[3], &[3]], |b, x| {
            let types = [x[0].ty(), x[1].ty()];
            let taken = b.region(types.clone(), |_, x| Ok(vec![x[0] * x[1] * x[1]])).unwrap();
            let all_nan =
                b.region(types, |_, x| Ok(vec![(x[0] - 9.0).apply(Unary::Sqrt)])).unwrap();
            let branches = if condition { vec![taken, all_nan] } else { vec![all_nan, taken] };
            b.node(Op::If, &[b.scalar(DType::Bool, f64::from(condition)), x[0], x[1]], branches)
        });
    }
}

#[test]
fn loops() {
    for count in [0, 3] {
        check("Loop", &[&[2], &[3, 2]], |b, x| {
            let types = [TensorType::new(DType::I64, []), x[0].ty(), x[0].ty(), x[1].ty()];
            let body = b.region(types, |_, arguments| {
                let &[iteration, state, total, layers] = arguments else { unreachable!() };
                let next = (state * layers.gather(0, iteration)).apply(Unary::Tanh);
                Ok(vec![next, total + next * total, next * next])
            });
            // The second carried value starts as a constant, and only later depends on the inputs.
            let inputs = [x[0], b.full(&x[0].ty(), 1.0), x[1]];
            b.node(Op::Loop { count: count.into(), carried: 2 }, &inputs, vec![body.unwrap()])
        });
    }
}

#[test]
fn a_fused_group_that_gets_one_value_twice() {
    check("Fused", &[&[3]], |b, x| {
        let body = b.region([x[0].ty(), x[0].ty()], |_, x| Ok(vec![x[0] * x[1].apply(Unary::Exp)]));
        b.node(Op::Fused, &[x[0], x[0]], vec![body.unwrap()])
    });
}
