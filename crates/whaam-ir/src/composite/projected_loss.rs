//! A language model's output projection with its cross-entropy and their gradients, as one op.
//!
//! Its kernel takes a block of rows at a time through all of these. So the logits, which have a
//! column for each word of the vocabulary, never exist whole.

use serde::{Deserialize, Serialize};

use super::signature::Signature;
use crate::{Composite, DType, Dim, Result, TensorType, Val, bail};

/// `(x [rows, width], w [width, classes], labels, dloss) -> (loss, dx, dw?)`, where the logits are
/// `x * w`. The labels, the loss and its gradient are `[rows, 1]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ProjectedLoss {
    /// The weight is frozen, so there is no `dw`.
    Frozen,
    /// `dw` has the weight's shape.
    Trained,
    /// `dw` is transposed, as the gradient of a tied embedding is.
    TrainedTransposed,
}

impl ProjectedLoss {
    pub(super) fn signature(self, x: &TensorType, w: &TensorType) -> Result<Signature> {
        let [rows, width] = x.shape[..] else { bail!(Model, "expected a matrix, found {x}") };
        let [_, classes] = w.shape[..] else { bail!(Model, "expected a matrix, found {w}") };
        let w = x.with_shape([width, classes]);
        let transposed_w = x.with_shape([classes, width]);
        let loss = x.with_shape([rows, Dim::ONE]);
        let labels = TensorType::new(DType::I64, [rows, Dim::ONE]);

        let mut outputs = vec![&loss, x];
        match self {
            Self::Frozen => {}
            Self::Trained => outputs.push(&w),
            Self::TrainedTransposed => outputs.push(&transposed_w),
        }
        Ok(Signature::new(&[x, &w, &labels, &loss], &outputs))
    }

    pub(super) fn decompose(self, [x, w, labels, dloss]: [Val<'_>; 4]) -> Vec<Val<'_>> {
        let logits = x.matmul(w);
        let loss = x.builder.op(Composite::CrossEntropy, &[logits, labels]);
        let dlogits = x.builder.op(Composite::CrossEntropyGrad, &[logits, labels, dloss]);

        let mut outputs = vec![loss, dlogits.matmul(w.transpose())];
        match self {
            Self::Frozen => {}
            Self::Trained => outputs.push(x.transpose().matmul(dlogits)),
            Self::TrainedTransposed => outputs.push(dlogits.transpose().matmul(x)),
        }
        outputs
    }
}
