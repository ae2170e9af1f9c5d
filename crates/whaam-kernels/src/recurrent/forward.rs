//! The forward pass of a recurrent layer, with one round for each time step.

use arrayvec::ArrayVec;

use super::matmul::{Prefetched, multiply};
use super::{BLOCK_UNITS, Cell, GATES, Piece, Recurrent, cells, sweep};
use crate::gemm::matrix::{Matrix, MatrixMut};
use crate::gemm::microkernel::RowAddend;
use crate::gemm::pack::{Packed, pack_rows_into};
use crate::{Disjoint, Isa, Workers};

/// The distance in scratch memory between the matmul's results for two sequences.
const SUMS_STRIDE: usize = GATES * BLOCK_UNITS;

/// The recurrent weight, in either form that the forward pass takes.
pub enum Weight<'a> {
    /// One that is packed in each run.
    RowMajor {
        /// It is `[gates * hidden, hidden]`.
        weight: &'a [f32],
        /// Where it is packed.
        temporary: &'a mut [f32],
    },
    /// Its transpose as a [`Prepacked`](crate::gemm::Prepacked) matrix.
    Packed(&'a [f32]),
}

/// What the forward pass reads.
pub struct Inputs<'a> {
    /// The inputs' share of each gate, with the biases.
    pub x: &'a [f32],
    /// The recurrent weight.
    pub recurrence: Weight<'a>,
    /// The hidden state before the first step.
    pub h0: &'a [f32],
    /// The cell state before the first step. A GRU has none.
    pub c0: &'a [f32],
}

/// What the forward pass writes.
pub struct Outputs<'a> {
    /// The hidden state after each step.
    pub hs: &'a mut [f32],
    /// The cell state after each step. A GRU has none.
    pub cs: &'a mut [f32],
    /// The gates after their activations, for the backward pass.
    pub gates: &'a mut [f32],
}

impl Recurrent {
    /// Runs the layer over all steps.
    pub fn forward(&self, workers: &mut Workers<'_>, inputs: Inputs<'_>, outputs: Outputs<'_>) {
        let Inputs { x, recurrence, h0, c0 } = inputs;
        let packed_weight = match recurrence {
            Weight::RowMajor { weight, temporary } => {
                self.pack_transposed_weight(workers, weight, temporary);
                temporary
            }
            Weight::Packed(packed) => {
                assert!(Self::takes_packed_weight(self.hidden));
                packed
            }
        };
        let pass = ForwardPass {
            layer: self,
            isa: workers.isa,
            x,
            h0,
            c0,
            packed_weight,
            hs: Disjoint::new(outputs.hs),
            cs: Disjoint::new(outputs.cs),
            gates: Disjoint::new(outputs.gates),
        };
        // SAFETY: `for_each_piece` keeps the pieces apart, and their rounds in order.
        self.for_each_piece(workers, self.steps, &|piece, sums| unsafe { pass.run(piece, sums) });
    }

    /// Packs one `[hidden, units]` for each gate and, within a gate, for each block of units.
    fn pack_transposed_weight(
        &self,
        workers: &mut Workers<'_>,
        weight: &[f32],
        packed: &mut [f32],
    ) {
        let isa = workers.isa;
        let hidden = self.hidden;
        let weight = Matrix::row_major(weight, self.recurrent_gates() * hidden, hidden);
        workers.for_chunks(packed, hidden * BLOCK_UNITS, |offset, packed| {
            let index = offset / (hidden * BLOCK_UNITS);
            let units = self.units_of(index % self.block_count());
            let gate_start = index / self.block_count() * hidden;
            let rows = weight.row_block(gate_start + units.start..gate_start + units.end);
            pack_rows_into(isa, rows.transposed(), 0, hidden, packed);
        });
    }
}

struct ForwardPass<'a> {
    layer: &'a Recurrent,
    isa: Isa,
    x: &'a [f32],
    h0: &'a [f32],
    c0: &'a [f32],
    packed_weight: &'a [f32],
    hs: Disjoint<'a, f32>,
    cs: Disjoint<'a, f32>,
    gates: Disjoint<'a, f32>,
}

impl ForwardPass<'_> {
    /// Computes one step of a piece's units and sequences. `sums` is scratch memory.
    ///
    /// # Safety
    ///
    /// Nothing else may use those meanwhile, and the step before must be complete for the sequences.
    unsafe fn run(&self, piece: Piece, sums: &mut [f32]) {
        let Self { layer, isa, .. } = *self;
        let step = piece.round;
        let units = layer.units_of(piece.block);
        // SAFETY: the step before is complete.
        let previous_h = unsafe { self.previous_state(&piece, self.h0, &self.hs) };
        self.multiply(&piece, previous_h, sums);

        for (row, sequence) in piece.sequences.clone().enumerate() {
            let gate_offset = |gate: usize| layer.gate_offset(step, sequence, gate, units.start);
            let state_offset = layer.state_offset(step, sequence, units.start);
            let terms = cells::Terms {
                from_input: std::array::from_fn(|gate| &self.x[gate_offset(gate)..]),
                from_h: std::array::from_fn(|gate| &sums[row * SUMS_STRIDE + gate * BLOCK_UNITS..]),
            };
            // SAFETY: the caller has the piece to itself.
            let gate = |gate: usize| unsafe { self.gates.part(gate_offset(gate), units.len()) };
            let gates = [gate(0), gate(1), gate(2), gate(3)];
            // SAFETY: as above.
            let h = unsafe { self.hs.part(state_offset, units.len()) };

            match layer.cell {
                Cell::Lstm => {
                    // SAFETY: the step before is complete.
                    let previous_c = unsafe { self.previous_state(&piece, self.c0, &self.cs) };
                    let previous_c = &previous_c.row(row)[units.start..];
                    // SAFETY: the caller has the piece to itself.
                    let c = unsafe { self.cs.part(state_offset, units.len()) };
                    vectorized!(isa, |simd| cells::lstm(simd, terms, previous_c, gates, h, c));
                }
                Cell::Gru => {
                    let previous_h = &previous_h.row(row)[units.start..];
                    vectorized!(isa, |simd| cells::gru(simd, terms, previous_h, gates, h));
                }
            }
        }
    }

    /// All units of the piece's sequences, one step earlier.
    ///
    /// # Safety
    ///
    /// That step must be complete for those sequences.
    #[inline]
    unsafe fn previous_state<'s>(
        &self,
        piece: &Piece,
        initial: &'s [f32],
        states: &'s Disjoint<'_, f32>,
    ) -> Matrix<'s> {
        let hidden = self.layer.hidden;
        let rows = piece.sequences.len();
        let offset_at = |step: usize| self.layer.state_offset(step, piece.sequences.start, 0);
        let data = match piece.round.checked_sub(1) {
            None => &initial[offset_at(0)..],
            // SAFETY: nothing writes to a step that is complete.
            Some(step) => unsafe { states.read(offset_at(step), rows * hidden) },
        };
        Matrix::row_major(data, rows, hidden)
    }

    /// Writes `previous_h * weight` to `sums`, for each of the piece's gates that the weight feeds.
    fn multiply(&self, piece: &Piece, previous_h: Matrix<'_>, sums: &mut [f32]) {
        let Self { layer, isa, .. } = *self;
        let hidden = layer.hidden;
        let units = layer.units_of(piece.block);
        let first_sequence = piece.sequences.start;

        let gates_in = |tensor: *const f32, gate: usize| {
            let offset = layer.gate_offset(piece.round, first_sequence, gate, units.start);
            Prefetched::new(tensor, offset, GATES * hidden)
        };
        let states_in = |tensor: &Disjoint<'_, f32>| {
            let offset = layer.state_offset(piece.round, first_sequence, units.start);
            Prefetched::new(tensor.as_ptr(), offset, hidden)
        };
        let x = self.x.as_ptr();
        let gates = self.gates.as_ptr();
        // What belongs to no gate that has a matmul.
        let others: &[Prefetched] = match layer.cell {
            Cell::Lstm => &[states_in(&self.hs), states_in(&self.cs)],
            Cell::Gru => &[states_in(&self.hs), gates_in(x, 3), gates_in(gates, 3)],
        };

        for gate in sweep(0..layer.recurrent_gates(), piece.round) {
            let packed_block = gate * layer.block_count() + piece.block;
            let weight = &self.packed_weight[packed_block * hidden * BLOCK_UNITS..];
            let weight = Packed::new(isa, weight, hidden, units.len());
            let out = &mut sums[gate * BLOCK_UNITS..];
            let out = MatrixMut::new(out, previous_h.rows, units.len(), SUMS_STRIDE);

            let mut prefetched = ArrayVec::<_, 3>::new();
            prefetched.extend([gates_in(x, gate), gates_in(gates, gate)]);
            prefetched.extend(others.get(gate).copied());
            multiply(isa, previous_h, weight, RowAddend::Zero, out, &prefetched);
        }
    }
}
