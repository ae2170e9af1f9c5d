//! A plain interpreter of the IR. It defines what each op computes: tests compare every back end
//! with it, the compiler folds constants with it, and it runs the ops that a back end lacks.
//!
//! It is written to be trusted by reading, not to be fast. Floats are computed in `f64` and integers
//! in `i128`, and then rounded or wrapped once per op. Composites run as their decompositions.
//!
//! This file runs graphs, and `ops` has the ops.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#![forbid(unsafe_code)]

mod index;
mod number;
mod ops;

use whaam_ir::{Graph, Result, Tensor, ValueId, error};

pub use crate::ops::{evaluate, permute};

/// Runs a graph whose dimensions are all known.
pub fn run(graph: &Graph, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    run_observed(graph, inputs, &mut || {})
}

/// Like [`run`], and calls `after_node` after each node of `graph`, as a profiler needs.
pub fn run_observed(
    graph: &Graph,
    inputs: &[Tensor],
    after_node: &mut dyn FnMut(),
) -> Result<Vec<Tensor>> {
    let mut values = Values::new(graph);
    values.define(&graph.inputs, inputs.to_vec());
    for node in graph.nodes() {
        let operands = values.read(&node.inputs)?;
        match evaluate(&node.op, &node.regions, &operands) {
            Ok(results) => values.define(&node.outputs, results),
            Err(error) if node.regions.is_empty() => return Err(node.origin.blame(error)),
            // The node that failed inside the region has already named itself.
            Err(error) => return Err(error),
        }
        after_node();
    }
    values.read(&graph.outputs)
}

/// The tensor of each value of a graph, from its definition to its last read.
struct Values {
    tensors: Vec<Option<Tensor>>,
    reads_left: Vec<usize>,
}

impl Values {
    fn new(graph: &Graph) -> Self {
        Self { tensors: vec![None; graph.value_count()], reads_left: graph.use_counts() }
    }

    fn define(&mut self, values: &[ValueId], tensors: Vec<Tensor>) {
        for (value, tensor) in values.iter().zip(tensors) {
            self.tensors[value.index()] = Some(tensor);
        }
    }

    /// The last read of a value takes its tensor away, so that the memory is freed early.
    fn read(&mut self, values: &[ValueId]) -> Result<Vec<Tensor>> {
        let mut tensors = Vec::new();
        for value in values {
            let index = value.index();
            self.reads_left[index] -= 1;
            let slot = &mut self.tensors[index];
            let tensor = if self.reads_left[index] == 0 { slot.take() } else { slot.clone() };
            tensors.push(tensor.ok_or_else(|| error!(Internal, "%{index} has no value"))?);
        }
        Ok(tensors)
    }
}
