//! The pattern `accumulate`, which removes an Add whose one term can be computed straight into the
//! other.
//!
//! Matmuls and convolutions take an addend, and scatters and slice updates take a base:
//!
//! ```text
//! Add(MatMul(x, w), bias)                  ->  MatMul(x, w, bias)
//! Add(dw, ScatterAdd(0, indices, rows))    ->  ScatterAdd(dw, indices, rows)
//! ```
//!
//! So a bias costs no pass of its own, and the gradients of a tied weight share one buffer.

use whaam_ir::{Binary, Combine, Dim, Op, Val};

use super::Site;
use super::matching::{both_orders, broadcast_source, is_number, repeats_a_row};

pub(super) fn into_destination<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    let Op::Binary(Binary::Add) = site.op else { return None };
    let &[left, right] = site.inputs else { return None };
    // The term that is computed later should absorb the other, so that nothing has to wait.
    let later_first = if left.id > right.id { [left, right] } else { [right, left] };
    let orders = both_orders(later_first);

    // A scatter or an update goes first, since absorbing into it also saves a tensor of zeros.
    for [term, other] in orders {
        if let Some(sum) = add_as_base(site, term, other) {
            return Some(sum);
        }
    }
    orders.into_iter().find_map(|[term, other]| add_as_addend(site, term, other))
}

/// `term + other`, if `term` is a scatter or an update that can start from `other`.
fn add_as_base<'b>(site: &Site<'_, 'b>, term: Val<'b>, other: Val<'b>) -> Option<Val<'b>> {
    let (mut op, mut operands) = site.sole_definition(term)?;
    let base = *operands.first()?;
    let base_is_zero = is_number(base, 0.0);

    match &mut op {
        Op::ScatterAdd(_) => {}
        // Replacing zeros is the same as adding to them.
        Op::UpdateSlice(_, combine) | Op::DynamicUpdate { combine, .. } if base_is_zero => {
            *combine = Combine::Add;
        }
        _ => return None,
    }
    // If the base holds something, the Add moves up to it, and may be absorbed in the next round.
    operands[0] = if base_is_zero { other } else { base + other };
    Some(site.builder.op(op, &operands))
}

/// `term + other`, if `term` is a matmul or a convolution that has no addend yet.
fn add_as_addend<'b>(site: &Site<'_, 'b>, term: Val<'b>, other: Val<'b>) -> Option<Val<'b>> {
    let (op, operands) = site.sole_definition(term)?;
    let is_bias = match op {
        Op::MatMul(_) => repeats_a_row(other),
        Op::Conv { .. } | Op::ConvInputGrad { .. } => repeats_channels(other),
        _ => return None,
    };
    let &[left, right] = &operands[..] else { return None };

    // Kernels read a bias where it lies. Any other broadcast would have to be written out in full.
    if !is_bias && broadcast_source(other).is_some() {
        return None;
    }
    Some(site.builder.op(op, &[left, right, other]))
}

/// Whether `images`, of shape `[batch, channels, ...]`, repeats one number for each channel.
fn repeats_channels(images: Val<'_>) -> bool {
    let Some(source) = broadcast_source(images) else { return false };
    let added_axes = images.rank() - source.rank();
    (0..source.rank()).all(|axis| axis + added_axes == 1 || source.dim(axis) == Dim::ONE)
}
