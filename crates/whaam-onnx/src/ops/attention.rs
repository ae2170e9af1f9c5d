//! Attention and rotary embeddings. Heads are `[batch, heads, positions, width]`.

use whaam_ir::{Attention, Composite, DType, Dim, Result, Unary, Val, ensure};

use crate::node::{Node, checked};

operators! { n:
    "Attention" 23 Exact => attention(n)?;
    "RotaryEmbedding" 23 Exact Wide => rotary(n)?;
}

pub(super) mod preview {
    operators! { n:
        "FlexAttention" 1 Exact => super::flexible(n)?;
    }
}

/// The heads of `[batch, positions, heads * width]`.
pub(super) fn split_heads(x: Val<'_>, heads: Dim) -> Val<'_> {
    x.regroup(2, 1, &[heads, x.dim(2).floor_div(heads)]).move_axis(2, 1)
}

/// The inverse of [`split_heads`].
pub(super) fn join_heads(x: Val<'_>) -> Val<'_> {
    x.move_axis(1, 2).regroup(2, 2, &[x.dim(1) * x.dim(3)])
}

/// `q` times `scale`, or else over the root of its width.
pub(super) fn root_scale(q: Val<'_>, scale: Option<f64>) -> Val<'_> {
    scale.map_or_else(
        || q / q.builder.dim_value(q.dim(q.last_axis())).cast(q.dtype()).sqrt(),
        |scale| q * scale,
    )
}

/// Zeros where a query may see a key, and `fill` elsewhere.
pub(super) fn additive(is_open: Val<'_>, dtype: DType, fill: f64) -> Val<'_> {
    is_open.select(is_open.builder.scalar(dtype, 0.0), fill)
}

/// What becomes of the products of queries and keys.
pub(super) struct Scoring<'b> {
    pub scale: Option<f64>,
    /// Scores are squashed to below this, unless it is zero.
    pub cap: f64,
    /// What is added to the scores.
    pub biases: Vec<Val<'b>>,
}

/// `x` with one head for each of the queries'.
fn for_each_head<'b>(x: Val<'b>, q: Val<'b>) -> Val<'b> {
    x.repeat_each(1, q.dim(1).floor_div(x.dim(1))).reshape(&[
        q.dim(0),
        q.dim(1),
        x.dim(2),
        x.dim(3),
    ])
}

impl<'b> Scoring<'b> {
    /// The scores when scaled, when capped and when biased.
    pub fn stages(&self, q: Val<'b>, k: Val<'b>) -> [Val<'b>; 3] {
        let scaled = root_scale(q, self.scale).matmul(for_each_head(k, q).transpose());
        let capped =
            if self.cap > 0.0 { (scaled / self.cap).apply(Unary::Tanh) * self.cap } else { scaled };
        [scaled, capped, self.biases.iter().fold(capped, |scores, &bias| scores + bias)]
    }

    /// A query that may see no key gets zeros.
    pub fn attend(&self, [q, k, v]: [Val<'b>; 3]) -> Val<'b> {
        let scale = self.scale.or(q.dim(3).known().map(|width| 1.0 / (width as f64).sqrt()));
        let Some(scale) = scale.filter(|_| self.cap <= 0.0) else {
            return weighted(self.stages(q, k)[2].apply(Composite::GuardedSoftmax), v);
        };
        let mask = self
            .biases
            .iter()
            .copied()
            .reduce(|sum, bias| sum + bias)
            .unwrap_or_else(|| q.builder.scalar(q.dtype(), 0.0));
        let mask = mask.broadcast(&q.shape_with(3, v.dim(2)));
        q.builder.op(
            Composite::Attention(Attention { scale: scale.into(), guarded: true }),
            &[q, k, v, mask],
        )
    }
}

pub(super) fn weighted<'b>(weights: Val<'b>, v: Val<'b>) -> Val<'b> {
    weights.matmul(for_each_head(v, weights))
}

/// Whether each key is at most `before` positions before each query, and at most `after` after it.
/// The first query stands at `offset`.
pub(super) fn band<'b>(
    offset: Val<'b>,
    shape: [Dim; 2],
    before: Option<i64>,
    after: Option<i64>,
) -> Option<Val<'b>> {
    let ahead =
        offset.builder.positions(&shape, 1) - (offset.builder.positions(&shape, 0) + offset);
    let sides = [
        before.map(|before| ahead.at_least(Dim::from(-before))),
        after.map(|after| ahead.at_most(Dim::from(after))),
    ];
    sides.into_iter().flatten().reduce(|a, b| a & b)
}

fn attention<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let (given, precision) = (n.input_of_rank(0, 3)?, n.dtype("softmax_precision")?);
    let (own, is_packed) = (given.dtype(), given.rank() == 3);
    let dtype = if precision == Some(DType::F64) { DType::F64 } else { given.widened().dtype() };
    let heads = |position, name| match is_packed {
        true => Ok(split_heads(n.shaped::<3>(position)?.0, n.count(name, None)?.into())),
        false => n.optional_int(name).and(n.shaped::<4>(position)).map(|input| input.0),
    };
    let present = |position: usize| {
        heads(position, "kv_num_heads")
            .map(|new| n.optional(position + 3).map_or(new, |past| n.b.concat(&[past, new], 2)))
    };
    let (q, k, v) = (heads(0, "q_num_heads")?, present(1)?, present(2)?);
    let (shape, valid) =
        ([q.dim(2), k.dim(2)], n.optional(6).map(|lens| lens.cast(DType::I64).along(0, 4)));
    let offset = valid.map_or_else(
        || n.b.dim_value(n.optional(4).map_or(Dim::ZERO, |past| past.dim(2))),
        |valid| valid - shape[0],
    );
    let window = |name| n.int(name, -1).map(|size| Some(size).filter(|&size| size >= 0));
    let after = window("right_window_size")?
        .into_iter()
        .chain(n.flag("is_causal", false)?.then_some(0))
        .min();
    let is_open = band(offset, shape, window("left_window_size")?, after)
        .into_iter()
        .chain(valid.map(|valid| n.b.iota(shape[1]).less(valid)));
    let mask = n.optional(3).map(|mask| {
        let mask = if mask.dtype() == DType::Bool {
            additive(mask, dtype, f64::NEG_INFINITY)
        } else {
            mask.cast(dtype)
        };
        mask.pad(
            mask.last_axis(),
            [Dim::ZERO, shape[1] - mask.dim(mask.last_axis())],
            f64::NEG_INFINITY,
        )
    });
    let biases = mask
        .into_iter()
        .chain(
            is_open.reduce(|a, b| a & b).map(|is_open| additive(is_open, dtype, f64::NEG_INFINITY)),
        )
        .collect();
    let scoring = Scoring {
        scale: n.optional_float("scale")?.map(f64::from),
        cap: n.float("softcap", 0.0)?,
        biases,
    };
    let operands = [q, k, v].map(|x| x.cast(dtype));
    let (y, mode) = (scoring.attend(operands).cast(own), n.int("qk_matmul_output_mode", 0)?);
    let scores = n.wants(3).then(|| {
        let stages = scoring.stages(operands[0], operands[1]);
        stages
            .get(mode as usize)
            .copied()
            .unwrap_or_else(|| stages[2].apply(Composite::GuardedSoftmax))
            .cast(own)
    });
    Ok([if is_packed { join_heads(y) } else { y }, k, v].into_iter().chain(scores).collect())
}

fn flexible<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let [q, k, v] = [n.shaped::<4>(0)?.0, n.shaped::<4>(1)?.0, n.shaped::<4>(2)?.0];
    let precision = n.dtype("softmax_precision")?.unwrap_or(q.widened().dtype());
    let modified = |x: Val<'b>, name| match n.optional_graph(name)? {
        Some(graph) => Ok::<_, whaam_ir::Error>(
            crate::node::required(n.scope.call(graph, &[x.cast(precision)])?.pop(), name)?
                .reshape(&x.shape())
                .cast(x.dtype()),
        ),
        None => Ok(x),
    };
    let scoring =
        Scoring { scale: n.optional_float("scale")?.map(f64::from), cap: 0.0, biases: Vec::new() };
    let scores = modified(scoring.stages(q.widened(), k.widened())[0], "score_mod")?;
    Ok(weighted(modified(scores.apply(Composite::Softmax), "prob_mod")?, v.widened())
        .cast(q.dtype()))
}

/// Turns pairs among the first features of each head by the angles `[batch, positions, pairs]`.
pub(super) fn rotated<'b>(x: Val<'b>, tables: [Val<'b>; 2], is_interleaved: bool) -> Val<'b> {
    let ([cos, sin], pairs) = (tables.map(|table| table.unsqueeze(1)), tables[0].dim(2));
    let (axis, lens) = if is_interleaved { (4, [pairs, 2.into()]) } else { (3, [2.into(), pairs]) };
    let [a, b] =
        [0, 1].map(|side| x.narrow(3, 0, pairs * 2).regroup(3, 1, &lens).layer(axis, side));
    let turned = x
        .builder
        .concat(&[a * cos - b * sin, a * sin + b * cos].map(|side| side.unsqueeze(axis)), axis)
        .regroup(3, 2, &[pairs * 2]);
    if x.dim(3) == pairs * 2 {
        turned
    } else {
        x.builder.concat(&[turned, x.narrow(3, pairs * 2, x.dim(3) - pairs * 2)], 3)
    }
}

/// The rows of a table of cosines or sines at these positions.
pub(super) fn angles<'b>(table: Val<'b>, positions: Val<'b>) -> Val<'b> {
    table.gather(0, checked(positions.cast(DType::I64), table.dim(0)))
}

fn rotary<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (given, heads) = (n.input_of_rank(0, 3)?, n.int("num_heads", 0)?);
    ensure!(given.rank() == 4 || heads > 0, Model, "an input of rank 3 needs num_heads");
    let x = if given.rank() == 3 { split_heads(given, heads.into()) } else { given };
    let pairs = Some(n.int("rotary_embedding_dim", 0)?)
        .filter(|&width| width > 0)
        .map_or(x.dim(3), Dim::from)
        .floor_div(2.into());
    let tables = [n.input(1)?, n.input(2)?].map(|table| {
        n.optional(3).map_or(table, |positions| angles(table, positions)).narrow(2, 0, pairs)
    });
    let y = rotated(x, tables, n.flag("interleaved", false)?);
    Ok(if given.rank() == 3 { join_heads(y) } else { y })
}
