//! What each composite means, in core ops.
//!
//! The reference interpreter always runs these formulas, so they are what kernels are tested
//! against. Attention, the recurrent layers and the quantised matmul have files of their own.

use super::recurrent;
use crate::op::window::tap_count;
use crate::{Builder, Composite, DType, Op, Reduction, Result, Shape, Unary, Val, Window, bail};

/// The axis along which [`Op::Unfold`] lays out a window's taps.
const TAP_AXIS: usize = 2;

impl Composite {
    /// Adds core ops that compute this composite of `inputs`, and returns their outputs.
    pub fn decompose<'b>(&self, builder: &'b Builder, inputs: &[Val<'b>]) -> Result<Vec<Val<'b>>> {
        Ok(match (self, inputs) {
            (Self::Activation(function), &[x]) => vec![function.value(x)],
            (Self::ActivationGrad(function), &[saved, dy]) => vec![function.gradient(saved, dy)],
            (Self::Softmax, &[x]) => vec![softmax(x)],
            (Self::GuardedSoftmax, &[x]) => vec![nan_to_zero(softmax(x))],
            (Self::SoftmaxGrad, &[y, dy]) => vec![softmax_grad(y, dy)],
            (Self::LogSoftmax, &[x]) => vec![log_softmax(x)],
            (&Self::LayerNorm { epsilon, centred }, &[x, scale, bias]) => {
                layer_norm([x, scale, bias], epsilon.0, centred)
            }
            (&Self::LayerNormGrad { centred }, &[x, scale, mean, inverse_deviation, dy]) => {
                layer_norm_grad([x, scale, mean, inverse_deviation, dy], centred)
            }
            (Self::CrossEntropy, &[logits, labels]) => vec![cross_entropy(logits, labels)],
            (Self::CrossEntropyGrad, &[logits, labels, dloss]) => {
                vec![cross_entropy_grad(logits, labels, dloss)]
            }
            (Self::ProjectedLoss(form), _) => form.decompose(inputs),
            (Self::MaxPool(window), &[x]) => max_pool(x, window),
            (Self::MaxPoolGrad { window, shape }, &[best_tap, dy]) => {
                vec![max_pool_grad(best_tap, dy, window, shape)]
            }
            (Self::Lstm, &[x, recurrence, h0, c0]) => recurrent::lstm(x, recurrence, h0, c0)?,
            (Self::LstmGrad, &[dhs, dcs, gates, cs, c0, recurrence]) => {
                recurrent::lstm_grad(dhs, dcs, gates, cs, c0, recurrence)?
            }
            (Self::Gru, &[x, recurrence, h0]) => recurrent::gru(x, recurrence, h0)?,
            (Self::GruGrad, &[dhs, terms, hs, h0, recurrence]) => {
                recurrent::gru_grad(dhs, terms, hs, h0, recurrence)?
            }
            (Self::Attention(attention), &[q, k, v, ..]) => {
                attention.forward([q, k, v], attention.mask(inputs))
            }
            // The saved output and statistics are only there to spare a kernel some work.
            (Self::AttentionGrad(attention), &[q, k, v, _, _, dy, ..]) => {
                let [dq, dk, dv, _] = attention.gradients([q, k, v], attention.mask(inputs), dy);
                vec![dq, dk, dv]
            }
            (Self::Rotary(rotary), &[x, cos, sin]) => vec![rotary.value([x, cos, sin])],
            (Self::QuantizedMatMul(format), &[x, codes, scales, zero_points]) => {
                vec![x.matmul(format.weight_for(x, [codes, scales, zero_points]))]
            }
            (Self::QuantizedMatMulGrad(format), &[dy, codes, scales, zero_points]) => {
                vec![dy.matmul(format.decoded([codes, scales, zero_points]))]
            }
            (Self::RoundedMatMul(form), &[x, codes, scales, zero_points]) => {
                vec![form.value(x, [codes, scales, zero_points])]
            }
            (Self::LiveMatMul, &[x, w, _]) => vec![x.matmul(w)],
            (Self::Adam, &[w, m, v, gradient, coefficients]) => {
                adam([w, m, v], gradient, coefficients)
            }
            (Self::SparseAdam, &[w, m, v, indices, rows, coefficients]) => {
                let gradient = builder.op(Op::ScatterAdd(0), &[w.zeros_like(), indices, rows]);
                adam([w, m, v], gradient, coefficients)
            }
            _ => bail!(Internal, "{self:?} cannot take {} inputs", inputs.len()),
        })
    }
}

pub(super) fn row_sum(x: Val<'_>) -> Val<'_> {
    x.sum(&[x.last_axis()])
}

fn row_mean(x: Val<'_>) -> Val<'_> {
    x.mean(&[x.last_axis()])
}

pub(super) fn nan_to_zero(x: Val<'_>) -> Val<'_> {
    x.equal(x).select(x, 0.0)
}

/// Keeps exponentials from overflowing. A softmax does not depend on the shift, so no gradient
/// needs to pass through it.
fn subtract_row_max(x: Val<'_>) -> Val<'_> {
    x - x.reduce(Reduction::Max, &[x.last_axis()]).detach()
}

pub(super) fn softmax(x: Val<'_>) -> Val<'_> {
    let exponentials = subtract_row_max(x).exp();
    exponentials / row_sum(exponentials)
}

fn softmax_grad<'b>(y: Val<'b>, dy: Val<'b>) -> Val<'b> {
    // A row with everything masked is NaN, and models then replace it by zeros. Its `dy` is zero,
    // and its gradient must be too.
    let is_discarded = y.is_nan() & dy.equal(0.0);
    let y = (!is_discarded).select(y, 0.0);
    y * (dy - row_sum(y * dy))
}

/// `x - log(sum(exp(x)))`. After the shift the largest term of that sum is 1, which would swamp the
/// others when one class is nearly certain. So the sum is taken without that 1, and goes to `log1p`.
fn log_softmax(x: Val<'_>) -> Val<'_> {
    let shifted = subtract_row_max(x);
    let is_max = shifted.equal(0.0);
    // `expm1` is 0 at a maximum, but unlike a constant it has the right gradient.
    let others = row_sum(is_max.select(shifted.apply(Unary::Expm1), shifted.exp()));
    let ties = row_sum(is_max.cast(x.dtype())) - 1.0;
    shifted - (others + ties).apply(Unary::Log1p)
}

fn layer_norm([x, scale, bias]: [Val<'_>; 3], epsilon: f64, centred: bool) -> Vec<Val<'_>> {
    let mean = if centred { row_mean(x) } else { row_mean(x).zeros_like() };
    let difference = x - mean;
    let variance = row_mean(difference * difference);
    let inverse_deviation = 1.0 / (variance + epsilon).sqrt();
    let y = difference * inverse_deviation * scale + bias;
    vec![y, mean, inverse_deviation]
}

fn layer_norm_grad(
    [x, scale, mean, inverse_deviation, dy]: [Val<'_>; 5],
    centred: bool,
) -> Vec<Val<'_>> {
    let normalized = (x - mean) * inverse_deviation;
    let dnormalized = dy * scale;
    // The mean and the deviation depend on `x` too, and each takes a term away.
    let past_mean = if centred { dnormalized - row_mean(dnormalized) } else { dnormalized };
    let through_deviation = normalized * row_mean(dnormalized * normalized);

    let dx = inverse_deviation * (past_mean - through_deviation);
    let dscale = (dy * normalized).sum_to(&scale.shape());
    let dbias = dy.sum_to(&scale.shape());
    vec![dx, dscale, dbias]
}

/// For each logit, whether it is that of its row's label.
fn one_hot<'b>(logits: Val<'b>, labels: Val<'b>) -> Val<'b> {
    labels.equal(logits.builder.positions(&logits.shape(), logits.last_axis()))
}

fn cross_entropy<'b>(logits: Val<'b>, labels: Val<'b>) -> Val<'b> {
    // A select, since multiplying by zero would turn another class's infinite loss into NaN.
    row_sum(one_hot(logits, labels).select(-log_softmax(logits), 0.0))
}

fn cross_entropy_grad<'b>(logits: Val<'b>, labels: Val<'b>, dloss: Val<'b>) -> Val<'b> {
    let class_count = logits.dim(logits.last_axis());
    let names_a_class = !labels.less(0.0) & labels.less(class_count);
    let target = one_hot(logits, labels).cast(logits.dtype());
    names_a_class.select((softmax(logits) - target) * dloss, 0.0)
}

fn max_pool<'b>(x: Val<'b>, window: &Window) -> Vec<Val<'b>> {
    let taps = x.apply(Op::Unfold { window: window.clone(), fill: f64::NEG_INFINITY.into() });
    let best_tap = taps.apply(Op::ArgMax(TAP_AXIS)).cast(DType::I32);
    let y = taps.reduce(Reduction::Max, &[TAP_AXIS]).squeeze(&[TAP_AXIS]);
    vec![y, best_tap.squeeze(&[TAP_AXIS])]
}

/// Gives each window's gradient to the tap that won it, and adds the taps back into the input.
fn max_pool_grad<'b>(best_tap: Val<'b>, dy: Val<'b>, window: &Window, shape: &Shape) -> Val<'b> {
    let mut unfolded_shape = dy.shape();
    unfolded_shape.insert(TAP_AXIS, tap_count(window));
    let best_tap = best_tap.cast(DType::I64).unsqueeze(TAP_AXIS);
    let is_best = best_tap.equal(dy.builder.positions(&unfolded_shape, TAP_AXIS));
    let dtaps = is_best.select(dy.unsqueeze(TAP_AXIS), 0.0);
    dtaps.apply(Op::Fold { window: window.clone(), shape: shape.clone() })
}

/// The next weight `w`, and the next running means `m` and `v` of its gradient and of that squared.
fn adam<'b>([w, m, v]: [Val<'b>; 3], gradient: Val<'b>, coefficients: Val<'b>) -> Vec<Val<'b>> {
    let [m_rate, v_rate, epsilon, step_size, v_correction, decay] =
        coefficients.chunks(0).map(|coefficient| coefficient.reshape(&[]));
    let m = m + (gradient - m) * m_rate;
    let v = v + (gradient * gradient - v) * v_rate;
    let step = step_size * m / (v.sqrt() * v_correction + epsilon);
    vec![w * decay - step, m, v]
}
