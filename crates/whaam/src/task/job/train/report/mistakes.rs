//! The report's table of the examples on which a classifier or a regression is furthest off.

use whaam_edit::Ending;
use whaam_ir::IGNORED_LABEL;
use whaam_train::LabelKind;

use super::text_section;
use crate::data::examples::Examples;
use crate::model::metadata::Key;
use crate::task::classes::{Exclusivity, probabilities};
use crate::task::judge::{JudgedBatch, Section};
use crate::tensor::as_feed;
use crate::trainer::fit::batches::Batches;
use crate::{Result, Trainer};

const SHOWN_MISTAKES: usize = 20;
/// An example is shown by no more than this many characters of its cells.
const LONGEST_INPUT: usize = 300;
/// A regression with more outputs than this is no table to read.
const MOST_VALUES: usize = 16;

struct Mistake {
    row: usize,
    /// The higher, the worse.
    size: f64,
    label: String,
    prediction: String,
}

/// Finds the mistakes in one batch after another.
struct Finder<'a> {
    trainer: &'a Trainer,
    labels: LabelKind,
    ending: Ending,
    class_names: Vec<String>,
    worst: Vec<Mistake>,
}

/// There is none for tasks with a judge of their own, nor for pictures, which have their own section.
pub(super) fn section(
    trainer: &Trainer,
    batches: &Batches,
    ending: Ending,
) -> Result<Option<Section>> {
    let labels = trainer.label_kind();
    let note = match labels {
        LabelKind::Classes { .. } | LabelKind::Probabilities => {
            "These are the wrong predictions whose labels got the lowest probability."
        }
        LabelKind::Values => "These are the predictions that are furthest from their labels.",
        _ => return Ok(None),
    };
    if trainer.task().prepares() || trainer.model().has_recorded(Key::Preprocess) {
        return Ok(None);
    }
    let class_names = batches.class_names(trainer)?;
    let mut finder = Finder { trainer, labels, ending, class_names, worst: Vec::new() };
    batches.with_inputs().for_each_judged(trainer, &mut |batch| finder.add(batch))?;

    let columns: Vec<String> = trainer.model().recorded(Key::Columns)?.unwrap_or_default();
    let mut rows = Vec::new();
    for Mistake { row, label, prediction, .. } in finder.worst {
        let examples = &batches.examples;
        let place = match &examples.table {
            Some(table) => table.locate(row)?,
            None => format!("example {row}"),
        };
        rows.push(vec![place, input_text(examples, &columns, row)?, label, prediction]);
    }
    Ok(text_section("Worst mistakes", note, &["place", "input", "label", "prediction"], rows))
}

impl Finder<'_> {
    fn add(&mut self, batch: &JudgedBatch<'_>) -> Result<()> {
        let [predicted, labels] = batch.judged else { return Ok(()) };
        let labels_each = labels.count() / batch.rows.len();
        let is_readable = match self.labels {
            LabelKind::Classes { .. } => labels_each == 1,
            LabelKind::Probabilities => labels_each > 0 && labels.shape().len() <= 2,
            _ => (1..=MOST_VALUES).contains(&labels_each),
        };
        if !is_readable {
            return Ok(());
        }
        let outputs = if self.labels == LabelKind::Values {
            predicted.floats()
        } else {
            let outputs = self.trainer.run(&as_feed(batch.tensors))?;
            outputs.values().next().map(|scores| scores.0.floats()).unwrap_or_default()
        };

        let labels = labels.floats();
        let outputs = outputs.chunks((outputs.len() / batch.rows.len()).max(1));
        for ((&row, labels), outputs) in
            batch.rows.iter().zip(labels.chunks(labels_each)).zip(outputs)
        {
            self.worst.extend(match (self.labels, labels) {
                (LabelKind::Values, _) => wrong_values(row, labels, outputs),
                (_, &[label]) => self.wrong_class(row, label, outputs),
                _ => self.wrong_flags(row, labels, outputs),
            });
        }
        self.worst.sort_by(|first, second| second.size.total_cmp(&first.size));
        self.worst.truncate(SHOWN_MISTAKES);
        Ok(())
    }

    fn wrong_class(&self, row: usize, label: f64, scores: &[f64]) -> Option<Mistake> {
        if label == IGNORED_LABEL as f64 {
            return None;
        }
        let label = label as usize;
        let probabilities = probabilities(scores, self.ending, Exclusivity::OneClass);
        let by_probability = |&first: &usize, &second: &usize| {
            probabilities[first].total_cmp(&probabilities[second])
        };
        // The last of equals is the maximum, and the first wins a tie.
        let predicted = (0..probabilities.len()).rev().max_by(by_probability)?;
        let size = -*probabilities.get(label)?;
        (predicted != label).then(|| Mistake {
            row,
            size,
            label: self.describe(label, &probabilities),
            prediction: self.describe(predicted, &probabilities),
        })
    }

    /// For `labels` that say yes or no to each class.
    fn wrong_flags(&self, row: usize, labels: &[f64], scores: &[f64]) -> Option<Mistake> {
        let probabilities = probabilities(scores, self.ending, Exclusivity::AnyNumber);
        let errors = labels
            .iter()
            .zip(&probabilities)
            .map(|(label, probability)| (label - probability).abs());
        let size = errors.fold(0.0, f64::max);
        let listed = |flags: &[f64]| {
            let classes = (0..flags.len()).filter(|&class| flags[class] > 0.5);
            Vec::from_iter(classes.map(|class| self.describe(class, &probabilities))).join(", ")
        };
        (size > 0.5).then(|| Mistake {
            row,
            size,
            label: listed(labels),
            prediction: listed(&probabilities),
        })
    }

    fn describe(&self, class: usize, probabilities: &[f64]) -> String {
        let name = self.class_names.get(class).cloned().unwrap_or_else(|| class.to_string());
        format!("{name} ({:.0}%)", 100.0 * probabilities[class])
    }
}

fn wrong_values(row: usize, labels: &[f64], outputs: &[f64]) -> Option<Mistake> {
    let size: f64 = labels.iter().zip(outputs).map(|(label, output)| (label - output).abs()).sum();
    let listed = |values: &[f64]| {
        Vec::from_iter(values.iter().map(|&value| (value as f32).to_string())).join(", ")
    };
    (size > 0.0).then(|| Mistake { row, size, label: listed(labels), prediction: listed(outputs) })
}

/// The start of those cells of `row` that feed the model, if the examples are from a table.
fn input_text(examples: &Examples, columns: &[String], row: usize) -> Result<String> {
    let Some(table) = &examples.table else { return Ok(String::new()) };
    let text = table.with_row(row, |_, cells| {
        let fed = columns.iter().filter_map(|name| table.column(name).ok());
        Ok(Vec::from_iter(fed.map(|column| cells[column])).join(" | "))
    })?;
    Ok(match text.char_indices().nth(LONGEST_INPUT) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    })
}
