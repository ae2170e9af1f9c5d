//! A plain interpreter: the oracle for every other path, and the constant folder.
//!
//! It is written to be trusted by reading. Floats are computed in `f64` and integers in `i128`,
//! then rounded or wrapped once per op. Composites run as their decompositions.
//!
//! Internal to whaam; only the crate `whaam` is a stable interface.

#![forbid(unsafe_code)]

mod index;
mod number;
mod ops;

use whaam_ir::{
    Buffer, Builder, Graph, Op, Region, Result, Tensor, TensorType, bail, ensure, error,
};

use crate::number::Integer;
pub use crate::ops::movement::permute;
use crate::ops::{control, elementwise, linear, lists, movement, objects, reduce};

/// The most memory that one element of a result takes while it is computed.
const WORKING_BYTES: usize = 48;

/// Runs a graph whose dimensions are all known.
pub fn run(graph: &Graph, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    run_observed(graph, inputs, &mut || {})
}

/// Like [`run`], and calls `after_node` after each node of `graph`.
pub fn run_observed(
    graph: &Graph,
    inputs: &[Tensor],
    after_node: &mut dyn FnMut(),
) -> Result<Vec<Tensor>> {
    let mut values: Vec<Option<Tensor>> = vec![None; graph.value_count()];
    let mut reads_left = graph.use_counts();
    for (input, tensor) in graph.inputs.iter().zip(inputs) {
        values[input.index()] = Some(tensor.clone());
    }
    let mut read = |values: &mut [Option<Tensor>], index: usize| {
        reads_left[index] -= 1;
        let value =
            if reads_left[index] == 0 { values[index].take() } else { values[index].clone() };
        value.ok_or_else(|| error!(Internal, "%{index} has no value"))
    };
    for node in graph.nodes() {
        let operands = node.inputs.iter().map(|input| read(&mut values, input.index()));
        let operands = operands.collect::<Result<Vec<_>>>()?;
        let results = evaluate(&node.op, &node.regions, &operands).map_err(|error| {
            // Nodes in regions have already named themselves.
            if node.regions.is_empty() { node.origin.blame(error) } else { error }
        })?;
        for (output, result) in node.outputs.iter().zip(results) {
            values[output.index()] = Some(result);
        }
        after_node();
    }
    graph.outputs.iter().map(|output| read(&mut values, output.index())).collect()
}

/// Applies one op whose dimensions are all known.
pub fn evaluate(op: &Op, regions: &[Region], inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let types: Vec<_> = inputs.iter().map(Tensor::ty).collect();
    let outputs = op.infer(&types.iter().collect::<Vec<_>>(), regions)?;
    match op {
        Op::Fused => run(&regions[0], inputs),
        Op::If => control::branch(regions, inputs),
        Op::Loop { count, carried } => {
            control::repeat(&regions[0], index::size(*count)?, *carried, inputs, &outputs)
        }
        Op::Composite(composite) => {
            let decompose = Builder::default().region(types, |b, x| composite.decompose(b, x))?;
            run(&decompose, inputs)
        }
        Op::Host(host) => {
            let results = (host.run)(inputs)?;
            let found: Vec<_> = results.iter().map(Tensor::ty).collect();
            let list = |types: &[TensorType]| {
                types.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
            };
            ensure!(
                found == outputs,
                Input,
                "{} should give {}, but gave {}",
                host.name,
                list(&outputs),
                list(&found)
            );
            Ok(results)
        }
        Op::List(op) => Ok(vec![lists::evaluate(op, inputs, &outputs[0])?]),
        _ if outputs[0].dtype.is_object()
            && !matches!(
                op,
                Op::Const(_) | Op::Cast(_) | Op::Reshape(_) | Op::StopGradient | Op::Assert { .. }
            ) =>
        {
            Ok(vec![objects::evaluate(op, inputs, &outputs[0])?])
        }
        _ => Ok(vec![evaluate_single(op, inputs, &outputs[0])?]),
    }
}

fn evaluate_single(op: &Op, inputs: &[Tensor], ty: &TensorType) -> Result<Tensor> {
    let shape = &ty.sizes()?;
    // A result too large to hold is an error here, not an abort in the arithmetic below.
    let count = shape.iter().fold(1, |count: usize, &len| count.saturating_mul(len));
    if count.saturating_mul(WORKING_BYTES) > 1 << 24 {
        Buffer::zeroed(count.saturating_mul(WORKING_BYTES))?;
    }
    if count == 0 && !op.is_check() {
        return Tensor::zeros(ty.dtype, shape);
    }
    match (op, inputs) {
        (Op::Const(tensor), []) => Ok(tensor.clone()),
        (Op::Dims { values, .. }, []) => {
            let values = values.iter().map(|&dim| dim.bound().map(i128::from));
            Tensor::from_integers(ty.dtype, shape, values.collect::<Result<Vec<_>>>()?)
        }
        (Op::Iota(_), []) => Tensor::from_integers(ty.dtype, shape, 0..shape[0] as i128),
        (Op::Unary(function), [x]) => elementwise::unary(*function, x),
        (Op::Binary(function), [x, y]) => elementwise::binary(*function, x, y, ty.dtype),
        (Op::Cast(dtype), [x]) => x.view().cast(*dtype),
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
            match condition.integers().contains(&0) {
                true => Err(Op::assertion_failure(*diverged, message)),
                false => Ok(x.clone()),
            }
        }
        (
            Op::IsTraining
            | Op::Measure(_)
            | Op::While { .. }
            | Op::AllGather(_)
            | Op::ReduceScatter(_),
            _,
        ) => {
            bail!(Internal, "only a program can run {}", op.name())
        }
        _ if inputs[0].dtype().is_float() => arithmetic::<f64>(op, inputs, shape),
        _ => arithmetic::<Integer>(op, inputs, shape),
    }
}

/// The ops that add, multiply or compare many elements.
fn arithmetic<T: number::Number>(op: &Op, inputs: &[Tensor], shape: &[usize]) -> Result<Tensor> {
    let values = match (op, inputs) {
        (Op::ArgMax(axis), [x]) => return reduce::arg_max::<T>(x, *axis, shape),
        (&Op::TopK { axis, largest, .. }, [x]) => {
            return reduce::top_k::<T>(x, axis, largest, shape);
        }
        (Op::Scatter(reduction), [x, indices, updates]) => {
            reduce::scatter(x, *reduction, indices, updates)
        }
        (Op::Reduce(reduction, _), [x]) => reduce::reduce::<T>(x, *reduction, shape),
        (Op::SumTo(_), [x]) => reduce::reduce(x, whaam_ir::Reduction::Sum, shape),
        (Op::CumSum(axis), [x]) => reduce::cumulative_sum(x, *axis),
        (Op::ScatterAdd(axis), [x, indices, updates]) => {
            linear::scatter_add(x, *axis, indices, updates)
        }
        (Op::Fold { window, .. }, [taps]) => linear::fold(taps, window, shape)?,
        (Op::MatMul(_), [a, b, addend @ ..]) => linear::matmul(a, b, addend.first(), shape),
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
