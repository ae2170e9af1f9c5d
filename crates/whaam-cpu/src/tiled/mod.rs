//! Runs a group of elementwise ops one cache-sized tile at a time.
//!
//! Each value of the group has a register, which holds one tile. Inputs that are already laid out
//! like a register are read where they lie, and the last op writes straight to the output. In a
//! group with row reductions, a tile is whole rows, and some values have one element for each.

mod convert;
mod routine;

use bytemuck::cast_slice_mut;
use whaam_compile::{MAX_FUSED_INPUTS, MAX_FUSED_NODES, MAX_FUSED_WIDTH};
use whaam_ir::{DType, Graph, Result, ValueId, error};
use whaam_kernels::{Isa, SCRATCH_LEN, Walk, Workers};

use self::convert::Target;
pub(crate) use self::routine::{Routine, routine};
use crate::frame::{Frame, Slot};
use crate::view::{InMemory, View};

const TILE: usize = MAX_FUSED_WIDTH;
const TILES_PER_TASK: usize = 16;
/// The extra line keeps registers from meeting in one set of the cache.
const REGISTER_BYTES: usize = TILE * size_of::<i64>() + 64;
const _: () = assert!(
    (MAX_FUSED_INPUTS + MAX_FUSED_NODES) * REGISTER_BYTES <= SCRATCH_LEN * size_of::<f32>()
);

/// The size of one element of `dtype` in a register.
fn lane_size(dtype: DType) -> usize {
    if dtype.is_integer() { size_of::<i64>() } else { size_of::<f32>() }
}

/// Elements in memory, in the order in which the group visits them.
struct Stream {
    slot: Slot,
    walk: Walk,
    dtype: DType,
    /// The number of elements in each row.
    width: usize,
    /// Where they start, if they are laid out as in a register.
    direct: Option<usize>,
}

#[derive(Clone, Copy)]
enum Place {
    Input(usize),
    Register(usize),
}

struct Instruction {
    routine: Routine,
    /// Each with the size of one of its rows.
    operands: Vec<(Place, usize)>,
    register: usize,
    row_size: usize,
}

/// A group, ready to run. Input `i` is loaded into register `i`.
pub(crate) struct Tiled {
    inputs: Vec<Stream>,
    instructions: Vec<Instruction>,
    output: Stream,
    /// The length of the longest rows, which is 1 in a group without reductions.
    width: usize,
}

fn has_rows(group: &Graph) -> bool {
    group.nodes().iter().any(|node| !node.op.is_elementwise())
}

fn row_width(group: &Graph, value: ValueId) -> usize {
    group.ty(value).shape.last().filter(|_| has_rows(group)).and_then(|dim| dim.size()).unwrap_or(1)
}

/// The layout of `leader`, but with whole rows if the group needs them.
pub(crate) fn visiting_order(group: &Graph, leader: &View) -> Vec<usize> {
    let mut order = leader.order();
    order.sort_by_key(|&axis| has_rows(group) && axis + 1 == leader.rank());
    order
}

impl Tiled {
    /// An input may share a buffer with the output only if it is the very same view.
    pub fn new(group: &Graph, inputs: &[View], output: &View) -> Result<Self> {
        let order = visiting_order(group, output);
        let width_of = |view: &View| if has_rows(group) { view.width() } else { 1 };
        let values = group.inputs.iter().chain(group.nodes().iter().flat_map(|node| &node.outputs));
        let width = values.map(|&value| row_width(group, value)).max().unwrap_or(1);
        let stream = |view: &View, may_be_direct: bool| {
            let (walk, dtype) = (view.permuted(&order).walk(), view.dtype);
            let direct =
                walk.contiguous().filter(|_| may_be_direct && dtype.size() == lane_size(dtype));
            Stream { slot: view.whole_buffer(), walk, dtype, width: width_of(view), direct }
        };
        let shares = |input: &View| input.buffer == output.buffer;
        assert!(inputs.iter().all(|input| !shares(input) || input.coincides(output)));
        let inputs: Vec<_> = inputs.iter().map(|input| stream(input, !shares(input))).collect();
        let output = stream(output, true);
        assert!(output.walk.is_injective());
        Ok(Self { instructions: assign_registers(group, &inputs)?, inputs, output, width })
    }

    pub fn run(&self, frame: &Frame<'_>, workers: &mut Workers<'_>) {
        let mut sources = [None; MAX_FUSED_INPUTS];
        for (source, input) in sources.iter_mut().zip(&self.inputs) {
            *source =
                (input.slot.buffer != self.output.slot.buffer).then(|| frame.read(input.slot));
        }
        let target = Target::new(self.output.dtype, frame.write(self.output.slot));
        let (isa, count) = (workers.isa, self.output.walk.count() / self.output.width);
        let rows = TILE / self.width;
        workers.for_each(count.div_ceil(rows * TILES_PER_TASK), &|task, scratch| {
            let start = task * rows * TILES_PER_TASK;
            for first in (start..count.min(start + rows * TILES_PER_TASK)).step_by(rows) {
                let tile = Tile {
                    first,
                    len: rows.min(count - first),
                    sources: &sources,
                    target: &target,
                };
                tile.run(isa, self, first == start, cast_slice_mut(scratch));
            }
        });
    }
}

/// Gives each result a register that no live value has, preferring one that is still in cache.
fn assign_registers(group: &Graph, inputs: &[Stream]) -> Result<Vec<Instruction>> {
    let mut places = vec![Place::Register(0); group.value_count()];
    for (position, (value, input)) in group.inputs.iter().zip(inputs).enumerate() {
        places[value.index()] =
            if input.direct.is_some() { Place::Input(position) } else { Place::Register(position) };
    }
    let mut free: Vec<usize> = (inputs.len()..inputs.len() + group.nodes().len()).rev().collect();
    let (mut reads_left, mut instructions) = (group.use_counts(), Vec::new());
    for node in group.nodes() {
        let missing = || error!(Internal, "{} cannot be part of a fused group", node.op.name());
        let (routine, register) = routine(group, node).zip(free.pop()).ok_or_else(missing)?;
        let size = |value| lane_size(group.ty(value).dtype) * row_width(group, value);
        let operands =
            node.inputs.iter().map(|&input| (places[input.index()], size(input))).collect();
        instructions.push(Instruction {
            routine,
            operands,
            register,
            row_size: size(node.outputs[0]),
        });
        places[node.outputs[0].index()] = Place::Register(register);
        for input in &node.inputs {
            reads_left[input.index()] -= 1;
            match places[input.index()] {
                Place::Register(done) if done >= inputs.len() && reads_left[input.index()] == 0 => {
                    free.push(done)
                }
                _ => {}
            }
        }
    }
    Ok(instructions)
}

/// The rows `first..first + len`, which no other tile has.
struct Tile<'a> {
    first: usize,
    len: usize,
    /// Each input's buffer, unless that is the output's.
    sources: &'a [Option<&'a [u8]>],
    target: &'a Target<'a>,
}

impl Tile<'_> {
    fn run(&self, isa: Isa, group: &Tiled, is_first: bool, registers: &mut [u8]) {
        for (position, input) in group.inputs.iter().enumerate() {
            // An input that is the same everywhere stays in its register for the whole task.
            if input.direct.is_none() && (is_first || !input.walk.is_constant()) {
                let register = &mut registers[position * REGISTER_BYTES..]
                    [..self.len * input.width * lane_size(input.dtype)];
                match self.sources[position] {
                    Some(source) => {
                        convert::load(input, self.first * input.width, source, register)
                    }
                    None => self.exchange(input, register, false),
                }
            }
        }
        for (index, instruction) in group.instructions.iter().enumerate() {
            let (below, rest) = registers.split_at_mut(instruction.register * REGISTER_BYTES);
            let (register, above) = rest.split_at_mut(REGISTER_BYTES);
            let mut operands = [&[][..]; 3];
            for (operand, &(place, size)) in operands.iter_mut().zip(&instruction.operands) {
                *operand = &match place {
                    Place::Input(position) => {
                        let Stream { direct, dtype, .. } = group.inputs[position];
                        let start =
                            direct.unwrap_or_default() * lane_size(dtype) + self.first * size;
                        &self.sources[position].unwrap_or_default()[start..]
                    }
                    Place::Register(own) if own < instruction.register => {
                        &below[own * REGISTER_BYTES..]
                    }
                    Place::Register(own) => {
                        &above[(own - instruction.register - 1) * REGISTER_BYTES..]
                    }
                }[..self.len * size];
            }
            let register = &mut register[..self.len * instruction.row_size];
            let is_last = index + 1 == group.instructions.len();
            match (group.output.direct.filter(|_| is_last), self.target) {
                (Some(start), Target::Floats(target)) => {
                    let width = group.output.width;
                    // SAFETY: these are this tile's elements, and no operand is read from them.
                    let out = unsafe { target.part(start + self.first * width, self.len * width) };
                    instruction.routine.apply(isa, operands, cast_slice_mut(out));
                }
                _ => {
                    instruction.routine.apply(isa, operands, register);
                    if is_last {
                        self.exchange(&group.output, register, true);
                    }
                }
            }
        }
    }

    /// Moves this tile between a register and the output.
    fn exchange(&self, stream: &Stream, register: &mut [u8], stores: bool) {
        // SAFETY: the stream is the output's, which keeps this tile's elements apart from all others.
        unsafe { self.target.exchange(stream, self.first * stream.width, register, stores) };
    }
}
