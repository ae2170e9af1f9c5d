//! Composites: larger ops, such as Softmax or Lstm, that are defined in terms of core ops.
//!
//! Keeping one as a single node lets a back end give it a fused kernel, and autodiff a cheaper
//! gradient rule. Both are optional: whoever lacks one uses the decomposition in `decompose.rs`.
//! `signature.rs` has the type rules.
//!
//! In the comments here, `dx` is the gradient of the loss with respect to `x`.

mod activation;
mod attention;
pub mod cell;
mod decompose;
pub mod mask;
mod projected_loss;
mod quantized;
mod recurrent;
mod rotary;
mod rounded;
mod signature;

use serde::{Deserialize, Serialize};

pub use activation::Activation;
pub use attention::Attention;
pub use projected_loss::{HeadGradients, HeadOperands, ProjectedLoss};
pub use quantized::Quantized;
pub use rotary::Rotary;
pub use rounded::Rounded;

use crate::{Real, Shape, Window};

/// The class label that a loss skips.
pub const IGNORED_LABEL: i64 = -100;

/// An op on floats that is shorthand for [`decompose`](Self::decompose).
///
/// "Rows" are the last axis. A value with one number per row keeps that axis, at length 1.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Composite {
    /// `x -> y`.
    Activation(Activation),
    /// `(saved, dy) -> dx`, where [`Activation::saves_output`] says what is saved.
    ActivationGrad(Activation),
    /// `x -> y` over rows.
    Softmax,
    /// [`Self::Softmax`] with zeros in place of NaN, as for a row that is masked entirely.
    GuardedSoftmax,
    /// `(y, dy) -> dx`.
    SoftmaxGrad,
    /// `x -> y` over rows.
    LogSoftmax,
    /// `(x, scale, bias) -> (y, mean, 1 / deviation)` over rows. Unless it is `centred`, the mean
    /// counts as zero, which makes it an RMS norm.
    LayerNorm { epsilon: Real, centred: bool },
    /// `(x, scale, mean, 1 / deviation, dy) -> (dx, dscale, dbias)`.
    LayerNormGrad { centred: bool },
    /// `(q, k, v, mask...) -> (y, each query's largest score and 1 / the sum of its weights)`. The
    /// operands of the mask are those of [`mask::Mask`].
    Attention(Attention),
    /// `(q, k, v, y, statistics, dy, mask...) -> (dq, dk, dv)`.
    AttentionGrad(Attention),
    /// `(x, cos, sin) -> y`.
    Rotary(Rotary),
    /// `(x, w, live) -> x * w`, with one truth value for each row. Nothing depends on the rows that
    /// are not live, so a kernel may give them any finite values.
    LiveMatMul,
    /// See [`Quantized`].
    QuantizedMatMul(Quantized),
    /// `(dy, codes, scales, zeros) -> dx`, for a weight [in blocks](Quantized::is_blockwise). The last
    /// block of `dx` is whole, even if `x` ends inside it.
    QuantizedMatMulGrad(Quantized),
    /// See [`Rounded`].
    RoundedMatMul(Rounded),
    /// `(logits, labels) -> loss`, with one label per row. A label that names no class gives zero.
    CrossEntropy,
    /// `(logits, labels, dloss) -> dlogits`.
    CrossEntropyGrad,
    /// See [`ProjectedLoss`].
    ProjectedLoss(ProjectedLoss),
    /// `x -> (y, int32 tap of each window's first maximum)`.
    MaxPool(Window),
    /// `(taps, dy) -> dx`, which has `shape`.
    MaxPoolGrad { window: Window, shape: Shape },
    /// `(inputs [t, n, 4h], recurrence [4h, h], h0, c0) -> (hs, cs, activated gates)`.
    /// The inputs are already multiplied by their weight, and hold both biases. The gates are in
    /// ONNX's order: input, output, forget, candidate.
    Lstm,
    /// `(dhs, dcs, gates, cs, c0, recurrence) -> (dinputs, dh0, dc0)`.
    LstmGrad,
    /// `(inputs [t, n, 4h], recurrence [3h, h], h0) -> (hs, activated terms)`. The four terms are the
    /// update gate, the reset gate, the part of the candidate that the reset gate multiplies, and its
    /// other part. The matmul of the previous output and the recurrence is added to the first three.
    Gru,
    /// `(dhs, terms, hs, h0, recurrence) -> (dinputs, dh0)`.
    GruGrad,
    /// `(w, m, v, gradient, coefficients [6]) -> (w, m, v)`. The coefficients are 1 - beta1,
    /// 1 - beta2, epsilon, the corrected step size, 1 / sqrt(second correction), and w's decay factor.
    Adam,
    /// `(w, m, v, indices, rows, coefficients) -> (w, m, v)`: [`Self::Adam`] for a gradient that is zero
    /// but for the rows that are added at the indices.
    SparseAdam,
}
