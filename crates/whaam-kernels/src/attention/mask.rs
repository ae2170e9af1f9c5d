//! Reads one query's row of a mask, which is dense or zoned.
//!
//! A dense mask has a row for each query. A zoned one has a few *boundaries* for each query, and a row
//! for each *zone*: bit `n` of a zone's number says whether the key is at or after boundary `n`. So a
//! query's row is a few *runs* of keys, each from one zone's row.

use std::ops::Range;

use super::{Head, Heads, KEY_BLOCK};

/// What changes the scores.
#[derive(Clone, Copy)]
pub struct Mask<'a> {
    /// What is added to them, with a row for each query or zone, and a column for each key.
    pub bias: Heads<'a>,
    /// Of the same shape. Where it is zero, the dot product counts as zero.
    pub keep: Option<Heads<'a>>,
    /// Only a zoned mask has these.
    pub boundaries: Option<Boundaries<'a>>,
}

/// The positions of the keys at which each query's zone changes, in any order.
#[derive(Clone, Copy)]
pub struct Boundaries<'a> {
    /// A row for each query.
    pub keys: Heads<'a, i64>,
    /// The length of a row.
    pub count: usize,
}

impl<'a> Mask<'a> {
    /// Whether the rows of the bias may differ along this axis of `[batch, heads, queries]`.
    pub(super) fn bias_varies_along(&self, axis: usize) -> bool {
        let boundaries_vary =
            self.boundaries.is_some_and(|boundaries| boundaries.keys.strides[axis] != 0);
        boundaries_vary || self.bias.strides[axis] != 0
    }

    /// These `keys` of one query's row.
    #[inline(always)]
    pub(super) fn row(&'a self, head: Head, query: usize, keys: Range<usize>) -> MaskRow<'a> {
        let boundaries = self
            .boundaries
            .map(|boundaries| &boundaries.keys.starting_at(head, query)[..boundaries.count]);
        MaskRow { mask: self, head, query, keys, boundaries }
    }
}

/// Some neighbouring keys of one query's row.
pub(super) struct MaskRow<'a> {
    mask: &'a Mask<'a>,
    head: Head,
    query: usize,
    keys: Range<usize>,
    boundaries: Option<&'a [i64]>,
}

/// Neighbouring keys whose values all come from one stored row.
pub(super) struct Run {
    stored_row: usize,
    pub keys: Range<usize>,
}

impl<'a> MaskRow<'a> {
    /// The longest run that starts at `first_key`.
    #[inline(always)]
    fn run_from(&self, first_key: usize) -> Run {
        let Some(boundaries) = self.boundaries else {
            return Run { stored_row: self.query, keys: first_key..self.keys.end };
        };
        let mut zone = 0;
        let mut end = self.keys.end as i64;
        for (bit, &boundary) in boundaries.iter().enumerate() {
            if first_key as i64 >= boundary {
                zone |= 1 << bit;
            } else {
                end = end.min(boundary);
            }
        }
        Run { stored_row: zone, keys: first_key..end as usize }
    }

    /// The runs that make up the row, in order. None is empty.
    #[inline(always)]
    pub fn runs(&self) -> impl Iterator<Item = Run> {
        let mut next_key = self.keys.start;
        std::iter::from_fn(move || {
            if next_key >= self.keys.end {
                return None;
            }
            let run = self.run_from(next_key);
            next_key = run.keys.end;
            Some(run)
        })
    }

    /// The bias of each key of `run`.
    #[inline(always)]
    pub fn bias_of(&self, run: &Run) -> &'a [f32] {
        &self.mask.bias.starting_at(self.head, run.stored_row)[run.keys.clone()]
    }

    /// The bias of each key, which is put together in `buffer` if there are several runs.
    #[inline(always)]
    pub fn bias<'s>(&self, buffer: &'s mut [f32; KEY_BLOCK]) -> &'s [f32]
    where
        'a: 's,
    {
        for run in self.runs() {
            if run.keys == self.keys {
                return self.bias_of(&run);
            }
            buffer[self.columns_of(&run)].copy_from_slice(self.bias_of(&run));
        }
        &buffer[..self.keys.len()]
    }

    /// Writes zeros where the mask keeps no dot product. `values` has one for each key.
    #[inline(always)]
    pub fn clear_unkept(&self, values: &mut [f32]) {
        let Some(keep) = self.mask.keep else { return };
        for run in self.runs() {
            let flags = &keep.starting_at(self.head, run.stored_row)[run.keys.clone()];
            for (value, &flag) in values[self.columns_of(&run)].iter_mut().zip(flags) {
                *value = if flag == 0.0 { 0.0 } else { *value };
            }
        }
    }

    /// Where the keys of `run` stand among this row's.
    #[inline(always)]
    fn columns_of(&self, run: &Run) -> Range<usize> {
        run.keys.start - self.keys.start..run.keys.end - self.keys.start
    }
}
