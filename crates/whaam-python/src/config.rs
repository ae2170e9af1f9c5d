//! Reads the package's dataclasses by their attributes.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use whaam::{Data, LoRA, Loss, LossArgument, Optimizer, Options, Schedule, Value};

use crate::builder::Builder;
use crate::error::compute;
use crate::tensor::Input;

pub(crate) fn field<'py, T: FromPyObjectOwned<'py>>(
    object: &Bound<'py, PyAny>,
    name: &str,
) -> PyResult<T> {
    let value = object.getattr(name)?;
    value.extract().map_err(|_| PyTypeError::new_err(format!("{name} cannot be {value:?}")))
}

fn named<T: FromStr<Err = whaam::Error>>(object: &Bound<'_, PyAny>, name: &str) -> PyResult<T> {
    field::<String>(object, name)?.parse().map_err(|error| crate::error::raise(object.py(), &error))
}

pub(crate) fn options(object: &Bound<'_, PyAny>) -> PyResult<Options> {
    let options = Options::new()
        .device(named(object, "device")?)
        .precision(named(object, "precision")?)
        .seed(field(object, "seed")?);
    crate::error::warn(object.py(), options.warnings())?;
    let ops = field::<Vec<Bound<'_, PyAny>>>(object, "ops")?.into_iter().map(crate::custom::op);
    let options = ops.collect::<PyResult<Vec<_>>>()?.into_iter().fold(options, Options::op);
    let options =
        field::<Option<usize>>(object, "threads")?.into_iter().fold(options, Options::threads);
    let options = field::<Option<Vec<String>>>(object, "outputs")?
        .into_iter()
        .fold(options, Options::outputs);
    let options = field::<Option<usize>>(object, "memory_limit")?
        .into_iter()
        .fold(options, Options::memory_limit);
    if let Ok(enabled) = field(object, "passes") {
        return Ok(options.optional_passes(enabled));
    }
    let passes: BTreeMap<String, bool> = field(object, "passes")?;
    Ok(passes.into_iter().fold(options, |options, (name, enabled)| options.pass(name, enabled)))
}

fn owned(py: Python<'_>, inputs: &[Input]) -> PyResult<Vec<(String, whaam::Tensor)>> {
    let own = |input: &Input| {
        let (name, view) = input.view()?;
        Ok((name.to_string(), whaam::Tensor(view.0.to_tensor()?)))
    };
    compute(py, || inputs.iter().map(own).collect())
}

fn lora(object: &Bound<'_, PyAny>) -> PyResult<LoRA> {
    let lora = field::<Option<f64>>(object, "alpha")?
        .into_iter()
        .fold(LoRA::new(field(object, "rank")?), LoRA::alpha);
    Ok(field::<Vec<String>>(object, "_patterns")?.into_iter().fold(lora, LoRA::target))
}

fn schedule(object: &Bound<'_, PyAny>) -> PyResult<Schedule> {
    let name: String = field(object, "_kind")?;
    let schedule = Schedule::from_name(&name, field(object, "every")?, field(object, "gamma")?)
        .map_err(|error| crate::error::raise(object.py(), &error))?
        .warmup(field(object, "warmup")?);
    Ok(match field(object, "steps")? {
        Some(steps) => schedule.steps(steps),
        None => schedule,
    })
}

/// Adds the options that only a trainer has.
pub(crate) fn training(object: &Bound<'_, PyAny>, options: Options) -> PyResult<Options> {
    let nested = |name| field::<Option<Bound<'_, PyAny>>>(object, name);
    let options =
        options.accumulate(field(object, "accumulate")?).recompute(field(object, "recompute")?);
    let options = options.repair(named(object, "repair")?).batch_norm(named(object, "batch_norm")?);
    let distributed =
        field::<Option<String>>(object, "distributed")?.map(|_| named(object, "distributed"));
    let options = distributed.transpose()?.into_iter().fold(options, Options::distributed);
    let options =
        field::<Option<f64>>(object, "clip_norm")?.into_iter().fold(options, Options::clip_norm);
    let options = field::<Vec<String>>(object, "train")?.into_iter().fold(options, Options::train);
    let options =
        field::<Vec<String>>(object, "freeze")?.into_iter().fold(options, Options::freeze);
    let options =
        nested("lora")?.as_ref().map(lora).transpose()?.into_iter().fold(options, Options::lora);
    let options = nested("schedule")?
        .as_ref()
        .map(schedule)
        .transpose()?
        .into_iter()
        .fold(options, Options::schedule);
    let fixed = owned(object.py(), &field::<Vec<Input>>(object, "fixed")?)?;
    Ok(fixed.into_iter().fold(options, |options, (name, value)| options.fixed(name, value)))
}

/// Takes a name, a loss object, or a builder with the name of its result.
pub(crate) fn loss(object: &Bound<'_, PyAny>) -> PyResult<Loss> {
    if let Ok(tensor) = object.extract::<String>() {
        return Ok(tensor.as_str().into());
    }
    if let Ok((builder, result)) = object.extract::<(PyRef<'_, Builder>, String)>() {
        return Ok(builder.0.clone().finish(&Value::named(result)));
    }
    let (output, labels): (String, String) = field(object, "_operands")?;
    let name: String = field(object, "_kind")?;
    let mut loss = Loss::from_name(&name, output)
        .map_err(|error| crate::error::raise(object.py(), &error))?
        .labels(labels);
    for (name, argument) in loss.arguments_mut() {
        match argument {
            LossArgument::Axis(value) => *value = field(object, name)?,
            LossArgument::Class(value) => *value = field(object, name)?,
            LossArgument::Number(value) => *value = field(object, name)?,
            LossArgument::Numbers(value) => *value = field(object, name)?,
            LossArgument::Input(value) => *value = field(object, name)?,
            _ => return Err(PyTypeError::new_err(format!("{name} cannot be set from Python"))),
        }
    }
    Ok(loss)
}

pub(crate) fn optimizer(object: &Bound<'_, PyAny>) -> PyResult<Optimizer> {
    type Arguments = Vec<(String, f64)>;

    let name: String = field(object, "_kind")?;
    let defaults =
        Optimizer::from_name(&name).map_err(|error| crate::error::raise(object.py(), &error))?;
    let with_arguments = |arguments: Arguments| {
        let mut optimizer = defaults.clone();
        for (name, value) in arguments {
            optimizer = optimizer.argument(name, value);
        }
        optimizer
    };

    let groups: Vec<(String, Arguments)> = object.call_method0("_group_arguments")?.extract()?;
    let mut optimizer = with_arguments(object.call_method0("_arguments")?.extract()?);
    for (pattern, arguments) in groups {
        optimizer = optimizer.group(pattern, with_arguments(arguments));
    }
    Ok(optimizer)
}

/// Takes a list of arrays or a `whaam.Data`.
pub(crate) fn data(object: &Bound<'_, PyAny>) -> PyResult<Data> {
    if let Ok(inputs) = object.extract::<Vec<Input>>() {
        return Ok(Data::from_tensors(owned(object.py(), &inputs)?));
    }
    let data = Data::from_path(field::<PathBuf>(object, "path")?);
    let labels = field(object, "label").map(|label| vec![label]).or_else(|_| {
        field::<Option<Vec<String>>>(object, "label").map(Option::unwrap_or_default)
    })?;
    let data = labels.into_iter().fold(data, Data::label);
    let data =
        field::<Option<Vec<String>>>(object, "columns")?.into_iter().fold(data, Data::columns);
    let data =
        field::<Option<PathBuf>>(object, "tokenizer")?.into_iter().fold(data, Data::tokenizer);
    let data =
        field::<Option<usize>>(object, "max_length")?.into_iter().fold(data, Data::max_length);
    let data =
        field::<Option<PathBuf>>(object, "preprocess")?.into_iter().fold(data, Data::preprocess);
    let data = data.flip(field(object, "flip")?).crop(field(object, "crop")?);
    Ok(field::<Option<String>>(object, "encoding")?.into_iter().fold(data, Data::encoding))
}
