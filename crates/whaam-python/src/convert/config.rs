//! Reads the package's dataclasses by their attributes, and makes the crate's types from them.

use std::collections::HashMap;
use std::path::PathBuf;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use whaam::{Data, LoRA, Loss, LossArgument, Optimizer, Options, Schedule};

use crate::convert::error::{compute, raise, warn};
use crate::convert::tensor::{Input, copies};
use crate::training::builder::{BuilderValue, CustomLoss};

/// The attribute called `name`. The package turns the `TypeError` into its own error.
pub(crate) fn field<'py, T: FromPyObjectOwned<'py>>(
    object: &Bound<'py, PyAny>,
    name: &str,
) -> PyResult<T> {
    let value = object.getattr(name)?;
    value.extract().map_err(|_| PyTypeError::new_err(format!("{name} cannot be {value:?}")))
}

/// Takes an `Options` of `_options.py`: JSON, and beside it what JSON cannot hold.
pub(crate) fn options(object: &Bound<'_, PyAny>) -> PyResult<Options> {
    let py = object.py();
    let json: String = field(object, "json")?;
    let mut options = Options::from_json(&json).map_err(|error| raise(py, &error))?;
    warn(py, options.warnings())?;

    for op in field::<Vec<Bound<'_, PyAny>>>(object, "ops")? {
        options = options.op(crate::convert::custom::op(op)?);
    }
    if let Some(given) = field::<Option<Bound<'_, PyAny>>>(object, "lora")? {
        options = options.lora(lora(&given)?);
    }
    if let Some(given) = field::<Option<Bound<'_, PyAny>>>(object, "schedule")? {
        options = options.schedule(schedule(&given)?);
    }
    let fixed: Vec<Input> = field(object, "fixed")?;
    for (name, value) in compute(py, || copies(&fixed))? {
        options = options.fixed(name, value);
    }
    Ok(options)
}

fn lora(object: &Bound<'_, PyAny>) -> PyResult<LoRA> {
    let mut lora = LoRA::new(field(object, "rank")?);
    if let Some(alpha) = field(object, "alpha")? {
        lora = lora.alpha(alpha);
    }
    for pattern in field::<Vec<String>>(object, "_patterns")? {
        lora = lora.target(pattern);
    }
    Ok(lora)
}

fn schedule(object: &Bound<'_, PyAny>) -> PyResult<Schedule> {
    let name: String = field(object, "_kind")?;
    let schedule = Schedule::from_name(&name, field(object, "every")?, field(object, "gamma")?)
        .map_err(|error| raise(object.py(), &error))?
        .warmup(field(object, "warmup")?);
    Ok(match field(object, "steps")? {
        Some(steps) => schedule.steps(steps),
        None => schedule,
    })
}

/// A loss's output or its labels: a tensor's name, or a value of a builder.
#[derive(FromPyObject)]
enum Operand<'py> {
    Name(String),
    Value(PyRef<'py, BuilderValue>),
}

impl From<Operand<'_>> for String {
    fn from(operand: Operand<'_>) -> Self {
        match operand {
            Operand::Name(name) => name,
            Operand::Value(value) => Self::from(&value.0),
        }
    }
}

/// Takes a name, a loss object, or a recorded custom loss.
pub(crate) fn loss(object: &Bound<'_, PyAny>) -> PyResult<Loss> {
    if let Ok(tensor) = object.extract::<String>() {
        return Ok(tensor.as_str().into());
    }
    if let Ok(custom) = object.extract::<PyRef<'_, CustomLoss>>() {
        return Ok(custom.0.clone());
    }
    let (output, labels): (Operand<'_>, Operand<'_>) = field(object, "_operands")?;
    let name: String = field(object, "_kind")?;
    let mut loss =
        Loss::from_name(&name, output).map_err(|error| raise(object.py(), &error))?.labels(labels);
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
    let defaults = Optimizer::from_name(&name).map_err(|error| raise(object.py(), &error))?;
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

/// The examples of a `Data`, as `_data.py` hands them over.
#[derive(FromPyObject)]
enum Source {
    Path(PathBuf),
    Rows {
        #[pyo3(attribute("json_rows"))]
        rows: Vec<String>,
        class_names: HashMap<String, Vec<String>>,
    },
    Arrays(Vec<Input>),
}

#[derive(FromPyObject)]
enum Names {
    One(String),
    Many(Vec<String>),
}

/// Takes a `PreparedData` of `_data.py`.
pub(crate) fn data(prepared: &Bound<'_, PyAny>) -> PyResult<Data> {
    let py = prepared.py();
    let mut data = match field(prepared, "source")? {
        Source::Path(path) => Data::from_path(path),
        Source::Rows { rows, class_names } => {
            compute(py, || Data::from_json_rows_with_classes(rows, class_names))?
        }
        Source::Arrays(arrays) => Data::from_tensors(compute(py, || copies(&arrays))?),
    };

    let reading = &prepared.getattr("reading")?;
    let labels = match field(reading, "label")? {
        Some(Names::One(name)) => vec![name],
        Some(Names::Many(names)) => names,
        None => Vec::new(),
    };
    for name in labels {
        data = data.label(name);
    }
    if let Some(names) = field::<Option<Vec<String>>>(reading, "columns")? {
        data = data.columns(names);
    }
    if let Some(name) = field::<Option<String>>(reading, "encoding")? {
        data = data.encoding(name);
    }
    if let Some(path) = field::<Option<PathBuf>>(reading, "tokenizer")? {
        data = data.tokenizer(path);
    }
    if let Some(tokens) = field(reading, "max_length")? {
        data = data.max_length(tokens);
    }
    if let Some(path) = field::<Option<PathBuf>>(reading, "preprocess")? {
        data = data.preprocess(path);
    }
    Ok(data.flip(field(reading, "flip")?).crop(field(reading, "crop")?))
}
