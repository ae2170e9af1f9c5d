//! `whaam inspect`.

use std::io::{self, Write};

use indicatif::HumanCount;
use serde_json::{Value, json};
use whaam::internal::Diagnosis;
use whaam::internal::ir::ensure;
use whaam::{Dimension, Model, Parameter, Result, TensorInfo};

use crate::arguments::Inspect;
use crate::output;

pub(crate) fn trainable_count(parameters: &[Parameter]) -> usize {
    let parameters = parameters.iter().filter(|parameter| parameter.trainable);
    parameters.map(|parameter| parameter.shape.iter().product::<usize>()).sum()
}

pub(crate) fn inspect(arguments: &Inspect, json: bool) -> Result<()> {
    let (model, repairs) = Model::load(&arguments.model)?.repaired(arguments.repair)?;
    // A valid model is worth describing even if it cannot run.
    let survey = model.survey()?;
    match json {
        true => output::print(as_json(&model, &survey, &repairs))?,
        false => output::write_result(|out| {
            write_text(out, &model).and(write_survey(out, &survey, &repairs))
        })?,
    }
    let (path, reasons) = (arguments.model.display(), survey.unsupported.join("; "));
    ensure!(reasons.is_empty(), Unsupported, "{path}: {reasons}");
    Ok(())
}

fn write_survey(out: &mut dyn Write, survey: &Diagnosis, repairs: &[String]) -> io::Result<()> {
    let sections: [(_, &[_]); _] = [
        ("Repairs", repairs),
        ("Gradients stop at", &survey.gradient_stops),
        ("No gradient reaches", &survey.unreached),
        ("Unsupported", &survey.unsupported),
    ];
    sections
        .iter()
        .filter(|section| !section.1.is_empty())
        .try_for_each(|(heading, lines)| writeln!(out, "{heading}\n  {}", lines.join("\n  ")))
}

fn as_json(model: &Model, survey: &Diagnosis, repairs: &[String]) -> Value {
    let parameters = model.stored_parameters();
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
        "repairs": repairs,
        "parameters": parameters.iter().map(parameter).collect::<Vec<_>>(),
        "trainable_count": trainable_count(&parameters),
        "gradient_stops": survey.gradient_stops,
        "unreached": survey.unreached,
        "unsupported": survey.unsupported,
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
    let parameters = model.stored_parameters();
    writeln!(
        out,
        "Parameters ({} trainable values)",
        HumanCount(trainable_count(&parameters) as u64)
    )?;
    let width = parameters
        .iter()
        .map(|parameter| parameter.name.chars().count())
        .max()
        .unwrap_or(0)
        .min(80);
    for Parameter { name, origin, dtype, shape, trainable, reason, .. } in parameters {
        let origin = origin
            .filter(|own| *own != name)
            .map(|own| format!("; from {own}"))
            .unwrap_or_default();
        let verdict = if trainable { "trains" } else { "fixed" };
        writeln!(
            out,
            "  {name:width$}  {:26}  {verdict}: {reason}{origin}",
            format!("{dtype}{shape:?}")
        )?;
    }
    Ok(())
}
