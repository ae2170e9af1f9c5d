//! Reads the columns of a table that hold the labels, as numbers or as names.

use std::collections::HashSet;

use whaam_data::{Array, MarkEvidence, NumberOptions, composed, is_wide_integer};
use whaam_ir::IGNORED_LABEL;

use crate::data::examples::Examples;
use crate::data::labels::as_numbers;
use crate::data::literal;
use crate::data::table::TableSource;
use crate::model::metadata::Key;
use crate::{Model, Result};

impl TableSource<'_> {
    /// `marks` is what the inputs show of the decimal mark. Any doubts go to the `examples`.
    pub(in crate::data) fn read_labels(
        &self,
        columns: &[usize],
        model: &Model,
        marks: MarkEvidence,
        examples: &mut Examples,
    ) -> Result<Array> {
        if self.is_image_folder
            && let &[column] = columns
        {
            return self.table.text(column);
        }
        examples.warnings.extend(self.doubt_choice(columns, model)?);
        examples.warnings.extend(columns.iter().filter_map(|&column| self.table.caution(column)));
        if let &[column] = columns {
            if let Some(stated) = self.table.class_names(column) {
                if let Some(names) = self.read_stated_classes(column, stated, model, examples)? {
                    return Ok(names);
                }
            } else if self.holds_names(column, model)? {
                examples.warnings.extend(self.doubt_names(column, model)?);
                return self.table.text(column);
            }
            examples.warnings.extend(self.doubt_numbers(column, marks));
        }
        // Lists of labels may differ in length, and the loss ignores what pads them.
        let padding = Some(IGNORED_LABEL as f64);
        self.table.numbers_with(
            columns,
            NumberOptions { padding, beside: marks, ..NumberOptions::default() },
        )
    }

    fn holds_names(&self, column: usize, model: &Model) -> Result<bool> {
        if !self.table.is_numeric(column)? {
            return Ok(true);
        }
        // Most cells are numbers or empty lists. They are still names beside a list of names or
        // an id that no type of number holds, or where the model has classes such as 1, 2 and 3+.
        let classes = model.fixed_classes()?.map(|classes| classes.names);
        let named_classes = classes.filter(|classes| as_numbers(classes).is_none());
        let named_classes: HashSet<_> =
            named_classes.iter().flatten().map(|name| composed(name)).collect();
        let mut has_names = false;
        self.table.scan(|_, cells| {
            let cell = cells[column].trim();
            has_names |= literal::names(cell).is_some_and(|names| !names.is_empty())
                || is_wide_integer(cell)
                || (!named_classes.is_empty() && named_classes.contains(&composed(cell)));
            Ok(())
        })?;
        Ok(has_names)
    }

    /// Several label `columns` in the order of the model's outputs, if they are named after those.
    pub(super) fn in_order_of_outputs(
        &self,
        columns: Vec<usize>,
        model: &Model,
    ) -> Result<Vec<usize>> {
        if columns.len() < 2 {
            return Ok(columns);
        }
        let mut names: Option<Vec<String>> = model.recorded(Key::Labels)?;
        if names.is_none() {
            // A config that cannot be read is reported once the labels have been.
            let declared = || model.declared(&self.data.model_folders()).ok()?.classes;
            names = model.fixed_classes()?.or_else(declared).map(|classes| classes.names);
        }
        let Some(Ok(ordered)) = names.map(|names| self.positions(&names)) else {
            return Ok(columns);
        };
        let are_same = ordered.len() == columns.len()
            && HashSet::<&usize>::from_iter(&ordered) == HashSet::from_iter(&columns);
        Ok(if are_same { ordered } else { columns })
    }
}
