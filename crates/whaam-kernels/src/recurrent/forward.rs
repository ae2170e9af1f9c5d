//! The forward pass of a recurrent layer, with one round for each time step.

use super::{BLOCK_UNITS, Cell, GATES, Piece, Recurrent, cells};
use crate::gemm::matrix::{Matrix, MatrixMut};
use crate::gemm::microkernel::{MatrixAddend, multiply_cached};
use crate::gemm::pack::{Packed, pack_rows_into};
use crate::{Disjoint, Isa, Workers};

/// What the forward pass reads.
pub struct Inputs<'a> {
    /// The inputs' share of each gate, with the biases.
    pub x: &'a [f32],
    /// The recurrent weight.
    pub recurrence: &'a [f32],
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
    pub fn forward(
        &self,
        workers: &mut Workers<'_>,
        inputs: Inputs<'_>,
        temporary: &mut [f32],
        outputs: Outputs<'_>,
    ) {
        self.pack_transposed_weight(workers, inputs.recurrence, temporary);
        let pass = ForwardPass {
            layer: self,
            isa: workers.isa,
            inputs,
            packed_weight: temporary,
            hs: Disjoint::new(outputs.hs),
            cs: Disjoint::new(outputs.cs),
            gates: Disjoint::new(outputs.gates),
        };
        // SAFETY: `for_each_piece` keeps the pieces apart, and their rounds in order.
        self.for_each_piece(workers, self.steps, &|piece| unsafe { pass.run(piece) });
    }

    /// Packs one `[hidden, units]` for each block of units and, within a block, for each gate.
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
            let units = self.units_of(index / self.recurrent_gates());
            let gate_start = index % self.recurrent_gates() * hidden;
            let rows = weight.row_block(gate_start + units.start..gate_start + units.end);
            pack_rows_into(isa, rows.transposed(), 0, hidden, packed);
        });
    }
}

struct ForwardPass<'a> {
    layer: &'a Recurrent,
    isa: Isa,
    inputs: Inputs<'a>,
    packed_weight: &'a [f32],
    hs: Disjoint<'a, f32>,
    cs: Disjoint<'a, f32>,
    gates: Disjoint<'a, f32>,
}

impl ForwardPass<'_> {
    /// Computes one step of a piece's units and sequences.
    ///
    /// # Safety
    ///
    /// Nothing else may use those meanwhile, and the step before must be complete for the sequences.
    unsafe fn run(&self, piece: Piece) {
        let Self { layer, isa, .. } = *self;
        let step = piece.round;
        let units = layer.units_of(piece.block);
        // SAFETY: the step before is complete.
        let previous_h = unsafe { self.previous_state(&piece, self.inputs.h0, &self.hs) };
        // SAFETY: the caller has the piece to itself.
        unsafe { self.multiply(&piece, previous_h) };

        for (row, sequence) in piece.sequences.clone().enumerate() {
            let gate_offset = |gate: usize| layer.gate_offset(step, sequence, gate, units.start);
            let state_offset = layer.state_offset(step, sequence, units.start);
            // SAFETY: the caller has the piece to itself.
            let gate = |gate: usize| unsafe { self.gates.part(gate_offset(gate), units.len()) };
            let gates = [gate(0), gate(1), gate(2), gate(3)];
            // SAFETY: as above.
            let h = unsafe { self.hs.part(state_offset, units.len()) };

            match layer.cell {
                Cell::Lstm => {
                    // SAFETY: the step before is complete.
                    let previous_c =
                        unsafe { self.previous_state(&piece, self.inputs.c0, &self.cs) };
                    let previous_c = &previous_c.row(row)[units.start..];
                    // SAFETY: the caller has the piece to itself.
                    let c = unsafe { self.cs.part(state_offset, units.len()) };
                    vectorized!(isa, |simd| cells::lstm(simd, gates, previous_c, h, c));
                }
                Cell::Gru => {
                    let candidate_input = &self.inputs.x[gate_offset(3)..];
                    let previous_h = &previous_h.row(row)[units.start..];
                    vectorized!(isa, |simd| cells::gru(
                        simd,
                        gates,
                        candidate_input,
                        previous_h,
                        h
                    ));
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

    /// Writes `x + previous_h * weight` to each of the piece's gates that the weight feeds.
    ///
    /// # Safety
    ///
    /// Nothing else may use those gates meanwhile.
    unsafe fn multiply(&self, piece: &Piece, previous_h: Matrix<'_>) {
        let Self { layer, isa, .. } = *self;
        let units = layer.units_of(piece.block);
        let rows = piece.sequences.len();
        let row_stride = GATES * layer.hidden;
        let block = &self.packed_weight[piece.block * layer.packed_block_len()..];

        for gate in 0..layer.recurrent_gates() {
            let weight = &block[gate * layer.hidden * BLOCK_UNITS..];
            let weight = Packed::new(isa, weight, layer.hidden, units.len());
            let offset = layer.gate_offset(piece.round, piece.sequences.start, gate, units.start);
            let x = self.inputs.x.get(offset..).unwrap_or_default();
            let x = Matrix::with_row_stride(x, rows, units.len(), row_stride);
            // SAFETY: the caller has these gates to itself.
            let out =
                unsafe { MatrixMut::in_shared(&self.gates, offset, rows, units.len(), row_stride) };
            multiply_cached(isa, previous_h, weight, MatrixAddend::Matrix(x), out);
        }
    }
}
