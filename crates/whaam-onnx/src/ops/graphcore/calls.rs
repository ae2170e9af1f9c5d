//! Ops that run a subgraph, or stop the run.

use whaam_ir::{DType, Dim, Result, Val, ensure};

use super::movement::runs_within;
use crate::import::functions::Frame;
use crate::import::node::{Node, required};
use crate::import::scope::Scope;
use crate::ops::control::{scan_body, stacking_loop};
use crate::ops::loops::TripCount;
use crate::ops::scatter::overwrite;

operators! { n:
    "Call" 1 Exact => call(n)?;
    "PackedDataBlock" 1 Exact => over_sequences(n)?;
    "Abort" 1 None => {
        let stops = n.optional(0).map_or_else(|| n.b.scalar(DType::Bool, 1.0), |x| x.cast(DType::Bool));
        n.scope.require(!stops, "the model aborted the run");
        Vec::new()
    };
}

/// Each call has a path of its own, so that its random ops draw other numbers.
fn call<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    n.ignore(&["num_outputs"]);
    let Frame { opset, path, attributes } = n.scope.frame;
    let frame = Frame {
        opset: *opset,
        path: format!("{path}{}/", n.proto.result()),
        attributes: attributes.clone(),
    };
    let scope = Scope { frame: &frame, parent: Some(n.scope), ..n.scope.nested()? };
    scope.call(n.graph("callee")?, &n.inputs_from(0)?)
}

/// The row of each position of each sequence, or -1 beyond its length. The offsets are the input at
/// `position`, and the lengths the next.
fn rows<'b>(n: &Node<'_, 'b>, position: usize, longest: Dim, len: Dim) -> Result<Val<'b>> {
    let lens = n.integers(position + 1)?.ravel().unsqueeze(1);
    let lens = lens.provided(lens.at_most(longest), "a sequence is longer than its stated maximum");
    let (starts, steps) =
        (runs_within(n.integers(position)?.reshape(&lens.shape()), lens, len), n.b.iota(longest));
    Ok(steps.less(lens).select(starts + steps, -1.0))
}

/// Pads the sequences, runs the callback on batches of them, and packs its results.
fn over_sequences<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let longest = required(n.ints("maxSequenceLengths")?, "maxSequenceLengths")?;
    let fits = !longest.is_empty()
        && n.inputs.len() == 3 * longest.len() + 2
        && longest.iter().all(|&len| len >= 0);
    ensure!(
        fits,
        Model,
        "expected three inputs for each of maxSequenceLengths, and two for the result"
    );
    let batch = Dim::from(n.count("callbackBatchSize", None)?);
    let calls = n.input(1)?.ravel().dim(0).floor_div(batch);
    let padded = |(at, &longest): (usize, &i64)| {
        let data = n.input_with_min_rank(3 * at, 1)?;
        let rows = rows(n, 3 * at + 1, longest.into(), data.dim(0))?;
        Ok(data.gather(0, rows).regroup(0, 1, &[calls, batch]))
    };
    let inputs = longest.iter().enumerate().map(padded).collect::<Result<Vec<_>>>()?;
    let (trips, body) = (TripCount::counted(n.b, calls), scan_body(n.graph("callback")?));
    let results = n.scope.iterate(stacking_loop(n, trips, &[], &inputs), &body)?;
    let fits = results.len() == 1 && results[0].rank() >= 3;
    ensure!(fits, Model, "the callback must give one tensor, with a batch of sequences");
    let (results, len) =
        (results[0].regroup(0, 2, &[calls * batch]), Dim::from(n.count("resultSize", None)?));
    let blank = n.b.filled(results.dtype(), &[vec![len], results.dims_from(2)].concat(), 0.0);
    Ok(overwrite(blank, rows(n, 3 * longest.len(), results.dim(1), len)?, results))
}
