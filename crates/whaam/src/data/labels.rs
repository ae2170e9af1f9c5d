//! Labels: what a data set's have in common, and how they become the numbers that a loss takes.

use std::collections::{BTreeSet, HashMap};

use whaam_data::{Array, BatchOptions, composed};
use whaam_ir::{DType, Dim, IGNORED_LABEL, Port, Tensor, TensorType, TensorView, ensure, error};

use crate::Result;
use crate::data::checks::{Chunk, for_each_chunk};
use crate::data::examples::Examples;
use crate::tensor::NamedTensor;

/// The default name of the labels in a batch or an archive.
pub(crate) const LABELS: &str = "labels";

/// More different labels than this are taken to be a mistake.
const MOST_CLASSES: usize = 1 << 20;
/// How many class names a message lists.
pub(crate) const SHOWN_CLASSES: usize = 20;

/// What all labels of a data set have in common. Tasks are chosen by it.
pub(crate) struct LabelSummary {
    pub shape: Vec<usize>,
    /// Whether all are 0 or 1, or else names, which a single logit can tell apart if they are two.
    pub are_binary: bool,
    /// Whether all are whole numbers or names.
    pub are_whole: bool,
    /// The different whole numbers, up to a limit.
    pub distinct: BTreeSet<i64>,
}

impl LabelSummary {
    pub fn of(examples: &Examples) -> Result<Self> {
        let labels = examples.labels.as_ref();
        let labels =
            labels.ok_or_else(|| error!(Data, "{}: there are no labels", examples.name))?;
        let mut summary = Self {
            shape: labels.shape(),
            are_binary: true,
            are_whole: true,
            distinct: BTreeSet::new(),
        };
        if labels.dtype() != DType::String {
            for_each_chunk(labels, &mut |chunk| {
                for label in chunk.values.floats() {
                    summary.add(label);
                }
                Ok(())
            })?;
        }
        Ok(summary)
    }

    fn add(&mut self, label: f64) {
        self.are_binary &= label == 0.0 || label == 1.0;
        self.are_whole &= label.fract() == 0.0;
        if self.are_whole && self.distinct.len() < MOST_CLASSES {
            self.distinct.insert(label as i64);
        }
    }

    /// How many labels each example has.
    pub fn per_example(&self) -> usize {
        self.shape.iter().skip(1).product()
    }

    /// How many labels stand beside each row of `output`, that is each vector along its last axis.
    pub fn per_row_of(&self, output: &TensorType) -> usize {
        let has_axis_for_rows = self.shape.len() >= output.rank().max(2);
        if has_axis_for_rows { self.shape[self.shape.len() - 1] } else { 1 }
    }

    /// Whether there is a label for each number in a row of `output`.
    pub fn are_as_wide_as(&self, output: &TensorType) -> bool {
        let width = if output.rank() >= 2 { output.shape[output.rank() - 1] } else { Dim::ONE };
        let per_row = self.per_row_of(output);
        width == per_row.into() || (per_row > 1 && width.known().is_none())
    }
}

impl Examples {
    /// The names among the labels, unless those are numbers. They are sorted: as numbers, if all are.
    pub fn class_names(&self) -> Result<Option<Vec<String>>> {
        let Some(labels) = self.labels.as_ref().filter(|labels| labels.dtype() == DType::String)
        else {
            return Ok(None);
        };
        let mut distinct = BTreeSet::new();
        for_each_chunk(labels, &mut |chunk| {
            distinct.extend(chunk.values.texts().map(composed));
            let data = &self.name;
            ensure!(
                distinct.len() <= MOST_CLASSES,
                Data,
                "{data}: there are over {MOST_CLASSES} different labels"
            );
            Ok(())
        })?;

        let mut names: Vec<String> = distinct.into_iter().collect();
        if names.iter().all(|name| name.parse::<i64>().is_ok()) {
            names.sort_by_key(|name| name.parse::<i64>().ok());
        }
        Ok(Some(names))
    }
}

/// The numbers that `classes` are called by, if each is a number in its plainest spelling.
pub(super) fn as_numbers(classes: &[String]) -> Option<Vec<i64>> {
    let number =
        |name: &String| name.parse().ok().filter(|parsed: &i64| parsed.to_string() == *name);
    classes.iter().map(number).collect()
}

/// The input that takes a loss's labels.
#[derive(Clone)]
pub(crate) struct LabelInput {
    pub port: Port,
    /// How many values a label can take, if the loss is one for classes.
    pub class_count: Option<usize>,
}

impl LabelInput {
    /// `labels` in the type and rank of the input: `[n]` and `[n, 1]` stand for each other.
    pub fn conform(&self, labels: &TensorView<'_>) -> Result<Tensor> {
        let Port { name, ty, .. } = &self.port;
        let would_truncate = labels.dtype().is_float() && !ty.dtype.is_float();
        ensure!(
            labels.dtype().is_plain() && !would_truncate,
            Input,
            "input '{name}': expected class numbers, as {ty}, found {}",
            labels.ty()
        );

        let mut shape = labels.shape().to_vec();
        if shape.len() == ty.rank() + 1 && shape.last() == Some(&1) {
            shape.pop();
        } else if shape.len() + 1 == ty.rank() && ty.shape.last() == Some(&Dim::ONE) {
            shape.push(1);
        }
        labels.cast(ty.dtype)?.reshaped(&shape)
    }
}

/// A data set's labels, all of which a loss can take.
pub(crate) struct CheckedLabels {
    port: Port,
    array: Array,
    /// The number of each class, if the labels are names.
    class_numbers: Option<HashMap<String, i128>>,
}

impl CheckedLabels {
    /// Checks `array`, which holds the labels of `examples`. `classes` are the model's, or none.
    pub fn new(
        input: &LabelInput,
        array: Array,
        examples: &Examples,
        classes: &[String],
    ) -> Result<Self> {
        let data = &examples.name;
        let dtype = input.port.ty.dtype;
        // Shorter rows are padded with the ignored label, which only losses on classes know.
        ensure!(
            dtype.is_integer() || array.length(0)?.is_none(),
            Data,
            "{data}: the rows have different numbers of labels"
        );

        // Classes such as 3 and 5 are names, even where an array holds them as numbers.
        let are_renumbered = as_numbers(classes)
            .is_some_and(|numbers| !numbers.into_iter().eq(0..classes.len() as i64));
        let are_names =
            array.dtype() == DType::String || (are_renumbered && input.class_count.is_some());
        if !are_names {
            for_each_chunk(&array, &mut |chunk| check_numbers(input, examples, chunk))?;
            return Ok(Self { port: input.port.clone(), array, class_numbers: None });
        }

        let shown = &classes[..classes.len().min(SHOWN_CLASSES)];
        let room = input.class_count.unwrap_or(0);
        ensure!(
            classes.len() <= room,
            Data,
            "{data}: the labels name {} classes, {shown:?}, but the output and the loss have room for {room}",
            classes.len()
        );
        let class_numbers: HashMap<_, _> =
            classes.iter().map(|name| composed(name)).zip(0..).collect();
        for_each_chunk(&array, &mut |chunk| {
            for (position, name) in names_of(&chunk.values).iter().enumerate() {
                if !class_numbers.contains_key(name) {
                    let why = format!("label '{name}' is none of the model's classes, {shown:?}");
                    return Err(examples.bad_element(chunk, position, why));
                }
            }
            Ok(())
        })?;
        Ok(Self { port: input.port.clone(), array, class_numbers: Some(class_numbers) })
    }

    /// The labels in these `rows`, as the loss's input.
    pub fn batch(&self, rows: &[usize], options: BatchOptions) -> Result<NamedTensor> {
        let labels = self.array.take(rows, options)?;
        let dtype = self.port.ty.dtype;
        let tensor = match &self.class_numbers {
            Some(class_numbers) => {
                let numbers = names_of(&labels).into_iter().map(|name| class_numbers[&name]);
                Tensor::from_integers(dtype, labels.shape(), numbers)?
            }
            None => labels.view().cast(dtype)?,
        };
        Ok(NamedTensor::new(&self.port.name, tensor))
    }
}

/// The class that each label names.
fn names_of(labels: &Tensor) -> Vec<String> {
    match labels.dtype() {
        DType::String => labels.texts().map(composed).collect(),
        _ => labels.floats().iter().map(ToString::to_string).collect(),
    }
}

/// Fails at the first label that does not fit the input's type, or is no class.
fn check_numbers(input: &LabelInput, examples: &Examples, chunk: &Chunk) -> Result<()> {
    let dtype = input.port.ty.dtype;
    examples.check_values("label", chunk, dtype)?;

    let Some(class_count) = input.class_count else { return Ok(()) };
    let last_class = class_count as f64 - 1.0;
    for (position, label) in chunk.values.floats().into_iter().enumerate() {
        let is_ignored = dtype.is_integer() && label == IGNORED_LABEL as f64;
        if !is_ignored && !(0.0..=last_class).contains(&label) {
            let why = format!("label {label} is out of range; expected 0 to {last_class}");
            return Err(examples.bad_element(chunk, position, why));
        }
    }
    Ok(())
}
