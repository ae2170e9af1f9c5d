//! Reads a classifier's *tail*: the nodes between its last layer and its output.
//!
//! A model may give logits, or may end in a softmax or a sigmoid. Exporters and quantisers then add
//! casts, clips, reshapes and rounding. [`Tail`] says what the output holds behind all those, for
//! the loss, the choice of a task, predictions and `inspect` alike.

use std::collections::HashSet;

use whaam_ir::{Result, Tensor};
use whaam_onnx::proto::{NodeProto, text};
use whaam_onnx::{Attribute, Document};

use super::nodes::{Nodes, Wrapping};
use super::scikit_learn;
use crate::Editor;

/// How deep formulas on probabilities, such as the mean of several softmaxes, are followed.
const DEEPEST_FORMULA: usize = 64;
/// How far from 1 the weights of a mean may add up. This also covers an epsilon before a logarithm.
const WEIGHT_TOLERANCE: f64 = 1e-3;
/// Added to a probability, since 0 would give an infinite loss.
const TINY: f32 = 1e-30;

/// What the numbers in an output are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// Any numbers, which for a classifier are logits.
    Logits,
    /// The result of a softmax.
    Softmax,
    /// The logarithms of probabilities that add up to 1.
    LogSoftmax,
    /// The result of a sigmoid.
    Sigmoid,
    /// Other probabilities that add up to 1, such as a forest's votes.
    Distribution,
    /// Other probabilities, which need not add up to 1.
    Probabilities,
}

impl Ending {
    /// Whether the numbers are probabilities as they are.
    pub fn gives_probabilities(self) -> bool {
        !matches!(self, Self::Logits | Self::LogSoftmax)
    }

    /// Whether the model shares a probability of 1 among its classes, and so can pick only one.
    pub fn is_exclusive(self) -> bool {
        matches!(self, Self::Softmax | Self::LogSoftmax | Self::Distribution)
    }

    /// What the numbers are, in words.
    pub fn describe(self) -> &'static str {
        match self {
            Self::Logits => "raw scores, with no final softmax or sigmoid",
            Self::Softmax => "probabilities from a softmax",
            Self::LogSoftmax => "log-probabilities from a softmax",
            Self::Sigmoid => "probabilities from a sigmoid",
            Self::Distribution => "probabilities that add up to 1",
            Self::Probabilities => "probabilities",
        }
    }
}

/// How a loss turns logits into probabilities.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    /// Over all classes, as cross-entropy does.
    Softmax,
    /// One at a time, as binary cross-entropy does.
    Sigmoid,
}

/// What one output of a model holds.
pub struct Tail {
    /// The tensor with a number for each class: the output, or what is behind it if it is a ZipMap.
    pub scores: String,
    /// What those numbers are.
    pub ending: Ending,
    /// Whether they count as logits, though they are only a formula on probabilities, such as percents.
    pub is_doubtful: bool,
    /// The tensor that the scores are a copy of, in some shape and precision.
    source: String,
    /// The quantised softmax or sigmoid that gives `source`, which then holds integers.
    quantised_activation: Option<NodeProto>,
    /// The nodes that give `source` the shape of the scores, from the last to the first.
    views: Vec<NodeProto>,
    /// Whether anything is rounded or clipped between `source` and the scores.
    is_lossy: bool,
}

impl Tail {
    /// Reads the tail of the tensor called `output`.
    pub fn read(document: &Document, output: &str) -> Self {
        let nodes = Nodes::new(document);
        Self::follow(&nodes, output, &scikit_learn::named_probabilities(&nodes))
    }

    /// Reads the tail of each of the model's outputs.
    pub fn of_outputs(document: &Document) -> Vec<Self> {
        let nodes = Nodes::new(document);
        let named_probabilities = scikit_learn::named_probabilities(&nodes);
        let outputs = document.graph().output_names().into_iter();
        outputs.map(|output| Self::follow(&nodes, output, &named_probabilities)).collect()
    }

    fn follow<'g>(nodes: &Nodes<'g>, output: &'g str, named_probabilities: &HashSet<&str>) -> Self {
        let scores = scikit_learn::behind_zip_map(nodes, output);

        let mut source = scores;
        let mut views = Vec::new();
        let mut is_lossy = false;
        while let Some(wrapper) = nodes.wrapper(source) {
            match wrapper.wrapping {
                Wrapping::Copy => {}
                Wrapping::View => views.push(wrapper.node),
                Wrapping::Rounding | Wrapping::Clip => is_lossy = true,
            }
            source = wrapper.input;
        }

        let mut ending = ending_of(nodes, source, 0);
        if matches!(ending, Ending::Logits | Ending::Probabilities)
            && named_probabilities.contains(source)
        {
            ending = scikit_learn::formula_ending(nodes, source).unwrap_or(ending);
        }
        let is_quantised =
            |node: &&NodeProto| node.is("QLinearSoftmax") || node.is("QLinearSigmoid");
        Self {
            scores: scores.into(),
            ending,
            is_doubtful: ending == Ending::Logits && is_formula_on_probabilities(nodes, source),
            source: source.into(),
            quantised_activation: nodes.producer(source).filter(is_quantised).cloned(),
            views: views.into_iter().cloned().collect(),
            is_lossy,
        }
    }
}

fn ending_of<'g>(nodes: &Nodes<'g>, name: &'g str, depth: usize) -> Ending {
    let name = nodes.unwrapped(name);
    let Some(node) = nodes.producer(name) else { return Ending::Logits };
    if depth > DEEPEST_FORMULA {
        return Ending::Logits;
    }
    let operand = |position: usize| ending_of(nodes, node.operand(position), depth + 1);

    match text(&node.op_type) {
        "Softmax" | "QLinearSoftmax" => Ending::Softmax,
        "LogSoftmax" => Ending::LogSoftmax,
        "Sigmoid" | "QLinearSigmoid" => Ending::Sigmoid,
        "HardSigmoid" => Ending::Probabilities,
        "Reciprocal" | "Div" if spells_sigmoid(nodes, node) => Ending::Probabilities,
        "Where" if is_filler(nodes, node.operand(1)) => mean_of(operand(2)),
        "Where" if is_filler(nodes, node.operand(2)) => mean_of(operand(1)),
        "Log" if operand(0).is_exclusive() => Ending::LogSoftmax,
        "Exp" if operand(0) == Ending::LogSoftmax => Ending::Distribution,
        "Sub" if reduces_other_operand(nodes, node, "ReduceLogSumExp") => Ending::LogSoftmax,
        "Div" if divides_by_sum(nodes, node) => {
            // Keras spells out the softmax of a tensor that has more than two axes.
            let is_made_by = |op_type| nodes.made_by(node.operand(0), op_type).is_some();
            let is_positive =
                is_made_by("Exp") || is_made_by("Softplus") || operand(0).gives_probabilities();
            if is_positive { Ending::Distribution } else { Ending::Logits }
        }
        "Sub" if complement_of(nodes, name).is_some() && operand(1).gives_probabilities() => {
            Ending::Probabilities
        }
        "Concat" if (0..node.input.len()).all(|part| operand(part).gives_probabilities()) => {
            if is_no_and_yes(nodes, node) {
                Ending::Distribution
            } else {
                Ending::Probabilities
            }
        }
        "Slice" | "Split" | "Gather" | "ArrayFeatureExtractor" | "ReduceMax"
            if operand(0).gives_probabilities() =>
        {
            Ending::Probabilities
        }
        "Resize" | "Upsample" | "ReduceMean" | "AveragePool" | "GlobalAveragePool" => {
            mean_of(operand(0))
        }
        "Normalizer" if operand(0).gives_probabilities() => Ending::Distribution,
        "Add" | "Sum" | "Mean" | "Mul" | "Div" => match weighted_sum(nodes, name, depth) {
            Some(sum) if (sum.weight - 1.0).abs() < WEIGHT_TOLERANCE => sum.ending,
            _ => Ending::Logits,
        },
        // A classifier's first output is the label.
        _ if node.result() == name => Ending::Logits,
        _ => scikit_learn::classifier_ending(node).unwrap_or(Ending::Logits),
    }
}

/// Whether `name` comes from probabilities through only logarithms and arithmetic with single numbers.
fn is_formula_on_probabilities<'g>(nodes: &Nodes<'g>, mut name: &'g str) -> bool {
    let is_number = |node: &'g NodeProto, position| nodes.number(node.operand(position)).is_some();
    for _ in 0..DEEPEST_FORMULA {
        let Some(node) = nodes.producer(nodes.unwrapped(name)) else { break };
        name = match text(&node.op_type) {
            "Log" => node.operand(0),
            "Add" | "Sub" | "Mul" | "Div" if is_number(node, 1) => node.operand(0),
            "Add" | "Mul" if is_number(node, 0) => node.operand(1),
            _ => break,
        };
        if ending_of(nodes, name, 0).gives_probabilities() {
            return true;
        }
    }
    false
}

/// What a mean of several tensors with this `ending` holds.
fn mean_of(ending: Ending) -> Ending {
    match ending {
        Ending::Logits | Ending::LogSoftmax => Ending::Logits,
        Ending::Softmax | Ending::Distribution => Ending::Distribution,
        Ending::Sigmoid | Ending::Probabilities => Ending::Probabilities,
    }
}

/// Whether the second operand of `node` is a `reduction` of its first.
fn reduces_other_operand<'g>(nodes: &Nodes<'g>, node: &'g NodeProto, reduction: &str) -> bool {
    let reduced = nodes.made_by(nodes.unwrapped(node.operand(1)), reduction);
    reduced.is_some_and(|reduced| reduced.operand(0) == node.operand(0))
}

/// Whether `quotient` is `x / sum(x)`. The sum may have an epsilon, or be that of `F.normalize`.
fn divides_by_sum<'g>(nodes: &Nodes<'g>, quotient: &'g NodeProto) -> bool {
    let mut divisor = nodes.unwrapped(nodes.behind(quotient.operand(1), "Expand"));
    if let Some(sum) = beside_addend(nodes, divisor, |addend| addend.abs() < WEIGHT_TOLERANCE) {
        divisor = nodes.unwrapped(sum);
    }
    nodes.producer(divisor).is_some_and(|sum| {
        (sum.is("ReduceSum") || sum.is("ReduceL1")) && sum.operand(0) == quotient.operand(0)
    })
}

/// Whether `node`, a Reciprocal or a Div, is `1 / (1 + exp(x))`.
fn spells_sigmoid<'g>(nodes: &Nodes<'g>, node: &'g NodeProto) -> bool {
    if node.is("Div") && nodes.number(node.operand(0)) != Some(1.0) {
        return false;
    }
    let divisor = node.operand(usize::from(node.is("Div")));
    beside_addend(nodes, divisor, |addend| addend == 1.0)
        .is_some_and(|power| nodes.made_by(power, "Exp").is_some())
}

/// The `x` for which `name` is `x` plus a number that `fits`.
fn beside_addend<'g>(nodes: &Nodes<'g>, name: &str, fits: fn(f64) -> bool) -> Option<&'g str> {
    let sum = nodes.made_by(name, "Add")?;
    let position =
        (0..2).find(|&position| nodes.number(sum.operand(position)).is_some_and(fits))?;
    Some(sum.operand(1 - position))
}

/// Whether `name` is what a mask or `nan_to_num` puts among probabilities.
fn is_filler<'g>(nodes: &Nodes<'g>, name: &'g str) -> bool {
    let is_for_infinity = |number: f64| number.abs() == f64::from(f32::MAX);
    nodes
        .number(name)
        .is_some_and(|number| (0.0..=1.0).contains(&number) || is_for_infinity(number))
}

/// The `p` for which `name` is `1 - p`.
fn complement_of<'g>(nodes: &Nodes<'g>, name: &str) -> Option<&'g str> {
    let difference = nodes.made_by(name, "Sub")?;
    (nodes.number(difference.operand(0)) == Some(1.0)).then(|| difference.operand(1))
}

/// Whether `concat` joins `1 - p` and `p`.
pub(super) fn is_no_and_yes(nodes: &Nodes<'_>, concat: &NodeProto) -> bool {
    concat.input.len() == 2 && complement_of(nodes, concat.operand(0)) == Some(concat.operand(1))
}

/// A sum of tensors of probabilities, each times a constant.
struct WeightedSum {
    /// The sum of the constants.
    weight: f64,
    /// What the sum holds if its weight is 1.
    ending: Ending,
}

fn weighted_sum<'g>(nodes: &Nodes<'g>, name: &'g str, depth: usize) -> Option<WeightedSum> {
    if depth > DEEPEST_FORMULA {
        return None;
    }
    if let Some(weight) = nodes.number(name) {
        return Some(WeightedSum { weight, ending: Ending::Distribution });
    }
    let node = nodes.producer(nodes.unwrapped(name))?;
    let scaled = |term: &'g str, factor: f64| {
        let sum = weighted_sum(nodes, term, depth + 1)?;
        (factor > 0.0).then_some(WeightedSum { weight: sum.weight * factor, ..sum })
    };

    match text(&node.op_type) {
        "Add" | "Sum" | "Mean" => {
            let factor = if node.is("Mean") { 1.0 / node.input.len() as f64 } else { 1.0 };
            let mut sum = WeightedSum { weight: 0.0, ending: Ending::Distribution };
            for term in &node.input {
                let term = scaled(term, factor)?;
                sum.weight += term.weight;
                if term.ending != Ending::Distribution {
                    sum.ending = term.ending;
                }
            }
            Some(sum)
        }
        "Mul" => match nodes.number(node.operand(1)) {
            Some(factor) => scaled(node.operand(0), factor),
            None => scaled(node.operand(1), nodes.number(node.operand(0))?),
        },
        "Div" if !divides_by_sum(nodes, node) && !spells_sigmoid(nodes, node) => {
            scaled(node.operand(0), 1.0 / nodes.number(node.operand(1))?)
        }
        _ => {
            let ending = mean_of(ending_of(nodes, name, depth + 1));
            ending.gives_probabilities().then_some(WeightedSum { weight: 1.0, ending })
        }
    }
}

impl Editor {
    /// The name of a tensor from which a loss with this `link` gets the probabilities that `output`
    /// stands for. It holds logits, or is a view of the softmax or sigmoid that the loss undoes.
    pub fn logits(&mut self, output: &str, link: Link) -> Result<String> {
        let tail = Tail::read(&self.document, output);
        if tail.ending == Ending::Logits {
            return Ok(tail.scores);
        }
        let scores = self.exact_scores(&tail);
        match (link, tail.ending) {
            (Link::Softmax, Ending::Softmax | Ending::LogSoftmax)
            | (Link::Sigmoid, Ending::Sigmoid) => Ok(scores),
            (Link::Softmax, _) => self.log(&scores),
            (Link::Sigmoid, Ending::LogSoftmax) => {
                let probabilities = self.op("Exp", &[&scores], Vec::new());
                self.log_odds(&probabilities)
            }
            (Link::Sigmoid, _) => self.log_odds(&scores),
        }
    }

    /// The scores of `tail` before they were rounded and clipped. That turns a small probability
    /// into 0, which has no finite loss and no gradient.
    fn exact_scores(&mut self, tail: &Tail) -> String {
        if !tail.is_lossy && tail.quantised_activation.is_none() {
            return tail.scores.clone();
        }
        let mut scores = match &tail.quantised_activation {
            Some(activation) => self.in_floats(activation),
            None => tail.source.clone(),
        };
        for view in tail.views.iter().rev() {
            let mut copy = NodeProto { name: None, ..view.clone() };
            let output = self.unique("added/View");
            if let Some(input) = copy.input.first_mut() {
                *input = std::mem::replace(&mut scores, output.clone());
            }
            copy.output = vec![output];
            self.push(copy);
        }
        scores
    }

    /// Computes a QLinearSoftmax or a QLinearSigmoid again, in floats.
    fn in_floats(&mut self, activation: &NodeProto) -> String {
        let quantised = [0, 1, 2].map(|position| activation.operand(position));
        let logits = self.op("DequantizeLinear", &quantised, Vec::new());
        if activation.is("QLinearSigmoid") {
            return self.op("Sigmoid", &[&logits], Vec::new());
        }
        let axis = activation.int("axis").map(|axis| ("axis", Attribute::Int(axis)));
        self.op("Softmax", &[&logits], Vec::from_iter(axis))
    }

    fn log(&mut self, probabilities: &str) -> Result<String> {
        let tiny = self.number_like(TINY, probabilities)?;
        let positive = self.any_opset("Add", &[probabilities, &tiny]);
        Ok(self.op("Log", &[&positive], Vec::new()))
    }

    /// The inverse of a sigmoid: `log(p) - log(1 - p)`.
    fn log_odds(&mut self, probabilities: &str) -> Result<String> {
        let one = self.number_like(1.0, probabilities)?;
        let rest = self.any_opset("Sub", &[&one, probabilities]);
        // Rounding can leave a probability just above 1.
        let rest = self.op("Relu", &[&rest], Vec::new());
        let log_yes = self.log(probabilities)?;
        let log_no = self.log(&rest)?;
        Ok(self.op("Sub", &[&log_yes, &log_no], Vec::new()))
    }

    /// A constant of the type that `like` has.
    fn number_like(&mut self, number: f32, like: &str) -> Result<String> {
        let number = self.constant(Tensor::new(&[number], &[])?);
        Ok(self.any_opset("CastLike", &[&number, like]))
    }

    /// Adds an op that the model's opset may lack, or may have without broadcasting.
    fn any_opset(&mut self, op_type: &str, inputs: &[&str]) -> String {
        self.newest_op(op_type, inputs, 1, Vec::new()).remove(0)
    }
}
