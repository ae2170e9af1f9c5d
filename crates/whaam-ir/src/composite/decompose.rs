//! What each composite means, in core ops.

use super::recurrent;
use crate::op::window::tap_count;
use crate::{Builder, Composite, DType, Op, Reduction, Result, Unary, Val, bail};

/// `x` less its row's maximum, so that no exponential overflows.
fn shifted(x: Val<'_>) -> Val<'_> {
    x - x.reduce(Reduction::Max, &[x.last_axis()]).apply(Op::StopGradient)
}

pub(super) fn row_sum(x: Val<'_>) -> Val<'_> {
    x.sum(&[x.last_axis()])
}

fn row_mean(x: Val<'_>) -> Val<'_> {
    x.mean(&[x.last_axis()])
}

pub(super) fn softmax(x: Val<'_>) -> Val<'_> {
    let exponentials = shifted(x).apply(Unary::Exp);
    exponentials / row_sum(exponentials)
}

/// The maximum's term of 1 is kept out of the sum, where it would swamp a near-certain class's rest.
fn log_softmax(x: Val<'_>) -> Val<'_> {
    let shifted = shifted(x);
    let is_top = shifted.equal(0.0);
    let rest = row_sum(is_top.select(shifted.apply(Unary::Expm1), shifted.apply(Unary::Exp)));
    shifted - (rest + (row_sum(is_top.cast(x.dtype())) - 1.0)).apply(Unary::Log1p)
}

fn one_hot<'b>(logits: Val<'b>, labels: Val<'b>) -> Val<'b> {
    labels.equal(logits.builder.positions(&logits.shape(), logits.last_axis()))
}

impl Composite {
    /// Adds core ops that compute this composite of `inputs`, and returns their outputs.
    pub fn decompose<'b>(&self, b: &'b Builder, inputs: &[Val<'b>]) -> Result<Vec<Val<'b>>> {
        Ok(match (self, inputs) {
            (Self::Activation(function), &[x]) => vec![function.value(x)],
            (Self::ActivationGrad(function), &[saved, dy]) => vec![function.gradient(saved, dy)],
            (Self::Softmax, &[x]) => vec![softmax(x)],
            (Self::GuardedSoftmax, &[x]) => {
                let y = softmax(x);
                vec![y.equal(y).select(y, 0.0)]
            }
            (Self::SoftmaxGrad, &[y, dy]) => {
                // A row with everything masked is NaN, and models then replace it by zeros.
                let y = (!(y.is_nan() & dy.equal(0.0))).select(y, 0.0);
                vec![y * (dy - row_sum(y * dy))]
            }
            (Self::LogSoftmax, &[x]) => vec![log_softmax(x)],
            (&Self::LayerNorm { epsilon, centred }, &[x, scale, bias]) => {
                let mean = if centred { row_mean(x) } else { row_mean(x).zeros_like() };
                let centred = x - mean;
                let inverse = 1.0 / (row_mean(centred * centred) + epsilon.0).apply(Unary::Sqrt);
                vec![centred * inverse * scale + bias, mean, inverse]
            }
            (&Self::LayerNormGrad { centred }, &[x, scale, mean, inverse, dy]) => {
                let (normal, dnormal) = ((x - mean) * inverse, dy * scale);
                let shifted = if centred { dnormal - row_mean(dnormal) } else { dnormal };
                let dx = inverse * (shifted - normal * row_mean(dnormal * normal));
                vec![dx, (dy * normal).sum_to(&scale.shape()), dy.sum_to(&scale.shape())]
            }
            (Self::CrossEntropy, &[logits, labels]) => {
                vec![row_sum(one_hot(logits, labels).select(-log_softmax(logits), 0.0))]
            }
            (Self::CrossEntropyGrad, &[logits, labels, dloss]) => {
                let counted = !labels.less(0.0) & labels.less(logits.dim(logits.last_axis()));
                let target = one_hot(logits, labels).cast(logits.dtype());
                vec![counted.select((softmax(logits) - target) * dloss, 0.0)]
            }
            (Self::MaxPool(window), &[x]) => {
                let fill = f64::NEG_INFINITY.into();
                let taps = x.apply(Op::Unfold { window: window.clone(), fill });
                let best = taps.apply(Op::ArgMax(2)).cast(DType::I32);
                vec![taps.reduce(Reduction::Max, &[2]).squeeze(&[2]), best.squeeze(&[2])]
            }
            (Self::MaxPoolGrad { window, shape }, &[best, dy]) => {
                let mut unfolded = dy.shape();
                unfolded.insert(2, tap_count(window));
                let chosen = best.cast(DType::I64).unsqueeze(2).equal(b.positions(&unfolded, 2));
                let fold = Op::Fold { window: window.clone(), shape: shape.clone() };
                vec![chosen.select(dy.unsqueeze(2), 0.0).apply(fold)]
            }
            (Self::Lstm, &[x, recurrence, h0, c0]) => recurrent::lstm(x, recurrence, h0, c0)?,
            (Self::LstmGrad, &[dhs, dcs, gates, cs, c0, recurrence]) => {
                recurrent::lstm_grad(dhs, dcs, gates, cs, c0, recurrence)?
            }
            (Self::Gru, &[x, recurrence, h0]) => recurrent::gru(x, recurrence, h0)?,
            (Self::GruGrad, &[dhs, terms, hs, h0, recurrence]) => {
                recurrent::gru_grad(dhs, terms, hs, h0, recurrence)?
            }
            (Self::Attention(form), &[q, k, v, mask]) => form.forward([q, k, v, mask]),
            (Self::AttentionGrad(form), &[q, k, v, mask, _, _, dy]) => {
                form.gradients([q, k, v, mask], dy)[..3].to_vec()
            }
            (Self::QuantizedMatMul(form), &[x, codes, scales, zeros]) => {
                vec![form.product([x, codes, scales, zeros])]
            }
            (Self::LiveMatMul, &[x, w, _]) => vec![x.matmul(w)],
            (Self::SparseAdam, &[w, m, v, indices, rows, coefficients]) => {
                let gradient = b.op(Op::ScatterAdd(0), &[w.zeros_like(), indices, rows]);
                Self::Adam.decompose(b, &[w, m, v, gradient, coefficients])?
            }
            (Self::Adam, &[w, m, v, gradient, coefficients]) => {
                let [rate1, rate2, epsilon, step_size, correction, decay] =
                    coefficients.chunks(0).map(|coefficient| coefficient.reshape(&[]));
                let m = m + (gradient - m) * rate1;
                let v = v + (gradient * gradient - v) * rate2;
                let step = step_size * m / (v.apply(Unary::Sqrt) * correction + epsilon);
                vec![w * decay - step, m, v]
            }
            _ => bail!(Internal, "{self:?} cannot take {} inputs", inputs.len()),
        })
    }
}
