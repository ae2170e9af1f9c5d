//! Hands an activation to the matmul just before it, so that cuBLASLt applies it before it stores.
//!
//! The library has ReLU, and GELU in its form with tanh. It computes that tanh roughly, so only results
//! in bf16 use it.

use whaam_compile::KernelInfo;
use whaam_compile::bind::View;
use whaam_ir::{Activation, Composite, DType, Graph, Op};

use super::Binder;
use super::matmul::ROW_ALIGNMENT;
use crate::plan::{Addend, Address, Epilogue, MatMul, Matrices, Work};

/// If the last kernel can compute `group`, makes it do so, and returns where the result is.
pub(super) fn take_over(binder: &mut Binder<'_>, group: &Graph) -> Option<View> {
    let activation = sole_activation(group)?;
    let input = binder.input(0);
    let order = input.order();
    let dtype = group.ty(group.outputs[0]).dtype;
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

/// The activation that `group` applies to its one input, if it does nothing else but round the result.
fn sole_activation(group: &Graph) -> Option<Activation> {
    let (first, rest) = group.nodes().split_first()?;
    let Op::Composite(Composite::Activation(activation)) = first.op else { return None };
    let only_rounds = rest.iter().all(|node| node.op == Op::Cast(DType::BF16));
    (only_rounds && group.outputs.len() == 1).then_some(activation)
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
