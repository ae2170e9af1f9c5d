//! What training minimises.

pub(crate) mod custom;

use std::sync::Arc;

use whaam_train::LossKind;

use crate::Builder;

/// Any loss. The name of a tensor is one too, and stands for that tensor's sum.
#[derive(Clone, Debug)]
pub struct Loss(pub(crate) whaam_train::Loss, pub(crate) Option<Arc<Builder>>);

impl Loss {
    pub(crate) fn new(output: impl Into<String>, kind: LossKind) -> Self {
        Self(
            whaam_train::Loss {
                output: output.into(),
                labels: crate::trainer::labels::LABELS.into(),
                kind,
            },
            None,
        )
    }
}

impl From<&str> for Loss {
    fn from(tensor: &str) -> Self {
        Self::new(tensor, LossKind::Sum)
    }
}

macro_rules! loss {
    ($(#[$doc:meta])* $name:ident, $kind:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        #[must_use]
        pub struct $name(Loss);

        impl $name {
            /// Judges the tensor called `output`, against a new input called `labels`.
            pub fn new(output: impl Into<String>) -> Self {
                Self(Loss::new(output, $kind))
            }

            /// Gives the input for the labels another name. In a [`Builder`], it may name any value.
            pub fn labels(mut self, name: impl Into<String>) -> Self {
                self.0.0.labels = name.into();
                self
            }
        }

        impl From<$name> for Loss {
            fn from(loss: $name) -> Self {
                loss.0
            }
        }
    };
}

loss! {
    /// The mean cross-entropy of logits against integer labels, of which -100 is ignored.
    /// It looks through a final Softmax or LogSoftmax.
    CrossEntropy, LossKind::CrossEntropy { axis: -1, weight: None, label_smoothing: 0.0 }
}

loss! {
    /// The mean cross-entropy of each logit against a label from 0 to 1.
    /// It looks through a final Sigmoid.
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
    Huber, LossKind::Huber { delta: 1.0 }
}

loss! {
    /// The mean over rows of the divergence from the labels' softmax to the output's, times the
    /// temperature squared. Both are logits.
    KLDivergence, LossKind::KlDivergence { temperature: 1.0 }
}

loss! {
    /// The mean cross-entropy of logits of `[batch, sequence, tokens]` against the label at the next
    /// position. A batch without labels learns all of `input_ids` that `attention_mask` keeps.
    NextToken, LossKind::NextToken
}

loss! {
    /// Connectionist temporal classification of logits of `[batch, frames, classes]`, against rows of
    /// labels that are padded with -100. Each example's loss is divided by its number of labels.
    CTC, LossKind::Ctc { blank: 0, lengths: None }
}

impl Huber {
    /// The error at which the loss turns straight, by default 1.
    pub fn delta(mut self, delta: f64) -> Self {
        self.0.0.kind = LossKind::Huber { delta };
        self
    }
}

impl KLDivergence {
    /// What both sides are divided by, by default 1.
    pub fn temperature(mut self, temperature: f64) -> Self {
        self.0.0.kind = LossKind::KlDivergence { temperature };
        self
    }
}

impl CTC {
    /// The class that stands for no label, by default 0.
    pub fn blank(mut self, class: usize) -> Self {
        if let LossKind::Ctc { blank, .. } = &mut self.0.0.kind {
            *blank = class;
        }
        self
    }

    /// Adds an input of this name, with each example's number of frames.
    pub fn lengths(mut self, name: impl Into<String>) -> Self {
        if let LossKind::Ctc { lengths, .. } = &mut self.0.0.kind {
            *lengths = Some(name.into());
        }
        self
    }
}

impl CrossEntropy {
    /// The axis of the classes, by default the last.
    pub fn axis(mut self, value: i64) -> Self {
        if let LossKind::CrossEntropy { axis, .. } = &mut self.0.0.kind {
            *axis = value;
        }
        self
    }

    /// How much each class counts in the mean.
    pub fn weight(mut self, values: impl IntoIterator<Item = f64>) -> Self {
        if let LossKind::CrossEntropy { weight, .. } = &mut self.0.0.kind {
            *weight = Some(values.into_iter().collect());
        }
        self
    }

    /// The share of each label that is spread evenly over all classes.
    pub fn label_smoothing(mut self, share: f64) -> Self {
        if let LossKind::CrossEntropy { label_smoothing, .. } = &mut self.0.0.kind {
            *label_smoothing = share;
        }
        self
    }
}
