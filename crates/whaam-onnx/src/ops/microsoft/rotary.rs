//! ONNX Runtime's RotaryEmbedding, the forerunner of the standard op in `ops/rotary.rs`.
//!
//! It differs in the order of its inputs, in that the tables can tell the width of a head, and in that
//! one number can stand for all positions.

use whaam_ir::{Dim, Result, Val, ensure};

use crate::import::node::Node;
use crate::ops::attention::{join_heads, split_heads};
use crate::ops::rotary::{apply_rotary, rotary_rows};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "RotaryEmbedding" 1 Exact Wide => rotary_embedding(n)?;
}

// The inputs after the features.
const POSITION_IDS: usize = 1;
const COSINES: usize = 2;
const SINES: usize = 3;

fn rotary_embedding<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    n.expect_default("is_packed_batching", 0)?;
    ensure!(n.float("scale", 1.0)? == 1.0, Unsupported, "a scale other than 1 is not supported");
    let input = n.input_with_min_rank(0, 3)?;
    let mut positions = n.integers(POSITION_IDS)?;
    let (cosines, [_, table_pairs]) = n.shaped(COSINES)?;

    // Unless the attributes say otherwise, the tables cover all pairs of features in a head.
    let stated_heads = n.int("num_heads", 0)?;
    let heads = if stated_heads > 0 {
        Dim::from(stated_heads)
    } else {
        input.dim(2).floor_div(table_pairs * 2)
    };
    let stated_width = n.int("rotary_embedding_dim", 0)?;
    let pairs = if stated_width > 0 { Dim::from(stated_width / 2) } else { table_pairs };
    let x = if input.rank() == 3 { split_heads(input, heads) } else { input };

    // One number is the first position of every example.
    if positions.rank() < 2 {
        positions = (positions.reshape(&[]) + n.b.iota(x.dim(2))).unsqueeze(0);
    }
    let tables = [cosines, n.input(SINES)?];
    let tables = tables.map(|table| rotary_rows(table, positions).narrow(2, 0, pairs));

    let y = apply_rotary(x, tables, n.flag("interleaved", false)?);
    Ok(if input.rank() == 3 { join_heads(y) } else { y })
}
