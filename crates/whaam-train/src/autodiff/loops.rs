//! The gradient of a Loop: backpropagation through time.
//!
//! A loop's inputs are *carried* values, which each iteration hands to the next, and then *captures*,
//! which all iterations read. Its outputs are the last carried values, and then *stacks* with one
//! *layer* from each iteration. A layer here is one iteration's slice of a tensor, not a layer of a
//! network. The loop's gradient takes two more loops:
//!
//! 1. One runs the body again, to stack the carried values that each iteration started from.
//! 2. One goes through the iterations backwards. Each time it computes the body from those saved
//!    values, and differentiates it.

use whaam_ir::{Builder, Dim, Graph, Node, Op, Region, Result, Val};

use super::{Call, Gradient, in_places_of, with_explicit_zeros};

/// How the backward loop gets the gradient of one of the forward loop's inputs.
#[derive(Clone, Copy, PartialEq)]
enum Treatment {
    /// It needs none.
    Skipped,
    /// The input is carried, and so is its gradient.
    Carried,
    /// The input is a capture, whose gradient is a running sum over the iterations.
    Summed,
    /// The input is a capture of which each iteration reads only its own layer along `axis`, as Scan
    /// does. The layers' gradients are stacked, where a running sum would copy all of it each time.
    Stacked { axis: usize },
}

/// The gradients of the inputs of a loop of `count` iterations, of which the first `carried` are carried.
pub(super) fn gradients<'b>(
    call: &Call<'_, 'b>,
    body: &Region,
    count: Dim,
    carried: usize,
) -> Result<Vec<Gradient<'b>>> {
    let Call { b, inputs, output_gradients, .. } = *call;
    let saved = save_carried_values(b, body, count, carried, inputs)?;

    let scanned_axes = scanned_axes(body, carried);
    let (of_last_carried, of_stacks) = output_gradients.split_at(carried);
    let backward = BackwardLoop {
        body: with_layers_as_inputs(body, &scanned_axes)?,
        count,
        carried,
        treatments: treatments(call, carried, &scanned_axes),
        scanned_axes,
        stack_gradients: of_stacks,
    };

    // A carried gradient starts as that of the loop's output, and a running sum as zeros.
    let mut starts = of_last_carried.to_vec();
    starts.resize(inputs.len(), None);
    let mut state = Vec::new();
    for (start, treatment) in
        with_explicit_zeros(&starts, inputs).into_iter().zip(&backward.treatments)
    {
        if matches!(treatment, Treatment::Carried | Treatment::Summed) {
            state.push(start);
        }
    }
    let mut captures = [&saved, &inputs[carried..]].concat();
    captures.extend(of_stacks.iter().flatten());

    let results = b.repeat(count, &state, &captures, |step, state, captures| {
        backward.iteration(step, state, captures)
    })?;
    let (last_state, stacks) = results.split_at(state.len());
    Ok(backward.input_gradients(inputs, last_state, stacks))
}

/// For each carried value, a stack of what it was at the start of each iteration.
fn save_carried_values<'b>(
    b: &'b Builder,
    body: &Graph,
    count: Dim,
    carried: usize,
    inputs: &[Val<'b>],
) -> Result<Vec<Val<'b>>> {
    // The same body, but its outputs are the next carried values and then, to be stacked, those that
    // it was given. They start at input 1, since input 0 is the number of the iteration.
    let saving_body = body.sliced(&[&body.outputs[..carried], &body.inputs[1..=carried]].concat());
    let outputs = b.node(Op::Loop { count, carried }, inputs, vec![saving_body.into()]);
    b.check()?;
    Ok(outputs[carried..].to_vec())
}

fn treatments(
    call: &Call<'_, '_>,
    carried: usize,
    scanned_axes: &[Option<usize>],
) -> Vec<Treatment> {
    let mut treatments = Vec::new();
    for (position, input) in call.inputs.iter().enumerate() {
        let treatment = if position < carried && input.dtype().is_differentiable() {
            // Even if it is not wanted, it may come to depend on a wanted value in a later iteration.
            Treatment::Carried
        } else if !call.is_wanted[position] {
            Treatment::Skipped
        } else if let Some(axis) = scanned_axes[position] {
            Treatment::Stacked { axis }
        } else {
            Treatment::Summed
        };
        treatments.push(treatment);
    }
    treatments
}

/// What the backward loop is built from.
struct BackwardLoop<'a, 'b> {
    /// The forward loop's body, which takes single layers in place of scanned captures.
    body: Graph,
    count: Dim,
    carried: usize,
    /// For each input of the forward loop.
    treatments: Vec<Treatment>,
    /// For each input of the forward loop, the axis of which each iteration reads only its own layer.
    scanned_axes: Vec<Option<usize>>,
    /// The gradients of the forward loop's stacks.
    stack_gradients: &'a [Gradient<'b>],
}

impl BackwardLoop<'_, '_> {
    /// The backward loop's body.
    ///
    /// `state` has the carried gradients and then the running sums. `captures` has the saved carried
    /// values, the forward loop's captures, and those gradients of its stacks that exist. The result
    /// is the next state, followed by the gradients of this iteration's layers.
    fn iteration<'r>(
        &self,
        step: Val<'r>,
        state: &[Val<'r>],
        captures: &[Val<'r>],
    ) -> Result<Vec<Val<'r>>> {
        let b = step.builder;
        let iteration = b.dim_value(self.count - 1) - step;
        let (forward_inputs, stack_gradients) = captures.split_at(self.treatments.len());

        let mut inputs = vec![iteration];
        for (position, &input) in forward_inputs.iter().enumerate() {
            let axis = if position < self.carried { Some(0) } else { self.scanned_axes[position] };
            inputs.push(axis.map_or(input, |axis| input.gather(axis, iteration)));
        }
        let layer_gradients: Vec<_> =
            stack_gradients.iter().map(|stack| stack.gather(0, iteration)).collect();

        let mut state = state.iter().copied();
        let mut output_gradients = Vec::new();
        for &treatment in &self.treatments[..self.carried] {
            output_gradients.push(if treatment == Treatment::Carried {
                state.next()
            } else {
                None
            });
        }
        // Only stacks that have a gradient were captured, so the others get their `None` back.
        output_gradients.extend(in_places_of(self.stack_gradients, &layer_gradients));
        let mut running_sums = state;

        // The number of the iteration has no gradient.
        let mut is_wanted = vec![false];
        is_wanted.extend(self.treatments.iter().map(|&treatment| treatment != Treatment::Skipped));
        let call =
            Call { b, inputs: &inputs, output_gradients: &output_gradients, is_wanted: &is_wanted };
        let mut gradients = call.differentiate_region(&self.body)?.into_iter();

        let mut next_state = Vec::new();
        let mut layers = Vec::new();
        for treatment in &self.treatments {
            match treatment {
                Treatment::Skipped => {}
                Treatment::Carried => next_state.extend(gradients.next()),
                Treatment::Summed => {
                    let sum = running_sums.next().expect("each summed capture has a running sum");
                    next_state.extend(gradients.next().map(|term| sum + term));
                }
                Treatment::Stacked { .. } => layers.extend(gradients.next()),
            }
        }
        Ok([next_state, layers].concat())
    }

    /// The gradients of the forward loop's `inputs`, from the backward loop's results.
    fn input_gradients<'v>(
        &self,
        inputs: &[Val<'v>],
        last_state: &[Val<'v>],
        stacks: &[Val<'v>],
    ) -> Vec<Gradient<'v>> {
        let mut last_state = last_state.iter().copied();
        let mut stacks = stacks.iter();
        let mut gradients = Vec::new();
        for (input, &treatment) in inputs.iter().zip(&self.treatments) {
            gradients.push(match treatment {
                Treatment::Skipped => None,
                Treatment::Carried | Treatment::Summed => last_state.next(),
                // The layers were stacked last first, and the loop may not have read all of them.
                Treatment::Stacked { axis } => stacks.next().map(|stack| {
                    let unread = input.dim(axis) - self.count;
                    stack.flip(0).move_axis(0, axis).pad(axis, [Dim::ZERO, unread], 0.0)
                }),
            });
        }
        gradients
    }
}

/// If `node` of a loop's `body` reads the current iteration's layer of a value, the axis of that.
fn layer_axis(body: &Graph, node: &Node) -> Option<usize> {
    let Op::Gather(axis) = node.op else { return None };
    let mut index = node.inputs[1];
    if let Some(check) = body.producer(index)
        && matches!(check.op, Op::CheckIndex { .. })
    {
        index = check.inputs[0];
    }
    let iteration = body.inputs[0];
    (index == iteration).then_some(axis)
}

/// For each input of a loop, the axis along which it is scanned: it is a capture, and the body reads
/// nothing of it but the current iteration's layer.
fn scanned_axes(body: &Graph, carried: usize) -> Vec<Option<usize>> {
    let use_counts = body.use_counts();
    let mut axis_of_value = vec![None; body.value_count()];
    for node in body.nodes() {
        if let Some(axis) = layer_axis(body, node) {
            let source = node.inputs[0].index();
            if use_counts[source] == 1 {
                axis_of_value[source] = Some(axis);
            }
        }
    }

    let captures = &body.inputs[1 + carried..];
    let mut axes = vec![None; carried];
    axes.extend(captures.iter().map(|capture| axis_of_value[capture.index()]));
    axes
}

/// `body`, changed to take the current layer of each scanned capture instead of gathering it.
fn with_layers_as_inputs(body: &Graph, scanned_axes: &[Option<usize>]) -> Result<Graph> {
    let b = Builder::default();
    let mut is_scanned = vec![false; body.value_count()];
    let iteration = b.input(body.ty(body.inputs[0]).clone());
    let mut inputs = vec![iteration];
    for (&input, &axis) in body.inputs[1..].iter().zip(scanned_axes) {
        let mut ty = body.ty(input).clone();
        if let Some(axis) = axis {
            ty.shape.remove(axis);
            is_scanned[input.index()] = true;
        }
        inputs.push(b.input(ty));
    }

    let outputs = b.replay(body, &inputs, |node, inputs| {
        // The gather is a scanned capture's only reader.
        let is_gather = node.inputs.first().is_some_and(|input| is_scanned[input.index()]);
        Ok(if is_gather { vec![inputs[0]] } else { b.copy(node, inputs) })
    })?;
    b.finish(&outputs)
}
