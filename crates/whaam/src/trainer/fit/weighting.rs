//! The weights with which examples, and the labels of rare classes, count in a training step.
//!
//! An evaluation counts everything once, so that its loss is the one that `eval` gives for the export.

use std::collections::BTreeMap;
use std::sync::Arc;

use whaam_data::{Array, BatchOptions};
use whaam_ir::{DType, IGNORED_LABEL, Tensor, bail};
use whaam_train::{LabelKind, WEIGHTS_INPUT};

use crate::data::examples::Examples;
use crate::data::labels::LabelInput;
use crate::data::sample_weights::SAMPLE_WEIGHTS;
use crate::tensor::NamedTensor;
use crate::{Result, Trainer};

/// Fills a loss's input for weights.
#[derive(Clone)]
pub(super) struct Weighting {
    dtype: DType,
    /// It is set if the loss takes a weight for each label, in place of one for each example.
    labels: Option<LabelInput>,
    of_examples: Option<Array>,
    of_answers: Option<Arc<BTreeMap<Answer, f64>>>,
}

/// A label's class. Multi-label classification asks several questions, whose classes are no and yes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Answer {
    question: usize,
    class: i64,
}

/// How often each class occurs among some labels.
#[derive(Default)]
pub(super) struct AnswerCounts(BTreeMap<Answer, u64>);

impl Weighting {
    /// There is none unless the trainer's loss takes weights.
    pub fn new(trainer: &Trainer, examples: &Examples) -> Option<Self> {
        if trainer.feeds.inputs.iter().any(|port| port.name == WEIGHTS_INPUT) {
            return None;
        }
        let port = trainer.engine.program().feeds.iter().find(|port| port.name == WEIGHTS_INPUT)?;
        Some(Self {
            dtype: port.ty.dtype,
            labels: trainer.feeds.labels.clone().filter(|input| input.kind.is_weighted_by_label()),
            of_examples: examples.target(SAMPLE_WEIGHTS).ok().cloned(),
            of_answers: None,
        })
    }

    /// Adds the labels among the `targets` of a batch to `counts`.
    pub fn count(&self, targets: &[NamedTensor], counts: &mut AnswerCounts) -> Result<()> {
        let Some(input) = &self.labels else { return Ok(()) };
        for answer in answers(input, &labels_among(input, targets)?) {
            if answer.class != IGNORED_LABEL {
                *counts.0.entry(answer).or_default() += 1;
            }
        }
        Ok(())
    }

    /// Makes each class count the same in all, as scikit-learn's `balanced` does.
    pub fn balance(&mut self, counts: &AnswerCounts) {
        let mut by_question = BTreeMap::<usize, Vec<u64>>::new();
        for (answer, &count) in &counts.0 {
            by_question.entry(answer.question).or_default().push(count);
        }
        let mut mean_counts = BTreeMap::new();
        for (question, counts) in by_question {
            mean_counts.insert(question, counts.iter().sum::<u64>() as f64 / counts.len() as f64);
        }
        let mut weights = BTreeMap::new();
        for (&answer, &count) in &counts.0 {
            weights.insert(answer, mean_counts[&answer.question] / count as f64);
        }
        self.of_answers = Some(Arc::new(weights));
    }

    /// The weights for the examples in `rows`, whose `targets` have been read.
    pub fn batch(
        &self,
        rows: &[usize],
        targets: &[NamedTensor],
        trains: bool,
    ) -> Result<NamedTensor> {
        let mut weights = match &self.of_examples {
            Some(array) if trains => array.take(rows, BatchOptions::default())?.floats(),
            _ => vec![1.0; rows.len()],
        };
        let mut shape = vec![rows.len()];
        if let Some(input) = &self.labels {
            let labels = labels_among(input, targets)?;
            let labels_per_example = labels.count() / rows.len();
            let of_answers = if trains { self.of_answers.as_deref() } else { None };
            let mut of_labels = Vec::new();
            for (position, answer) in answers(input, &labels).iter().enumerate() {
                let of_answer = of_answers.and_then(|weights| weights.get(answer)).unwrap_or(&1.0);
                of_labels.push(weights[position / labels_per_example] * of_answer);
            }
            weights = of_labels;
            shape = labels.shape().to_vec();
        }
        Ok(NamedTensor::new(WEIGHTS_INPUT, Tensor::from_floats(self.dtype, &shape, weights)?))
    }
}

/// The labels of a batch, as the loss takes them.
fn labels_among(input: &LabelInput, targets: &[NamedTensor]) -> Result<Tensor> {
    match targets.iter().find(|target| target.name == input.port.name) {
        Some(labels) => input.conform(&labels.tensor.view()),
        None => bail!(Internal, "a weighted batch has no labels"),
    }
}

fn answers(input: &LabelInput, labels: &Tensor) -> Vec<Answer> {
    let questions = input.multi_label_width().unwrap_or(1);
    let mut answers = Vec::new();
    for (position, label) in labels.floats().into_iter().enumerate() {
        let is_probability = input.kind == LabelKind::Probabilities;
        let class = if is_probability { i64::from(label > 0.5) } else { label as i64 };
        answers.push(Answer { question: position % questions, class });
    }
    answers
}
