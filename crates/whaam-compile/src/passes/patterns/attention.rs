//! Finds attention in the products, masks and softmax that exporters write.

use whaam_ir::{Attention, Binary, Composite, DType, Dim, Op, Reduction, Val};

use super::views::unbroadcast;
use super::{Site, both_ways, scaled};

/// A masked score that is filled with this much or less has no weight beside any that is not.
const LARGEST_FILL: f64 = -1e9;

/// `x` without the numbers that multiply it, and their product.
fn unscaled(x: Val<'_>) -> (f64, Val<'_>) {
    match scaled(x) {
        (factor, rest) if rest != x && factor.is_normal() => {
            (factor * unscaled(rest).0, unscaled(rest).1)
        }
        _ => (1.0, x),
    }
}

/// The scale, the queries and the transposed keys, if `x` is their product.
fn product<'b>(site: &Site<'_, 'b>, x: Val<'b>) -> Option<(f64, Val<'b>, Val<'b>)> {
    let (outer, x) = unscaled(x);
    let (Op::MatMul(None), operands) = site.sole_definition(x)? else { return None };
    let [(left, q), (right, k)] = <[_; 2]>::try_from(operands).ok()?.map(unscaled);
    (q.rank() == k.rank()).then_some((outer * left * right, q, k))
}

/// The same, and the mask that is added, for scores that may be masked in either usual way.
fn masked_product<'b>(
    site: &Site<'_, 'b>,
    scores: Val<'b>,
) -> Option<(f64, Val<'b>, Val<'b>, Val<'b>)> {
    if let Some((scale, q, k)) = product(site, scores) {
        return Some((scale, q, k, scores.zeros_like()));
    }
    match site.sole_definition(scores)? {
        (Op::Binary(Binary::Add), terms) => {
            both_ways([terms[0], terms[1]]).into_iter().find_map(|(rest, term)| {
                let (scale, q, k) = product(site, rest)?;
                Some((scale, q, k, term))
            })
        }
        (Op::Select, operands) => {
            let condition = unbroadcast(operands[0]).unwrap_or(operands[0]);
            let sides = [(condition, 1, 2), (!condition, 2, 1)].into_iter();
            let fill = |at: usize| operands[at].as_number().filter(|&fill| fill <= LARGEST_FILL);
            let (kept, rest, fill) =
                sides.filter_map(|(kept, rest, at)| Some((kept, rest, fill(at)?))).next()?;
            let (scale, q, k) = product(site, operands[rest])?;
            // Where every score is filled, none may depend on the query or pass a gradient to it.
            let sees_a_key = kept
                .cast(DType::F32)
                .reduce(Reduction::Max, &[kept.rank().checked_sub(1)?])
                .greater(0.0);
            let mask = kept.select(site.b.scalar(DType::F32, 0.0), fill).broadcast(&scores.shape());
            Some((scale, sees_a_key.select(q, 0.0), k, mask))
        }
        _ => None,
    }
}

pub(super) fn recognize<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    let (Op::MatMul(None), &[weights, v]) = (site.op, site.inputs) else { return None };
    let (Op::Composite(softmax @ (Composite::Softmax | Composite::GuardedSoftmax)), scores) =
        site.sole_definition(weights)?
    else {
        return None;
    };
    if v.dtype() != DType::F32 || !matches!(v.rank(), 3 | 4) {
        return None;
    }
    let (scale, q, k, mask) = masked_product(site, scores[0])?;
    let inputs =
        [q, k.transpose(), v, mask].map(|x| if x.rank() == 3 { x.unsqueeze(1) } else { x });
    let form = Attention { scale: scale.into(), guarded: softmax == Composite::GuardedSoftmax };
    let y = site.b.op(Composite::Attention(form), &inputs);
    Some(if v.rank() == 3 { y.squeeze(&[1]) } else { y })
}

/// The heads that `x` repeats, each several times in a row.
fn shared_heads(x: Val<'_>) -> Option<Val<'_>> {
    let (Op::Reshape(_), operands) = x.definition()? else { return None };
    let (repeated, source) = (operands[0].shape(), unbroadcast(operands[0])?);
    let [batch, heads, group, positions, width] = repeated[..] else { return None };
    let fits = x.shape() == [batch, heads * group, positions, width]
        && source.shape() == [batch, heads, Dim::ONE, positions, width];
    fits.then(|| source.squeeze(&[2]))
}

/// Grouped attention reads each head of keys and values where it lies, not a copy for each query head.
pub(super) fn share_heads<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    let (Op::Composite(Composite::Attention(_)), &[q, k, v, mask]) = (site.op, site.inputs) else {
        return None;
    };
    let (k, v) = (shared_heads(k)?, shared_heads(v)?);
    (k.dim(1) == v.dim(1) && !site.reads_extra_outputs)
        .then(|| site.b.op(site.op.clone(), &[q, k, v, mask]))
}
