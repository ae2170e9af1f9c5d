//! Applies one op to tensors. This file sends each op to its family, and each family has a file.
//!
//! The op's type rule runs first. So the families take their operands' types and shapes on trust,
//! and are told the `shape` of the result.

mod control;
mod elementwise;
mod linear;
mod lists;
mod movement;
mod objects;
mod reduce;

use whaam_ir::{
    Buffer, Builder, Composite, HostOp, Op, Reduction, Region, Result, Tensor, TensorType, bail,
    ensure,
};

pub use self::movement::permute;
use crate::number::{Integer, Number};

/// The most memory that one element of a result takes while it is computed: three `i128`s.
const SCRATCH_BYTES_PER_ELEMENT: usize = 48;
/// An op that needs up to this much scratch memory just assumes that it is there.
const UNCHECKED_SCRATCH_BYTES: usize = 1 << 24;

/// Applies one op whose dimensions are all known.
pub fn evaluate(op: &Op, regions: &[Region], inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let input_types: Vec<_> = inputs.iter().map(Tensor::ty).collect();
    let output_types = op.infer(&Vec::from_iter(&input_types), regions)?;
    match op {
        Op::Fused => crate::run(&regions[0], inputs),
        Op::If => control::branch(regions, inputs),
        Op::Loop { count, carried } => {
            control::repeat(&regions[0], *count, *carried, inputs, &output_types)
        }
        Op::Composite(composite) => run_decomposed(composite, input_types, inputs),
        Op::Host(host) => run_host(host, inputs, &output_types),
        Op::List(op) => Ok(vec![lists::evaluate(op, inputs, &output_types[0])?]),
        _ if objects::handles(op, &output_types[0]) => {
            Ok(vec![objects::evaluate(op, inputs, &output_types[0])?])
        }
        _ => Ok(vec![evaluate_tensor_op(op, inputs, &output_types[0])?]),
    }
}

/// [`evaluate`] for an op with one result and no region.
fn apply(op: &Op, inputs: &[Tensor]) -> Result<Tensor> {
    Ok(evaluate(op, &[], inputs)?.swap_remove(0))
}

fn run_decomposed(
    composite: &Composite,
    input_types: Vec<TensorType>,
    inputs: &[Tensor],
) -> Result<Vec<Tensor>> {
    let decomposition = Builder::default()
        .region(input_types, |builder, operands| composite.decompose(builder, operands))?;
    crate::run(&decomposition, inputs)
}

/// The function may be a user's, so its results are checked against the types that it promised.
fn run_host(host: &HostOp, inputs: &[Tensor], promised: &[TensorType]) -> Result<Vec<Tensor>> {
    let results = (host.run)(inputs)?;
    let found: Vec<_> = results.iter().map(Tensor::ty).collect();
    let list =
        |types: &[TensorType]| Vec::from_iter(types.iter().map(ToString::to_string)).join(", ");
    ensure!(
        found == promised,
        Input,
        "{} should give {}, but gave {}",
        host.name,
        list(promised),
        list(&found)
    );
    Ok(results)
}

fn evaluate_tensor_op(op: &Op, inputs: &[Tensor], ty: &TensorType) -> Result<Tensor> {
    let shape = &ty.sizes()?;
    check_scratch_memory(shape)?;
    // An assertion can fail even if the tensor that it guards is empty.
    if shape.contains(&0) && !op.is_check() {
        return Tensor::zeros(ty.dtype, shape);
    }

    match (op, inputs) {
        (Op::Const(tensor), []) => Ok(tensor.clone()),
        (Op::Dims { values, .. }, []) => {
            let numbers = values.iter().map(|dim| dim.bound()).collect::<Result<Vec<_>>>()?;
            Tensor::new(&numbers, shape)
        }
        (Op::Iota(_), []) => Tensor::from_integers(ty.dtype, shape, 0..shape[0] as i128),

        (Op::Unary(function), [x]) => elementwise::unary(*function, x),
        (Op::Binary(function), [x, y]) => elementwise::binary(*function, x, y, ty.dtype),
        (Op::Cast(dtype), [x]) => x.view().cast(*dtype),
        (Op::Widen, [x]) => x.view().cast(ty.dtype),
        (Op::BitCast(dtype), [x]) => Ok(x.reinterpreted(*dtype)),
        (Op::Select, [condition, x, y]) => elementwise::select(condition, x, y),

        (Op::Reshape(_) | Op::StopGradient, [x]) => x.reshaped(shape),
        (Op::Permute(axes), [x]) => movement::permute(x, axes),
        (Op::Broadcast(_), [x]) => movement::broadcast(x, shape),
        (Op::Slice(span), [x]) => movement::slice(x, span, shape),
        (Op::Concat(axis), parts) => movement::concat(parts, *axis, shape),
        (Op::UpdateSlice(span, combine), [x, update]) => {
            movement::update_slice(x, span, *combine, update)
        }
        (Op::DynamicSlice { axes, .. }, [x, starts]) => {
            movement::dynamic_slice(x, axes, starts, shape)
        }
        (Op::DynamicUpdate { axes, combine, .. }, [x, starts, update]) => {
            movement::dynamic_update(x, axes, starts, *combine, update)
        }
        (Op::CheckIndex { len, kind }, [indices]) => movement::check_index(indices, *len, *kind),
        (Op::Gather(axis), [x, indices]) => movement::gather(x, *axis, indices, shape),
        (Op::Unfold { window, fill }, [x]) => movement::unfold(x, window, fill.0, shape),

        (Op::Assert { diverged, message }, [x, condition]) => {
            if condition.integers().contains(&0) {
                return Err(Op::assertion_failure(*diverged, message));
            }
            Ok(x.clone())
        }
        // These need a mode, bindings or other replicas, which only the runtime has.
        (
            Op::IsTraining
            | Op::Measure(_)
            | Op::While { .. }
            | Op::AllGather(_)
            | Op::ReduceScatter(_),
            _,
        ) => bail!(Internal, "only a program can run {}", op.name()),

        _ if inputs[0].dtype().is_float() => arithmetic::<f64>(op, inputs, shape),
        _ => arithmetic::<Integer>(op, inputs, shape),
    }
}

/// The ops work in `Vec`s, which end the process when memory runs out. So a large op first asks for
/// as much in a way that can fail.
fn check_scratch_memory(result_shape: &[usize]) -> Result<()> {
    let mut bytes = SCRATCH_BYTES_PER_ELEMENT;
    for &len in result_shape {
        bytes = bytes.saturating_mul(len);
    }
    if bytes > UNCHECKED_SCRATCH_BYTES {
        Buffer::zeroed(bytes)?;
    }
    Ok(())
}

/// The ops that add, multiply or compare many elements, computed in `T`.
fn arithmetic<T: Number>(op: &Op, inputs: &[Tensor], shape: &[usize]) -> Result<Tensor> {
    let values: Vec<T> = match (op, inputs) {
        // These two give positions, not numbers of the operand's type.
        (&Op::ArgMax(axis), [x]) => return reduce::arg_max::<T>(x, axis, shape),
        (&Op::TopK { axis, largest, .. }, [x]) => {
            return reduce::top_k::<T>(x, axis, largest, shape);
        }

        (Op::Reduce(reduction, _), [x]) => reduce::reduce(x, *reduction, shape),
        (Op::SumTo(_), [x]) => reduce::reduce(x, Reduction::Sum, shape),
        (Op::CumSum(axis), [x]) => reduce::cumulative_sum(x, *axis),
        (Op::Scatter(reduction), [x, indices, updates]) => {
            reduce::scatter(x, *reduction, indices, updates)
        }

        (Op::ScatterAdd(axis), [x, indices, updates]) => {
            linear::scatter_add(x, *axis, indices, updates)
        }
        (Op::Fold { window, .. }, [taps]) => linear::fold(taps, window, shape)?,
        (Op::MatMul(_), [left, right, addend @ ..]) => {
            linear::matmul(left, right, addend.first(), shape)
        }
        (Op::Conv { window, groups }, [x, w, addend @ ..]) => {
            linear::conv(window, *groups, x, w, addend.first(), shape)?
        }
        (Op::ConvInputGrad { window, groups, .. }, [dy, w, addend @ ..]) => {
            linear::conv_input_grad(window, *groups, dy, w, addend.first(), shape)?
        }
        (Op::ConvWeightGrad { window, groups }, [x, dy]) => {
            linear::conv_weight_grad(window, *groups, x, dy, shape)?
        }
        _ => bail!(Internal, "{} cannot take {} inputs", op.name(), inputs.len()),
    };
    T::write(inputs[0].dtype(), shape, values)
}
