//! Gradients of branches and loops.

use whaam_ir::{DType, Dim, Graph, Op, Region, Result, TensorType, Val};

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

    // A carried float may come to depend on a wanted value in a later iteration.
    let tracked = inputs
        .iter()
        .enumerate()
        .map(|(at, x)| wanted[at] || (at < carried && x.dtype().is_float()));
    let tracked: Vec<bool> = tracked.collect();
    let last_seed = |(at, x): (usize, &Val<'b>)| {
        incoming[..carried].get(at).copied().flatten().unwrap_or_else(|| x.zeros_like())
    };
    let sums = chosen(&inputs.iter().enumerate().map(last_seed).collect::<Vec<_>>(), &tracked);
    let stack_seeds: Vec<_> = incoming[carried..].iter().flatten().copied().collect();
    let operands = [&sums, &saved[carried..], &inputs[carried..], &stack_seeds].concat();

    let counter = TensorType::new(DType::I64, []);
    let types = std::iter::once(counter).chain(operands.iter().map(|x| x.ty()));
    let reverse = b.region(types, |inner, arguments| {
        let iteration = inner.dim_value(count - 1) - arguments[0];
        let (sums, rest) = arguments[1..].split_at(sums.len());
        let (stacks, rest) = rest.split_at(carried);
        let (captures, stack_seeds) = rest.split_at(inputs.len() - carried);
        let layers = |stacks: &[_]| {
            stacks.iter().map(|x: &Val<'_>| x.gather(0, iteration)).collect::<Vec<_>>()
        };

        let carried_floats = tracked[..carried].iter().filter(|&&flag| flag).count();
        let seeds = [
            spread(&sums[..carried_floats], &tracked[..carried]),
            spread(&layers(stack_seeds), &presence(&incoming[carried..])),
        ];
        let arguments = [&[iteration], &layers(stacks)[..], captures].concat();
        let flags = [&[false], &tracked[..]].concat();
        let mut terms = recompute_gradients(body, &arguments, &seeds.concat(), &flags)?;
        for (term, &sum) in terms.iter_mut().zip(sums).skip(carried_floats) {
            *term = sum + *term;
        }
        Ok(terms)
    })?;
    let reverse = reverse.sliced(&reverse.outputs).into();
    let terms = b.node(Op::Loop { count, carried: sums.len() }, &operands, vec![reverse]);
    Ok(spread(&terms, &tracked))
}
