//! Has a model write a text for each example, and compares those with the expected ones.

use whaam_data::BatchOptions;

use super::metrics::TextMetrics;
use super::{EXPECTED, Writer};
use crate::data::examples::Examples;
use crate::model::metadata::Key;
use crate::task::judge::{Cell, Evaluation, Judge, JudgedBatch, Sample, Section, Trial};
use crate::trainer::distributed::Ranks;
use crate::{Result, Scores};

/// How many examples the report shows before and after training, and how many of the worst.
const SAMPLE_COUNT: usize = 6;
const MISTAKE_COUNT: usize = 10;

pub(crate) struct TextJudge<'a> {
    examples: &'a Examples,
    writer: Box<dyn Writer + 'a>,
    /// Those among which the writing is divided.
    ranks: Ranks,
    metrics: Box<dyn TextMetrics>,
    /// The table's column with each example's source text, or the path of its clip.
    input_column: Option<usize>,
    /// Those of the first rows.
    samples: Vec<Sample>,
    /// The worst come first.
    mistakes: Vec<Mistake>,
}

struct Mistake {
    wrongness: f64,
    sample: Sample,
}

impl<'a> TextJudge<'a> {
    /// Each of the trainer's ranks has its `writer` write only a share of the texts.
    pub(in crate::task) fn boxed(
        trial: &Trial<'a>,
        writer: impl Writer + 'a,
        metrics: impl TextMetrics + 'static,
    ) -> Result<Box<dyn Judge + 'a>> {
        Self::on_ranks(trial, trial.trainer.ranks().clone(), writer, metrics)
    }

    /// With [`Ranks::One`], every rank's `writer` is asked for every text.
    pub(in crate::task) fn on_ranks(
        trial: &Trial<'a>,
        ranks: Ranks,
        writer: impl Writer + 'a,
        metrics: impl TextMetrics + 'static,
    ) -> Result<Box<dyn Judge + 'a>> {
        let columns: Vec<String> =
            trial.trainer.model().recorded(Key::Columns)?.unwrap_or_default();
        let table = trial.examples.table.as_ref();
        Ok(Box::new(Self {
            examples: trial.examples,
            writer: Box::new(writer),
            ranks,
            metrics: Box::new(metrics),
            input_column: columns.first().and_then(|name| table?.column(name).ok()),
            samples: Vec::new(),
            mistakes: Vec::new(),
        }))
    }

    fn input_of(&self, row: usize) -> Result<String> {
        let Some((table, column)) = self.examples.table.as_ref().zip(self.input_column) else {
            return Ok(String::new());
        };
        // A clip inside a table may have no name.
        let cell = table.with_row(row, |_, cells| Ok(cells[column].to_string()))?;
        if cell.is_empty() { table.locate(row) } else { Ok(cell) }
    }
}

impl Judge for TextJudge<'_> {
    fn add(&mut self, batch: &JudgedBatch<'_>) -> Result<()> {
        let write = |rows: &[usize]| self.writer.write(self.examples, rows);
        let written = self.ranks.write_in_shares(batch.rows, &write)?;
        let expected = self.examples.target(EXPECTED)?.take(batch.rows, BatchOptions::default())?;
        for ((&row, found), expected) in batch.rows.iter().zip(written).zip(expected.texts()) {
            let expected = expected.trim();
            let wrongness = self.metrics.add(expected, &found);
            let input = self.input_of(row)?;
            let sample = || Sample {
                row,
                input: input.clone(),
                expected: expected.into(),
                found: found.clone(),
            };
            self.samples.push(sample());
            if wrongness > 0.0 {
                self.mistakes.push(Mistake { wrongness, sample: sample() });
            }
        }
        self.samples.sort_by_key(|sample| sample.row);
        self.samples.truncate(SAMPLE_COUNT);
        self.mistakes.sort_by(|left, right| right.wrongness.total_cmp(&left.wrongness));
        self.mistakes.truncate(MISTAKE_COUNT);
        Ok(())
    }

    fn finish(self: Box<Self>, loss: f64) -> Result<Evaluation> {
        let mut evaluation = Evaluation::new(self.metrics.added_to(Scores::of_loss(loss)));
        evaluation.samples = self.samples;
        let mut rows = Vec::new();
        for Mistake { sample, .. } in self.mistakes {
            rows.push([sample.input, sample.expected, sample.found].map(Cell::Text).into());
        }
        if !rows.is_empty() {
            evaluation.sections.push(Section {
                title: "Worst mistakes".into(),
                note: "These texts are the furthest from the expected ones.".into(),
                columns: ["Input", "Expected", "Written"].map(String::from).into(),
                rows,
            });
        }
        Ok(evaluation)
    }
}
