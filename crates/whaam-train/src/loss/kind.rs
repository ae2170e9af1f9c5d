//! The built-in losses: each one's name, arguments, labels and formula.
//!
//! No other Rust code lists the losses. The command, the Python package and an export's metadata
//! find one by its name, and the trainer asks [`LossKind::labels`] how to treat it. To add a loss,
//! add a variant, put it in [`LossKind::NAMED`], and fill in the matches that then fail to compile.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use whaam_ir::{
    Composite, DType, Dim, Error, IGNORED_LABEL, Result, TensorType, Val, bail, ensure, error,
};

use super::cross_entropy::{binary_cross_entropy, cross_entropy, without_softmax};
use super::preference::{REFERENCE_INPUT, dpo};
use super::{AppliedFormula, LossInput, LossValues, class_axis, ctc, weighted};

/// A loss's formula, with its arguments.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum LossKind {
    /// The output's sum is the loss, and there are no labels. A custom loss computes its own value in
    /// the graph, and then applies this to it.
    Sum,
    /// The mean negative log-probability of integer labels.
    CrossEntropy {
        /// The axis of the classes, counted from the end if negative.
        axis: i64,
        /// The weight of each class.
        weight: Option<Vec<f64>>,
        /// The share of each label that is spread evenly over all classes.
        label_smoothing: f64,
    },
    /// The cross-entropy of each position against the label at the next.
    NextToken,
    /// Direct preference optimisation, on pairs of rows of tokens. It has a second input,
    /// [`REFERENCE_INPUT`], which only a job can fill, and so it cannot be chosen by name.
    Dpo,
    /// The mean cross-entropy of each logit against a probability.
    BinaryCrossEntropy,
    /// The mean squared error.
    Mse,
    /// The mean absolute error.
    L1,
    /// Half the squared error for small errors, and a straight line for large ones.
    Huber {
        /// The error at which the one turns into the other.
        delta: f64,
    },
    /// The mean Kullback-Leibler divergence between the softmaxes of each row of the labels and of
    /// the output, times the temperature squared. It is used for distillation.
    KlDivergence {
        /// What the logits on both sides are divided by.
        temperature: f64,
    },
    /// Connectionist temporal classification.
    Ctc {
        /// The class that stands for no label.
        blank: usize,
        /// The name of a second input, with each example's number of frames.
        lengths: Option<String>,
    },
    /// A task's loss, which only a job can make.
    #[serde(skip)]
    Formula(AppliedFormula),
    /// A built-in loss with one more input, [`WEIGHTS_INPUT`](super::WEIGHTS_INPUT), which only a job
    /// can fill. It is the weighted mean of that loss's terms.
    #[serde(skip)]
    Weighted(Box<Self>),
}

/// What a loss's labels are. That decides how data is read for it, and which metrics it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LabelKind {
    /// There are no labels.
    None,
    /// One class number for each row of logits.
    Classes {
        /// The axis of the classes in the logits, counted from the end if negative.
        axis: i64,
    },
    /// A number from 0 to 1 for each logit, each of which is a class of its own.
    Probabilities,
    /// A language model's tokens, of which each position predicts the next.
    Tokens,
    /// Any numbers, in the shape of the output.
    Values,
    /// A padded row of class numbers for each example, such as a transcript for CTC. Its length is
    /// independent of the output's number of frames.
    Sequences,
    /// The inputs that a [`Formula`](super::Formula) names.
    Targets,
}

/// One argument of a loss, to be read or changed by code that knows it only by its name.
#[derive(Debug)]
#[non_exhaustive]
pub enum LossArgument<'a> {
    /// An axis, counted from the end if negative.
    Axis(&'a mut i64),
    /// The number of a class.
    Class(&'a mut usize),
    /// A real number.
    Number(&'a mut f64),
    /// A list of real numbers, if it is given.
    Numbers(&'a mut Option<Vec<f64>>),
    /// The name of an input, if it is given.
    Input(&'a mut Option<String>),
}

impl LossKind {
    /// [`Self::CrossEntropy`] with its default arguments.
    pub const CROSS_ENTROPY: Self =
        Self::CrossEntropy { axis: -1, weight: None, label_smoothing: 0.0 };
    /// [`Self::Huber`] with its default argument.
    pub const HUBER: Self = Self::Huber { delta: 1.0 };
    /// [`Self::KlDivergence`] with its default argument.
    pub const KL_DIVERGENCE: Self = Self::KlDivergence { temperature: 1.0 };
    /// [`Self::Ctc`] with its default arguments.
    pub const CTC: Self = Self::Ctc { blank: 0, lengths: None };

    /// The losses that can be chosen by name, with their default arguments.
    pub const NAMED: &[Self] = &[
        Self::CROSS_ENTROPY,
        Self::BinaryCrossEntropy,
        Self::Mse,
        Self::L1,
        Self::HUBER,
        Self::CTC,
        Self::KL_DIVERGENCE,
        Self::NextToken,
    ];

    /// The name on the command line. Exported models store it, so it must never change.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::CrossEntropy { .. } => "cross-entropy",
            Self::NextToken => "next-token",
            Self::Dpo => "dpo",
            Self::BinaryCrossEntropy => "binary-cross-entropy",
            Self::Mse => "mse",
            Self::L1 => "l1",
            Self::Huber { .. } => "huber",
            Self::KlDivergence { .. } => "kl-divergence",
            Self::Ctc { .. } => "ctc",
            Self::Formula(applied) => applied.formula.name(),
            Self::Weighted(plain) => plain.name(),
        }
    }

    /// What its labels are.
    pub fn labels(&self) -> LabelKind {
        match *self {
            Self::Sum => LabelKind::None,
            Self::CrossEntropy { axis, .. } => LabelKind::Classes { axis },
            Self::NextToken | Self::Dpo => LabelKind::Tokens,
            Self::BinaryCrossEntropy => LabelKind::Probabilities,
            Self::Mse | Self::L1 | Self::Huber { .. } | Self::KlDivergence { .. } => {
                LabelKind::Values
            }
            Self::Ctc { .. } => LabelKind::Sequences,
            Self::Formula(_) => LabelKind::Targets,
            Self::Weighted(ref plain) => plain.labels(),
        }
    }

    /// Whether it trains a classifier, whose outputs stand for classes that can have names.
    pub fn classifies(&self) -> bool {
        matches!(self.labels(), LabelKind::Classes { .. } | LabelKind::Probabilities)
    }

    /// Whether it measures how far the output is from labels that are any numbers.
    pub fn regresses(&self) -> bool {
        self.labels() == LabelKind::Values && !self.applies_softmax()
    }

    /// Whether it applies a softmax to the output.
    pub fn applies_softmax(&self) -> bool {
        match self {
            Self::Weighted(plain) => plain.applies_softmax(),
            Self::CrossEntropy { .. }
            | Self::NextToken
            | Self::Dpo
            | Self::KlDivergence { .. }
            | Self::Ctc { .. } => true,
            Self::Sum
            | Self::BinaryCrossEntropy
            | Self::Mse
            | Self::L1
            | Self::Huber { .. }
            | Self::Formula(_) => false,
        }
    }

    /// Its arguments, under the names that they have in Python.
    pub fn arguments_mut(&mut self) -> Vec<(&'static str, LossArgument<'_>)> {
        use LossArgument::{Axis, Class, Input, Number, Numbers};

        match self {
            Self::Sum
            | Self::NextToken
            | Self::Dpo
            | Self::BinaryCrossEntropy
            | Self::Mse
            | Self::L1
            | Self::Formula(_) => Vec::new(),
            Self::Weighted(plain) => plain.arguments_mut(),
            Self::CrossEntropy { axis, weight, label_smoothing } => vec![
                ("axis", Axis(axis)),
                ("label_smoothing", Number(label_smoothing)),
                ("weight", Numbers(weight)),
            ],
            Self::Huber { delta } => vec![("delta", Number(delta))],
            Self::KlDivergence { temperature } => vec![("temperature", Number(temperature))],
            Self::Ctc { blank, lengths } => {
                vec![("blank", Class(blank)), ("lengths", Input(lengths))]
            }
        }
    }

    /// The names and types of the inputs that this loss adds to a model whose output has the type
    /// `output`. The labels come first, under the name given in `labels`.
    pub fn inputs<'a>(
        &'a self,
        output: &TensorType,
        labels: &'a str,
    ) -> Result<Vec<LossInput<'a>>> {
        ensure!(output.dtype.is_float(), Options, "expected floats, found {output}");
        if let Self::Weighted(plain) = self {
            let mut inputs = plain.inputs(output, labels)?;
            inputs.push(weighted::input(plain.labels(), &inputs[0].ty, output)?);
            return Ok(inputs);
        }
        let ty = match self.labels() {
            LabelKind::None => return Ok(Vec::new()),
            LabelKind::Targets => bail!(Internal, "a formula names its inputs itself"),
            LabelKind::Classes { axis } => class_numbers(output, axis)?,
            LabelKind::Probabilities | LabelKind::Values => output.clone(),
            LabelKind::Tokens => {
                require_sequences(output)?;
                class_numbers(output, -1)?
            }
            LabelKind::Sequences => {
                require_sequences(output)?;
                let longest = Dim::symbol(&format!("{labels}.shape[1]"));
                TensorType::new(DType::I64, [output.shape[0], longest])
            }
        };

        let mut inputs = vec![LossInput { name: labels, ty }];
        if let Self::Ctc { lengths: Some(name), .. } = self {
            inputs.push(LossInput { name, ty: TensorType::new(DType::I64, [output.shape[0]]) });
        }
        if *self == Self::Dpo {
            inputs.push(LossInput {
                name: REFERENCE_INPUT,
                ty: output.with_shape([output.shape[0]]),
            });
        }
        Ok(inputs)
    }

    /// Adds the formula to the graph of `output`. `inputs` match those of [`Self::inputs`].
    pub(crate) fn build<'b>(&self, output: Val<'b>, inputs: &[Val<'b>]) -> Result<LossValues<'b>> {
        match self {
            Self::Sum => Ok(LossValues::mean_of(output.sum_to(&[]))),
            Self::CrossEntropy { axis, weight, label_smoothing } => {
                cross_entropy(output, inputs[0], *axis, weight.as_deref(), *label_smoothing)
            }
            Self::NextToken => cross_entropy(output, next_tokens(output, inputs[0]), -1, None, 0.0),
            Self::Dpo => Ok(dpo(output, next_tokens(output, inputs[0]), inputs[1])),
            Self::BinaryCrossEntropy => Ok(binary_cross_entropy(output, inputs[0])),
            Self::Mse => {
                let error = output - inputs[0];
                Ok(LossValues::mean_of(error * error))
            }
            Self::L1 => Ok(LossValues::mean_of((output - inputs[0]).abs())),
            Self::Huber { delta } => huber(output, inputs[0], *delta),
            Self::KlDivergence { temperature } => {
                Ok(LossValues::mean_of(kl_divergences(output, inputs[0], *temperature)?))
            }
            Self::Ctc { blank, .. } => {
                let lengths = inputs.get(1).copied();
                let logits = without_softmax(output);
                Ok(LossValues::mean_of(ctc::losses(logits, inputs[0], lengths, *blank)?))
            }
            Self::Formula(_) => bail!(Internal, "a formula builds its nodes itself"),
            Self::Weighted(plain) => {
                let last = inputs.len() - 1;
                weighted::weighted(plain.build(output, &inputs[..last])?, inputs[last])
            }
        }
    }
}

impl FromStr for LossKind {
    type Err = Error;

    /// The loss of this name, with its default arguments. Letter case and separators do not matter,
    /// so that the Python classes' names work too: `KLDivergence` is `kl-divergence`.
    fn from_str(name: &str) -> Result<Self> {
        let normalized = |name: &str| name.replace(['-', '_'], "").to_lowercase();
        let found = Self::NAMED.iter().find(|kind| normalized(kind.name()) == normalized(name));
        found.cloned().ok_or_else(|| {
            let names: Vec<_> = Self::NAMED.iter().map(Self::name).collect();
            error!(Options, "expected one of {}", names.join(", "))
        })
    }
}

/// The type that holds one class number for each row of `logits`.
fn class_numbers(logits: &TensorType, axis: i64) -> Result<TensorType> {
    let mut shape = logits.shape.clone();
    shape.remove(class_axis(logits, axis)?);
    Ok(TensorType::new(DType::I64, shape))
}

fn require_sequences(logits: &TensorType) -> Result<()> {
    ensure!(logits.rank() == 3, Options, "expected [batch, sequence, classes], found {logits}");
    Ok(())
}

fn require_positive(name: &str, value: f64) -> Result<()> {
    ensure!(value > 0.0 && value.is_finite(), Options, "{name} must be above 0");
    Ok(())
}

/// The label of each position of `logits`.
fn next_tokens<'b>(logits: Val<'b>, tokens: Val<'b>) -> Val<'b> {
    // Dropping the last position of the logits would copy them. So the tokens move one place to
    // the left instead, and the last position gets the ignored label.
    let padded = tokens.pad(1, [Dim::ZERO, Dim::ONE], IGNORED_LABEL as f64);
    padded.narrow(1, 1, logits.dim(1))
}

fn huber<'b>(output: Val<'b>, labels: Val<'b>, delta: f64) -> Result<LossValues<'b>> {
    require_positive("delta", delta)?;
    let error = output - labels;
    let linear = (error.abs() - delta / 2.0) * delta;
    let is_small = error.abs().less(delta);
    let quadratic = error * error * 0.5;
    Ok(LossValues::mean_of(is_small.select(quadratic, linear)))
}

/// The divergence of each row.
pub(super) fn kl_divergences<'b>(
    output: Val<'b>,
    labels: Val<'b>,
    temperature: f64,
) -> Result<Val<'b>> {
    require_positive("temperature", temperature)?;
    let last_axis = class_axis(&output.ty(), -1)?;
    let log_predicted = (without_softmax(output) / temperature).apply(Composite::LogSoftmax);
    let log_target = (without_softmax(labels) / temperature).apply(Composite::LogSoftmax);

    // A class that the target rules out adds nothing, where 0 times infinity would be NaN.
    let is_ruled_out = log_target.equal(f64::NEG_INFINITY);
    let log_ratio = is_ruled_out.select(log_predicted.zeros_like(), log_target - log_predicted);
    let divergence = (log_target.exp() * log_ratio).sum(&[last_axis]);

    // The factor keeps the gradients' size independent of the temperature (Hinton et al., 2015).
    Ok(divergence * temperature.powi(2))
}
