//! Where examples come from.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use whaam_data::{Array, Table, npz};
use whaam_ir::{Port, bail, element_count, ensure, error};

use crate::examples::Examples;
use crate::labels::LABELS;
use crate::model::{CLASSES_KEY, COLUMNS_KEY};
use crate::{Model, Result, Tensor};

/// A table's labels are in this column unless another is named.
const LABEL_COLUMN: &str = "label";

#[derive(Clone, Debug)]
enum Source {
    Path(PathBuf),
    Tensors(Vec<(String, Tensor)>),
    Loaded(Arc<Examples>),
}

/// Examples to train or evaluate on. Numbers are converted to the types of the model's inputs.
#[derive(Clone, Debug)]
#[must_use]
pub struct Data {
    source: Source,
    labels: Vec<String>,
    columns: Option<Vec<String>>,
    encoding: Option<String>,
}

impl Data {
    /// An `.npz` archive of arrays named after the inputs and `labels`, or else a CSV or TSV table
    /// with a header row and a column `label`.
    pub fn from_path(path: impl AsRef<Path>) -> Self {
        Self::new(Source::Path(path.as_ref().into()))
    }

    /// Tensors named after the inputs and the labels, with one example in each row.
    pub fn from_tensors(tensors: impl IntoIterator<Item = (impl Into<String>, Tensor)>) -> Self {
        Self::new(Source::Tensors(
            tensors.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect(),
        ))
    }

    #[doc(hidden)]
    pub fn from_examples(examples: impl Into<Arc<Examples>>) -> Self {
        Self::new(Source::Loaded(examples.into()))
    }

    fn new(source: Source) -> Self {
        Self { source, labels: Vec::new(), columns: None, encoding: None }
    }

    /// Names the column or array that holds the labels. Call it again for each further column.
    pub fn label(mut self, name: impl Into<String>) -> Self {
        self.labels.push(name.into());
        self
    }

    /// The columns that feed the model, in order. By default they are those that it was trained on,
    /// or else all but the labels.
    pub fn columns(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { columns: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// The encoding of a table that is not UTF-8 and has no byte-order mark, such as `windows-1252`.
    pub fn encoding(self, name: impl Into<String>) -> Self {
        Self { encoding: Some(name.into()), ..self }
    }

    /// Reads the examples for the inputs `ports` of `model`. `labels` is the name of the loss's
    /// input, if there is one.
    #[doc(hidden)]
    pub fn load(
        &self,
        model: &Model,
        ports: &[Port],
        labels: Option<&str>,
    ) -> Result<Arc<Examples>> {
        let (place, examples) = match &self.source {
            Source::Loaded(examples) => return Ok(Arc::clone(examples)),
            Source::Tensors(tensors) => {
                let names: Vec<_> = tensors.iter().map(|(name, _)| name.clone()).collect();
                let read = |name: &str| match tensors.iter().find(|own| own.0 == name) {
                    Some((_, tensor)) => Ok(Array::Numbers(tensor.0.clone())),
                    None => bail!(Data, "there is no array '{name}'; found {names:?}"),
                };
                ("the data".into(), self.read_arrays(&names, read, ports, labels))
            }
            Source::Path(path) => {
                (path.display().to_string(), self.read_file(path, model, ports, labels))
            }
        };
        let examples = examples.map_err(|error| error.within(&place))?;
        Ok(Examples { place, ..examples }.conformed(ports)?.into())
    }

    fn read_file(
        &self,
        path: &Path,
        model: &Model,
        ports: &[Port],
        labels: Option<&str>,
    ) -> Result<Examples> {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        match extension.to_str().unwrap_or_default() {
            "npz" => {
                let mut archive = npz::Archive::open(path)?;
                self.read_arrays(&archive.names(), |name| archive.read(name), ports, labels)
            }
            kind @ ("npy" | "xlsx" | "xls" | "ods" | "parquet" | "json" | "jsonl" | "gz"
            | "zip") => {
                bail!(Data, ".{kind} files are not supported; expected CSV, TSV or .npz")
            }
            _ => {
                let bytes =
                    std::fs::read(path).map_err(|why| error!(Io, "cannot read it: {why}"))?;
                self.read_table(
                    &Table::parse(&bytes, self.encoding.as_deref())?,
                    model,
                    ports,
                    labels.is_some(),
                )
            }
        }
    }

    fn read_arrays(
        &self,
        names: &[String],
        mut read: impl FnMut(&str) -> Result<Array>,
        ports: &[Port],
        labels: Option<&str>,
    ) -> Result<Examples> {
        ensure!(
            self.columns.is_none() && self.labels.len() <= 1,
            Options,
            "only a table has columns to choose"
        );
        let input = |port: &Port| match read(&port.name)? {
            Array::Numbers(tensor) => Ok((port.name.clone(), tensor)),
            Array::Text(_) => bail!(Data, "array '{}' holds text; expected {}", port.name, port.ty),
        };
        let inputs = ports.iter().map(input).collect::<Result<_>>()?;
        let default = |own| if names.iter().any(|name| name == own) { own } else { LABELS };
        let labels = labels
            .map(|own| read(self.labels.first().map_or(default(own), String::as_str)))
            .transpose()?;
        Ok(Examples { inputs, labels, ..Examples::default() })
    }

    fn read_table(
        &self,
        table: &Table,
        model: &Model,
        ports: &[Port],
        wants_labels: bool,
    ) -> Result<Examples> {
        let positions = |names: &[String]| {
            names.iter().map(|name| table.column(name)).collect::<Result<Vec<_>>>()
        };
        let label_columns = match self.labels.is_empty() {
            true if !wants_labels => table.column(LABEL_COLUMN).into_iter().collect(),
            true => vec![table.column(LABEL_COLUMN)?],
            false => positions(&self.labels)?,
        };
        let columns = match (&self.columns, model.names(COLUMNS_KEY)) {
            (Some(chosen), _) => positions(chosen)?,
            (_, Some(recorded)) => positions(&recorded).map_err(|error| {
                error!(
                    Data,
                    "{error}. The model was trained on that column; name the columns to use others"
                )
            })?,
            _ if ports.len() > 1 => {
                positions(&ports.iter().map(|port| port.name.clone()).collect::<Vec<_>>())?
            }
            _ => {
                let all = table
                    .names()
                    .into_iter()
                    .map(|name| table.column(name))
                    .collect::<Result<Vec<_>>>()?;
                all.into_iter().filter(|column| !label_columns.contains(column)).collect()
            }
        };
        let labels = match label_columns[..] {
            _ if !wants_labels => None,
            [only] if model.names(CLASSES_KEY).is_some() => Some(Array::Text(table.text(only)?)),
            [only] => Some(table.numbers_or_text(only)?),
            _ => Some(Array::Numbers(table.numbers(&label_columns)?)),
        };
        Ok(Examples {
            inputs: split_columns(table, &columns, ports)?,
            labels,
            lines: Some(table.lines()),
            columns: Some(columns.iter().map(|&column| table.name(column).into()).collect()),
            ..Examples::default()
        })
    }
}

/// Deals the columns out to the inputs in order. A lone input of open width takes them all.
fn split_columns(
    table: &Table,
    mut columns: &[usize],
    ports: &[Port],
) -> Result<Vec<(String, whaam_ir::Tensor)>> {
    let row_shape = |port: &Port| match port.ty.shape.get(1..).unwrap_or_default() {
        [open] if open.size().is_none() && ports.len() == 1 => Some(vec![columns.len()]),
        row => row.iter().map(|dim| dim.size()).collect(),
    };
    let shapes: Option<Vec<Vec<usize>>> = ports.iter().map(row_shape).collect();
    let described = || {
        ports
            .iter()
            .map(|port| format!("'{}' of {}", port.name, port.ty))
            .collect::<Vec<_>>()
            .join(" and ")
    };
    let shapes = shapes
        .ok_or_else(|| error!(Data, "a table cannot feed {}; use an .npz archive", described()))?;
    let width = |shape: &[usize]| {
        element_count(&shape.iter().map(|&len| len.into()).collect::<Vec<_>>()).size().unwrap_or(0)
    };
    let (needed, found) =
        (shapes.iter().fold(0_usize, |sum, shape| sum.saturating_add(width(shape))), columns.len());
    ensure!(
        needed == found,
        Data,
        "expected {needed} columns beside the label, for {}; found {found}. Name the columns to use",
        described()
    );
    let take = |(port, shape): (&Port, Vec<usize>)| {
        let numbers = table.numbers(columns.split_off(..width(&shape)).unwrap_or_default())?;
        Ok((port.name.clone(), numbers.reshaped(&[&numbers.shape()[..1], &shape].concat())?))
    };
    ports.iter().zip(shapes).map(take).collect()
}
