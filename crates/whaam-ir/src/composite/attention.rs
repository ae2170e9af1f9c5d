//! Scaled dot-product attention and its gradient, in core ops.
//!
//! `q`, `k` and `v` are the queries, keys and values. The *scores* are the scaled matmul of queries
//! and keys plus the mask, and the *weights* are their softmax.

use serde::{Deserialize, Serialize};

use super::decompose::{nan_to_zero, row_sum, softmax};
use super::mask::{Dropout, KEY_AXIS, MAX_BOUNDARIES, Mask, QUERY_AXIS};
use super::signature::Signature;
use crate::{Composite, DType, Dim, Real, Reduction, Result, TensorType, Val, bail, ensure, error};

const HEAD_AXIS: usize = 1;

/// `softmax(q * k' * scale + mask) * v` over `[batch, heads, positions, width]`. The keys and values
/// may have fewer heads, each of which then serves a run of the queries' heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Attention {
    /// What the dot products of queries and keys are multiplied by.
    pub scale: Real,
    /// Whether a query whose weights would be NaN, because all its keys are masked, gets zeros.
    pub guarded: bool,
    /// Whether the mask has the operand [`Mask::keep`].
    pub fills: bool,
    /// Whether the mask has the operand [`Mask::boundaries`].
    pub zoned: bool,
    /// Whether the mask has the operand [`Mask::coordinates`].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_coordinates: bool,
    /// Whether the mask has the operands [`Mask::dropout`].
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub drops: bool,
}

impl Attention {
    /// A key whose mask is this far below its row's largest gets a weight of exactly zero.
    pub const RULED_OUT: f64 = 1e30;

    /// An attention whose mask is dense, and only added.
    pub fn new(scale: f64, guarded: bool) -> Self {
        Self {
            scale: scale.into(),
            guarded,
            fills: false,
            zoned: false,
            has_coordinates: false,
            drops: false,
        }
    }

    /// This attention for a mask of the form of `mask`.
    pub fn taking<T>(self, mask: &Mask<T>) -> Self {
        Self {
            fills: mask.keep.is_some(),
            zoned: mask.boundaries.is_some(),
            has_coordinates: mask.coordinates.is_some(),
            drops: mask.dropout.is_some(),
            ..self
        }
    }

    /// The mask among the `operands` of a node of this attention or of its gradient.
    pub fn mask<T: Clone>(self, operands: &[T]) -> Mask<T> {
        let mut last_first = operands.iter().rev().cloned();
        let mut take =
            || last_first.next().expect("the type rule asks for all operands of the mask");
        let dropout = self.drops.then(|| {
            let ratio = take();
            let first_counter = take();
            Dropout { key: take(), first_counter, ratio }
        });
        let coordinates = self.has_coordinates.then(&mut take);
        let boundaries = self.zoned.then(&mut take);
        let keep = self.fills.then(&mut take);
        Mask { bias: take(), keep, boundaries, coordinates, dropout }
    }

    /// Adds a node of this attention with `mask`, and returns its result.
    pub fn apply<'b>(self, [q, k, v]: [Val<'b>; 3], mask: Mask<Val<'b>>) -> Val<'b> {
        let operands = [vec![q, k, v], mask.operands()].concat();
        q.builder.op(Composite::Attention(self.taking(&mask)), &operands)
    }

    /// The output, and the statistics from which a gradient kernel can compute the weights again.
    pub(super) fn forward<'b>(self, [q, k, v]: [Val<'b>; 3], mask: Mask<Val<'b>>) -> Vec<Val<'b>> {
        let scores = self.scores(q, k, mask.dense());
        let weights = self.weights(scores);
        let largest = scores.reduce(Reduction::Max, &[KEY_AXIS]);
        let inverse_sum = 1.0 / row_sum((scores - largest).exp());

        let y = mask.dropped(weights).matmul(repeat_heads(v, scores.dim(HEAD_AXIS)));
        let statistics = scores.builder.concat(&[largest, inverse_sum], KEY_AXIS);
        vec![y, statistics]
    }

    /// The gradients of `q`, `k`, `v` and the mask's bias, in core ops.
    pub fn gradients<'b>(
        self,
        [q, k, v]: [Val<'b>; 3],
        mask: Mask<Val<'b>>,
        dy: Val<'b>,
    ) -> [Val<'b>; 4] {
        let query_heads = q.dim(HEAD_AXIS);
        let key_heads = k.dim(HEAD_AXIS);
        let dense_mask = mask.dense();
        let weights = self.weights(self.scores(q, k, dense_mask));

        let dweights = mask.dropped(dy.matmul(repeat_heads(v, query_heads).transpose()));
        let dscores = weights * (dweights - row_sum(weights * dweights));
        let ddots = where_kept(dscores * self.scale.0, dense_mask);

        let dq = ddots.matmul(repeat_heads(k, query_heads));
        let dk = sum_repeated_heads(ddots.transpose().matmul(q), key_heads);
        let dv = sum_repeated_heads(mask.dropped(weights).transpose().matmul(dy), key_heads);
        [dq, dk, dv, mask.bias_gradient(dscores)]
    }

    fn scores<'b>(self, q: Val<'b>, k: Val<'b>, dense_mask: Mask<Val<'b>>) -> Val<'b> {
        let dots = q.matmul(repeat_heads(k, q.dim(HEAD_AXIS)).transpose());
        where_kept(dots * self.scale.0, dense_mask) + dense_mask.bias
    }

    fn weights(self, scores: Val<'_>) -> Val<'_> {
        let weights = softmax(scores);
        if self.guarded { nan_to_zero(weights) } else { weights }
    }
}

/// `x` with zeros where the mask keeps no dot product.
fn where_kept<'b>(x: Val<'b>, dense_mask: Mask<Val<'b>>) -> Val<'b> {
    match dense_mask.keep {
        Some(keep) => keep.equal(0.0).select(x.zeros_like(), x),
        None => x,
    }
}

/// Repeats each head of `x` until there are `heads`: two heads `a, b` become `a, a, b, b`.
fn repeat_heads(x: Val<'_>, heads: Dim) -> Val<'_> {
    let [batch, distinct, positions, width] = [0, 1, 2, 3].map(|axis| x.dim(axis));
    if distinct == heads {
        return x;
    }
    let repeats = heads.floor_div(distinct);
    let grouped = x.unsqueeze(2).broadcast(&[batch, distinct, repeats, positions, width]);
    grouped.reshape(&[batch, heads, positions, width])
}

/// The gradient of [`repeat_heads`]: sums each run of heads, so that `distinct` are left.
fn sum_repeated_heads(x: Val<'_>, distinct: Dim) -> Val<'_> {
    let [batch, heads, positions, width] = [0, 1, 2, 3].map(|axis| x.dim(axis));
    if heads == distinct {
        return x;
    }
    let repeats = heads.floor_div(distinct);
    x.reshape(&[batch, distinct, repeats, positions, width]).sum(&[2]).squeeze(&[2])
}

/// The types of attention's operands and results, which follow from those of `q` and `v`.
pub(super) struct Types {
    q: TensorType,
    k: TensorType,
    v: TensorType,
    mask: Mask<TensorType>,
    y: TensorType,
    statistics: TensorType,
}

impl Types {
    /// `operands` are those of the node or of its gradient.
    pub fn new(form: Attention, operands: &[&TensorType]) -> Result<Self> {
        let &[q, _, v, ..] = operands else { bail!(Model, "too few inputs") };
        let wrong_rank =
            || error!(Model, "expected queries and values of rank 4, found {q} and {v}");
        let [batch, heads, queries, width] = q.shape[..] else { return Err(wrong_rank()) };
        let [_, key_heads, keys, value_width] = v.shape[..] else { return Err(wrong_rank()) };
        if let Some(heads) = heads.size()
            && let Some(key_heads) = key_heads.size()
        {
            let divides = heads.is_multiple_of(key_heads);
            ensure!(divides, Model, "the heads of {q} do not share those of {v}");
        }

        let per_query = |width| q.with_shape([batch, heads, queries, width]);
        let per_key = |width| q.with_shape([batch, key_heads, keys, width]);
        let integers = |rows, columns| TensorType::new(DType::I64, [batch, heads, rows, columns]);

        let mut mask = Mask::added(per_query(keys));
        if form.drops {
            let key = integers(queries, Dim::ONE);
            let ratio = per_query(Dim::ONE);
            mask.dropout = Some(Dropout { first_counter: key.clone(), key, ratio });
        }
        ensure!(form.zoned || !form.has_coordinates, Model, "coordinates need boundaries");
        if form.zoned {
            let later_operands = usize::from(form.has_coordinates) + 3 * usize::from(form.drops);
            let boundaries = operands.iter().rev().nth(later_operands).unwrap_or(&q);
            let count = boundaries.shape.last().and_then(|count| count.size()).unwrap_or(0);
            let is_valid = (1..=MAX_BOUNDARIES).contains(&count);
            ensure!(
                is_valid,
                Model,
                "expected 1 to {MAX_BOUNDARIES} boundaries, found {boundaries}"
            );
            mask.bias.shape[QUERY_AXIS] = Dim::from(1_usize << count);
            mask.boundaries = Some(integers(queries, count.into()));
            mask.coordinates = form.has_coordinates.then(|| integers(count.into(), keys));
        }
        if form.fills {
            mask.keep = Some(mask.bias.clone());
        }

        Ok(Self {
            q: per_query(width),
            k: per_key(width),
            v: per_key(value_width),
            mask,
            y: per_query(value_width),
            statistics: per_query(2.into()),
        })
    }

    pub fn forward(&self) -> Signature {
        let Self { q, k, v, mask, y, statistics } = self;
        Signature::new(&[q, k, v], &[y, statistics]).with_more_inputs(mask.clone().operands())
    }

    pub fn backward(&self) -> Signature {
        let Self { q, k, v, mask, y, statistics } = self;
        Signature::new(&[q, k, v, y, statistics, y], &[q, k, v])
            .with_more_inputs(mask.clone().operands())
    }
}
