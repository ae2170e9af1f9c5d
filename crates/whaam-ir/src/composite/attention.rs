//! Attention and its gradient in core ops.

use super::decompose::{row_sum, softmax};
use crate::{Dim, Real, Reduction, Result, TensorType, Unary, Val, bail, ensure};
use serde::{Deserialize, Serialize};

/// `softmax(q * k' * scale + mask) * v` over `[batch, heads, positions, width]`. The keys and values
/// may have fewer heads, each of which then serves a run of the queries' heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Attention {
    /// The factor of the products of queries and keys.
    pub scale: Real,
    /// Whether a query whose weights would be NaN gets zeros.
    pub guarded: bool,
}

/// Repeats each head of `x` until there are `heads`.
fn for_each_head(x: Val<'_>, heads: Dim) -> Val<'_> {
    let mut shape = x.shape();
    if shape[1] == heads {
        return x;
    }
    let grouped = [shape[0], shape[1], heads.floor_div(shape[1]), shape[2], shape[3]];
    shape[1] = heads;
    x.unsqueeze(2).broadcast(&grouped).reshape(&shape)
}

/// The transpose of [`for_each_head`].
fn sum_groups(x: Val<'_>, heads: Dim) -> Val<'_> {
    match x.dim(1) == heads {
        true => x,
        false => x
            .reshape(&[x.dim(0), heads, x.dim(1).floor_div(heads), x.dim(2), x.dim(3)])
            .sum(&[2])
            .squeeze(&[2]),
    }
}

/// The types of `[q, k, v, mask]` and of `[y, statistics]`.
pub(super) fn types(inputs: &[&TensorType]) -> Result<([TensorType; 4], [TensorType; 2])> {
    let [q, _, v, ..] = inputs else { bail!(Model, "too few inputs") };
    let (&[batch, heads, queries, width], &[_, shared, keys, value_width]) =
        (&q.shape[..], &v.shape[..])
    else {
        bail!(Model, "expected queries and values of rank 4, found {q} and {v}");
    };
    let divides =
        heads.size().zip(shared.size()).is_none_or(|(heads, shared)| heads.is_multiple_of(shared));
    ensure!(divides, Model, "the heads of {q} do not share those of {v}");
    let of_keys = |width| q.with_shape([batch, shared, keys, width]);
    let of_queries = |width| q.with_shape([batch, heads, queries, width]);
    Ok((
        [of_queries(width), of_keys(width), of_keys(value_width), of_queries(keys)],
        [of_queries(value_width), of_queries(2.into())],
    ))
}

impl Attention {
    /// A key whose mask is this far below its row's largest gets a weight of exactly zero.
    pub const RULED_OUT: f64 = 1e30;

    fn scores<'b>(self, [q, k, _, mask]: [Val<'b>; 4]) -> Val<'b> {
        q.matmul(for_each_head(k, q.dim(1)).transpose()) * self.scale.0 + mask
    }

    fn weights<'b>(self, scores: Val<'b>) -> Val<'b> {
        let weights = softmax(scores);
        if self.guarded { weights.equal(weights).select(weights, 0.0) } else { weights }
    }

    pub(super) fn forward(self, inputs: [Val<'_>; 4]) -> Vec<Val<'_>> {
        let scores = self.scores(inputs);
        let (weights, largest) = (self.weights(scores), scores.reduce(Reduction::Max, &[3]));
        let inverse = 1.0 / row_sum((scores - largest).apply(Unary::Exp));
        vec![
            weights.matmul(for_each_head(inputs[2], scores.dim(1))),
            scores.builder.concat(&[largest, inverse], 3),
        ]
    }

    /// The gradients of `[q, k, v, mask]`, in core ops.
    pub fn gradients<'b>(self, inputs @ [q, k, v, _]: [Val<'b>; 4], dy: Val<'b>) -> [Val<'b>; 4] {
        let weights = self.weights(self.scores(inputs));
        let dweights = dy.matmul(for_each_head(v, q.dim(1)).transpose());
        let dscores = weights * (dweights - row_sum(weights * dweights));
        let dproducts = dscores * self.scale.0;
        let shared = |scores: Val<'b>, x| sum_groups(scores.transpose().matmul(x), k.dim(1));
        [
            dproducts.matmul(for_each_head(k, q.dim(1))),
            shared(dproducts, q),
            shared(weights, dy),
            dscores,
        ]
    }
}
