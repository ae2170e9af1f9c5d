//! What the cases are made of, which other crates' tests use too: seeded tensors, the wrapping of a
//! formula as a graph and of a graph as a program, and the comparison of results.

use std::ops::Range;

use fastrand::Rng;
use whaam_ir::{
    Builder, DType, Dim, Element, Entry, Graph, Pads, Port, Program, Result, StateSlot, Tensor,
    TensorView, Val, Window, WindowAxis, ensure,
};

/// Floats from -2 to 2.
pub fn random(rng: &mut Rng, shape: &[usize]) -> Tensor {
    let values = (0..shape.iter().product()).map(|_| rng.f64() * 4.0 - 2.0);
    Tensor::from_floats(DType::F32, shape, values).unwrap()
}

/// A [`random`] tensor of each shape, with the same floats on every call.
pub fn randoms(shapes: &[&[usize]]) -> Vec<Tensor> {
    let mut rng = Rng::with_seed(3);
    shapes.iter().map(|shape| random(&mut rng, shape)).collect()
}

/// Int64s from `range`.
pub(crate) fn random_integers(rng: &mut Rng, shape: &[usize], range: Range<i64>) -> Tensor {
    let values: Vec<_> = (0..shape.iter().product()).map(|_| rng.i64(range.clone())).collect();
    Tensor::new(&values, shape).unwrap()
}

pub(crate) fn vector<T: Element>(values: &[T]) -> Tensor {
    Tensor::new(values, &[values.len()]).unwrap()
}

/// A window of `size` by `size` taps that moves by one, with `padding` on all sides.
pub(crate) fn square_window(size: usize, padding: i64) -> Window {
    vec![WindowAxis { size, stride: 1, dilation: 1, pads: Pads::new(padding, padding) }; 2]
}

/// A shape of known sizes.
pub fn dims(shape: &[usize]) -> Vec<Dim> {
    shape.iter().map(|&len| len.into()).collect()
}

/// From a builder and a graph's inputs to its outputs.
type Formula<'f> = &'f dyn for<'b> Fn(&'b Builder, &[Val<'b>]) -> Vec<Val<'b>>;

/// The graph of `formula` on values of the same types as `inputs`.
pub fn graph_of(
    inputs: &[Tensor],
    formula: impl for<'b> Fn(&'b Builder, &[Val<'b>]) -> Vec<Val<'b>>,
) -> Graph {
    build_graph(inputs, &formula)
}

fn build_graph(inputs: &[Tensor], formula: Formula<'_>) -> Graph {
    let builder = Builder::default();
    let values: Vec<_> = inputs.iter().map(|input| builder.input(input.ty())).collect();
    builder.finish(&formula(&builder, &values)).unwrap()
}

/// The program with one entry, which feeds every input of `graph` under the names "0", "1" and so on.
pub fn program(graph: &Graph) -> Program {
    let mut feeds = Vec::new();
    for (position, &value) in graph.inputs.iter().enumerate() {
        feeds.push(Port { name: position.to_string(), ty: graph.ty(value).clone(), value });
    }
    let entry = Entry {
        feeds: (0..feeds.len()).collect(),
        outputs: graph.outputs.clone(),
        ..Entry::default()
    };
    Program { graph: graph.clone(), feeds, state: Vec::new(), entries: vec![entry] }
}

/// Like [`program`], but the last inputs are state, with these first values.
pub fn program_with_state(graph: &Graph, state: &[Tensor]) -> Program {
    let feed_count = graph.inputs.len() - state.len();
    let mut program = program(graph);
    program.entries[0].feeds.truncate(feed_count);
    for (port, tensor) in program.feeds.split_off(feed_count).into_iter().zip(state) {
        let initial = Some(tensor.clone());
        program.state.push(StateSlot { port, initial, layout_of: None, is_frozen: false });
    }
    program
}

/// Calls `run` with `inputs` under the names that [`program`] gives them.
pub fn with_feeds<R>(inputs: &[Tensor], run: impl FnOnce(&[(&str, TensorView<'_>)]) -> R) -> R {
    let names: Vec<_> = (0..inputs.len()).map(|position| position.to_string()).collect();
    let mut feeds = Vec::new();
    for (name, input) in names.iter().zip(inputs) {
        feeds.push((name.as_str(), input.view()));
    }
    run(&feeds)
}

/// Fails at the first output that differs from the expected one. Floats may differ by `tolerance`
/// times the largest finite value in the expected tensor, or times 1 if that is more.
pub fn compare(found: &[Tensor], expected: &[Tensor], tolerance: f64) -> Result<()> {
    let count = expected.len();
    ensure!(found.len() == count, Internal, "{} outputs, expected {count}", found.len());
    for output in 0..count {
        compare_output(output, &found[output], &expected[output], tolerance)?;
    }
    Ok(())
}

fn compare_output(output: usize, found: &Tensor, expected: &Tensor, tolerance: f64) -> Result<()> {
    let ty = expected.ty();
    ensure!(found.ty() == ty, Internal, "output {output} is {}, expected {ty}", found.ty());

    let is_float = ty.dtype.is_float();
    let mut finite_values = expected.floats();
    finite_values.retain(|value| value.is_finite());
    let scale = largest_magnitude(&finite_values).max(1.0);
    let allowed = if is_float { tolerance * scale } else { 0.0 };

    for (offset, (found, expected)) in found.floats().into_iter().zip(expected.floats()).enumerate()
    {
        // Equal infinities have no difference to measure.
        let is_same = found == expected || (found.is_nan() && expected.is_nan());
        ensure!(
            is_same || (found - expected).abs() <= allowed,
            Internal,
            "output {output}, element {offset}: {found}, expected {expected}"
        );
    }
    // Doubles hide the low bits of large integers.
    ensure!(
        is_float || found == expected,
        Internal,
        "output {output} has other bits than expected"
    );
    Ok(())
}

/// NaNs do not count.
pub(crate) fn largest_magnitude(values: &[f64]) -> f64 {
    values.iter().map(|value| value.abs()).fold(0.0, f64::max)
}
