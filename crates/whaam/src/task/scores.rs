//! How well a model does: the counts that add up over batches, and the metrics that follow from them.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};
use whaam_ir::{IGNORED_LABEL, Tensor};

use crate::task::Task;

/// How well a model did on some examples, as a list of metrics that starts with `loss`.
///
/// Which others there are depends on the task. It displays as `loss 0.1021, accuracy 97.22%`, and
/// serialises as an object.
#[derive(Clone, Debug, PartialEq)]
pub struct Scores(Vec<Score>);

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
}

impl Scores {
    /// The mean loss.
    pub fn loss(&self) -> f64 {
        self.get("loss").unwrap_or(f64::NAN)
    }

    /// The metric called `name`, such as `accuracy`, if the task has it.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.0.iter().find(|score| score.name == name).map(|score| score.value)
    }

    /// The name and the value of each metric.
    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().map(|score| (score.name.as_str(), score.value))
    }

    pub(crate) fn of_loss(loss: f64) -> Self {
        Self(Vec::new()).with("loss", loss)
    }

    pub(crate) fn with(mut self, name: &str, value: f64) -> Self {
        self.0.push(Score { name: name.into(), value });
        self
    }

    pub(crate) fn list(&self) -> &[Score] {
        &self.0
    }

    pub(crate) fn to_metrics(&self) -> Metrics {
        Metrics {
            loss: self.loss(),
            accuracy: self.get("accuracy"),
            f1: self.get("f1"),
            perplexity: self.get("perplexity"),
        }
    }
}

impl From<Metrics> for Scores {
    fn from(metrics: Metrics) -> Self {
        let mut scores = Self::of_loss(metrics.loss);
        let Metrics { accuracy, f1, perplexity, .. } = metrics;
        for (name, value) in [("accuracy", accuracy), ("f1", f1), ("perplexity", perplexity)] {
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
        match self.name.as_str() {
            "accuracy" | "agreement" => format!("{:.2}%", 100.0 * value),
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
        serializer.collect_map(self.iter())
    }
}

impl<'de> Deserialize<'de> for Scores {
    /// A checkpoint may hold a null for a metric that its task does not have.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut scores = Self(Vec::new());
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
}

impl Tally {
    /// Adds the results of an evaluation: those of [`LossSum::of_batch`], and for a loss on classes
    /// then the predictions and the labels.
    pub fn add(&mut self, results: &[Tensor], task: &dyn Task) {
        self.loss.add(LossSum::of_batch(results));
        let [_, _, predictions, labels, ..] = results else { return };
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
        let mut occurrences = BTreeMap::<i64, u64>::new();
        for (outcome, count) in &self.counts {
            *occurrences.entry(outcome.label).or_default() += count;
            *occurrences.entry(outcome.predicted).or_default() += count;
        }

        let mut f1_by_class = BTreeMap::new();
        for (class, occurrences) in occurrences {
            let right = self.count(Outcome { label: class, predicted: class });
            f1_by_class.insert(class, 2.0 * right as f64 / occurrences as f64);
        }
        f1_by_class
    }

    pub fn count(&self, outcome: Outcome) -> u64 {
        self.counts.get(&outcome).copied().unwrap_or(0)
    }
}
