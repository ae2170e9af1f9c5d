//! The sums behind a classifier's figures for each class, and behind a regression's metrics.

use std::collections::{BTreeMap, HashSet};

use serde::Serialize;
use whaam_ir::Tensor;

use crate::task::scores::Confusion;

/// How well a classifier does on one class.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ClassScores {
    /// Its name, or else its number.
    #[serde(skip)]
    pub name: String,
    /// The share of right ones among the predictions of this class, or 0 if there are none.
    pub precision: f64,
    /// The share of its labels that were predicted, or 0 if there are none.
    pub recall: f64,
    /// The number of labels with this class.
    pub count: u64,
    #[serde(skip)]
    pub(crate) predicted: u64,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct ClassCounts {
    pub labelled: u64,
    pub predicted: u64,
    /// Those that are both.
    pub right: u64,
}

/// The counts of each class that occurs, by its number.
pub(crate) type CountsByClass = BTreeMap<i64, ClassCounts>;

impl Confusion {
    pub fn by_class(&self) -> CountsByClass {
        let mut classes = CountsByClass::new();
        for (outcome, count) in &self.counts {
            classes.entry(outcome.label).or_default().labelled += count;
            let predicted = classes.entry(outcome.predicted).or_default();
            predicted.predicted += count;
            if outcome.is_right() {
                predicted.right += count;
            }
        }
        classes
    }
}

/// Adds to `classes` a batch of rows that say yes or no to each of `width` classes.
pub(super) fn count_flags(
    classes: &mut CountsByClass,
    width: usize,
    predicted: &[i128],
    labels: &[i128],
) {
    for (position, (&predicted, &label)) in predicted.iter().zip(labels).enumerate() {
        if predicted != 0 || label != 0 {
            let counts = classes.entry((position % width) as i64).or_default();
            counts.labelled += u64::from(label != 0);
            counts.predicted += u64::from(predicted != 0);
            counts.right += u64::from(predicted == label);
        }
    }
}

/// The figures of `classes`, which are called by the model's `names` as far as it has any.
pub(crate) fn class_scores(classes: &CountsByClass, names: &[String]) -> Vec<ClassScores> {
    let share = |part: u64, whole: u64| part as f64 / whole.max(1) as f64;
    let mut seen = HashSet::new();
    let mut scores = Vec::new();
    for (&class, counts) in classes {
        let mut name = names.get(class as usize).cloned().unwrap_or_else(|| class.to_string());
        // ImageNet has two classes called crane.
        if !seen.insert(name.clone()) {
            name = format!("{name}_{class}");
        }
        scores.push(ClassScores {
            name,
            precision: share(counts.right, counts.predicted),
            recall: share(counts.right, counts.labelled),
            count: counts.labelled,
            predicted: counts.predicted,
        });
    }
    scores
}

/// How far a regression's outputs are from their labels.
#[derive(Clone, Default)]
pub(crate) struct Residuals {
    /// One for each column of a table of outputs. Outputs of more axes count as a single column.
    columns: Vec<ColumnResiduals>,
}

#[derive(Clone, Copy, Default)]
struct ColumnResiduals {
    count: f64,
    absolute: f64,
    squared: f64,
    mean_label: f64,
    /// The sum of the labels' squared distances from their mean.
    spread: f64,
}

impl Residuals {
    pub fn add(&mut self, outputs: &Tensor, labels: &Tensor) {
        let width = if let &[_, width] = labels.shape() { width } else { 1 };
        if self.columns.len() < width {
            self.columns.resize(width, ColumnResiduals::default());
        }
        for (position, (output, label)) in
            outputs.floats().into_iter().zip(labels.floats()).enumerate()
        {
            let column = &mut self.columns[position % width];
            column.count += 1.0;
            column.absolute += (output - label).abs();
            column.squared += (output - label).powi(2);
            // Welford's update keeps its digits where the labels are large and close together.
            let distance = label - column.mean_label;
            column.mean_label += distance / column.count;
            column.spread += distance * (label - column.mean_label);
        }
    }

    /// The mean absolute error, if there are any labels.
    pub fn mae(&self) -> Option<f64> {
        let count: f64 = self.columns.iter().map(|column| column.count).sum();
        let absolute: f64 = self.columns.iter().map(|column| column.absolute).sum();
        (count > 0.0).then(|| absolute / count)
    }

    /// The mean of the columns' R². As in scikit-learn, one whose labels are all the same has 1 if it
    /// is predicted exactly, and else 0.
    pub fn r2(&self) -> f64 {
        let mut sum = 0.0;
        for column in &self.columns {
            sum += if column.spread > 0.0 {
                1.0 - column.squared / column.spread
            } else {
                f64::from(column.squared == 0.0)
            };
        }
        sum / self.columns.len() as f64
    }
}
