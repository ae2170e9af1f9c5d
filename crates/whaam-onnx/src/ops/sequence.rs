//! Sequences and optionals. Where the items of a sequence are plain to see, it never exists at run time.

use whaam_ir::{DType, Dim, ListOp, Op, Result, TensorType, Val, ensure, error};

use super::loops::{Body, Iteration, Step, TripCount};
use crate::import::node::{Node, checked_indices};
use crate::import::partial_type::PartialType;
use crate::import::scope::Scope;

operators! { n:
    "SequenceEmpty" 11 None => container(n, DType::Sequence, &[])?;
    "SequenceConstruct" 11 Exact => container(n, DType::Sequence, &n.all_inputs()?)?;
    "SequenceLength" 11 None => len(n.input(0)?);
    "SequenceAt" 11 Exact => item(n.scope, n.input(0)?, n.integers(1)?.reshape(&[]))?;
    "SequenceInsert" 11 Exact => insert(n)?;
    "SequenceErase" 11 Exact => erase(n)?;
    "SequenceMap" 17 Exact => map(n)?;
    "SplitToSequence" 11 Exact => split(n)?;
    "ConcatFromSequence" 11 Exact => concat(n)?;
    "Optional" 15 Exact => match (n.optional(0), n.declared_type("type")?) {
        (None, Some(declared)) => n.scope.with_item_type(container(n, DType::Optional, &[])?, Some(declared.form()?)),
        _ => container(n, DType::Optional, &[n.input(0)?])?,
    };
    "OptionalHasElement" 15 None => match n.optional(0) {
        Some(x) if x.dtype() == DType::Optional => len(x).greater(0.0),
        x => n.b.scalar(DType::Bool, x.is_some().into()),
    };
    "OptionalGetElement" 15 Exact => match n.input(0)? {
        x if x.dtype() == DType::Optional => item(n.scope, x, n.b.dim_value(Dim::ZERO))?,
        x => x,
    };
}

/// A longer sequence is built at run time, so that a chain of insertions takes linear time to import.
const MOST_VISIBLE: usize = 256;

fn container<'b>(n: &Node<'_, 'b>, dtype: DType, items: &[Val<'b>]) -> Result<Val<'b>> {
    // An empty sequence takes its type from what is put into it.
    n.ignore(&["dtype"]);
    let mut forms = items.iter().map(|&item| n.scope.partial_type(item));
    let form =
        forms.next().map(|first| forms.try_fold(first, |all, own| all.join(&own))).transpose()?;
    Ok(n.scope.with_item_type(n.b.op(ListOp::Of(dtype), items), form))
}

fn visible(list: Val<'_>) -> Option<Vec<Val<'_>>> {
    list.definition()
        .filter(|(op, items)| matches!(op, Op::List(ListOp::Of(_))) && items.len() <= MOST_VISIBLE)
        .map(|definition| definition.1)
}

fn len(list: Val<'_>) -> Val<'_> {
    visible(list)
        .map_or_else(|| list.apply(ListOp::Len), |items| list.builder.dim_value(items.len().into()))
}

fn item_form<'b>(scope: &Scope<'_, 'b>, list: Val<'b>) -> Result<PartialType> {
    ensure!(list.dtype().is_container(), Model, "expected a sequence, found {}", list.ty());
    scope
        .partial_type(list)
        .item
        .map(|item| *item)
        .ok_or_else(|| error!(Model, "the sequence is always empty"))
}

/// `position` counted from the start, where it may be up to `slack` past the last item.
fn resolved<'b>(list: Val<'b>, position: Val<'b>, slack: f64) -> Val<'b> {
    let position = position.less(0.0).select(position + len(list), position);
    position.provided(
        position.is_within(len(list) + slack),
        "the position is outside the sequence, or the optional is empty",
    )
}

/// The items and the position among them, if both are plain to see and valid.
fn visible_at<'b>(
    scope: &Scope<'_, 'b>,
    list: Val<'b>,
    position: Val<'b>,
) -> Option<(Vec<Val<'b>>, usize)> {
    visible(list).zip(scope.constant_number(position).map(|position| position as usize))
}

pub(super) fn item<'b>(scope: &Scope<'_, 'b>, list: Val<'b>, position: Val<'b>) -> Result<Val<'b>> {
    let position = resolved(list, position, 0.0);
    match visible_at(scope, list, position) {
        Some((items, position)) => Ok(items[position]),
        None => scope.item(list, position, &item_form(scope, list)?),
    }
}

fn insert<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (list, new) = (n.input(0)?, n.input(1)?);
    let position = n.optional(2).map_or_else(
        || Ok(len(list)),
        |_| n.integers(2).map(|at| resolved(list, at.reshape(&[]), 1.0)),
    )?;
    if let Some((mut items, position)) = visible_at(n.scope, list, position) {
        items.insert(position, new);
        return container(n, DType::Sequence, &items);
    }
    let form = n
        .scope
        .partial_type(list)
        .join(&PartialType::holding(DType::Sequence, Some(n.scope.partial_type(new))))?;
    Ok(n.scope.with_partial_type(list.inserted(position, new), &form))
}

fn erase<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let list = n.input(0)?;
    let position = resolved(
        list,
        n.optional(1)
            .map_or_else(|| Ok(n.b.dim_value((-1).into())), |_| n.integers(1))?
            .reshape(&[]),
        0.0,
    );
    if let Some((mut items, position)) = visible_at(n.scope, list, position) {
        items.remove(position);
        return container(n, DType::Sequence, &items);
    }
    Ok(n.scope
        .with_partial_type(n.b.op(ListOp::Erase, &[list, position]), &n.scope.partial_type(list)))
}

fn map<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let (graph, inputs) = (n.graph("body")?, n.all_inputs()?);
    let body: &Body<'_> = &|scope, Iteration { number, extra, .. }| {
        let arguments = extra
            .iter()
            .map(|&x| if x.dtype() == DType::Sequence { item(scope, x, number) } else { Ok(x) });
        Ok(Step {
            go: None,
            carried: Vec::new(),
            scanned: scope.call(graph, &arguments.collect::<Result<Vec<_>>>()?)?,
        })
    };
    n.scope.iterate(
        n.proto.captures(),
        TripCount { limit: Some(len(inputs[0])), go: None },
        [&[], &inputs],
        true,
        body,
    )
}

fn split<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let (axis, keeps) =
        (n.axis(0, x.rank())?, n.flag("keepdims", true)? || n.optional(1).is_some());
    let (total, given) = (x.dim(axis), n.optional(1).map(|_| n.integers(1)).transpose()?);
    let (lens, part) = match given {
        Some(lens) if lens.rank() > 0 => (lens, None),
        _ => {
            let size = given.map_or(Ok(Dim::ONE), |_| n.dim(1))?;
            let starts = n.b.iota(((total * -1).floor_div(size) * -1).maximum(Dim::ZERO)) * size;
            ((n.b.dim_value(total) - starts).min(size), Some(size).filter(|&size| size == Dim::ONE))
        }
    };
    if lens.dim(0).size().is_some_and(|count| count <= MOST_VISIBLE)
        && let Some(lens) = n.scope.static_value(lens).and_then(|known| known.dims())
    {
        let (x, mut end) = (
            x.reshape(&x.shape_with(axis, lens.iter().fold(Dim::ZERO, |sum, &len| sum + len))),
            Dim::ZERO,
        );
        let part = |len: Dim| {
            end = end + len;
            if keeps { x.narrow(axis, end - len, len) } else { x.layer(axis, end - len) }
        };
        return container(n, DType::Sequence, &lens.into_iter().map(part).collect::<Vec<_>>());
    }
    let axes = (0..x.rank())
        .filter(|&own| keeps || own != axis)
        .map(|own| if own == axis { part } else { Some(x.dim(own)) });
    Ok(n.scope.with_item_type(
        n.b.op(ListOp::Cut { axis, keeps }, &[x, lens]),
        Some(PartialType::tensor(x.dtype(), axes)),
    ))
}

fn concat<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (list, adds_axis) = (n.input(0)?, n.flag("new_axis", false)?);
    let form = item_form(n.scope, list)?;
    let rank = form
        .axes
        .as_ref()
        .map(Vec::len)
        .ok_or_else(|| error!(Model, "the items differ in rank"))?;
    let axis = crate::import::node::axis(n.required_int("axis")?, rank + usize::from(adds_axis))?;
    if let Some(items) = visible(list) {
        return Ok(n.b.concat(
            &items
                .into_iter()
                .map(|item| if adds_axis { item.unsqueeze(axis) } else { item })
                .collect::<Vec<_>>(),
            axis,
        ));
    }
    let count = n.scope.length(len(list))?;
    if adds_axis {
        return n.scope.stacked(list, &form, axis, count);
    }
    let (lens, mut shape) = (
        list.apply(ListOp::Lens { axis, count }),
        n.scope.item_shape(list, checked_indices(n.b.dim_value(Dim::ZERO), count), &form)?,
    );
    shape[axis] = n.scope.length(lens.sum(&[0]))?;
    Ok(n.b.op(
        ListOp::Join { axis, keeps: true, ty: TensorType::new(form.dtype, shape) },
        &[list, lens],
    ))
}
