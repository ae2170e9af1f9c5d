//! A data set that has been checked against a model's inputs.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::ops::Range;
use std::sync::Arc;

use whaam_data::{Array, BatchOptions, Table, composed, mix, shuffled};
use whaam_ir::{DType, Dim, Port, Tensor, bail, ensure, error};

use crate::model::metadata::Key;
use crate::{Error, Model, Result};

/// About how many elements are checked at a time.
const PART: usize = 1 << 16;
/// More different labels than this are taken to be a mistake.
pub(crate) const MOST_CLASSES: usize = 1 << 20;

#[derive(Clone)]
pub(crate) struct Input {
    pub port: Port,
    pub column: Array,
    /// The shape that each row is given, unless it keeps its own.
    pub row: Option<Vec<usize>>,
}

/// A data set, with one example in each row of each array. Cloning one is cheap.
#[derive(Clone, Default)]
pub struct Examples {
    /// What errors call it.
    pub place: String,
    pub(crate) inputs: Vec<Input>,
    pub(crate) labels: Option<Array>,
    /// Whether the labels are the tokens themselves.
    pub(crate) is_language: bool,
    /// The table that it came from.
    pub table: Option<Arc<Table>>,
    /// The columns of that which feed the model.
    pub columns: Vec<String>,
    /// What goes into the metadata of a model that is trained on it.
    pub(crate) recipe: Vec<(Key, Arc<str>)>,
    /// What the user should know.
    pub notes: Vec<String>,
    /// The length that the model fixes for sequences, or 0.
    pub(crate) width: usize,
    /// The part of the rows that it consists of, after they were shuffled with a seed.
    pub(crate) part: Option<(u64, Range<usize>)>,
}

impl fmt::Debug for Examples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Examples").field("place", &self.place).finish_non_exhaustive()
    }
}

fn row_count(column: &Array) -> usize {
    column.shape().first().copied().unwrap_or(0)
}

/// Gives `read` all of `column` a part at a time, with the first row of each.
pub(crate) fn scan(
    column: &Array,
    mut read: impl FnMut(usize, Tensor) -> Result<()>,
) -> Result<()> {
    let shape = column.shape();
    let Some((&count, row)) = shape.split_first() else { return read(0, column.whole()?) };
    let rows = (PART / row.iter().product::<usize>().max(1)).max(1);
    (0..count).step_by(rows).try_for_each(|first| {
        read(
            first,
            column
                .take(&Vec::from_iter(first..count.min(first + rows)), BatchOptions::default())?,
        )
    })
}

impl Examples {
    fn all_columns(&self) -> impl Iterator<Item = (&str, &Array)> {
        let inputs = self.inputs.iter().map(|input| (input.port.name.as_str(), &input.column));
        inputs.chain(self.labels.iter().map(|labels| ("labels", labels)))
    }

    fn all_rows(&self) -> usize {
        self.all_columns().next().map_or(0, |own| row_count(own.1))
    }

    pub(crate) fn len(&self) -> usize {
        self.part.as_ref().map_or_else(|| self.all_rows(), |part| part.1.len())
    }

    /// The number of examples, which all arrays must agree on.
    pub fn count(&self) -> Result<usize> {
        let (first, count) = (self.all_columns().next().map_or("", |own| own.0), self.all_rows());
        if let Some((other, found)) = self.all_columns().find(|other| row_count(other.1) != count) {
            bail!(
                Data,
                "{}: '{first}' has {count} examples, but '{other}' has {}",
                self.place,
                row_count(found)
            );
        }
        ensure!(count > 0, Data, "{}: there are no examples", self.place);
        Ok(self.len())
    }

    /// All but `held` random examples, and those.
    pub fn split(&self, held: usize, seed: u64) -> [Self; 2] {
        [held..self.all_rows(), 0..held]
            .map(|range| Self { part: Some((seed, range)), ..self.clone() })
    }

    /// The rows of the arrays that hold these examples.
    pub(crate) fn rows(&self, mut examples: Vec<usize>) -> Vec<usize> {
        if let Some((seed, range)) = &self.part {
            let count = self.all_rows();
            examples.iter_mut().for_each(|at| *at = shuffled(range.start + *at, count, *seed));
        }
        examples
    }

    /// The length of an example's sequences. A failure comes again when they are read.
    pub(crate) fn length(&self, example: usize) -> usize {
        let row = self.rows(vec![example])[0];
        self.inputs.iter().find_map(|input| input.column.length(row).ok()?).unwrap_or(0)
    }

    /// What pads all batches to the same length.
    pub fn widest(&self) -> BatchOptions {
        let padded = self.inputs.iter().filter(|input| input.row.is_none());
        BatchOptions {
            width: padded.map(|input| input.column.shape()[1]).fold(self.width, usize::max),
            seed: None,
        }
    }

    /// What pads a batch no more than it needs.
    pub fn narrowest(&self) -> BatchOptions {
        BatchOptions { width: self.width, seed: None }
    }

    pub(crate) fn digest(&self) -> u64 {
        let part = self
            .part
            .as_ref()
            .map_or(0, |(seed, range)| mix(mix(*seed, range.start as u64), range.end as u64));
        self.all_columns().fold(part, |all, own| mix(all, own.1.digest()))
    }

    /// An input whose batch size the model fixes, and that size.
    pub fn fixed_batch(&self) -> Option<(&str, usize)> {
        self.inputs.iter().find_map(|Input { port, .. }| {
            Some((port.name.as_str(), port.ty.shape.first()?.size()?))
        })
    }

    fn converted(&self, read: impl Fn(&Array) -> Result<Tensor>) -> Result<Vec<(String, Tensor)>> {
        let convert = |Input { port, column, row }: &Input| {
            let tensor = read(column).map_err(|error| error.within(&self.place))?;
            let tensor = if tensor.dtype() == port.ty.dtype {
                tensor
            } else {
                tensor.view().cast(port.ty.dtype)?
            };
            let shape = row
                .as_ref()
                .filter(|_| port.ty.rank() > 0)
                .map(|row| [&tensor.shape()[..1], row].concat());
            Ok((port.name.clone(), tensor.reshaped(shape.as_deref().unwrap_or(tensor.shape()))?))
        };
        self.inputs.iter().map(convert).collect()
    }

    /// The inputs in these `rows`, in the model's types and shapes.
    pub fn batch(&self, rows: &[usize], cut: BatchOptions) -> Result<Vec<(String, Tensor)>> {
        self.converted(|column| column.take(rows, cut))
    }

    /// All of each input, which need not have a row for each example.
    pub fn whole(&self) -> Result<Vec<(String, Tensor)>> {
        self.converted(|column| column.whole())
    }

    /// The names among the labels, sorted: as numbers, if all of them are.
    pub fn class_names(&self) -> Result<Option<Vec<String>>> {
        let Some(labels) = self.labels.as_ref().filter(|labels| labels.dtype() == DType::String)
        else {
            return Ok(None);
        };
        let mut names = BTreeSet::new();
        scan(labels, |_, part| {
            names.extend(part.texts().map(composed));
            ensure!(
                names.len() <= MOST_CLASSES,
                Data,
                "{}: there are over {MOST_CLASSES} different labels",
                self.place
            );
            Ok(())
        })?;
        let mut names = Vec::from_iter(names);
        if names.iter().all(|name| name.parse::<i64>().is_ok()) {
            names.sort_by_key(|name| name.parse::<i64>().ok());
        }
        Ok(Some(names))
    }

    /// Records in `model` how it is fed, and the class names unless it has some.
    pub fn describe_in(&self, model: &mut Model) -> Result<()> {
        self.recipe.iter().for_each(|(key, value)| {
            model.document.set_metadata(key.name(), Some(value.to_string()))
        });
        if model.classes().is_none() {
            self.class_names()?.iter().for_each(|names| model.record(Key::Classes, names));
        }
        Ok(())
    }

    /// An error about the element at `position` in `part`, which starts at the row `first`.
    pub(crate) fn bad_element(
        &self,
        (first, part): (usize, &Tensor),
        position: usize,
        why: impl Display,
    ) -> Error {
        let row = first + position / part.shape().iter().skip(1).product::<usize>().max(1);
        let place = self.table.as_ref().and_then(|table| table.locate(row).ok());
        error!(Data, "{}: {}: {why}", self.place, place.unwrap_or_else(|| format!("example {row}")))
    }

    /// Fails unless `dtype` keeps every value of `part` but for the rounding of floats.
    pub(crate) fn check_values(
        &self,
        what: &str,
        part: (usize, &Tensor),
        dtype: DType,
    ) -> Result<()> {
        let (values, kept) = (part.1.floats(), part.1.view().cast(dtype)?.floats());
        let is_lost = |(value, kept): (&f64, &f64)| {
            if dtype.is_float() {
                kept.is_finite() != value.is_finite() || value.is_nan()
            } else {
                kept != value
            }
        };
        values.iter().zip(&kept).position(is_lost).map_or(Ok(()), |at| {
            let why = if values[at].is_nan() {
                "not a number, and would make the loss NaN".into()
            } else {
                format!("not a value of {dtype}")
            };
            Err(self.bad_element(part, at, format_args!("{what} {} is {why}", values[at])))
        })
    }

    /// Makes `column` feed `port`. Its rows are read as having the shape `row`, if that is given,
    /// and get any axes of length 1 that they lack.
    pub(crate) fn add(
        &mut self,
        port: &Port,
        column: Array,
        row: Option<Vec<usize>>,
    ) -> Result<()> {
        let (Port { name, ty, .. }, found) = (port, column.shape());
        let is_text = column.dtype() == DType::String;
        ensure!(
            is_text == (ty.dtype == DType::String),
            Data,
            "input '{name}': expected {ty}, found {}",
            if is_text { "text" } else { "numbers" }
        );
        let is_padded = found.first().is_some_and(|&rows| rows > 0) && column.length(0)?.is_some();
        let mut shape = row.map_or(found.clone(), |row| [&found[..1], &row].concat());
        if let (true, Some(fixed)) = (is_padded, ty.shape.get(1).and_then(|dim| dim.size())) {
            (self.width, shape[1]) = (fixed, fixed.max(shape[1]));
        }
        for axis in 1..ty.rank() {
            if shape.len() < ty.rank()
                && axis <= shape.len()
                && ty.shape[axis] == Dim::ONE
                && shape.get(axis) != Some(&1)
            {
                shape.insert(axis, 1);
            }
        }
        let mut axes = ty.shape.iter().zip(&shape).skip(1);
        let fits = shape.len() == ty.rank() && axes.all(|(dim, &len)| !dim.contradicts(len.into()));
        ensure!(fits, Data, "input '{name}': expected {ty}, found shape {found:?}");
        let row = (!is_padded).then(|| shape.into_iter().skip(1).collect());
        self.inputs.push(Input { port: port.clone(), column, row });
        Ok(())
    }

    /// Fails at the first number that its input cannot take.
    pub(crate) fn check_inputs(&self) -> Result<()> {
        self.inputs.iter().filter(|input| input.column.dtype() != DType::String).try_for_each(
            |Input { port, column, .. }| {
                let what = format!("in '{}', the value", port.name);
                scan(column, |first, part| self.check_values(&what, (first, &part), port.ty.dtype))
            },
        )
    }
}
