//! Control flow: If, Loop and Scan.
//!
//! Each subgraph becomes a region, which sees only its inputs, so the outer names that it reads are
//! passed in as captures. This file deals with each op's inputs and attributes, and `loops.rs` builds
//! the loops themselves.

use std::cell::RefCell;
use std::collections::BTreeSet;

use whaam_ir::{Combine, DType, Dim, ListOp, Op, Region, Result, Span, Val, ensure};

use super::index::{reverse_each, sequence_lengths};
use super::loops::{Body, BodyOutputs, Collection, Iteration, LoopHeader, TripCount};
use super::sequence::item_at;
use crate::import::captures::Captures;
use crate::import::node::{Node, axis};
use crate::import::partial_type::{PartialType, boxed};
use crate::proto::GraphProto;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "If" 1 Exact => lower_if(n)?;
    "Loop" 1 Exact => lower_loop(n)?;
    "Scan" 8 Exact => if n.opset >= 9 { scan(n)? } else { batched_scan(n)? };
}

#[derive(Clone, Copy)]
struct Branches<'n> {
    then: &'n GraphProto,
    otherwise: &'n GraphProto,
}

impl<'n> Branches<'n> {
    fn taken(self, condition: bool) -> &'n GraphProto {
        if condition { self.then } else { self.otherwise }
    }
}

fn lower_if<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let condition = n.input(0)?.reshape(&[]);
    let branches = Branches { then: n.graph("then_branch")?, otherwise: n.graph("else_branch")? };
    if let Some(constant) = n.scope.constant_number(condition) {
        return n.scope.call(branches.taken(constant != 0.0), &[]);
    }

    let captures = Captures::new(n.scope, n.proto.captures())?;
    let lowered = match lower_branches(n, &captures, branches) {
        Ok(lowered) => lowered,
        // Exporters branch on shapes, often between different ranks, and only one side may be valid.
        Err(error) => {
            let as_size = n.scope.static_value(condition).and_then(|known| known.dims()?.pop());
            return match as_size {
                Some(holds) if !error.awaits_inputs() && holds.newest_measurement().is_none() => {
                    lower_one_branch(n, branches, condition, holds)
                }
                _ => Err(error),
            };
        }
    };
    let outputs = n.b.node(Op::If, &[&[condition], &captures.values[..]].concat(), lowered.regions);
    outputs
        .into_iter()
        .zip(&lowered.types)
        .map(|(output, ty)| n.scope.unboxed(output, ty))
        .collect()
}

struct LoweredBranches {
    /// They give the same types. A result whose shape differs between them is inside a list.
    regions: Vec<Region>,
    /// What is true of each result in both branches.
    types: Vec<PartialType>,
}

fn lower_branches(
    n: &Node<'_, '_>,
    captures: &Captures<'_, '_>,
    branches: Branches<'_>,
) -> Result<LoweredBranches> {
    // Lengths that are measured inside a branch mean nothing outside it.
    let first_measurement = n.scope.context.measurements.get();
    let lower = |branch: &GraphProto, types: &mut Vec<PartialType>| {
        captures.region(Vec::new(), |scope, _| {
            let outputs = scope.call(branch, &[])?;
            *types = scope.outer_types(&outputs, first_measurement);
            Ok(outputs)
        })
    };
    let mut then_types = Vec::new();
    let mut else_types = Vec::new();
    let unboxed_regions =
        [lower(branches.then, &mut then_types)?, lower(branches.otherwise, &mut else_types)?];

    ensure!(then_types.len() == else_types.len(), Model, "the branches' output counts differ");
    let mut types = Vec::new();
    for (then_type, else_type) in then_types.iter().zip(&else_types) {
        types.push(then_type.join(else_type)?);
    }
    ensure!(
        types.iter().all(|ty| ty.axes.is_some()),
        Unsupported,
        "branches whose ranks differ are supported only on a condition that follows from the inputs' shapes"
    );

    // Only now is it known which results need a list.
    let mut regions = Vec::new();
    for region in &unboxed_regions {
        let input_types = captures.values.iter().map(|value| value.ty());
        regions.push(n.b.region(input_types, |b, inputs| {
            let outputs = b.inline(region, inputs)?;
            Ok(outputs.into_iter().zip(&types).map(|(output, ty)| boxed(output, ty)).collect())
        })?);
    }
    Ok(LoweredBranches { regions, types })
}

/// Lowers only the branch that the expected shapes take. A run that would take the other one fails.
/// `holds` is the `condition` as a formula of the inputs' sizes.
fn lower_one_branch<'b>(
    n: &Node<'_, 'b>,
    branches: Branches<'_>,
    condition: Val<'b>,
    holds: Dim,
) -> Result<Vec<Val<'b>>> {
    const MESSAGE: &str = "this shape takes the other branch, whose ranks differ from those that the model was compiled for";
    let expected = n.scope.specialize_condition(holds, "the branch to take")?;
    let is_as_expected = condition.equal(f64::from(expected));
    let mut outputs = n.scope.call(branches.taken(expected), &[])?;
    for output in &mut outputs {
        let ty = n.scope.partial_type(*output);
        *output = n.scope.with_partial_type(output.provided(is_as_expected, MESSAGE), &ty);
    }
    Ok(outputs)
}

fn lower_loop<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let graph = n.graph("body")?;
    let initial = n.inputs_from(2)?;
    let trips = TripCount {
        limit: n.optional(0).map(|limit| limit.reshape(&[])),
        condition: n.optional(1).map(|condition| condition.reshape(&[])),
    };

    // A body may take an optional and give a bare value. That is wrapped for the next iteration, and
    // unwrapped after the last. These are the positions of such values.
    let wrapped = RefCell::new(BTreeSet::new());
    let body: &Body<'_> = &|scope, Iteration { number, carried, .. }| {
        // A body runs only while the condition holds, so that is what it is told.
        let holds = scope.b.scalar(DType::Bool, 1.0);
        let mut next = scope.call(graph, &[&[number, holds], carried].concat())?;
        ensure!(next.len() > carried.len(), Model, "its body gives too few outputs");
        let scanned = next.split_off(1 + carried.len());
        let condition = next.remove(0).reshape(&[]);
        for (position, value) in next.iter_mut().enumerate() {
            if carried[position].dtype() == DType::Optional && value.dtype() != DType::Optional {
                wrapped.borrow_mut().insert(position);
                let optional = value.apply(ListOp::Of(DType::Optional));
                *value = scope.with_item_type(optional, Some(scope.partial_type(*value)));
            }
        }
        Ok(BodyOutputs { condition: Some(condition), carried: next, scanned })
    };

    let mut outputs = n.scope.iterate(stacking_loop(n, trips, &initial, &[]), body)?;
    for position in wrapped.take() {
        outputs[position] = item_at(n.scope, outputs[position], n.b.dim_value(Dim::ZERO))?;
    }
    Ok(outputs)
}

/// A loop over a subgraph of `n`, whose scan outputs are stacked.
pub(super) fn stacking_loop<'a, 'r>(
    n: &'a Node<'_, '_>,
    trips: TripCount<'r>,
    initial: &'a [Val<'r>],
    invariants: &'a [Val<'r>],
) -> LoopHeader<'a, 'r> {
    let captured_names = n.proto.captures();
    LoopHeader { captured_names, trips, initial, invariants, collection: Collection::Stack }
}

/// A body that runs `graph` on the carried values and on one layer of each invariant.
pub(super) fn scan_body(graph: &GraphProto) -> Box<Body<'_>> {
    Box::new(move |scope, Iteration { number, carried, invariants }| {
        let mut arguments = carried.to_vec();
        arguments.extend(invariants.iter().map(|layers| layers.gather(0, number)));
        let mut next = scope.call(graph, &arguments)?;
        ensure!(next.len() >= carried.len(), Model, "its body gives too few outputs");
        let scanned = next.split_off(carried.len());
        Ok(BodyOutputs { condition: None, carried: next, scanned })
    })
}

struct ScanInputs<'b> {
    /// The state before the first iteration.
    initial: Vec<Val<'b>>,
    /// The tensors that are read a layer at a time. There is at least one.
    sequences: Vec<Val<'b>>,
}

impl<'b> ScanInputs<'b> {
    /// The node's inputs from `first` on.
    fn of(n: &Node<'_, 'b>, first: usize) -> Result<Self> {
        let mut initial = n.inputs_from(first)?;
        let count = n.count("num_scan_inputs", None)? as usize;
        ensure!(count <= initial.len(), Model, "it has fewer than {count} inputs to scan");
        let sequences = initial.split_off(initial.len() - count);
        Ok(Self { initial, sequences })
    }
}

/// An attribute with an axis or a direction for each of `count` tensors. The default is 0, which as a
/// direction means forwards.
fn per_tensor(n: &Node<'_, '_>, name: &'static str, count: usize) -> Result<Vec<i64>> {
    let values = n.ints(name)?.unwrap_or(vec![0; count]);
    ensure!(values.len() == count, Model, "{name} needs {count} numbers, found {}", values.len());
    Ok(values)
}

fn scan<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let ScanInputs { initial, mut sequences } = ScanInputs::of(n, 0)?;

    // The loop always runs forwards along axis 0.
    let axes = per_tensor(n, "scan_input_axes", sequences.len())?;
    let directions = per_tensor(n, "scan_input_directions", sequences.len())?;
    for (index, sequence) in sequences.iter_mut().enumerate() {
        *sequence = sequence.move_axis(axis(axes[index], sequence.rank())?, 0);
        if directions[index] != 0 {
            *sequence = sequence.flip(0);
        }
    }
    // These reshapes check that all sequences are equally long.
    let count = sequences[0].dim(0);
    for sequence in &mut sequences {
        *sequence = sequence.reshape(&sequence.shape_with(0, count));
    }

    let header = stacking_loop(n, TripCount::counted(n.b, count), &initial, &sequences);
    let mut outputs = n.scope.iterate(header, &scan_body(n.graph("body")?))?;

    let stacks = &mut outputs[initial.len()..];
    let axes = per_tensor(n, "scan_output_axes", stacks.len())?;
    let directions = per_tensor(n, "scan_output_directions", stacks.len())?;
    for (index, stack) in stacks.iter_mut().enumerate() {
        let destination = axis(axes[index], stack.rank())?;
        if directions[index] != 0 {
            *stack = stack.flip(0);
        }
        *stack = stack.move_axis(0, destination);
    }
    Ok(outputs)
}

/// The Scan of opset 8, where every tensor has a batch axis and each sequence has its own length. It
/// becomes a loop over the batch, around a scan of one example.
fn batched_scan<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let ScanInputs { initial, sequences } = ScanInputs::of(n, 1)?;
    let graph = n.graph("body")?;
    let batch = sequences[0].dim(0);
    let longest = sequences[0].dim(1);
    let lens = match n.optional(0) {
        Some(_) => sequence_lengths(n, 0, longest)?,
        None => n.b.dim_value(longest).broadcast(&[batch]),
    };

    let mut batched = [&[lens], &initial[..]].concat();
    for (&sequence, direction) in
        sequences.iter().zip(per_tensor(n, "directions", sequences.len())?)
    {
        batched.push(match direction {
            0 => sequence,
            _ => reverse_each(sequence.move_axis(1, 0), lens).move_axis(0, 1),
        });
    }

    let body: &Body<'_> = &|scope, Iteration { number, invariants, .. }| {
        let example: Vec<_> = invariants.iter().map(|batch| batch.gather(0, number)).collect();
        let (state, sequences) = example[1..].split_at(initial.len());
        let header = stacking_loop(n, TripCount::up_to(example[0]), state, sequences);
        let mut outputs = scope.iterate(header, &scan_body(graph))?;
        for stack in &mut outputs[state.len()..] {
            *stack = padded_with_zeros(*stack, longest);
        }
        Ok(BodyOutputs { condition: None, carried: Vec::new(), scanned: outputs })
    };
    n.scope.iterate(stacking_loop(n, TripCount::counted(n.b, batch), &[], &batched), body)
}

/// `stack` with its first axis made `len` long.
fn padded_with_zeros(stack: Val<'_>, len: Dim) -> Val<'_> {
    let zeros = stack.builder.filled(stack.dtype(), &stack.shape_with(0, len), 0.0);
    zeros.update_slice(Span::new(0, Dim::ZERO, stack.dim(0)), Combine::Replace, stack)
}
