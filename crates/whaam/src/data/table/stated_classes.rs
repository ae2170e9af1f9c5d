//! Labels whose file says what their numbers stand for, as a `ClassLabel` of Hugging Face's `datasets`
//! does.

use std::collections::{HashMap, HashSet};

use whaam_data::{Array, composed};
use whaam_ir::{IGNORED_LABEL, ensure};

use crate::data::examples::Examples;
use crate::data::labels::as_numbers;
use crate::data::table::TableSource;
use crate::model::classes::{ClassSource, Classes};
use crate::{Model, Result};

impl TableSource<'_> {
    /// The labels in `column` as the names of the model's classes, if it has all of the `stated` ones.
    /// Otherwise they stay numbers, and the `examples` learn their names if the model has none.
    pub(super) fn read_stated_classes(
        &self,
        column: usize,
        stated: &[String],
        model: &Model,
        examples: &mut Examples,
    ) -> Result<Option<Array>> {
        let table = &self.table;
        let mut has_lists = false;
        let mut occurring = HashSet::new();
        table.scan(|place, cells| {
            let cell = table.cell(place, cells, column)?;
            if cell.starts_with('[') {
                has_lists = true;
            } else if let Ok(class) = cell.parse::<usize>()
                && class < stated.len()
            {
                occurring.insert(class);
            } else if cell.parse() != Ok(IGNORED_LABEL) {
                let why =
                    format!("{cell} is none of the data's classes; a test split has no labels");
                return Err(table.bad_cell(place, column, why));
            }
            Ok(())
        })?;

        // A config that cannot be read is reported once the labels have been.
        let declared = || model.declared(&self.data.model_folders()).ok()?.classes;
        let Some(classes) = model.fixed_classes()?.or_else(declared) else {
            // With only some of the classes, a new head is no wider than they need. Names that are
            // numbers could later not be told from positions.
            if occurring.len() == stated.len() && as_numbers(stated).is_none() {
                examples.classes =
                    Some(Classes { names: stated.into(), source: ClassSource::Stated });
            }
            return Ok(None);
        };

        let Some(positions) = positions_among(stated, &classes.names) else {
            let first = &stated[0];
            examples.notes.push(format!(
                "The data's classes, from '{first}' on, have other names than the model's, so their numbers count"
            ));
            return Ok(None);
        };
        if has_lists {
            ensure!(
                positions.into_iter().eq(0..stated.len()),
                Data,
                "column '{}' numbers its classes in another order than {} does; renumber it",
                table.name(column),
                classes.source
            );
            return Ok(None);
        }
        let name_of = |cell: &str| match cell.parse::<usize>() {
            Ok(class) => classes.names[positions[class]].clone(),
            Err(_) => IGNORED_LABEL.to_string(),
        };
        table.texts(&[column], &|_, cell| Some(name_of(cell))).map(Some)
    }
}

/// Where each of `names` is among `classes`, if all are. Letter case counts only where it must.
fn positions_among(names: &[String], classes: &[String]) -> Option<Vec<usize>> {
    let find_all = |key: &dyn Fn(&str) -> String| {
        let positions: HashMap<_, _> = classes.iter().map(|class| key(class)).zip(0..).collect();
        if positions.len() < classes.len() {
            return None;
        }
        names.iter().map(|name| positions.get(&key(name)).copied()).collect()
    };
    find_all(&composed).or_else(|| find_all(&|name| composed(name).to_lowercase()))
}
