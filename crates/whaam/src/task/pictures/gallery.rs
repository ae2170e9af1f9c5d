//! Keeps the examples on which a model does worst, as rows of pictures for the report.

use whaam_data::BatchOptions;
use whaam_data::images::draw::Preview;
use whaam_data::images::{Preprocess, RgbImage};
use whaam_ir::{Tensor, error};

use super::answers::as_f32;
use super::input::{layout_of, size_in};
use crate::Result;
use crate::data::examples::Examples;
use crate::model::metadata::Key;
use crate::task::judge::{Cell, Section, Trial};

const SHOWN_EXAMPLES: usize = 8;

/// The worst examples of an evaluation so far.
pub(super) struct Gallery<'a, T> {
    examples: &'a Examples,
    preprocess: Preprocess,
    is_wanted: bool,
    /// The worst comes first.
    kept: Vec<Kept<T>>,
}

pub(super) struct Kept<T> {
    /// Higher is better.
    quality: f64,
    pub row: usize,
    pub details: T,
}

impl<'a, T> Gallery<'a, T> {
    /// It stays empty unless `trial` is for the report.
    pub fn new(trial: &Trial<'a>) -> Result<Self> {
        let preprocess = trial.trainer.model().recorded(Key::Preprocess)?;
        let preprocess =
            preprocess.ok_or_else(|| error!(Internal, "no preprocessing is recorded"))?;
        Ok(Self {
            examples: trial.examples,
            preprocess,
            is_wanted: trial.is_for_report,
            kept: Vec::new(),
        })
    }

    /// Keeps the `details` of the example in `row`, if its `quality` is among the lowest.
    pub fn offer(&mut self, row: usize, quality: f64, details: impl FnOnce() -> T) {
        let position = self.kept.partition_point(|kept| kept.quality <= quality);
        if self.is_wanted && position < SHOWN_EXAMPLES {
            self.kept.insert(position, Kept { quality, row, details: details() });
            self.kept.truncate(SHOWN_EXAMPLES);
        }
    }

    /// The input of the example in `row`, as a batch of one.
    pub fn input(&self, row: usize) -> Result<Tensor> {
        self.examples.inputs[0].array.take(&[row], BatchOptions::default())
    }

    /// The picture that the model saw in `row`.
    pub fn preview(&self, row: usize) -> Result<Preview> {
        let input = as_f32(&self.input(row)?)?;
        Ok(Preview::of(&self.picture(input.as_slice()?, input.shape())?))
    }

    /// The picture of one example's `values`, in a batch of this `shape`.
    pub fn picture(&self, values: &[f32], shape: &[usize]) -> Result<RgbImage> {
        let pixels =
            layout_of(shape).ok_or_else(|| error!(Internal, "{shape:?} holds no pictures"))?;
        Ok(self.preprocess.to_picture(values, pixels, size_in(shape)))
    }

    /// A table of the examples that were kept, if any were. Each row has the example's name, and then
    /// its `cells` under the other `columns`.
    pub fn section(
        &self,
        note: String,
        columns: &[&str],
        cells: &dyn Fn(&Kept<T>) -> Result<Vec<Cell>>,
    ) -> Result<Option<Section>> {
        let mut rows = Vec::new();
        for kept in &self.kept {
            let name = match &self.examples.table {
                Some(table) => table.locate(kept.row)?,
                None => format!("example {}", kept.row + 1),
            };
            let mut row = vec![Cell::Text(name)];
            row.extend(cells(kept)?);
            rows.push(row);
        }
        let columns = ["example"].iter().chain(columns).map(ToString::to_string).collect();
        let title = "The worst mistakes".into();
        Ok((!rows.is_empty()).then_some(Section { title, note, columns, rows }))
    }
}

pub(super) fn png_cell(preview: &Preview) -> Result<Cell> {
    preview.to_png().map(Cell::Png)
}
