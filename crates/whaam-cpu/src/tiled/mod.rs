//! An interpreter for fused groups of elementwise ops, which works on one cache-sized tile at a time.
//!
//! Run op by op, `relu(a * b + c)` would pass over memory three times. Here all three ops run on the
//! first 1,024 elements, then on the next, and so on, so the intermediate values never leave the
//! cache. Each op is a vectorised loop over a tile, which makes the cost of interpreting it small.
//!
//! A *register* is scratch memory that holds one value's tile. An input that is already laid out like
//! a register is read where it lies, and the last op writes straight to the output if it can.
//!
//! A group may also reduce along its last axis. A tile is then some whole rows, and a reduced value has
//! one element for each. In any other group, each element counts as a row.

mod convert;
mod routine;
mod tile;

use bytemuck::cast_slice_mut;
use whaam_compile::bind::View;
use whaam_compile::{MAX_FUSED_INPUTS, MAX_FUSED_NODES, MAX_FUSED_WIDTH};
use whaam_ir::{DType, Graph, Result, ValueId, error};
use whaam_kernels::{SCRATCH_LEN, Walk, Workers};

use self::convert::OutputBuffer;
pub(crate) use self::routine::Routine;
use self::tile::Tile;
use crate::frame::{Frame, Slot};
use crate::view::InMemory;

/// The most elements in a tile. The widest row that the compiler fuses just fits.
const TILE_LEN: usize = MAX_FUSED_WIDTH;
/// How many tiles a thread takes at a time.
const TILES_PER_TASK: usize = 16;
const CACHE_LINE_BYTES: usize = 64;
/// The extra line keeps the registers from all mapping to the same sets of the cache.
const REGISTER_BYTES: usize = TILE_LEN * size_of::<i64>() + CACHE_LINE_BYTES;

// A thread's scratch memory must hold a register for each value of the largest group.
const _: () = assert!(
    (MAX_FUSED_INPUTS + MAX_FUSED_NODES) * REGISTER_BYTES <= SCRATCH_LEN * size_of::<f32>()
);

/// A group, ready to run.
pub(crate) struct TiledGroup {
    /// An input that must be loaded goes to the register with its position here.
    inputs: Vec<Operand>,
    instructions: Vec<Instruction>,
    output: Operand,
    rows_per_tile: usize,
}

/// An input or the output, in memory.
struct Operand {
    /// Its whole buffer.
    slot: Slot,
    /// Its elements, in the order in which the group visits them.
    walk: Walk,
    dtype: DType,
    /// The number of elements in each row.
    width: usize,
    /// The offset of its first element, if it can be used where it lies, without a register.
    direct_start: Option<usize>,
}

/// One op of the group.
struct Instruction {
    routine: Routine,
    arguments: Vec<Argument>,
    /// Where its result goes.
    register: usize,
    /// The size of one row of its result.
    row_bytes: usize,
}

/// A value that an instruction reads.
#[derive(Clone, Copy)]
struct Argument {
    location: Location,
    row_bytes: usize,
}

#[derive(Clone, Copy)]
enum Location {
    /// In the memory of the input at this position.
    Input(usize),
    Register(usize),
}

/// The size of one element in a register, where integers are `i64` and all else is `f32`.
fn register_element_size(dtype: DType) -> usize {
    if dtype.is_integer() { size_of::<i64>() } else { size_of::<f32>() }
}

/// Whether the group reduces or broadcasts along its last axis, and so needs whole rows.
fn needs_whole_rows(group: &Graph) -> bool {
    group.nodes().iter().any(|node| !node.op.is_elementwise())
}

/// The number of elements in each row of `value`.
fn row_width(group: &Graph, value: ValueId) -> usize {
    match group.ty(value).shape.last() {
        Some(last_axis) if needs_whole_rows(group) => last_axis.size().unwrap_or(1),
        _ => 1,
    }
}

/// The order in which a group visits the axes: that of `leader` in memory, but with the last axis
/// innermost if the group needs whole rows.
pub(crate) fn visiting_order(group: &Graph, leader: &View) -> Vec<usize> {
    let mut order = leader.order();
    if needs_whole_rows(group) {
        // The sort is stable, so the other axes keep their order.
        order.sort_by_key(|&axis| axis + 1 == leader.rank());
    }
    order
}

impl Operand {
    fn new(group: &Graph, view: &View, order: &[usize]) -> Self {
        let walk = view.permuted(order).walk();
        let dtype = view.dtype;
        let has_register_type = dtype.size() == register_element_size(dtype);
        let direct_start = if has_register_type { walk.contiguous() } else { None };
        let width = if needs_whole_rows(group) { view.width() } else { 1 };
        Self { slot: view.whole_buffer(), walk, dtype, width, direct_start }
    }

    /// The size of one of its rows in a register.
    fn row_bytes(&self) -> usize {
        self.width * register_element_size(self.dtype)
    }
}

impl TiledGroup {
    /// Prepares `group` to run on these views. An input may share a buffer with the output only if it
    /// is the very same view.
    pub fn new(group: &Graph, input_views: &[View], output_view: &View) -> Result<Self> {
        let order = visiting_order(group, output_view);
        let mut inputs = Vec::new();
        for view in input_views {
            let mut input = Operand::new(group, view, &order);
            if view.buffer == output_view.buffer {
                assert!(view.coincides(output_view));
                // Each tile of it is copied to a register before it is overwritten.
                input.direct_start = None;
            }
            inputs.push(input);
        }
        let output = Operand::new(group, output_view, &order);
        let instructions = assign_registers(group, &inputs)?;

        // Threads write tiles of the output at once. That is sound only if no two of its elements share
        // memory, and each tile's result is as long as its part of the output.
        assert!(output.walk.is_injective());
        assert!(instructions.last().is_none_or(|last| last.row_bytes == output.row_bytes()));

        let results = group.nodes().iter().flat_map(|node| &node.outputs);
        let widths = group.inputs.iter().chain(results).map(|&value| row_width(group, value));
        let rows_per_tile = TILE_LEN / widths.max().unwrap_or(1);
        Ok(Self { inputs, instructions, output, rows_per_tile })
    }

    pub fn run(&self, frame: &Frame<'_>, workers: &mut Workers<'_>) {
        let mut input_buffers = [None; MAX_FUSED_INPUTS];
        for (buffer, input) in input_buffers.iter_mut().zip(&self.inputs) {
            // The output's buffer can be borrowed only once.
            if input.slot.buffer != self.output.slot.buffer {
                *buffer = Some(frame.read(input.slot));
            }
        }
        let output_buffer = OutputBuffer::new(self.output.dtype, frame.write(self.output.slot));

        let isa = workers.isa;
        let row_count = self.output.walk.count() / self.output.width;
        let rows_per_task = self.rows_per_tile * TILES_PER_TASK;
        workers.for_each(row_count.div_ceil(rows_per_task), &|task, scratch| {
            let registers = cast_slice_mut(scratch);
            let task_start = task * rows_per_task;
            let task_end = row_count.min(task_start + rows_per_task);
            for first_row in (task_start..task_end).step_by(self.rows_per_tile) {
                let tile = Tile {
                    group: self,
                    first_row,
                    row_count: self.rows_per_tile.min(task_end - first_row),
                    is_first_of_task: first_row == task_start,
                    input_buffers: &input_buffers,
                    output_buffer: &output_buffer,
                };
                // SAFETY: each task runs once, and no two tiles have a row in common.
                unsafe { tile.run(isa, registers) };
            }
        });
    }
}

/// Turns each node into an instruction, whose result gets a register that no live value has.
fn assign_registers(group: &Graph, inputs: &[Operand]) -> Result<Vec<Instruction>> {
    let mut locations = vec![Location::Register(0); group.value_count()];
    for (position, (value, input)) in group.inputs.iter().zip(inputs).enumerate() {
        locations[value.index()] = match input.direct_start {
            Some(_) => Location::Input(position),
            None => Location::Register(position),
        };
    }

    // This is a stack, so the register that was freed last, and is still in cache, is used next.
    let first_temporary = inputs.len();
    let mut free_registers: Vec<usize> =
        (first_temporary..first_temporary + group.nodes().len()).rev().collect();
    let mut reads_left = group.use_counts();
    let row_bytes = |value| register_element_size(group.ty(value).dtype) * row_width(group, value);

    let mut instructions = Vec::new();
    for node in group.nodes() {
        let routine = Routine::for_node(group, node).ok_or_else(|| {
            error!(Internal, "{} cannot be part of a fused group", node.op.name())
        })?;
        // It is taken before the arguments' are freed, since a routine cannot work in place.
        let register = free_registers.pop().expect("there is a register for each node");

        let mut arguments = Vec::new();
        for &input in &node.inputs {
            let location = locations[input.index()];
            arguments.push(Argument { location, row_bytes: row_bytes(input) });
            reads_left[input.index()] -= 1;
            match location {
                // An input's register is never reused, since it may have to last for several tiles.
                Location::Register(used)
                    if used >= first_temporary && reads_left[input.index()] == 0 =>
                {
                    free_registers.push(used)
                }
                _ => {}
            }
        }

        let result = node.outputs[0];
        locations[result.index()] = Location::Register(register);
        instructions.push(Instruction {
            routine,
            arguments,
            register,
            row_bytes: row_bytes(result),
        });
    }
    Ok(instructions)
}
