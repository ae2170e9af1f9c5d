//! Decides whether a model can run a batch at a time, with the results joined afterwards.
//!
//! It can if every input and output has a row for each example, whose shape does not depend on the
//! batch size. The program's symbolic shapes are evaluated at made-up lengths to see that.

use std::collections::HashSet;

use whaam_data::BatchOptions;
use whaam_ir::{Bindings, Dim, Program, TensorType};

use crate::data::examples::Examples;
use crate::session::default_inputs::DefaultInputs;

// No fixed axis is likely to equal these batch sizes by chance.
const SMALL_BATCH: i64 = 13;
const LARGE_BATCH: i64 = 17;
const SHORT_LENGTH: i64 = 64;
const LONG_LENGTH: i64 = 128;

type Shape = Vec<Dim>;

/// How to pad batches so that each output has rows of one shape, or none if they cannot be joined.
pub(super) fn padding(
    program: &Program,
    defaults: &DefaultInputs,
    examples: &Examples,
) -> Option<BatchOptions> {
    let fed = program.feeds.iter().filter(|port| !defaults.provides(&port.name));
    let inputs: Vec<_> = fed.map(|port| &port.ty).collect();
    let outputs: Vec<_> =
        program.entries[0].outputs.iter().map(|&output| program.graph.ty(output)).collect();
    if inputs.is_empty() || !outputs.iter().all(|ty| is_shaped_by_inputs(ty)) {
        return None;
    }

    let all = [&inputs[..], &outputs[..]].concat();
    let small = shapes_at(&all, &inputs, SMALL_BATCH, SHORT_LENGTH)?;
    let large = shapes_at(&all, &inputs, LARGE_BATCH, SHORT_LENGTH)?;
    if !share_first_axis(&small) || !share_first_axis(&large) {
        return None;
    }
    if small.iter().zip(&large).any(|(small, large)| small[1..] != large[1..]) {
        return None;
    }

    // An output with a value for each token is as wide as its batch was padded.
    let short = shapes_at(&outputs, &inputs, SMALL_BATCH, SHORT_LENGTH)?;
    let long = shapes_at(&outputs, &inputs, SMALL_BATCH, LONG_LENGTH)?;
    Some(if short == long { examples.least_padding() } else { examples.equal_padding() })
}

/// Those of the outputs called `names` that are `[1, batch, ...]`, as skl2onnx makes some labels.
pub(super) fn sideways_outputs(program: &Program, names: &[String]) -> HashSet<String> {
    let is_batch = |dim: &Dim| {
        dim.is_symbol() && program.feeds.iter().any(|port| port.ty.shape.first() == Some(dim))
    };
    let mut sideways = HashSet::new();
    for (name, &output) in names.iter().zip(&program.entries[0].outputs) {
        if let [first, second, ..] = &program.graph.ty(output).shape[..]
            && *first == Dim::ONE
            && is_batch(second)
        {
            sideways.insert(name.clone());
        }
    }
    sideways
}

/// Whether `ty` holds numbers in a shape that no value decides, as that of a NonZero would be.
fn is_shaped_by_inputs(ty: &TensorType) -> bool {
    ty.dtype.is_plain() && ty.shape.iter().all(|dim| dim.newest_measurement().is_none())
}

/// The shapes of `types` if the open first axes of `inputs` have `batch_size`, and all other open
/// axes have `length`.
fn shapes_at(
    types: &[&TensorType],
    inputs: &[&TensorType],
    batch_size: i64,
    length: i64,
) -> Option<Vec<Shape>> {
    let mut bindings = Bindings::assuming(length);
    for input in inputs {
        if let Some(&batch_axis) = input.shape.first()
            && batch_axis.is_symbol()
        {
            bindings.bind(batch_axis, batch_size);
        }
    }
    let mut shapes = Vec::new();
    for ty in types {
        shapes.push(ty.shape.iter().map(|&dim| bindings.eval(dim).ok()).collect::<Option<_>>()?);
    }
    Some(shapes)
}

fn share_first_axis(shapes: &[Shape]) -> bool {
    shapes.iter().all(|shape| !shape.is_empty() && shape.first() == shapes[0].first())
}
