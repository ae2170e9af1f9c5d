//! Feeds a model from the columns of a table.
//!
//! This file finds the columns that hold the labels, and decides whether the others are numbers,
//! texts or paths to images. Each of those has its own file. A folder of images is a table too, of
//! each image's path and class.

#[cfg(feature = "audio")]
mod audio;
#[cfg(feature = "images")]
pub(crate) mod images;
mod label_cells;
mod labels;
mod loss_inputs;
mod numbers;
#[cfg(feature = "text")]
mod pairs;
#[cfg(feature = "images")]
mod picture_files;
mod stated_classes;
#[cfg(feature = "text")]
mod text;
mod wiring;

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use whaam_data::{MarkEvidence, Table};
use whaam_ir::{Port, bail, ensure, error};

#[cfg(feature = "audio")]
use crate::data::clips::find_clips;
use crate::data::examples::Examples;
use crate::data::labels::LABELS;
use crate::data::missing::MissingValues;
use crate::data::source::{ModelInputs, Targets};
use crate::model::metadata::{Key, to_json};
use crate::{Data, Model, Result};

/// The column that holds the labels, unless another is named.
pub(crate) const LABEL_COLUMN: &str = "label";

/// An opened table.
pub(super) struct TableSource<'a> {
    pub data: &'a Data,
    pub table: Arc<Table>,
    /// Where the paths in its cells start from.
    pub folder: &'a Path,
    /// Whether it is whaam's own list of pictures, and no table of the user's.
    pub is_image_folder: bool,
    #[cfg(feature = "images")]
    pub annotations: Option<Arc<whaam_data::images::boxes::Annotations>>,
}

/// What the columns that feed the model hold.
#[derive(Clone, Copy, PartialEq)]
enum Cells {
    Numbers,
    Text,
    ImagePaths,
    /// Clips or their paths, in this column.
    #[cfg(feature = "audio")]
    Clips(usize),
}

/// Makes a model's inputs from a table's columns. Columns are known by their position.
struct Encoder<'a> {
    source: &'a TableSource<'a>,
    model: &'a Model,
    /// The inputs that the table must feed.
    ports: Vec<&'a Port>,
    /// The columns that the user or the model's metadata names for those.
    chosen_columns: Option<Vec<usize>>,
    /// Whether those are the ones that the model was trained on, in that order.
    are_columns_recorded: bool,
    /// All columns but the labels.
    candidate_columns: Vec<usize>,
    missing: &'a MissingValues,
    /// What the inputs of numbers show of the decimal mark.
    marks: MarkEvidence,
    examples: Examples,
}

impl<'a> TableSource<'a> {
    pub fn new(data: &'a Data, table: Arc<Table>, folder: &'a Path) -> Self {
        Self {
            data,
            table,
            folder,
            is_image_folder: false,
            #[cfg(feature = "images")]
            annotations: None,
        }
    }

    #[cfg(feature = "images")]
    pub fn of_image_folder(data: &'a Data, folder: &'a Path) -> Result<Self> {
        let table = whaam_data::images::list(folder)?.into();
        Ok(Self { is_image_folder: true, ..Self::new(data, table, folder) })
    }

    #[cfg(not(feature = "images"))]
    pub fn of_image_folder(_: &'a Data, _: &'a Path) -> Result<Self> {
        bail!(Unsupported, "a folder of images needs the crate's feature 'images'")
    }

    pub fn lacks_labels(&self, model: &Model) -> Result<bool> {
        Ok(self.label_columns(model, Targets::None)?.is_empty())
    }

    pub fn encode(
        mut self,
        inputs: &ModelInputs<'_>,
        targets: Targets<'_>,
        missing: &MissingValues,
    ) -> Result<Examples> {
        let model = inputs.model;
        let ports = inputs.fed_by(|name| self.table.has(name));
        if targets == Targets::None
            && ports.iter().all(|port| missing.covers(&port.name))
            && let Some(table) = self.table.with_blank_rows()?
        {
            self.table = table.into();
        }
        ensure!(self.table.count() > 0, Data, "the table is empty");

        let label_columns = self.label_columns(model, targets)?;
        let mut candidate_columns = self.table.named_columns();
        let mut excluded: HashSet<_> = label_columns.iter().copied().collect();
        excluded.extend(self.data.set_aside.iter().filter_map(|name| self.table.column(name).ok()));
        for constant in &inputs.defaults.constants {
            excluded.extend(self.table.column(&constant.name).ok());
        }
        candidate_columns.retain(|column| !excluded.contains(column));

        let mut recorded: Option<Vec<String>> = model.recorded(Key::Columns)?;
        // Pairs have a record of their own, since the model goes on to read other texts.
        let are_pairs = matches!(targets, Targets::Pairs { .. });
        if are_pairs {
            recorded = None;
        } else if self.data.may_be_renamed {
            recorded.take_if(|names| self.positions(names).is_err());
        }
        let mut encoder = Encoder {
            source: &self,
            model,
            ports,
            chosen_columns: self.chosen_columns(recorded.as_deref())?,
            are_columns_recorded: recorded.is_some()
                && (self.data.columns.is_none() || self.data.columns == recorded),
            candidate_columns,
            missing,
            marks: MarkEvidence::default(),
            examples: Examples {
                table: Some(Arc::clone(&self.table)),
                warnings: self.table.notes.clone(),
                ..Examples::default()
            },
        };
        encoder.examples.warnings.extend(self.table.skipped_rows_warning()?);

        let wants_labels = targets != Targets::None && !label_columns.is_empty();
        let loss_inputs = encoder.set_loss_inputs_apart()?;
        let cells = if are_pairs { Cells::Text } else { encoder.cells()? };
        let input_columns = match cells {
            _ if encoder.ports.is_empty() && !loss_inputs.is_empty() => Vec::new(),
            Cells::Numbers => {
                encoder.encode_numbers(if wants_labels { &label_columns } else { &[] })?
            }
            #[cfg(feature = "text")]
            Cells::Text => encoder.encode_text(targets)?,
            #[cfg(feature = "images")]
            Cells::ImagePaths => encoder.encode_images()?,
            #[cfg(feature = "audio")]
            Cells::Clips(column) => encoder.encode_clips(column).map(|()| vec![column])?,
            #[cfg(not(all(feature = "images", feature = "text")))]
            _ => {
                bail!(Unsupported, "images and text need the crate's features 'images' and 'text'")
            }
        };
        encoder.encode_loss_inputs(&loss_inputs, inputs.ports)?;
        let feeding = encoder.describe(&input_columns, cells);
        let Encoder { mut examples, marks, .. } = encoder;
        examples
            .warnings
            .extend(input_columns.iter().filter_map(|&column| self.table.caution(column)));

        // A folder's columns are whaam's invention, so no later table should be held to them.
        if !self.is_image_folder && !input_columns.is_empty() {
            examples.notes.insert(0, feeding);
            let key = if are_pairs { Key::Pairs } else { Key::Columns };
            examples.add_metadata(key, to_json(&self.names(&input_columns)));
        }
        // The tokenizer has already made a language model's labels.
        if wants_labels && examples.labels.is_none() {
            examples.labels =
                Some(self.read_labels(&label_columns, model, marks, &mut examples)?);
            if !self.is_image_folder && !self.data.labels.is_empty() {
                examples.add_metadata(Key::Labels, to_json(&self.names(&label_columns)));
            }
        }
        Ok(examples)
    }

    fn names(&self, columns: &[usize]) -> Vec<String> {
        columns.iter().map(|&column| self.table.name(column).to_string()).collect()
    }

    pub fn positions(&self, names: &[impl AsRef<str>]) -> Result<Vec<usize>> {
        names.iter().map(|name| self.table.column(name.as_ref())).collect()
    }

    /// The columns that the user names, or those that the model was trained on, or a usual one.
    /// They are looked for even where no labels are wanted, since they must not feed the model.
    fn label_columns(&self, model: &Model, targets: Targets<'_>) -> Result<Vec<usize>> {
        let recorded: Option<Vec<String>> = model.recorded(Key::Labels)?;
        if !self.data.labels.is_empty() {
            return self.in_order_of_outputs(self.positions(&self.data.labels)?, model);
        }
        if let Some(names) = recorded
            && names.iter().all(|name| self.table.has(name))
        {
            return self.positions(&names);
        }
        let usual_names = [LABEL_COLUMN, targets.input().unwrap_or(LABELS), LABELS];
        match usual_names.into_iter().find(|name| self.table.has(name)) {
            Some(name) => self.positions(&[name]),
            // This fails, with a message that lists the table's columns.
            None if matches!(targets, Targets::Labels { .. }) => {
                self.positions(&[LABEL_COLUMN]).map_err(|error| {
                    error!(Data, "{error}. Name the column with the labels with --label")
                })
            }
            None => Ok(Vec::new()),
        }
    }

    /// The columns that the user names for the inputs, or else those that the model was trained on.
    fn chosen_columns(&self, recorded: Option<&[String]>) -> Result<Option<Vec<usize>>> {
        if self.is_image_folder {
            return Ok(None);
        }
        if let Some(names) = &self.data.columns {
            return self.positions(names).map(Some);
        }
        let Some(names) = recorded else { return Ok(None) };
        self.positions(names).map(Some).map_err(|error| {
            error!(Data, "{error}. The model was trained on that column; --columns chooses others")
        })
    }
}

impl Encoder<'_> {
    /// What the cells hold, as the user's options or the model's metadata say.
    fn cells(&self) -> Result<Cells> {
        let TableSource { data, table, is_image_folder, .. } = self.source;
        #[cfg(feature = "audio")]
        if !is_image_folder && let Some(column) = find_clips(table, data, self.model)? {
            ensure!(!data.flip && !data.crop, Options, "only images can be flipped and cropped");
            return Ok(Cells::Clips(column));
        }
        // A table with a column for each input holds finished tokens or pixels.
        let is_encoded =
            !data.needs_recorded_steps && self.ports.iter().all(|port| table.has(&port.name));
        let was_trained_with = |key| !is_encoded && self.model.has_recorded(key);
        let has_images =
            *is_image_folder || data.preprocess.is_some() || was_trained_with(Key::Preprocess);
        #[cfg(feature = "images")]
        let has_images = has_images || self.finds_pictures()?;
        let has_text = data.tokenizer.is_some()
            || was_trained_with(Key::Tokenizer)
            || (!is_encoded && self.model.tokenizer_folder().is_some());

        if !has_images && (data.flip || data.crop) {
            bail!(Options, "only images can be flipped and cropped");
        }
        ensure!(
            has_text || data.max_length.is_none(),
            Options,
            "--max-length counts tokens, so it needs a tokenizer"
        );
        Ok(if has_images {
            Cells::ImagePaths
        } else if has_text {
            Cells::Text
        } else {
            Cells::Numbers
        })
    }

    /// The chosen columns, or the only one, or else all that are not mostly numbers or dates.
    #[cfg(any(feature = "images", feature = "text"))]
    fn non_numeric_columns(&self) -> Result<Vec<usize>> {
        if let Some(chosen) = &self.chosen_columns {
            return Ok(self.in_order_of_inputs(chosen.clone()));
        }
        if self.candidate_columns.len() == 1 {
            return Ok(self.candidate_columns.clone());
        }
        let table = &self.source.table;
        let mut columns = table.columns_of_words(&self.candidate_columns)?;
        // An index of paths may be all there is.
        if columns.iter().any(|&column| !table.is_index(column)) {
            columns.retain(|&column| !table.is_index(column));
        }
        Ok(self.in_order_of_inputs(columns))
    }

    /// Says which `columns` feed the model, and why, unless the user has named them.
    fn describe(&self, columns: &[usize], cells: Cells) -> String {
        let names = self.source.table.list_names(columns);
        if columns.len() == 1 {
            return format!("Feeding the column {names}");
        }
        let reason = if self.are_columns_recorded {
            ", as the model was trained".into()
        } else if cells != Cells::Numbers {
            String::new()
        } else if let [first, .., last] = self.ports[..] {
            format!(", to the inputs '{}' to '{}'", first.name, last.name)
        } else if self.chosen_columns.is_none() {
            ", as in the table, since the model records no names. --columns sets another order"
                .into()
        } else {
            String::new()
        };
        format!("Feeding {} columns in the order {names}{reason}", columns.len())
    }
}
