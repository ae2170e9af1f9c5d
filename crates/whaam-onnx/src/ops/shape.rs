//! Constants, and ops that read or change shapes.

use whaam_ir::{
    DType, Dim, Op, Result, Tensor, Unary, Val, bail, broadcast_shapes, element_count, ensure,
};

use crate::import::node::{Node, axes, axis, required};
use crate::import::static_values::StaticValue;

operators! { n:
    "Constant" 1 None => constant(n)?;
    "ConstantOfShape" 9 None => constant_of_shape(n)?;
    "Range" 11 Exact => range(n)?;
    "EyeLike" 9 None => {
        let (x, shape) = n.shaped::<2>(0)?;
        (n.b.positions(&shape, 0) + Dim::from(n.int("k", 0)?)).equal(n.b.positions(&shape, 1)).cast(n.dtype("dtype")?.unwrap_or(x.dtype()))
    };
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

fn constant<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let forms = [
        n.tensor("value")?.map(Ok),
        n.optional_float("value_float")?.map(|value| Tensor::new(&[value], &[])),
        n.optional_int("value_int")?.map(|value| Tensor::new(&[value], &[])),
        n.floats("value_floats")?.map(|values| Tensor::new(values, &[values.len()])),
        n.ints("value_ints")?.map(|values| Tensor::new(&values, &[values.len()])),
        n.sparse_tensor("sparse_value")?.map(Ok),
        n.string("value_string")?.map(|text| Tensor::from_texts(&[], [text])),
        n.strings("value_strings").map(|texts| {
            n.attributes()
                .any(|own| own.0 == "value_strings")
                .then(|| Tensor::from_texts(&[texts.len()], texts))
        })?,
    ];
    n.refuse_other_attributes()?;
    Ok(n.b.constant(required(forms.into_iter().flatten().next(), "value")??))
}

fn constant_of_shape<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let value =
        n.tensor("value")?.map_or_else(|| n.b.scalar(DType::F32, 0.0), |value| n.b.constant(value));
    Ok(value.reshape(&[]).broadcast(&n.dims(0)?))
}

/// Exporters write ranges of floats over lengths that they have cast.
fn float_count<'b>(n: &Node<'_, 'b>, [start, limit, step]: [Val<'b>; 3]) -> Result<Dim> {
    let whole = |x: Val<'b>| match (n.scope.constant_number(x), x.definition()) {
        (Some(number), _) => Some(Dim::from(number as i64)).filter(|_| number.fract() == 0.0),
        (_, Some((Op::Cast(DType::F32 | DType::F64), operands))) => {
            n.scope.static_value(operands[0])?.dims()?.pop()
        }
        _ => None,
    };
    if let [Some(start), Some(limit), Some(step)] = [start, limit, step].map(whole) {
        return Ok((start - limit).floor_div(step) * -1);
    }
    let count = ((limit.widened() - start.widened()) / step.widened()).apply(Unary::Ceil).max(0.0);
    n.scope.length(
        count.provided(count.less(f64::INFINITY), "the step is zero, or a bound is not finite"),
    )
}

fn range<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    // It asks for half-precision ranges to be computed in f32, as they are below.
    n.expect_default("stash_type", 1)?;
    let (start, limit, step) = (n.input(0)?, n.input(1)?, n.input(2)?);
    let len = match (
        start.dtype().is_float(),
        [start, limit, step].map(|x| n.scope.constant_number(x)),
    ) {
        (_, [_, _, Some(0.0)]) => bail!(Model, "the step is zero"),
        (true, [Some(start), Some(limit), Some(step)]) => {
            Dim::from(((limit - start) / step).ceil() as i64)
        }
        (true, _) => float_count(n, [start, limit, step])?,
        // The ceiling of a quotient is minus the floor of minus it.
        (false, _) => (n.dim(0)? - n.dim(1)?).floor_div(n.dim(2)?) * -1,
    };
    let wide =
        if matches!(start.dtype(), DType::F16 | DType::BF16) { DType::F32 } else { start.dtype() };
    let [first, step] = [start, step].map(|x| x.reshape(&[]).cast(wide));
    let positions = n.b.op(Op::Iota(len.maximum(Dim::ZERO)), &[]).cast(wide);
    let is_plain =
        n.scope.constant_number(first) == Some(0.0) && n.scope.constant_number(step) == Some(1.0);
    Ok(if is_plain { positions } else { positions * step + first }.cast(start.dtype()))
}

fn shape<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let shape = n.input(0)?.shape();
    let rank = shape.len() as i64;
    let clamp = |bound: i64| (if bound < 0 { bound + rank } else { bound }).clamp(0, rank) as usize;
    let values = shape
        .get(clamp(n.int("start", 0)?)..clamp(n.int("end", rank)?))
        .unwrap_or_default()
        .to_vec();
    Ok(n.b.op(Op::Dims { shape: vec![values.len()], values }, &[]))
}

fn reshape<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, asked, keeps_zeros) = (
        n.input(0)?,
        required(n.dims_or_attribute(1, 5, "shape")?, "shape")?,
        n.flag("allowzero", false)?,
    );
    // A size computed from other sizes means itself. Only a constant or an input says 0 or -1.
    let from_input = n.optional(1).is_some_and(|shape| {
        !matches!(
            n.scope.static_value(shape),
            Some(StaticValue::Sizes(_) | StaticValue::Constant(_))
        )
    });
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

fn flatten<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, at) = (n.input(0)?, n.int("axis", 1)?);
    Ok(x.flatten(if at == x.rank() as i64 { x.rank() } else { axis(at, x.rank())? }))
}

/// Without axes the rank follows from the inputs' shapes, but a length that follows from data stays.
fn squeeze<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let removed = match n.ints_or_attribute(1, 13, "axes")? {
        Some(named) => axes(&named, x.rank())?,
        None => {
            let goes = |len: Dim| {
                Ok(len.newest_measurement().is_none()
                    && n.scope.specialize_condition(len.equal(Dim::ONE), "the rank")?)
            };
            let goes = x.shape().into_iter().map(goes).collect::<Result<Vec<_>>>()?;
            (0..x.rank()).filter(|&axis| goes[axis]).collect()
        }
    };
    let possible = removed.iter().all(|&axis| !x.dim(axis).contradicts(Dim::ONE));
    ensure!(possible, Model, "axes {removed:?} of {} are not all of length 1", x.ty());
    Ok(x.squeeze(&removed))
}

fn unsqueeze<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, named) = (n.input(0)?, required(n.ints_or_attribute(1, 13, "axes")?, "axes")?);
    let (mut shape, mut added) = (x.shape(), axes(&named, x.rank() + named.len())?);
    added.sort_unstable();
    added.into_iter().for_each(|axis| shape.insert(axis, Dim::ONE));
    Ok(x.reshape(&shape))
}

fn transpose<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input(0)?;
    let order = n.ints("perm")?.unwrap_or_else(|| (0..x.rank() as i64).rev().collect());
    Ok(x.permute(&axes(&order, x.rank())?))
}

fn expand<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, asked) = (n.input(0)?, n.dims(1)?);
    let shape = broadcast_shapes(&x.shape(), &asked)?;
    Ok(x.broadcast(&shape))
}

fn concat<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let parts = n.all_inputs()?;
    Ok(n.b.concat(
        &parts,
        axis(
            if n.opset >= 4 { n.required_int("axis")? } else { n.int("axis", 1)? },
            parts[0].rank(),
        )?,
    ))
}

fn tile<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let mut x = n.input(0)?;
    let mut repeats = vec![Dim::ONE; x.rank()];
    if n.opset >= 6 {
        repeats = n.dims(1)?;
    } else {
        let named = n.scope.specialize(n.scope.length(n.input(2)?)?, "the axis")?;
        repeats[axis(named, x.rank())?] = n.scope.length(n.input(1)?)?;
    }
    ensure!(
        repeats.len() == x.rank(),
        Model,
        "expected {} repeats, found {}",
        x.rank(),
        repeats.len()
    );
    for (axis, &times) in repeats.iter().enumerate().filter(|repeat| *repeat.1 != Dim::ONE) {
        let single = x.unsqueeze(axis);
        x = single
            .broadcast(&single.shape_with(axis, times))
            .reshape(&x.shape_with(axis, x.dim(axis) * times));
    }
    Ok(x)
}
