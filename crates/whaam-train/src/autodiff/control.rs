//! Gradients of branches and loops.

use whaam_ir::{Builder, Dim, Graph, Node, Op, Region, Result, Val, ValueId};

use crate::autodiff::{Gradient, through};

/// The items whose flag is set.
fn chosen<T: Copy>(items: &[T], flags: &[bool]) -> Vec<T> {
    items.iter().zip(flags).filter(|pair| *pair.1).map(|pair| *pair.0).collect()
}

/// The inverse of [`chosen`], with `None` where a flag is clear.
fn spread<T: Copy>(items: &[T], flags: &[bool]) -> Vec<Option<T>> {
    let mut items = items.iter().copied();
    flags.iter().map(|&flag| if flag { items.next() } else { None }).collect()
}

fn presence(gradients: &[Gradient<'_>]) -> Vec<bool> {
    gradients.iter().map(Option::is_some).collect()
}

/// Runs `graph` again and returns the gradient of each wanted input, with explicit zeros.
fn recompute_gradients<'r>(
    graph: &Graph,
    inputs: &[Val<'r>],
    incoming: &[Gradient<'r>],
    wanted: &[bool],
) -> Result<Vec<Val<'r>>> {
    let b = inputs[0].builder;
    let terms = through(b, inputs, incoming, wanted, |inputs| b.inline(graph, inputs))?;
    let terms = terms.iter().zip(inputs).map(|(term, x)| term.unwrap_or_else(|| x.zeros_like()));
    Ok(chosen(&terms.collect::<Vec<_>>(), wanted))
}

/// An If over the taken branch. Selecting between both would let NaNs of the other one through.
pub(crate) fn branch_gradients<'b>(
    branches: &[Region],
    inputs: &[Val<'b>],
    incoming: &[Gradient<'b>],
    wanted: &[bool],
) -> Result<Vec<Gradient<'b>>> {
    let b = inputs[0].builder;
    let operands: Vec<_> =
        inputs.iter().copied().chain(incoming.iter().flatten().copied()).collect();
    let backward = |branch: &Region| {
        let region = b.region(operands[1..].iter().map(|x| x.ty()), |_, arguments| {
            let (captures, seeds) = arguments.split_at(inputs.len() - 1);
            recompute_gradients(branch, captures, &spread(seeds, &presence(incoming)), &wanted[1..])
        })?;
        Ok(region.sliced(&region.outputs).into())
    };
    let terms = b.node(Op::If, &operands, branches.iter().map(backward).collect::<Result<_>>()?);
    Ok(spread(&terms, wanted))
}

/// The axis of which `node` reads each iteration's own layer, if it does.
fn layer_read(body: &Graph, node: &Node) -> Option<usize> {
    let (&Op::Gather(axis), &[_, index]) = (&node.op, &node.inputs[..]) else { return None };
    let check = body.producer(index).filter(|check| matches!(check.op, Op::CheckIndex { .. }));
    (check.map_or(index, |check| check.inputs[0]) == body.inputs[0]).then_some(axis)
}

/// For each input of a loop, the axis along which its body reads a capture and nothing else of it.
/// Such a capture's gradient is stacked, where a running sum would copy all of it in each iteration.
fn scanned_axes(body: &Graph, carried: usize) -> Vec<Option<usize>> {
    let (reads, mut axes) = (body.use_counts(), vec![None; body.value_count()]);
    for node in body.nodes() {
        if let Some(axis) = layer_read(body, node) {
            axes[node.inputs[0].index()] =
                Some(axis).filter(|_| reads[node.inputs[0].index()] == 1);
        }
    }
    let axis = |(at, input): (usize, &ValueId)| axes[input.index()].filter(|_| at >= carried);
    body.inputs[1..].iter().enumerate().map(axis).collect()
}

/// `body` with one layer in place of each scanned capture.
fn taking_layers(body: &Graph, scanned: &[Option<usize>]) -> Result<Graph> {
    let (b, mut is_layer) = (Builder::default(), vec![false; body.value_count()]);
    let input = |(&input, axis): (&ValueId, Option<usize>)| {
        let mut ty = body.ty(input).clone();
        is_layer[input.index()] = axis.map(|axis| ty.shape.remove(axis)).is_some();
        b.input(ty)
    };
    let inputs: Vec<_> = body
        .inputs
        .iter()
        .zip([None].into_iter().chain(scanned.iter().copied()))
        .map(input)
        .collect();
    let outputs = b.replay(body, &inputs, |node, inputs| {
        let is_read = node.inputs.first().is_some_and(|input| is_layer[input.index()]);
        Ok(if is_read { vec![inputs[0]] } else { b.copy(node, inputs) })
    })?;
    b.finish(&outputs)
}

/// Runs the loop again to stack the values that each iteration started from, then a reverse loop
/// that carries their gradients and the running sums of the captures' gradients.
pub(crate) fn loop_gradients<'b>(
    body: &Region,
    count: Dim,
    carried: usize,
    inputs: &[Val<'b>],
    incoming: &[Gradient<'b>],
    wanted: &[bool],
) -> Result<Vec<Gradient<'b>>> {
    let b = inputs[0].builder;
    let saving = body.sliced(&[&body.outputs[..carried], &body.inputs[1..=carried]].concat());
    let saved = b.node(Op::Loop { count, carried }, inputs, vec![saving.into()]);
    b.check()?;

    let scanned = scanned_axes(body, carried);
    let body = taking_layers(body, &scanned)?;
    // A carried float may come to depend on a wanted value in a later iteration.
    let is_tracked =
        |(at, x): (usize, &Val<'b>)| wanted[at] || (at < carried && x.dtype().is_differentiable());
    let tracked: Vec<_> = inputs.iter().enumerate().map(is_tracked).collect();
    let flags = |is_scanned: bool| -> Vec<_> {
        tracked
            .iter()
            .zip(&scanned)
            .map(|(&tracked, axis)| tracked && axis.is_some() == is_scanned)
            .collect()
    };
    let (summed, stacked) = (flags(false), flags(true));
    let last_seed = |(at, x): (usize, &Val<'b>)| {
        incoming[..carried].get(at).copied().flatten().unwrap_or_else(|| x.zeros_like())
    };
    let sums = chosen(&inputs.iter().enumerate().map(last_seed).collect::<Vec<_>>(), &summed);
    let stack_seeds: Vec<_> = incoming[carried..].iter().flatten().copied().collect();
    let operands = [&saved[carried..], &inputs[carried..], &stack_seeds].concat();
    let axes =
        [vec![Some(0); carried], scanned[carried..].to_vec(), vec![Some(0); stack_seeds.len()]]
            .concat();

    let results = b.repeat(count, &sums, &operands, |step, sums, operands| {
        let iteration = step.builder.dim_value(count - 1) - step;
        let read = operands
            .iter()
            .zip(&axes)
            .map(|(&x, axis)| axis.map_or(x, |axis| x.gather(axis, iteration)));
        let arguments: Vec<_> = [iteration].into_iter().chain(read).collect();
        let (arguments, stack_seeds) = arguments.split_at(1 + inputs.len());
        let carried_floats = tracked[..carried].iter().filter(|&&flag| flag).count();
        let seeds = [
            spread(&sums[..carried_floats], &tracked[..carried]),
            spread(stack_seeds, &presence(&incoming[carried..])),
        ];
        let terms = recompute_gradients(
            &body,
            arguments,
            &seeds.concat(),
            &[&[false], &tracked[..]].concat(),
        )?;
        let mut next = chosen(&terms, &chosen(&summed, &tracked));
        next.iter_mut().zip(sums).skip(carried_floats).for_each(|(term, &sum)| *term = sum + *term);
        Ok([next, chosen(&terms, &chosen(&stacked, &tracked))].concat())
    })?;
    let (sums, stacks) = results.split_at(sums.len());
    let unscan = |(at, stack): (usize, Gradient<'b>)| {
        let (layers, axis) = (stack?.flip(0), scanned[at]?);
        Some(layers.move_axis(0, axis).pad(axis, [Dim::ZERO, inputs[at].dim(axis) - count], 0.0))
    };
    let stacks = spread(stacks, &stacked).into_iter().enumerate().map(unscan);
    Ok(spread(sums, &summed).into_iter().zip(stacks).map(|(sum, stack)| sum.or(stack)).collect())
}
