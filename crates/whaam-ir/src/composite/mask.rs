//! The mask of an attention, in its dense form and in the zoned form that needs little memory.
//!
//! A dense mask has a row for each query, so its size is the square of the sequence's length. But
//! in the masks that models use, rows differ only in where a few *boundaries* lie: a causal mask
//! hides the keys after the query, and a window those too far before it. A *zoned* mask stores each
//! query's boundaries, and one row for each *zone*. Bit `n` of a zone's number says whether the key
//! is at or after boundary `n`. This is a causal mask whose last key is padding, in both forms:
//!
//! ```text
//! dense                     boundaries    zones
//! query 0:  0  -inf  -inf   1             0 (before):        0     0  -inf
//! query 1:  0     0  -inf   2             1 (at or after): -inf  -inf  -inf
//! query 2:  0     0  -inf   3
//! ```

use crate::{Dim, Val};

/// The axis of a mask that runs over the queries, or over the zones.
pub const QUERY_AXIS: usize = 2;
/// The axis of a mask that runs over the keys, and that of its boundaries which lists them.
pub const KEY_AXIS: usize = 3;
/// The most boundaries of a query. Each one doubles the number of zones.
pub const MAX_BOUNDARIES: usize = 4;

/// The operands of an attention that change its scores. They follow all others, in this order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mask<T> {
    /// What is added to the scores: `[batch, heads, queries or zones, keys]`.
    pub bias: T,
    /// Floats of the same shape. Where one is zero, the score is the bias alone, so that the key has
    /// no effect whatever it holds.
    pub keep: Option<T>,
    /// The int64 `[batch, heads, queries, boundaries]` of a zoned mask.
    pub boundaries: Option<T>,
}

impl<T> Mask<T> {
    /// A dense mask that is only added.
    pub fn added(bias: T) -> Self {
        Self { bias, keep: None, boundaries: None }
    }

    /// The same mask with `convert` applied to each operand.
    pub fn map<U>(self, mut convert: impl FnMut(T) -> U) -> Mask<U> {
        Mask {
            bias: convert(self.bias),
            keep: self.keep.map(&mut convert),
            boundaries: self.boundaries.map(&mut convert),
        }
    }

    /// The operands in a node's order.
    pub fn operands(self) -> Vec<T> {
        let mut operands = vec![self.bias];
        operands.extend(self.keep);
        operands.extend(self.boundaries);
        operands
    }
}

impl<'b> Mask<Val<'b>> {
    /// The dense form.
    pub(super) fn dense(self) -> Self {
        let Some(boundaries) = self.boundaries else { return self };
        let keys = self.bias.builder.iota(self.bias.dim(KEY_AXIS));
        Self {
            bias: row_for_each_query(self.bias, boundaries, keys),
            keep: self.keep.map(|keep| row_for_each_query(keep, boundaries, keys)),
            boundaries: None,
        }
    }

    /// The gradient of the bias, given that of the scores.
    pub(super) fn bias_gradient(self, dscores: Val<'b>) -> Val<'b> {
        let Some(boundaries) = self.boundaries else { return dscores };
        let builder = dscores.builder;
        let keys = builder.iota(dscores.dim(KEY_AXIS));

        let mut zones = vec![dscores];
        for is_past in sides_of_boundaries(boundaries, keys) {
            let zero = dscores.zeros_like();
            let before = zones.iter().map(|&zone| is_past.select(zero, zone));
            let past = zones.iter().map(|&zone| is_past.select(zone, zero));
            zones = before.chain(past).collect();
        }
        let sums: Vec<_> = zones.iter().map(|zone| zone.sum(&[QUERY_AXIS])).collect();
        builder.concat(&sums, QUERY_AXIS)
    }
}

/// Turns a row for each zone into a row for each query. The int64 vector `keys` says which key each
/// column stands for.
pub fn row_for_each_query<'b>(zones: Val<'b>, boundaries: Val<'b>, keys: Val<'b>) -> Val<'b> {
    let sides = sides_of_boundaries(boundaries, keys);
    let zone_count: usize = 1 << sides.len();
    let zones = zones.broadcast(&zones.shape_with(QUERY_AXIS, zone_count));

    // Each boundary settles the lowest bit of the zone's number, which halves the candidates.
    let mut rows: Vec<_> =
        (0..zone_count).map(|zone| zones.narrow(QUERY_AXIS, zone, Dim::ONE)).collect();
    for is_past in sides {
        rows = rows.chunks(2).map(|pair| is_past.select(pair[1], pair[0])).collect();
    }
    rows[0]
}

/// For each boundary, whether each of the `keys` is at or after it.
fn sides_of_boundaries<'b>(boundaries: Val<'b>, keys: Val<'b>) -> Vec<Val<'b>> {
    let count = boundaries.dim(KEY_AXIS).size().expect("the type rule asks for a known count");
    (0..count).map(|boundary| keys.at_least(boundaries.narrow(KEY_AXIS, boundary, 1))).collect()
}
