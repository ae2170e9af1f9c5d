//! The recurrences of LSTM and GRU, and their gradients.
//!
//! Both have four terms for each hidden unit and step, whose input parts are computed beforehand. All
//! four of an LSTM get a recurrent product, and the first three of a GRU. The recurrent weight is
//! packed once. A task multiplies for some sequences and units, and finishes them while in cache.

mod cells;

use std::ops::Range;

use crate::gemm::pack::{self, Matrix, Packed};
use crate::gemm::tile::{Start, multiply_cached};
use crate::{Disjoint, Workers};

/// The hidden units that are packed together: a whole number of tiles on every instruction set.
const UNITS: usize = 64;
/// With this many sequences for each worker, the weight may stream from the last-level cache.
const OWN_SEQUENCES: usize = 12;
const MOST_SEQUENCES: usize = 48;
/// The steps of a sum that are taken at once, which keeps a tile of the weight in the first level.
const DEPTH: usize = 256;

/// The kind of a recurrent layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cell {
    /// Its terms are the gates i, o, f and c.
    Lstm,
    /// Its terms are z, r, the candidate's recurrent part and the candidate's input part.
    Gru,
}

/// The sizes of a recurrent layer.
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

impl Recurrent {
    /// The number of floats of temporary memory that either direction needs.
    pub fn temporary_len(&self) -> usize {
        self.hidden.div_ceil(UNITS) * self.block_len()
    }

    /// The number of floating-point operations of either direction's products.
    pub fn flops(&self) -> u64 {
        2 * (self.products() * self.steps * self.batch) as u64 * (self.hidden * self.hidden) as u64
    }

    fn products(&self) -> usize {
        if self.cell == Cell::Lstm { 4 } else { 3 }
    }

    /// The floats of the packed weight for one block of units.
    fn block_len(&self) -> usize {
        self.products() * self.hidden * UNITS
    }

    fn units(&self, block: usize) -> Range<usize> {
        block * UNITS..self.hidden.min((block + 1) * UNITS)
    }

    /// Calls `task` for each round, run of sequences and block of units. A task may read all that
    /// earlier rounds wrote for its sequences. With enough of those, workers never wait for each other.
    fn for_rounds(
        &self,
        workers: &mut Workers<'_>,
        rounds: usize,
        task: impl Fn(usize, Range<usize>, usize) + Sync,
    ) {
        let (blocks, worker_count) = (self.hidden.div_ceil(UNITS), workers.count());
        let sequences = |piece: usize, pieces: usize| {
            self.batch * piece / pieces..self.batch * (piece + 1) / pieces
        };
        if self.batch >= OWN_SEQUENCES * worker_count {
            let pieces = self.batch.div_ceil(MOST_SEQUENCES).next_multiple_of(worker_count);
            return workers.for_each(pieces, &|piece, _| {
                (0..rounds * blocks)
                    .for_each(|at| task(at / blocks, sequences(piece, pieces), at % blocks));
            });
        }
        let pieces = self
            .batch
            .div_ceil(MOST_SEQUENCES)
            .max(worker_count.div_ceil(blocks).min(self.batch / 4));
        for round in 0..rounds {
            workers.for_each(pieces * blocks, &|at, _| {
                task(round, sequences(at % pieces, pieces), at / pieces)
            });
        }
    }

    /// Takes `[inputs, recurrence, h0, c0]` and writes `[hs, cs, activated terms]`. A GRU has no c.
    pub fn forward(
        &self,
        workers: &mut Workers<'_>,
        Inputs { x, recurrence, h0, c0 }: Inputs<'_>,
        packed: &mut [f32],
        outputs: Outputs<'_>,
    ) {
        let (isa, Self { batch, hidden, .. }, products) = (workers.isa, *self, self.products());
        workers.for_chunks(packed, hidden * UNITS, |at, packed| {
            let (units, gate) =
                (self.units(at / self.block_len()), at / (hidden * UNITS) % products);
            let matrix = Matrix::row_major(recurrence, hidden).from(gate * hidden + units.start, 0);
            pack::pack_right(isa, matrix.transposed(), [hidden, units.len()], hidden, packed);
        });
        let [hs, cs, gates] = [outputs.hs, outputs.cs, outputs.gates].map(Disjoint::new);
        self.for_rounds(workers, self.steps, |step, rows, block| {
            let (units, first) = (self.units(block), step * batch + rows.start);
            let term_at =
                |row: usize, gate: usize| ((first + row) * 4 + gate) * hidden + units.start;
            // SAFETY: these units of these sequences are this task's in this step, and each is taken
            // once at a time. The states of the step before are complete, and only read.
            unsafe {
                let earlier = |side: usize| match step {
                    0 => &[h0, c0][side][rows.start * hidden..],
                    _ => [&hs, &cs][side].read((first - batch) * hidden, rows.len() * hidden),
                };
                let (earlier_h, own) =
                    (earlier(0), |row, gate| gates.part(term_at(row, gate), units.len()));
                for (gate, packed) in packed[block * self.block_len()..]
                    .chunks(hidden * UNITS)
                    .take(products)
                    .enumerate()
                {
                    let operands =
                        (Matrix::row_major(earlier_h, hidden), Packed::new(isa, packed, hidden));
                    multiply_cached(isa, operands, [rows.len(), hidden, units.len()], |row| {
                        (own(row, gate), Start::Row(&x[term_at(row, gate)..]))
                    });
                }
                for row in 0..rows.len() {
                    let (within, at) =
                        (row * hidden + units.start, (first + row) * hidden + units.start);
                    let (terms, h) =
                        ([0, 1, 2, 3].map(|gate| own(row, gate)), hs.part(at, units.len()));
                    vectorized!(isa, |t| match self.cell {
                        Cell::Lstm => cells::lstm(
                            t,
                            terms,
                            &earlier(1)[within..],
                            [h, cs.part(at, units.len())]
                        ),
                        Cell::Gru =>
                            cells::gru(t, terms, [&x[term_at(row, 3)..], &earlier_h[within..]], h),
                    });
                }
            }
        });
    }

    /// Takes `[dhs, dcs, terms, states, first state, recurrence]` and writes `[dinputs, dh0, dc0]`.
    /// The states are c for an LSTM, and h for a GRU.
    pub fn backward(
        &self,
        workers: &mut Workers<'_>,
        GradientInputs { dhs, dcs, gates, states, initial_state: start, recurrence }: GradientInputs<'_>,
        packed: &mut [f32],
        Gradients { dx: dgates, dh0: dh, dc0: dc }: Gradients<'_>,
    ) {
        let (isa, Self { batch, hidden, .. }, depth) =
            (workers.isa, *self, self.products() * self.hidden);
        workers.for_chunks(packed, self.block_len(), |at, packed| {
            let units = self.units(at / self.block_len());
            pack::pack_right(
                isa,
                Matrix::row_major(recurrence, hidden).from(0, units.start),
                [depth, units.len()],
                depth,
                packed,
            );
        });
        dh.fill(0.0);
        dc.fill(0.0);
        let [dgates, dh, dc] = [dgates, dh, dc].map(Disjoint::new);
        // Each round carries the gradients of step `later` back to the step before it.
        self.for_rounds(workers, self.steps + 1, |round, rows, block| {
            let (later, units) = (self.steps - round, self.units(block));
            // SAFETY: as in `forward`, with time reversed.
            unsafe {
                let own_dh = |row: usize| dh.part(row * hidden + units.start, units.len());
                for first in (0..depth).step_by(DEPTH).filter(|_| round > 0) {
                    let left = Matrix::row_major(
                        dgates.read(
                            (later * batch + rows.start) * 4 * hidden,
                            rows.len() * 4 * hidden,
                        ),
                        4 * hidden,
                    );
                    let right = Packed::new(isa, &packed[block * self.block_len()..], depth);
                    let sizes = [rows.len(), DEPTH.min(depth - first), units.len()];
                    multiply_cached(
                        isa,
                        (left.from(0, first), right.from(isa, first, 0)),
                        sizes,
                        |row| (own_dh(rows.start + row), Start::Output),
                    );
                }
                let Some(step) = later.checked_sub(1) else { return };
                for row in rows {
                    let (within, at) =
                        (row * hidden + units.start, (step * batch + row) * hidden + units.start);
                    let places = [0, 1, 2, 3]
                        .map(|gate| ((step * batch + row) * 4 + gate) * hidden + units.start);
                    let (terms, dterms) = (
                        places.map(|at| &gates[at..]),
                        places.map(|at| dgates.part(at, units.len())),
                    );
                    let earlier =
                        if step == 0 { &start[within..] } else { &states[at - batch * hidden..] };
                    vectorized!(isa, |t| match self.cell {
                        Cell::Lstm => {
                            let carried = [own_dh(row), dc.part(within, units.len())];
                            cells::lstm_grad(
                                t,
                                terms,
                                [&dhs[at..], &dcs[at..], &states[at..], earlier],
                                carried,
                                dterms,
                            )
                        }
                        Cell::Gru =>
                            cells::gru_grad(t, terms, [&dhs[at..], earlier], own_dh(row), dterms),
                    });
                }
            }
        });
    }
}

/// What the forward pass reads.
pub struct Inputs<'a> {
    /// `x`.
    pub x: &'a [f32],
    /// `recurrence`.
    pub recurrence: &'a [f32],
    /// `h0`.
    pub h0: &'a [f32],
    /// `c0`.
    pub c0: &'a [f32],
}

/// What the forward pass writes.
pub struct Outputs<'a> {
    /// `hs`.
    pub hs: &'a mut [f32],
    /// `cs`.
    pub cs: &'a mut [f32],
    /// `gates`.
    pub gates: &'a mut [f32],
}

/// What the backward pass reads.
pub struct GradientInputs<'a> {
    /// `dhs`.
    pub dhs: &'a [f32],
    /// `dcs`.
    pub dcs: &'a [f32],
    /// `gates`.
    pub gates: &'a [f32],
    /// `states`.
    pub states: &'a [f32],
    /// `initial_state`.
    pub initial_state: &'a [f32],
    /// `recurrence`.
    pub recurrence: &'a [f32],
}

/// What the backward pass writes.
pub struct Gradients<'a> {
    /// `dx`.
    pub dx: &'a mut [f32],
    /// `dh0`.
    pub dh0: &'a mut [f32],
    /// `dc0`.
    pub dc0: &'a mut [f32],
}
