//! Hands an activation to the matmul just before it, so that cuBLASLt applies it before it stores.
//!
//! The library has ReLU, and GELU in its form with tanh. It computes that tanh roughly, so only results
//! in bf16 use it.

use whaam_compile::KernelInfo;
use whaam_compile::bind::View;
use whaam_ir::{Activation, Binary, Composite, DType, Node, Op};

use super::Binder;
use super::matmul::ROW_ALIGNMENT;
use crate::plan::{Addend, Address, Epilogue, MatMul, Matrices, Work};

/// A node that does nothing but `activation(x)` or `activation(x + y)`, and perhaps rounds the result.
pub(super) struct ActivatedSum {
    pub activation: Activation,
    /// The positions of the one or two terms among the node's inputs.
    pub terms: Vec<usize>,
}

impl ActivatedSum {
    pub fn of(node: &Node) -> Option<Self> {
        if let Op::Composite(Composite::Activation(activation)) = node.op {
            return Some(Self { activation, terms: vec![0] });
        }
        let Op::Fused = node.op else { return None };
        let group = node.regions.first()?;
        let &[output] = &group.outputs[..] else { return None };

        let mut last = group.producer(output)?;
        if last.op == Op::Cast(DType::BF16) {
            last = group.producer(last.inputs[0])?;
        }
        let Op::Composite(Composite::Activation(activation)) = last.op else { return None };
        let terms = match group.producer(last.inputs[0]) {
            None => &last.inputs,
            Some(sum) if sum.op == Op::Binary(Binary::Add) => &sum.inputs,
            Some(_) => return None,
        };
        let position_of = |term| group.inputs.iter().position(|input| input == term);
        let terms: Vec<usize> = terms.iter().map(position_of).collect::<Option<_>>()?;
        // In `x + x` the convolution's result would be its own residual.
        let are_distinct = terms.len() == 1 || terms[0] != terms[1];
        are_distinct.then_some(Self { activation, terms })
    }
}

/// If the last kernel can do the current node's work, makes it do so, and returns where the result is.
pub(super) fn take_over(binder: &mut Binder<'_>) -> Option<View> {
    let ActivatedSum { activation, terms } = ActivatedSum::of(binder.node)?;
    if terms != [0] {
        return None;
    }
    let input = binder.input(0);
    let order = input.order();
    let dtype = binder.graph.ty(binder.node.outputs[0]).dtype;
    if !binder.options.fuse_epilogues || input.dtype != dtype || !input.is_dense_in(&order) {
        return None;
    }
    let is_in_place = binder.overwritable(0, 0, &order).is_some();
    let has_safe_relu = binder.device.relu_keeps_nan_in == Some(dtype);
    let matmul = last_matmul(binder, &input)?;

    let mut output = input.clone();
    match activation {
        Activation::Relu if is_in_place && has_safe_relu && matmul.left.dtype == dtype => {
            matmul.epilogue = Some(Epilogue::Relu);
        }
        Activation::GeluTanh if dtype == DType::BF16 && is_in_place => {
            matmul.epilogue = Some(Epilogue::Gelu { saved_input: None });
        }
        // The backward pass needs the activation's input, which stays where it was going.
        Activation::GeluTanh
            if dtype == DType::BF16 && !matches!(matmul.addend, Addend::Matrices(_)) =>
        {
            output = binder.allocate(dtype, &input.shape, &order);
            let matmul = last_matmul(binder, &input)?;
            matmul.epilogue = Some(Epilogue::Gelu { saved_input: Some(matmul.result) });
            matmul.result = Matrices { start: Address::of(&output), ..matmul.result };
        }
        _ => return None,
    }

    let node = binder.node;
    let step = binder.extend_last_kernel(None);
    step.info.name += &format!("+{activation:?}");
    step.info.absorb(KernelInfo::new("", node));
    Some(output)
}

/// The last kernel, if it is a matmul whose result is just the elements of `view`, and if it has the
/// form for which the library has epilogues.
fn last_matmul<'b>(binder: &'b mut Binder<'_>, view: &View) -> Option<&'b mut MatMul> {
    let Work::MatMul(matmul) = &mut binder.extend_last_kernel(None).kernel else { return None };
    let result = matmul.result;
    let is_view = result.start == Address::of(view)
        && result.row_stride == result.stored_columns
        && result.stored_rows * result.stored_columns == view.count();
    let operands = [matmul.left, matmul.right, result];
    let is_aligned = operands.iter().all(|matrices| matrices.is_aligned_to(ROW_ALIGNMENT));
    let is_plain = matmul.batches == 1 && matmul.epilogue.is_none();
    (is_view && is_aligned && is_plain).then_some(matmul)
}
