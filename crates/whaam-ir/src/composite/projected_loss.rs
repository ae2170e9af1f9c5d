//! A language model's output projection with its cross-entropy and their gradients, as one op.
//!
//! Its kernel takes a block of rows at a time through all of these. So the logits, which have a
//! column for each word of the vocabulary, never exist whole.

use serde::{Deserialize, Serialize};

use super::signature::Signature;
use crate::{Composite, DType, Dim, Op, Quantized, Result, TensorType, Val, bail, ensure};

/// `(x [rows, width], w, labels, dloss?, scales?, zeros?, bias?) -> (loss, dx?, dw?, predicted?)`,
/// where the logits are `x * w + bias`. The labels, the loss, its gradient and the predicted classes
/// are `[rows, 1]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProjectedLoss {
    /// Which gradients it gives. It takes `dloss` if there are any.
    pub gradients: HeadGradients,
    /// With a format, `w` holds codes, which have scales and zeros. Else it is `[width, classes]`.
    pub format: Option<Quantized>,
    /// Whether it takes a bias of `[classes]`, which gets no gradient.
    pub has_bias: bool,
    /// Whether it gives the position of each row's largest logit. Then it gives no gradients.
    pub predicts: bool,
}

/// The gradients that a [`ProjectedLoss`] gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum HeadGradients {
    /// None, as in an evaluation.
    None,
    /// Only `dx`, as the weight is frozen.
    Input,
    /// Also `dw`, in the weight's shape.
    Weight,
    /// Also `dw`, transposed as the gradient of a tied embedding is.
    TransposedWeight,
}

/// The inputs of a [`ProjectedLoss`], by name.
#[expect(missing_docs, reason = "the op's comment covers these")]
pub struct HeadOperands<T> {
    pub x: T,
    pub weight: T,
    pub labels: T,
    pub dloss: Option<T>,
    pub scales: Option<T>,
    pub zero_points: Option<T>,
    pub bias: Option<T>,
}

impl<T> HeadOperands<T> {
    /// In the order in which the op takes them.
    pub fn into_list(self) -> Vec<T> {
        let optional = [self.dloss, self.scales, self.zero_points, self.bias];
        [self.x, self.weight, self.labels]
            .into_iter()
            .chain(optional.into_iter().flatten())
            .collect()
    }
}

impl ProjectedLoss {
    /// Whether it has gradients, a weight of floats and no bias.
    pub fn is_plain(self) -> bool {
        self.gradients != HeadGradients::None && self.format.is_none() && !self.has_bias
    }

    /// The position of each operand among the op's inputs.
    pub fn positions(self) -> HeadOperands<usize> {
        let mut free_positions = 3..;
        let mut take = |is_there: bool| if is_there { free_positions.next() } else { None };
        HeadOperands {
            x: 0,
            weight: 1,
            labels: 2,
            dloss: take(self.gradients != HeadGradients::None),
            scales: take(self.format.is_some()),
            zero_points: take(self.format.is_some()),
            bias: take(self.has_bias),
        }
    }

    pub(super) fn signature(self, x: &TensorType, w: &TensorType) -> Result<Signature> {
        let [rows, width] = x.shape[..] else { bail!(Model, "expected a matrix, found {x}") };
        let [w_rows, w_columns] = w.shape[..] else { bail!(Model, "expected a matrix, found {w}") };
        let classes = if self.format.is_some() { w_rows } else { w_columns };
        let has_gradients = self.gradients != HeadGradients::None;
        ensure!(!self.predicts || !has_gradients, Model, "it cannot predict and give gradients");

        let floats = x.with_shape([width, classes]);
        let transposed = x.with_shape([classes, width]);
        let loss = x.with_shape([rows, Dim::ONE]);
        let labels = TensorType::new(DType::I64, [rows, Dim::ONE]);
        let bias = x.with_shape([classes]);
        let per_block = self.format.map(|format| format.per_block(x, w)).transpose()?;
        let inputs = HeadOperands {
            x,
            weight: if self.format.is_some() { w } else { &floats },
            labels: &labels,
            dloss: has_gradients.then_some(&loss),
            scales: per_block.as_ref(),
            zero_points: per_block.as_ref(),
            bias: self.has_bias.then_some(&bias),
        };

        let outputs: &[&TensorType] = match self.gradients {
            HeadGradients::None if self.predicts => &[&loss, &labels],
            HeadGradients::None => &[&loss],
            HeadGradients::Input => &[&loss, x],
            HeadGradients::Weight => &[&loss, x, &floats],
            HeadGradients::TransposedWeight => &[&loss, x, &transposed],
        };
        Ok(Signature::new(&inputs.into_list(), outputs))
    }

    pub(super) fn decompose<'b>(self, inputs: &[Val<'b>]) -> Vec<Val<'b>> {
        let at = self.positions();
        let x = inputs[at.x];
        let labels = inputs[at.labels];
        let mut w = inputs[at.weight];
        if let Some(format) = self.format
            && let Some(scales) = at.scales
            && let Some(zero_points) = at.zero_points
        {
            w = format.weight_for(x, [w, inputs[scales], inputs[zero_points]]);
        }
        let mut logits = x.matmul(w);
        if let Some(bias) = at.bias {
            logits = logits + inputs[bias];
        }

        let mut outputs = vec![x.builder.op(Composite::CrossEntropy, &[logits, labels])];
        if self.predicts {
            outputs.push(logits.apply(Op::ArgMax(1)));
        }
        let Some(dloss) = at.dloss else { return outputs };
        let dlogits = x.builder.op(Composite::CrossEntropyGrad, &[logits, labels, inputs[dloss]]);
        outputs.push(dlogits.matmul(w.transpose()));
        match self.gradients {
            HeadGradients::None | HeadGradients::Input => {}
            HeadGradients::Weight => outputs.push(x.transpose().matmul(dlogits)),
            HeadGradients::TransposedWeight => outputs.push(dlogits.transpose().matmul(x)),
        }
        outputs
    }
}
