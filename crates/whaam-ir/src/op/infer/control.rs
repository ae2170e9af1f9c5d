//! The type rules of the ops that hold regions: branches, loops and fused groups.

use super::expect_type;
use crate::{DType, Dim, Graph, Op, Region, Result, TensorType, bail, ensure};

pub(super) fn infer(
    op: &Op,
    inputs: &[&TensorType],
    regions: &[Region],
) -> Result<Vec<TensorType>> {
    match (op, inputs, regions) {
        (Op::Fused, _, [body]) => call(body, inputs),
        (Op::If, [condition, captures @ ..], [then, otherwise]) => {
            expect_type(condition, &TensorType::new(DType::Bool, []))?;
            branch(then, otherwise, captures)
        }
        (&Op::Loop { count, carried } | &Op::While { count, carried }, _, [body]) => {
            repeat(body, count, carried, inputs)
        }
        _ => bail!(Model, "{} has the wrong number of inputs or regions", op.name()),
    }
}

/// The output types of `region` when it is called with `arguments`.
fn call(region: &Graph, arguments: &[&TensorType]) -> Result<Vec<TensorType>> {
    ensure!(region.inputs.len() == arguments.len(), Model, "a region has the wrong input count");
    for (&input, argument) in region.inputs.iter().zip(arguments) {
        expect_type(argument, region.ty(input))?;
    }
    Ok(region.outputs.iter().map(|&output| region.ty(output).clone()).collect())
}

fn branch(then: &Graph, otherwise: &Graph, captures: &[&TensorType]) -> Result<Vec<TensorType>> {
    let outputs = call(then, captures)?;
    let others = call(otherwise, captures)?;
    ensure!(outputs.len() == others.len(), Model, "the branches' output counts differ");
    for (output, other) in outputs.iter().zip(&others) {
        // ONNX allows this, so it is not the model's fault.
        if expect_type(other, output).is_err() {
            bail!(Unsupported, "branches that give {output} and {other} are not supported");
        }
    }
    Ok(outputs)
}

fn repeat(
    body: &Graph,
    count: Dim,
    carried: usize,
    inputs: &[&TensorType],
) -> Result<Vec<TensorType>> {
    let iteration = TensorType::new(DType::I64, []);
    let mut outputs = call(body, &[&[&iteration], inputs].concat())?;
    ensure!(carried <= inputs.len().min(outputs.len()), Model, "too few carried values");

    let (next_values, stacks) = outputs.split_at_mut(carried);
    for (next, &first) in next_values.iter_mut().zip(inputs) {
        expect_type(next, first)?;
        // The two may be spelled with different symbols. The result keeps those from outside.
        next.clone_from(first);
    }
    for stack in stacks {
        stack.shape.insert(0, count);
    }
    Ok(outputs)
}
