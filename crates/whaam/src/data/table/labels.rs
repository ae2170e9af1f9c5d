//! Reads the columns of a table that hold the labels, as numbers or as names.

use std::collections::HashSet;

use whaam_data::{Array, composed};
use whaam_ir::IGNORED_LABEL;

use crate::data::labels::as_numbers;
use crate::data::literal;
use crate::data::table::TableSource;
use crate::model::metadata::Key;
use crate::{Model, Result};

impl TableSource<'_> {
    pub(super) fn read_labels(&self, columns: &[usize], model: &Model) -> Result<Array> {
        if let &[column] = columns
            && (self.is_image_folder || self.holds_names(column, model)?)
        {
            return self.table.text(column);
        }
        // Lists of labels may differ in length, and the loss ignores what pads them.
        self.table.numbers(columns, Some(IGNORED_LABEL as f64))
    }

    fn holds_names(&self, column: usize, model: &Model) -> Result<bool> {
        if !self.table.is_numeric(column)? {
            return Ok(true);
        }
        // Most cells are numbers or empty lists. They are still names beside a list of names, or
        // where the model has classes such as 1, 2 and 3+.
        let classes = model.fixed_classes()?.map(|classes| classes.names);
        let named_classes = classes.filter(|classes| as_numbers(classes).is_none());
        let named_classes: HashSet<_> =
            named_classes.iter().flatten().map(|name| composed(name)).collect();
        let mut has_names = false;
        self.table.scan(|_, cells| {
            let cell = cells[column].trim();
            has_names |= literal::names(cell).is_some_and(|names| !names.is_empty())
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
