//! Feeds a model from the columns of a table.

use std::path::Path;
use std::sync::Arc;

use whaam_data::Table;
use whaam_ir::{DType, IGNORED_LABEL, Port, bail, ensure, error};

use super::{Data, Needs, Wanted};
use crate::Result;
use crate::data::examples::Examples;
use crate::model::metadata::{Key, json};
use crate::trainer::labels::as_numbers;

/// The labels are in the first of these columns, unless another is named.
const LABEL_COLUMNS: [&str; 2] = ["label", "labels"];

/// A table that is being read.
pub(super) struct Reading<'r> {
    pub table: Arc<Table>,
    /// The inputs that it must feed.
    pub ports: Vec<&'r Port>,
    /// The columns that the user or the model names for them.
    pub chosen: Option<Vec<usize>>,
    /// All columns but the labels.
    pub others: Vec<usize>,
    pub examples: Examples,
}

fn positions(table: &Table, names: &[String]) -> Result<Vec<usize>> {
    names.iter().map(|name| table.column(name)).collect()
}

impl Data {
    fn label_columns(&self, table: &Table, needs: &Needs<'_>) -> Result<Vec<usize>> {
        let recorded: Option<Vec<String>> = needs.model.recorded(Key::Labels)?;
        let own = if let Wanted::Labels(own) | Wanted::Tokens(own) = needs.labels {
            Some(own)
        } else {
            None
        };
        let usual = [LABEL_COLUMNS[0]]
            .into_iter()
            .chain(own)
            .chain(LABEL_COLUMNS)
            .find(|name| table.has(name));
        match (recorded.filter(|names| names.iter().all(|name| table.has(name))), usual) {
            _ if !self.labels.is_empty() => positions(table, &self.labels),
            (Some(names), _) => positions(table, &names),
            (_, None) if !matches!(needs.labels, Wanted::Labels(_)) => Ok(Vec::new()),
            (_, usual) => Ok(vec![table.column(usual.unwrap_or(LABEL_COLUMNS[0]))?]),
        }
    }

    /// The examples, and whether their numbers are whaam's own work and need no check.
    pub(super) fn read_table(&self, path: &Path, needs: &Needs<'_>) -> Result<(Examples, bool)> {
        let (model, is_folder) = (needs.model, path.is_dir());
        let table = Arc::new(match is_folder {
            #[cfg(feature = "images")]
            true => whaam_data::images::list(path)?,
            #[cfg(not(feature = "images"))]
            true => bail!(Unsupported, "a folder of images needs the crate's feature 'images'"),
            false => Table::open(path, self.encoding.as_deref())?,
        });
        let labels = self.label_columns(&table, needs)?;
        let chosen = match (&self.columns, model.recorded::<Vec<String>>(Key::Columns)?) {
            _ if is_folder => None,
            (Some(chosen), _) => Some(positions(&table, chosen)?),
            (_, recorded) => recorded.map(|names| positions(&table, &names)).transpose().map_err(|error| {
                error!(Data, "{error}. The model was trained on that column; name the columns to use others")
            })?,
        };
        let is_language = matches!(needs.labels, Wanted::Tokens(_))
            || (needs.labels == Wanted::Either && labels.is_empty());
        let mut reading = Reading {
            ports: needs
                .ports
                .iter()
                .filter(|port| table.has(&port.name) || !needs.filler.fills(&port.name))
                .collect(),
            others: table
                .named_columns()
                .into_iter()
                .filter(|column| !labels.contains(column))
                .collect(),
            examples: Examples {
                is_language,
                table: Some(Arc::clone(&table)),
                notes: table.notes.clone(),
                ..Examples::default()
            },
            table: Arc::clone(&table),
            chosen,
        };
        let is_recorded = |key: Key| {
            model.document.metadata(key.name()).is_some()
                && !reading.ports.iter().all(|port| table.has(&port.name))
        };
        let has_images = is_folder || self.preprocess.is_some() || is_recorded(Key::Preprocess);
        let has_text = self.tokenizer.is_some() || is_recorded(Key::Tokenizer);
        ensure!(
            has_images || !(self.flip || self.crop),
            Options,
            "only images can be flipped and cropped"
        );
        ensure!(
            has_text || self.max_length.is_none(),
            Options,
            "a largest length needs a tokenizer"
        );
        let columns = match () {
            #[cfg(feature = "images")]
            () if has_images => reading.images(
                self,
                model,
                if is_folder { path } else { path.parent().unwrap_or(path) },
            )?,
            #[cfg(feature = "text")]
            () if has_text => reading.text(self, model)?,
            () if has_images || has_text => {
                bail!(Unsupported, "images and text need the crate's features 'images' and 'text'")
            }
            () => reading.numbers()?,
        };

        let (mut examples, names) = (reading.examples, |columns: &[usize]| {
            Vec::from_iter(columns.iter().map(|&at| table.name(at).to_string()))
        });
        let reads_labels =
            needs.labels != Wanted::Nothing && !labels.is_empty() && examples.labels.is_none();
        if reads_labels {
            let has_names = model.classes().is_some_and(|classes| as_numbers(&classes).is_none());
            examples.labels = Some(match labels[..] {
                [only] if is_folder || has_names || !table.is_numeric(only)? => table.text(only)?,
                _ => table.numbers(&labels, Some(IGNORED_LABEL as f64))?,
            });
        }
        if !is_folder {
            examples.columns = names(&columns);
            examples.recipe.push((Key::Columns, json(&examples.columns).into()));
            examples.recipe.extend(
                (reads_labels && !self.labels.is_empty())
                    .then(|| (Key::Labels, json(&names(&labels)).into())),
            );
        }
        Ok((examples, has_images || has_text))
    }
}

impl Reading<'_> {
    /// Deals the columns out to the inputs in order, and returns them.
    fn numbers(&mut self) -> Result<Vec<usize>> {
        let (table, ports) = (&self.table, &self.ports);
        let lacks_tokens =
            ports.iter().any(|port| port.name == "input_ids" && !table.has(&port.name));
        let columns = match self.chosen.clone() {
            _ if lacks_tokens => {
                bail!(Data, "the model takes tokens, so its text needs a tokenizer")
            }
            Some(chosen) => chosen,
            None if ports.len() > 1 => {
                ports.iter().map(|port| table.column(&port.name)).collect::<Result<_>>()?
            }
            None => self
                .others
                .iter()
                .map(|&column| table.column(table.name(column)))
                .collect::<Result<_>>()?,
        };
        let row_of = |port: &Port| {
            port.ty.shape.iter().skip(1).map(|dim| dim.size()).collect::<Option<Vec<_>>>()
        };
        let width = |row: &[usize]| row.iter().fold(1_usize, |all, &len| all.saturating_mul(len));
        let needed = ports
            .iter()
            .map(|port| row_of(port).map_or(1, |row| width(&row)))
            .fold(0, usize::saturating_add);
        let misfit = |found: usize| {
            let described: Vec<_> =
                ports.iter().map(|port| format!("'{}' of {}", port.name, port.ty)).collect();
            error!(
                Data,
                "expected {needed} columns beside the label, for {}; found {found}. Name the columns to use",
                described.join(" and ")
            )
        };
        let mut rest = &columns[..];
        for &port in ports {
            let (row, is_open) = (row_of(port), row_of(port).is_none() && port.ty.rank() == 2);
            ensure!(
                row.is_some() || is_open,
                Data,
                "a table cannot feed '{}' of {}; use an .npz archive, or images with their preprocessing",
                port.name,
                port.ty
            );
            // A column may hold a list in each cell.
            let taken = match &row {
                _ if ports.len() == 1 => rest.len(),
                Some(row) if columns.len() != ports.len() => width(row),
                _ => 1,
            };
            let own = rest
                .split_off(..taken)
                .filter(|own| !own.is_empty())
                .ok_or_else(|| misfit(columns.len()))?;
            let has_lists = table.with_row(0, |_, cells| {
                Ok(own.iter().any(|&at| cells[at].trim().starts_with('[')))
            })?;
            if !has_lists && row.as_ref().is_some_and(|row| width(row) != own.len()) {
                return Err(misfit(columns.len()));
            }
            let array = match own {
                [only] if port.ty.dtype == DType::String => table.text(*only)?,
                _ => table.numbers(own, is_open.then_some(0.0))?,
            };
            let row = row.filter(|row| width(row) == width(&array.shape()[1..]));
            self.examples.add(port, array, row)?;
        }
        if rest.is_empty() { Ok(columns) } else { Err(misfit(columns.len())) }
    }

    /// The chosen columns, or else all that are not mostly numbers.
    #[cfg(any(feature = "images", feature = "text"))]
    pub(super) fn wordy_columns(&self) -> Result<Vec<usize>> {
        if let Some(chosen) =
            self.chosen.clone().or((self.others.len() == 1).then(|| self.others.clone()))
        {
            return Ok(chosen);
        }
        let wordy = self
            .others
            .iter()
            .filter_map(|&at| self.table.is_numeric(at).map(|is| (!is).then_some(at)).transpose());
        wordy.collect()
    }
}
