//! Turns a classifier's scores into class names and probabilities.

use whaam::internal::ir::{Activation, Composite, Op, Program, Tensor};
use whaam::internal::{Key, LabelKind};
use whaam::{DType, Model, Result};

use crate::task::{judged_output, recorded_loss};

pub(super) struct Classifier {
    /// The output with the scores.
    pub output: String,
    names: Vec<String>,
    width: usize,
    /// Whether an example may have any number of the labels.
    is_multilabel: bool,
    gives_probabilities: bool,
}

impl Classifier {
    /// If the model names its classes or was trained on some, and has a row of scores for them.
    pub fn of(model: &Model, program: &Program) -> Result<Option<Self>> {
        let (loss, output) =
            (recorded_loss(model)?.map(|own| own.0), judged_output(model).unwrap_or_default());
        let is_binary = loss.as_ref().is_some_and(|loss| loss.labels() == LabelKind::Probabilities);
        let is_classifier = loss.is_some_and(|loss| loss.classifies()) || model.classes().is_some();
        let position =
            model.output_names().iter().position(|name| *name == output).filter(|_| is_classifier);
        let Some(value) = position.map(|position| program.entries[0].outputs[position]) else {
            return Ok(None);
        };
        let ty = program.graph.ty(value);
        let width = match ty.shape[..] {
            [_] => Some(1),
            [_, width] => width.size(),
            _ => None,
        };
        let Some(width) = width.filter(|&width| width > 0 && ty.dtype.is_float()) else {
            return Ok(None);
        };
        let is_multilabel = is_binary && width > 1;
        let mut names = if is_multilabel {
            model.recorded(Key::Labels)?.filter(|own: &Vec<String>| own.len() == width)
        } else {
            model.classes()
        }
        .unwrap_or_default();
        names.extend((names.len()..width.max(2)).map(|class| class.to_string()));
        let is_finished = [Op::from(Activation::Sigmoid), Composite::Softmax.into()]
            .iter()
            .any(|op| program.graph.comes_from(value, op));
        let gives_probabilities =
            is_finished || whaam::internal::scores(model.document(), &output).1;
        Ok((names.len() == width.max(2)).then_some(Self {
            output,
            names,
            width,
            is_multilabel,
            gives_probabilities,
        }))
    }

    fn probabilities(&self, scores: &[f64]) -> Vec<f64> {
        let alone = |&score: &f64| {
            if self.gives_probabilities { score } else { 1.0 / (1.0 + (-score).exp()) }
        };
        match scores {
            [only] => vec![1.0 - alone(only), alone(only)],
            _ if self.is_multilabel || self.gives_probabilities => {
                scores.iter().map(alone).collect()
            }
            _ => {
                let largest = scores.iter().copied().fold(f64::MIN, f64::max);
                let weights = || scores.iter().map(|score| (score - largest).exp());
                let total: f64 = weights().sum();
                weights().map(|weight| weight / total).collect()
            }
        }
    }

    /// The columns `class`, which is empty for scores that are NaN, and `probability_NAME` for each class.
    pub fn columns(&self, scores: &Tensor) -> Result<Vec<(String, Tensor)>> {
        let rows: Vec<_> =
            scores.floats().chunks(self.width).map(|row| self.probabilities(row)).collect();
        let best = |row: &Vec<f64>| {
            let best = (0..row.len()).rev().max_by(|&a, &b| row[a].total_cmp(&row[b]));
            best.filter(|_| !row.iter().any(|own| own.is_nan()))
                .map_or("", |best| &self.names[best])
        };
        let class = (!self.is_multilabel).then(|| {
            Ok(("class".into(), Tensor::from_texts(&[rows.len()], rows.iter().map(best))?))
        });
        let column = |(at, name)| {
            Ok((
                format!("probability_{name}"),
                Tensor::from_floats(DType::F32, &[rows.len()], rows.iter().map(|row| row[at]))?,
            ))
        };
        class.into_iter().chain(self.names.iter().enumerate().map(column)).collect()
    }
}
