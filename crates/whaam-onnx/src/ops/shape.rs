//! Constants, and the ops that read or change shapes.
//!
//! Exporters compute shapes with ordinary ops, as in `Reshape(x, Concat(Gather(Shape(x), 0), -1))`.
//! The importer follows such arithmetic, so that `n.dims` gives a shape as [`Dim`]s: formulas of the
//! inputs' sizes. Most ops here then become a single view.

use whaam_ir::{
    DType, Dim, Op, Result, Tensor, Unary, Val, broadcast_shapes, element_count, ensure,
};

use crate::import::node::{Node, axes, axis, first_axes, required};
use crate::import::static_values::StaticValue;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "Constant" 1 None => constant(n)?;
    "ConstantOfShape" 9 None => constant_of_shape(n)?;
    "Range" 11 Exact => range(n)?;
    "EyeLike" 9 None => eye_like(n)?;
    "Shape" 1 None => shape(n)?;
    "Size" 1 None => n.b.dim_value(element_count(&n.input(0)?.shape()));
    "Reshape" 1 Exact => reshape(n)?;
    "Flatten" 1 Exact => flatten(n)?;
    "Squeeze" 1 Exact => squeeze(n)?;
    "Unsqueeze" 1 Exact => unsqueeze(n)?;
    "Transpose" 1 Exact => transpose(n)?;
    "Expand" 8 Exact => expand(n)?;
    "Concat" 1 Exact => concat(n)?;
    "Tile" 1 Exact => tile(n)?;
}

/// The value is in one of eight attributes. If a node has several, the first below counts.
fn constant<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let mut values = Vec::new();
    values.extend(n.tensor("value")?);
    if let Some(float) = n.optional_float("value_float")? {
        values.push(Tensor::new(&[float], &[])?);
    }
    if let Some(int) = n.optional_int("value_int")? {
        values.push(Tensor::new(&[int], &[])?);
    }
    if let Some(floats) = n.floats("value_floats")? {
        values.push(Tensor::new(floats, &[floats.len()])?);
    }
    if let Some(ints) = n.ints("value_ints")? {
        values.push(Tensor::new(&ints, &[ints.len()])?);
    }
    values.extend(n.sparse_tensor("sparse_value")?);
    if let Some(text) = n.string("value_string")? {
        values.push(Tensor::from_texts(&[], [text])?);
    }
    if n.has_attribute("value_strings") {
        let texts = n.strings("value_strings")?;
        values.push(Tensor::from_texts(&[texts.len()], texts)?);
    }
    // A form that is not supported says more than that the value is missing.
    n.refuse_other_attributes()?;
    ensure!(values.len() <= 1, Model, "expected one value, found {}", values.len());
    Ok(n.b.constant(required(values.into_iter().next(), "value")?))
}

fn constant_of_shape<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let value = match n.tensor("value")? {
        Some(value) => n.b.constant(value).reshape(&[]),
        None => n.b.scalar(DType::F32, 0.0),
    };
    Ok(value.broadcast(&n.dims(0)?))
}

fn range<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    // It asks for half-precision ranges to be computed in f32, as they are below.
    n.expect_default("stash_type", 1)?;
    let start = n.input(0)?;
    let limit = n.input(1)?;
    let step = n.input(2)?;
    let dtype = start.dtype();
    ensure!(n.scope.constant_number(step) != Some(0.0), Model, "the step is zero");
    let len = if dtype.is_float() {
        float_range_length(n, [start, limit, step])?
    } else {
        range_length(n.dim(0)?, n.dim(1)?, n.dim(2)?)
    };

    let wide = if dtype.is_half() { DType::F32 } else { dtype };
    let start = start.reshape(&[]).cast(wide);
    let step = step.reshape(&[]).cast(wide);
    let positions = n.b.iota(len.maximum(Dim::ZERO)).cast(wide);
    if n.scope.constant_number(start) == Some(0.0) && n.scope.constant_number(step) == Some(1.0) {
        return Ok(positions.cast(dtype));
    }
    Ok((positions * step + start).cast(dtype))
}

/// `ceil((limit - start) / step)`. The ceiling of a quotient is minus the floor of minus it.
fn range_length(start: Dim, limit: Dim, step: Dim) -> Dim {
    (start - limit).floor_div(step) * -1
}

/// The same for floats. Only if nothing is known of them does the run stop to measure it.
fn float_range_length<'b>(n: &Node<'_, 'b>, operands: [Val<'b>; 3]) -> Result<Dim> {
    let constants = operands.map(|operand| n.scope.constant_number(operand));
    if let [Some(start), Some(limit), Some(step)] = constants {
        return Ok(Dim::from(((limit - start) / step).ceil() as i64));
    }
    if let [Some(start), Some(limit), Some(step)] = operands.map(|operand| as_size(n, operand)) {
        return Ok(range_length(start, limit, step));
    }
    let [start, limit, step] = operands;
    let len = ((limit.widened() - start.widened()) / step.widened()).apply(Unary::Ceil).max(0.0);
    let message = "the step is zero, or a bound is not finite";
    n.scope.length(len.provided(len.less(f64::INFINITY), message))
}

/// The value of a float that is a whole constant, or that an exporter has cast from a size.
fn as_size<'b>(n: &Node<'_, 'b>, float: Val<'b>) -> Option<Dim> {
    if let Some(number) = n.scope.constant_number(float) {
        return (number.fract() == 0.0).then_some(Dim::from(number as i64));
    }
    match float.definition()? {
        (Op::Cast(DType::F32 | DType::F64), operands) => {
            n.scope.static_value(operands[0])?.dims()?.pop()
        }
        _ => None,
    }
}

/// Ones on the diagonal `k`, which is above the main one if `k` is positive.
fn eye_like<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, shape) = n.shaped::<2>(0)?;
    let columns_of_ones = n.b.positions(&shape, 0) + Dim::from(n.int("k", 0)?);
    let is_one = columns_of_ones.equal(n.b.positions(&shape, 1));
    Ok(is_one.cast(n.dtype("dtype")?.unwrap_or(x.dtype())))
}

/// Python's `x.shape[start:end]`.
fn shape<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let shape = n.input(0)?.shape();
    let rank = shape.len() as i64;
    let resolve =
        |bound: i64| (if bound < 0 { bound + rank } else { bound }).clamp(0, rank) as usize;
    let start = resolve(n.int("start", 0)?);
    let end = resolve(n.int("end", rank)?);
    let values = shape.get(start..end).unwrap_or_default().to_vec();
    Ok(n.b.op(Op::Dims { shape: vec![values.len()], values }, &[]))
}

/// In the requested shape, 0 copies the input's length on that axis, and -1 takes what is left over.
///
/// If the shape is data, it is not known here which entries are these codes. So each test for one is a
/// [`Dim`] that is 1 or 0, and each choice is a `select`.
fn reshape<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    const COPY: i64 = 0;
    const INFER: i64 = -1;
    let x = n.input(0)?;
    let requested = required(n.dims_or_attribute(1, 5, "shape")?, "shape")?;
    let allows_zero = n.flag("allowzero", false)?;
    let is_data = n.optional(1).is_some_and(|shape| {
        !matches!(
            n.scope.static_value(shape),
            Some(StaticValue::Sizes(_) | StaticValue::Constant(_))
        )
    });

    // A size that is computed from other sizes means itself. Only a constant or data can be a code.
    let is_code = |entry: Dim, code: i64| {
        if is_data || entry.known().is_some() { entry.equal(code.into()) } else { Dim::ZERO }
    };
    // This maximum changes no valid length. It makes a choice one opaque factor, which keeps the
    // polynomial of a product of lengths small.
    let opaque = |len: Dim| if is_data { len.maximum((-2).into()) } else { len };

    let is_inferred: Vec<_> = requested.iter().map(|&entry| is_code(entry, INFER)).collect();
    let inferred_count = is_inferred.iter().filter(|&&flag| flag == Dim::ONE).count();
    ensure!(inferred_count <= 1, Model, "shape {requested:?} has more than one -1");

    // First the inferred length counts as 1, to find what is left over.
    let mut shape = Vec::new();
    for (axis, &entry) in requested.iter().enumerate() {
        let len = if allows_zero { entry } else { is_code(entry, COPY).select(x.dim(axis), entry) };
        shape.push(opaque(is_inferred[axis].select(Dim::ONE, len)));
    }
    let left_over = element_count(&x.shape()).floor_div(element_count(&shape));
    for (len, is_inferred) in shape.iter_mut().zip(is_inferred) {
        *len = opaque(is_inferred.select(left_over, *len));
    }
    Ok(x.reshape(&shape))
}

fn flatten<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let stated = n.int("axis", 1)?;
    // The cut lies between axes, so it may also be after the last.
    let cut = if stated == x.rank() as i64 { x.rank() } else { axis(stated, x.rank())? };
    Ok(x.flatten(cut))
}

fn squeeze<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let removed = match n.ints_or_attribute(1, 13, "axes")? {
        Some(stated) => axes(&stated, x.rank())?,
        None => axes_of_length_one(n, x)?,
    };
    let is_possible = removed.iter().all(|&axis| !x.dim(axis).contradicts(Dim::ONE));
    ensure!(is_possible, Model, "axes {removed:?} of {} are not all of length 1", x.ty());
    Ok(x.squeeze(&removed))
}

/// Ranks are static, so this specialises the program to the inputs' shapes. A length that follows from
/// data is never taken to be 1.
fn axes_of_length_one(n: &Node<'_, '_>, x: Val<'_>) -> Result<Vec<usize>> {
    let mut axes = Vec::new();
    for (axis, len) in x.shape().into_iter().enumerate() {
        if len.newest_measurement().is_none()
            && n.scope.specialize_condition(len.equal(Dim::ONE), "the rank")?
        {
            axes.push(axis);
        }
    }
    Ok(axes)
}

fn unsqueeze<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let stated = required(n.ints_or_attribute(1, 13, "axes")?, "axes")?;
    // The axes are positions in the result, so they must be inserted from the left.
    let mut added = axes(&stated, x.rank() + stated.len())?;
    added.sort_unstable();
    let mut shape = x.shape();
    for axis in added {
        shape.insert(axis, Dim::ONE);
    }
    Ok(x.reshape(&shape))
}

fn transpose<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let order = n.ints("perm")?.unwrap_or_else(|| first_axes(x.rank()).into_iter().rev().collect());
    Ok(x.permute(&axes(&order, x.rank())?))
}

/// Both sides broadcast, so a 1 in the requested shape keeps the input's length.
fn expand<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let shape = broadcast_shapes(&x.shape(), &n.dims(1)?)?;
    Ok(x.broadcast(&shape))
}

fn concat<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let parts = n.all_inputs()?;
    let stated = if n.opset >= 4 { n.required_int("axis")? } else { n.int("axis", 1)? };
    Ok(n.b.concat(&parts, axis(stated, parts[0].rank())?))
}

fn tile<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let mut x = n.input(0)?;
    let rank = x.rank();
    let repeats = if n.opset >= 6 { n.dims(1)? } else { repeats_of_one_axis(n, rank)? };
    ensure!(repeats.len() == rank, Model, "expected {rank} repeats, found {}", repeats.len());
    for (axis, times) in repeats.into_iter().enumerate() {
        if times != Dim::ONE {
            // The copies lie along a new axis in front, which is then merged with the old one.
            let single = x.unsqueeze(axis);
            let copies = single.broadcast(&single.shape_with(axis, times));
            x = copies.reshape(&x.shape_with(axis, x.dim(axis) * times));
        }
    }
    Ok(x)
}

/// Before opset 6, Tile's inputs are one count and its axis, which may be floats.
fn repeats_of_one_axis(n: &Node<'_, '_>, rank: usize) -> Result<Vec<Dim>> {
    let stated_axis = n.scope.specialize(n.scope.length(n.input(2)?)?, "the axis")?;
    let times = n.scope.length(n.input(1)?)?;
    let mut repeats = vec![Dim::ONE; rank];
    repeats[axis(stated_axis, rank)?] = times;
    Ok(repeats)
}
