//! The type rule of each core op: from the types of its inputs to those of its outputs.
//!
//! Each rule is written once, over dimensions that may be symbolic. Those get the benefit of the
//! doubt: only two known lengths can clash. The same rules run again on numbers when shapes are
//! bound, and that is when an input of the wrong size is caught.
//!
//! This file sends each op to its rule. The longer rules are in a file for each family of ops.

mod control;
mod elementwise;
mod linear;
mod movement;
mod reduction;

use crate::{DType, Dim, Op, Region, Result, TensorType, bail, ensure};

impl Op {
    /// The types of the outputs, or why the op cannot take these inputs.
    pub fn infer(&self, inputs: &[&TensorType], regions: &[Region]) -> Result<Vec<TensorType>> {
        let outputs = match self {
            Self::If | Self::Loop { .. } | Self::While { .. } | Self::Fused => {
                control::infer(self, inputs, regions)?
            }
            Self::Host(op) => op.outputs.clone(),
            Self::Composite(composite) => composite.infer(inputs)?,
            _ => {
                expect_arithmetic_operand(self, inputs)?;
                vec![infer_one_output(self, inputs)?]
            }
        };
        for output in &outputs {
            let is_negative = |dim: &Dim| dim.known().is_some_and(|len| len < 0);
            let shape = &output.shape;
            ensure!(!shape.iter().any(is_negative), Model, "shape {shape:?} has a negative length");
        }
        Ok(outputs)
    }
}

fn infer_one_output(op: &Op, inputs: &[&TensorType]) -> Result<TensorType> {
    match (op, inputs) {
        (Op::Const(tensor), []) => Ok(tensor.ty()),
        (Op::Dims { shape, values }, []) => {
            ensure!(shape.iter().product::<usize>() == values.len(), Model, "wrong value count");
            Ok(TensorType::known(DType::I64, shape))
        }
        (&Op::Iota(len), []) => Ok(TensorType::new(DType::I64, [len])),
        (Op::IsTraining, []) => Ok(TensorType::new(DType::Bool, [])),
        (Op::Measure(symbols), &[x]) => {
            expect_type(x, &TensorType::known(DType::I64, &[symbols.len()]))?;
            Ok(x.clone())
        }

        (&Op::Unary(function), [x]) => elementwise::unary(function, x),
        (&Op::Binary(function), [x, y]) => elementwise::binary(function, x, y),
        (&Op::Cast(dtype), [x]) => elementwise::cast(x, dtype),
        (&Op::BitCast(dtype), [x]) => elementwise::bit_cast(x, dtype),
        (Op::Select, [condition, x, y]) => elementwise::select(condition, x, y),

        (Op::Reshape(shape), [x]) => movement::reshape(x, shape),
        (Op::Permute(axes), [x]) => movement::permute(x, axes),
        (Op::Broadcast(shape), [x]) => {
            expect_broadcast(&x.shape, shape)?;
            Ok(x.with_shape(shape.clone()))
        }
        (Op::Slice(span), [x]) => movement::slice(x, span),
        (Op::Widen, [x]) => {
            ensure!(x.dtype.is_half(), Model, "expected half precision, found {x}");
            Ok(with_dtype(x, DType::F32))
        }
        (&Op::Concat(axis), [_, ..]) => movement::concat(inputs, axis),
        (Op::UpdateSlice(span, _), &[x, update]) => {
            expect_type(update, &movement::slice(x, span)?)?;
            Ok(x.clone())
        }
        (Op::DynamicSlice { axes, sizes }, [x, starts]) => {
            movement::dynamic_slice(x, starts, axes, sizes)
        }
        (Op::DynamicUpdate { axes, .. }, [x, starts, update]) => {
            movement::dynamic_update(x, starts, axes, update)
        }
        (Op::CheckIndex { .. }, &[indices]) => {
            expect_type(indices, &with_dtype(indices, DType::I64))?;
            Ok(indices.clone())
        }
        (&Op::Gather(axis), [x, indices]) => movement::gather(x, indices, axis),
        (&Op::ScatterAdd(axis), [x, indices, updates]) => {
            movement::scatter(x, indices, updates, axis)
        }
        (Op::Scatter(_), [x, indices, updates]) => movement::scatter(x, indices, updates, 0),
        (Op::Unfold { window, .. }, [x]) => movement::unfold(x, window),
        (Op::Fold { window, shape }, [taps]) => movement::fold(taps, window, shape),

        (Op::Reduce(_, axes), [x]) => reduction::reduce(x, axes),
        (Op::SumTo(shape), [x]) => {
            expect_broadcast(shape, &x.shape)?;
            Ok(x.with_shape(shape.clone()))
        }
        (&Op::ArgMax(axis), [x]) => reduction::arg_max(x, axis),
        (&Op::TopK { axis, count, .. }, [x]) => reduction::top_k(x, axis, count),
        (&Op::CumSum(axis), &[x]) => {
            expect_axis(x, axis)?;
            Ok(x.clone())
        }

        (Op::MatMul(_), [left, right, addend @ ..]) => {
            linear::with_addend(linear::matmul(left, right)?, addend)
        }
        (Op::Conv { window, groups }, [x, w, addend @ ..]) => {
            linear::with_addend(linear::conv(x, w, window, *groups)?, addend)
        }
        (Op::ConvInputGrad { window, groups, shape }, [dy, w, addend @ ..]) => {
            linear::with_addend(linear::conv_input_grad(dy, w, window, *groups, shape)?, addend)
        }
        (Op::ConvWeightGrad { window, groups }, [x, dy]) => {
            linear::conv_weight_grad(x, dy, window, *groups)
        }

        (&Op::AllGather(group), [x]) => Ok(reduction::all_gather(x, group)),
        (&Op::ReduceScatter(group), [x]) => reduction::reduce_scatter(x, group),

        (Op::StopGradient, &[x]) => Ok(x.clone()),
        (Op::Assert { .. }, &[x, condition]) => {
            expect_type(condition, &with_dtype(condition, DType::Bool))?;
            Ok(x.clone())
        }
        (Op::List(op), _) => op.infer(inputs),
        _ => bail!(Model, "{} cannot take {} inputs", op.name(), inputs.len()),
    }
}

/// Keeps strings, containers and complex numbers from the ops that combine many elements. Ops that
/// only move elements take any type, and elementwise ops check for themselves.
fn expect_arithmetic_operand(op: &Op, inputs: &[&TensorType]) -> Result<()> {
    let Some(x) = inputs.first() else { return Ok(()) };
    let is_defined = match op {
        // The lists that a loop has stacked get their gradients by a scatter.
        Op::ScatterAdd(_) => x.dtype.is_plain() || x.dtype.is_container(),
        Op::Scatter(_)
        | Op::Unfold { .. }
        | Op::Fold { .. }
        | Op::Reduce(..)
        | Op::SumTo(_)
        | Op::ArgMax(_)
        | Op::TopK { .. }
        | Op::CumSum(_)
        | Op::MatMul(_)
        | Op::Conv { .. }
        | Op::ConvInputGrad { .. }
        | Op::ConvWeightGrad { .. } => x.dtype.is_plain(),
        _ => true,
    };
    ensure!(is_defined, Model, "{} is not defined for {}", op.name(), x.dtype);
    Ok(())
}

/// Whether two shapes may turn out equal.
fn may_match(left: &[Dim], right: &[Dim]) -> bool {
    left.len() == right.len() && left.iter().zip(right).all(|(dim, &other)| !dim.contradicts(other))
}

/// Fails if `found` certainly differs from `expected`.
pub(crate) fn expect_type(found: &TensorType, expected: &TensorType) -> Result<()> {
    let fits = found.dtype == expected.dtype && may_match(&found.shape, &expected.shape);
    ensure!(fits, Model, "expected {expected}, found {found}");
    Ok(())
}

fn expect_axis(x: &TensorType, axis: usize) -> Result<()> {
    ensure!(axis < x.rank(), Model, "{x} has no axis {axis}");
    Ok(())
}

/// Fails if `from` certainly does not broadcast to `to`. Shapes are aligned at their last axes.
fn expect_broadcast(from: &[Dim], to: &[Dim]) -> Result<()> {
    let mut fits = from.len() <= to.len();
    for (&source, &target) in from.iter().rev().zip(to.iter().rev()) {
        fits &= source == Dim::ONE || !source.contradicts(target);
    }
    ensure!(fits, Model, "shape {from:?} does not broadcast to {to:?}");
    Ok(())
}

/// The shape of `x` with another element type.
pub(crate) fn with_dtype(x: &TensorType, dtype: DType) -> TensorType {
    TensorType::new(dtype, x.shape.clone())
}

/// `x` with `dims` in the place of `axis`.
fn replace_axis(x: &TensorType, axis: usize, dims: &[Dim]) -> Result<TensorType> {
    expect_axis(x, axis)?;
    Ok(x.with_shape([&x.shape[..axis], dims, &x.shape[axis + 1..]].concat()))
}

/// Whether an axis of length `len` is certainly shorter than `needed`.
fn is_too_short(len: Dim, needed: Dim) -> bool {
    len.less(needed) == Dim::ONE
}
