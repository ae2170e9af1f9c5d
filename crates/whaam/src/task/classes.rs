//! Turns a classifier's scores into class names and probabilities.

use std::collections::HashSet;

use whaam_edit::Ending;
use whaam_ir::{DType, Program, Tensor};

use crate::data::examples::Examples;
use crate::model::metadata::Key;
use crate::task::{Decoder, Output};
use crate::tensor::NamedTensor;
use crate::{Model, Result};

/// How many classes an example can belong to.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Exclusivity {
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
    ending: Ending,
}

impl ClassDecoder {
    /// A decoder for the outputs of `program`, if one of them has a score for each class.
    pub fn boxed(
        model: &Model,
        program: &Program,
        examples: &Examples,
        exclusivity: Exclusivity,
    ) -> Result<Option<Box<dyn Decoder>>> {
        // A model with several outputs and no usual one just gives them all.
        let Ok(default) = model.default_output() else { return Ok(None) };
        let Some(position) = model.output_names().iter().position(|name| *name == default.name)
        else {
            return Ok(None);
        };
        let output = Output::read(model, &default.name, program, position);
        let names = output_names(model, examples, output.row_length().unwrap_or(0), exclusivity)?;
        Ok(Self::new(output, names, exclusivity).map(|decoder| Box::new(decoder) as _))
    }

    /// A decoder for `output`, if it has a score for each class. Classes beyond `names` have numbers.
    pub fn new(
        output: Output,
        mut names: Vec<String>,
        mut exclusivity: Exclusivity,
    ) -> Option<Self> {
        let width = output.row_length().filter(|&width| width > 0)?;
        let class_count = width.max(2);
        if !output.ty.dtype.is_float() || names.len() > class_count {
            return None;
        }
        if width == 1 {
            exclusivity = Exclusivity::OneClass;
        }
        names.extend((names.len()..class_count).map(|class| class.to_string()));
        let Output { name, ending, .. } = output;
        Some(Self { output: name, width, class_names: names, exclusivity, ending })
    }

    /// The name of the likeliest class, of which the first wins a tie. It is empty after a NaN.
    fn likeliest(&self, probabilities: &[f64]) -> &str {
        if probabilities.iter().any(|probability| probability.is_nan()) {
            return "";
        }
        &self.class_names[argmax(probabilities)]
    }
}

impl Decoder for ClassDecoder {
    fn decode(&self, outputs: &[NamedTensor]) -> Result<Vec<NamedTensor>> {
        let Some(scores) = outputs.iter().find(|output| output.name == self.output) else {
            return Ok(Vec::new());
        };
        let rows: Vec<Vec<f64>> = scores
            .tensor
            .floats()
            .chunks(self.width)
            .map(|row| probabilities(row, self.ending, self.exclusivity))
            .collect();
        let shape = [rows.len()];

        let mut columns = Vec::new();
        if self.exclusivity == Exclusivity::OneClass {
            let classes = rows.iter().map(|row| self.likeliest(row));
            columns.push(NamedTensor::new("class", Tensor::from_texts(&shape, classes)?));
        }
        let mut seen = HashSet::new();
        for (class, name) in self.class_names.iter().enumerate() {
            // ImageNet has two classes called crane.
            let name = if seen.insert(name) { name.clone() } else { format!("{name}_{class}") };
            let column =
                Tensor::from_floats(DType::F32, &shape, rows.iter().map(|row| row[class]))?;
            columns.push(NamedTensor::new(format!("probability_{name}"), column));
        }
        Ok(columns)
    }
}

/// The probability of each class, from one example's `scores`.
pub(crate) fn probabilities(scores: &[f64], ending: Ending, exclusivity: Exclusivity) -> Vec<f64> {
    let independently = |score: f64| match ending {
        Ending::Logits => sigmoid(score),
        Ending::LogSoftmax => score.exp(),
        _ => score,
    };
    if let &[score] = scores {
        let yes = independently(score);
        vec![1.0 - yes, yes]
    } else if exclusivity == Exclusivity::AnyNumber || ending.gives_probabilities() {
        scores.iter().copied().map(independently).collect()
    } else {
        softmax(scores)
    }
}

/// The names of the classes of an output that has `width` scores for each example.
pub(crate) fn output_names(
    model: &Model,
    examples: &Examples,
    width: usize,
    exclusivity: Exclusivity,
) -> Result<Vec<String>> {
    // Where each output had a column of labels, it is named after that.
    let columns: Option<Vec<String>> = model.recorded(Key::Labels)?;
    let columns = columns.filter(|columns| columns.len() == width && width > 1);
    let classes = examples.classes.as_ref().map(|classes| classes.names.clone());
    let names = match exclusivity {
        Exclusivity::OneClass => classes.or(columns),
        Exclusivity::AnyNumber => columns.or(classes),
    };
    Ok(names.unwrap_or_default())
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

/// The position of the highest of `scores`. The first wins a tie.
pub(crate) fn argmax(scores: &[f64]) -> usize {
    let mut best = 0;
    for (position, &score) in scores.iter().enumerate() {
        if score > scores[best] {
            best = position;
        }
    }
    best
}
