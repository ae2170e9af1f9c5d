//! The passes for a device that generates its kernels. Each test checks which ops share a kernel, and
//! that the rewritten graph gives the reference's results.

mod support;

use support::only;
use whaam_compile::bind::group_name;
use whaam_compile::{KernelSet, MemoryStrategy};
use whaam_ir::{
    Builder, Combine, Composite, DType, Dim, Graph, Node, Op, Pads, Span, Tensor, Val, WindowAxis,
};

struct Generator;

impl KernelSet for Generator {
    fn has_kernel(&self, _: &Graph, _: &Node) -> bool {
        true
    }

    fn generates_kernels(&self) -> bool {
        true
    }
}

/// Runs `pass` on `formula` of one input of `shape`, and names the kernels of the result.
fn kernels(
    pass: &str,
    shape: &[usize],
    formula: impl for<'b> Fn(&'b Builder, Val<'b>) -> Vec<Val<'b>>,
) -> Vec<String> {
    // Small whole numbers have exact sums in any order.
    let numbers = (0..shape.iter().product()).map(|position: usize| (position * 7 % 11) as f64);
    let x = Tensor::from_floats(DType::F32, shape, numbers).unwrap();
    let builder = Builder::default();
    let graph = builder.finish(&formula(&builder, builder.input(x.ty()))).unwrap();
    let lowered = only(&[pass]).lower(&graph, &Generator, &MemoryStrategy::default(), 1).unwrap();

    let inputs = [x];
    let expected = whaam_reference::run(&graph, &inputs).unwrap();
    assert_eq!(whaam_reference::run(&lowered, &inputs).unwrap(), expected);
    let name = |node: &Node| match node.op {
        Op::Fused => group_name(&node.regions[0]),
        _ => node.op.name().to_string(),
    };
    let computes = |node: &&Node| !node.op.is_view() && !node.inputs.is_empty();
    lowered.nodes().iter().filter(computes).map(name).collect()
}

#[test]
fn a_norm_and_a_sum_of_columns_join_their_producer() {
    let found = kernels("merge-groups", &[4, 4], |builder, x| {
        let scale = x.narrow(0, 0, 1).reshape(&[4.into()]);
        let sum = x.matmul(x) + x;
        let norm = Composite::LayerNorm { epsilon: 1e-5.into(), centred: true };
        vec![builder.op(norm, &[sum, scale, scale]), sum.sum_to(&scale.shape())]
    });
    assert_eq!(found, ["MatMul", "Add+LayerNorm+SumTo"]);
}

#[test]
fn groups_that_load_one_tensor_merge_unless_one_needs_the_other_first() {
    let found = kernels("merge-groups", &[4, 4], |_, x| {
        let square = x.matmul(x);
        let negated = -square;
        let scaled = square * x;
        vec![scaled, negated.matmul(x) + negated, negated.transpose() - negated]
    });
    assert_eq!(found, ["MatMul", "Neg+Mul", "MatMul", "Add", "Sub"]);
}

#[test]
fn a_bias_is_summed_before_the_gradient_of_its_pool() {
    let found = |target: [usize; 2]| {
        kernels("pooled-sums", &[2, 3, 9], |builder, x| {
            let window =
                vec![WindowAxis { size: 3, stride: 2, dilation: 1, pads: Pads::new(1, 1) }];
            let [y, taps] = builder.ops(Composite::MaxPool(window.clone()), &[x]);
            let dx = builder.op(Composite::MaxPoolGrad { window, shape: x.shape() }, &[taps, y]);
            vec![dx.sum_to(&target.map(Dim::from))]
        })
    };
    assert_eq!(found([3, 1]), ["MaxPool", "SumTo"]);
    assert_eq!(found([1, 9]), ["MaxPool", "MaxPoolGrad", "SumTo"]);
}

#[test]
fn parts_that_cover_a_tensor_are_concatenated() {
    let found = |second_start: usize| {
        kernels("concat-parts", &[2, 6], |_, x| {
            let part = x.narrow(1, 1, 3);
            let first = x.zeros_like().update_slice(Span::new(1, 3, 3), Combine::Replace, part);
            vec![first.update_slice(Span::new(1, second_start, 3), Combine::Add, part.flip(0))]
        })
    };
    assert_eq!(found(0), ["Concat"]);
    assert_eq!(found(1), ["UpdateSlice", "UpdateSlice"]);
}
