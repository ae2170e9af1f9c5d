//! Where examples come from.

pub(crate) mod examples;
#[cfg(feature = "images")]
mod images;
mod table;
#[cfg(feature = "text")]
mod text;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use whaam_data::{Array, npz};
use whaam_ir::{Port, ensure, error};

use crate::data::examples::Examples;
use crate::session::default_inputs::Filler;
use crate::trainer::labels::LABELS;
use crate::{Model, Result, Tensor};

#[derive(Clone, Debug)]
enum Source {
    Path(PathBuf),
    Tensors(Vec<(String, Tensor)>),
    Loaded(Box<Examples>),
}

/// Examples to train or evaluate on. Numbers are converted to the types of the model's inputs.
///
/// Whatever is not set here is taken from the model, if whaam trained it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Data {
    source: Source,
    labels: Vec<String>,
    columns: Option<Vec<String>>,
    encoding: Option<String>,
    tokenizer: Option<PathBuf>,
    max_length: Option<usize>,
    preprocess: Option<PathBuf>,
    flip: bool,
    crop: bool,
}

/// The labels that data is read for, with the name of their input.
#[derive(Clone, Copy, PartialEq)]
pub enum Wanted<'n> {
    /// None.
    Nothing,
    /// Those in the data.
    Labels(&'n str),
    /// A language model's, which the data need not hold.
    Tokens(&'n str),
    /// Those in the data if there are any, and else a language model's.
    Either,
}

/// What data is read for.
struct Needs<'n> {
    model: &'n Model,
    ports: &'n [Port],
    /// Makes the inputs that the data may lack.
    filler: &'n Filler,
    labels: Wanted<'n>,
}

impl Data {
    /// An `.npz` archive of arrays named after the inputs and `labels`; a folder with a folder of
    /// images for each class; or a table with a column `label`, as CSV, TSV, JSON Lines, Excel or
    /// Parquet. Images, Excel and Parquet need the crate's features of those names.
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
    pub fn from_examples(examples: Examples) -> Self {
        Self::new(Source::Loaded(examples.into()))
    }

    fn new(source: Source) -> Self {
        Self {
            source,
            labels: Vec::new(),
            columns: None,
            encoding: None,
            tokenizer: None,
            max_length: None,
            preprocess: None,
            flip: false,
            crop: false,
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

    /// Reads the examples for the inputs `ports` of `model`.
    #[doc(hidden)]
    pub fn load(
        &self,
        model: &Model,
        ports: &[Port],
        filler: &Filler,
        labels: Wanted<'_>,
    ) -> Result<Examples> {
        let needs = Needs { model, ports, filler, labels };
        let (place, examples) = match &self.source {
            Source::Loaded(examples) => return Ok((**examples).clone()),
            Source::Tensors(tensors) => {
                let names: Vec<_> = tensors.iter().map(|(name, _)| name.clone()).collect();
                let read = |name: &str| {
                    let found = tensors
                        .iter()
                        .find(|own| own.0 == name)
                        .map(|own| Arc::new(own.1.0.clone()) as Array);
                    found.ok_or_else(|| error!(Data, "there is no array '{name}'; found {names:?}"))
                };
                ("the data".into(), self.read_arrays(&names, read, &needs))
            }
            Source::Path(path)
                if path.extension().is_some_and(|own| own.eq_ignore_ascii_case("npz")) =>
            {
                let read = |mut archive: npz::Archive| {
                    self.read_arrays(&archive.names(), |name| archive.read(name), &needs)
                };
                (path.display().to_string(), npz::Archive::open(path).and_then(read))
            }
            Source::Path(path) => (path.display().to_string(), self.read_table(path, &needs)),
        };
        let (mut examples, is_derived) = examples.map_err(|error| error.within(&place))?;
        examples.notes.iter_mut().for_each(|note| note.insert_str(0, &format!("{place}: ")));
        examples.place = place;
        if !is_derived {
            examples.check_inputs()?;
        }
        Ok(examples)
    }

    /// The examples, and whether their numbers are whaam's own work and need no check.
    fn read_arrays(
        &self,
        names: &[String],
        mut read: impl FnMut(&str) -> Result<Array>,
        needs: &Needs<'_>,
    ) -> Result<(Examples, bool)> {
        ensure!(
            self.columns.is_none() && self.labels.len() <= 1,
            Options,
            "only a table has columns to choose"
        );
        ensure!(
            self.tokenizer.is_none() && self.preprocess.is_none() && !self.flip && !self.crop,
            Options,
            "arrays are used as they are, with no tokenizer or preprocessing"
        );
        let (mut examples, has) =
            (Examples::default(), |name: &str| names.iter().any(|own| own == name));
        for port in
            needs.ports.iter().filter(|port| has(&port.name) || !needs.filler.fills(&port.name))
        {
            examples.add(port, read(&port.name)?, None)?;
        }
        let name = match (self.labels.first(), needs.labels) {
            (Some(name), _) => name.as_str(),
            (_, Wanted::Labels(own) | Wanted::Tokens(own)) if has(own) => own,
            _ => LABELS,
        };
        let can_do_without = self.labels.is_empty() && !has(name) && has("input_ids");
        examples.is_language =
            can_do_without && matches!(needs.labels, Wanted::Tokens(_) | Wanted::Either);
        if needs.labels != Wanted::Nothing && !examples.is_language {
            examples.labels = Some(read(name)?);
        }
        Ok((examples, false))
    }
}
