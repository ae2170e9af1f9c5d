//! The loops of a [`CachedMatMul`](super::CachedMatMul), over tiles of `M` rows and `N` registers.
//!
//! A tile's columns of the right operand stay in the first-level cache while the rows pass them. The
//! rows are cut into *panels* of up to six.

use std::ops::Range;

use super::{Left, Lookahead, MIN_COLUMNS, Right, Runs};
use crate::conv::rarely;
use crate::gemm::microkernel::PANEL_ROWS;
use crate::simd::LINE_FLOATS;
use crate::simd::registers::Registers;

const UNROLLED_STEPS: usize = 4;
/// In place of a left operand's stride between steps, this says that no stride is a constant.
const ANY_STRIDES: usize = 0;

/// The operands of a matmul, with its result's rows as far apart as they are long.
#[derive(Clone, Copy)]
pub(super) struct Operands<'a> {
    pub left: Left<'a>,
    pub right: Right<'a>,
    /// Null if there is none.
    pub addend: *const f32,
    pub addend_stride: usize,
    pub out: *mut f32,
}

/// A rectangle of the result that tiles of one shape cover.
struct Panels {
    first_row: usize,
    height: usize,
    count: usize,
    columns: Range<usize>,
}

/// Goes through the rows of a left operand.
#[derive(Clone, Copy)]
struct RowCursor {
    row: *const f32,
    left_in_run: usize,
}

impl RowCursor {
    #[inline(always)]
    fn new(Left { data, rows, .. }: Left<'_>, row: usize) -> Self {
        let run = if row < rows.run_len { 0 } else { row / rows.run_len };
        let in_run = row - run * rows.run_len;
        let row = data.as_ptr().wrapping_add(run * rows.run_stride + in_run * rows.stride);
        Self { row, left_in_run: rows.run_len - in_run }
    }

    #[inline(always)]
    fn take<const M: usize>(&mut self, rows: &Runs) -> [*const f32; M] {
        let mut starts = [self.row; M];
        for start in &mut starts {
            if self.left_in_run == 0 {
                rarely();
                self.left_in_run = rows.run_len;
                self.row =
                    self.row.wrapping_sub(rows.run_len * rows.stride).wrapping_add(rows.run_stride);
            }
            *start = self.row;
            self.row = self.row.wrapping_add(rows.stride);
            self.left_in_run -= 1;
        }
        starts
    }
}

impl Operands<'_> {
    /// # Safety
    ///
    /// All operands must be large enough, with the right one in tiles of `R::PACKED_COLUMNS`. There must
    /// be a row, and the columns must be a multiple of `R::WIDTH` and of [`MIN_COLUMNS`].
    #[inline(always)]
    pub unsafe fn multiply<R: Registers>(&self, registers: R, lookahead: &mut Lookahead) {
        let rows = self.left.rows.len();
        let columns = self.right.columns;
        // A last panel of up to half the height shares the rows of the one before it.
        let mut last_rows = rows % PANEL_ROWS;
        let mut extra_rows = 0;
        if rows > PANEL_ROWS && (1..=PANEL_ROWS / 2).contains(&last_rows) {
            extra_rows = (PANEL_ROWS + last_rows).div_ceil(2);
            last_rows = PANEL_ROWS + last_rows - extra_rows;
        }
        let full_rows = rows - extra_rows - last_rows;

        let mut first_row = 0;
        for group_rows in [full_rows, extra_rows, last_rows] {
            if group_rows == 0 {
                continue;
            }
            let height = group_rows.min(PANEL_ROWS);
            let count = group_rows.div_ceil(PANEL_ROWS);
            let panels = move |columns| Panels { first_row, height, count, columns };
            first_row += group_rows;
            let mut wide_end = 0;
            let narrow_end = columns - columns % (2 * R::WIDTH);
            // SAFETY: the panels add up to the rows, and each range of columns is whole tiles.
            unsafe {
                if const { R::ACROSS == 4 } {
                    wide_end = columns - columns % (4 * R::WIDTH);
                    self.of_any_height::<R, 4>(registers, panels(0..wide_end), lookahead);
                }
                self.of_any_height::<R, 2>(registers, panels(wide_end..narrow_end), lookahead);
                if const { 2 * R::WIDTH > MIN_COLUMNS } {
                    self.of_any_height::<R, 1>(registers, panels(narrow_end..columns), lookahead);
                }
            }
        }
    }

    /// # Safety
    ///
    /// As for [`tiles`](Self::tiles), but for the height and the strides.
    #[inline(always)]
    unsafe fn of_any_height<R: Registers, const N: usize>(
        &self,
        registers: R,
        panels: Panels,
        lookahead: &mut Lookahead,
    ) {
        if panels.columns.is_empty() {
            return;
        }
        // SAFETY: the height is the panels', and the caller guarantees the rest.
        unsafe {
            match panels.height {
                1 => self.of_any_strides::<R, 1, N>(registers, panels, lookahead),
                2 => self.of_any_strides::<R, 2, N>(registers, panels, lookahead),
                3 => self.of_any_strides::<R, 3, N>(registers, panels, lookahead),
                4 => self.of_any_strides::<R, 4, N>(registers, panels, lookahead),
                5 => self.of_any_strides::<R, 5, N>(registers, panels, lookahead),
                _ => self.of_any_strides::<R, PANEL_ROWS, N>(registers, panels, lookahead),
            }
        }
    }

    /// With constant strides, the unrolled loop needs no arithmetic on addresses. That pays only for
    /// the tiles that can keep all multipliers busy.
    ///
    /// # Safety
    ///
    /// As for [`tiles`](Self::tiles), but for the strides.
    #[inline(always)]
    unsafe fn of_any_strides<R: Registers, const M: usize, const N: usize>(
        &self,
        registers: R,
        panels: Panels,
        lookahead: &mut Lookahead,
    ) {
        // SAFETY: the strides are tested, and the caller guarantees the rest.
        unsafe {
            if const { M > 3 && N == R::ACROSS } && self.right.step_stride == R::PACKED_COLUMNS {
                match self.left.steps.stride {
                    1 => return self.tiles::<R, M, N, 1>(registers, panels, lookahead),
                    LINE_FLOATS => {
                        return self.tiles::<R, M, N, LINE_FLOATS>(registers, panels, lookahead);
                    }
                    _ => {}
                }
            }
            self.tiles::<R, M, N, ANY_STRIDES>(registers, panels, lookahead);
        }
    }

    /// # Safety
    ///
    /// - As for [`multiply`](Self::multiply).
    /// - The panels must be inside the result, `M` rows high, and whole tiles of `N` registers wide.
    /// - Unless `STRIDE` is [`ANY_STRIDES`], the left steps must be so far apart, and the right packed.
    #[inline(always)]
    unsafe fn tiles<R: Registers, const M: usize, const N: usize, const STRIDE: usize>(
        &self,
        registers: R,
        panels: Panels,
        lookahead: &mut Lookahead,
    ) {
        registers.compiled_apart(
            #[inline(always)]
            move || {
                let Self { left, right, addend, addend_stride, out } = *self;
                let Runs { runs, run_stride, run_len, .. } = left.steps;
                let left_stride = if STRIDE == ANY_STRIDES { left.steps.stride } else { STRIDE };
                let right_stride =
                    if STRIDE == ANY_STRIDES { right.step_stride } else { R::PACKED_COLUMNS };
                let first_rows = RowCursor::new(left, panels.first_row);

                for column in panels.columns.step_by(N * R::WIDTH) {
                    let packed_column =
                        column / R::PACKED_COLUMNS * right.tile_stride + column % R::PACKED_COLUMNS;
                    let mut rows = first_rows;
                    let mut target = Rows {
                        first: out.wrapping_add(panels.first_row * right.columns + column),
                        stride: right.columns,
                    };
                    let mut addends = Rows {
                        first: addend
                            .wrapping_add(panels.first_row * addend_stride + column)
                            .cast_mut(),
                        stride: addend_stride,
                    };
                    for _ in 0..panels.count {
                        lookahead.prefetch_share();
                        let mut tile = Tile::<R, M, N> {
                            registers,
                            sums: [[registers.broadcast(0.0); N]; M],
                            left: rows.take(&left.rows),
                            right: right.data.as_ptr().wrapping_add(packed_column),
                            right_tile_stride: right.tile_stride,
                        };
                        // SAFETY: the caller guarantees that the tile is inside all operands.
                        unsafe {
                            for run in 0..runs {
                                tile.add_run::<STRIDE>(
                                    run * run_stride,
                                    run_len,
                                    left_stride,
                                    right_stride,
                                );
                            }
                            if !addend.is_null() {
                                tile.add(&mut addends);
                            }
                            tile.store(&mut target);
                        }
                    }
                }
            },
        );
    }
}

/// The rows of a matrix that are still to come, at one tile's columns.
struct Rows {
    first: *mut f32,
    stride: usize,
}

impl Rows {
    #[inline(always)]
    fn take(&mut self) -> *mut f32 {
        let row = self.first;
        self.first = row.wrapping_add(self.stride);
        row
    }
}

/// What stays in registers while a tile is computed.
struct Tile<R: Registers, const M: usize, const N: usize> {
    registers: R,
    sums: [[R::Register; N]; M],
    left: [*const f32; M],
    /// At the next step.
    right: *const f32,
    right_tile_stride: usize,
}

impl<R: Registers, const M: usize, const N: usize> Tile<R, M, N> {
    /// Adds `len` steps, of which the first is at `offset` in each left row.
    ///
    /// # Safety
    ///
    /// Both operands must have those steps.
    #[inline(always)]
    unsafe fn add_run<const STRIDE: usize>(
        &mut self,
        mut offset: usize,
        len: usize,
        left_stride: usize,
        right_stride: usize,
    ) {
        // With strides that are not constants, an unrolled loop would run out of registers.
        let rounds = if STRIDE == ANY_STRIDES { 0 } else { len / UNROLLED_STEPS };
        for _ in 0..rounds {
            for _ in 0..UNROLLED_STEPS {
                // SAFETY: the caller guarantees it.
                unsafe { self.add_step(offset, right_stride) };
                offset += left_stride;
            }
        }
        for _ in rounds * UNROLLED_STEPS..len {
            // SAFETY: the caller guarantees it.
            unsafe { self.add_step(offset, right_stride) };
            offset += left_stride;
        }
    }

    /// Adds the outer product of one column of the left operand and one row of the right.
    ///
    /// # Safety
    ///
    /// Both operands must have that step.
    #[inline(always)]
    unsafe fn add_step(&mut self, offset: usize, right_stride: usize) {
        let registers = self.registers;
        let mut right = [registers.broadcast(0.0); N];
        for (index, register) in right.iter_mut().enumerate() {
            let column = index * R::WIDTH;
            let at =
                column / R::PACKED_COLUMNS * self.right_tile_stride + column % R::PACKED_COLUMNS;
            // SAFETY: the caller guarantees it.
            *register = unsafe { registers.load_from(self.right.add(at)) };
        }
        self.right = self.right.wrapping_add(right_stride);
        for (sums, left) in self.sums.iter_mut().zip(&self.left) {
            // SAFETY: the caller guarantees it.
            let left = registers.broadcast(unsafe { *left.add(offset) });
            for (sum, &right) in sums.iter_mut().zip(&right) {
                *sum = registers.multiply_add(right, left, *sum);
            }
        }
    }

    /// # Safety
    ///
    /// The next `M` of the `rows` must be readable for the tile's width.
    #[inline(always)]
    unsafe fn add(&mut self, rows: &mut Rows) {
        for sums in &mut self.sums {
            let row = rows.take();
            for (index, sum) in sums.iter_mut().enumerate() {
                // SAFETY: the caller guarantees it.
                *sum = self
                    .registers
                    .add(*sum, unsafe { self.registers.load_from(row.add(index * R::WIDTH)) });
            }
        }
    }

    /// # Safety
    ///
    /// The next `M` of the `rows` must be writable for the tile's width.
    #[inline(always)]
    unsafe fn store(&self, rows: &mut Rows) {
        for sums in &self.sums {
            let row = rows.take();
            for (index, &sum) in sums.iter().enumerate() {
                // SAFETY: the caller guarantees it.
                unsafe { self.registers.store_to(sum, row.add(index * R::WIDTH)) };
            }
        }
    }
}
