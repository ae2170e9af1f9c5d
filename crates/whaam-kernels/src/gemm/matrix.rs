//! Views of a slice as a matrix.

use std::marker::PhantomData;
use std::ops::Range;

use crate::Disjoint;

/// A matrix with any strides. Its readers check that the elements are inside `data`.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a, T = f32> {
    /// Starts at the first element, and may go on past the last.
    pub data: &'a [T],
    pub rows: usize,
    pub columns: usize,
    pub row_stride: usize,
    pub column_stride: usize,
}

impl<'a, T: Copy> Matrix<'a, T> {
    /// A matrix whose rows are contiguous, and `row_stride` apart.
    #[inline]
    pub fn with_row_stride(data: &'a [T], rows: usize, columns: usize, row_stride: usize) -> Self {
        Self { data, rows, columns, row_stride, column_stride: 1 }
    }

    /// A dense row-major matrix.
    #[inline]
    pub fn row_major(data: &'a [T], rows: usize, columns: usize) -> Self {
        Self::with_row_stride(data, rows, columns, columns)
    }

    #[inline]
    pub fn transposed(self) -> Self {
        Self {
            data: self.data,
            rows: self.columns,
            columns: self.rows,
            row_stride: self.column_stride,
            column_stride: self.row_stride,
        }
    }

    /// These rows and columns. An empty block may start past the end of the data.
    #[inline]
    pub fn block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let start = rows.start * self.row_stride + columns.start * self.column_stride;
        let data = self.data.get(start..).unwrap_or_default();
        Self { data, rows: rows.len(), columns: columns.len(), ..self }
    }

    /// These rows, with all their columns.
    #[inline]
    pub fn row_block(self, rows: Range<usize>) -> Self {
        self.block(rows, 0..self.columns)
    }

    /// One row of a matrix whose rows are contiguous.
    #[inline]
    pub fn row(self, row: usize) -> &'a [T] {
        &self.data[row * self.row_stride..][..self.columns]
    }

    /// One column of a matrix whose columns are contiguous.
    #[inline]
    pub fn column(self, column: usize) -> &'a [T] {
        self.transposed().row(column)
    }

    #[inline]
    pub fn get(self, row: usize, column: usize) -> T {
        self.data[row * self.row_stride + column * self.column_stride]
    }
}

/// A writable matrix with contiguous rows. It does not borrow the gaps between the rows, so other
/// tasks may write there.
pub(crate) struct MatrixMut<'a> {
    start: *mut f32,
    rows: usize,
    columns: usize,
    /// At least `columns`, so that the rows do not overlap.
    row_stride: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

impl<'a> MatrixMut<'a> {
    /// The matrix at the start of `data`. Panics if it does not fit.
    #[inline]
    pub fn new(data: &'a mut [f32], rows: usize, columns: usize, row_stride: usize) -> Self {
        // SAFETY: all of `data` is borrowed for as long as the result lives.
        unsafe { Self::in_shared(&Disjoint::new(data), 0, rows, columns, row_stride) }
    }

    /// The matrix from `offset` in `tensor`. Panics if it does not fit.
    ///
    /// # Safety
    ///
    /// Nothing else may use its elements while it lives.
    #[inline]
    pub unsafe fn in_shared(
        tensor: &Disjoint<'a, f32>,
        offset: usize,
        rows: usize,
        columns: usize,
        row_stride: usize,
    ) -> Self {
        assert!(columns <= row_stride);
        let start = match rows.checked_sub(1) {
            Some(last_row) => {
                let len = last_row.saturating_mul(row_stride).saturating_add(columns);
                tensor.checked_ptr(offset, len)
            }
            None => tensor.as_ptr(),
        };
        Self { start, rows, columns, row_stride, borrow: PhantomData }
    }

    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [f32] {
        assert!(row < self.rows);
        // SAFETY: the row was checked to be inside the tensor, and this matrix has it to itself.
        unsafe {
            std::slice::from_raw_parts_mut(self.start.add(row * self.row_stride), self.columns)
        }
    }

    /// Lends some of the rows.
    #[inline]
    pub fn row_block(&mut self, rows: Range<usize>) -> MatrixMut<'_> {
        assert!(rows.end <= self.rows);
        let start = self.start.wrapping_add(rows.start * self.row_stride);
        MatrixMut { start, rows: rows.len(), ..*self }
    }

    /// Hands out the rows, which may all be in use at once.
    #[inline(always)]
    pub fn into_rows(self) -> impl Iterator<Item = &'a mut [f32]> {
        // SAFETY: the rows were checked to be inside the tensor, and not to overlap. Each is handed
        // out once.
        (0..self.rows).map(move |row| unsafe {
            std::slice::from_raw_parts_mut(self.start.add(row * self.row_stride), self.columns)
        })
    }
}
