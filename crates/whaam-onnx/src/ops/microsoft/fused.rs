//! Ops into which ONNX Runtime's optimiser fuses a few standard ones, such as a bias and a GELU.
//!
//! They are taken apart again. The parts have gradients, and whaam's passes fuse them for its kernels.

use whaam_ir::{Activation, DType, Result, Val};

use super::add_optional;
use crate::import::node::{Node, checked_indices};
use crate::ops::activations::{NamedActivation, swish};
use crate::ops::conv::{conv, with_bias};
use crate::ops::linear::{broadcast_matmul, gemm};
use crate::ops::normalize::{NormKind, Normalized, standardized};

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "Gelu" 1 Exact => n.input(0)?.apply(Activation::Gelu);
    "BiasGelu" 1 Exact Wide => (n.input(0)? + n.input(1)?).apply(Activation::Gelu);
    "FastGelu" 1 Exact Wide => add_optional(n.input(0)?, n.optional(1)).apply(Activation::GeluTanh);
    "QuickGelu" 1 Exact Wide => swish(n.input(0)?, n.float("alpha", 1.702)?);
    "FusedMatMul" 1 Exact Wide => fused_matmul(n)?;
    "FusedGemm" 1 Exact Wide => fused_gemm(n)?;
    "FusedConv" 1 Exact Wide => fused_conv(n)?;
    "SkipLayerNormalization" 1 Exact => skip_norm(n, NormKind::Layer)?;
    "SkipSimplifiedLayerNormalization" 1 Exact => skip_norm(n, NormKind::Rms)?;
    "EmbedLayerNormalization" 1 Exact => embed_and_normalize(n, Storage::Floats)?;
    "QEmbedLayerNormalization" 1 None => embed_and_normalize(n, Storage::Codes)?;
}

const DEFAULT_EPSILON: f32 = 1e-12;

/// A matmul with transposes before it and a factor after it.
fn fused_matmul<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let left = transposed_input(n, 0, "transBatchA", "transA")?;
    let right = transposed_input(n, 1, "transBatchB", "transB")?;
    Ok(broadcast_matmul(n, left, right)? * n.float("alpha", 1.0)?)
}

/// An operand of FusedMatMul. `batch_flag` says that its rows are its first axis, before the batch
/// axes, and `matrix_flag` that its last two axes swap.
fn transposed_input<'b>(
    n: &Node<'_, 'b>,
    position: usize,
    batch_flag: &'static str,
    matrix_flag: &'static str,
) -> Result<Val<'b>> {
    let mut x = n.input_with_min_rank(position, 1)?;
    if n.flag(batch_flag, false)? {
        x = x.move_axis(0, x.rank().saturating_sub(2));
    }
    if n.flag(matrix_flag, false)? {
        x = x.transpose();
    }
    Ok(x)
}

/// Gemm and an activation.
fn fused_gemm<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let mut alpha = n.optional_float("activation_alpha")?.into_iter();
    let mut beta = n.optional_float("activation_beta")?.into_iter();
    let name = n.required_string("activation")?;
    let activation = NamedActivation::new(&name, &mut alpha, &mut beta)?;
    Ok(activation.apply(gemm(n)?))
}

/// Conv, a residual connection and an activation, of which the last two are optional.
fn fused_conv<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let convolved = with_bias(conv(n, n.input(0)?, n.input(1)?)?, n.optional(2));
    let sum = add_optional(convolved, n.optional(3));

    // One list holds the activation's alpha and then its beta.
    let parameters = n.floats("activation_params")?.unwrap_or_default();
    let Some(name) = n.string("activation")? else { return Ok(sum) };
    let mut alpha = parameters.iter().copied();
    let mut beta = parameters.iter().copied().skip(1);
    Ok(NamedActivation::new(&name, &mut alpha, &mut beta)?.apply(sum))
}

/// The norm of `x + bias + residual`. Gives that, its two statistics, and the sum itself, which is
/// the next layer's residual.
fn skip_norm<'b>(n: &Node<'_, 'b>, kind: NormKind) -> Result<Vec<Val<'b>>> {
    const RESIDUAL: usize = 1;
    const SCALE: usize = 2;
    // RMSNorm has no shift, so its bias comes one input earlier.
    let has_shift = matches!(kind, NormKind::Layer);
    let shift = if has_shift { n.optional(3) } else { None };
    let bias = if has_shift { n.optional(4) } else { n.optional(3) };

    let sum = add_optional(n.input_with_min_rank(0, 1)?, bias) + n.input(RESIDUAL)?;
    let scale_and_shift = [Some(n.input(SCALE)?), shift];
    let epsilon = n.float("epsilon", DEFAULT_EPSILON)?;
    let Normalized { y, mean, inverse_deviation } =
        standardized(sum, sum.last_axis(), scale_and_shift, epsilon, kind);
    Ok(vec![y, mean, inverse_deviation, sum])
}

/// How an embedding layer stores its five weights, which are the inputs from 2 on.
#[derive(Clone, Copy, PartialEq)]
enum Storage {
    Floats,
    /// Their five scales follow the mask, and then their five zero points.
    Codes,
}

impl Storage {
    /// The real values of `stored`, which is the input at `position` or a part of it.
    fn decode<'b>(self, n: &Node<'_, 'b>, position: usize, stored: Val<'b>) -> Result<Val<'b>> {
        if self == Self::Floats {
            return Ok(stored);
        }
        let steps = n.minus_zero_point(stored, n.optional(position + 11), DType::F32);
        Ok(steps * n.input(position + 6)?)
    }
}

/// BERT's first layer: the LayerNorm of the sum of the embeddings of words, positions and segments.
/// Gives that, the number of real tokens in each example, and the sum itself.
fn embed_and_normalize<'b>(n: &Node<'_, 'b>, storage: Storage) -> Result<Vec<Val<'b>>> {
    const WORD_IDS: usize = 0;
    const SEGMENT_IDS: usize = 1;
    const WORD_TABLE: usize = 2;
    const POSITION_TABLE: usize = 3;
    const SEGMENT_TABLE: usize = 4;
    const SCALE: usize = 5;
    const SHIFT: usize = 6;
    const MASK: usize = 7;
    const POSITION_IDS: usize = 8;

    // It only serves the inference of shapes.
    n.ignore(&["mask_index_type"]);
    let weight = |position: usize| storage.decode(n, position, n.input(position)?);
    let look_up = |position: usize, ids: Val<'b>| {
        let table = n.input(position)?;
        storage.decode(n, position, table.gather(0, checked_indices(ids, table.dim(0))))
    };

    let (_, [batch, token_count]) = n.shaped(WORD_IDS)?;
    let stated_positions = match storage {
        Storage::Floats => n.optional_integers(POSITION_IDS)?,
        Storage::Codes => None,
    };
    let positions = stated_positions.unwrap_or_else(|| n.b.iota(token_count));
    let segments = match n.optional_integers(SEGMENT_IDS)? {
        Some(ids) => Some(look_up(SEGMENT_TABLE, ids)?),
        None => None,
    };
    let words = look_up(WORD_TABLE, n.integers(WORD_IDS)?)?;
    let sum = add_optional(words + look_up(POSITION_TABLE, positions)?, segments);

    let lengths = match n.optional(MASK) {
        Some(mask) => mask.sum(&[1]).squeeze(&[1]),
        None => n.b.filled(DType::I32, &[batch], 0.0),
    };
    let scale_and_shift =
        [Some(weight(SCALE)?), n.optional(SHIFT).map(|_| weight(SHIFT)).transpose()?];
    let epsilon = n.float("epsilon", DEFAULT_EPSILON)?;
    let normalized = standardized(sum, sum.last_axis(), scale_and_shift, epsilon, NormKind::Layer);
    Ok(vec![normalized.y, lengths, sum])
}
