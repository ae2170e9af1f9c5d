//! Warns of labels that can be read, but may not mean what they are taken for.

use whaam_data::{MarkEvidence, is_missing};

use crate::data::labels::LABELS;
use crate::data::table::TableSource;
use crate::model::metadata::Key;
use crate::{Model, Result};

/// What stands around the digits of an amount, such as `$1,200` or `12.5 %`.
const UNITS: [char; 5] = ['$', '€', '£', '¥', '%'];

impl TableSource<'_> {
    /// The warning about label `columns` that were found by their usual name, beside other candidates.
    pub(super) fn doubt_choice(&self, columns: &[usize], model: &Model) -> Result<Option<String>> {
        let &[column] = columns else { return Ok(None) };
        let recorded: Option<Vec<String>> = model.recorded(Key::Labels)?;
        let others = recorded
            .unwrap_or_else(|| Vec::from_iter(self.table.has(LABELS).then(|| LABELS.into())));
        if !self.data.labels.is_empty()
            || others.is_empty()
            || self.positions(&others).is_ok_and(|others| others == columns)
        {
            return Ok(None);
        }
        Ok(Some(format!(
            "the labels are read from the column '{}', and not from '{}'; --label chooses",
            self.table.name(column),
            others.join("', '")
        )))
    }

    /// The warnings about a `column` whose cells are taken for names of classes.
    pub(super) fn doubt_names(&self, column: usize, model: &Model) -> Result<Vec<String>> {
        // Such a model refuses any label that is none of its classes.
        if model.fixed_classes()?.is_some() {
            return Ok(Vec::new());
        }
        let mut first_gap = None;
        let mut first_amount = None;
        let mut amounts = 0;
        for row in 0..self.table.count() {
            self.table.with_row(row, |_, cells| {
                let cell = cells[column].trim();
                let is_formula_error = cell.starts_with('#') && cell.ends_with(['!', '?']);
                if first_gap.is_none() && (is_missing(cell) || is_formula_error) {
                    first_gap = Some(format!("'{cell}' in {}", self.table.locate(row)?));
                }
                if is_amount(cell) {
                    amounts += 1;
                    first_amount.get_or_insert_with(|| cell.to_string());
                }
                Ok(())
            })?;
        }

        let mut warnings = Vec::new();
        if let Some(gap) = first_gap {
            warnings
                .push(format!("the label {gap} is taken for a class, and not for a missing label"));
        }
        if let Some(amount) = first_amount
            && 2 * amounts > self.table.count()
        {
            warnings.push(format!(
                "labels such as '{amount}' are taken for names of classes; \
                 to predict an amount, write it without units or thousands separators"
            ));
        }
        Ok(warnings)
    }

    /// The warning about a `column` of numbers, given what the `inputs` show of the decimal mark.
    pub(super) fn doubt_numbers(&self, column: usize, inputs: MarkEvidence) -> Option<String> {
        if !self.table.mark_evidence(&[column]).has_comma || inputs.has_comma {
            return None;
        }
        Some(format!(
            "the commas in column '{}' are taken for decimal ones; write a list of labels as [1, 2]",
            self.table.name(column)
        ))
    }
}

/// Whether `cell` is a number but for a unit, or for commas between its thousands.
fn is_amount(cell: &str) -> bool {
    cell.contains(|character| character == ',' || UNITS.contains(&character))
        && cell.replace(UNITS, "").replace([',', ' '], "").parse::<f64>().is_ok()
}
