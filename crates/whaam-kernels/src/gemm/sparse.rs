//! Products that leave out rows: ones that nothing needs, or ones that hold only zeros.

use std::ops::Range;

use super::ahead::Runs;
use super::blocked::{Operands, STRIP_ROWS};
use super::pack::{self, Matrix, Packed, Strip};
use super::{Addend, MatMul, Output, Sizes, Strided};
use crate::{Isa, Workers};

/// Which work a product may leave out.
#[derive(Clone, Copy)]
pub enum Skip<'a> {
    /// Rows of the left operand whose flag is zero count as zeros.
    DeadRows(&'a [u8]),
    /// Rows of the left operand that hold only zeros.
    ZeroRows,
    /// Steps of the sum in which one operand holds only zeros. The left one must be transposed.
    ZeroSteps,
}

/// Stops at the first element of a row that is not zero, so ordinary rows cost next to nothing.
fn is_zero(row: &[f32]) -> bool {
    row[0] == 0.0
        && row.chunks(64).all(|run| run.iter().fold(0, |any, x| any | x.to_bits()) << 1 == 0)
}

/// Fills `list` with the positions that are live and then with the others, and splits it there.
fn partition(list: &mut [u32], is_live: impl Fn(usize) -> bool) -> (&[u32], &[u32]) {
    let (mut live, mut dead) = (0, list.len());
    for position in 0..list.len() {
        let slot = if is_live(position) { (live, live += 1).0 } else { (dead -= 1, dead).1 };
        list[slot] = position as u32;
    }
    list[live..].reverse();
    list.split_at(live)
}

/// Each stretch of neighbours in `list`, as its place in the list and its positions.
fn runs(list: &[u32]) -> impl Iterator<Item = (usize, Range<usize>)> {
    list.chunk_by(|&a, &b| a + 1 == b).scan(0, |done, run| {
        *done += run.len();
        Some((*done - run.len(), run[0] as usize..run[0] as usize + run.len()))
    })
}

impl MatMul {
    /// Whether the layouts let [`run_sparse`](Self::run_sparse) leave out rows.
    pub fn can_skip_rows(&self) -> bool {
        self.can_skip()[0]
    }

    /// Whether the layouts let [`run_sparse`](Self::run_sparse) leave out steps of the sum.
    pub fn can_skip_steps(&self) -> bool {
        self.can_skip()[1]
    }

    fn can_skip(&self) -> [bool; 2] {
        let (Sizes { batches, rows, columns, depth }, [left, right]) =
            (self.blocking.sizes, &self.layouts);
        let fits = batches == 1
            && rows.min(columns).min(depth) > 0
            && rows.max(depth) <= u32::MAX as usize;
        let is_transposed = left.row_stride == 1 && right.column_stride == 1 && !self.is_prepacked;
        [fits && left.column_stride == 1 && self.temporary_len() == 0, fits && is_transposed]
    }

    /// Like [`run`](Self::run), without the work that `skip` names. `list` has room for each row or step.
    pub fn run_sparse(
        &self,
        workers: &mut Workers<'_>,
        operands: [&[f32]; 2],
        skip: Skip<'_>,
        list: &mut [u32],
        output: Output<'_>,
    ) {
        let (all, sizes) = (Strided { plan: self, operands }, self.blocking.sizes);
        let [left, right] = [0, 1].map(|side| all.matrix(side, 0));
        let (live, dead) = match skip {
            Skip::DeadRows(flags) => partition(list, |row| flags[row] != 0),
            Skip::ZeroRows => {
                partition(list, |row| !is_zero(&left.from(row, 0).data[..sizes.depth]))
            }
            Skip::ZeroSteps => partition(list, |step| {
                !is_zero(&left.from(0, step).data[..sizes.rows])
                    && !is_zero(&right.from(step, 0).data[..sizes.columns])
            }),
        };
        if dead.is_empty() {
            return self.blocking.run(workers, &all, output);
        }
        if let Skip::ZeroSteps = skip {
            let blocking = self.blocking.with_depth(live.len());
            return blocking.run(workers, &Steps { all, list: live }, output);
        }
        let Output { addend, mut epilogue, out, .. } = output;
        for (list, depth) in [(live, sizes.depth), (dead, 0)] {
            if depth > 0 || !matches!(addend, Addend::Output) || !epilogue.is_empty() {
                let output =
                    Output { addend, epilogue: epilogue.reborrow(), temporary: &mut [], out };
                let blocking = self.blocking.with_rows(list.len()).with_depth(depth);
                blocking.run(workers, &Rows { all, list }, output);
            }
        }
    }
}

/// The listed rows of a product.
struct Rows<'a> {
    all: Strided<'a>,
    list: &'a [u32],
}

impl Rows<'_> {
    /// A strip never spans a gap in the list.
    fn actual(&self, rows: Range<usize>) -> Range<usize> {
        let first = self.list.get(rows.start).map_or(0, |&row| row as usize);
        first..first + rows.len()
    }
}

// SAFETY: `partition` lists each row once.
unsafe impl Operands for Rows<'_> {
    fn strip_end(&self, first: usize, end: usize) -> usize {
        first
            + runs(&self.list[first..end.min(first + STRIP_ROWS)])
                .next()
                .map_or(0, |run| run.1.len())
    }

    fn left<'s>(
        &'s self,
        isa: Isa,
        _: usize,
        rows: Range<usize>,
        depth: Range<usize>,
        room: &'s mut [f32],
    ) -> Strip<'s> {
        self.all.left(isa, 0, self.actual(rows), depth, room)
    }

    fn right<'s>(
        &'s self,
        isa: Isa,
        _: usize,
        depth: Range<usize>,
        columns: Range<usize>,
        room: &'s mut [f32],
    ) -> Packed<'s> {
        self.all.right(isa, 0, depth, columns, room)
    }

    fn left_source(&self, _: usize, rows: Range<usize>, depth: Range<usize>) -> Runs {
        self.all.left_source(0, self.actual(rows), depth)
    }

    fn right_source(&self, isa: Isa, _: usize, depth: Range<usize>, columns: Range<usize>) -> Runs {
        self.all.right_source(isa, 0, depth, columns)
    }

    fn row_offset(&self, _: usize, row: usize) -> usize {
        self.all.row_offset(0, self.list[row] as usize)
    }
}

/// A product that sums over the listed steps.
struct Steps<'a> {
    all: Strided<'a>,
    list: &'a [u32],
}

impl Steps<'_> {
    /// These steps with the gaps between them, or none if that is mostly gaps.
    fn span(&self, depth: Range<usize>) -> Range<usize> {
        match self.list[depth.clone()] {
            [first, .., last] if ((last - first) as usize) < 2 * depth.len() => {
                first as usize..last as usize + 1
            }
            _ => 0..0,
        }
    }
}

// SAFETY: the rows are those of the whole product.
unsafe impl Operands for Steps<'_> {
    fn left<'s>(
        &'s self,
        isa: Isa,
        _: usize,
        rows: Range<usize>,
        depth: Range<usize>,
        room: &'s mut [f32],
    ) -> Strip<'s> {
        let matrix: Matrix<'_> = self.all.matrix(0, 0);
        let pieces = runs(&self.list[depth.clone()])
            .map(|(_, steps)| (matrix.from(rows.start, steps.start), steps.len()));
        Strip::transposed(isa, pieces, [rows.len(), depth.len()], room)
    }

    fn right<'s>(
        &'s self,
        isa: Isa,
        _: usize,
        depth: Range<usize>,
        columns: Range<usize>,
        room: &'s mut [f32],
    ) -> Packed<'s> {
        for (place, steps) in runs(&self.list[depth.clone()]) {
            let matrix = self.all.matrix(1, 0).from(steps.start, columns.start);
            let target = &mut room[place * isa.tile_columns()..];
            pack::pack_right(isa, matrix, [steps.len(), columns.len()], depth.len(), target);
        }
        Packed::new(isa, room, depth.len())
    }

    fn left_source(&self, _: usize, rows: Range<usize>, depth: Range<usize>) -> Runs {
        self.all.left_source(0, rows, self.span(depth))
    }

    fn right_source(&self, isa: Isa, _: usize, depth: Range<usize>, columns: Range<usize>) -> Runs {
        self.all.right_source(isa, 0, self.span(depth), columns)
    }

    fn row_offset(&self, _: usize, row: usize) -> usize {
        self.all.row_offset(0, row)
    }
}
