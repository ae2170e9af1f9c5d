//! The backward pass of a recurrent layer, from the last time step to the first.
//!
//! The gradient of a step's gates is also that of `x`. The graph computes the weights' gradients from
//! it afterwards, each in one large matmul.
//!
//! A round first carries the gates' gradients of the step after back to `h`, by a matmul, and then runs
//! the cell's gradient. The first round has no step after it, and one more at the end has only the
//! matmul, which completes the gradient of `h0`.

use arrayvec::ArrayVec;

use super::cells::{self, LstmStep};
use super::matmul::{MAX_PREFETCHED, Prefetched, multiply};
use super::{Cell, GATES, Piece, Recurrent};
use crate::gemm::matrix::{Matrix, MatrixMut};
use crate::gemm::microkernel::RowAddend;
use crate::gemm::pack::{Packed, pack_rows_into};
use crate::shape::{chunks_of, part_range};
use crate::{Disjoint, Isa, Workers};

/// The terms of a sum that are taken at once, which keeps a tile of the weight in the first-level cache.
const BLOCK_DEPTH: usize = 256;

/// A tensor of states in which only the hidden units need be contiguous. It may be a transpose, or
/// repeat one row, as the zeros do that stand for the gradient of an unused output.
#[derive(Clone, Copy, Default)]
pub struct StridedStates<'a> {
    /// Starts at the first element.
    pub data: &'a [f32],
    /// The distance between two time steps.
    pub step_stride: usize,
    /// The distance between two sequences.
    pub sequence_stride: usize,
}

impl StridedStates<'_> {
    #[inline]
    fn offset(&self, step: usize, sequence: usize, unit: usize) -> usize {
        step * self.step_stride + sequence * self.sequence_stride + unit
    }
}

/// What the backward pass reads.
pub struct GradientInputs<'a> {
    /// The gradient of the hidden state after each step.
    pub dhs: StridedStates<'a>,
    /// The gradient of the cell state after each step. A GRU has none.
    pub dcs: StridedStates<'a>,
    /// The gates that the forward pass wrote.
    pub gates: &'a [f32],
    /// The state after each step: c for an LSTM, and h for a GRU.
    pub states: &'a [f32],
    /// That state before the first step.
    pub initial_state: &'a [f32],
    /// The recurrent weight.
    pub recurrence: &'a [f32],
}

/// What the backward pass writes.
pub struct Gradients<'a> {
    /// The gradient of the inputs' share of each gate.
    pub dx: &'a mut [f32],
    /// The gradient of the first hidden state.
    pub dh0: &'a mut [f32],
    /// The gradient of the first cell state. A GRU has none.
    pub dc0: &'a mut [f32],
}

impl Recurrent {
    /// Computes the gradients of the inputs and of the first states.
    pub fn backward(
        &self,
        workers: &mut Workers<'_>,
        inputs: GradientInputs<'_>,
        temporary: &mut [f32],
        Gradients { dx, dh0, dc0 }: Gradients<'_>,
    ) {
        self.pack_weight(workers, inputs.recurrence, temporary);
        dh0.fill(0.0);
        dc0.fill(0.0);
        let pass = BackwardPass {
            layer: self,
            isa: workers.isa,
            inputs,
            packed_weight: temporary,
            dgates: Disjoint::new(dx),
            dh: Disjoint::new(dh0),
            dc: Disjoint::new(dc0),
        };
        self.for_each_piece(workers, self.steps + 1, &|piece, _| {
            let step_after = self.steps - piece.round;
            // SAFETY: `for_each_piece` keeps the pieces apart, and their rounds in order.
            unsafe {
                if step_after < self.steps {
                    pass.multiply(&piece, step_after);
                }
                if step_after > 0 {
                    pass.run_cell(&piece, step_after - 1);
                }
            }
        });
    }

    /// Packs the weight's columns for each block of units, with the rows of all gates.
    fn pack_weight(&self, workers: &mut Workers<'_>, weight: &[f32], packed: &mut [f32]) {
        let isa = workers.isa;
        let depth = self.recurrent_gates() * self.hidden;
        let weight = Matrix::row_major(weight, depth, self.hidden);
        workers.for_chunks(packed, self.packed_block_len(), |offset, packed| {
            let units = self.units_of(offset / self.packed_block_len());
            pack_rows_into(isa, weight.block(0..depth, units), 0, depth, packed);
        });
    }
}

struct BackwardPass<'a> {
    layer: &'a Recurrent,
    isa: Isa,
    inputs: GradientInputs<'a>,
    packed_weight: &'a [f32],
    dgates: Disjoint<'a, f32>,
    /// What the later steps pass back to the current h. After the last round, it is the result.
    dh: Disjoint<'a, f32>,
    /// The same for c.
    dc: Disjoint<'a, f32>,
}

impl BackwardPass<'_> {
    /// Adds the gates' gradients at `step` times the weight to the piece's part of `dh`.
    ///
    /// # Safety
    ///
    /// Nothing else may use that part meanwhile, and `step` must be complete for the piece's sequences.
    unsafe fn multiply(&self, piece: &Piece, step: usize) {
        let Self { layer, isa, .. } = *self;
        let units = layer.units_of(piece.block);
        let rows = piece.sequences.len();
        let depth = layer.recurrent_gates() * layer.hidden;

        let gates_start = layer.gate_offset(step, piece.sequences.start, 0, 0);
        // SAFETY: nothing writes to a step that is complete.
        let dgates = unsafe { self.dgates.read(gates_start, rows * GATES * layer.hidden) };
        let dgates = Matrix::row_major(dgates, rows, GATES * layer.hidden);
        let weight = &self.packed_weight[piece.block * layer.packed_block_len()..];
        let weight = Packed::new(isa, weight, depth, units.len());
        let dh_start = layer.state_offset(0, piece.sequences.start, units.start);
        // SAFETY: the caller has this part to itself.
        let mut dh =
            unsafe { MatrixMut::in_shared(&self.dh, dh_start, rows, units.len(), layer.hidden) };

        let cell_operands = match step.checked_sub(1) {
            Some(step_before) => self.cell_operands(piece, step_before),
            None => ArrayVec::new(),
        };
        let chunk_count = depth.div_ceil(BLOCK_DEPTH);
        for (chunk, terms) in chunks_of(0..depth, BLOCK_DEPTH).enumerate() {
            let left = dgates.block(0..rows, terms.clone());
            let right = weight.block(terms, 0..units.len());
            let prefetched = &cell_operands[part_range(chunk, chunk_count, cell_operands.len())];
            multiply(isa, left, right, RowAddend::Output, dh.row_block(0..rows), prefetched);
        }
    }

    /// What [`run_cell`](Self::run_cell) will touch at `step` that no later step has.
    fn cell_operands(&self, piece: &Piece, step: usize) -> ArrayVec<Prefetched, MAX_PREFETCHED> {
        let layer = self.layer;
        let GradientInputs { dhs, dcs, gates, states, .. } = self.inputs;
        let sequence = piece.sequences.start;
        let unit = layer.units_of(piece.block).start;

        let mut operands = ArrayVec::new();
        for gate in 0..GATES {
            let offset = layer.gate_offset(step, sequence, gate, unit);
            for tensor in [gates.as_ptr(), self.dgates.as_ptr()] {
                operands.push(Prefetched::new(tensor, offset, GATES * layer.hidden));
            }
        }
        let previous_state = layer.state_offset(step.saturating_sub(1), sequence, unit);
        operands.push(Prefetched::new(states.as_ptr(), previous_state, layer.hidden));
        for gradient in [dhs, dcs] {
            if gradient.step_stride > 0 {
                let offset = gradient.offset(step, sequence, unit);
                let data = gradient.data.as_ptr();
                operands.push(Prefetched::new(data, offset, gradient.sequence_stride));
            }
        }
        operands
    }

    /// Writes the piece's gradients of the gates at `step`, and moves `dh` and `dc` one step back.
    ///
    /// # Safety
    ///
    /// Nothing else may use the piece's part of those meanwhile.
    unsafe fn run_cell(&self, piece: &Piece, step: usize) {
        let Self { layer, isa, .. } = *self;
        let GradientInputs { dhs, dcs, gates, states, initial_state, .. } = self.inputs;
        let units = layer.units_of(piece.block);

        for sequence in piece.sequences.clone() {
            let offset_at = |step: usize| layer.state_offset(step, sequence, units.start);
            let previous_state = match step.checked_sub(1) {
                None => &initial_state[offset_at(0)..],
                Some(previous) => &states[offset_at(previous)..],
            };
            let dh_output = &dhs.data[dhs.offset(step, sequence, units.start)..];

            let gate_offset = |gate: usize| layer.gate_offset(step, sequence, gate, units.start);
            let gate = |gate: usize| &gates[gate_offset(gate)..];
            let gates = [gate(0), gate(1), gate(2), gate(3)];
            // SAFETY: the caller has the piece to itself.
            let dgate = |gate: usize| unsafe { self.dgates.part(gate_offset(gate), units.len()) };
            let dgates = [dgate(0), dgate(1), dgate(2), dgate(3)];
            // SAFETY: as above.
            let dh = unsafe { self.dh.part(offset_at(0), units.len()) };

            match layer.cell {
                Cell::Lstm => {
                    let saved = LstmStep {
                        gates,
                        previous_c: previous_state,
                        c: &states[offset_at(step)..],
                        dh_output,
                        dc_output: &dcs.data[dcs.offset(step, sequence, units.start)..],
                    };
                    // SAFETY: as above.
                    let dc = unsafe { self.dc.part(offset_at(0), units.len()) };
                    vectorized!(isa, |simd| cells::lstm_grad(simd, saved, dh, dc, dgates));
                }
                Cell::Gru => vectorized!(isa, |simd| {
                    cells::gru_grad(simd, gates, previous_state, dh_output, dh, dgates)
                }),
            }
        }
    }
}
