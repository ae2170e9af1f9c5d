//! Control flow.

use std::cell::RefCell;
use std::collections::BTreeSet;

use whaam_ir::{DType, Dim, ListOp, Op, Region, Result, TensorType, Val, ensure};

use super::index::{reverse_each, sequence_lengths};
use super::loops::{Body, Iteration, Step, TripCount};
use super::sequence::item;
use crate::import::captures::Captures;
use crate::import::node::{Node, axis};
use crate::import::partial_type::{PartialType, boxed};
use crate::proto::GraphProto;

operators! { n:
    "If" 1 Exact => branch(n)?;
    "Loop" 1 Exact => repeat(n)?;
    "Scan" 8 Exact => if n.opset >= 9 { scan(n)? } else { scan_each(n)? };
}

/// Both branches as regions that give the same types, and the forms of their results.
fn regions(
    n: &Node<'_, '_>,
    captures: &Captures<'_, '_>,
    branches: [&GraphProto; 2],
) -> Result<(Vec<Region>, Vec<PartialType>)> {
    let (first, mut forms) = (n.scope.context.measurements.get(), Vec::<Vec<PartialType>>::new());
    let mut lower = |branch| {
        captures.region(Vec::new(), |scope, _| {
            let outputs = scope.call(branch, &[])?;
            forms.push(
                outputs.iter().map(|&output| scope.partial_type(output).outside(first)).collect(),
            );
            Ok(outputs)
        })
    };
    let plain = [lower(branches[0])?, lower(branches[1])?];
    ensure!(forms[0].len() == forms[1].len(), Model, "the branches' output counts differ");
    let forms =
        forms[0].iter().zip(&forms[1]).map(|(a, b)| a.join(b)).collect::<Result<Vec<_>>>()?;
    ensure!(
        forms.iter().all(|form| form.axes.is_some()),
        Unsupported,
        "branches whose ranks differ are supported only on a condition that follows from the inputs' shapes"
    );
    let wrap = |region: &Region| {
        n.b.region(captures.values.iter().map(|value| value.ty()), |b, inputs| {
            Ok(b.inline(region, inputs)?
                .into_iter()
                .zip(&forms)
                .map(|(output, form)| boxed(output, form))
                .collect())
        })
    };
    Ok((plain.iter().map(wrap).collect::<Result<_>>()?, forms))
}

fn branch<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let (condition, branches) =
        (n.input(0)?.reshape(&[]), [n.graph("then_branch")?, n.graph("else_branch")?]);
    if let Some(holds) = n.scope.constant_number(condition) {
        return n.scope.call(branches[usize::from(holds == 0.0)], &[]);
    }
    let captures = Captures::new(n.scope, n.proto.captures())?;
    match (
        regions(n, &captures, branches),
        n.scope.static_value(condition).and_then(|known| known.dims()?.pop()),
    ) {
        (Ok((regions, forms)), _) => {
            let outputs = n.b.node(Op::If, &[&[condition], &captures.values[..]].concat(), regions);
            outputs
                .into_iter()
                .zip(&forms)
                .map(|(output, form)| n.scope.unboxed(output, form))
                .collect()
        }
        // Exporters branch on shapes, often between different ranks, and only one side may be valid.
        (Err(error), Some(holds))
            if !error.awaits_inputs() && holds.newest_measurement().is_none() =>
        {
            let holds = n.scope.specialize_condition(holds, "the branch to take")?;
            let is_same = condition.equal(f64::from(holds));
            let outputs = n.scope.call(branches[usize::from(!holds)], &[])?.into_iter();
            let message = "this shape takes the other branch, whose ranks differ from those that the model was compiled for";
            Ok(outputs
                .map(|output| {
                    n.scope.with_partial_type(
                        output.provided(is_same, message),
                        &n.scope.partial_type(output),
                    )
                })
                .collect())
        }
        (Err(error), _) => Err(error),
    }
}

fn repeat<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let (graph, initial) = (n.graph("body")?, n.inputs_from(2)?);
    let trips = TripCount {
        limit: n.optional(0).map(|limit| limit.reshape(&[])),
        go: n.optional(1).map(|go| go.reshape(&[])),
    };
    let is_bare = RefCell::new(BTreeSet::new());
    let body: &Body<'_> = &|scope, Iteration { number, carried, .. }| {
        // A body runs only while the condition holds.
        let mut outputs =
            scope.call(graph, &[&[number, scope.b.scalar(DType::Bool, 1.0)], carried].concat())?;
        ensure!(outputs.len() > carried.len(), Model, "its body gives too few outputs");
        let scanned = outputs.split_off(1 + carried.len());
        let go = Some(outputs.remove(0).reshape(&[]));
        // A body may take an optional and give a bare value.
        for (at, output) in outputs.iter_mut().enumerate() {
            if carried[at].dtype() == DType::Optional && output.dtype() != DType::Optional {
                is_bare.borrow_mut().insert(at);
                *output = scope.with_item_type(
                    output.apply(ListOp::Of(DType::Optional)),
                    Some(scope.partial_type(*output)),
                );
            }
        }
        Ok(Step { go, carried: outputs, scanned })
    };
    let mut outputs = n.scope.iterate(n.proto.captures(), trips, [&initial, &[]], false, body)?;
    for at in is_bare.take() {
        outputs[at] = item(n.scope, outputs[at], n.b.dim_value(Dim::ZERO))?;
    }
    Ok(outputs)
}

/// Runs `graph` on the state and on each layer of the `extra` values.
pub(super) fn scan_body(graph: &GraphProto) -> Box<Body<'_>> {
    Box::new(move |scope, Iteration { number, carried, extra }| {
        let layers = extra.iter().map(|x| x.gather(0, number));
        let mut outputs =
            scope.call(graph, &carried.iter().copied().chain(layers).collect::<Vec<_>>())?;
        ensure!(outputs.len() >= carried.len(), Model, "its body gives too few outputs");
        Ok(Step { go: None, scanned: outputs.split_off(carried.len()), carried: outputs })
    })
}

/// The first values of the state, and what is scanned.
fn scan_inputs<'b>(n: &Node<'_, 'b>, first: usize) -> Result<[Vec<Val<'b>>; 2]> {
    let (mut inputs, count) = (n.inputs_from(first)?, n.count("num_scan_inputs", None)? as usize);
    ensure!(count <= inputs.len(), Model, "it has fewer than {count} inputs to scan");
    let scanned = inputs.split_off(inputs.len() - count);
    Ok([inputs, scanned])
}

/// One integer for each of `count` values, 0 by default.
fn each(n: &Node<'_, '_>, name: &'static str, count: usize) -> Result<Vec<i64>> {
    let values = n.ints(name)?.unwrap_or(vec![0; count]);
    ensure!(values.len() == count, Model, "{name} needs {count} numbers, found {}", values.len());
    Ok(values)
}

fn scan<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let [initial, mut inputs] = scan_inputs(n, 0)?;
    let (axes, directions) = (
        each(n, "scan_input_axes", inputs.len())?,
        each(n, "scan_input_directions", inputs.len())?,
    );
    for (at, x) in inputs.iter_mut().enumerate() {
        let scanned = axis(axes[at], x.rank())?;
        *x = x.move_axis(scanned, 0);
        *x = if directions[at] == 0 { *x } else { x.flip(0) };
    }
    let count = inputs[0].dim(0);
    inputs.iter_mut().for_each(|x| *x = x.reshape(&x.shape_with(0, count)));
    let mut outputs = n.scope.iterate(
        n.proto.captures(),
        TripCount::counted(n.b, count),
        [&initial, &inputs],
        false,
        &scan_body(n.graph("body")?),
    )?;
    let stacks = &mut outputs[initial.len()..];
    let (axes, directions) = (
        each(n, "scan_output_axes", stacks.len())?,
        each(n, "scan_output_directions", stacks.len())?,
    );
    for (at, y) in stacks.iter_mut().enumerate() {
        let own = axis(axes[at], y.rank())?;
        *y = if directions[at] == 0 { *y } else { y.flip(0) }.move_axis(0, own);
    }
    Ok(outputs)
}

/// In opset 8, every tensor has a batch axis, and each sequence its own length.
fn scan_each<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let ([initial, inputs], graph) = (scan_inputs(n, 1)?, n.graph("body")?);
    let (batch, longest) = (inputs[0].dim(0), inputs[0].dim(1));
    let lens = n.optional(0).map_or_else(
        || Ok(n.b.dim_value(longest).broadcast(&[batch])),
        |_| sequence_lengths(n, 0, longest),
    )?;
    let oriented = |(x, direction): (&Val<'b>, i64)| {
        if direction == 0 { *x } else { reverse_each(x.move_axis(1, 0), lens).move_axis(0, 1) }
    };
    let inputs = inputs.iter().zip(each(n, "directions", inputs.len())?).map(oriented);
    let extra: Vec<_> = [lens].into_iter().chain(initial.iter().copied()).chain(inputs).collect();
    let body: &Body<'_> = &|scope, Iteration { number, extra, .. }| {
        let own: Vec<_> = extra.iter().map(|x| x.gather(0, number)).collect();
        let (state, inputs) = own[1..].split_at(initial.len());
        let mut scanned = scope.iterate(
            n.proto.captures(),
            TripCount { limit: Some(own[0]), go: None },
            [state, inputs],
            false,
            &scan_body(graph),
        )?;
        for y in &mut scanned[state.len()..] {
            let blank = scope.b.full(&TensorType::new(y.dtype(), y.shape_with(0, longest)), 0.0);
            *y = blank.update_slice(
                whaam_ir::Span::new(0, Dim::ZERO, y.dim(0)),
                whaam_ir::Combine::Replace,
                *y,
            );
        }
        Ok(Step { go: None, carried: Vec::new(), scanned })
    };
    n.scope.iterate(n.proto.captures(), TripCount::counted(n.b, batch), [&[], &extra], false, body)
}
