//! Reads one query's row of a mask, which is dense or zoned.
//!
//! A dense mask has a row for each query. A zoned one has a few *boundaries* for each query, and a row
//! for each *zone*: bit `n` of a zone's number says whether the key is at or after boundary `n`. So a
//! query's row is a few *runs* of keys, each from one zone's row.

use std::ops::Range;

use super::heads::{Heads, Row};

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

/// The places at which each query's zone changes, in any order.
#[derive(Clone, Copy)]
pub struct Boundaries<'a> {
    /// A row for each query.
    pub keys: Heads<'a, i64>,
    /// The length of a row.
    pub count: usize,
    /// For each boundary, a row that says where each key lies. Without them, that is its position.
    pub coordinates: Option<Heads<'a, i64>>,
}

/// Neighbouring keys of one query whose values all come from one stored row.
pub(super) struct Run<'a> {
    pub keys: Range<usize>,
    /// One for each of the keys.
    pub bias: &'a [f32],
    pub keep: Option<&'a [f32]>,
}

impl Boundaries<'_> {
    /// The zone of the first of the `keys`, which are cut off where another zone starts.
    #[inline(always)]
    fn cut_to_one_zone(&self, query: Row, keys: &mut Range<usize>) -> usize {
        // Without an early exit, the comparisons of this many keys become vector instructions.
        const CHUNK: usize = 32;

        let boundaries = &self.keys.starting_at(query)[..self.count];
        let mut zone = 0;
        let Some(coordinates) = self.coordinates else {
            for (bit, &boundary) in boundaries.iter().enumerate() {
                if keys.start as i64 >= boundary {
                    zone |= 1 << bit;
                } else {
                    keys.end = boundary.min(keys.end as i64) as usize;
                }
            }
            return zone;
        };

        let coordinates_for = |bit: usize| coordinates.starting_at(query.head.row(bit));
        for (bit, &boundary) in boundaries.iter().enumerate() {
            zone |= usize::from(coordinates_for(bit)[keys.start] >= boundary) << bit;
        }
        let mut start = keys.start;
        while start < keys.end {
            for (bit, &boundary) in boundaries.iter().enumerate() {
                let chunk = &coordinates_for(bit)[start..keys.end.min(start + CHUNK)];
                let is_past = zone >> bit & 1 == 1;
                let is_alike = |coordinate: &&i64| (**coordinate >= boundary) == is_past;
                if chunk.iter().filter(is_alike).count() < chunk.len() {
                    keys.end = start + chunk.iter().take_while(is_alike).count();
                }
            }
            start += CHUNK;
        }
        zone
    }
}

impl<'a> Mask<'a> {
    /// Whether the queries' rows may differ along this axis of `[batch, heads, queries]`.
    pub(super) fn varies_along(&self, axis: usize) -> bool {
        let strides = [
            Some(self.bias.strides),
            self.keep.map(|keep| keep.strides),
            self.boundaries.map(|boundaries| boundaries.keys.strides),
            self.boundaries.and_then(|boundaries| boundaries.coordinates).map(|rows| {
                // Its rows stand for boundaries, and not for queries.
                [rows.strides[0], rows.strides[1], 0]
            }),
        ];
        strides.iter().flatten().any(|strides| strides[axis] != 0)
    }

    /// The longest run of `query` that starts the `keys`, which must not be empty.
    #[inline(always)]
    fn first_run(&self, query: Row, mut keys: Range<usize>) -> Run<'a> {
        let mut stored_row = query;
        if let Some(boundaries) = self.boundaries {
            stored_row.position = boundaries.cut_to_one_zone(query, &mut keys);
        }
        Run {
            bias: &self.bias.starting_at(stored_row)[keys.clone()],
            keep: self.keep.map(|keep| &keep.starting_at(stored_row)[keys.clone()]),
            keys,
        }
    }

    /// The runs that make up these `keys` of one query's row, in order. None is empty.
    #[inline(always)]
    pub(super) fn runs(&self, query: Row, keys: Range<usize>) -> Runs<'_, 'a> {
        Runs { mask: self, query, keys }
    }
}

pub(super) struct Runs<'m, 'a> {
    mask: &'m Mask<'a>,
    query: Row,
    /// Those that are left.
    keys: Range<usize>,
}

impl<'a> Iterator for Runs<'_, 'a> {
    type Item = Run<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Run<'a>> {
        if self.keys.is_empty() {
            return None;
        }
        let run = self.mask.first_run(self.query, self.keys.clone());
        self.keys.start = run.keys.end;
        Some(run)
    }
}

impl Run<'_> {
    /// Writes zeros where the mask keeps no dot product. `values` starts at the run's first key.
    #[inline(always)]
    pub fn clear_unkept(&self, values: &mut [f32]) {
        for (value, &flag) in values.iter_mut().zip(self.keep.unwrap_or_default()) {
            *value = if flag == 0.0 { 0.0 } else { *value };
        }
    }
}
