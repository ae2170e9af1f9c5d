//! The pattern `structure-masks`, which turns an attention's dense mask into a zoned one.
//!
//! Exporters compute a mask of `[queries, keys]` by comparing positions, and then combine it with the
//! padding in many different ways. This pattern knows none of those ways. It only finds the
//! comparisons, such as `key <= query`, and takes each as a boundary. The rest of the formula is
//! elementwise, so it can run unchanged on one row for each outcome of the comparisons. Those rows are
//! the zones of [`whaam_ir::mask`], and hold exactly the values that the dense mask would.

mod axes;
mod comparison;
mod ids;
mod zoned;

use std::collections::HashMap;

use whaam_ir::mask::{KEY_AXIS, Mask, QUERY_AXIS};
use whaam_ir::{Combine, Composite, DType, Dim, Op, Val, ValueId};

use self::axes::Axes;
use self::zoned::Zoned;
use super::Site;
use super::matching::broadcast_source;

/// The longest chain of ops that is followed back from a mask.
const MAX_DEPTH: usize = 64;

pub(super) fn structure<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    let Op::Composite(Composite::Attention(form)) = site.op else { return None };
    let &[queries, keys, values, ..] = site.inputs else { return None };
    let dense = form.mask(site.inputs);
    let has_a_row_for_each_query = |operand: Val<'b>| {
        let source = broadcast_source(operand).unwrap_or(operand);
        source.rank() >= 2 && source.dim(source.axis_from_end(2)) != Dim::ONE
    };
    let tables = Mask { dropout: None, ..dense }.operands();
    if form.zoned
        || site.reads_extra_outputs
        || !tables.iter().copied().any(has_a_row_for_each_query)
    {
        return None;
    }

    let mut search = Search::default();
    let mut operands = Vec::new();
    for operand in tables {
        operands.push(search.zoned(operand, Axes::of_scores(operand), MAX_DEPTH)?);
    }
    let aligned = zoned::align(&operands)?;

    let mut shape = dense.bias.shape();
    let boundaries = aligned.boundaries_operand(&shape);
    let coordinates = aligned.coordinates_operand(&shape);
    // Without boundaries all queries share one row, as under a mask that only hides padding.
    if boundaries.is_some() {
        shape[QUERY_AXIS] = aligned.zone_count().into();
    }
    let bias = aligned.tables[0].broadcast(&shape);
    let keep = aligned.tables.get(1).map(|keep| keep.broadcast(&shape));
    Some(form.apply([queries, keys, values], Mask { bias, keep, boundaries, coordinates, ..dense }))
}

/// Follows a mask's formula back to its comparisons.
#[derive(Default)]
struct Search<'b> {
    /// A value that is read twice must give the same boundaries both times, and be searched once.
    results: HashMap<(ValueId, Axes), Option<Zoned<'b>>>,
}

impl<'b> Search<'b> {
    /// `value`, whose axes run along these `axes` of the scores, in zoned form.
    fn zoned(&mut self, value: Val<'b>, axes: Axes, depth: usize) -> Option<Zoned<'b>> {
        let key = (value.id, axes.clone());
        if let Some(result) = self.results.get(&key) {
            return result.clone();
        }
        let result = self.search(value, &axes, depth.checked_sub(1)?);
        self.results.insert(key, result.clone());
        result
    }

    fn search(&mut self, value: Val<'b>, axes: &Axes, depth: usize) -> Option<Zoned<'b>> {
        if let Some((source, source_axes)) = axes.behind_view(value) {
            return self.zoned(source, source_axes, depth);
        }
        if !axes.contains(QUERY_AXIS) {
            return Some(Zoned::same_for_all_queries(axes.arrange(value)));
        }
        if let Some(zoned) = self.through_operands(value, axes, depth) {
            return Some(zoned);
        }
        if value.dtype() != DType::Bool {
            return None;
        }
        if axes.contains(KEY_AXIS) {
            comparison::as_zoned(value, axes).or_else(|| ids::as_zoned(value, axes))
        } else {
            Some(Zoned::query_flags(axes.arrange(value)))
        }
    }

    /// `value` in zoned form, if its op can be applied to the zones of its operands.
    fn through_operands(&mut self, value: Val<'b>, axes: &Axes, depth: usize) -> Option<Zoned<'b>> {
        let (op, operands) = value.definition()?;
        let moves_keys = |axis| axes.scores_axis(axis) == Some(KEY_AXIS);
        let is_followed = match op {
            Op::Slice(span) => span.step == 1 && axes.scores_axis(span.axis).is_some(),
            Op::Concat(axis) => moves_keys(axis),
            Op::UpdateSlice(span, Combine::Replace) => span.step == 1 && moves_keys(span.axis),
            _ => op.is_elementwise(),
        };
        if !is_followed {
            return None;
        }

        let mut parts = Vec::new();
        for &operand in &operands {
            parts.push(self.zoned(operand, axes.for_shape_of(operand), depth)?);
        }
        match op {
            Op::Slice(span) => {
                let axis = axes.scores_axis(span.axis)?;
                Some(parts[0].narrowed(axis, operands[0].dim(span.axis), span.start, span.len))
            }
            Op::Concat(axis) => {
                let lens: Vec<_> = operands.iter().map(|operand| operand.dim(axis)).collect();
                zoned::join_keys(parts, &lens)
            }
            Op::UpdateSlice(span, _) => {
                let key_count = value.dim(span.axis);
                let end = span.start + span.len;
                let before = parts[0].narrowed(KEY_AXIS, key_count, Dim::ZERO, span.start);
                let after = parts[0].narrowed(KEY_AXIS, key_count, end, key_count - end);
                let lens = [span.start, span.len, key_count - end];
                zoned::join_keys(vec![before, parts[1].clone(), after], &lens)
            }
            _ => zoned::elementwise(op, &parts),
        }
    }
}
