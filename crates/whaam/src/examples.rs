//! A data set in memory, checked against a model.

use std::collections::{BTreeSet, HashMap};

use whaam_data::Array;
use whaam_ir::{DType, Dim, Port, Tensor, TensorType, bail, ensure, error};

use crate::labels::LossName;
use crate::model::{CLASSES_KEY, COLUMNS_KEY};
use crate::{Error, Model, Result};

/// A data set in memory, with one example in each row of each array.
#[derive(Clone, Debug, Default)]
pub struct Examples {
    /// What errors call it.
    pub(crate) place: String,
    /// The model's inputs, in its order and types.
    pub inputs: Vec<(String, Tensor)>,
    pub(crate) labels: Option<Array>,
    /// For a table, the line of each example.
    pub(crate) lines: Option<Vec<usize>>,
    /// For a table, the columns that feed the model.
    pub columns: Option<Vec<String>>,
}

/// The rows of `tensor` at `positions`.
pub(crate) fn select_rows(tensor: &Tensor, positions: &[usize]) -> Result<Tensor> {
    let mut rows =
        Tensor::zeros(tensor.dtype(), &[&[positions.len()], &tensor.shape()[1..]].concat())?;
    let row_bytes = tensor.bytes().len() / tensor.shape()[0].max(1);
    for (row, position) in rows.bytes_mut()?.chunks_exact_mut(row_bytes.max(1)).zip(positions) {
        row.copy_from_slice(&tensor.bytes()[position * row_bytes..][..row_bytes]);
    }
    Ok(rows)
}

/// The first element for which `is_bad` holds, a part at a time to spare memory.
fn find_element(
    tensor: &Tensor,
    is_bad: impl Fn(usize, f64) -> bool,
) -> Result<Option<(usize, f64)>> {
    const PART: usize = 1 << 16;
    let size = tensor.dtype().size();
    for (part, bytes) in tensor.bytes().chunks(PART * size).enumerate() {
        let values =
            whaam_ir::TensorView::from_bytes(tensor.dtype(), &[bytes.len() / size], bytes)?
                .floats();
        if let Some(found) = (part * PART..).zip(values).find(|&(at, value)| is_bad(at, value)) {
            return Ok(Some(found));
        }
    }
    Ok(None)
}

impl Examples {
    /// The number of examples, which all arrays must agree on.
    pub fn count(&self) -> Result<usize> {
        let rows = |tensor: &Tensor| tensor.shape().first().copied().unwrap_or(0);
        let labels = self.labels.iter().map(|labels| match labels {
            Array::Numbers(tensor) => ("labels", rows(tensor)),
            Array::Text(names) => ("labels", names.len()),
        });
        let counts: Vec<_> = self
            .inputs
            .iter()
            .map(|(name, tensor)| (name.as_str(), rows(tensor)))
            .chain(labels)
            .collect();
        let (first, count) = counts.first().copied().unwrap_or_default();
        if let Some((other, found)) = counts.iter().find(|other| other.1 != count) {
            bail!(
                Data,
                "{}: '{first}' has {count} examples, but '{other}' has {found}",
                self.place
            );
        }
        ensure!(count > 0, Data, "{}: there are no examples", self.place);
        Ok(count)
    }

    /// The examples at `positions`.
    pub fn select(&self, positions: &[usize]) -> Result<Self> {
        let inputs = self
            .inputs
            .iter()
            .map(|(name, tensor)| Ok((name.clone(), select_rows(tensor, positions)?)));
        let labels = self.labels.as_ref().map(|labels| match labels {
            Array::Numbers(tensor) => select_rows(tensor, positions).map(Array::Numbers),
            Array::Text(names) => {
                Ok(Array::Text(positions.iter().map(|&at| names[at].clone()).collect()))
            }
        });
        Ok(Self {
            place: self.place.clone(),
            inputs: inputs.collect::<Result<_>>()?,
            labels: labels.transpose()?,
            lines: self.lines.as_ref().map(|lines| positions.iter().map(|&at| lines[at]).collect()),
            columns: self.columns.clone(),
        })
    }

    /// The loss that the labels call for on an output of type `output`.
    pub fn suited_loss(&self, output: &TensorType) -> Result<LossName> {
        let labels = self.labels.as_ref().ok_or_else(|| error!(Data, "there are no labels"));
        labels
            .and_then(|labels| LossName::suited_to(labels, output))
            .map_err(|error| error.within(&self.place))
    }

    /// Records the columns in `model`, and the sorted class names unless it has some.
    pub fn describe_in(&self, model: &mut Model) {
        self.columns.iter().for_each(|columns| model.set_names(COLUMNS_KEY, columns));
        if let (Some(Array::Text(labels)), None) = (&self.labels, model.classes()) {
            let classes: BTreeSet<_> = labels.iter().cloned().collect();
            model.set_names(CLASSES_KEY, &Vec::from_iter(classes));
        }
    }

    fn bad_example(&self, example: usize, why: std::fmt::Arguments<'_>) -> Error {
        match &self.lines {
            Some(lines) => error!(Data, "{}: line {}: {why}", self.place, lines[example]),
            None => error!(Data, "{}: example {example}: {why}", self.place),
        }
    }

    /// Fails, naming the example, at the first element of `tensor` for which `is_bad` holds.
    fn refuse(
        &self,
        name: &str,
        tensor: &Tensor,
        expected: &str,
        is_bad: impl Fn(usize, f64) -> bool,
    ) -> Result<()> {
        let row_len = tensor.shape().iter().skip(1).product::<usize>().max(1);
        match find_element(tensor, is_bad)? {
            Some((at, value)) => {
                Err(self.bad_example(at / row_len, format_args!("{name} {value} is {expected}")))
            }
            None => Ok(()),
        }
    }

    /// `tensor` as `dtype`, if that keeps every value but for the rounding of floats.
    fn converted(&self, name: &str, tensor: &Tensor, dtype: DType) -> Result<Tensor> {
        self.refuse(name, tensor, "not a number, and would make the loss NaN", |_, value| {
            value.is_nan()
        })?;
        if tensor.dtype() == dtype {
            return Ok(tensor.clone());
        }
        let result = tensor.view().cast(dtype)?;
        let kept = result.floats();
        let is_lost = |at: usize, value: f64| {
            if dtype.is_float() {
                kept[at].is_finite() != value.is_finite()
            } else {
                kept[at] != value
            }
        };
        self.refuse(name, tensor, &format!("not a value of {dtype}"), is_lost)?;
        Ok(result)
    }

    /// Gives each input the type of its port, and any axes of length 1 that it lacks.
    pub(crate) fn conformed(mut self, ports: &[Port]) -> Result<Self> {
        for (position, Port { name, ty, .. }) in ports.iter().enumerate() {
            let tensor = self.converted(
                &format!("in '{name}', the value"),
                &self.inputs[position].1,
                ty.dtype,
            )?;
            let mut shape = tensor.shape().to_vec();
            for axis in 1..ty.rank() {
                if shape.len() < ty.rank()
                    && axis <= shape.len()
                    && ty.shape[axis] == Dim::ONE
                    && shape.get(axis) != Some(&1)
                {
                    shape.insert(axis, 1);
                }
            }
            let mut rows = ty.shape.iter().zip(&shape).skip(1);
            let fits =
                shape.len() == ty.rank() && rows.all(|(dim, &len)| !dim.contradicts(len.into()));
            ensure!(
                fits,
                Data,
                "{}: input '{name}': expected {ty}, found shape {:?}",
                self.place,
                tensor.shape()
            );
            self.inputs[position].1 = tensor.reshaped(&shape)?;
        }
        Ok(self)
    }

    /// The labels as numbers of type `dtype`. Names become their positions in `classes`.
    /// With a `class_count`, each must be below it or be ignored.
    pub(crate) fn numeric_labels(
        &self,
        dtype: DType,
        classes: Option<&[String]>,
        class_count: Option<usize>,
    ) -> Result<Tensor> {
        let numbers = match self
            .labels
            .as_ref()
            .ok_or_else(|| error!(Data, "{}: there are no labels", self.place))?
        {
            Array::Numbers(tensor) => self.converted("label", tensor, dtype)?,
            Array::Text(names) => {
                let classes = classes.unwrap_or_default();
                let shown = || format!("{:?}", &classes[..classes.len().min(20)]);
                let (found, room) = (classes.len(), class_count.unwrap_or(0));
                ensure!(
                    found <= room,
                    Data,
                    "{}: the labels name {found} classes, {}, but the output and the loss have room for {room}",
                    self.place,
                    shown()
                );
                let positions: HashMap<_, _> = classes.iter().zip(0..).collect();
                let position = |(example, name): (usize, &String)| {
                    let unknown = || {
                        self.bad_example(
                            example,
                            format_args!(
                                "label '{name}' is none of the model's classes, {}",
                                shown()
                            ),
                        )
                    };
                    positions.get(name).copied().ok_or_else(unknown)
                };
                let positions =
                    names.iter().enumerate().map(position).collect::<Result<Vec<i128>>>()?;
                Tensor::from_integers(dtype, &[names.len()], positions)?
            }
        };
        if let Some(count) = class_count {
            let last = count as f64 - 1.0;
            let is_ignored =
                |label: f64| dtype.is_integer() && label == whaam_ir::IGNORED_LABEL as f64;
            let expected = format!("out of range; expected 0 to {last}");
            self.refuse("label", &numbers, &expected, |_, label| {
                !(0.0..=last).contains(&label) && !is_ignored(label)
            })?;
        }
        Ok(numbers)
    }
}
