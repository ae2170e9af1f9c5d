//! `whaam inspect`.

use std::io::{self, Write};

use indicatif::HumanCount;
use serde_json::{Value, json};
use whaam::{Dimension, ErrorKind, Model, Parameter, Result, TensorInfo};

use crate::arguments::Inspect;
use crate::output;

pub(crate) fn trainable_count(model: &Model) -> usize {
    let parameters = model.parameters().into_iter().filter(|parameter| parameter.trainable);
    parameters.map(|parameter| parameter.shape.iter().product::<usize>()).sum()
}

pub(crate) fn inspect(arguments: &Inspect, json: bool) -> Result<()> {
    let model = Model::load(&arguments.model)?;
    let outputs = model.output_names();
    // A valid model is worth describing even if it cannot run.
    let unsupported = match model.import(&outputs) {
        Err(error) if error.kind() != ErrorKind::Unsupported => return Err(error),
        result => result.err(),
    };
    match json {
        true => output::print(as_json(&model, unsupported.as_ref().map(ToString::to_string)))?,
        false => output::write_result(|out| write_text(out, &model))?,
    }
    unsupported.map_or(Ok(()), Err)
}

fn as_json(model: &Model, unsupported: Option<String>) -> Value {
    let dimension = |dimension: &Dimension| match dimension {
        Dimension::Fixed(len) => json!(len),
        Dimension::Named(name) => json!(name),
        _ => Value::Null,
    };
    let tensor = |info: &TensorInfo| {
        let shape =
            info.shape.as_ref().map(|shape| shape.iter().map(dimension).collect::<Vec<_>>());
        json!({"name": info.name, "dtype": info.dtype.map(|dtype| dtype.name()), "shape": shape})
    };
    let parameter = |p: &Parameter| json!({"name": p.name, "origin": p.origin, "dtype": p.dtype.name(), "shape": p.shape, "trainable": p.trainable, "reason": p.reason});
    json!({
        "opset": model.document().opset(),
        "inputs": model.inputs().iter().map(tensor).collect::<Vec<_>>(),
        "outputs": model.outputs().iter().map(tensor).collect::<Vec<_>>(),
        "ops": model.document().op_counts(),
        "classes": model.classes(),
        "parameters": model.parameters().iter().map(parameter).collect::<Vec<_>>(),
        "trainable_count": trainable_count(model),
        "unsupported": Vec::from_iter(unsupported),
    })
}

fn write_text(out: &mut dyn Write, model: &Model) -> io::Result<()> {
    for (heading, tensors) in [("Inputs", model.inputs()), ("Outputs", model.outputs())] {
        writeln!(out, "{heading}")?;
        for TensorInfo { name, dtype, shape, .. } in tensors {
            let axes = shape.map_or("...".into(), |shape| {
                shape.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
            });
            writeln!(
                out,
                "  {name}  {}[{axes}]",
                dtype.map_or("unsupported", |dtype| dtype.name())
            )?;
        }
    }
    if let Some(classes) = model.classes() {
        writeln!(out, "Classes\n  {}", classes.join(", "))?;
    }
    let ops: Vec<_> =
        model.document().op_counts().iter().map(|(op, count)| format!("{op} {count}")).collect();
    let opset =
        model.document().opset().map(|opset| format!(" (opset {opset})")).unwrap_or_default();
    writeln!(out, "Ops{opset}\n  {}", ops.join(", "))?;
    writeln!(out, "Parameters ({} trainable values)", HumanCount(trainable_count(model) as u64))?;
    let parameters = model.parameters();
    let width = parameters
        .iter()
        .map(|parameter| parameter.name.chars().count())
        .max()
        .unwrap_or(0)
        .min(80);
    for Parameter { name, dtype, shape, trainable, reason, .. } in parameters {
        let verdict = if trainable { "trains" } else { "fixed" };
        writeln!(out, "  {name:width$}  {:26}  {verdict}: {reason}", format!("{dtype}{shape:?}"))?;
    }
    Ok(())
}
