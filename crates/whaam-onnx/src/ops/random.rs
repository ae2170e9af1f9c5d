//! Random ops. Each element is a function of the seed, the run, the node, any loops' iterations and
//! its own position, so that computing it again gives the same value.

use std::f64::consts::TAU;

use whaam_ir::{Binary, DType, Dim, Op, Result, Unary, Val, element_count, ensure, error, philox};

use crate::import::node::{Node, required};
use crate::proto::{ModelProto, all_nodes};

operators! { n:
    "RandomUniform" 1 None => uniform(n, stated(n)?)?;
    "RandomUniformLike" 1 None => uniform(n, like_input(n)?)?;
    "RandomNormal" 1 None => normal(n, stated(n)?)?;
    "RandomNormalLike" 1 None => normal(n, like_input(n)?)?;
    "Bernoulli" 15 Zero => {
        let ((shape, dtype), chance) = (like_input(n)?, n.input(0)?.widened());
        draw(n, &shape, chance.dtype(), n.optional_float("seed")?.map(float_seed))?[0].less(chance).cast(dtype)
    };
    "Multinomial" 7 None => multinomial(n)?;
    "Dropout" 1 Exact Wide => dropout(n)?;
}

/// Whether any node may draw random numbers.
pub(crate) fn is_random(model: &ModelProto) -> bool {
    let bodies = model.functions.iter().map(|function| &function.node).chain([&model.graph.node]);
    bodies
        .flat_map(|nodes| all_nodes(nodes))
        .any(|node| node.is("ShapedDropout") || OPERATORS.iter().any(|op| node.is(op.name)))
}

fn float_seed(seed: f32) -> i64 {
    seed.to_bits().into()
}

/// Two independent tensors that are uniform from 0 up to 1. A node's own seed replaces the session's.
fn draw<'b>(
    n: &Node<'_, 'b>,
    shape: &[Dim],
    dtype: DType,
    seed: Option<i64>,
) -> Result<[Val<'b>; 2]> {
    let keys = n
        .scope
        .random_keys
        .ok_or_else(|| error!(Internal, "the model was not seen to be random"))?;
    let name =
        n.scope.frame.path.bytes().chain(n.proto.output.iter().flat_map(|name| name.bytes()));
    let start = match seed {
        Some(seed) => n.b.dim_value(seed.into()),
        None => keys
            .layer(0, 0)
            .binary(Binary::Philox, Dim::from(name.fold(0, |key, byte| philox(key, byte.into())))),
    };
    let bits = start
        .binary(Binary::Philox, keys.layer(0, 1))
        .binary(Binary::Philox, n.b.iota(element_count(shape)).reshape(shape));
    let (wide, precision) = if dtype == DType::F64 { (dtype, 32) } else { (DType::F32, 24) };
    let range = 2_f64.powi(precision);
    Ok([bits, bits.binary(Binary::ShiftRight, 32.0)]
        .map(|half| half.binary(Binary::And, range - 1.0).cast(wide) / range))
}

fn stated(n: &Node<'_, '_>) -> Result<(Vec<Dim>, DType)> {
    Ok((
        required(n.ints("shape")?, "shape")?.into_iter().map(Dim::from).collect(),
        n.dtype("dtype")?.unwrap_or(DType::F32),
    ))
}

fn like_input(n: &Node<'_, '_>) -> Result<(Vec<Dim>, DType)> {
    Ok((n.input(0)?.shape(), n.dtype("dtype")?.unwrap_or(n.input(0)?.dtype())))
}

fn uniform<'b>(n: &Node<'_, 'b>, (shape, dtype): (Vec<Dim>, DType)) -> Result<Val<'b>> {
    let (low, high) = (n.float("low", 0.0)?, n.float("high", 1.0)?);
    Ok((draw(n, &shape, dtype, n.optional_float("seed")?.map(float_seed))?[0] * (high - low) + low)
        .cast(dtype))
}

/// By the transform of Box and Muller.
fn normal<'b>(n: &Node<'_, 'b>, (shape, dtype): (Vec<Dim>, DType)) -> Result<Val<'b>> {
    let [radius, turn] = draw(n, &shape, dtype, n.optional_float("seed")?.map(float_seed))?;
    let standard = ((1.0 - radius).log() * -2.0).sqrt() * (turn * TAU).apply(Unary::Cos);
    Ok((standard * n.float("scale", 1.0)? + n.float("mean", 0.0)?).cast(dtype))
}

fn multinomial<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let ((logits, [batch, classes]), samples) = (n.shaped(0)?, n.count("sample_size", Some(1))?);
    let totals =
        logits.widened().apply(whaam_ir::Composite::Softmax).apply(Op::CumSum(1)).unsqueeze(1);
    let marks = draw(
        n,
        &[batch, samples.into(), Dim::ONE],
        totals.dtype(),
        n.optional_float("seed")?.map(float_seed),
    )?[0];
    let passed = totals.at_most(marks * totals.narrow(2, classes - 1, 1));
    Ok(passed
        .cast(DType::I64)
        .sum(&[2])
        .squeeze(&[2])
        .cast(n.dtype("dtype")?.unwrap_or(DType::I32)))
}

/// It drops elements only in training mode. Opsets 7 to 11 cannot ask for that.
fn dropout<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let x = n.input(0)?;
    let is_on = n.opset < 7 && !n.flag("is_test", false)?;
    n.ignore(&["is_test"]);
    let (stated, is_on) =
        (n.b.scalar(x.dtype(), n.float("ratio", 0.5)?), n.b.scalar(DType::Bool, is_on.into()));
    let ratio = n.optional(1).map_or(stated, |ratio| ratio.reshape(&[]).cast(x.dtype()));
    let mask_type = if n.opset >= 10 { DType::Bool } else { x.dtype() };
    let [y, mask] = apply_dropout(n, &x.shape(), ratio, n.optional(2).unwrap_or(is_on))?;
    Ok(vec![y, mask.cast(mask_type)])
}

/// The first input after dropout with a mask of `shape`, and that mask.
pub(super) fn apply_dropout<'b>(
    n: &Node<'_, 'b>,
    shape: &[Dim],
    ratio: Val<'b>,
    is_on: Val<'b>,
) -> Result<[Val<'b>; 2]> {
    let (x, seed) = (n.input(0)?, n.optional_int("seed")?);
    if [is_on, ratio].iter().any(|&setting| n.scope.constant_number(setting) == Some(0.0)) {
        return Ok([x, n.b.filled(DType::Bool, shape, 1.0)]);
    }
    ensure!(
        n.scope.constant_number(ratio).is_none_or(|ratio| (0.0..1.0).contains(&ratio)),
        Model,
        "the ratio must be from 0 up to 1"
    );
    let is_on = is_on.reshape(&[]) & n.b.op(Op::IsTraining, &[]);
    let is_kept = draw(n, shape, x.dtype(), seed)?[0].at_least(ratio);
    let kept = is_kept.broadcast(&x.shape()).select(x / (1.0 - ratio), 0.0);
    Ok([is_on.select(kept, x), is_on.select(is_kept, 1.0)])
}
