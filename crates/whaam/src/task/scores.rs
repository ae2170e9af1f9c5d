//! How well a model does: the counts that add up over batches, and the metrics that follow from them.

use std::collections::BTreeMap;
use std::fmt;

use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};
use whaam_ir::{IGNORED_LABEL, Tensor};

use crate::task::Task;
use crate::task::figures::{ClassScores, CountsByClass, Residuals, count_flags};

/// How well a model did on some examples, as a list of metrics that starts with `loss`.
///
/// Which others there are depends on the task. It displays as `loss 0.1021, accuracy 97.22%`, and
/// serialises as an object.
#[derive(Clone, Debug, PartialEq)]
pub struct Scores {
    metrics: Vec<Score>,
    classes: Vec<ClassScores>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Score {
    name: String,
    value: f64,
}

/// How well a model did on some examples. [`Scores`] is the same as a list.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Metrics {
    /// The mean loss.
    pub loss: f64,
    /// The share of right predictions, when a classifier or a language model is evaluated.
    pub accuracy: Option<f64>,
    /// A classifier's F1: the mean over the classes that occur, or for a binary cross-entropy that
    /// of the label 1.
    pub f1: Option<f64>,
    /// A language model's perplexity.
    pub perplexity: Option<f64>,
    /// A regression's mean absolute error.
    pub mae: Option<f64>,
    /// A regression's R², as the mean over the output's columns.
    pub r2: Option<f64>,
}

impl Scores {
    /// The mean loss.
    pub fn loss(&self) -> f64 {
        self.get("loss").unwrap_or(f64::NAN)
    }

    /// The metric called `name`, such as `accuracy`, if the task has it.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.metrics.iter().find(|score| score.name == name).map(|score| score.value)
    }

    /// The name and the value of each metric.
    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.metrics.iter().map(|score| (score.name.as_str(), score.value))
    }

    /// A classifier's figures for each class that occurs. The scores in a run's history have none.
    pub fn classes(&self) -> &[ClassScores] {
        &self.classes
    }

    fn empty() -> Self {
        Self { metrics: Vec::new(), classes: Vec::new() }
    }

    pub(crate) fn of_loss(loss: f64) -> Self {
        Self::empty().with("loss", loss)
    }

    pub(crate) fn with_classes(self, classes: Vec<ClassScores>) -> Self {
        Self { classes, ..self }
    }

    pub(crate) fn without_classes(&self) -> Self {
        Self { metrics: self.metrics.clone(), classes: Vec::new() }
    }

    /// Whether the metric called `name` is better here than in `other`. A NaN is the worst.
    pub(crate) fn is_better_than(&self, other: &Self, name: &str) -> bool {
        let Some(value) = self.get(name) else { return false };
        let Some(other) = other.get(name).filter(|value| !value.is_nan()) else {
            return !value.is_nan();
        };
        let is_an_error = matches!(kind_of(name), "loss" | "perplexity" | "mae" | "wer" | "cer");
        if is_an_error { value < other } else { value > other }
    }

    /// Adds each metric to a JSON `object`, and then the classes by their names.
    pub(crate) fn serialize_into<M: SerializeMap>(&self, object: &mut M) -> Result<(), M::Error> {
        for (name, value) in self.iter() {
            object.serialize_entry(name, &value)?;
        }
        if self.classes.is_empty() {
            return Ok(());
        }
        object.serialize_entry("classes", &ByName(&self.classes))
    }

    pub(crate) fn with(mut self, name: &str, value: f64) -> Self {
        self.metrics.push(Score { name: name.into(), value });
        self
    }

    pub(crate) fn list(&self) -> &[Score] {
        &self.metrics
    }

    pub(crate) fn to_metrics(&self) -> Metrics {
        Metrics {
            loss: self.loss(),
            accuracy: self.get("accuracy"),
            f1: self.get("f1"),
            perplexity: self.get("perplexity"),
            mae: self.get("mae"),
            r2: self.get("r2"),
        }
    }
}

/// The metric in `name`, which for a model with several outputs is `OUTPUT/METRIC`.
fn kind_of(name: &str) -> &str {
    name.rsplit_once('/').map_or(name, |(_, metric)| metric)
}

struct ByName<'a>(&'a [ClassScores]);

impl Serialize for ByName<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|class| (&class.name, class)))
    }
}

impl From<Metrics> for Scores {
    fn from(metrics: Metrics) -> Self {
        let mut scores = Self::of_loss(metrics.loss);
        let Metrics { accuracy, f1, perplexity, mae, r2, .. } = metrics;
        for (name, value) in [
            ("accuracy", accuracy),
            ("f1", f1),
            ("perplexity", perplexity),
            ("mae", mae),
            ("r2", r2),
        ] {
            if let Some(value) = value {
                scores = scores.with(name, value);
            }
        }
        scores
    }
}

impl Score {
    /// Its name, as people write it.
    pub fn title(&self) -> &str {
        if self.name == "f1" { "F1" } else { &self.name }
    }

    /// Its value, as people read it.
    pub fn text(&self) -> String {
        let value = self.value;
        match kind_of(&self.name) {
            "accuracy" | "agreement" | "exact_match" | "recall_at_1" | "wer" | "cer" => {
                format!("{:.2}%", 100.0 * value)
            }
            "psnr" => format!("{value:.2} dB"),
            "chrf" => format!("{value:.2}"),
            "perplexity" if value < 1e6 => format!("{value:.2}"),
            "perplexity" => format!("{value:.2e}"),
            _ => format!("{value:.4}"),
        }
    }
}

impl fmt::Display for Scores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = self.list().iter().map(|score| format!("{} {}", score.title(), score.text()));
        f.write_str(&shown.collect::<Vec<_>>().join(", "))
    }
}

impl Serialize for Scores {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_map(None)?;
        self.serialize_into(&mut object)?;
        object.end()
    }
}

impl<'de> Deserialize<'de> for Scores {
    /// A checkpoint may hold a null for a metric that its task does not have.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut scores = Self::empty();
        for (name, value) in Map::<String, Value>::deserialize(deserializer)? {
            if let Some(value) = value.as_f64() {
                scores = scores.with(&name, value);
            }
        }
        Ok(scores)
    }
}

/// What scores are computed from, in a form that adds up over batches.
#[derive(Clone, Default)]
pub(crate) struct Tally {
    pub loss: LossSum,
    pub confusion: Confusion,
    /// For rows of outputs that each say yes or no, the counts of the answer yes by column.
    pub flags: CountsByClass,
    pub residuals: Residuals,
}

impl Tally {
    /// Adds the results of an evaluation: those of [`LossSum::of_batch`], and for a loss on classes
    /// or a regression then the predictions and the labels.
    pub fn add(&mut self, results: &[Tensor], task: &dyn Task) {
        self.loss.add(LossSum::of_batch(results));
        if let [_, _, predictions, labels, ..] = results {
            self.count(predictions, labels, task);
        }
    }

    /// Adds `predictions` and `labels`, which are class numbers or a regression's floats.
    pub fn count(&mut self, predictions: &Tensor, labels: &Tensor, task: &dyn Task) {
        if labels.dtype().is_float() {
            return self.residuals.add(predictions, labels);
        }
        if let &[_, width @ (2..)] = labels.shape() {
            count_flags(&mut self.flags, width, &predictions.integers(), &labels.integers());
        }
        for (label, predicted) in labels.integers().into_iter().zip(predictions.integers()) {
            let outcome = Outcome { label: label as i64, predicted: predicted as i64 };
            if outcome.label != IGNORED_LABEL {
                *self.confusion.counts.entry(task.counted_as(outcome)).or_default() += 1;
            }
        }
    }
}

/// A sum of losses, with the number of labels that they are for. A checkpoint holds it as a pair.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(from = "[f64; 2]", into = "[f64; 2]")]
pub(crate) struct LossSum {
    pub sum: f64,
    pub count: f64,
}

impl LossSum {
    /// From the results of a step or an evaluation, which start with the mean loss and its count.
    pub fn of_batch(results: &[Tensor]) -> Self {
        let mean = results[0].floats()[0];
        let count = results[1].floats()[0];
        Self { sum: mean * count, count }
    }

    pub fn add(&mut self, other: Self) {
        self.sum += other.sum;
        self.count += other.count;
    }

    /// A batch all of whose labels are ignored has a mean of 0, and not NaN.
    pub fn mean(self) -> f64 {
        if self.count > 0.0 { self.sum / self.count } else { self.sum }
    }
}

impl From<[f64; 2]> for LossSum {
    fn from([sum, count]: [f64; 2]) -> Self {
        Self { sum, count }
    }
}

impl From<LossSum> for [f64; 2] {
    fn from(loss: LossSum) -> Self {
        [loss.sum, loss.count]
    }
}

/// The class that one label names, and the class that the model chose.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Outcome {
    pub label: i64,
    pub predicted: i64,
}

impl Outcome {
    pub fn is_right(self) -> bool {
        self.label == self.predicted
    }
}

/// A confusion matrix, without its empty cells.
#[derive(Clone, Default)]
pub(crate) struct Confusion {
    pub counts: BTreeMap<Outcome, u64>,
}

impl Confusion {
    /// The share of right predictions, if there are any predictions.
    pub fn accuracy(&self) -> Option<f64> {
        let total: u64 = self.counts.values().sum();
        let right_cells = self.counts.iter().filter(|(outcome, _)| outcome.is_right());
        let right: u64 = right_cells.map(|(_, count)| count).sum();
        (total > 0).then(|| right as f64 / total as f64)
    }

    /// The F1 of each class that occurs as a label or as a prediction: twice its right predictions,
    /// over all its labels and predictions together.
    pub fn f1_by_class(&self) -> BTreeMap<i64, f64> {
        let mut f1_by_class = BTreeMap::new();
        for (class, counts) in self.by_class() {
            let occurrences = counts.labelled + counts.predicted;
            f1_by_class.insert(class, 2.0 * counts.right as f64 / occurrences as f64);
        }
        f1_by_class
    }

    #[cfg(any(feature = "images", feature = "report"))]
    pub fn count(&self, outcome: Outcome) -> u64 {
        self.counts.get(&outcome).copied().unwrap_or(0)
    }
}
