//! A data set that has been encoded for a model: one array for each input, and the labels.
//!
//! The arrays may live in temporary files, or decode images as they are read, so a data set need
//! not fit in memory. Rows get the model's types and shapes as each batch is taken.

use std::ops::Range;
use std::sync::Arc;

use whaam_data::{Array, BatchOptions, Table, mix, shuffled};
use whaam_distributed::BatchNeeds;
use whaam_ir::{DType, Dim, Port, Tensor, TensorType, bail, ensure};

use crate::data::labels::LABELS;
use crate::model::classes::{ClassSource, Classes, ProblemType};
use crate::model::metadata::Key;
use crate::tensor::NamedTensor;
use crate::{Model, Result};

const DEFAULT_BATCH_SIZE: usize = 32;

/// A data set, with one example in each row of each array. Cloning one is cheap.
#[derive(Clone, Default)]
pub(crate) struct Examples {
    /// What messages call it.
    pub name: String,
    pub inputs: Vec<Input>,
    pub labels: Option<Array>,
    /// What a task reads in place of labels, or beside them.
    pub targets: Vec<Target>,
    /// For each row of pairs, the log-probabilities that the reference model gives its two answers.
    pub reference: Option<Arc<[[f32; 2]]>>,
    /// The names of the model's outputs, if it or the labels have any.
    pub classes: Option<Classes>,
    /// Which of the model's classes the labels would rename, in words.
    pub renaming: Option<String>,
    /// What the model's `config.json` says that its labels are.
    pub problem_type: Option<ProblemType>,
    /// Whether the inputs are numbers from the user's file, which may not fit the model's types.
    /// Tokens and pixels are whaam's own work, and need no check.
    pub holds_users_numbers: bool,
    /// The table that it came from.
    pub table: Option<Arc<Table>>,
    /// How it was read, for the metadata of a model that is trained on it.
    pub metadata: Vec<MetadataEntry>,
    /// What was decided in reading it, and why.
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
    /// The length that the model fixes for sequences, or 0.
    pub fixed_length: usize,
    /// The rows that it is limited to, after a split.
    pub subset: Option<Subset>,
}

/// The array that feeds one input.
#[derive(Clone)]
pub(crate) struct Input {
    pub port: Port,
    pub array: Array,
    /// The shape that each row is given. Sequences have none, as each batch is padded to its longest.
    row_shape: Option<Vec<usize>>,
}

/// An array that feeds the loss's input of this name, or that only a judge reads if there is none.
#[derive(Clone)]
pub(crate) struct Target {
    pub name: String,
    pub array: Array,
}

#[derive(Clone)]
pub(crate) struct MetadataEntry {
    pub key: Key,
    /// Shared, since a tokenizer takes megabytes.
    pub json: Arc<str>,
}

/// Some of the rows: those at these positions after all have been shuffled with a seed.
#[derive(Clone)]
pub(crate) struct Subset {
    seed: u64,
    positions: Range<usize>,
}

/// What [`Examples::hold_out`] gives.
pub(crate) struct Split {
    pub rest: Examples,
    pub held_out: Examples,
}

/// An input that takes batches of only one size.
pub(crate) struct FixedBatch<'a> {
    pub input: &'a str,
    pub size: usize,
}

struct NamedArray<'a> {
    name: &'a str,
    array: &'a Array,
}

impl NamedArray<'_> {
    fn row_count(&self) -> usize {
        self.array.shape().first().copied().unwrap_or(0)
    }
}

impl Examples {
    /// Makes `array` feed `port`. Its rows are read as having `row_shape`, if that is given, and get
    /// any axes of length 1 that they lack.
    pub fn add_input(
        &mut self,
        port: &Port,
        array: Array,
        row_shape: Option<Vec<usize>>,
    ) -> Result<()> {
        let Port { name, ty, .. } = port;
        let is_text = array.dtype() == DType::String;
        ensure!(
            is_text == (ty.dtype == DType::String),
            Data,
            "input '{name}': expected {ty}, found {}",
            if is_text { "text" } else { "numbers" }
        );

        let found = array.shape();
        let mut shape = match row_shape {
            Some(row_shape) => [&found[..1], &row_shape].concat(),
            None => found.clone(),
        };
        let has_rows = found.first().is_some_and(|&rows| rows > 0);
        let holds_sequences = has_rows && array.length(0)?.is_some();
        if holds_sequences && let Some(fixed) = ty.shape.get(1).and_then(|dim| dim.size()) {
            self.fixed_length = fixed;
            shape[1] = fixed.max(shape[1]);
        }
        insert_unit_axes(&mut shape, ty);

        let mut row_axes = ty.shape.iter().zip(&shape).skip(1);
        let fits =
            shape.len() == ty.rank() && row_axes.all(|(dim, &len)| !dim.contradicts(len.into()));
        ensure!(fits, Data, "input '{name}': expected {ty}, found shape {found:?}");

        let row_shape = (!holds_sequences).then(|| shape.into_iter().skip(1).collect());
        self.inputs.push(Input { port: port.clone(), array, row_shape });
        Ok(())
    }

    /// Adds a [`Target`]. Unlike labels, it is not checked, so its reader must have done that.
    pub fn add_target(&mut self, name: &str, array: Array) {
        self.targets.push(Target { name: name.into(), array });
    }

    pub fn target(&self, name: &str) -> Result<&Array> {
        match self.targets.iter().find(|target| target.name == name) {
            Some(target) => Ok(&target.array),
            None => bail!(Internal, "the examples have no target '{name}'"),
        }
    }

    /// Notes `json` for the metadata of a model that is trained on these examples.
    pub fn add_metadata(&mut self, key: Key, json: String) {
        self.metadata.push(MetadataEntry { key, json: json.into() });
    }

    /// What was [noted](Self::add_metadata) under `key`.
    #[cfg(feature = "text")]
    pub fn recorded<T: serde::de::DeserializeOwned>(&self, key: Key) -> Result<Option<T>> {
        let Some(entry) = self.metadata.iter().find(|entry| entry.key == key) else {
            return Ok(None);
        };
        serde_json::from_str(&entry.json)
            .map(Some)
            .map_err(|why| whaam_ir::error!(Internal, "{why}"))
    }

    /// Records in `model` how it is fed, and the class names unless it has some.
    pub fn describe_in(&self, model: &mut Model) -> Result<()> {
        for entry in &self.metadata {
            model.document.set_metadata(entry.key.name(), Some(entry.json.to_string()));
        }
        if let Some(classes) = &self.classes
            && classes.source != ClassSource::Graph
            && !model.has_recorded(Key::Classes)
        {
            model.record(Key::Classes, &classes.names);
        }
        Ok(())
    }

    fn arrays(&self) -> impl Iterator<Item = NamedArray<'_>> {
        let inputs = self
            .inputs
            .iter()
            .map(|input| NamedArray { name: &input.port.name, array: &input.array });
        let labels = self.labels.iter().map(|array| NamedArray { name: LABELS, array });
        let targets = self
            .targets
            .iter()
            .map(|target| NamedArray { name: &target.name, array: &target.array });
        inputs.chain(labels).chain(targets)
    }

    /// The number of rows in the arrays, of which a subset uses only some.
    pub fn row_count(&self) -> usize {
        self.arrays().next().map_or(0, |first| first.row_count())
    }

    /// The number of examples, unchecked.
    pub fn len(&self) -> usize {
        match &self.subset {
            Some(subset) => subset.positions.len(),
            None => self.row_count(),
        }
    }

    /// The number of examples. There must be some, and all arrays must agree on it.
    pub fn count(&self) -> Result<usize> {
        let rows = self.row_count();
        if let Some(other) = self.arrays().find(|other| other.row_count() != rows) {
            let first = self.arrays().next().map_or("", |first| first.name);
            bail!(
                Data,
                "{}: '{first}' has {rows} examples, but '{}' has {}",
                self.name,
                other.name,
                other.row_count()
            );
        }
        ensure!(rows > 0, Data, "{}: there are no examples", self.name);
        Ok(self.len())
    }

    /// Sets this `share` of the examples apart, at random.
    pub fn hold_out_share(&self, share: f64, seed: u64) -> Result<Split> {
        ensure!(
            share > 0.0 && share < 1.0,
            Options,
            "a validation share must be above 0 and below 1"
        );
        let count = self.count()?;
        let held_count = ((share * count as f64).round() as usize).max(1);
        ensure!(
            held_count < count,
            Data,
            "holding out {share} of {count} examples leaves none to train on"
        );
        Ok(self.hold_out(held_count, seed))
    }

    /// Sets `count` random examples apart.
    pub fn hold_out(&self, count: usize, seed: u64) -> Split {
        let part = |positions| Self { subset: Some(Subset { seed, positions }), ..self.clone() };
        Split { rest: part(count..self.row_count()), held_out: part(0..count) }
    }

    /// The rows of the arrays that hold the examples at these positions.
    pub fn rows(&self, examples: Vec<usize>) -> Vec<usize> {
        let Some(Subset { seed, positions }) = &self.subset else { return examples };
        let row_count = self.row_count();
        let row_of = |example| shuffled(positions.start + example, row_count, *seed);
        examples.into_iter().map(row_of).collect()
    }

    /// The length of an example's sequences, or 0. A failure to read it comes again with its batch.
    pub fn sequence_length(&self, example: usize) -> usize {
        let row = self.rows(vec![example])[0];
        self.inputs.iter().find_map(|input| input.array.length(row).ok()?).unwrap_or(0)
    }

    /// Whether the rows of some input differ in length.
    pub fn holds_sequences(&self) -> bool {
        self.inputs.iter().any(|input| input.row_shape.is_none())
    }

    /// Whether training sees an example differently in each epoch.
    pub fn is_augmented(&self) -> bool {
        self.inputs.iter().any(|input| input.array.is_augmented())
    }

    /// Pads each batch no more than it needs.
    pub fn least_padding(&self) -> BatchOptions {
        BatchOptions { width: self.fixed_length, ..BatchOptions::default() }
    }

    /// Pads all batches to the longest sequence of the whole data set.
    pub fn equal_padding(&self) -> BatchOptions {
        let sequences = self.inputs.iter().filter(|input| input.row_shape.is_none());
        let longest = sequences.map(|input| input.array.shape()[1]).max().unwrap_or(0);
        BatchOptions { width: longest.max(self.fixed_length), ..BatchOptions::default() }
    }

    /// A hash of the contents. Checkpoints store it, to tell whether a run resumes on the same data.
    pub fn digest(&self) -> u64 {
        let mut digest = match &self.subset {
            Some(Subset { seed, positions }) => {
                mix(mix(*seed, positions.start as u64), positions.end as u64)
            }
            None => 0,
        };
        for named in self.arrays() {
            digest = mix(digest, named.array.digest());
        }
        digest
    }

    pub fn fixed_batch(&self) -> Option<FixedBatch<'_>> {
        self.inputs.iter().find_map(|input| {
            let size = input.port.ty.shape.first()?.size()?;
            Some(FixedBatch { input: &input.port.name, size })
        })
    }

    pub fn default_batch_size(&self) -> usize {
        self.fixed_batch().map_or(DEFAULT_BATCH_SIZE, |fixed| fixed.size)
    }

    /// The inputs in these `rows`, in the model's types and shapes.
    pub fn batch(&self, rows: &[usize], options: BatchOptions) -> Result<Vec<NamedTensor>> {
        self.partial_batch(rows, options, &BatchNeeds::default())
    }

    /// Like [`batch`](Self::batch), where the examples that one rank has no need of may be left blank.
    pub fn partial_batch(
        &self,
        rows: &[usize],
        options: BatchOptions,
        needs: &BatchNeeds,
    ) -> Result<Vec<NamedTensor>> {
        self.read_inputs(&|input| {
            input.array.take(rows, options.needing(needs.rows(&input.port.name, rows.len())))
        })
    }

    /// All of each input, which need not have a row for each example.
    pub fn whole(&self) -> Result<Vec<NamedTensor>> {
        self.read_inputs(&|input| input.array.whole())
    }

    fn read_inputs(&self, read: &dyn Fn(&Input) -> Result<Tensor>) -> Result<Vec<NamedTensor>> {
        let mut inputs = Vec::new();
        for input @ Input { port, row_shape, .. } in &self.inputs {
            let mut tensor = read(input).map_err(|error| error.within(&self.name))?;
            if tensor.dtype() != port.ty.dtype {
                tensor = tensor.view().cast(port.ty.dtype)?;
            }
            if let Some(row_shape) = row_shape
                && port.ty.rank() > 0
            {
                tensor = tensor.reshaped(&[&tensor.shape()[..1], row_shape].concat())?;
            }
            inputs.push(NamedTensor::new(&port.name, tensor));
        }
        Ok(inputs)
    }
}

/// Gives `shape` the axes of length 1 that `ty` has and it lacks, so that grey images of
/// `[n, 28, 28]` can feed an input of `[n, 1, 28, 28]`.
fn insert_unit_axes(shape: &mut Vec<usize>, ty: &TensorType) {
    for axis in 1..ty.rank() {
        let has_room = shape.len() < ty.rank() && axis <= shape.len();
        if has_room && ty.shape[axis] == Dim::ONE && shape.get(axis) != Some(&1) {
            shape.insert(axis, 1);
        }
    }
}
