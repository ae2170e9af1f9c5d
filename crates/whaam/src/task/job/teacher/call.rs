//! Calls a teacher on a model's own inputs, and compares what the two give.

use whaam_edit::{DecoderRole, Link, Tail};
use whaam_ir::error;
use whaam_train::Matching;

use crate::model::output::Output;
use crate::{Builder, Call, Dimension, Model, Result, TensorInfo, Value};

/// The values that [`compare_outputs`] has added.
pub(super) struct Comparison {
    /// What the model gives, as logits if it is matched as such.
    pub student: Value,
    pub teacher: Value,
    /// See [`Matching::divergences`].
    pub divergences: Value,
    /// The name of the teacher's tensor.
    pub teachers_output: String,
}

pub(super) fn compare_outputs(
    builder: &mut Builder,
    student: &Model,
    teacher: &Model,
    output: &Output,
    matching: Matching,
) -> Result<Comparison> {
    let teachers_output = counterpart(teacher, &output.name)?;
    let call = feed(builder, student, teacher).outputs([&teachers_output]);
    let mut target = builder.call_with(teacher, call)[&teachers_output].clone();
    let call = Call::new().outputs([&output.name]);
    let mut answer = builder.call_with(student, call)[&output.name].clone();

    let link = match matching {
        Matching::Softmax { .. } => Some(Link::Softmax),
        Matching::Sigmoid => Some(Link::Sigmoid),
        Matching::Squared | Matching::Absolute => None,
    };
    if let Some(link) = link {
        answer = builder.logits(&answer, link);
        target = builder.logits(&target, link);
    }
    let divergences = builder.divergences(&answer, &target, matching);
    Ok(Comparison { student: answer, teacher: target, divergences, teachers_output })
}

/// The teacher's tensor that stands for the model's `output`: its namesake, or else its usual one.
fn counterpart(teacher: &Model, output: &str) -> Result<String> {
    if teacher.output_names().iter().any(|name| name == output) {
        return Ok(Tail::read(&teacher.document, output).scores);
    }
    let mut computed = teacher.document.graph().node.iter().flat_map(|node| &node.output);
    if computed.any(|name| name == output) {
        return Ok(output.into());
    }
    let usual = teacher.default_output().map_err(|_| {
        error!(
            Options,
            "the teacher has the outputs {:?}, of which none is called '{output}' as the model's is",
            teacher.output_names()
        )
    })?;
    Ok(usual.name)
}

/// The call in which `teacher` gets what `student` gets: by name, or else if each has one input.
fn feed(builder: &mut Builder, student: &Model, teacher: &Model) -> Call {
    let students = student.inputs();
    let teachers = teacher.inputs();
    let mut call = Call::new();
    for input in &teachers {
        let TensorInfo { name, dtype: Some(dtype), shape: Some(shape), .. } = input else {
            continue;
        };
        let shared = match (&students[..], &teachers[..]) {
            ([only], [_]) => Some(only),
            _ => students.iter().find(|other| other.name == *name),
        };
        let Some(shared) = shared else { continue };
        let value = match DecoderRole::of(name, shape.len()) {
            // The teacher's layers may have other sizes, so it gets an empty KV cache of its own.
            Some(DecoderRole::Past) => {
                builder.input(&format!("{name} of the teacher"), *dtype, &renamed(shape))
            }
            _ => builder.input(&shared.name, *dtype, shape),
        };
        call = call.input(name, &value);
    }
    call
}

/// `shape` with names for its axes that no axis of the model has.
fn renamed(shape: &[Dimension]) -> Vec<Dimension> {
    let rename = |axis: &Dimension| match axis {
        Dimension::Named(name) => Dimension::Named(format!("teacher's {name}")),
        other => other.clone(),
    };
    shape.iter().map(rename).collect()
}
