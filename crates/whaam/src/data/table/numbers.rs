//! Feeds a model from columns of numbers, and of strings where its inputs take those.

use whaam_data::{Array, MarkEvidence, Marker, NumberOptions, is_missing};
use whaam_ir::{DType, ensure, error};

use crate::data::table::Encoder;
use crate::data::table::wiring::{Wiring, element_count, row_shape};
use crate::{Error, Result};

impl Encoder<'_> {
    /// Adds every input to the examples, and returns the columns that it read. The `label_columns`
    /// will be read too, and so may settle the decimal mark.
    pub(super) fn encode_numbers(&mut self, label_columns: &[usize]) -> Result<Vec<usize>> {
        self.examples.holds_users_numbers = true;
        let table = &self.source.table;
        let mut shapes = table.first_shapes()?;
        // Beside an input of strings, a cell such as `[deleted]` is no list.
        if self.ports.iter().all(|port| port.ty.dtype == DType::String) {
            shapes.fill(Vec::new());
        }
        let wirings = self.wire(&shapes)?;
        for wiring in wirings.iter().filter(|wiring| wiring.port.ty.dtype != DType::String) {
            self.marks = self.marks.or(table.mark_evidence(&wiring.columns));
        }
        let marks = self.marks.or(table.mark_evidence(label_columns));

        for wiring in &wirings {
            self.encode_wiring(wiring, &shapes, marks)?;
        }
        Ok(wirings.into_iter().flat_map(|wiring| wiring.columns).collect())
    }

    /// Adds one input to the examples. `shapes` are those of the first row's cells.
    pub(super) fn encode_wiring(
        &mut self,
        wiring: &Wiring<'_>,
        shapes: &[Vec<usize>],
        marks: MarkEvidence,
    ) -> Result<()> {
        let array = if wiring.port.ty.dtype == DType::String {
            self.read_strings(wiring)?
        } else {
            self.check_nesting(wiring, shapes)?;
            self.read_numbers(wiring, marks)?
        };
        // Rows of the wrong size keep their own shape, which the error then shows.
        let found_elements = element_count(&array.shape()[1..]);
        let row_shape =
            row_shape(wiring.port).filter(|shape| element_count(shape) == found_elements);
        self.examples.add_input(wiring.port, array, row_shape)
    }

    fn read_numbers(&mut self, wiring: &Wiring<'_>, marks: MarkEvidence) -> Result<Array> {
        let Wiring { port, columns } = wiring;
        let options = NumberOptions {
            // Only an input of open length can take lists of different lengths.
            padding: if row_shape(port).is_none() { Some(0.0) } else { None },
            dtype: Some(port.ty.dtype),
            markers: self.missing.markers(&port.name),
            beside: marks,
        };
        let array = self.source.table.numbers_with(columns, options);
        let array = array.map_err(|error| self.with_cure(error, columns))?;
        if array.length(0)?.is_some() {
            let name = &port.name;
            let note =
                format!("The lists for '{name}' differ in length, so they are padded with 0");
            self.examples.notes.push(note);
        }
        Ok(array)
    }

    /// Adds to an `error` in reading `columns` as numbers what to do about one that holds something else.
    fn with_cure(&self, error: Error, columns: &[usize]) -> Error {
        let table = &self.source.table;
        let Ok(&[column, ..]) = table.columns_of_words(columns).as_deref() else { return error };
        let first_cell = table.with_row(0, |_, cells| Ok(cells[column].trim().to_lowercase()));
        let extension = first_cell.as_deref().ok().and_then(|cell| cell.rsplit_once('.'));
        let cure = match extension.map(|(_, extension)| extension) {
            Some("wav" | "flac" | "mp3") => "sound files need the model's --preprocess",
            Some("png" | "jpg" | "jpeg" | "bmp" | "tif" | "tiff" | "webp") => {
                "pictures need the model's --preprocess"
            }
            _ => "text needs the model's --tokenizer",
        };
        let name = table.name(column);
        error!(
            Data,
            "{error}. If '{name}' is to feed the model, {cure}; if not, name those that do with --columns"
        )
    }

    fn read_strings(&self, wiring: &Wiring<'_>) -> Result<Array> {
        let markers = self.missing.markers(&wiring.port.name);
        self.source.table.texts(&wiring.columns, &|position, cell| {
            let trimmed = cell.trim();
            for spelling in [cell, trimmed] {
                if self.missing.is_unusual_category(&wiring.port.name, position, spelling) {
                    return Some(spelling.into());
                }
            }
            match Marker::at(markers, position) {
                Some(Marker::Text(marker)) if is_missing(cell) => Some(marker.clone()),
                _ if trimmed.is_empty() => None,
                _ => Some(trimmed.into()),
            }
        })
    }

    /// Nested lists are read in row-major order, which would scramble `[32, 32, 3]` for `[3, 32, 32]`.
    fn check_nesting(&self, wiring: &Wiring<'_>, shapes: &[Vec<usize>]) -> Result<()> {
        let Wiring { port, columns } = wiring;
        let &[column] = &columns[..] else { return Ok(()) };
        let Some(expected) = row_shape(port) else { return Ok(()) };
        let long_axes =
            |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&len| len != 1));
        let found_axes = long_axes(&shapes[column]);
        let expected_axes = long_axes(&expected);
        ensure!(
            found_axes.len() != expected_axes.len()
                || found_axes.len() < 2
                || found_axes == expected_axes,
            Data,
            "input '{}': expected {}, but column '{}' holds lists of shape {:?}",
            port.name,
            port.ty,
            self.source.table.name(column),
            shapes[column]
        );
        Ok(())
    }
}
