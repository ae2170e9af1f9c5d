//! Views, copies, gathers and checks.

use whaam_compile::KernelInfo;
use whaam_ir::{Binary, Combine, Error, IndexKind, Result, Span};
use whaam_kernels::AxisSplit;
use whaam_kernels::movement::gather;

use super::elementwise;
use crate::binder::{Binder, Emit};
use crate::view::{InMemory, View, leading_order, rows_first};

pub(super) fn update_slice(b: &mut Binder<'_>, span: &Span, combine: Combine) -> Result<View> {
    let update = b.input(1);
    let output = b.output_holding(0, 0, &leading_order(&b.inputs()));
    let window = output.span(span)?;
    match combine {
        Combine::Replace => b.copy(&update, &window),
        Combine::Add => {
            let terms = [window.clone(), update];
            elementwise::emit(
                b,
                &whaam_compile::bind::group_of(&Binary::Add.into(), &terms)?,
                &terms,
                &window,
            )?;
        }
    }
    Ok(output)
}

pub(super) fn assert(b: &mut Binder<'_>, failure: Error) -> View {
    let condition = b.dense_input(1).slot();
    b.emit_fallible(KernelInfo::new("Assert", b.node), move |frame, _| {
        if frame.read::<u8>(condition).contains(&0) { Err(failure.clone()) } else { Ok(()) }
    });
    b.input(0)
}

pub(super) fn check_index(b: &mut Binder<'_>, len: i64, kind: IndexKind) -> View {
    let (indices, output) = (b.dense_input(0).slot(), b.output(0));
    let resolved = output.slot();
    b.emit_fallible(KernelInfo::new("CheckIndex", b.node), move |frame, _| {
        for (resolved, &index) in frame.write(resolved).iter_mut().zip(frame.read(indices)) {
            *resolved = kind.resolve(index, len)?;
        }
        Ok(())
    });
    output
}

/// For a table in the layout `order`: the numbers of its elements before, along and after `axis`,
/// and the matching layout of what is gathered with indices of rank `added`.
fn gathering(
    shape: &[usize],
    order: &[usize],
    axis: usize,
    added: usize,
) -> (AxisSplit, Vec<usize>) {
    let (before, rest) = order.split_at(order.iter().position(|&own| own == axis).unwrap_or(0));
    let count = |axes: &[usize]| axes.iter().map(|&axis| shape[axis]).product();
    let moved = |&own: &usize| if own > axis { own + added - 1 } else { own };
    let gathered =
        before.iter().map(moved).chain(axis..axis + added).chain(rest[1..].iter().map(moved));
    (
        AxisSplit { outer: count(before), len: shape[axis], inner: count(&rest[1..]) },
        gathered.collect(),
    )
}

/// The table is read in whatever layout it has, so that a product may choose that.
pub(super) fn gather(b: &mut Binder<'_>, axis: usize) -> View {
    let (order, indices) = (b.input(0).order(), b.dense_input(1));
    let x = b.dense(&b.input(0), &order);
    let (split, gathered) = gathering(&x.shape, &order, axis, indices.rank());
    let output = b.output_in(0, &gathered);
    let (sizes, x, indices, out) = (
        AxisSplit { inner: split.inner * x.dtype.size(), ..split },
        x.slot(),
        indices.slot(),
        output.slot(),
    );
    b.emit("Gather", 0, move |frame, workers| {
        gather::gather(workers, sizes, frame.read(x), frame.read(indices), frame.write(out));
    });
    output
}

pub(super) fn scatter_add(b: &mut Binder<'_>, axis: usize) -> View {
    let (base, indices) = (b.input(0), b.dense_input(1));
    let order = if base.is_broadcast() { rows_first(base.rank(), axis) } else { base.order() };
    let (sizes, gathered) = gathering(&base.shape, &order, axis, indices.rank());
    let (updates, output) =
        (b.dense(&b.input(2), &gathered).slot(), b.output_holding(0, 0, &order));
    let (indices, out) = (indices.slot(), output.slot());
    b.emit("ScatterAdd", 0, move |frame, workers| {
        gather::scatter_add(
            workers,
            sizes,
            frame.read(indices),
            frame.read(updates),
            frame.write(out),
        );
    });
    output
}
