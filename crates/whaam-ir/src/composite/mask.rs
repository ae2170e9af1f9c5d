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
//!
//! A boundary may also be compared with a *coordinate* of each key instead of its position. In a row
//! that packs several texts, that is the id of the key's text.

use crate::{Binary, DType, Dim, Val};

/// The axis of a mask that runs over the queries, or over the zones.
pub const QUERY_AXIS: usize = 2;
/// The axis of a mask that runs over the keys, and that of its boundaries which lists them.
pub const KEY_AXIS: usize = 3;
/// The most boundaries of a query. Each one doubles the number of zones.
pub const MAX_BOUNDARIES: usize = 4;

/// The operands of an attention that change its scores or weights. They follow all others, in this
/// order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mask<T> {
    /// What is added to the scores: `[batch, heads, queries or zones, keys]`.
    pub bias: T,
    /// Floats of the same shape. Where one is zero, the score is the bias alone, so that the key has
    /// no effect whatever it holds.
    pub keep: Option<T>,
    /// The int64 `[batch, heads, queries, boundaries]` of a zoned mask.
    pub boundaries: Option<T>,
    /// The int64 `[batch, heads, boundaries, keys]` that those are compared with, if that is not the
    /// keys' positions.
    pub coordinates: Option<T>,
    /// What drops weights at random.
    pub dropout: Option<Dropout<T>>,
}

/// Dropout on the weights. Each operand is `[batch, heads, queries, 1]`, so that it can be sliced like
/// the queries.
///
/// Key number `n` gets the draw `philox(key, first_counter + n)`, whose low bits are a fraction. Its
/// weight is dropped if that is less than the ratio, and otherwise divided by `1 - ratio`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dropout<T> {
    /// The generator's int64 key.
    pub key: T,
    /// Its int64 counter for the first key.
    pub first_counter: T,
    /// The share of the weights that are dropped.
    pub ratio: T,
}

/// The number of fractions that a draw of [`Dropout`] can be.
pub const DROPOUT_FRACTIONS: i64 = 1 << 24;

impl<T> Mask<T> {
    /// A dense mask that is only added.
    pub fn added(bias: T) -> Self {
        Self { bias, keep: None, boundaries: None, coordinates: None, dropout: None }
    }

    /// The same mask with `convert` applied to each operand.
    pub fn map<U>(self, mut convert: impl FnMut(T) -> U) -> Mask<U> {
        Mask {
            bias: convert(self.bias),
            keep: self.keep.map(&mut convert),
            boundaries: self.boundaries.map(&mut convert),
            coordinates: self.coordinates.map(&mut convert),
            dropout: self.dropout.map(|dropout| Dropout {
                key: convert(dropout.key),
                first_counter: convert(dropout.first_counter),
                ratio: convert(dropout.ratio),
            }),
        }
    }

    /// The operands in a node's order.
    pub fn operands(self) -> Vec<T> {
        let mut operands = vec![self.bias];
        operands.extend(self.keep);
        operands.extend(self.boundaries);
        operands.extend(self.coordinates);
        if let Some(Dropout { key, first_counter, ratio }) = self.dropout {
            operands.extend([key, first_counter, ratio]);
        }
        operands
    }
}

impl<'b> Mask<Val<'b>> {
    /// The dense form.
    pub(super) fn dense(self) -> Self {
        let Some(sides) = self.sides() else { return self };
        Self {
            bias: select_zones(self.bias, &sides),
            keep: self.keep.map(|keep| select_zones(keep, &sides)),
            boundaries: None,
            coordinates: None,
            ..self
        }
    }

    /// For each boundary of a zoned mask, whether each key is at or after it.
    fn sides(self) -> Option<Vec<Val<'b>>> {
        let positions = self.bias.builder.iota(self.bias.dim(KEY_AXIS));
        Some(sides_of_boundaries(self.boundaries?, |boundary| match self.coordinates {
            Some(coordinates) => coordinates.narrow(QUERY_AXIS, boundary, 1),
            None => positions,
        }))
    }

    /// The weights after any dropout. Since that is linear, it is also its own gradient.
    pub(super) fn dropped(self, weights: Val<'b>) -> Val<'b> {
        let Some(Dropout { key, first_counter, ratio }) = self.dropout else { return weights };
        let counters = first_counter + weights.builder.iota(weights.dim(KEY_AXIS));
        let bits = key.binary(Binary::Philox, counters);
        let fractions = DROPOUT_FRACTIONS as f64;
        let draws = bits.binary(Binary::And, fractions - 1.0).cast(DType::F32) / fractions;
        draws.cast(ratio.dtype()).at_least(ratio).select(weights / (1.0 - ratio), 0.0)
    }

    /// The gradient of the bias, given that of the scores.
    pub(super) fn bias_gradient(self, dscores: Val<'b>) -> Val<'b> {
        let Some(sides) = self.sides() else { return dscores };
        let builder = dscores.builder;

        let mut zones = vec![dscores];
        for is_past in sides {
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
    select_zones(zones, &sides_of_boundaries(boundaries, |_| keys))
}

/// Gives each query and key the value of the zone that these `sides` of the boundaries put it in.
fn select_zones<'b>(zones: Val<'b>, sides: &[Val<'b>]) -> Val<'b> {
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

/// For each boundary, whether each key is at or after it. `keys_for` says where the keys lie.
fn sides_of_boundaries<'b>(
    boundaries: Val<'b>,
    keys_for: impl Fn(usize) -> Val<'b>,
) -> Vec<Val<'b>> {
    let count = boundaries.dim(KEY_AXIS).size().expect("the type rule asks for a known count");
    let side = |boundary| keys_for(boundary).at_least(boundaries.narrow(KEY_AXIS, boundary, 1));
    (0..count).map(side).collect()
}
