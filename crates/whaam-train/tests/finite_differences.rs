//! Every gradient rule, and its own gradient, against central differences in f64.

use whaam_ir::{
    Activation, Binary, Builder, Combine, Composite, DType, Dim, Graph, Op, Reduction, Span,
    Tensor, TensorType, Unary, Val, Window, WindowAxis,
};
use whaam_train::backpropagate;

fn random(rng: &mut fastrand::Rng, shape: &[usize]) -> Tensor {
    let values = (0..shape.iter().product()).map(|_| rng.f64() * 4.0 - 2.0);
    Tensor::from_floats(DType::F64, shape, values).unwrap()
}

/// A randomly weighted sum of all float outputs, so that no two errors can cancel.
fn project<'b>(rng: &mut fastrand::Rng, outputs: &[Val<'b>]) -> Val<'b> {
    let floats = outputs.iter().filter(|output| output.dtype().is_float());
    let terms = floats.map(|&y| {
        let weights = y.builder.constant(random(rng, &y.ty().sizes().unwrap()));
        (y.cast(DType::F64) * weights).sum_to(&[])
    });
    terms.reduce(|sum, term| sum + term).unwrap()
}

fn compare(graph: &Graph, inputs: &[Tensor], name: &str) {
    let analytic = whaam_reference::run(graph, inputs).unwrap();
    let value = graph.sliced(&graph.outputs[..1]);
    for (which, input) in inputs.iter().enumerate() {
        for (element, got) in analytic[which + 1].floats().into_iter().enumerate() {
            let at = |shift: f64| {
                let (mut moved, mut values) = (inputs.to_vec(), input.floats());
                values[element] += shift;
                moved[which] = Tensor::from_floats(DType::F64, input.shape(), values).unwrap();
                whaam_reference::run(&value, &moved).unwrap()[0].floats()[0]
            };
            let want = (at(1e-6) - at(-1e-6)) / 2e-6;
            let close = (got - want).abs() <= 1e-6 * (1.0 + want.abs());
            assert!(close, "{name}: input {which}, element {element}: {got}, expected {want}");
        }
    }
}

fn check(
    name: &str,
    shapes: &[&[usize]],
    function: impl for<'b> Fn(&'b Builder, &[Val<'b>]) -> Vec<Val<'b>>,
) {
    let mut rng = fastrand::Rng::with_seed(7);
    let inputs: Vec<_> = shapes.iter().map(|shape| random(&mut rng, shape)).collect();
    for order in 1..=2 {
        let b = Builder::default();
        let x: Vec<_> = inputs.iter().map(|input| b.input(input.ty())).collect();
        let (mut outputs, mut scalar) = (function(&b, &x), x[0]);
        b.check().unwrap();
        for _ in 0..order {
            scalar = project(&mut rng, &outputs);
            // Bending the result makes the gradient that enters each rule depend on the inputs.
            scalar = scalar + (scalar * 0.1).apply(Unary::Sin);
            let gradients = backpropagate(&b, &[(scalar, b.scalar(DType::F64, 1.0))], &x).unwrap();
            outputs = gradients.iter().zip(&x).map(|(g, x)| g.unwrap_or(x.zeros_like())).collect();
        }
        let graph = b.finish(&[&[scalar], &outputs[..]].concat()).unwrap();
        graph.verify().unwrap();
        compare(&graph, &inputs, &format!("{name}, order {order}"));
    }
}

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

/// Takes 4 x 5 to 2 x 4.
fn window() -> Window {
    vec![
        WindowAxis { size: 3, stride: 2, dilation: 1, pads: whaam_ir::Pads::new(1, 0) },
        WindowAxis { size: 2, stride: 1, dilation: 2, pads: whaam_ir::Pads::new(0, 1) },
    ]
}

#[test]
fn unary_functions() {
    use Unary::*;
    for function in [Neg, Abs, Sign, Floor, Ceil, Round, Exp, Expm1, Sin, Cos, Tanh, Erf] {
        check_op(function, &[&[5]]);
    }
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
    check("Gather", &[&[2, 3, 2]], |b, x| vec![x[0].gather(1, indices(b, &[2, 0, 2, 7], &[2, 2]))]);
    check("ScatterAdd", &[&[3, 2], &[3, 2]], |b, x| {
        vec![b.op(Op::ScatterAdd(0), &[x[0], indices(b, &[1, -1, 1], &[3]), x[1]])]
    });
}

#[test]
fn windows_that_wrap_around() {
    check("DynamicSlice", &[&[3, 2, 4]], |b, x| {
        vec![b.op(
            Op::DynamicSlice { axes: vec![2, 0], sizes: dims(&[3, 2]) },
            &[x[0], indices(b, &[2, 2], &[2])],
        )]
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
    compare(&b.finish(&[y, gradient]).unwrap(), &[input], "Product");
}

#[test]
fn products() {
    check_op(Op::MatMul(None), &[&[2, 3], &[3, 2], &[2, 2]]);
    check_op(Op::MatMul(None), &[&[2, 2, 3], &[3, 2]]);
    check_op(Op::MatMul(None), &[&[2, 1, 3], &[2, 3, 2]]);
    let (x, w, y): (&[usize], &[usize], &[usize]) = (&[1, 2, 4, 5], &[4, 1, 3, 2], &[1, 4, 2, 4]);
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
    // With only the leading outputs in use, the rule applies; with all, the decomposition does.
    for (used, centred) in [(1, true), (3, true), (1, false)] {
        check("LayerNorm", &[&[2, 4], &[4], &[4]], |b, x| {
            b.ops::<3>(Composite::LayerNorm { epsilon: 1e-3.into(), centred }, x)[..used].to_vec()
        });
    }
    check("LayerNorm of one value twice", &[&[4], &[4]], |b, x| {
        b.ops::<3>(
            Composite::LayerNorm { epsilon: 1e-3.into(), centred: true },
            &[x[0], x[1], x[1]],
        )
        .to_vec()
    });
}

#[test]
fn attention_with_shared_heads_and_a_learned_mask() {
    for (heads, guarded) in [(2, false), (1, true)] {
        check(
            "Attention",
            &[&[1, 2, 2, 3], &[1, heads, 3, 3], &[1, heads, 3, 2], &[1, 2, 2, 3]],
            |b, x| {
                vec![b.op(
                    Composite::Attention(whaam_ir::Attention { scale: 0.7.into(), guarded }),
                    x,
                )]
            },
        );
    }
}

#[test]
fn gru() {
    for used in 1..=2 {
        check("Gru", &[&[2, 1, 8], &[6, 2], &[1, 2]], |b, x| {
            b.ops::<2>(Composite::Gru, x)[..used].to_vec()
        });
    }
}

#[test]
fn lstm() {
    for used in 1..=3 {
        check("Lstm", &[&[2, 1, 8], &[8, 2], &[1, 2], &[1, 2]], |b, x| {
            b.ops::<3>(Composite::Lstm, x)[..used].to_vec()
        });
    }
}

#[test]
fn a_branch_that_is_not_taken_lets_no_nan_through() {
    for taken in [0.0, 1.0] {
        check("If", &[&[3], &[3]], |b, x| {
            let branch = |nan: bool| {
                let body = b.region([x[0].ty(), x[1].ty()], |_, x| {
                    Ok(vec![if nan { (x[0] - 9.0).apply(Unary::Sqrt) } else { x[0] * x[1] * x[1] }])
                });
                body.unwrap()
            };
            let branches = vec![branch(taken == 0.0), branch(taken == 1.0)];
            b.node(Op::If, &[b.scalar(DType::Bool, taken), x[0], x[1]], branches)
        });
    }
}

#[test]
fn loops_and_fused_groups() {
    for count in [0, 3] {
        check("Loop", &[&[2], &[3, 2]], |b, x| {
            let counter = TensorType::new(DType::I64, []);
            let body = b.region([counter, x[0].ty(), x[0].ty(), x[1].ty()], |_, v| {
                let next = (v[1] * v[3].gather(0, v[0])).apply(Unary::Tanh);
                Ok(vec![next, v[2] + next * v[2], next * next])
            });
            let inputs = [x[0], b.full(&x[0].ty(), 1.0), x[1]];
            b.node(Op::Loop { count: count.into(), carried: 2 }, &inputs, vec![body.unwrap()])
        });
    }
    check("Fused", &[&[3]], |b, x| {
        let body = b.region([x[0].ty(), x[0].ty()], |_, x| Ok(vec![x[0] * x[1].apply(Unary::Exp)]));
        b.node(Op::Fused, &[x[0], x[0]], vec![body.unwrap()])
    });
}
