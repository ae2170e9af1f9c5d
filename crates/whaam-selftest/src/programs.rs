//! Random programs, which test the compiler's handling of memory more than its kernels.
//!
//! Bugs in sharing and overwriting buffers show only in particular mixtures of views, in-place
//! updates and state, which nobody would think to write by hand. A program here is a random chain of
//! such ops on small tensors of rank 3, then its gradients, and then an update of its variables.

use fastrand::Rng;
use whaam_ir::{
    Binary, Builder, Combine, Composite, DType, Graph, IndexKind, MatMulAxis, Op, Origin, Phase,
    Program, Result, Span, Split, StateUpdate, Tensor, Unary, Val,
};
use whaam_train::backpropagate;

use crate::values::{largest_magnitude, vector};
use crate::{Open, TOLERANCE, compare, dims, program_with_state, random, with_feeds};

/// How many of a graph's inputs are fed. The others are variables.
pub const FEEDS: usize = 2;
const VARIABLES: usize = 3;
/// The rank of every value.
const RANK: usize = 3;
/// An axis longer than this is not made longer still.
const MAX_GROWING_LEN: usize = 8;

/// A graph that gives some values, the gradients of all inputs, and then the variables' next values,
/// with a tensor for each of its inputs.
pub fn generate(seed: u64) -> (Graph, Vec<Tensor>) {
    let mut rng = Rng::with_seed(seed);
    let shape = [rng.usize(2..5), rng.usize(1..5), rng.usize(1..5)];
    let tensors: Vec<_> = (0..FEEDS + VARIABLES).map(|_| random(&mut rng, &shape)).collect();

    let builder = Builder::default();
    let inputs: Vec<_> = tensors.iter().map(|tensor| builder.input(tensor.ty())).collect();
    let mut generator = Generator { builder: &builder, rng, values: inputs.clone() };
    for _ in 0..generator.rng.usize(1..25) {
        generator.grow();
    }

    let mut outputs = vec![generator.pick(), generator.pick()];
    let loss = (outputs[0] * generator.pick_with_shape(&sizes(outputs[0]))).sum_to(&[]);
    let one = builder.scalar(DType::F32, 1.0);
    let gradients = backpropagate(&builder, &[(loss, one)], &inputs).unwrap();
    outputs.extend(gradients.iter().flatten());

    // A variable takes a step, or else becomes a view of any value, even of another variable.
    builder.set_origin(Origin { source: None, phase: Phase::Update });
    for (&variable, &gradient) in inputs.iter().zip(&gradients).skip(FEEDS) {
        outputs.push(match gradient {
            Some(gradient) if generator.rng.bool() => variable - gradient * 0.01,
            _ => generator.pick_with_shape(&shape),
        });
    }
    (builder.finish(&outputs).unwrap(), tensors)
}

/// The program of a [generated](generate) graph: its variables are state, which its last outputs update.
pub fn with_variables(graph: &Graph, inputs: &[Tensor]) -> Program {
    let mut program = program_with_state(graph, &inputs[FEEDS..]);
    let entry = &mut program.entries[0];
    let next_values = entry.outputs.split_off(entry.outputs.len() - VARIABLES);
    for (slot, value) in next_values.into_iter().enumerate() {
        entry.updates.push(StateUpdate { slot, value });
    }
    program
}

/// The tolerance for a generated graph. Rounding errors follow the largest number anywhere in it, and
/// not the size of each result.
pub fn tolerance(graph: &Graph, inputs: &[Tensor]) -> f64 {
    let all_values: Vec<_> = graph.nodes().iter().flat_map(|node| node.outputs.clone()).collect();
    let mut largest = 1.0_f64;
    for tensor in whaam_reference::run(&graph.sliced(&all_values), inputs).unwrap() {
        if tensor.dtype().is_float() {
            largest = largest.max(largest_magnitude(&tensor.floats()));
        }
    }
    TOLERANCE * largest
}

/// Runs the program of `seed` twice, and compares its results and its variables with the reference's.
pub fn check(seed: u64, open: Open<'_>) -> Result<()> {
    let (graph, mut inputs) = generate(seed);
    let engine = open(with_variables(&graph, &inputs))?;
    for _ in 0..2 {
        let expected = whaam_reference::run(&graph, &inputs)?;
        let tolerance = tolerance(&graph, &inputs);

        let mut found = with_feeds(&inputs[..FEEDS], |feeds| engine.run(0, feeds, None))?;
        for slot in 0..VARIABLES {
            // A copy, since the engine would not overwrite state in place while it is shared.
            let variable = engine.read_state(slot)?.view().to_tensor()?;
            found.push(variable.clone());
            inputs[FEEDS + slot] = variable;
        }
        compare(&found, &expected, tolerance)?;
    }
    Ok(())
}

fn sizes(value: Val<'_>) -> Vec<usize> {
    value.ty().sizes().unwrap()
}

/// Grows a graph, one random op at a time.
struct Generator<'b> {
    builder: &'b Builder,
    rng: Rng,
    /// What later ops may read. The first is a feed.
    values: Vec<Val<'b>>,
}

/// A window of a value, whose place is known only at run time.
struct DynamicWindow<'b> {
    axes: Vec<usize>,
    starts: Val<'b>,
    shape: Vec<usize>,
}

impl<'b> Generator<'b> {
    fn grow(&mut self) {
        let mut value = self.random_op();
        // This keeps values near 1, so that one tolerance fits all.
        if self.one_in(4) {
            value = value.apply(Unary::Sin);
        }
        self.values.push(value);
    }

    fn random_op(&mut self) -> Val<'b> {
        let x = self.pick();
        let axis = self.rng.usize(..RANK);
        let combine = if self.rng.bool() { Combine::Add } else { Combine::Replace };
        let mut shape = sizes(x);
        match self.rng.u8(..14) {
            0 => {
                shape[axis] = self.rng.usize(1..5);
                self.view_with_shape(x, &shape)
            }
            1 => {
                self.rng.shuffle(&mut shape);
                x.reshape(&dims(&shape))
            }
            2 | 3 => {
                let function = [Binary::Add, Binary::Sub, Binary::Mul][self.rng.usize(..3)];
                x.binary(function, self.pick_with_shape(&shape))
            }
            4 => x.apply(Unary::Tanh),
            5 | 6 => self.select(x),
            7 => {
                let DynamicWindow { axes, starts, shape } = self.dynamic_window(x);
                let sizes = axes.iter().map(|&axis| shape[axis].into()).collect();
                self.builder.op(Op::DynamicSlice { axes, sizes }, &[x, starts])
            }
            8 => {
                let DynamicWindow { axes, starts, shape } = self.dynamic_window(x);
                let update = self.pick_with_shape(&shape);
                let op = Op::DynamicUpdate { axes, combine, overlaps: true };
                self.builder.op(op, &[x, starts, update])
            }
            9 => {
                let len = shape[axis];
                shape[axis] = self.rng.usize(1..=len);
                let span = self.span(axis, len, shape[axis]);
                x.update_slice(span, combine, self.pick_with_shape(&shape))
            }
            10 => self.matmul(x, [MatMulAxis::Rows, MatMulAxis::Depth, MatMulAxis::Columns][axis]),
            11 => {
                // These may lie just outside the axis at either end.
                let indices = [(); 3].map(|()| self.rng.i64(-1..=shape[axis] as i64));
                x.gather(axis, self.builder.constant(vector(&indices)))
            }
            12 => x - x.mean(&[axis]).apply(Composite::Softmax),
            _ if shape[axis] > MAX_GROWING_LEN => x.sum(&[axis]),
            _ => self.builder.concat(&[x, self.pick_with_shape(&shape)], axis),
        }
    }

    fn select(&mut self, x: Val<'b>) -> Val<'b> {
        let shape = sizes(x);
        // The condition comes straight from a feed, so that rounding cannot flip it.
        let condition = self.view_with_shape(self.values[0], &shape).greater(0.0);
        let other = self.pick_with_shape(&shape);
        if self.rng.bool() { condition.select(x, other) } else { (!condition).select(other, x) }
    }

    /// Multiplies by a batch of matrices or by a shared one, and may ask for two pieces.
    fn matmul(&mut self, left: Val<'b>, split_axis: MatMulAxis) -> Val<'b> {
        let shape = sizes(left);
        let depth = shape[2];
        let right = if self.rng.bool() {
            self.pick_with_shape(&[1, depth, 3]).squeeze(&[0])
        } else {
            self.pick_with_shape(&[shape[0], depth, 3])
        };
        let split = if self.rng.bool() { Some(Split { axis: split_axis, count: 2 }) } else { None };
        left.split_matmul(right, split) * 0.5
    }

    fn one_in(&mut self, chances: u8) -> bool {
        self.rng.u8(..chances) == 0
    }

    /// Any value. Recent ones are likelier, so that chains form and operands die.
    fn pick(&mut self) -> Val<'b> {
        let reach = if self.rng.bool() { 2 } else { self.values.len() };
        self.values[self.values.len() - 1 - self.rng.usize(..reach)]
    }

    fn pick_with_shape(&mut self, shape: &[usize]) -> Val<'b> {
        let value = self.pick();
        self.view_with_shape(value, shape)
    }

    /// Gives `value` this `shape` by views alone. An axis that is too long is sliced, and one that is
    /// too short is sliced to length 1 and then broadcast.
    fn view_with_shape(&mut self, mut value: Val<'b>, shape: &[usize]) -> Val<'b> {
        if self.one_in(3) {
            value = value.permute(&self.shuffled_axes());
        }
        for (axis, len) in sizes(value).into_iter().enumerate() {
            let wanted = shape[axis];
            if len != wanted {
                let count = if len > wanted { wanted } else { 1 };
                value = value.slice(self.span(axis, len, count));
            }
        }
        value.broadcast(&dims(shape))
    }

    fn shuffled_axes(&mut self) -> Vec<usize> {
        let mut axes = Vec::from_iter(0..RANK);
        self.rng.shuffle(&mut axes);
        axes
    }

    /// `count` evenly spaced positions of an `axis` of `len`, which may run backwards.
    fn span(&mut self, axis: usize, len: usize, count: usize) -> Span {
        let step = if count > 1 { self.rng.usize(1..=(len - 1) / (count - 1)) } else { 1 };
        let start = self.rng.usize(..len - (count - 1) * step);
        let step = step as i64;
        if self.one_in(4) {
            Span { axis, start: (len - 1 - start).into(), len: count.into(), step: -step }
        } else {
            Span { axis, start: start.into(), len: count.into(), step }
        }
    }

    /// A window of `x`, which may wrap around its ends.
    fn dynamic_window(&mut self, x: Val<'b>) -> DynamicWindow<'b> {
        let mut axes = self.shuffled_axes();
        axes.truncate(self.rng.usize(1..=RANK));
        let mut shape = sizes(x);
        let starts: Vec<_> = axes.iter().map(|&axis| self.rng.i64(0..shape[axis] as i64)).collect();
        for &axis in &axes {
            shape[axis] = self.rng.usize(1..=shape[axis]);
        }
        // Behind a check, the starts are computed at run time.
        let check = Op::CheckIndex { len: 1000.into(), kind: IndexKind::Start };
        let starts = self.builder.constant(vector(&starts)).apply(check);
        DynamicWindow { axes, starts, shape }
    }
}
