//! Judges tags: the share of words that are right, and the F1 of whole entities.
//!
//! An entity may span two windows of a long text, so a text is judged once all its windows have come.

use std::collections::{BTreeMap, HashSet};

use whaam_data::Array;
use whaam_data::text::WindowPlace;
use whaam_ir::IGNORED_LABEL;

use crate::model::metadata::Key;
use crate::task::figures::{CountsByClass, class_scores};
use crate::task::judge::{Evaluation, Judge, JudgedBatch, Trial};
use crate::task::scores::{Confusion, Outcome};
use crate::task::token_classification::WINDOW_PLACES;
use crate::task::token_classification::entities::Scheme;
use crate::task::token_classification::mistakes::Mistakes;
use crate::{Result, Scores};

pub(super) struct EntityJudge<'a> {
    places: &'a Array,
    scheme: Scheme,
    confusion: Confusion,
    /// The entities of each of the scheme's kinds.
    counts: CountsByClass,
    /// For each text that lacks some windows, the words of those that have come, by row.
    open_texts: BTreeMap<usize, BTreeMap<usize, Vec<Outcome>>>,
    /// It is set if the report will show them.
    mistakes: Option<Mistakes<'a>>,
}

impl<'a> EntityJudge<'a> {
    pub fn new(trial: &Trial<'a>) -> Result<Self> {
        let tags: Vec<String> = trial.trainer.model().recorded(Key::Classes)?.unwrap_or_default();
        let scheme = Scheme::new(&tags);
        Ok(Self {
            places: trial.examples.target(WINDOW_PLACES)?,
            confusion: Confusion::default(),
            counts: CountsByClass::new(),
            open_texts: BTreeMap::new(),
            scheme,
            mistakes: if trial.is_for_report { Mistakes::new(trial.examples, tags)? } else { None },
        })
    }

    /// Counts the entities in the `windows` of one text. Some may be missing, if they were held out.
    fn count_text(&mut self, windows: &BTreeMap<usize, Vec<Outcome>>) {
        let rows: Vec<_> = windows.keys().collect();
        for run in rows.chunk_by(|&row, &next| row + 1 == *next) {
            let words = || run.iter().flat_map(|row| &windows[row]);
            let expected = self.scheme.entities(words().map(|word| word.label as usize));
            let found = self.scheme.entities(words().map(|word| word.predicted as usize));
            for entity in &expected {
                self.counts.entry(entity.kind as i64).or_default().labelled += 1;
            }
            let expected: HashSet<_> = expected.into_iter().collect();
            for entity in &found {
                let counts = self.counts.entry(entity.kind as i64).or_default();
                counts.predicted += 1;
                counts.right += u64::from(expected.contains(entity));
            }
        }
    }
}

impl Judge for EntityJudge<'_> {
    fn add(&mut self, batch: &JudgedBatch<'_>) -> Result<()> {
        let predicted = batch.judged[0].integers();
        let labels = batch.judged[1].integers();
        let width = labels.len() / batch.rows.len();
        for (position, &row) in batch.rows.iter().enumerate() {
            let mut words = Vec::new();
            for token in position * width..(position + 1) * width {
                let outcome =
                    Outcome { label: labels[token] as i64, predicted: predicted[token] as i64 };
                if outcome.label != IGNORED_LABEL {
                    *self.confusion.counts.entry(outcome).or_default() += 1;
                    words.push(outcome);
                }
            }

            let WindowPlace { text, window_count } = WindowPlace::read(self.places, row)?;
            let mut windows = self.open_texts.remove(&text).unwrap_or_default();
            windows.insert(row, words);
            if windows.len() == window_count {
                self.count_text(&windows);
                if let Some(mistakes) = &mut self.mistakes {
                    mistakes.add(text, windows.into_values().flatten().collect());
                }
            } else {
                self.open_texts.insert(text, windows);
            }
        }
        Ok(())
    }

    fn finish(mut self: Box<Self>, loss: f64) -> Result<Evaluation> {
        for windows in std::mem::take(&mut self.open_texts).into_values() {
            self.count_text(&windows);
        }
        let right: u64 = self.counts.values().map(|counts| counts.right).sum();
        let all: u64 = self.counts.values().map(|counts| counts.labelled + counts.predicted).sum();
        let scores = Scores::of_loss(loss)
            .with("accuracy", self.confusion.accuracy().unwrap_or(0.0))
            .with("f1", 2.0 * right as f64 / all.max(1) as f64)
            .with_classes(class_scores(&self.counts, &self.scheme.kinds));
        let mut evaluation = Evaluation::new(scores);
        evaluation.confusion = Some(self.confusion);
        if let Some(mistakes) = &self.mistakes {
            evaluation.sections.extend(mistakes.section()?);
        }
        Ok(evaluation)
    }
}
