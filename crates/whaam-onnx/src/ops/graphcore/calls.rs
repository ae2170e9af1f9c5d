//! Graphcore's ops that run a subgraph or stop the run: Call, PackedDataBlock and Abort.

use whaam_ir::{DType, Dim, Result, Val, ensure};

use super::scatter::checked_runs;
use crate::import::functions::Frame;
use crate::import::node::Node;
use crate::import::scope::Scope;
use crate::ops::control::{scan_body, stacking_loop};
use crate::ops::loops::TripCount;
use crate::ops::scatter::overwrite;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "Call" 1 Exact => call(n)?;
    "PackedDataBlock" 1 Exact => packed_data_block(n)?;
    "Abort" 1 None => abort(n);
}

/// Lowers the subgraph `callee` in place.
fn call<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    n.ignore(&["num_outputs"]);
    // Each call gets a path of its own, so that its random ops draw other numbers.
    let outer = n.scope.frame;
    let frame = Frame {
        opset: outer.opset,
        path: format!("{}{}/", outer.path, n.proto.result()),
        attributes: outer.attributes.clone(),
    };
    let scope = Scope { frame: &frame, parent: Some(n.scope), ..n.scope.nested()? };
    scope.call(n.graph("callee")?, &n.inputs_from(0)?)
}

/// Fails the run: always, or if there is an input, where any element of that is not zero.
fn abort<'b>(n: &Node<'_, 'b>) -> Vec<Val<'b>> {
    let aborts = match n.optional(0) {
        Some(condition) => condition.cast(DType::Bool),
        None => n.b.scalar(DType::Bool, 1.0),
    };
    n.scope.require(!aborts, "the model aborted the run");
    Vec::new()
}

/// Runs the subgraph `callback` on sequences that are packed end to end in the rows of a tensor.
///
/// Each operand takes three inputs: its rows, and the offset and the length of each sequence in them.
/// Two last inputs give the offsets and lengths in the result. The sequences are padded to one length,
/// the callback runs in a loop over batches of them, and its results are packed again.
fn packed_data_block<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    const INPUTS_PER_OPERAND: usize = 3;

    let max_lengths = n.required_ints("maxSequenceLengths")?;
    let result_offsets = INPUTS_PER_OPERAND * max_lengths.len();
    let fits = !max_lengths.is_empty()
        && n.inputs.len() == result_offsets + 2
        && max_lengths.iter().all(|&len| len >= 0);
    ensure!(
        fits,
        Model,
        "expected three inputs for each of maxSequenceLengths, and two for the result"
    );
    let batch = Dim::from(n.count("callbackBatchSize", None)?);
    let calls = n.input(1)?.ravel().dim(0).floor_div(batch);

    // Each operand becomes `[calls, batch, max_length, ...]`.
    let mut padded = Vec::new();
    for (operand, &max_length) in max_lengths.iter().enumerate() {
        let first_input = INPUTS_PER_OPERAND * operand;
        let packed = n.input_with_min_rank(first_input, 1)?;
        let rows = rows_of_sequences(n, first_input + 1, max_length.into(), packed.dim(0))?;
        padded.push(packed.gather(0, rows).regroup(0, 1, &[calls, batch]));
    }

    let trips = TripCount::counted(n.b, calls);
    let body = scan_body(n.graph("callback")?);
    let results = n.scope.iterate(stacking_loop(n, trips, &[], &padded), &body)?;
    let fits = results.len() == 1 && results[0].rank() >= 3;
    ensure!(fits, Model, "the callback must give one tensor, with a batch of sequences");

    let sequences = results[0].regroup(0, 2, &[calls * batch]);
    let row_count = Dim::from(n.count("resultSize", None)?);
    let shape = [vec![row_count], sequences.dims_from(2)].concat();
    let zeros = n.b.filled(sequences.dtype(), &shape, 0.0);
    let rows = rows_of_sequences(n, result_offsets, sequences.dim(1), row_count)?;
    Ok(overwrite(zeros, rows, sequences))
}

/// A matrix `[sequences, max_length]` with the packed row of each position of each sequence. The
/// offsets are the input at `offsets_position`, and the lengths are the next.
///
/// Beyond a sequence's length the row is -1, for which a gather gives zeros and a scatter does nothing.
fn rows_of_sequences<'b>(
    n: &Node<'_, 'b>,
    offsets_position: usize,
    max_length: Dim,
    row_count: Dim,
) -> Result<Val<'b>> {
    let lengths = n.integers(offsets_position + 1)?.ravel().unsqueeze(1);
    let lengths = lengths
        .provided(lengths.at_most(max_length), "a sequence is longer than its stated maximum");
    let offsets = n.integers(offsets_position)?.reshape(&lengths.shape());
    let offsets = checked_runs(offsets, lengths, row_count);
    let positions = n.b.iota(max_length);
    Ok(positions.less(lengths).select(offsets + positions, -1.0))
}
