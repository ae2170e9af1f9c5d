//! A data set that has been opened, and not yet encoded for a model.
//!
//! Which task the data is for may depend on what it holds, such as whether it has labels. So it is
//! opened first, and the task then says which targets to read.

use std::path::Path;
use std::sync::Arc;

use whaam_data::{Array, MarkEvidence, Table, npz};
use whaam_ir::{Port, error};

use crate::data::arrays::Arrays;
use crate::data::checks::check_constant;
use crate::data::examples::Examples;
use crate::data::missing::MissingValues;
use crate::data::table::TableSource;
use crate::data::{Data, Location};
use crate::session::default_inputs::DefaultInputs;
use crate::{Error, Model, Result};

/// The inputs that a data set must feed.
pub(crate) struct ModelInputs<'a> {
    /// Its metadata says how it was fed in training.
    pub model: &'a Model,
    pub ports: &'a [Port],
    /// Makes the inputs that the data may lack.
    pub defaults: &'a DefaultInputs,
}

impl<'a> ModelInputs<'a> {
    /// The inputs that must come from data which `has` the columns or arrays of some names.
    pub fn fed_by(&self, has: impl Fn(&str) -> bool) -> Vec<&'a Port> {
        let is_fed = |port: &&Port| has(&port.name) || !self.defaults.provides(&port.name);
        self.ports.iter().filter(is_fed).collect()
    }
}

/// What the model's output is compared with. `input` is the name of the loss's input for that.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Targets<'a> {
    /// Nothing, as in prediction.
    None,
    /// Labels that the data must hold.
    Labels { input: &'a str },
    /// The examples' own tokens, unless the data holds labels for them.
    Tokens { input: &'a str },
    /// The tokens of a chosen answer and of a rejected one.
    Pairs { input: &'a str },
}

impl<'a> Targets<'a> {
    pub fn input(self) -> Option<&'a str> {
        match self {
            Self::None => None,
            Self::Labels { input } | Self::Tokens { input } | Self::Pairs { input } => Some(input),
        }
    }
}

/// An opened [`Data`].
pub(crate) struct Source<'a> {
    data: &'a Data,
    contents: Contents<'a>,
}

enum Contents<'a> {
    Arrays(Arrays<'a>),
    Table(TableSource<'a>),
}

impl<'a> Source<'a> {
    pub fn open(data: &'a Data) -> Result<Self> {
        let contents = Contents::open(data).map_err(|error| error.within(data.name()))?;
        Ok(Self { data, contents })
    }

    pub fn data(&self) -> &'a Data {
        self.data
    }

    pub fn table(&self) -> Option<&Arc<Table>> {
        if let Contents::Table(source) = &self.contents { Some(&source.table) } else { None }
    }

    /// Whether the table is whaam's own list of pictures, which are in its first column.
    #[cfg(feature = "images")]
    pub fn lists_pictures(&self) -> bool {
        matches!(&self.contents, Contents::Table(source) if source.is_image_folder)
    }

    /// The boxes, if it is a data set for detection.
    #[cfg(feature = "images")]
    pub fn annotations(&self) -> Option<&Arc<whaam_data::images::boxes::Annotations>> {
        if let Contents::Table(source) = &self.contents {
            source.annotations.as_ref()
        } else {
            None
        }
    }

    /// Where the paths in a table's cells start from.
    pub fn folder(&self) -> &'a Path {
        if let Contents::Table(source) = &self.contents { source.folder } else { Path::new("") }
    }

    /// Whether there is an array or a column called `name`.
    pub fn has(&self, name: &str) -> bool {
        self.contents.has(name)
    }

    /// The numbers in the array or the column called `name`.
    pub fn numbers(&mut self, name: &str) -> Result<Array> {
        self.contents.read(name)
    }

    /// Examples that hold only the labels in the columns or the array of these `names`.
    pub fn labels(&mut self, names: &[String], model: &Model) -> Result<Examples> {
        let name = self.data.name();
        let mut examples = Examples { table: self.table().cloned(), ..Examples::default() };
        let labels = match (&mut self.contents, names) {
            (Contents::Table(table), _) => table.positions(names).and_then(|columns| {
                table.read_labels(&columns, model, MarkEvidence::default(), &mut examples)
            }),
            (contents, [only]) => contents.read(only),
            _ => Err(error!(Options, "only a table has columns to choose")),
        };
        Ok(Examples {
            labels: Some(labels.map_err(|error| error.within(&name))?),
            name,
            ..examples
        })
    }

    /// The same contents, which are read with the options of `data`.
    pub fn read_as(mut self, data: &'a Data) -> Self {
        if let Contents::Table(table) = &mut self.contents {
            table.data = data;
        }
        Self { data, ..self }
    }

    /// The examples that a task's reader makes, with the data's name in their errors and warnings.
    pub fn read_with(&self, read: impl FnOnce() -> Result<Examples>) -> Result<Examples> {
        let name = self.data.name();
        let notes = self.contents.notes();
        let mut examples = read().map_err(|error| with_notes(error, &notes).within(&name))?;
        examples.warnings.extend(notes);
        if let Some(table) = self.table() {
            examples.warnings.extend(table.skipped_rows_warning()?);
        }
        for warning in &mut examples.warnings {
            *warning = format!("{name}: {warning}");
        }
        examples.name = name;
        Ok(examples)
    }

    /// Whether the data could be plain text or tokens, with no labels for `model`.
    pub fn lacks_labels(&self, model: &Model) -> Result<bool> {
        let lacks_labels = match &self.contents {
            Contents::Arrays(arrays) => Ok(arrays.are_unlabelled_tokens(self.data)),
            Contents::Table(table) => table.lacks_labels(model),
        };
        lacks_labels
            .map_err(|error| with_notes(error, &self.contents.notes()).within(self.data.name()))
    }

    /// Whether the data holds pairs of answers for the language model `model`.
    #[cfg_attr(not(feature = "text"), expect(unused_variables))]
    pub fn holds_pairs(&self, model: &Model) -> Result<bool> {
        match &self.contents {
            #[cfg(feature = "text")]
            Contents::Table(table) => {
                table.holds_pairs(model).map_err(|error| error.within(self.data.name()))
            }
            _ => Ok(false),
        }
    }

    /// Reads the examples, and checks that `inputs` can take them.
    pub fn encode(mut self, inputs: &ModelInputs<'_>, targets: Targets<'_>) -> Result<Examples> {
        let name = self.data.name();
        let defaults = inputs.defaults;
        for constant in &defaults.constants {
            if self.contents.has(&constant.name) {
                let array = self.contents.read(&constant.name);
                let checked = array.and_then(|array| check_constant(constant, &array));
                checked.map_err(|error| error.within(&name))?;
            }
        }
        let made_up = defaults.describe(|input| self.contents.has(input));

        let missing = MissingValues::of(&inputs.model.document)?;
        let notes = self.contents.notes();
        let encoded = match self.contents {
            Contents::Arrays(_) if matches!(targets, Targets::Pairs { .. }) => {
                Err(error!(Data, "preference tuning needs a table of texts or messages"))
            }
            Contents::Arrays(arrays) => arrays.encode(self.data, inputs, targets),
            Contents::Table(table) => table.encode(inputs, targets, &missing),
        };
        let mut examples = encoded.map_err(|error| with_notes(error, &notes).within(&name))?;
        examples.notes.extend(made_up);
        for input in examples.inputs.iter().map(|input| &input.port.name) {
            if defaults.is_fixed(input) {
                let warning = format!("its values for '{input}' are used, and not the fixed one");
                examples.warnings.push(warning);
            }
        }
        for warning in &mut examples.warnings {
            *warning = format!("{name}: {warning}");
        }
        examples.name = name;
        examples.find_classes(inputs.model, self.data)?;
        if examples.holds_users_numbers {
            examples.check_inputs(&missing)?;
        }
        Ok(examples)
    }
}

/// How a table was read may be why it fails: a column can be missing since it is on another sheet.
fn with_notes(error: Error, notes: &[String]) -> Error {
    if notes.is_empty() {
        return error;
    }
    Error::new(error.kind(), format_args!("{error} ({})", notes.join("; ")))
}

impl<'a> Contents<'a> {
    fn notes(&self) -> Vec<String> {
        match self {
            Self::Arrays(_) => Vec::new(),
            Self::Table(source) => source.table.notes.clone(),
        }
    }

    /// Whether there is an array or a column called `name`.
    fn has(&self, name: &str) -> bool {
        match self {
            Self::Arrays(arrays) => arrays.has(name),
            Self::Table(source) => source.table.has(name),
        }
    }

    /// The numbers in the array or the column called `name`.
    fn read(&mut self, name: &str) -> Result<Array> {
        match self {
            Self::Arrays(arrays) => arrays.read(name),
            Self::Table(source) => source.table.numbers(&[source.table.column(name)?], None),
        }
    }

    fn open(data: &'a Data) -> Result<Self> {
        #[cfg(feature = "images")]
        if let Some(path) = data.path()
            && let Some(source) = TableSource::of_picture_file(data, path)?
        {
            return Ok(Self::Table(source));
        }
        Ok(match &data.location {
            Location::Tensors(tensors) => Self::Arrays(Arrays::InMemory(tensors)),
            Location::Table(table) => {
                Self::Table(TableSource::new(data, Arc::clone(table), Path::new("")))
            }
            Location::Path(path) if has_extension(path, "npz") => {
                Self::Arrays(Arrays::Archive(Box::new(npz::Archive::open(path)?)))
            }
            Location::Path(path) if path.is_dir() => {
                let pictures = TableSource::of_image_folder(data, path);
                #[cfg(feature = "audio")]
                if pictures.is_err()
                    && let Some(clips) = whaam_data::audio::list(path)?
                {
                    return Ok(Self::Table(TableSource::new(data, clips.into(), path)));
                }
                Self::Table(pictures?)
            }
            Location::Path(path) => {
                let table = Table::open(path, data.encoding.as_deref())?;
                Self::Table(TableSource::new(data, table.into(), path.parent().unwrap_or(path)))
            }
        })
    }
}

/// Whether the name of the file at `path` ends in `.extension`, in any letter case.
pub(crate) fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found.eq_ignore_ascii_case(extension))
}
