//! Fits labels to a loss.

use std::collections::HashMap;

use whaam_data::{Array, BatchOptions, composed};
use whaam_ir::{DType, Dim, IGNORED_LABEL, Port, Tensor, TensorView, ensure};

use crate::Result;
use crate::data::examples::{Examples, scan};

/// The default name of the labels in a batch or an archive.
pub(crate) const LABELS: &str = "labels";

/// The input that takes a loss's labels.
#[derive(Clone)]
pub(crate) struct LabelInput {
    pub port: Port,
    /// How many values a label can take, if the loss is one for classes.
    pub class_count: Option<usize>,
    /// Whether they are the model's own tokens.
    pub are_tokens: bool,
}

impl LabelInput {
    /// `labels` in the type and rank of the input: `[n]` and `[n, 1]` stand for each other.
    pub fn conform(&self, labels: &TensorView<'_>) -> Result<Tensor> {
        let Port { name, ty, .. } = &self.port;
        let is_lossless =
            labels.dtype().is_plain() && (ty.dtype.is_float() || !labels.dtype().is_float());
        ensure!(
            is_lossless,
            Input,
            "input '{name}': expected class numbers, as {ty}, found {}",
            labels.ty()
        );
        let shape = match labels.shape() {
            [leading @ .., 1] if leading.len() == ty.rank() => leading.to_vec(),
            shape if shape.len() + 1 == ty.rank() && ty.shape.last() == Some(&Dim::ONE) => {
                [shape, &[1]].concat()
            }
            shape => shape.to_vec(),
        };
        labels.cast(ty.dtype)?.reshaped(&shape)
    }
}

/// A column of labels, all of which a loss can take.
pub(crate) struct Labels {
    port: Port,
    column: Array,
    /// The number of each class, if the labels are names.
    numbers: Option<HashMap<String, i128>>,
}

/// The class that each label names.
fn names(labels: &Tensor) -> Vec<String> {
    match labels.dtype() {
        DType::String => labels.texts().map(composed).collect(),
        _ => labels.floats().iter().map(ToString::to_string).collect(),
    }
}

/// The numbers that `classes` are called by, if all are.
pub(crate) fn as_numbers(classes: &[String]) -> Option<Vec<i64>> {
    classes
        .iter()
        .map(|name| name.parse().ok().filter(|number: &i64| number.to_string() == *name))
        .collect()
}

impl Labels {
    pub fn new(
        input: &LabelInput,
        column: Array,
        examples: &Examples,
        classes: Option<Vec<String>>,
    ) -> Result<Self> {
        let (place, dtype, classes) =
            (&examples.place, input.port.ty.dtype, classes.unwrap_or_default());
        ensure!(
            dtype.is_integer() || column.length(0)?.is_none(),
            Data,
            "{place}: the rows have different numbers of labels"
        );
        // Classes such as 3 and 5 are names, even where an array holds them as numbers.
        let are_renumbered =
            as_numbers(&classes).is_some_and(|own| !own.into_iter().eq(0..classes.len() as i64));
        let are_names =
            column.dtype() == DType::String || (are_renumbered && input.class_count.is_some());
        let (shown, found, room) = (
            format!("{:?}", &classes[..classes.len().min(20)]),
            classes.len(),
            input.class_count.unwrap_or(0),
        );
        ensure!(
            !are_names || found <= room,
            Data,
            "{place}: the labels name {found} classes, {shown}, but the output and the loss have room for {room}"
        );
        let numbers: Option<HashMap<_, _>> =
            are_names.then(|| classes.iter().map(|name| composed(name)).zip(0..).collect());
        scan(&column, |first, part| {
            let (mut bad, part) = (None, (first, &part));
            if let Some(numbers) = &numbers {
                let unknown =
                    names(part.1).into_iter().enumerate().find(|own| !numbers.contains_key(&own.1));
                bad = unknown.map(|(at, name)| {
                    (at, format!("label '{name}' is none of the model's classes, {shown}"))
                });
            } else {
                examples.check_values("label", part, dtype)?;
            }
            if let (None, Some(count)) = (&numbers, input.class_count) {
                let last = count as f64 - 1.0;
                let is_valid = |label: f64| {
                    (0.0..=last).contains(&label)
                        || (dtype.is_integer() && label == IGNORED_LABEL as f64)
                };
                let outside = part.1.floats().into_iter().enumerate().find(|own| !is_valid(own.1));
                bad = outside.map(|(at, label)| {
                    (at, format!("label {label} is out of range; expected 0 to {last}"))
                });
            }
            bad.map_or(Ok(()), |(at, why)| Err(examples.bad_element(part, at, why)))
        })?;
        Ok(Self { port: input.port.clone(), column, numbers })
    }

    pub fn take(&self, rows: &[usize], cut: BatchOptions) -> Result<(String, Tensor)> {
        let (labels, dtype) = (self.column.take(rows, cut)?, self.port.ty.dtype);
        let labels = match &self.numbers {
            Some(numbers) => Tensor::from_integers(
                dtype,
                labels.shape(),
                names(&labels).iter().map(|name| numbers[name]),
            )?,
            None => labels.view().cast(dtype)?,
        };
        Ok((self.port.name.clone(), labels))
    }
}
