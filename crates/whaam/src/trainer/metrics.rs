//! How well a model does.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use whaam_ir::{IGNORED_LABEL, Tensor};
use whaam_train::{LabelKind, LossKind, mean};

/// How well a model did on some examples.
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

/// [`Metrics`] as checkpoints hold them.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Metrics")]
pub(crate) struct Stored {
    loss: f64,
    accuracy: Option<f64>,
    f1: Option<f64>,
    perplexity: Option<f64>,
}

/// How often each label, the first of the pair, got each prediction.
pub type Confusion = BTreeMap<(i64, i64), u64>;

/// What [`Metrics`] are computed from, in a form that adds up over batches.
#[derive(Clone, Default)]
pub(crate) struct Tally {
    pub loss_sum: f64,
    pub loss_count: f64,
    pub confusion: Confusion,
}

impl Tally {
    /// Adds the outputs of a step or an evaluation.
    pub fn add(&mut self, outputs: &[Tensor], kind: &LossKind) {
        let [loss, count] = [0, 1].map(|position| outputs[position].floats()[0]);
        (self.loss_sum, self.loss_count) = (self.loss_sum + loss * count, self.loss_count + count);
        let [_, _, predicted, labels] = outputs else { return };
        let pairs = labels
            .integers()
            .into_iter()
            .zip(predicted.integers())
            .map(|pair| (pair.0 as i64, pair.1 as i64));
        for (label, guess) in pairs.filter(|pair| pair.0 != IGNORED_LABEL) {
            // A vocabulary has too many pairs.
            let pair = if kind.labels() == LabelKind::Tokens {
                (1, i64::from(label == guess))
            } else {
                (label, guess)
            };
            *self.confusion.entry(pair).or_default() += 1;
        }
    }

    pub fn metrics(&self, kind: &LossKind) -> Metrics {
        let (loss, total) =
            (mean(self.loss_sum, self.loss_count), self.confusion.values().sum::<u64>() as f64);
        // For each class, its right predictions, and its labels and predictions together.
        let mut classes = BTreeMap::<i64, [f64; 2]>::new();
        for (&(label, guess), &times) in &self.confusion {
            [label, guess]
                .into_iter()
                .for_each(|class| classes.entry(class).or_default()[1] += times as f64);
            classes.entry(label).or_default()[0] += if label == guess { times as f64 } else { 0.0 };
        }
        let accuracy =
            (total > 0.0).then(|| classes.values().map(|class| class[0]).sum::<f64>() / total);
        classes.retain(|&class, _| class == 1 || kind.labels() != LabelKind::Probabilities);
        let f1 = mean(
            classes.values().map(|[right, all]| 2.0 * right / all).fold(0.0, |sum, own| sum + own),
            classes.len() as f64,
        );
        let is_language = kind.labels() == LabelKind::Tokens;
        Metrics {
            loss,
            accuracy,
            f1: accuracy.and((!is_language).then_some(f1)),
            perplexity: is_language.then(|| loss.exp().min(f64::MAX)),
        }
    }
}
