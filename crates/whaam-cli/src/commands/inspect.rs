//! `whaam inspect`: a model's inputs, outputs and ops, and what would train.

use std::io::{self, Write};

use indicatif::HumanCount;
use serde_json::{Value, json};
use whaam::{
    DType, Error, ErrorKind, InnerTensor, Inspection, Model, Parameter, Result, TensorInfo,
};

use crate::arguments::Inspect;
use crate::commands::Format;
use crate::output;

/// One very long name should not push all other lines to the right.
const WIDEST_NAME_COLUMN: usize = 80;

pub(super) fn inspect(arguments: &Inspect, format: Format) -> Result<()> {
    let model = Model::load(&arguments.model)?;
    let inspection = model.inspect(arguments.repair)?;
    let inner = arguments.tensors.then(|| model.inner_tensors());
    match format {
        Format::Text => {
            let mut text = Vec::new();
            write_text(&mut text, &model, &inspection).map_err(output::cannot_write)?;
            if let Some(inner) = &inner {
                let lines: Vec<_> = inner.iter().map(inner_line).collect();
                write_section(&mut text, "Inner tensors", &lines).map_err(output::cannot_write)?;
            }
            output::print(String::from_utf8_lossy(&text).trim_end())?;
        }
        Format::Json => {
            let mut object = to_json(&model, &inspection);
            if let Some(inner) = &inner {
                object["tensors"] = inner.iter().map(inner_json).collect();
            }
            output::print(object)?;
        }
    }

    // A valid model is worth describing even if it cannot run, but the status must say so.
    if inspection.unsupported.is_empty() {
        return Ok(());
    }
    let message = format!("{}: {}", arguments.model.display(), inspection.unsupported.join("; "));
    Err(Error::new(ErrorKind::Unsupported, message))
}

fn to_json(model: &Model, inspection: &Inspection) -> Value {
    json!({
        "opset": inspection.opset,
        "inputs": model.inputs().iter().map(TensorInfo::to_json).collect::<Value>(),
        "outputs": model.outputs().iter().map(TensorInfo::to_json).collect::<Value>(),
        "ops": inspection.ops,
        "classes": model.classes(),
        "probabilities": inspection.probabilities,
        "repairs": inspection.repairs,
        "parameters": inspection.parameters.iter().map(Parameter::to_json).collect::<Value>(),
        "trainable_count": inspection.trainable_count,
        "gradient_stops": inspection.gradient_stops,
        "unreached": inspection.unreached,
        "unsupported": inspection.unsupported,
    })
}

fn inner_json(tensor: &InnerTensor) -> Value {
    let mut object = tensor.info.to_json();
    object["op"] = json!(tensor.op);
    object
}

fn write_text(out: &mut dyn Write, model: &Model, inspection: &Inspection) -> io::Result<()> {
    write_tensors(out, "Inputs", &model.inputs())?;
    write_tensors(out, "Outputs", &model.outputs())?;
    write_section(out, "Probabilities", &inspection.probabilities)?;
    if let Some(classes) = model.classes() {
        writeln!(out, "Classes\n  {}", classes.join(", "))?;
    }

    let opset = inspection.opset.map(|opset| format!(" (opset {opset})")).unwrap_or_default();
    let ops: Vec<_> = inspection.ops.iter().map(|(op, count)| format!("{op} {count}")).collect();
    writeln!(out, "Ops{opset}\n  {}", ops.join(", "))?;

    write_parameters(out, inspection)?;
    write_section(out, "Repairs", &inspection.repairs)?;
    write_section(out, "Gradients stop at", &inspection.gradient_stops)?;
    write_section(out, "No gradient reaches", &inspection.unreached)?;
    write_section(out, "Unsupported", &inspection.unsupported)
}

fn write_tensors(out: &mut dyn Write, heading: &str, tensors: &[TensorInfo]) -> io::Result<()> {
    writeln!(out, "{heading}")?;
    for tensor in tensors {
        writeln!(out, "  {}  {}", tensor.name, type_text(tensor))?;
    }
    Ok(())
}

fn inner_line(tensor: &InnerTensor) -> String {
    let InnerTensor { info, op, .. } = tensor;
    let ty = if info.dtype.is_some() { type_text(info) } else { "?".into() };
    format!("{}  {ty}  from {op}", info.name)
}

fn type_text(tensor: &TensorInfo) -> String {
    let dtype = tensor.dtype.map_or("unsupported", DType::name);
    let axes = match &tensor.shape {
        Some(shape) => shape.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "),
        None => "...".into(),
    };
    format!("{dtype}[{axes}]")
}

fn write_parameters(out: &mut dyn Write, inspection: &Inspection) -> io::Result<()> {
    let count = HumanCount(inspection.trainable_count as u64);
    writeln!(out, "Parameters ({count} trainable values)")?;

    let name_lengths = inspection.parameters.iter().map(|parameter| parameter.name.chars().count());
    let width = name_lengths.max().unwrap_or(0).min(WIDEST_NAME_COLUMN);
    for Parameter { name, origin, dtype, shape, trainable, reason, .. } in &inspection.parameters {
        let ty = format!("{dtype}{shape:?}");
        let verdict = if *trainable { "trains" } else { "fixed" };
        write!(out, "  {name:width$}  {ty:26}  {verdict}: {reason}")?;
        if let Some(origin) = origin
            && origin != name
        {
            write!(out, "; from {origin}")?;
        }
        writeln!(out)?;
    }
    Ok(())
}

/// Writes nothing if there are no `lines`.
fn write_section(out: &mut dyn Write, heading: &str, lines: &[String]) -> io::Result<()> {
    if lines.is_empty() {
        return Ok(());
    }
    writeln!(out, "{heading}\n  {}", lines.join("\n  "))
}
