//! Seeded inputs, programs around graphs, and the comparison of results.

use std::ops::Range;

use fastrand::Rng;
use whaam_ir::{
    Builder, DType, Dim, Entry, Graph, Port, Program, Result, StateSlot, Tensor, TensorView, Val,
    ensure,
};

/// Floats from -2 to 2.
pub fn random(rng: &mut Rng, shape: &[usize]) -> Tensor {
    let values = (0..shape.iter().product()).map(|_| rng.f64() * 4.0 - 2.0);
    Tensor::from_floats(DType::F32, shape, values).unwrap()
}

/// The same floats on every call.
pub fn randoms(shapes: &[&[usize]]) -> Vec<Tensor> {
    let mut rng = Rng::with_seed(3);
    shapes.iter().map(|shape| random(&mut rng, shape)).collect()
}

pub(crate) fn integers(rng: &mut Rng, shape: &[usize], range: Range<i64>) -> Tensor {
    let values: Vec<_> = (0..shape.iter().product()).map(|_| rng.i64(range.clone())).collect();
    Tensor::new(&values, shape).unwrap()
}

/// A shape of known sizes.
pub fn dims(shape: &[usize]) -> Vec<Dim> {
    shape.iter().map(|&len| len.into()).collect()
}

/// The graph of `function` on values like `inputs`.
pub fn graph_of(
    inputs: &[Tensor],
    function: impl for<'b> Fn(&'b Builder, &[Val<'b>]) -> Vec<Val<'b>>,
) -> Graph {
    let b = Builder::default();
    let x: Vec<_> = inputs.iter().map(|input| b.input(input.ty())).collect();
    b.finish(&function(&b, &x)).unwrap()
}

/// The program that feeds every input of `graph`, under the names "0", "1" and so on.
pub fn program(graph: &Graph) -> Program {
    let port = |(at, &value): (usize, _)| Port {
        name: at.to_string(),
        ty: graph.ty(value).clone(),
        value,
    };
    let feeds: Vec<_> = graph.inputs.iter().enumerate().map(port).collect();
    let entry = Entry {
        feeds: (0..feeds.len()).collect(),
        outputs: graph.outputs.clone(),
        ..Entry::default()
    };
    Program { graph: graph.clone(), feeds, state: Vec::new(), entries: vec![entry] }
}

/// The same, in which the last inputs are state with these first values.
pub fn program_with_state(graph: &Graph, state: &[Tensor]) -> Program {
    let (mut program, feeds) = (program(graph), graph.inputs.len() - state.len());
    let slot = |(port, initial): (_, &Tensor)| StateSlot {
        port,
        initial: Some(initial.clone()),
        layout_of: None,
        is_frozen: false,
    };
    program.state = program.feeds.drain(feeds..).zip(state).map(slot).collect();
    program.entries[0].feeds.truncate(feeds);
    program
}

/// Gives `inputs` the names that [`program`] does.
pub fn with_feeds<R>(inputs: &[Tensor], run: impl FnOnce(&[(&str, TensorView<'_>)]) -> R) -> R {
    let names: Vec<_> = (0..inputs.len()).map(|at| at.to_string()).collect();
    run(&names.iter().zip(inputs).map(|(name, x)| (name.as_str(), x.view())).collect::<Vec<_>>())
}

/// Floats may differ by `tolerance` times the largest expected value, or times 1.
pub fn compare(got: &[Tensor], want: &[Tensor], tolerance: f64) -> Result<()> {
    ensure!(got.len() == want.len(), Internal, "{} outputs, expected {}", got.len(), want.len());
    for (output, (got, want)) in got.iter().zip(want).enumerate() {
        ensure!(
            got.ty() == want.ty(),
            Internal,
            "output {output} is {}, expected {}",
            got.ty(),
            want.ty()
        );
        let scale =
            want.floats().into_iter().filter(|x| x.is_finite()).fold(1.0, |a, b| b.abs().max(a));
        let allowed = if want.dtype().is_float() { tolerance * scale } else { 0.0 };
        for (at, (got, want)) in got.floats().into_iter().zip(want.floats()).enumerate() {
            let close =
                got == want || (got - want).abs() <= allowed || (got.is_nan() && want.is_nan());
            ensure!(close, Internal, "output {output}, element {at}: {got}, expected {want}");
        }
        // Doubles hide the low bits of large integers.
        ensure!(
            want.dtype().is_float() || got == want,
            Internal,
            "output {output} has other bits than expected"
        );
    }
    Ok(())
}
