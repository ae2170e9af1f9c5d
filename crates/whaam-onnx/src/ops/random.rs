//! Random ops, Dropout among them.
//!
//! There is no generator with a state. Each element is a hash (Philox) of the seed, the run, the node,
//! any loops' iterations and its own position. So computing it again gives the same value, on any
//! thread or device, and a dropout mask need not be kept for the backward pass.

use std::f64::consts::TAU;

use whaam_ir::{
    Binary, Composite, DType, Dim, Op, Result, TensorType, Unary, Val, bail, element_count, ensure,
    philox,
};

use crate::import::node::Node;
use crate::proto::{ModelProto, all_nodes};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "RandomUniform" 1 None => uniform(n, &stated_type(n)?)?;
    "RandomUniformLike" 1 None => uniform(n, &type_like_input(n)?)?;
    "RandomNormal" 1 None => normal(n, &stated_type(n)?)?;
    "RandomNormalLike" 1 None => normal(n, &type_like_input(n)?)?;
    "Bernoulli" 15 Zero => bernoulli(n)?;
    "Multinomial" 7 None => multinomial(n)?;
    "Dropout" 1 Exact Wide => dropout(n)?;
}

/// Whether any node may draw random numbers. Only then does the program get a seed.
pub(crate) fn is_random(model: &ModelProto) -> bool {
    let bodies = model.functions.iter().map(|function| &function.node).chain([&model.graph.node]);
    let mut nodes = bodies.flat_map(|body| all_nodes(body));
    nodes.any(|node| node.is("ShapedDropout") || OPERATORS.iter().any(|op| node.is(op.name)))
}

/// The attribute `seed` of every op but Dropout, where it is an integer.
fn float_seed(n: &Node<'_, '_>) -> Result<Option<i64>> {
    Ok(n.optional_float("seed")?.map(|seed| seed.to_bits().into()))
}

/// A number that differs from node to node, and stays the same when the model is edited elsewhere. It
/// is a hash of the names of the node's outputs, and of the calls that lead to it.
fn node_key(n: &Node<'_, '_>) -> i64 {
    let output_names = n.proto.output.iter().flat_map(|name| name.bytes());
    let mut key = 0;
    for byte in n.scope.frame.path.bytes().chain(output_names) {
        key = philox(key, byte.into());
    }
    key
}

/// Two independent tensors that are uniform from 0 up to 1, in f64 if that is `dtype` and otherwise in
/// f32. A node's own `seed` replaces the session's.
fn draw<'b>(
    n: &Node<'_, 'b>,
    shape: &[Dim],
    dtype: DType,
    seed: Option<i64>,
) -> Result<[Val<'b>; 2]> {
    // The first key is the session's seed, and the second tells the runs apart.
    let Some(keys) = n.scope.random_keys else {
        bail!(Internal, "the model was not seen to be random")
    };
    let of_node = match seed {
        Some(seed) => n.b.dim_value(seed.into()),
        None => keys.layer(0, 0).binary(Binary::Philox, Dim::from(node_key(n))),
    };
    let of_run = of_node.binary(Binary::Philox, keys.layer(0, 1));
    let bits = of_run.binary(Binary::Philox, n.b.iota(element_count(shape)).reshape(shape));

    // Each half of the 64 bits gives one number, with no more bits than the type holds exactly.
    let dtype = if dtype == DType::F64 { DType::F64 } else { DType::F32 };
    let range = 2_f64.powi(if dtype == DType::F64 { 32 } else { 24 });
    let halves = [bits, bits.binary(Binary::ShiftRight, 32.0)];
    Ok(halves.map(|half| half.binary(Binary::And, range - 1.0).cast(dtype) / range))
}

fn stated_type(n: &Node<'_, '_>) -> Result<TensorType> {
    let shape: Vec<_> = n.required_ints("shape")?.into_iter().map(Dim::from).collect();
    Ok(TensorType::new(n.dtype("dtype")?.unwrap_or(DType::F32), shape))
}

fn type_like_input(n: &Node<'_, '_>) -> Result<TensorType> {
    let input = n.input(0)?;
    Ok(TensorType::new(n.dtype("dtype")?.unwrap_or(input.dtype()), input.shape()))
}

fn uniform<'b>(n: &Node<'_, 'b>, ty: &TensorType) -> Result<Val<'b>> {
    let low = n.float("low", 0.0)?;
    let high = n.float("high", 1.0)?;
    let [unit, _] = draw(n, &ty.shape, ty.dtype, float_seed(n)?)?;
    Ok((unit * (high - low) + low).cast(ty.dtype))
}

/// By the transform of Box and Muller.
fn normal<'b>(n: &Node<'_, 'b>, ty: &TensorType) -> Result<Val<'b>> {
    let [for_radius, turns] = draw(n, &ty.shape, ty.dtype, float_seed(n)?)?;
    // A draw may be 0 but never 1, so the logarithm is finite.
    let radius = ((1.0 - for_radius).log() * -2.0).sqrt();
    let standard = radius * (turns * TAU).apply(Unary::Cos);
    Ok((standard * n.float("scale", 1.0)? + n.float("mean", 0.0)?).cast(ty.dtype))
}

fn bernoulli<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let ty = type_like_input(n)?;
    let probabilities = n.input(0)?.widened();
    let [unit, _] = draw(n, &ty.shape, probabilities.dtype(), float_seed(n)?)?;
    Ok(unit.less(probabilities).cast(ty.dtype))
}

/// A sample's class is the number of cumulative probabilities that a uniform draw has passed.
fn multinomial<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (logits, [batch, classes]) = n.shaped(0)?;
    let samples = Dim::from(n.count("sample_size", Some(1))?);
    let cumulative = logits.widened().apply(Composite::Softmax).apply(Op::CumSum(1)).unsqueeze(1);
    let [unit, _] = draw(n, &[batch, samples, Dim::ONE], cumulative.dtype(), float_seed(n)?)?;
    // Rounding may leave the total below 1, and no draw must pass it.
    let total = cumulative.narrow(2, classes - 1, 1);
    let is_passed = cumulative.at_most(unit * total);
    let chosen = is_passed.cast(DType::I64).sum(&[2]).squeeze(&[2]);
    Ok(chosen.cast(n.dtype("dtype")?.unwrap_or(DType::I32)))
}

/// It drops elements only in training mode. That is an attribute before opset 7 and an input since
/// opset 12. The opsets in between cannot ask for it.
fn dropout<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let x = n.input(0)?;
    n.ignore(&["is_test"]);
    let is_on_by_default = n.opset < 7 && !n.flag("is_test", false)?;
    let default_ratio = n.b.scalar(x.dtype(), n.float("ratio", 0.5)?);
    let is_on = n.optional(2).unwrap_or_else(|| n.b.scalar(DType::Bool, is_on_by_default.into()));
    let ratio = n.optional(1).map_or(default_ratio, |ratio| ratio.reshape(&[]).cast(x.dtype()));

    let [y, mask] = apply_dropout(n, &x.shape(), ratio, is_on)?;
    let mask_type = if n.opset >= 10 { DType::Bool } else { x.dtype() };
    Ok(vec![y, mask.cast(mask_type)])
}

/// The node's first input after dropout, and the mask of `mask_shape` that says what was kept.
pub(super) fn apply_dropout<'b>(
    n: &Node<'_, 'b>,
    mask_shape: &[Dim],
    ratio: Val<'b>,
    is_on: Val<'b>,
) -> Result<[Val<'b>; 2]> {
    let x = n.input(0)?;
    let seed = n.optional_int("seed")?;
    let constant_ratio = n.scope.constant_number(ratio);
    if n.scope.constant_number(is_on) == Some(0.0) || constant_ratio == Some(0.0) {
        return Ok([x, n.b.filled(DType::Bool, mask_shape, 1.0)]);
    }
    let is_valid = constant_ratio.is_none_or(|ratio| (0.0..1.0).contains(&ratio));
    ensure!(is_valid, Model, "the ratio must be from 0 up to 1");

    // When a trainer evaluates, nothing is dropped, whatever the model says.
    let is_on = is_on.reshape(&[]) & n.b.op(Op::IsTraining, &[]);
    let [unit, _] = draw(n, mask_shape, x.dtype(), seed)?;
    let is_kept = unit.at_least(ratio);
    let dropped = is_kept.broadcast(&x.shape()).select(x / (1.0 - ratio), 0.0);
    Ok([is_on.select(dropped, x), is_on.select(is_kept, 1.0)])
}
