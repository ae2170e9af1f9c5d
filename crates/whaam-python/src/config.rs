//! Reads the package's dataclasses by their attributes.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use whaam::{
    Adam, AdamW, BinaryCrossEntropy, CrossEntropy, Data, Loss, MSE, Optimizer, Options, SGD,
};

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
    let options =
        options.accumulate(field(object, "accumulate")?).recompute(field(object, "recompute")?);
    let options =
        field::<Option<f64>>(object, "clip_norm")?.into_iter().fold(options, Options::clip_norm);
    let options = field::<Option<usize>>(object, "memory_limit")?
        .into_iter()
        .fold(options, Options::memory_limit);
    if let Ok(enabled) = field(object, "passes") {
        return Ok(options.optional_passes(enabled));
    }
    let passes: BTreeMap<String, bool> = field(object, "passes")?;
    Ok(passes.into_iter().fold(options, |options, (name, enabled)| options.pass(name, enabled)))
}

pub(crate) fn loss(object: &Bound<'_, PyAny>) -> PyResult<Loss> {
    if let Ok(tensor) = object.extract::<String>() {
        return Ok(tensor.as_str().into());
    }
    let (output, labels): (String, String) = (field(object, "output")?, field(object, "labels")?);
    Ok(match field::<String>(object, "_kind")?.as_str() {
        "MSE" => MSE::new(output).labels(labels).into(),
        "BinaryCrossEntropy" => BinaryCrossEntropy::new(output).labels(labels).into(),
        _ => {
            let loss = CrossEntropy::new(output).labels(labels).axis(field(object, "axis")?);
            let loss = loss.label_smoothing(field(object, "label_smoothing")?);
            field::<Option<Vec<f64>>>(object, "weight")?
                .into_iter()
                .fold(loss, CrossEntropy::weight)
                .into()
        }
    })
}

pub(crate) fn optimizer(object: &Bound<'_, PyAny>) -> PyResult<Optimizer> {
    let (lr, decay) = (field(object, "lr")?, field(object, "weight_decay")?);
    let kind: String = field(object, "_kind")?;
    if kind == "SGD" {
        let sgd = SGD::new().lr(lr).weight_decay(decay).momentum(field(object, "momentum")?);
        return Ok(sgd
            .dampening(field(object, "dampening")?)
            .nesterov(field(object, "nesterov")?)
            .into());
    }
    let (betas, eps) = (field::<[f64; 2]>(object, "betas")?.into(), field(object, "eps")?);
    Ok(match kind.as_str() {
        "Adam" => Adam::new().lr(lr).weight_decay(decay).betas(betas).eps(eps).into(),
        _ => AdamW::new().lr(lr).weight_decay(decay).betas(betas).eps(eps).into(),
    })
}

/// Takes a list of arrays or a `whaam.Data`.
pub(crate) fn data(object: &Bound<'_, PyAny>) -> PyResult<Data> {
    if let Ok(inputs) = object.extract::<Vec<Input>>() {
        let owned = |input: &Input| {
            let (name, view) = input.view()?;
            Ok((name.to_string(), whaam::Tensor(view.0.to_tensor()?)))
        };
        let tensors = crate::error::compute(object.py(), || {
            inputs.iter().map(owned).collect::<whaam::Result<Vec<_>>>()
        })?;
        return Ok(Data::from_tensors(tensors));
    }
    let data = Data::from_path(field::<PathBuf>(object, "path")?);
    let labels = field(object, "label").map(|label| vec![label]).or_else(|_| {
        field::<Option<Vec<String>>>(object, "label").map(Option::unwrap_or_default)
    })?;
    let data = labels.into_iter().fold(data, Data::label);
    let data =
        field::<Option<Vec<String>>>(object, "columns")?.into_iter().fold(data, Data::columns);
    Ok(field::<Option<String>>(object, "encoding")?.into_iter().fold(data, Data::encoding))
}
