//! Composites: ops defined by a decomposition, which a gradient rule or a kernel may stand in for.

mod activation;
mod attention;
pub mod cell;
mod decompose;
mod quantized;
mod recurrent;

use serde::{Deserialize, Serialize};

pub use activation::Activation;
pub use attention::Attention;
pub use quantized::Quantized;

use crate::op::infer::expect;
use crate::op::window::slide;
use crate::{DType, Dim, Op, Real, Result, Shape, TensorType, Window, bail, ensure};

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
    /// `(q, k, v, mask) -> (y, each query's largest score and 1 / the sum of its weights)`.
    Attention(Attention),
    /// `(q, k, v, mask, y, statistics, dy) -> (dq, dk, dv)`.
    AttentionGrad(Attention),
    /// `(x, w, live) -> x * w`, with one truth value for each row. Nothing depends on the rows that
    /// are not live, so a kernel may give them any finite values.
    LiveMatMul,
    /// See [`Quantized`].
    QuantizedMatMul(Quantized),
    /// `(logits, labels) -> loss`, with one label per row. A label that names no class gives zero.
    CrossEntropy,
    /// `(logits, labels, dloss) -> dlogits`.
    CrossEntropyGrad,
    /// `x -> (y, int32 tap of each window's first maximum)`.
    MaxPool(Window),
    /// `(taps, dy) -> dx`, which has `shape`.
    MaxPoolGrad { window: Window, shape: Shape },
    /// `(inputs [t, n, 4h], recurrence [4h, h], h0, c0) -> (hs, cs, activated gates)`.
    /// The inputs already hold their product and both biases. Gates are ordered i, o, f, c.
    Lstm,
    /// `(dhs, dcs, gates, cs, c0, recurrence) -> (dinputs, dh0, dc0)`.
    LstmGrad,
    /// `(inputs [t, n, 4h], recurrence [3h, h], h0) -> (hs, activated terms)`. The terms are z, r, the
    /// part of the candidate that r multiplies, and its other part. The first three get the product.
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

fn per_row(x: &TensorType) -> Result<TensorType> {
    let [leading @ .., _] = &x.shape[..] else { bail!(Model, "a scalar has no rows") };
    Ok(x.with_shape([leading, &[Dim::ONE]].concat()))
}

fn one_row(x: &TensorType) -> TensorType {
    x.with_shape(&x.shape[x.rank().saturating_sub(1)..])
}

fn retyped(x: &TensorType, dtype: DType) -> TensorType {
    TensorType::new(dtype, x.shape.clone())
}

/// The types of a recurrent layer's sequence of states, of one state and of its recurrence.
fn recurrent_types(gates: &TensorType, products: usize) -> Result<[TensorType; 3]> {
    let [steps, batch, width] = gates.shape[..] else {
        bail!(Model, "expected gates of rank 3, found {gates}");
    };
    let hidden = width.floor_div(4.into());
    ensure!(!width.contradicts(hidden * 4), Model, "{width} does not divide into four gates");
    let shapes = [vec![steps, batch, hidden], vec![batch, hidden], vec![hidden * products, hidden]];
    Ok(shapes.map(|shape| gates.with_shape(shape)))
}

impl Composite {
    /// The types that the inputs must have, and those of the outputs.
    fn signature(&self, inputs: &[&TensorType]) -> Result<(Vec<TensorType>, Vec<TensorType>)> {
        let lead = match self {
            Self::MaxPoolGrad { .. } | Self::GruGrad => inputs.get(1),
            Self::LstmGrad => inputs.get(2),
            _ => inputs.first(),
        };
        let Some(&x) = lead else { bail!(Model, "too few inputs") };
        ensure!(x.dtype.is_float(), Model, "expected floats, found {x}");
        let copies = |count: usize| vec![x.clone(); count];
        Ok(match self {
            Self::Activation(_) => (copies(1), copies(1)),
            Self::ActivationGrad(_) => (copies(2), copies(1)),
            Self::Softmax | Self::GuardedSoftmax | Self::LogSoftmax => {
                per_row(x).map(|_| (copies(1), copies(1)))?
            }
            Self::SoftmaxGrad => per_row(x).map(|_| (copies(2), copies(1)))?,
            Self::LayerNorm { .. } => {
                (vec![x.clone(), one_row(x), one_row(x)], vec![x.clone(), per_row(x)?, per_row(x)?])
            }
            Self::LayerNormGrad { .. } => (
                vec![x.clone(), one_row(x), per_row(x)?, per_row(x)?, x.clone()],
                vec![x.clone(), one_row(x), one_row(x)],
            ),
            Self::CrossEntropy => {
                (vec![x.clone(), retyped(&per_row(x)?, DType::I64)], vec![per_row(x)?])
            }
            Self::CrossEntropyGrad => {
                (vec![x.clone(), retyped(&per_row(x)?, DType::I64), per_row(x)?], copies(1))
            }
            Self::MaxPool(window) => {
                let y = x.with_shape(slide(window, &x.shape, None)?);
                (copies(1), vec![y.clone(), retyped(&y, DType::I32)])
            }
            Self::MaxPoolGrad { window, shape } => {
                let y = x.with_shape(slide(window, shape, None)?);
                (vec![retyped(&y, DType::I32), y], vec![x.with_shape(shape.clone())])
            }
            Self::Lstm => {
                let [states, state, recurrence] = recurrent_types(x, 4)?;
                let outputs = vec![states.clone(), states, x.clone()];
                (vec![x.clone(), recurrence, state.clone(), state], outputs)
            }
            Self::LstmGrad => {
                let [states, state, recurrence] = recurrent_types(x, 4)?;
                let outputs = vec![x.clone(), state.clone(), state.clone()];
                (
                    vec![states.clone(), states.clone(), x.clone(), states, state, recurrence],
                    outputs,
                )
            }
            Self::Attention(_) => {
                let (operands, results) = attention::types(inputs)?;
                (operands.into(), results.into())
            }
            Self::AttentionGrad(_) => {
                let (operands, results) = attention::types(inputs)?;
                ([&operands[..], &results, &results[..1]].concat(), operands[..3].to_vec())
            }
            Self::QuantizedMatMul(form) => form.signature(inputs)?,
            Self::LiveMatMul => {
                let Some(&w) = inputs.get(1).filter(|w| w.rank() == 2) else {
                    bail!(Model, "expected a matrix")
                };
                (
                    vec![x.clone(), w.clone(), retyped(&per_row(x)?, DType::Bool)],
                    Op::MatMul(None).infer(&[x, w], &[])?,
                )
            }
            Self::Gru => {
                let [states, state, recurrence] = recurrent_types(x, 3)?;
                (vec![x.clone(), recurrence, state], vec![states, x.clone()])
            }
            Self::GruGrad => {
                let [states, state, recurrence] = recurrent_types(x, 3)?;
                (
                    vec![states.clone(), x.clone(), states, state.clone(), recurrence],
                    vec![x.clone(), state],
                )
            }
            Self::SparseAdam => {
                let Some(&indices) = inputs.get(3) else { bail!(Model, "too few inputs") };
                let rows = Op::Gather(0).infer(&[x, indices], &[])?;
                (
                    [copies(3), vec![indices.clone()], rows, vec![x.with_shape([6.into()])]]
                        .concat(),
                    copies(3),
                )
            }
            Self::Adam => ([copies(4), vec![x.with_shape([6.into()])]].concat(), copies(3)),
        })
    }

    pub(crate) fn infer(&self, inputs: &[&TensorType]) -> Result<Vec<TensorType>> {
        let (expected, outputs) = self.signature(inputs)?;
        ensure!(inputs.len() == expected.len(), Model, "expected {} inputs", expected.len());
        inputs.iter().zip(&expected).try_for_each(|(found, expected)| expect(found, expected))?;
        Ok(outputs)
    }
}
