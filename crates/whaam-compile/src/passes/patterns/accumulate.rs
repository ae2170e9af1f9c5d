//! Sums accumulate into a destination, where the op that makes one term can add to the other.

use whaam_ir::{Binary, Combine, Dim, Op, Val};

use super::Site;
use super::views::{repeats_a_row, unbroadcast};

pub(super) fn into_destination<'b>(site: &Site<'_, 'b>) -> Option<Val<'b>> {
    let (Op::Binary(Binary::Add), &[a, b]) = (site.op, site.inputs) else { return None };
    // The term that is computed later absorbs the other, so that nothing has to wait.
    let pairs = if a.id > b.id { [(a, b), (b, a)] } else { [(b, a), (a, b)] };
    // A sparse term goes first, since absorbing it also saves a tensor of zeros.
    let sparse = pairs.into_iter().find_map(|(term, rest)| sparse(site, term, rest));
    sparse.or_else(|| pairs.into_iter().find_map(|(term, rest)| product(site, term, rest)))
}

fn sparse<'b>(site: &Site<'_, 'b>, term: Val<'b>, rest: Val<'b>) -> Option<Val<'b>> {
    let (mut op, mut operands) = site.sole_definition(term)?;
    let starts_empty = operands.first()?.as_number() == Some(0.0);
    match &mut op {
        // Where the destination holds something, the sum moves there, towards what can absorb it.
        Op::ScatterAdd(_) => {}
        Op::UpdateSlice(_, combine) | Op::DynamicUpdate { combine, .. } if starts_empty => {
            *combine = Combine::Add
        }
        _ => return None,
    }
    operands[0] = if starts_empty { rest } else { operands[0] + rest };
    Some(site.b.op(op, &operands))
}

/// Whether `x` repeats one number for each channel.
fn repeats_channels(x: Val<'_>) -> bool {
    unbroadcast(x).is_some_and(|source| {
        let missing = x.rank() - source.rank();
        (0..source.rank()).all(|axis| axis + missing == 1 || source.dim(axis) == Dim::ONE)
    })
}

fn product<'b>(site: &Site<'_, 'b>, term: Val<'b>, rest: Val<'b>) -> Option<Val<'b>> {
    let (op, operands) = site.sole_definition(term)?;
    let is_bias = match op {
        Op::MatMul(_) => repeats_a_row(rest),
        Op::Conv { .. } | Op::ConvInputGrad { .. } => repeats_channels(rest),
        _ => return None,
    };
    // Any other broadcast would have to be written out in full.
    let fits = operands.len() == 2 && (is_bias || unbroadcast(rest).is_none());
    fits.then(|| site.b.op(op, &[operands[0], operands[1], rest]))
}
