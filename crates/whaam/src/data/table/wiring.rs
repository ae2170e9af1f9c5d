//! Decides which columns feed which of a model's inputs.
//!
//! A column that is named after an input feeds that one. The others are dealt out in order: an input
//! of `[batch, 8, 8]` takes the next 64 numbers, of which a cell may hold a whole list.

use std::collections::{HashMap, HashSet};

use whaam_ir::{Port, bail, ensure, error};

use crate::data::table::Encoder;
use crate::{Error, Result};

/// The columns that feed one input.
pub(super) struct Wiring<'a> {
    pub port: &'a Port,
    pub columns: Vec<usize>,
}

impl<'a> Encoder<'a> {
    /// The columns of each input, for a table of numbers. `shapes` are those of its first row's cells.
    pub(super) fn wire(&self, shapes: &[Vec<usize>]) -> Result<Vec<Wiring<'a>>> {
        for port in &self.ports {
            ensure!(
                row_shape(port).is_some() || port.ty.rank() == 2,
                Data,
                "a table cannot feed '{}' of {}; use an .npz archive, or images with their preprocessing",
                port.name,
                port.ty
            );
        }
        let columns = self.number_columns(shapes)?;
        if let [port] = self.ports[..] {
            let has_lists = columns.iter().any(|&column| !shapes[column].is_empty());
            // Lists are measured later, where a message can show their shape.
            if columns.is_empty() || !(has_lists || fills(port, columns.len())) {
                return Err(self.wrong_column_count(&columns));
            }
            return Ok(vec![Wiring { port, columns }]);
        }

        let width = |column: usize| element_count(&shapes[column]);
        let is_one_each = columns.len() == self.ports.len();
        let named =
            self.named_among(&columns, |port, column| is_one_each || fills(port, width(column)));
        let taken: HashSet<_> = named.iter().flatten().collect();
        let mut others = columns.iter().copied().filter(|column| !taken.contains(column));
        let mut wirings = Vec::new();
        for (&port, named) in self.ports.iter().zip(&named) {
            let mut wiring = Wiring { port, columns: Vec::new() };
            let mut count = 0;
            while wiring.columns.is_empty() || !fills(port, count) {
                let Some(column) = named.or_else(|| others.next()) else {
                    return Err(self.wrong_column_count(&columns));
                };
                wiring.columns.push(column);
                count += width(column);
                if is_one_each && !shapes[column].is_empty() {
                    break;
                }
                if named.is_some() && !fills(port, count) {
                    return Err(self.wrong_column_count(&columns));
                }
            }
            wirings.push(wiring);
        }
        if others.next().is_some() {
            return Err(self.wrong_column_count(&columns));
        }
        Ok(wirings)
    }

    /// `columns`, of which there is one for each input, with each in the place of its namesake.
    #[cfg(any(feature = "images", feature = "text"))]
    pub(super) fn in_order_of_inputs(&self, columns: Vec<usize>) -> Vec<usize> {
        if columns.len() != self.ports.len() {
            return columns;
        }
        let named = self.named_among(&columns, |_, _| true);
        let mut others = columns.iter().copied().filter(|&column| !named.contains(&Some(column)));
        named.iter().filter_map(|column| column.or_else(|| others.next())).collect()
    }

    /// For each input, the one of `columns` that has its name and `can_feed` it.
    fn named_among(
        &self,
        columns: &[usize],
        can_feed: impl Fn(&Port, usize) -> bool,
    ) -> Vec<Option<usize>> {
        // The model has learnt from the columns in this order, whatever they are called.
        if self.are_columns_recorded {
            return vec![None; self.ports.len()];
        }
        let mut free: HashSet<_> = columns.iter().copied().collect();
        if free.len() < columns.len() {
            // A column that is listed twice is meant for several inputs, so only the order can tell.
            return vec![None; self.ports.len()];
        }
        let mut named = self.namesakes();
        for (namesake, port) in named.iter_mut().zip(&self.ports) {
            *namesake = namesake.filter(|column| can_feed(port, *column) && free.remove(column));
        }
        named
    }

    /// For each input, the column that it is named after.
    fn namesakes(&self) -> Vec<Option<usize>> {
        let table = &self.source.table;
        let mut by_identifier = HashMap::<_, Vec<_>>::new();
        for column in table.named_columns() {
            by_identifier.entry(as_identifier(table.name(column))).or_default().push(column);
        }
        let namesake = |port: &&Port| {
            if table.has(&port.name) {
                return table.column(&port.name).ok();
            }
            match by_identifier.get(&port.name.to_lowercase())?[..] {
                [only] => Some(only),
                _ => None,
            }
        };
        self.ports.iter().map(namesake).collect()
    }

    /// The chosen columns; or those named after the inputs; or else, for a single input, all but an
    /// index.
    fn number_columns(&self, shapes: &[Vec<usize>]) -> Result<Vec<usize>> {
        let source = self.source;
        if self.ports.iter().any(|port| port.name == "input_ids" && !source.table.has(&port.name)) {
            bail!(
                Data,
                "the model takes tokens, so its text needs a tokenizer; name one with --tokenizer"
            );
        }
        if let Some(chosen) = &self.chosen_columns {
            return Ok(chosen.clone());
        }

        let namesakes = self.namesakes();
        if self.ports.len() > 1 {
            // Where there is none, looking it up gives the error.
            let find = |(namesake, port): (Option<usize>, &&Port)| {
                namesake.map_or_else(|| source.table.column(&port.name), Ok)
            };
            return namesakes.into_iter().zip(&self.ports).map(find).collect();
        }
        // A column `x` beside `y` and `z` is only a part of an input `x`, unless it can be all of it.
        if let [Some(column)] = namesakes[..]
            && self.candidate_columns.contains(&column)
            && fills(self.ports[0], element_count(&shapes[column]))
            && (row_shape(self.ports[0]).is_some() || !shapes[column].is_empty())
        {
            return Ok(vec![column]);
        }
        let mut columns = self.candidate_columns.clone();
        columns.retain(|&column| !source.table.is_index(column));
        // Looking them up by name refuses two of the same name, which no export could record.
        source.positions(&source.names(&columns))
    }

    fn wrong_column_count(&self, columns: &[usize]) -> Error {
        let mut needed: usize = 0;
        let mut inputs = Vec::new();
        for port in &self.ports {
            needed =
                needed.saturating_add(row_shape(port).map_or(1, |shape| element_count(&shape)));
            inputs.push(format!("'{}' of {}", port.name, port.ty));
        }
        error!(
            Data,
            "expected {needed} columns beside the label, for {}; found {} ({}). Name the columns to use with --columns",
            inputs.join(" and "),
            columns.len(),
            self.source.table.list_names(columns)
        )
    }
}

/// What skl2onnx calls the input for a column, in lower case: `Size (cm)` gives `size__cm_`.
fn as_identifier(name: &str) -> String {
    let is_kept = |character: char| character.is_alphanumeric() || character == '+';
    let prefix = if name.starts_with(|first: char| first.is_ascii_digit()) { "_" } else { "" };
    format!("{prefix}{}", name.replace(|character| !is_kept(character), "_").to_lowercase())
}

/// Whether `count` numbers make one example of `port`.
pub(super) fn fills(port: &Port, count: usize) -> bool {
    row_shape(port).is_none_or(|shape| element_count(&shape) == count)
}

/// The shape of one example of `port`, if the model fixes it.
pub(super) fn row_shape(port: &Port) -> Option<Vec<usize>> {
    port.ty.shape.iter().skip(1).map(|dim| dim.size()).collect()
}

/// It saturates, since the shape may come from a damaged model.
pub(super) fn element_count(shape: &[usize]) -> usize {
    shape.iter().copied().fold(1, usize::saturating_mul)
}
