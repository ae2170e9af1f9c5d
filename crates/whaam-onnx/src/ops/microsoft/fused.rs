//! Ops that stand for a few standard ones.

use whaam_ir::{Activation, DType, Result, Val};

use crate::import::node::{Node, checked_indices, required};
use crate::ops::activations::{NamedActivation, swish};
use crate::ops::conv::{conv, with_bias};
use crate::ops::linear::{broadcast_matmul, gemm};
use crate::ops::normalize::{NormKind, Normalized, standardized};

operators! { n:
    "Gelu" 1 Exact => n.input(0)?.apply(Activation::Gelu);
    "BiasGelu" 1 Exact Wide => (n.input(0)? + n.input(1)?).apply(Activation::Gelu);
    "FastGelu" 1 Exact Wide => plus(n.input(0)?, n.optional(1)).apply(Activation::GeluTanh);
    "QuickGelu" 1 Exact Wide => swish(n.input(0)?, n.float("alpha", 1.702)?);
    "FusedMatMul" 1 Exact Wide => {
        let [a, b] = [oriented(n, 0, ["transBatchA", "transA"])?, oriented(n, 1, ["transBatchB", "transB"])?];
        broadcast_matmul(n, a, b)? * n.float("alpha", 1.0)?
    };
    "FusedGemm" 1 Exact Wide => {
        let [alpha, beta] = [n.optional_float("activation_alpha")?, n.optional_float("activation_beta")?];
        NamedActivation::new(&required(n.string("activation")?, "activation")?, &mut alpha.into_iter(), &mut beta.into_iter())?.apply(gemm(n)?)
    };
    "FusedConv" 1 Exact Wide => {
        let sum = plus(with_bias(conv(n, n.input(0)?, n.input(1)?)?, n.optional(2)), n.optional(3));
        let parameters = n.floats("activation_params")?.unwrap_or_default().iter().copied();
        match n.string("activation")? {
            Some(name) => NamedActivation::new(&name, &mut parameters.clone(), &mut parameters.skip(1))?.apply(sum),
            None => sum,
        }
    };
    "SkipLayerNormalization" 1 Exact => skip_norm(n, n.optional(3), n.optional(4), NormKind::Layer)?;
    "SkipSimplifiedLayerNormalization" 1 Exact => skip_norm(n, None, n.optional(3), NormKind::Rms)?;
    "EmbedLayerNormalization" 1 Exact => embed(n)?;
}

pub(super) fn plus<'b>(x: Val<'b>, other: Option<Val<'b>>) -> Val<'b> {
    other.map_or(x, |other| x + other)
}

fn oriented<'b>(
    n: &Node<'_, 'b>,
    position: usize,
    [batch, matrix]: [&'static str; 2],
) -> Result<Val<'b>> {
    let x = n.input_with_min_rank(position, 1)?;
    let x = if n.flag(batch, false)? { x.move_axis(0, x.rank().saturating_sub(2)) } else { x };
    Ok(if n.flag(matrix, false)? { x.transpose() } else { x })
}

fn skip_norm<'b>(
    n: &Node<'_, 'b>,
    shift: Option<Val<'b>>,
    bias: Option<Val<'b>>,
    kind: NormKind,
) -> Result<Vec<Val<'b>>> {
    let sum = plus(n.input_with_min_rank(0, 1)?, bias) + n.input(1)?;
    let Normalized { y, mean, inverse_deviation } = standardized(
        sum,
        sum.last_axis(),
        [Some(n.input(2)?), shift],
        n.float("epsilon", 1e-12)?,
        kind,
    );
    Ok(vec![y, mean, inverse_deviation, sum])
}

fn embed<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    n.ignore(&["mask_index_type"]);
    let (_, shape) = n.shaped::<2>(0)?;
    let rows = |table, ids| {
        n.input(table).map(|table| table.gather(0, checked_indices(ids, table.dim(0))))
    };
    let positions = n.optional(8).map_or_else(|| Ok(n.b.iota(shape[1])), |_| n.integers(8))?;
    let segments = n.optional(1).map(|_| rows(4, n.integers(1)?)).transpose()?;
    let sum = plus(rows(2, n.integers(0)?)? + rows(3, positions)?, segments);
    let lens = n.optional(7).map_or_else(
        || n.b.filled(DType::I32, &shape[..1], 0.0),
        |mask| mask.sum(&[1]).squeeze(&[1]),
    );
    Ok(vec![
        standardized(
            sum,
            sum.last_axis(),
            [Some(n.input(5)?), n.optional(6)],
            n.float("epsilon", 1e-12)?,
            NormKind::Layer,
        )
        .y,
        lens,
        sum,
    ])
}
