//! PopART's Scan, whose body sees slices that keep the scanned axis.
//!
//! Scanning `[3, 4]` along axis 0, ONNX gives the body a `[4]` each time and stacks the results along a
//! new axis. PopART gives it a `[1, 4]`, and concatenates the results along an axis that they have. So
//! each scanned input gets an extra axis of length 1 before the standard Scan, and the new axis of each
//! result is merged away after it.

use whaam_ir::{Result, Val};
use whaam_onnx::{Attribute, DialectNode, resolve_axis};

pub(super) fn lower<'b>(mut node: DialectNode<'_, 'b>) -> Result<Vec<Val<'b>>> {
    // The inputs are the state and then what is scanned. The outputs start with the state too.
    let scanned_count = node.count("num_scan_inputs")?;
    let Some(state_count) = node.inputs().len().checked_sub(scanned_count) else {
        // The standard op reports this.
        return node.lower();
    };

    let mut input_axes = node.ints("scan_input_axes")?.unwrap_or_else(|| vec![0; scanned_count]);
    let scanned_inputs = node.inputs_mut()[state_count..].iter_mut().flatten();
    for (input, stated) in scanned_inputs.zip(&mut input_axes) {
        let axis = resolve_axis(*stated, input.rank())?;
        *input = input.unsqueeze(axis + 1);
        // A negative axis would now name the wrong one.
        *stated = axis as i64;
    }
    node.set_attribute("scan_input_axes", Attribute::Ints(input_axes));

    // The results' ranks are known only after lowering, so they are stacked along axis 0 at first.
    let output_axes = node.ints("scan_output_axes")?;
    if let Some(axes) = &output_axes {
        node.set_attribute("scan_output_axes", Attribute::Ints(vec![0; axes.len()]));
    }
    let builder = node.builder();
    let mut outputs = node.lower()?;
    // After a failure the outputs have lost their axes.
    builder.check()?;
    for (index, stack) in outputs[state_count..].iter_mut().enumerate() {
        let stated = output_axes.as_ref().map_or(0, |axes| axes[index]);
        *stack = concatenated(*stack, stated)?;
    }
    Ok(outputs)
}

/// Concatenates the iterations' results along their axis `stated`. `stack` has them along axis 0.
fn concatenated(stack: Val<'_>, stated: i64) -> Result<Val<'_>> {
    // Scalars have no axis to be joined along, and stay a vector.
    if stack.rank() == 1 {
        resolve_axis(stated, 1)?;
        return Ok(stack);
    }
    let axis = resolve_axis(stated, stack.rank() - 1)?;
    let moved = stack.move_axis(0, axis);
    Ok(moved.regroup(axis, 2, &[moved.dim(axis) * moved.dim(axis + 1)]))
}
