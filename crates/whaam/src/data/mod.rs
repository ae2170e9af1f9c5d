//! Data sets: where examples come from, and how they become a model's inputs and labels.
//!
//! A [`Data`] only says where to look. [`source::Source`] opens it, and encodes it for one model as
//! [`examples::Examples`], from which batches are taken.

mod arrays;
pub(crate) mod checks;
#[cfg(feature = "audio")]
pub(crate) mod clips;
pub(crate) mod examples;
pub(crate) mod labels;
pub(crate) mod literal;
mod missing;
pub(crate) mod sample_weights;
pub(crate) mod source;
pub(crate) mod table;
#[cfg(feature = "text")]
pub(crate) mod text_inputs;

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Map, Value};
use whaam_data::Table;

#[cfg(feature = "text")]
use crate::generate::prompt::TablePrompts;
use crate::model::metadata::Key;
use crate::tensor::NamedTensor;
use crate::{Model, Result, Tensor};

/// What messages call data that comes from no file.
const IN_MEMORY: &str = "the data";

/// Examples to train or evaluate on. Numbers are converted to the types of the model's inputs.
///
/// Whatever is not set here is taken from the model, if whaam trained it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Data {
    location: Location,
    pub(crate) labels: Vec<String>,
    pub(crate) columns: Option<Vec<String>>,
    /// The columns that a job reads for another purpose, and that so must not feed the model.
    pub(crate) set_aside: Vec<String>,
    pub(crate) encoding: Option<String>,
    pub(crate) tokenizer: Option<PathBuf>,
    pub(crate) max_length: Option<usize>,
    pub(crate) preprocess: Option<PathBuf>,
    pub(crate) flip: bool,
    pub(crate) crop: bool,
    /// Whether the examples to train on are meant, in a file that lists others too.
    #[cfg_attr(not(feature = "images"), allow(dead_code))]
    pub(crate) is_for_training: bool,
    /// Whether the model's recorded tokenizer or preprocessing stands in for one that the user named.
    needs_recorded_steps: bool,
    /// Whether the model's recorded columns are a checkpoint's, and may have been renamed since.
    may_be_renamed: bool,
}

#[derive(Clone)]
enum Location {
    Path(PathBuf),
    Tensors(Vec<NamedTensor>),
    Table(Arc<Table>),
}

impl Data {
    /// An `.npz` archive of arrays named after the inputs and `labels`; a folder with a folder of
    /// images for each class; or a table with a column `label`, as CSV, TSV, JSON Lines, Excel or
    /// Parquet. Images, Excel and Parquet need the crate's features of those names.
    ///
    /// Jobs also take a single picture, folders of pictures with their masks or targets, YOLO's
    /// `data.yaml` and COCO's JSON.
    pub fn from_path(path: impl AsRef<Path>) -> Self {
        Self::new(Location::Path(path.as_ref().into()))
    }

    /// Tensors named after the inputs and the labels, with one example in each row.
    pub fn from_tensors(tensors: impl IntoIterator<Item = (impl Into<String>, Tensor)>) -> Self {
        let named = tensors.into_iter().map(|(name, tensor)| NamedTensor::new(name, tensor.0));
        Self::new(Location::Tensors(named.collect()))
    }

    /// A table whose rows are JSON objects such as `{"text": "It never arrived", "label": "lost"}`.
    /// It is read as a JSON Lines file in the current folder would be.
    pub fn from_json_rows(rows: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        Self::from_json_rows_with_classes(rows, HashMap::new())
    }

    /// For the Python package, whose data sets may name the classes that a column's numbers stand for.
    #[doc(hidden)]
    pub fn from_json_rows_with_classes(
        rows: impl IntoIterator<Item = impl AsRef<str>>,
        class_names: HashMap<String, Vec<String>>,
    ) -> Result<Self> {
        let mut failure = None;
        let objects = rows.into_iter().enumerate().map_while(|(position, row)| {
            let parsed = serde_json::from_str::<Map<String, Value>>(row.as_ref());
            let number = position + 1;
            let invalid = |why| whaam_ir::error!(Data, "record {number} is no JSON object: {why}");
            parsed.map_err(|why| failure = Some(invalid(why))).ok()
        });
        let table = Table::from_json_rows(objects);
        let mut table = failure.map_or(table, Err).map_err(|error| error.within(IN_MEMORY))?;
        for (column, names) in class_names {
            table.set_class_names(&column, names);
        }
        Ok(Self::new(Location::Table(table.into())))
    }

    /// Lets what `model` has recorded from a checkpoint take the place of the files that were named.
    pub(crate) fn defer_to_checkpoint(&mut self, model: &Model) {
        self.may_be_renamed = true;
        if model.has_recorded(Key::Tokenizer) {
            self.needs_recorded_steps |= self.tokenizer.take().is_some();
        }
        if model.has_recorded(Key::Preprocess) {
            self.needs_recorded_steps |= self.preprocess.take().is_some();
        }
    }

    fn new(location: Location) -> Self {
        Self {
            location,
            labels: Vec::new(),
            columns: None,
            set_aside: Vec::new(),
            encoding: None,
            tokenizer: None,
            max_length: None,
            preprocess: None,
            flip: false,
            crop: false,
            is_for_training: false,
            needs_recorded_steps: false,
            may_be_renamed: false,
        }
    }

    /// Names the column or array that holds the labels. Call it again for each further column.
    pub fn label(mut self, name: impl Into<String>) -> Self {
        self.labels.push(name.into());
        self
    }

    /// The columns that feed the model, in order. By default they are all but the labels.
    pub fn columns(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { columns: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// The encoding of a table that is not UTF-8 and has no byte-order mark, such as `windows-1252`.
    pub fn encoding(self, name: impl Into<String>) -> Self {
        Self { encoding: Some(name.into()), ..self }
    }

    /// Hugging Face's `tokenizer.json` or its folder, for a table of text. It needs the feature `text`.
    pub fn tokenizer(self, path: impl AsRef<Path>) -> Self {
        Self { tokenizer: Some(path.as_ref().into()), ..self }
    }

    /// The most tokens in an example. The default is 512, or less if the tokenizer says so.
    pub fn max_length(self, tokens: usize) -> Self {
        Self { max_length: Some(tokens), ..self }
    }

    /// Hugging Face's `preprocessor_config.json`, timm's `config.json`, or their folder. Images need one.
    pub fn preprocess(self, path: impl AsRef<Path>) -> Self {
        Self { preprocess: Some(path.as_ref().into()), ..self }
    }

    /// Whether training mirrors half of the images.
    pub fn flip(self, flip: bool) -> Self {
        Self { flip, ..self }
    }

    /// Whether training takes a random part of each image, of at least 70% of its sides.
    pub fn crop(self, crop: bool) -> Self {
        Self { crop, ..self }
    }

    #[cfg(feature = "text")]
    pub(crate) fn tokenizer_path(&self) -> Option<&Path> {
        self.tokenizer.as_deref()
    }

    /// Whether it is a table, and there is a tokenizer to read it for `model`.
    #[cfg(feature = "text")]
    pub(crate) fn holds_text(&self, model: &Model) -> bool {
        let is_table = match &self.location {
            Location::Path(path) => !source::has_extension(path, "npz") && !path.is_dir(),
            Location::Tensors(_) => false,
            Location::Table(_) => true,
        };
        let has_own_tokenizer =
            model.has_recorded(Key::Tokenizer) || model.tokenizer_folder().is_some();
        is_table && (self.tokenizer.is_some() || has_own_tokenizer)
    }

    /// The prompt in each row, for `model` to answer.
    #[cfg(feature = "text")]
    pub(crate) fn prompts(&self, model: &Model) -> Result<TablePrompts> {
        let read = || {
            let table = match &self.location {
                Location::Path(path) => Table::open(path, self.encoding.as_deref())?.into(),
                Location::Table(table) => Arc::clone(table),
                Location::Tensors(_) => whaam_ir::bail!(Data, "expected a table of prompts"),
            };
            TablePrompts::read(table, self.columns.as_deref(), model)
        };
        read().map_err(|error| error.within(self.name()))
    }

    /// The file or folder, unless the data is in memory.
    pub(crate) fn path(&self) -> Option<&Path> {
        match &self.location {
            Location::Path(path) => Some(path),
            Location::Tensors(_) | Location::Table(_) => None,
        }
    }

    /// What messages call the data.
    pub(crate) fn name(&self) -> String {
        self.path().map_or_else(|| IN_MEMORY.into(), |path| path.display().to_string())
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => path.fmt(f),
            Self::Tensors(tensors) => tensors.fmt(f),
            Self::Table(table) => write!(f, "a table of {} rows", table.count()),
        }
    }
}
