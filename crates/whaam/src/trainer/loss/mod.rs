//! The public types that say what training minimises.
//!
//! Each built-in loss has a type of its own, such as [`Huber`], with a method for each of its
//! arguments, and converts into a [`Loss`]. These are only constructors: formulas, names and defaults
//! are in `whaam_train::LossKind`. The crate's root exports all that is public here.

mod arithmetic;
pub(crate) mod custom;
pub(crate) mod replay;

use std::sync::Arc;

use whaam_train::{AppliedFormula, Formula, LossArgument, LossKind};

use crate::data::labels::LABELS;
use crate::{Builder, Result};

/// Any loss. The name of a tensor is one too, and stands for that tensor's sum.
#[derive(Clone, Debug)]
pub struct Loss(
    /// The built-in loss that training minimises.
    pub(crate) whaam_train::Loss,
    /// For a custom loss, the steps that compute the tensor on which that is taken.
    pub(crate) Option<Arc<Builder>>,
);

/// The loss of this kind on the tensor called `output`, whose labels have their default name.
fn built_in(output: impl Into<String>, kind: LossKind) -> whaam_train::Loss {
    whaam_train::Loss { output: output.into(), labels: LABELS.into(), kind }
}

impl Loss {
    pub(crate) fn new(output: impl Into<String>, kind: LossKind) -> Self {
        Self(built_in(output, kind), None)
    }

    /// A task's `formula` on one or more `tensors` of the model: outputs, inner ones or inputs.
    pub(crate) fn formula(tensors: &[&str], formula: impl Formula + 'static) -> Self {
        let other_tensors = tensors[1..].iter().map(ToString::to_string).collect();
        let applied = AppliedFormula { formula: Arc::new(formula), other_tensors };
        Self::new(tensors[0], LossKind::Formula(applied))
    }

    /// This loss after the steps of `builder`, whose values it may name as its tensors.
    pub(crate) fn after(self, builder: Builder) -> Self {
        Self(self.0, Some(Arc::new(builder)))
    }
}

// For the command and the bindings, which know a loss only by its name.
#[doc(hidden)]
impl Loss {
    /// The names of the built-in losses, such as `cross-entropy`.
    pub fn names() -> Vec<&'static str> {
        LossKind::NAMED.iter().map(LossKind::name).collect()
    }

    /// The loss with one of the [`names`](Self::names) on the tensor called `output`, with its default
    /// arguments. Letter case, `-` and `_` do not matter, so `CrossEntropy` works too.
    pub fn from_name(name: &str, output: impl Into<String>) -> Result<Self> {
        Ok(Self::new(output, name.parse()?))
    }

    /// Gives the input for the labels another name. In a [`Builder`], it may name any value.
    #[must_use]
    pub fn labels(self, name: impl Into<String>) -> Self {
        let Self(mut built_in, custom) = self;
        built_in.labels = name.into();
        Self(built_in, custom)
    }

    /// Each of its arguments with its name, for code that sets them without knowing the loss. Their
    /// ranges are checked when a trainer is made.
    pub fn arguments_mut(&mut self) -> Vec<(&'static str, LossArgument<'_>)> {
        self.0.kind.arguments_mut()
    }
}

impl From<&str> for Loss {
    fn from(tensor: &str) -> Self {
        Self::new(tensor, LossKind::Sum)
    }
}

/// Declares the type `$name` for the loss that with its default arguments is `$kind`.
macro_rules! loss {
    ($(#[$doc:meta])* $name:ident, $kind:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        #[must_use]
        pub struct $name(whaam_train::Loss);

        impl $name {
            /// Compares the tensor called `output` with a new input called `labels`.
            pub fn new(output: impl Into<String>) -> Self {
                Self(built_in(output, $kind))
            }

            /// Gives the input for the labels another name. In a [`Builder`], it may name any value.
            pub fn labels(mut self, name: impl Into<String>) -> Self {
                self.0.labels = name.into();
                self
            }
        }

        impl From<$name> for Loss {
            fn from(loss: $name) -> Self {
                Self(loss.0, None)
            }
        }
    };
}

loss! {
    /// The mean cross-entropy of logits against integer labels, of which -100 is ignored, or
    /// against one-hot labels. Like every loss on logits, it applies no second softmax to an output
    /// that holds probabilities already.
    CrossEntropy, LossKind::CROSS_ENTROPY
}

loss! {
    /// The mean cross-entropy of each logit against a label from 0 to 1.
    /// It applies no second sigmoid to an output that holds probabilities already.
    BinaryCrossEntropy, LossKind::BinaryCrossEntropy
}

loss! {
    /// The mean squared error.
    MSE, LossKind::Mse
}

loss! {
    /// The mean absolute error.
    L1, LossKind::L1
}

loss! {
    /// The mean of half the squared error, which from `delta` on grows in a straight line.
    Huber, LossKind::HUBER
}

loss! {
    /// The mean over rows of the divergence from the labels' softmax to the output's, times the
    /// temperature squared. Both are logits, or come from a model's final softmax.
    KLDivergence, LossKind::KL_DIVERGENCE
}

loss! {
    /// The mean cross-entropy of logits of `[batch, sequence, tokens]` against the label at the next
    /// position. A batch without labels learns all of `input_ids` that `attention_mask` keeps.
    NextToken, LossKind::NextToken
}

loss! {
    /// Connectionist temporal classification of logits of `[batch, frames, classes]`, against rows of
    /// labels that are padded with -100. Each example's loss is divided by its number of labels.
    CTC, LossKind::CTC
}

impl Huber {
    /// The error at which the loss turns straight, by default 1.
    pub fn delta(mut self, delta: f64) -> Self {
        self.0.kind = LossKind::Huber { delta };
        self
    }
}

impl KLDivergence {
    /// What both sides are divided by, by default 1.
    pub fn temperature(mut self, temperature: f64) -> Self {
        self.0.kind = LossKind::KlDivergence { temperature };
        self
    }
}

impl CTC {
    /// The class that stands for no label, by default 0.
    pub fn blank(mut self, class: usize) -> Self {
        if let LossKind::Ctc { blank, .. } = &mut self.0.kind {
            *blank = class;
        }
        self
    }

    /// Adds an input of this name, with each example's number of frames.
    pub fn lengths(mut self, name: impl Into<String>) -> Self {
        if let LossKind::Ctc { lengths, .. } = &mut self.0.kind {
            *lengths = Some(name.into());
        }
        self
    }
}

impl CrossEntropy {
    /// The axis of the classes, by default the last.
    pub fn axis(mut self, value: i64) -> Self {
        if let LossKind::CrossEntropy { axis, .. } = &mut self.0.kind {
            *axis = value;
        }
        self
    }

    /// How much each class counts in the mean.
    pub fn weight(mut self, values: impl IntoIterator<Item = f64>) -> Self {
        if let LossKind::CrossEntropy { weight, .. } = &mut self.0.kind {
            *weight = Some(values.into_iter().collect());
        }
        self
    }

    /// The share of each label that is spread evenly over all classes.
    pub fn label_smoothing(mut self, share: f64) -> Self {
        if let LossKind::CrossEntropy { label_smoothing, .. } = &mut self.0.kind {
            *label_smoothing = share;
        }
        self
    }
}
