//! Random programs, rich in all that shares or overwrites memory.

use fastrand::Rng;
use whaam_ir::{
    Binary, Builder, Combine, Composite, DType, Graph, IndexKind, MatMulAxis, Op, Origin, Phase,
    Program, Result, Span, Split, Tensor, Unary, Val,
};
use whaam_train::backpropagate;

use crate::{Open, compare, dims, program_with_state, random, with_feeds};

/// How many of a graph's inputs are fed. The others are variables.
pub const FEEDS: usize = 2;
const VARIABLES: usize = 3;

struct Generator<'b> {
    b: &'b Builder,
    rng: Rng,
    values: Vec<Val<'b>>,
}

fn sizes(x: Val<'_>) -> Vec<usize> {
    x.ty().sizes().unwrap()
}

impl<'b> Generator<'b> {
    /// Recent values are likelier, so that chains form and operands die.
    fn pick(&mut self) -> Val<'b> {
        let reach = if self.rng.bool() { 2 } else { self.values.len() };
        self.values[self.values.len() - 1 - self.rng.usize(..reach)]
    }

    fn span(&mut self, axis: usize, len: usize, count: usize) -> Span {
        let step = if count > 1 { self.rng.usize(1..=(len - 1) / (count - 1)) } else { 1 };
        let start = self.rng.usize(..len - (count - 1) * step);
        match self.rng.u8(..4) {
            0 => Span {
                axis,
                start: (len - 1 - start).into(),
                len: count.into(),
                step: -(step as i64),
            },
            _ => Span { axis, start: start.into(), len: count.into(), step: step as i64 },
        }
    }

    /// `x` under `shape`, by views alone.
    fn fitted(&mut self, mut x: Val<'b>, shape: &[usize]) -> Val<'b> {
        if self.rng.u8(..3) == 0 {
            let mut axes = [0, 1, 2];
            self.rng.shuffle(&mut axes);
            x = x.permute(&axes);
        }
        for (axis, (len, &wanted)) in sizes(x).into_iter().zip(shape).enumerate() {
            if len != wanted {
                x = x.slice(self.span(axis, len, if len > wanted { wanted } else { 1 }));
            }
        }
        x.broadcast(&dims(shape))
    }

    fn any(&mut self, shape: &[usize]) -> Val<'b> {
        let x = self.pick();
        self.fitted(x, shape)
    }

    /// A window of `x`: its axes, its starts, computed at run time, and its shape.
    fn window(&mut self, x: Val<'b>) -> (Vec<usize>, Val<'b>, Vec<usize>) {
        let (mut axes, mut shape) = (vec![0, 1, 2], sizes(x));
        self.rng.shuffle(&mut axes);
        axes.truncate(self.rng.usize(1..=3));
        let starts: Vec<_> = axes.iter().map(|&axis| self.rng.i64(0..shape[axis] as i64)).collect();
        axes.iter().for_each(|&axis| shape[axis] = self.rng.usize(1..=shape[axis]));
        let starts = self.b.constant(Tensor::new(&starts, &[starts.len()]).unwrap());
        (axes, starts.apply(Op::CheckIndex { len: 1000.into(), kind: IndexKind::Start }), shape)
    }

    fn grow(&mut self) -> Val<'b> {
        let (x, axis) = (self.pick(), self.rng.usize(..3));
        let (mut shape, combine) =
            (sizes(x), if self.rng.bool() { Combine::Add } else { Combine::Replace });
        match self.rng.u8(..14) {
            0 => {
                shape[axis] = self.rng.usize(1..5);
                self.fitted(x, &shape)
            }
            1 => {
                self.rng.shuffle(&mut shape);
                x.reshape(&dims(&shape))
            }
            2 | 3 => x.binary(
                [Binary::Add, Binary::Sub, Binary::Mul][self.rng.usize(..3)],
                self.any(&shape),
            ),
            4 => x.apply(Unary::Tanh),
            // Conditions come from a feed, so that rounding cannot flip one.
            5 | 6 => {
                let (condition, other) =
                    (self.fitted(self.values[0], &shape).greater(0.0), self.any(&shape));
                if self.rng.bool() {
                    condition.select(x, other)
                } else {
                    (!condition).select(other, x)
                }
            }
            7 => {
                let (axes, starts, window) = self.window(x);
                let sizes = axes.iter().map(|&axis| window[axis].into()).collect();
                self.b.op(Op::DynamicSlice { axes, sizes }, &[x, starts])
            }
            8 => {
                let (axes, starts, window) = self.window(x);
                self.b.op(
                    Op::DynamicUpdate { axes, combine, overlaps: true },
                    &[x, starts, self.any(&window)],
                )
            }
            9 => {
                let count = self.rng.usize(1..=shape[axis]);
                let span = self.span(axis, std::mem::replace(&mut shape[axis], count), count);
                x.update_slice(span, combine, self.any(&shape))
            }
            10 => {
                let shared = self.rng.bool();
                let right = self.any(&[if shared { 1 } else { shape[0] }, shape[2], 3]);
                let split = Split {
                    axis: [MatMulAxis::Rows, MatMulAxis::Depth, MatMulAxis::Columns][axis],
                    count: 2,
                };
                x.split_matmul(
                    if shared { right.squeeze(&[0]) } else { right },
                    self.rng.bool().then_some(split),
                ) * 0.5
            }
            11 => {
                let indices: Vec<_> =
                    (0..3).map(|_| self.rng.i64(-1..=shape[axis] as i64)).collect();
                x.gather(axis, self.b.constant(Tensor::new(&indices, &[3]).unwrap()))
            }
            12 => x - x.mean(&[axis]).apply(Composite::Softmax),
            _ if shape[axis] > 8 => x.sum(&[axis]),
            _ => self.b.concat(&[x, self.any(&shape)], axis),
        }
    }
}

/// A graph that gives some values, the gradients of all inputs, and then the variables' next values.
pub fn generate(seed: u64) -> (Graph, Vec<Tensor>) {
    let (b, mut rng) = (Builder::default(), Rng::with_seed(seed));
    let shape = [rng.usize(2..5), rng.usize(1..5), rng.usize(1..5)];
    let inputs: Vec<_> = (0..FEEDS + VARIABLES).map(|_| random(&mut rng, &shape)).collect();
    let leaves: Vec<_> = inputs.iter().map(|input| b.input(input.ty())).collect();
    let mut generator = Generator { b: &b, rng, values: leaves.clone() };
    for _ in 0..generator.rng.usize(1..25) {
        let value = generator.grow();
        // Values stay near 1, so that one tolerance fits all.
        generator.values.push(if generator.rng.u8(..4) == 0 {
            value.apply(Unary::Sin)
        } else {
            value
        });
    }
    let mut outputs = vec![generator.pick(), generator.pick()];
    let loss = (outputs[0] * generator.any(&sizes(outputs[0]))).sum_to(&[]);
    let gradients = backpropagate(&b, &[(loss, b.scalar(DType::F32, 1.0))], &leaves).unwrap();
    outputs.extend(gradients.iter().flatten());
    b.set_origin(Origin { source: None, phase: Phase::Update });
    for (&variable, gradient) in leaves.iter().zip(gradients).skip(FEEDS) {
        outputs.push(match gradient.filter(|_| generator.rng.bool()) {
            Some(gradient) => variable - gradient * 0.01,
            None => generator.any(&shape),
        });
    }
    (b.finish(&outputs).unwrap(), inputs)
}

/// The program of a [generated](generate) graph.
pub fn with_variables(graph: &Graph, inputs: &[Tensor]) -> Program {
    let mut program = program_with_state(graph, &inputs[FEEDS..]);
    let entry = &mut program.entries[0];
    entry.updates = entry
        .outputs
        .drain(entry.outputs.len() - VARIABLES..)
        .enumerate()
        .map(|(slot, value)| whaam_ir::StateUpdate { slot, value })
        .collect();
    program
}

/// Rounding errors follow the largest number anywhere in a program, not each result's own size.
pub fn tolerance(graph: &Graph, inputs: &[Tensor]) -> f64 {
    let everything: Vec<_> = graph.nodes().iter().flat_map(|node| node.outputs.clone()).collect();
    let values = whaam_reference::run(&graph.sliced(&everything), inputs).unwrap();
    let floats = values.iter().filter(|value| value.dtype().is_float()).flat_map(Tensor::floats);
    1e-5 * floats.fold(1.0, |largest, value| value.abs().max(largest))
}

/// Runs the program of `seed` twice, and compares its results and its variables with the reference's.
pub fn check(seed: u64, open: Open<'_>) -> Result<()> {
    let (graph, mut inputs) = generate(seed);
    let engine = open(with_variables(&graph, &inputs))?;
    for _ in 0..2 {
        let got = with_feeds(&inputs[..FEEDS], |feeds| engine.run(0, feeds, None))?;
        // Copies, since state that is shared would not be overwritten in place.
        let state = (0..VARIABLES).map(|slot| engine.read_state(slot)?.view().to_tensor());
        let state = state.collect::<Result<Vec<_>>>()?;
        let want = whaam_reference::run(&graph, &inputs)?;
        compare(&[got, state.clone()].concat(), &want, tolerance(&graph, &inputs))?;
        inputs.splice(FEEDS.., state);
    }
    Ok(())
}
