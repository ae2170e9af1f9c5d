//! Constants, and ops that read or change shapes.

use whaam_ir::{
    DType, Dim, Op, Result, Tensor, Val, bail, broadcast_shapes, element_count, ensure,
};

use crate::known::Known;
use crate::node::{Node, axes, axis, required};

pub(super) fn constant<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let forms = [
        n.tensor("value")?.map(Ok),
        n.optional_float("value_float")?.map(|value| Tensor::new(&[value], &[])),
        n.optional_int("value_int")?.map(|value| Tensor::new(&[value], &[])),
        n.floats("value_floats")?.map(|values| Tensor::new(values, &[values.len()])),
        n.ints("value_ints")?.map(|values| Tensor::new(&values, &[values.len()])),
    ];
    n.refuse_other_attributes()?;
    Ok(n.b.constant(required(forms.into_iter().flatten().next(), "value")??))
}

pub(super) fn constant_of_shape<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let value =
        n.tensor("value")?.map_or_else(|| n.b.scalar(DType::F32, 0.0), |value| n.b.constant(value));
    Ok(value.reshape(&[]).broadcast(&n.dims(0)?))
}

pub(super) fn range<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    // It asks for half-precision ranges to be computed in f32, as they are below.
    n.expect_default("stash_type", 1)?;
    let (start, limit, step) = (n.input(0)?, n.input(1)?, n.input(2)?);
    let len = match (start.dtype().is_float(), [start, limit, step].map(|x| n.number(x))) {
        (_, [_, _, Some(0.0)]) => bail!(Model, "the step is zero"),
        (true, [Some(start), Some(limit), Some(step)]) => {
            Dim::from(((limit - start) / step).ceil() as i64)
        }
        (true, _) => bail!(Unsupported, "a range of floats must have constant bounds"),
        // The ceiling of a quotient is minus the floor of minus it.
        (false, _) => (n.dim(0)? - n.dim(1)?).floor_div(n.dim(2)?) * -1,
    };
    let wide =
        if matches!(start.dtype(), DType::F16 | DType::BF16) { DType::F32 } else { start.dtype() };
    let [first, step] = [start, step].map(|x| x.reshape(&[]).cast(wide));
    let positions = n.b.op(Op::Iota(len.maximum(Dim::ZERO)), &[]).cast(wide);
    let is_plain = n.number(first) == Some(0.0) && n.number(step) == Some(1.0);
    Ok(if is_plain { positions } else { positions * step + first }.cast(start.dtype()))
}

pub(super) fn shape<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let shape = n.input(0)?.shape();
    let rank = shape.len() as i64;
    let clamp = |bound: i64| (if bound < 0 { bound + rank } else { bound }).clamp(0, rank) as usize;
    let values = shape
        .get(clamp(n.int("start", 0)?)..clamp(n.int("end", rank)?))
        .unwrap_or_default()
        .to_vec();
    Ok(n.b.op(Op::Dims { shape: vec![values.len()], values }, &[]))
}

pub(super) fn reshape<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, asked, keeps_zeros) = (n.input(0)?, n.dims(1)?, n.flag("allowzero", false)?);
    // A size computed from other sizes means itself. Only a constant or an input says 0 or -1.
    let from_input = matches!(n.known(n.input(1)?), Some(Known::InputValues(..)));
    let means = |dim: Dim, code: i64| {
        if from_input || dim.known().is_some() { dim.equal(code.into()) } else { Dim::ZERO }
    };
    // The maximum makes the choices between sizes one opaque factor, which keeps products small.
    let sealed = |dim: Dim| if from_input { dim.maximum((-2).into()) } else { dim };
    let copied = |(axis, &dim): (usize, &Dim)| {
        if keeps_zeros { dim } else { means(dim, 0).select(x.dim(axis), dim) }
    };
    let inferred: Vec<_> = asked.iter().map(|&dim| means(dim, -1)).collect();
    ensure!(
        inferred.iter().filter(|&&flag| flag == Dim::ONE).count() <= 1,
        Model,
        "shape {asked:?} has more than one -1"
    );
    let sizes = asked.iter().enumerate().map(copied).zip(&inferred);
    let given: Vec<_> = sizes.map(|(size, flag)| sealed(flag.select(Dim::ONE, size))).collect();
    let rest = element_count(&x.shape()).floor_div(element_count(&given));
    let shape: Vec<_> =
        given.iter().zip(&inferred).map(|(&size, flag)| sealed(flag.select(rest, size))).collect();
    Ok(x.reshape(&shape))
}

pub(super) fn flatten<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, at) = (n.input(0)?, n.int("axis", 1)?);
    Ok(x.flatten(if at == x.rank() as i64 { x.rank() } else { axis(at, x.rank())? }))
}

/// Without axes, only those that are 1 for every input go, so that the rank stays fixed.
pub(super) fn squeeze<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let removed = match n.ints_or_attribute(1, 13, "axes")? {
        Some(named) => axes(&named, x.rank())?,
        None => (0..x.rank()).filter(|&axis| x.dim(axis) == Dim::ONE).collect(),
    };
    let possible = removed.iter().all(|&axis| !x.dim(axis).contradicts(Dim::ONE));
    ensure!(possible, Model, "axes {removed:?} of {} are not all of length 1", x.ty());
    Ok(x.squeeze(&removed))
}

pub(super) fn unsqueeze<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, named) = (n.input(0)?, required(n.ints_or_attribute(1, 13, "axes")?, "axes")?);
    let (mut shape, mut added) = (x.shape(), axes(&named, x.rank() + named.len())?);
    added.sort_unstable();
    added.into_iter().for_each(|axis| shape.insert(axis, Dim::ONE));
    Ok(x.reshape(&shape))
}

pub(super) fn transpose<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let order = n.ints("perm")?.unwrap_or_else(|| (0..x.rank() as i64).rev().collect());
    Ok(x.permute(&axes(&order, x.rank())?))
}

pub(super) fn expand<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, asked) = (n.input(0)?, n.dims(1)?);
    let shape = broadcast_shapes(&x.shape(), &asked)?;
    Ok(x.broadcast(&shape))
}

pub(super) fn concat<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let parts = n.all_inputs()?;
    Ok(n.b.concat(&parts, axis(required(n.optional_int("axis")?, "axis")?, parts[0].rank())?))
}
