//! A value of a mask's formula in zoned form, and the ops on such values.
//!
//! All tensors here have the four axes of the scores, each of which may have length 1 if the tensor
//! only repeats along it.

use whaam_ir::mask::{KEY_AXIS, MAX_BOUNDARIES, QUERY_AXIS};
use whaam_ir::{DType, Dim, Op, Shape, Val, broadcast_shapes};

/// A position past all keys, to which others can still be added without overflow.
pub(super) const FAR: f64 = (1_i64 << 60) as f64;

/// For each query, the first key of those for which a comparison has flipped.
#[derive(Clone, Copy, PartialEq)]
struct Boundary<'b> {
    /// Counted as in the value that made the comparison.
    first_key: Val<'b>,
    /// From here on `first_key` is past that value's keys. If there was one key and it has been
    /// broadcast since, the comparison must not flip for its copies.
    limit: Dim,
    /// How far slices and joins have moved the keys since. Keeping this apart lets two readers of one
    /// comparison see that they have the same boundary.
    shift: Dim,
    /// An int64 for each key, if `first_key` is compared with that and not with the key's position.
    /// It is sliced and broadcast like the keys, so `limit` and `shift` then mean nothing.
    coordinates: Option<Val<'b>>,
}

impl<'b> Boundary<'b> {
    fn position(self) -> Val<'b> {
        if self.coordinates.is_some() {
            return self.first_key;
        }
        self.first_key.less(self.limit).select(self.first_key + self.shift, FAR)
    }
}

/// A value that depends on the query only through the zone that each key is in.
#[derive(Clone)]
pub(super) struct Zoned<'b> {
    /// A row for each zone.
    table: Val<'b>,
    boundaries: Vec<Boundary<'b>>,
}

impl<'b> Zoned<'b> {
    pub fn same_for_all_queries(row: Val<'b>) -> Self {
        Self { table: row, boundaries: Vec::new() }
    }

    /// Whether each of `key_count` keys is at or after its query's `first_key`.
    pub fn keys_from(first_key: Val<'b>, key_count: Dim) -> Self {
        let shape = [Dim::ONE, Dim::ONE, 2.into(), Dim::ONE];
        Self {
            table: first_key.builder.iota(2).reshape(&shape).cast(DType::Bool),
            boundaries: vec![Boundary {
                first_key,
                limit: key_count,
                shift: Dim::ZERO,
                coordinates: None,
            }],
        }
    }

    /// Whether each key's coordinate is at least its query's `first`.
    pub fn coordinates_from(first: Val<'b>, coordinates: Val<'b>) -> Self {
        let mut zoned = Self::keys_from(first, coordinates.dim(KEY_AXIS));
        zoned.boundaries[0].coordinates = Some(coordinates);
        zoned
    }

    /// A truth value for each query, which holds for all its keys or for none.
    pub fn query_flags(flags: Val<'b>) -> Self {
        Self::keys_from((!flags).cast(DType::I64), Dim::ONE)
    }

    /// `len` positions from `start` on, of an `axis` of the scores that has `full_len`.
    pub fn narrowed(&self, axis: usize, full_len: Dim, start: Dim, len: Dim) -> Self {
        let narrow = |x: Val<'b>| {
            if x.dim(axis) == Dim::ONE {
                return x;
            }
            x.broadcast(&x.shape_with(axis, full_len)).narrow(axis, start, len)
        };

        let mut result = self.clone();
        if axis != QUERY_AXIS {
            result.table = narrow(self.table);
        }
        for boundary in &mut result.boundaries {
            boundary.coordinates = boundary.coordinates.map(narrow);
            if axis == KEY_AXIS {
                boundary.limit = boundary.limit.minimum(start + len - boundary.shift);
                boundary.shift = boundary.shift - start;
            } else {
                boundary.first_key = narrow(boundary.first_key);
            }
        }
        result
    }
}

/// Several zoned values over the same zones.
pub(super) struct Aligned<'b> {
    pub tables: Vec<Val<'b>>,
    boundaries: Vec<Boundary<'b>>,
}

impl<'b> Aligned<'b> {
    pub fn zone_count(&self) -> usize {
        1 << self.boundaries.len()
    }

    /// The boundaries as an attention with scores of this `shape` takes them, if there are any.
    pub fn boundaries_operand(&self, shape: &[Dim]) -> Option<Val<'b>> {
        let positions: Vec<_> =
            self.boundaries.iter().map(|boundary| boundary.position()).collect();
        let builder = positions.first()?.builder;
        let joined = builder.concat(&broadcast_together(&positions)?, KEY_AXIS);
        Some(joined.broadcast(&[&shape[..KEY_AXIS], &[positions.len().into()]].concat()))
    }

    /// The keys' coordinates as such an attention takes them, unless all are just positions.
    pub fn coordinates_operand(&self, shape: &[Dim]) -> Option<Val<'b>> {
        let builder = self.boundaries.iter().find_map(|boundary| boundary.coordinates)?.builder;
        let row_shape = [Dim::ONE, Dim::ONE, Dim::ONE, shape[KEY_AXIS]];
        let positions = builder.iota(shape[KEY_AXIS]).reshape(&row_shape);
        let rows: Vec<_> = self
            .boundaries
            .iter()
            .map(|boundary| boundary.coordinates.unwrap_or(positions))
            .collect();
        let joined = builder.concat(&broadcast_together(&rows)?, QUERY_AXIS);
        Some(joined.broadcast(&[shape[0], shape[1], rows.len().into(), shape[KEY_AXIS]]))
    }
}

/// Gives `parts` the boundaries of them all, unless those are too many.
pub(super) fn align<'b>(parts: &[Zoned<'b>]) -> Option<Aligned<'b>> {
    let mut boundaries = Vec::new();
    for boundary in parts.iter().flat_map(|part| &part.boundaries) {
        if !boundaries.contains(boundary) {
            boundaries.push(*boundary);
        }
    }
    if boundaries.len() > MAX_BOUNDARIES {
        return None;
    }

    let mut tables = Vec::new();
    for part in parts {
        if part.boundaries.is_empty() || part.boundaries == boundaries {
            tables.push(part.table);
            continue;
        }
        // Each new zone takes the row of the old zone that it lies in.
        let mut rows = Vec::new();
        for zone in 0..1_usize << boundaries.len() {
            let mut old_zone = 0;
            for (old_bit, boundary) in part.boundaries.iter().enumerate() {
                let bit = boundaries.iter().position(|other| other == boundary)?;
                old_zone |= (zone >> bit & 1) << old_bit;
            }
            rows.push(part.table.narrow(QUERY_AXIS, old_zone, 1));
        }
        tables.push(part.table.builder.concat(&rows, QUERY_AXIS));
    }
    Some(Aligned { tables, boundaries })
}

/// The elementwise `op` of `operands`.
pub(super) fn elementwise<'b>(op: Op, operands: &[Zoned<'b>]) -> Option<Zoned<'b>> {
    let Aligned { tables, boundaries } = align(operands)?;
    let table = tables[0].builder.op(op, &broadcast_together(&tables)?);
    Some(Zoned { table, boundaries })
}

/// The keys of `parts` one after the other. `lens` says how many each has.
pub(super) fn join_keys<'b>(mut parts: Vec<Zoned<'b>>, lens: &[Dim]) -> Option<Zoned<'b>> {
    let mut start = Dim::ZERO;
    for (part, &len) in parts.iter_mut().zip(lens) {
        for boundary in &mut part.boundaries {
            if boundary.coordinates.is_some() {
                return None;
            }
            boundary.shift = boundary.shift + start;
        }
        start = start + len;
    }
    let Aligned { tables, boundaries } = align(&parts)?;

    let rows = joint_shape(tables.iter().map(|table| table.shape_with(KEY_AXIS, 1)))?;
    let mut pieces = Vec::new();
    for (table, &len) in tables.iter().zip(lens) {
        pieces.push(table.broadcast(&[&rows[..KEY_AXIS], &[len]].concat()));
    }
    Some(Zoned { table: pieces[0].builder.concat(&pieces, KEY_AXIS), boundaries })
}

fn broadcast_together<'b>(values: &[Val<'b>]) -> Option<Vec<Val<'b>>> {
    let shape = joint_shape(values.iter().map(|value| value.shape()))?;
    Some(values.iter().map(|value| value.broadcast(&shape)).collect())
}

fn joint_shape(shapes: impl Iterator<Item = Shape>) -> Option<Shape> {
    let mut joint = Shape::new();
    for shape in shapes {
        joint = broadcast_shapes(&joint, &shape).ok()?;
    }
    Some(joint)
}
