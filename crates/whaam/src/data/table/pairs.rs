//! Finds the columns of a table that hold prompts with their chosen and rejected answers.

use whaam_data::text::Layout;
use whaam_ir::{bail, ensure};

use crate::data::table::text::LANGUAGE_MODEL_COLUMNS;
use crate::data::table::{Encoder, TableSource};
use crate::model::metadata::Key;
use crate::task::language_model::is_language_model;
use crate::{Model, Result};

/// TRL's names. The prompt may be missing.
const PAIR_COLUMNS: [&str; 3] = ["prompt", "chosen", "rejected"];

impl TableSource<'_> {
    /// The columns of pairs that `model` was trained on, if this table has them.
    fn recorded_pairs(&self, model: &Model) -> Result<Option<Vec<String>>> {
        let recorded: Option<Vec<String>> = model.recorded(Key::Pairs)?;
        Ok(recorded.filter(|names| self.table.has_all(names)))
    }

    /// Whether the table is one of pairs, and nothing says that `model` should read it otherwise.
    pub fn holds_pairs(&self, model: &Model) -> Result<bool> {
        if !self.data.labels.is_empty() || !is_language_model(model)? {
            return Ok(false);
        }
        if let Some(names) = &self.data.columns {
            return Ok(*names == PAIR_COLUMNS);
        }
        if self.recorded_pairs(model)?.is_some() {
            return Ok(true);
        }
        let recorded: Option<Vec<String>> = model.recorded(Key::Columns)?;
        let has_other_texts = LANGUAGE_MODEL_COLUMNS.iter().any(|names| self.table.has_all(names))
            || recorded.is_some_and(|names| self.table.has_all(&names));
        Ok(self.table.has_all(&PAIR_COLUMNS[1..])
            && !has_other_texts
            && self.lacks_labels(model)?)
    }
}

impl Encoder<'_> {
    /// The prompt's column, if there is one, and then the chosen and the rejected answers'.
    pub(super) fn pair_columns(&self) -> Result<Vec<usize>> {
        if let Some(chosen) = &self.chosen_columns {
            return Ok(chosen.clone());
        }
        if let Some(names) = self.source.recorded_pairs(self.model)? {
            return self.source.positions(&names);
        }
        let has_prompt = self.source.table.has(PAIR_COLUMNS[0]);
        self.source.positions(&PAIR_COLUMNS[usize::from(!has_prompt)..])
    }

    pub(super) fn pair_layout(&mut self, columns: &[usize]) -> Result<Layout> {
        for port in &self.ports {
            ensure!(
                port.ty.shape[0].size().is_none(),
                Unsupported,
                "input '{}' fixes the size of a batch, and preference tuning needs it open",
                port.name
            );
        }
        if self.source.table.has("system") {
            self.examples
                .warnings
                .push("the column 'system' is not read; make it part of the prompt".into());
        }
        Ok(match *columns {
            [chosen, rejected] => Layout::Preference { prompt: None, chosen, rejected },
            [prompt, chosen, rejected] => {
                Layout::Preference { prompt: Some(prompt), chosen, rejected }
            }
            _ => bail!(
                Data,
                "expected the columns of the prompt, the chosen answer and the rejected one, found {:?}",
                self.source.names(columns)
            ),
        })
    }

    /// Tells a user who trains on other `columns` that the table has pairs too.
    pub(super) fn mention_pairs(&mut self, columns: &[usize]) {
        if self.source.data.columns.is_none() && self.source.table.has_all(&PAIR_COLUMNS[1..]) {
            self.examples.notes.push(format!(
                "{} is learnt as text; --task preference learns from 'chosen' and 'rejected' instead",
                self.source.table.list_names(columns)
            ));
        }
    }
}
