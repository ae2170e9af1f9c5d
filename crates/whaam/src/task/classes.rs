//! Turns a classifier's scores into class names and probabilities.

use whaam_ir::{Activation, Composite, DType, Op, Program, Tensor, TensorType};

use crate::model::metadata::Key;
use crate::task::Decoder;
use crate::task::job::setup::default_output;
use crate::tensor::NamedTensor;
use crate::{Model, Result};

/// How many classes an example can belong to.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Exclusivity {
    OneClass,
    AnyNumber,
}

/// Gives the columns `class` and `probability_NAME` for each class.
pub(super) struct ClassDecoder {
    /// The output with the scores.
    output: String,
    /// The number of scores for each example. A single one stands for two classes.
    width: usize,
    class_names: Vec<String>,
    exclusivity: Exclusivity,
    /// Whether the model already ends in a softmax or a sigmoid.
    scores_are_probabilities: bool,
}

impl ClassDecoder {
    /// A decoder for the outputs of `program`, if one of them has a score for each class.
    pub fn boxed(
        model: &Model,
        program: &Program,
        mut exclusivity: Exclusivity,
    ) -> Result<Option<Box<dyn Decoder>>> {
        let Ok(output) = default_output(model) else { return Ok(None) };
        let Some(position) = model.output_names().iter().position(|name| *name == output) else {
            return Ok(None);
        };
        let value = program.entries[0].outputs[position];
        let Some(width) = scores_per_example(program.graph.ty(value)) else { return Ok(None) };
        if width == 1 {
            exclusivity = Exclusivity::OneClass;
        }

        let names = match exclusivity {
            Exclusivity::OneClass => model.classes(),
            // Each output is named after the column that held its labels.
            Exclusivity::AnyNumber => {
                let columns: Option<Vec<String>> = model.recorded(Key::Labels)?;
                columns.filter(|columns| columns.len() == width)
            }
        };
        let class_count = width.max(2);
        let mut class_names = names.unwrap_or_default();
        if class_names.len() > class_count {
            return Ok(None);
        }
        class_names.extend((class_names.len()..class_count).map(|class| class.to_string()));

        let final_ops = [Op::from(Activation::Sigmoid), Op::from(Composite::Softmax)];
        let scores_are_probabilities =
            final_ops.iter().any(|op| program.graph.comes_from(value, op))
                || whaam_edit::scores(&model.document, &output).are_probabilities;
        Ok(Some(Box::new(Self {
            output,
            width,
            class_names,
            exclusivity,
            scores_are_probabilities,
        })))
    }

    /// The probability of each class, from one example's `scores`.
    fn probabilities(&self, scores: &[f64]) -> Vec<f64> {
        let independently =
            |score: f64| if self.scores_are_probabilities { score } else { sigmoid(score) };
        if let &[score] = scores {
            let yes = independently(score);
            vec![1.0 - yes, yes]
        } else if self.exclusivity == Exclusivity::AnyNumber || self.scores_are_probabilities {
            scores.iter().copied().map(independently).collect()
        } else {
            softmax(scores)
        }
    }

    /// The name of the likeliest class, of which the first wins a tie. It is empty after a NaN.
    fn likeliest(&self, probabilities: &[f64]) -> &str {
        let mut best = 0;
        for (class, &probability) in probabilities.iter().enumerate() {
            if probability.is_nan() {
                return "";
            }
            if probability > probabilities[best] {
                best = class;
            }
        }
        &self.class_names[best]
    }
}

impl Decoder for ClassDecoder {
    fn decode(&self, outputs: &[NamedTensor]) -> Result<Vec<NamedTensor>> {
        let Some(scores) = outputs.iter().find(|output| output.name == self.output) else {
            return Ok(Vec::new());
        };
        let rows: Vec<Vec<f64>> =
            scores.tensor.floats().chunks(self.width).map(|row| self.probabilities(row)).collect();
        let shape = [rows.len()];

        let mut columns = Vec::new();
        if self.exclusivity == Exclusivity::OneClass {
            let classes = rows.iter().map(|row| self.likeliest(row));
            columns.push(NamedTensor::new("class", Tensor::from_texts(&shape, classes)?));
        }
        for (class, name) in self.class_names.iter().enumerate() {
            let column =
                Tensor::from_floats(DType::F32, &shape, rows.iter().map(|row| row[class]))?;
            columns.push(NamedTensor::new(format!("probability_{name}"), column));
        }
        Ok(columns)
    }
}

/// The width of an output that has a fixed number of floats for each example.
fn scores_per_example(ty: &TensorType) -> Option<usize> {
    let width = match ty.shape[..] {
        [_] => 1,
        [_, width] => width.size()?,
        _ => return None,
    };
    (width > 0 && ty.dtype.is_float()).then_some(width)
}

fn sigmoid(score: f64) -> f64 {
    1.0 / (1.0 + (-score).exp())
}

fn softmax(scores: &[f64]) -> Vec<f64> {
    // Subtracting the largest keeps `exp` from overflowing.
    let largest = scores.iter().copied().fold(f64::MIN, f64::max);
    let weights: Vec<f64> = scores.iter().map(|score| (score - largest).exp()).collect();
    let total: f64 = weights.iter().sum();
    weights.iter().map(|weight| weight / total).collect()
}
