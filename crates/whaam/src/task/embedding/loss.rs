//! The losses of embeddings, which compare each example with all others in its batch by their cosines.

use whaam_ir::{Composite, DType, Dim, Reduction, TensorType, Val, bail, ensure, error};
use whaam_train::{Formula, LossInput, LossTerms};

use crate::task::embedding::columns::Columns;
use crate::task::embedding::pooling::Pooling;
use crate::{Attribute, Builder, Dimension, Loss, Model, Pool, Result, Tensor, Value};

pub(super) const IN_BATCH_NEGATIVES: &str = "in-batch-negatives";
pub(super) const COSENT: &str = "cosent";

/// The target of `[batch, columns]` that is equal where texts are.
pub(super) const TEXT_HASHES: &str = "text hashes";
/// The target of `[batch, 1]` with each pair's score.
pub(super) const SCORES: &str = "pair scores";

/// What cosines are multiplied by before a softmax, which is a temperature of 0.05.
const SCALE: f64 = 20.0;
/// A score whose exponential is 0 beside that of any scaled cosine.
const RULED_OUT: f64 = -1e4;
/// Keeps a vector of zeros from being divided by zero.
const SMALLEST_SQUARED_NORM: f64 = 1e-24;

/// A loss on one tensor of `[batch, width]` for each column of texts.
#[derive(Clone, Copy, Debug)]
pub(super) enum Similarity {
    /// It gives a judge each column's embeddings, scaled to a length of 1.
    InBatchNegatives,
    /// It gives a judge each pair's cosine.
    Cosent,
}

impl Similarity {
    /// The one that suits `columns`. It fails if the user has `named` the other.
    pub fn for_columns(columns: &Columns, named: Option<&str>) -> Result<Self> {
        match (&columns.score, named) {
            (None, Some(COSENT)) => {
                bail!(Options, "{COSENT} needs a score for each pair; name its column with --label")
            }
            (Some(score), Some(IN_BATCH_NEGATIVES)) => bail!(
                Options,
                "{IN_BATCH_NEGATIVES} takes every pair for a positive, but these have scores; remove the column '{score}'"
            ),
            (None, _) => Ok(Self::InBatchNegatives),
            (Some(_), _) => Ok(Self::Cosent),
        }
    }
}

/// The loss that calls `model` once for each of `column_count` columns, and compares the results.
pub(super) fn on_pooled_texts(
    model: &Model,
    pooling: &Pooling,
    column_count: usize,
    similarity: Similarity,
) -> Result<Loss> {
    let mut builder = Builder::new();
    let mut embeddings = Vec::new();
    for column in 0..column_count {
        let prefix = if column == 0 { String::new() } else { format!("text {}/", column + 1) };
        let name = &pooling.output;
        let output = builder.call(model, &prefix).remove(name);
        let mut embedding =
            output.ok_or_else(|| error!(Model, "the model has no output '{name}'"))?;
        if let Some(pool) = pooling.pool()? {
            let mask = model.mask_input().map(|mask| format!("{prefix}{mask}"));
            embedding = pooled(&mut builder, &embedding, pool, mask.as_deref())?;
        }
        embeddings.push(String::from(&embedding));
    }
    let names: Vec<_> = embeddings.iter().map(String::as_str).collect();
    Ok(Loss::formula(&names, similarity).after(builder))
}

/// A multiple of the pooled `tokens`, which is as good for a cosine. Texts are padded on the right.
fn pooled(builder: &mut Builder, tokens: &Value, pool: Pool, mask: Option<&str>) -> Result<Value> {
    let over_tokens = [("axes", Attribute::Ints(vec![1])), ("keepdims", Attribute::Int(0))];
    if pool == Pool::First {
        let first = builder.constant(Tensor::new(&[0_i64], &[])?);
        return Ok(builder.op("Gather", &[tokens, &first], &[("axis", Attribute::Int(1))]));
    }
    let Some(mask) = mask else {
        ensure!(
            pool != Pool::Last,
            Options,
            "the model takes no mask, so a text's last token cannot be found"
        );
        return Ok(builder.op("ReduceSum", &[tokens], &over_tokens));
    };

    // The model has this input, so the type that is given here does not count.
    let mut counted =
        builder.input(mask, crate::DType::I64, &[Dimension::Unnamed, Dimension::Unnamed]);
    if pool == Pool::Last {
        // Counting the tokens from the right gives 1 only at the last.
        let one = builder.constant(Tensor::new(&[1_i64], &[])?);
        let mask = builder.op("CastLike", &[&counted, &one], &[]);
        let from_right = builder.op("CumSum", &[&mask, &one], &[("reverse", Attribute::Int(1))]);
        counted = builder.op("Equal", &[&from_right, &one], &[]);
    }
    // In this form, the pass `dead-tokens` sees that padding does not count.
    let counted = builder.op("Unsqueeze", &[&counted], &[("axes", Attribute::Ints(vec![2]))]);
    let weights = builder.op("CastLike", &[&counted, tokens], &[]);
    let weighted = builder.op("Mul", &[tokens, &weights], &[]);
    Ok(builder.op("ReduceSum", &[&weighted], &over_tokens))
}

impl Formula for Similarity {
    fn name(&self) -> &'static str {
        match self {
            Self::InBatchNegatives => IN_BATCH_NEGATIVES,
            Self::Cosent => COSENT,
        }
    }

    fn compares_examples(&self) -> bool {
        true
    }

    fn targets(&self, tensors: &[TensorType]) -> Result<Vec<LossInput<'_>>> {
        let batch = tensors[0].shape[0];
        Ok(vec![match self {
            Self::InBatchNegatives => {
                let ty = TensorType::new(DType::I64, [batch, tensors.len().into()]);
                LossInput { name: TEXT_HASHES, ty }
            }
            Self::Cosent => {
                LossInput { name: SCORES, ty: TensorType::new(DType::F32, [batch, Dim::ONE]) }
            }
        }])
    }

    fn build<'b>(&self, tensors: &[Val<'b>], targets: &[Val<'b>]) -> Result<LossTerms<'b>> {
        // Each call of the model has its own symbol for the size of the batch, and this makes them one.
        let shape = tensors[0].shape();
        let units: Vec<_> =
            tensors.iter().map(|tensor| unit_vectors(tensor.reshape(&shape))).collect();
        let count = tensors[0].builder.dim_value(shape[0]).cast(units[0].dtype());
        Ok(match self {
            Self::InBatchNegatives => {
                let sum = in_batch_negatives(&units, targets[0]).sum_to(&[]);
                LossTerms { sum, count, judged: units }
            }
            Self::Cosent => {
                let cosines = (units[0] * units[1]).sum(&[1]);
                // Each example has its batch's loss, so that a small batch counts less in a mean.
                let sum = cosent(cosines, targets[0]).sum_to(&[]) * count;
                LossTerms { sum, count, judged: vec![cosines] }
            }
        })
    }
}

fn unit_vectors(embeddings: Val<'_>) -> Val<'_> {
    let wide = embeddings.widened();
    wide / (wide * wide).sum(&[1]).max(SMALLEST_SQUARED_NORM).sqrt()
}

/// Each example's first text, the anchor, must pick its second, the positive, from among all texts
/// of the batch but the anchors (Henderson et al., 2017). Gives each example's cross-entropy.
fn in_batch_negatives<'b>(units: &[Val<'b>], hashes: Val<'b>) -> Val<'b> {
    let b = hashes.builder;
    let batch = hashes.dim(0);
    let scores = units[0].matmul(b.concat(&units[1..], 0).transpose()) * SCALE;

    // The positives come first among the candidates, so each anchor's own is at its own position.
    let own_position = b.iota(batch).unsqueeze(1);
    let position = b.iota(scores.dim(1)).unsqueeze(0);
    let anchor = hashes.narrow(1, 0, 1);
    let positive = hashes.narrow(1, 1, 1);
    let columns: Vec<_> = (1..units.len()).map(|column| hashes.narrow(1, column, 1)).collect();
    let candidate = b.concat(&columns, 0).transpose();
    let anchor_of_candidate = b.concat(&vec![anchor; columns.len()], 0).transpose();

    // Some data has too many duplicates to keep them all apart. A copy of the anchor or of its positive
    // is then no negative, and nor is another positive of the same anchor.
    let is_copy = candidate.equal(anchor) | candidate.equal(positive);
    let is_other_positive = position.less(batch) & anchor_of_candidate.equal(anchor);
    let competes = position.equal(own_position) | !(is_copy | is_other_positive);
    b.op(Composite::CrossEntropy, &[competes.select(scores, RULED_OUT), own_position])
}

/// CoSENT (Su, 2022): of any two pairs of texts, the one with the higher score must have the higher
/// cosine. The loss is `log(1 + sum(exp(lower pair's cosine - higher pair's)))`, with scaled cosines.
fn cosent<'b>(cosines: Val<'b>, scores: Val<'b>) -> Val<'b> {
    let is_lower = scores.less(scores.transpose());
    let excess = is_lower.select((cosines - cosines.transpose()) * SCALE, RULED_OUT);
    let largest = excess.reduce(Reduction::Max, &[0, 1]).max(0.0).detach();
    let total = (excess - largest).exp().sum(&[0, 1]) + (-largest).exp();
    total.log() + largest
}
