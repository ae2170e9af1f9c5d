//! What training minimises.

use whaam_train::LossKind;

/// Any loss. The name of a tensor is one too, and stands for that tensor's sum.
#[derive(Clone, Debug)]
pub struct Loss(pub(crate) whaam_train::Loss);

impl Loss {
    pub(crate) fn new(output: impl Into<String>, kind: LossKind) -> Self {
        Self(whaam_train::Loss {
            output: output.into(),
            labels: crate::labels::LABELS.into(),
            kind,
        })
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

            /// Gives the input for the labels another name.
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
