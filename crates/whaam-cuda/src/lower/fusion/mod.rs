//! Generates one kernel from a whole graph of elementwise ops, so that its intermediate values stay
//! in registers.
//!
//! The graph may also reduce along its last axis, as softmax and layer norm do, and it may end in
//! sums over other axes, as a bias's gradient does. That is how most composites get a kernel without
//! any CUDA being written for them: their decomposition is fused.

mod formula;
mod rows;

use whaam_compile::bind::{View, group_name};
use whaam_ir::{Graph, Reduction, Result, ValueId};

use self::formula::Variables;
pub(super) use self::formula::{Formula, Fusion, computed_type};
use super::reduce::{Terms, emit_reduction};
use super::{Binder, elementwise, emit, epilogue, rounded};
use crate::codegen::{Code, scalar};

/// A value of a fused graph, and the memory that it or its sum goes to.
#[derive(Clone)]
struct Output {
    value: ValueId,
    target: View,
}

/// Lowers a fused group, or a single op as a group of one.
pub(super) fn lower(binder: &mut Binder<'_>, graph: &Graph) -> Result<Vec<View>> {
    if let Some(output) = epilogue::take_over(binder) {
        return Ok(vec![output]);
    }
    let fusion = Fusion::new(binder, graph, &binder.inputs())?;
    let outputs = if binder.output_shape(0) == fusion.shape {
        let first = binder.group_output(graph, |operand| fusion.layout_like(operand));
        binder.all_group_outputs(first)
    } else {
        (0..graph.outputs.len()).map(|position| binder.output(position)).collect()
    };
    emit_fusion(binder, &group_name(graph), &fusion, &outputs);
    Ok(outputs)
}

/// Adds a kernel that writes the results of `formula` on `operands` to `targets`.
pub(super) fn emit_formula(
    binder: &mut Binder<'_>,
    name: &str,
    operands: &[View],
    targets: &[View],
    formula: Formula<'_>,
) -> Result<()> {
    let fusion = Fusion::of_formula(binder, operands, formula)?;
    emit_fusion(binder, name, &fusion, targets);
    Ok(())
}

/// Adds the kernels that write each output of `fusion` to its target.
fn emit_fusion(binder: &mut Binder<'_>, name: &str, fusion: &Fusion, targets: &[View]) {
    let mut stored = Vec::new();
    let mut sums = Vec::new();
    for (&value, target) in fusion.graph.outputs.iter().zip(targets) {
        let term = fusion.term_of_closing_sum(value);
        if let Some(term) = term
            && target.shape != fusion.shape
        {
            let mut padded_shape = vec![1; fusion.shape.len() - target.rank()];
            padded_shape.extend(&target.shape);
            sums.push(Output { value: term, target: target.broadcast(&padded_shape) });
            continue;
        }
        // A sum over a batch of one is its term. Like any such result, it may overwrite an operand.
        let value = term.unwrap_or(value);
        stored.push(Output { value, target: target.clone() });
        if let Some(copy) = rounded::kept_copy(binder, target) {
            stored.push(Output { value, target: copy });
        }
    }

    if let Some(axis) = fusion.row_axis(&sums) {
        rows::emit_rows(binder, name, fusion, axis, &stored, &sums);
        return;
    }
    // The sums come first, because a stored value may overwrite an operand.
    if !sums.is_empty() {
        emit_sums(binder, name, fusion, &sums);
    }
    if !stored.is_empty() {
        let operands = fusion.operands();
        let values =
            |code: &mut Code, position: &[String]| fusion.values_at(code, position, &stored);
        let code = elementwise::map_vectors(
            binder.device.wide_loads,
            &operands,
            &targets_of(&stored),
            &values,
        );
        emit(binder, name, code);
    }
}

/// Adds a reduction that computes its terms as it goes.
fn emit_sums(binder: &mut Binder<'_>, name: &str, fusion: &Fusion, sums: &[Output]) {
    let terms = Terms {
        shape: &fusion.shape,
        order: &fusion.leading_order(),
        mergeable: &fusion.operands(),
        values: &|code, position| fusion.values_at(code, position, sums),
    };
    emit_reduction(binder, name, Reduction::Sum, &terms, &targets_of(sums));
}

fn targets_of(outputs: &[Output]) -> Vec<View> {
    outputs.iter().map(|output| output.target.clone()).collect()
}

impl Fusion {
    /// The axis along which [`rows`] can run the kernel, if that is needed or pays.
    fn row_axis(&self, sums: &[Output]) -> Option<usize> {
        if self.reduces_rows() {
            return Some(self.shape.len() - 1);
        }
        let target = &sums.first()?.target;
        let innermost = self.leading_order().into_iter().rfind(|&axis| self.shape[axis] > 1)?;
        let keeps_only_innermost =
            target.shape[innermost] > 1 && target.count() == target.shape[innermost];
        (keeps_only_innermost && target.count() <= rows::MOST_COLUMNS).then_some(innermost)
    }

    /// Writes the code for the values of `outputs` at `position`, each in its target's type.
    fn values_at(&self, code: &mut Code, position: &[String], outputs: &[Output]) -> Vec<String> {
        let mut variables = Variables::default();
        let value_at = |output| self.output_at(code, &mut variables, position, output);
        outputs.iter().map(value_at).collect()
    }

    fn output_at(
        &self,
        code: &mut Code,
        variables: &mut Variables,
        position: &[String],
        output: &Output,
    ) -> String {
        let variable = self.compute(code, variables, position, output.value);
        scalar::convert(&variable, self.graph.ty(output.value).dtype, output.target.dtype)
    }
}
