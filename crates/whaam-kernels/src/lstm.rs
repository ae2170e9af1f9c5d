//! The recurrence of an LSTM and its gradient. Gates are ordered input, output, forget, cell.
//!
//! The recurrent weight is packed once. In each step, a task takes some rows of the batch and some
//! hidden units, multiplies for all four of their gates, and finishes them while they are in cache.

use std::ops::Range;

use fearless_simd::prelude::*;

use crate::gemm::pack::{self, Matrix, Strip};
use crate::gemm::tile::{self, ROWS, Start};
use crate::isa::Target;
use crate::{Disjoint, Isa, Team, math};

/// The hidden units of one task: a whole number of tiles on every instruction set.
const TASK_UNITS: usize = 64;
const TASK_ROWS: usize = 8 * ROWS;

/// The sizes of an LSTM.
#[derive(Clone, Copy, Debug)]
pub struct Lstm {
    /// The length of the sequences.
    pub steps: usize,
    /// The number of sequences.
    pub batch: usize,
    /// The number of hidden units.
    pub hidden: usize,
}

/// Multiplies these `rows` of `left` by `packed`, into the output rows that `target` gives.
fn multiply<'a>(
    isa: Isa,
    left: &[f32],
    depth: usize,
    rows: Range<usize>,
    packed: &[f32],
    target: impl Fn(usize) -> (&'a mut [f32], Start<'a>),
) {
    for first in rows.clone().step_by(ROWS) {
        let strip = Strip::direct(
            Matrix { data: left, row_stride: depth, column_stride: 1 }.from(first, 0),
        );
        let count = ROWS.min(rows.end - first);
        let mut targets: [_; ROWS] = std::array::from_fn(|index| {
            if index < count { target(first + index) } else { (&mut [][..], Start::Zero) }
        });
        tile::multiply(isa, &strip, 0, packed, depth, &mut targets[..count]);
    }
}

/// Activates the gates in place, and computes the new states.
#[inline(always)]
fn advance<T: Target>(t: T, gates: [&mut [f32]; 4], earlier: &[f32], h: &mut [f32], c: &mut [f32]) {
    let [input, output, forget, candidate] = gates;
    for_vectors!(T, h.len(), |at, lanes| {
        let i = math::sigmoid(t, t.load(input, at, lanes));
        let o = math::sigmoid(t, t.load(output, at, lanes));
        let f = math::sigmoid(t, t.load(forget, at, lanes));
        let g = math::tanh(t, t.load(candidate, at, lanes));
        let cell = f.mul_add(t.load(earlier, at, lanes), i * g);
        t.store(i, input, at, lanes);
        t.store(o, output, at, lanes);
        t.store(f, forget, at, lanes);
        t.store(g, candidate, at, lanes);
        t.store(cell, c, at, lanes);
        t.store(o * math::tanh(t, cell), h, at, lanes)
    });
}

/// Computes the gates' gradients, and turns `dc` into that of the earlier cell state.
#[inline(always)]
fn retreat<T: Target>(
    t: T,
    gates: [&[f32]; 4],
    [dh, dhs, dcs, c, earlier]: [&[f32]; 5],
    dc: &mut [f32],
    dgates: [&mut [f32]; 4],
) {
    let ([dinput, doutput, dforget, dcandidate], one) = (dgates, t.splat(1.0));
    for_vectors!(T, dc.len(), |at, lanes| {
        let (i, o) = (t.load(gates[0], at, lanes), t.load(gates[1], at, lanes));
        let (f, g) = (t.load(gates[2], at, lanes), t.load(gates[3], at, lanes));
        let squashed = math::tanh(t, t.load(c, at, lanes));
        let dh = t.load(dh, at, lanes) + t.load(dhs, at, lanes);
        let dcell = (dh * o)
            .mul_add(one - squashed * squashed, t.load(dc, at, lanes) + t.load(dcs, at, lanes));
        t.store(dcell * g * i * (one - i), dinput, at, lanes);
        t.store(dh * squashed * o * (one - o), doutput, at, lanes);
        t.store(dcell * t.load(earlier, at, lanes) * f * (one - f), dforget, at, lanes);
        t.store(dcell * i * (one - g * g), dcandidate, at, lanes);
        t.store(dcell * f, dc, at, lanes)
    });
}

impl Lstm {
    /// The number of floats of temporary memory that either direction needs.
    pub fn temporary_len(&self) -> usize {
        self.hidden.div_ceil(TASK_UNITS) * self.block_len()
    }

    /// The number of floating-point operations of either direction's products.
    pub fn flops(&self) -> u64 {
        8 * (self.steps * self.batch) as u64 * (self.hidden * self.hidden) as u64
    }

    /// The floats of the packed weight that one task reads.
    fn block_len(&self) -> usize {
        4 * self.hidden * TASK_UNITS
    }

    fn units(&self, block: usize) -> Range<usize> {
        block * TASK_UNITS..self.hidden.min((block + 1) * TASK_UNITS)
    }

    /// Calls `task` with its rows, its units and their block of the packed weight.
    fn for_tasks(
        &self,
        team: &mut Team<'_>,
        packed: &[f32],
        task: impl Fn(Range<usize>, Range<usize>, &[f32]) + Sync,
    ) {
        let blocks = self.hidden.div_ceil(TASK_UNITS);
        team.for_each(self.batch.div_ceil(TASK_ROWS) * blocks, &|index, _| {
            let (first, block) = (index / blocks * TASK_ROWS, index % blocks);
            task(
                first..self.batch.min(first + TASK_ROWS),
                self.units(block),
                &packed[block * self.block_len()..],
            );
        });
    }

    /// Takes `[inputs, recurrence, h0, c0]` and writes `[hs, cs, activated gates]`.
    pub fn forward(
        &self,
        team: &mut Team<'_>,
        [x, recurrence, h0, c0]: [&[f32]; 4],
        packed: &mut [f32],
        [hs, cs, gates]: [&mut [f32]; 3],
    ) {
        let (isa, hidden, state_len) = (team.isa, self.hidden, self.batch * self.hidden);
        let gate_len = hidden * TASK_UNITS;
        team.for_chunks(packed, gate_len, |at, packed| {
            let (units, gate) = (self.units(at / gate_len / 4), at / gate_len % 4);
            let transposed = Matrix { data: recurrence, row_stride: 1, column_stride: hidden };
            pack::pack_right(
                isa,
                transposed.from(0, gate * hidden + units.start),
                [hidden, units.len()],
                hidden,
                packed,
            );
        });
        for step in 0..self.steps {
            let ((past_hs, h), (past_cs, c)) =
                (hs.split_at_mut(step * state_len), cs.split_at_mut(step * state_len));
            let earlier = step.checked_sub(1).map(|step| step * state_len);
            let (earlier_h, earlier_c) =
                earlier.map_or((h0, c0), |at| (&past_hs[at..], &past_cs[at..]));
            let (x, gates) =
                (&x[4 * step * state_len..], Disjoint::new(&mut gates[4 * step * state_len..]));
            let (h, c) = (Disjoint::new(h), Disjoint::new(c));
            self.for_tasks(team, packed, |rows, units, packed| {
                let gate_at = |row: usize, gate: usize| (row * 4 + gate) * hidden + units.start;
                // SAFETY: these units of these rows are this task's, and each is taken once at a time.
                let own_gate = |row: usize, gate: usize| unsafe {
                    gates.part(gate_at(row, gate), units.len())
                };
                for gate in 0..4 {
                    let target = |row| (own_gate(row, gate), Start::Row(&x[gate_at(row, gate)..]));
                    multiply(
                        isa,
                        earlier_h,
                        hidden,
                        rows.clone(),
                        &packed[gate * gate_len..],
                        target,
                    );
                }
                for row in rows {
                    let (at, gates) =
                        (row * hidden + units.start, [0, 1, 2, 3].map(|gate| own_gate(row, gate)));
                    // SAFETY: as for the gates.
                    let (h, c) = unsafe { (h.part(at, units.len()), c.part(at, units.len())) };
                    vectorized!(isa, |t| advance(t, gates, &earlier_c[at..], h, c));
                }
            });
        }
    }

    /// Takes `[dhs, dcs, gates, cs, c0, recurrence]` and writes `[dinputs, dh0, dc0]`.
    pub fn backward(
        &self,
        team: &mut Team<'_>,
        [dhs, dcs, gates, cs, c0, recurrence]: [&[f32]; 6],
        packed: &mut [f32],
        [dgates, dh, dc]: [&mut [f32]; 3],
    ) {
        let (isa, hidden, state_len) = (team.isa, self.hidden, self.batch * self.hidden);
        team.for_chunks(packed, self.block_len(), |at, packed| {
            let units = self.units(at / self.block_len());
            let matrix = Matrix { data: recurrence, row_stride: hidden, column_stride: 1 };
            pack::pack_right(
                isa,
                matrix.from(0, units.start),
                [4 * hidden, units.len()],
                4 * hidden,
                packed,
            );
        });
        dh.fill(0.0);
        dc.fill(0.0);
        let (dh, dc) = (Disjoint::new(dh), Disjoint::new(dc));
        // Each round carries the gates' gradients of step `later` back to the step before it.
        for later in (0..=self.steps).rev() {
            let (dgates, later_dgates) = dgates.split_at_mut(4 * later * state_len);
            let dgates = Disjoint::new(dgates);
            self.for_tasks(team, packed, |rows, units, packed| {
                // SAFETY: these units of these rows are this task's, and each is taken once at a time.
                let own_dh =
                    |row: usize| unsafe { dh.part(row * hidden + units.start, units.len()) };
                if later < self.steps {
                    multiply(isa, later_dgates, 4 * hidden, rows.clone(), packed, |row| {
                        (own_dh(row), Start::Zero)
                    });
                }
                let Some(step) = later.checked_sub(1) else { return };
                for row in rows {
                    let (within, at) =
                        (row * hidden + units.start, step * state_len + row * hidden + units.start);
                    let starts = [0, 1, 2, 3]
                        .map(|gate| ((step * self.batch + row) * 4 + gate) * hidden + units.start);
                    let earlier = if step == 0 { &c0[within..] } else { &cs[at - state_len..] };
                    let states = [own_dh(row), &dhs[at..], &dcs[at..], &cs[at..], earlier];
                    // SAFETY: as for dh.
                    let (dc, dgates) = unsafe {
                        (
                            dc.part(within, units.len()),
                            starts.map(|at| dgates.part(at, units.len())),
                        )
                    };
                    vectorized!(isa, |t| retreat(
                        t,
                        starts.map(|at| &gates[at..]),
                        states,
                        dc,
                        dgates
                    ));
                }
            });
        }
    }
}
