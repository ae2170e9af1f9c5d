//! Sequences and optionals, both of which are lists in the IR.
//!
//! Exporters often build a sequence only to take it apart again, as for Python's `x.split(...)[1]`.
//! So where the items of a list are *visible*, because a `ListOp::Of` made it, the ops here work on
//! those items at import, and the list never exists at run time. Otherwise they emit list ops, and
//! note what is known of the items' type.

use whaam_ir::{DType, Dim, ListOp, Op, Result, TensorType, Val, bail, ensure};

use super::loops::{Body, BodyOutputs, Collection, Iteration, LoopHeader, TripCount};
use super::slice::split_into;
use crate::import::node::{Node, axis, checked_indices};
use crate::import::partial_type::PartialType;
use crate::import::scope::Scope;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "SequenceEmpty" 11 None => container(n, DType::Sequence, &[])?;
    "SequenceConstruct" 11 Exact => container(n, DType::Sequence, &n.all_inputs()?)?;
    "SequenceLength" 11 None => item_count(n.input(0)?);
    "SequenceAt" 11 Exact => item_at(n.scope, n.input(0)?, n.integers(1)?.reshape(&[]))?;
    "SequenceInsert" 11 Exact => insert(n)?;
    "SequenceErase" 11 Exact => erase(n)?;
    "SequenceMap" 17 Exact => map(n)?;
    "SplitToSequence" 11 Exact => split_to_sequence(n)?;
    "ConcatFromSequence" 11 Exact => concat_from_sequence(n)?;
    "Optional" 15 Exact => optional(n)?;
    // These two also take a plain value, which counts as an optional that holds it.
    "OptionalHasElement" 15 None => match n.optional(0) {
        Some(input) if input.dtype() == DType::Optional => item_count(input).greater(0.0),
        input => n.b.scalar(DType::Bool, input.is_some().into()),
    };
    "OptionalGetElement" 15 Exact => match n.input(0)? {
        input if input.dtype() == DType::Optional => {
            item_at(n.scope, input, n.b.dim_value(Dim::ZERO))?
        }
        input => input,
    };
}

/// A longer sequence is built at run time, so that a chain of insertions takes linear time to import.
const MAX_VISIBLE_ITEMS: usize = 256;

/// A sequence or an optional of these items.
fn container<'b>(n: &Node<'_, 'b>, dtype: DType, items: &[Val<'b>]) -> Result<Val<'b>> {
    // An empty sequence takes its type from what is put into it.
    n.ignore(&["dtype"]);
    let mut common_type: Option<PartialType> = None;
    for &item in items {
        let ty = n.scope.partial_type(item);
        common_type = Some(match common_type {
            Some(common) => common.join(&ty)?,
            None => ty,
        });
    }
    Ok(n.scope.with_item_type(n.b.op(ListOp::Of(dtype), items), common_type))
}

fn optional<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    if let Some(declared) = n.declared_type("type")?
        && n.optional(0).is_none()
    {
        let empty = container(n, DType::Optional, &[])?;
        return Ok(n.scope.with_item_type(empty, Some(declared.partial_type()?)));
    }
    container(n, DType::Optional, &[n.input(0)?])
}

fn visible_items(list: Val<'_>) -> Option<Vec<Val<'_>>> {
    match list.definition()? {
        (Op::List(ListOp::Of(_)), items) if items.len() <= MAX_VISIBLE_ITEMS => Some(items),
        _ => None,
    }
}

fn item_count(list: Val<'_>) -> Val<'_> {
    match visible_items(list) {
        Some(items) => list.builder.dim_value(items.len().into()),
        None => list.apply(ListOp::Len),
    }
}

/// What is true of all items of `list`.
fn item_type<'b>(scope: &Scope<'_, 'b>, list: Val<'b>) -> Result<PartialType> {
    ensure!(list.dtype().is_container(), Model, "expected a sequence, found {}", list.ty());
    match scope.partial_type(list).item {
        Some(item) => Ok(*item),
        None => bail!(Model, "the sequence is always empty"),
    }
}

/// `position` counted from the start of `list`. The run fails unless it names an item, or one of
/// `places_after` the last.
///
/// A check that fails is never folded. So if the result is a constant, it is in range.
fn checked_position<'b>(list: Val<'b>, position: Val<'b>, places_after: f64) -> Val<'b> {
    let position = position.less(0.0).select(position + item_count(list), position);
    let is_valid = position.is_within(item_count(list) + places_after);
    position.provided(is_valid, "the position is outside the sequence, or the optional is empty")
}

/// The item at `position`, which counts from the end if it is negative.
pub(super) fn item_at<'b>(
    scope: &Scope<'_, 'b>,
    list: Val<'b>,
    position: Val<'b>,
) -> Result<Val<'b>> {
    let position = checked_position(list, position, 0.0);
    if let Some(items) = visible_items(list)
        && let Some(position) = scope.constant_number(position)
    {
        return Ok(items[position as usize]);
    }
    scope.item(list, position, &item_type(scope, list)?)
}

fn insert<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let list = n.input(0)?;
    let item = n.input(1)?;
    let position = match n.optional_integers(2)? {
        Some(position) => checked_position(list, position.reshape(&[]), 1.0),
        None => item_count(list),
    };
    if let Some(mut items) = visible_items(list)
        && let Some(position) = n.scope.constant_number(position)
    {
        items.insert(position as usize, item);
        return container(n, DType::Sequence, &items);
    }
    let of_new_item = PartialType::holding(DType::Sequence, Some(n.scope.partial_type(item)));
    let ty = n.scope.partial_type(list).join(&of_new_item)?;
    Ok(n.scope.with_partial_type(list.inserted(position, item), &ty))
}

fn erase<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let list = n.input(0)?;
    let position = n.optional_integers(1)?.unwrap_or_else(|| n.b.dim_value((-1).into()));
    let position = checked_position(list, position.reshape(&[]), 0.0);
    if let Some(mut items) = visible_items(list)
        && let Some(position) = n.scope.constant_number(position)
    {
        items.remove(position as usize);
        return container(n, DType::Sequence, &items);
    }
    let shorter = n.b.op(ListOp::Erase, &[list, position]);
    Ok(n.scope.with_partial_type(shorter, &n.scope.partial_type(list)))
}

/// A loop whose body gets one item of each input that is a sequence, and the other inputs whole.
fn map<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let graph = n.graph("body")?;
    let inputs = n.all_inputs()?;
    let body: &Body<'_> = &|scope, Iteration { number, invariants, .. }| {
        let mut arguments = invariants.to_vec();
        for argument in &mut arguments {
            if argument.dtype() == DType::Sequence {
                *argument = item_at(scope, *argument, number)?;
            }
        }
        let scanned = scope.call(graph, &arguments)?;
        Ok(BodyOutputs { condition: None, carried: Vec::new(), scanned })
    };
    let header = LoopHeader {
        captured_names: n.proto.captures(),
        trips: TripCount::up_to(item_count(inputs[0])),
        initial: &[],
        invariants: &inputs,
        collection: Collection::Sequence,
    };
    n.scope.iterate(header, body)
}

/// Input 1 is the length of each part, or one length for all. Without it, each part is one layer.
fn split_to_sequence<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let axis = n.axis(0, x.rank())?;
    let keeps_axis = n.flag("keepdims", true)? || n.optional(1).is_some();

    // The length that all parts are known to have.
    let mut common_len = None;
    let lens = match n.optional_integers(1)? {
        Some(lens) if lens.rank() > 0 => lens,
        _ => {
            let size = n.optional_dim(1)?.unwrap_or(Dim::ONE);
            if size == Dim::ONE {
                common_len = Some(size);
            }
            chunk_lengths(n, x.dim(axis), size)
        }
    };

    if lens.dim(0).size().is_some_and(|count| count <= MAX_VISIBLE_ITEMS)
        && let Some(lens) = n.scope.static_value(lens).and_then(|known| known.dims())
    {
        let mut parts = split_into(x, axis, &lens);
        if !keeps_axis {
            parts = parts.into_iter().map(|part| part.squeeze(&[axis])).collect();
        }
        return container(n, DType::Sequence, &parts);
    }

    let mut item_shape: Vec<_> = x.shape().into_iter().map(Some).collect();
    if keeps_axis {
        item_shape[axis] = common_len;
    } else {
        item_shape.remove(axis);
    }
    let list = n.b.op(ListOp::Cut { axis, keeps: keeps_axis }, &[x, lens]);
    Ok(n.scope.with_item_type(list, Some(PartialType::tensor(x.dtype(), item_shape))))
}

/// The lengths of the chunks of `size` that make up `total`. The last may be shorter.
fn chunk_lengths<'b>(n: &Node<'_, 'b>, total: Dim, size: Dim) -> Val<'b> {
    // The ceiling of a quotient is minus the floor of minus it.
    let count = ((total * -1).floor_div(size) * -1).maximum(Dim::ZERO);
    let starts = n.b.iota(count) * size;
    (n.b.dim_value(total) - starts).min(size)
}

fn concat_from_sequence<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let list = n.input(0)?;
    let adds_axis = n.flag("new_axis", false)?;
    let item_type = item_type(n.scope, list)?;
    let Some(item_axes) = &item_type.axes else { bail!(Model, "the items differ in rank") };
    let axis = axis(n.required_int("axis")?, item_axes.len() + usize::from(adds_axis))?;

    if let Some(mut items) = visible_items(list) {
        if adds_axis {
            items = items.into_iter().map(|item| item.unsqueeze(axis)).collect();
        }
        return Ok(n.b.concat(&items, axis));
    }

    let count = n.scope.length(item_count(list))?;
    if adds_axis {
        return n.scope.stacked(list, &item_type, axis, count);
    }
    // The result has the first item's shape, but for the joined axis. So there must be a first item.
    let lens = list.apply(ListOp::Lens { axis, count });
    let first = checked_indices(n.b.dim_value(Dim::ZERO), count);
    let mut shape = n.scope.item_shape(list, first, &item_type)?;
    n.b.check()?;
    shape[axis] = n.scope.length(lens.sum(&[0]))?;
    let join = ListOp::Join { axis, keeps: true, ty: TensorType::new(item_type.dtype, shape) };
    Ok(n.b.op(join, &[list, lens]))
}
