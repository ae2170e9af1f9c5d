//! The recurrences of LSTM and GRU, and their gradients.
//!
//! Both cells have four *gates* for each hidden unit and time step. The inputs' share of the gates is
//! one large matmul, which the graph does beforehand. What is left for here is the part that must go
//! step by step: a matmul of the previous `h` by the recurrent weight, and then the cell.
//!
//! The weight is packed once for all steps, in blocks of hidden units. A task multiplies for some
//! sequences and one block, and runs the cell on those gates while they are in cache. A worker keeps
//! the same blocks in every step, and sweeps them back and forth, so that it starts each step with those
//! that it used last. Going one way, it would find none of a weight that is just too large for its cache.

mod backward;
mod cells;
mod forward;
mod matmul;

use std::ops::Range;

pub use backward::{GradientInputs, Gradients, StridedStates};
pub use forward::{Inputs, Outputs, Weight};

use crate::Workers;
use crate::shape::{chunk_range, part_range};

/// The gates of each hidden unit.
const GATES: usize = 4;
/// The hidden units in a block: a whole number of tiles on every instruction set.
const BLOCK_UNITS: usize = 64;
/// With this many sequences for each worker, it can afford to read the whole weight at every step.
const MIN_INDEPENDENT_SEQUENCES: usize = 12;
/// The most sequences in one task.
const MAX_TASK_SEQUENCES: usize = 48;

/// The kind of a recurrent layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cell {
    /// Its gates are i, o, f and the candidate for c, as in ONNX.
    Lstm,
    /// Its gates are z, r, the candidate's recurrent part and the candidate's input part. The last
    /// gets nothing from the recurrent weight.
    Gru,
}

/// The sizes of a recurrent layer.
///
/// States are `[steps, batch, hidden]`, and gates are `[steps, batch, 4, hidden]`. The recurrent weight
/// has one `[hidden, hidden]` for each gate that it feeds, with a row for each unit of that gate.
#[derive(Clone, Copy, Debug)]
pub struct Recurrent {
    /// Its kind.
    pub cell: Cell,
    /// The length of the sequences.
    pub steps: usize,
    /// The number of sequences.
    pub batch: usize,
    /// The number of hidden units.
    pub hidden: usize,
}

/// The work of one task in one round: some sequences, and one block of hidden units.
struct Piece {
    round: usize,
    sequences: Range<usize>,
    block: usize,
}

impl Recurrent {
    /// The number of floats of temporary memory that either direction needs, for the packed weight.
    pub fn temporary_len(&self) -> usize {
        self.block_count() * self.packed_block_len()
    }

    /// The number of floating-point operations of either direction's matmuls.
    pub fn flops(&self) -> u64 {
        let matmul_rows = self.recurrent_gates() * self.steps * self.batch;
        2 * matmul_rows as u64 * (self.hidden * self.hidden) as u64
    }

    /// Whether a layer of this width can take its weight as [`Weight::Packed`]. Each gate must start at
    /// a tile.
    pub fn takes_packed_weight(hidden: usize) -> bool {
        hidden.is_multiple_of(BLOCK_UNITS)
    }

    /// The number of gates that the recurrent weight feeds.
    fn recurrent_gates(&self) -> usize {
        match self.cell {
            Cell::Lstm => 4,
            Cell::Gru => 3,
        }
    }

    fn block_count(&self) -> usize {
        self.hidden.div_ceil(BLOCK_UNITS)
    }

    fn packed_block_len(&self) -> usize {
        self.recurrent_gates() * self.hidden * BLOCK_UNITS
    }

    fn units_of(&self, block: usize) -> Range<usize> {
        chunk_range(block, BLOCK_UNITS, self.hidden)
    }

    /// Where one unit is in a tensor of states. A single state has only step 0.
    #[inline]
    fn state_offset(&self, step: usize, sequence: usize, unit: usize) -> usize {
        (step * self.batch + sequence) * self.hidden + unit
    }

    /// Where one unit is in a tensor of gates.
    #[inline]
    fn gate_offset(&self, step: usize, sequence: usize, gate: usize, unit: usize) -> usize {
        ((step * self.batch + sequence) * GATES + gate) * self.hidden + unit
    }

    /// Calls `task` with pieces that cover each round, sequence and block once, and with a worker's
    /// scratch memory. A piece starts only when all earlier rounds have ended for its sequences.
    fn for_each_piece(
        &self,
        workers: &mut Workers<'_>,
        rounds: usize,
        task: &(dyn Fn(Piece, &mut [f32]) + Sync),
    ) {
        let block_count = self.block_count();
        let worker_count = workers.count();
        let fewest_groups = self.batch.div_ceil(MAX_TASK_SEQUENCES);

        // Sequences do not depend on each other. If there are enough, each worker takes its own through
        // all rounds, and never waits for another.
        if self.batch >= MIN_INDEPENDENT_SEQUENCES * worker_count {
            let groups = fewest_groups.next_multiple_of(worker_count);
            return workers.for_each(groups, &|group, scratch| {
                let sequences = part_range(group, groups, self.batch);
                for round in 0..rounds {
                    for block in sweep(0..block_count, round) {
                        task(Piece { round, sequences: sequences.clone(), block }, scratch);
                    }
                }
            });
        }

        // Otherwise the workers share out the blocks, and meet after each round. If that would leave some
        // idle, the sequences are cut into groups too, of at least four.
        let groups = fewest_groups.max(worker_count.div_ceil(block_count).min(self.batch / 4));
        let piece_count = groups * block_count;
        let shares = worker_count.min(piece_count);
        for round in 0..rounds {
            workers.for_each(shares, &|share, scratch| {
                for index in sweep(part_range(share, shares, piece_count), round) {
                    let sequences = part_range(index % groups, groups, self.batch);
                    task(Piece { round, sequences, block: index / groups }, scratch);
                }
            });
        }
    }
}

/// `indices` in rising order in even rounds, and in falling order in odd ones.
fn sweep(indices: Range<usize>, round: usize) -> impl Iterator<Item = usize> {
    let Range { start, end } = indices;
    indices.map(move |index| if round.is_multiple_of(2) { index } else { start + end - 1 - index })
}
