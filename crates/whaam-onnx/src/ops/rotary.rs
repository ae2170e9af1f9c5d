//! Rotary position embeddings (RoPE).
//!
//! The features of each head form pairs, and each pair is turned like a point in the plane, by an
//! angle that depends on its position in the sequence. The model supplies tables of the cosines and
//! the sines.

use whaam_ir::{DType, Dim, Result, Val, ensure};

use super::attention::{join_heads, split_heads};
use crate::import::node::{Node, checked_indices};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "RotaryEmbedding" 23 Exact Wide => rotary_embedding(n)?;
}

/// Turns pairs among the first features of `x`, which is `[batch, heads, positions, width]`. The
/// cosines and sines are `[batch, positions, pairs]`.
///
/// Interleaved pairs are neighbours. Otherwise feature `i` pairs with feature `i + pairs`.
pub(super) fn apply_rotary<'b>(
    x: Val<'b>,
    [cos, sin]: [Val<'b>; 2],
    is_interleaved: bool,
) -> Val<'b> {
    let pairs = cos.dim(2);
    let turned_width = pairs * 2;
    let cos = cos.unsqueeze(1);
    let sin = sin.unsqueeze(1);

    let features = x.narrow(3, 0, turned_width);
    let turned = if is_interleaved {
        turn_neighbours(features, cos, sin)
    } else {
        turn_halves(features, cos, sin)
    };
    if x.dim(3) == turned_width {
        return turned;
    }
    let untouched = x.narrow(3, turned_width, x.dim(3) - turned_width);
    x.builder.concat(&[turned, untouched], 3)
}

/// Writes the formula as Transformers does, which the compiler then recognises.
fn turn_halves<'b>(x: Val<'b>, cos: Val<'b>, sin: Val<'b>) -> Val<'b> {
    let pairs = cos.dim(3);
    let join = |first, second| x.builder.concat(&[first, second], 3);
    x * join(cos, cos) + join(-x.narrow(3, pairs, pairs), x.narrow(3, 0, pairs)) * join(sin, sin)
}

fn turn_neighbours<'b>(x: Val<'b>, cos: Val<'b>, sin: Val<'b>) -> Val<'b> {
    // The features become two axes, of which the last tells the two members of a pair apart.
    let pairs = x.regroup(3, 1, &[cos.dim(3), 2.into()]);
    let first = pairs.layer(4, 0);
    let second = pairs.layer(4, 1);
    let turned = [first * cos - second * sin, first * sin + second * cos];
    x.builder.concat(&turned.map(|side| side.unsqueeze(4)), 4).regroup(3, 2, &[x.dim(3)])
}

/// The rows of a table of cosines or sines at these positions.
pub(super) fn rotary_rows<'b>(table: Val<'b>, positions: Val<'b>) -> Val<'b> {
    table.gather(0, checked_indices(positions.cast(DType::I64), table.dim(0)))
}

fn rotary_embedding<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let input = n.input_with_min_rank(0, 3)?;
    let heads = n.int("num_heads", 0)?;
    ensure!(input.rank() == 4 || heads > 0, Model, "an input of rank 3 needs num_heads");
    let x = if input.rank() == 3 { split_heads(input, heads.into()) } else { input };

    let stated_width = n.int("rotary_embedding_dim", 0)?;
    let turned_width = if stated_width > 0 { Dim::from(stated_width) } else { x.dim(3) };
    let pairs = turned_width.floor_div(2.into());
    // Without positions, the tables already have a row for each token.
    let tables = [n.input(1)?, n.input(2)?].map(|table| match n.optional(3) {
        Some(positions) => rotary_rows(table, positions).narrow(2, 0, pairs),
        None => table.narrow(2, 0, pairs),
    });

    let y = apply_rotary(x, tables, n.flag("interleaved", false)?);
    Ok(if input.rank() == 3 { join_heads(y) } else { y })
}
