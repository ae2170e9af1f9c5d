//! Losses, as builders of graph nodes.
//!
//! A loss adds inputs for its labels to the graph, and yields a sum and a count rather than a mean.
//! That way the results of several batches, or of several ranks, can be combined exactly.
//!
//! [`LossKind`] lists the built-in losses, and holds all that the project knows about each. A task
//! that needs another implements [`Formula`].

mod cross_entropy;
mod ctc;
mod detection;
pub(crate) mod distillation;
mod formula;
mod kind;
mod preference;
mod segmentation;
mod weighted;

use whaam_ir::{Error, Result, TensorType, Val, element_count, ensure, error};

pub use detection::{BOXES_INPUT, DetectionLoss};
pub use formula::{AppliedFormula, Formula, LossTerms};
pub use kind::{LabelKind, LossArgument, LossKind};
pub use preference::REFERENCE_INPUT;
pub use segmentation::{MASKS_INPUT, SegmentationLoss};
pub use weighted::WEIGHTS_INPUT;

/// What to minimise.
#[derive(Clone, Debug)]
pub struct Loss {
    /// The name of the model's tensor that is compared with the labels.
    pub output: String,
    /// The name of the input that takes the labels.
    pub labels: String,
    /// The formula.
    pub kind: LossKind,
}

/// An input that a loss adds to the graph.
#[derive(Clone, Debug)]
pub struct LossInput<'a> {
    /// The name under which a batch holds it.
    pub name: &'a str,
    /// Its type.
    pub ty: TensorType,
}

impl Loss {
    /// The inputs that this loss needs on an output of type `output`. The labels come first.
    pub fn inputs(&self, output: &TensorType) -> Result<Vec<LossInput<'_>>> {
        self.kind.inputs(output, &self.labels).map_err(|error| self.locate(error))
    }

    /// The names of the model's tensors that it reads, starting with its output.
    pub fn tensors(&self) -> Vec<&str> {
        let mut names = vec![self.output.as_str()];
        if let LossKind::Formula(applied) = &self.kind {
            names.extend(applied.other_tensors.iter().map(String::as_str));
        }
        names
    }

    /// Adds to `error` which loss it is about.
    pub(crate) fn locate(&self, error: Error) -> Error {
        error.within(format_args!("the loss on '{}'", self.output))
    }
}

/// The nodes that a loss has added to a graph.
pub(crate) struct LossValues<'b> {
    pub sum: Val<'b>,
    /// What the sum is divided by to give the mean.
    pub count: Val<'b>,
    /// What those two are the sums of, if the loss can be weighted.
    pub each: Option<EachTerm<'b>>,
    /// What accuracy is computed from, if the loss is one for classes.
    pub classes: Option<Classes<'b>>,
    /// That of each row's answer, if the loss compares those with a reference model's.
    pub log_probabilities: Option<Val<'b>>,
}

/// The terms of a loss, before they are summed.
pub(crate) struct EachTerm<'b> {
    pub losses: Val<'b>,
    /// How much each counts, unless all count once.
    pub counts: Option<Val<'b>>,
}

/// A classifier's answers beside the right ones, as class numbers.
pub(crate) struct Classes<'b> {
    pub predicted: Val<'b>,
    /// These may hold the ignored label.
    pub expected: Val<'b>,
    /// The number of classes, if the model fixes it.
    pub count: Option<usize>,
}

impl<'b> LossValues<'b> {
    /// The loss that is the mean of all elements of `terms`.
    fn mean_of(terms: Val<'b>) -> Self {
        let sum = terms.sum_to(&[]);
        let count = terms.builder.dim_value(element_count(&terms.shape())).cast(terms.dtype());
        let each = Some(EachTerm { losses: terms, counts: None });
        Self { sum, count, each, classes: None, log_probabilities: None }
    }

    pub fn mean(&self) -> Val<'b> {
        self.sum / divisor(self.count)
    }

    pub fn terms(&self) -> LossTerms<'b> {
        let mut judged = Vec::new();
        if let Some(classes) = &self.classes {
            judged.extend([classes.predicted, classes.expected]);
        }
        judged.extend(self.log_probabilities);
        LossTerms { sum: self.sum, count: self.count, judged }
    }
}

/// `count`, or 1 if it is 0: a batch in which every label is ignored has a loss of 0, not NaN.
pub fn divisor(count: Val<'_>) -> Val<'_> {
    count.greater(0.0).select(count, 1.0)
}

/// `sum / count` for plain numbers, with the same rule for a count of 0 as [`divisor`].
pub fn mean(sum: f64, count: f64) -> f64 {
    if count > 0.0 { sum / count } else { sum }
}

impl LossKind {
    /// This loss as a part of a [`Formula`]. `inputs` have the types that [`Self::inputs`] gives. For a
    /// loss on classes, the predicted and the right ones are judged.
    pub fn terms<'b>(&self, output: Val<'b>, inputs: &[Val<'b>]) -> Result<LossTerms<'b>> {
        Ok(self.build(output, inputs)?.terms())
    }

    /// This loss as a term of a custom loss. `operands` are the output and then the loss's inputs,
    /// which may be any values of the graph, and so are converted to the types that it needs.
    pub fn mean_of<'b>(&self, operands: &[Val<'b>]) -> Result<Val<'b>> {
        let (&output, given) =
            operands.split_first().ok_or_else(|| error!(Model, "it has no input"))?;
        let expected = self.inputs(&output.ty(), "")?;
        ensure!(expected.len() == given.len(), Model, "expected {} inputs", expected.len() + 1);

        let mut inputs = Vec::new();
        for (LossInput { ty, .. }, &value) in expected.iter().zip(given) {
            let is_lossless = ty.dtype.is_float() || !value.dtype().is_float();
            let fits = ty.rank() == value.rank() && is_lossless;
            ensure!(fits, Options, "expected labels of {ty}, found {}", value.ty());

            // The reshape tells the graph that these sizes equal the output's. Padded sequences
            // have a length that the output does not decide.
            let is_sequence = self.labels() == LabelKind::Sequences;
            let shaped = if is_sequence { value } else { value.reshape(&ty.shape) };
            inputs.push(shaped.cast(ty.dtype));
        }
        Ok(self.build(output, &inputs)?.mean())
    }
}

/// The position of the axis of classes in `output`. A negative `axis` counts from the end.
fn class_axis(output: &TensorType, axis: i64) -> Result<usize> {
    let rank = output.rank() as i64;
    let position = if axis < 0 { axis + rank } else { axis };
    ensure!((0..rank).contains(&position), Options, "{output} has no such axis of classes");
    Ok(position as usize)
}
