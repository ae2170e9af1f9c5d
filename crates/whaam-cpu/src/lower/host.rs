//! Nodes that have no kernel here. A host op brings its function along, and any other node runs in the
//! reference interpreter. Both get row-major operands.

use whaam_compile::KernelInfo;
use whaam_compile::bind::{DenseOperands, View};
use whaam_ir::{HostOp, Tensor, TensorView};

use super::Binder;
use super::emit::{Emit, push_kernel};
use crate::plan::Kernel;
use crate::view::InMemory;

/// Lowers a host op that works on the plan's buffers without copies, as a collective does.
pub(super) fn call_directly(binder: &mut Binder<'_>, op: &HostOp) -> Vec<View> {
    let function = op.direct.clone().expect("the op has a direct function");
    let DenseOperands { inputs, outputs } = binder.dense_operands();
    let output_slots: Vec<_> = outputs.iter().map(View::slot).collect();

    binder.emit(&op.name, move |frame, _| {
        let mut operands = Vec::with_capacity(inputs.len());
        for view in &inputs {
            let operand = TensorView::from_bytes(view.dtype, &view.shape, frame.read(view.slot()));
            operands.push(operand.expect("a dense view has the size of its shape"));
        }
        let mut results: Vec<_> = output_slots.iter().map(|&slot| frame.write(slot)).collect();
        function(&operands, &mut results);
    });
    outputs
}

/// Runs the current node in the reference interpreter, on copies of its operands.
pub(super) fn interpret(binder: &mut Binder<'_>) -> Vec<View> {
    let node = binder.node.clone();
    let info = KernelInfo::reference(&node);
    let DenseOperands { inputs, outputs } = binder.dense_operands();
    let output_slots: Vec<_> = outputs.iter().map(View::slot).collect();

    let kernel: Kernel = Box::new(move |frame, _| {
        let mut operands = Vec::with_capacity(inputs.len());
        for view in &inputs {
            operands.push(Tensor::from_bytes(view.dtype, &view.shape, frame.read(view.slot()))?);
        }
        let results = whaam_reference::evaluate(&node.op, &node.regions, &operands)?;
        for (result, &slot) in results.iter().zip(&output_slots) {
            frame.write(slot).copy_from_slice(result.bytes());
        }
        Ok(())
    });
    push_kernel(binder, info, kernel);
    outputs
}
