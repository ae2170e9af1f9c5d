//! Cases for attention, its gradient and rotary embedding.

use whaam_ir::mask::{Dropout, Mask};
use whaam_ir::{Attention, Binary, Composite, DType, Dim, Op, Rotary, Unary, Val};

use crate::{Cases, dims, randoms};

/// `[batch, heads, heads of keys, queries, keys, width, width of values]`.
type Sizes = [usize; 7];

#[derive(Clone, Copy, PartialEq)]
enum MaskKind {
    Zeros,
    /// Random biases, and no key from the future.
    CausalWithBias,
    /// Each example has its own number of keys.
    Padding,
    /// A band of keys, beyond whose reach the last queries see nothing at all.
    Window,
    /// Leaves the last queries only infinite scores, so that their weights are NaN unless guarded.
    EmptyRows,
    /// Random biases, which in a random half of the places replace the scores.
    Filled,
    /// A window in zoned form, which starts at another key in each example.
    Zoned,
    /// Causal inside each of several texts, whose ids come round again.
    Segments,
    /// Causal, with dropout on all queries but the first.
    Dropout,
}

impl MaskKind {
    const ALL: [Self; 9] = [
        Self::Zeros,
        Self::CausalWithBias,
        Self::Padding,
        Self::Window,
        Self::EmptyRows,
        Self::Filled,
        Self::Zoned,
        Self::Segments,
        Self::Dropout,
    ];

    /// The mask for scores of this `shape`, which is `[batch, heads, queries, keys]`.
    fn build<'b>(self, shape: &[Dim], bias: Val<'b>) -> Mask<Val<'b>> {
        let builder = bias.builder;
        let [example, query, key] = [0, 2, 3].map(|axis| builder.positions(shape, axis));
        let zero = || builder.scalar(DType::F32, 0.0);
        let lowest = f64::from(f32::MIN);
        let added = match self {
            Self::Zeros => zero(),
            Self::CausalWithBias => bias + (!query.less(key)).select(zero(), f64::NEG_INFINITY),
            Self::Padding => key.less(example * 3.0 + 9.0).select(zero(), lowest),
            Self::Window => {
                let is_in_band = key.greater(query + 17.0) & key.less(query + 40.0);
                is_in_band.select(zero(), lowest)
            }
            Self::EmptyRows => key.greater(query + 3.0).select(zero(), f64::NEG_INFINITY),
            Self::Filled => {
                let keep = bias.greater(0.0).cast(DType::F32).broadcast(shape);
                return Mask { keep: Some(keep), ..Mask::added(bias.broadcast(shape)) };
            }
            Self::Zoned => {
                let first_key = query + example * 5.0 - 30.0;
                let boundaries = builder.concat(&[first_key, first_key + 37.0], 3);
                let zones_shape = [shape[0], shape[1], 4.into(), shape[3]];
                let is_in_window = builder.positions(&zones_shape, 2).equal(1.0);
                return Mask {
                    bias: is_in_window.select(bias.narrow(1, 0, 1), lowest).broadcast(&zones_shape),
                    keep: Some(is_in_window.cast(DType::F32).broadcast(&zones_shape)),
                    boundaries: Some(boundaries.broadcast(&[&shape[..3], &[2.into()]].concat())),
                    coordinates: None,
                    dropout: None,
                };
            }
            Self::Segments => {
                let id = |position: Val<'b>| {
                    ((position + example * 4.0) / 70.0).binary(Binary::Rem, 3.0)
                };
                let per_query = [shape[0], shape[1], shape[2], Dim::ONE];
                let per_key = [shape[0], shape[1], Dim::ONE, shape[3]];
                let boundaries =
                    [id(query), id(query) + 1.0, query + 1.0].map(|x| x.broadcast(&per_query));
                let coordinates = [id(key), id(key), key].map(|x| x.broadcast(&per_key));
                let zones_shape = [shape[0], shape[1], 8.into(), shape[3]];
                let is_seen = builder.positions(&zones_shape, 2).equal(1.0);
                return Mask {
                    boundaries: Some(builder.concat(&boundaries, 3)),
                    coordinates: Some(builder.concat(&coordinates, 2)),
                    ..Mask::added(is_seen.select(zero(), lowest).broadcast(&zones_shape))
                };
            }
            Self::Dropout => {
                let per_query = [shape[0], shape[1], shape[2], Dim::ONE];
                // The counters pass a multiple of 2^32, and the key has bits in both its halves.
                let first_counter =
                    builder.positions(shape, 1) * 7.0 + query * 1e3 + 4_294_967_290.0;
                let dropout = Dropout {
                    key: (example - 123_456_789_012.0).broadcast(&per_query),
                    first_counter: first_counter.broadcast(&per_query),
                    ratio: query.equal(0.0).select(zero(), 0.3).broadcast(&per_query),
                };
                let bias = key.at_most(query + 2.0).select(zero(), lowest).broadcast(shape);
                return Mask { dropout: Some(dropout), ..Mask::added(bias) };
            }
        };
        Mask::added(added.broadcast(shape))
    }
}

/// How a case's operands and results lie in memory.
#[derive(Clone, Copy, PartialEq)]
enum Stored {
    /// In f32, with the keys transposed.
    Wide,
    /// In bf16, and all in rows.
    Narrow,
}

impl Stored {
    fn operand(self, value: Val<'_>) -> Val<'_> {
        if self == Self::Narrow { value.cast(DType::BF16).apply(Op::Widen) } else { value }
    }

    fn result(self, value: Val<'_>) -> Val<'_> {
        if self == Self::Narrow { value.cast(DType::BF16) } else { value }
    }
}

/// Adds a case with the result and its gradients.
fn add_case(cases: &mut Cases, sizes: Sizes, kind: MaskKind, stored: Stored) {
    let [batch, heads, key_heads, queries, keys, width, value_width] = sizes;
    // The queries and the keys come in other layouts than the op's, as they do in models.
    let [key_rows, key_columns] =
        if stored == Stored::Wide { [width, keys] } else { [keys, width] };
    let inputs = randoms(&[
        &[batch, queries, heads, width],
        &[batch, key_heads, key_rows, key_columns],
        &[batch, key_heads, keys, value_width],
        &[batch, heads, queries, value_width],
        &[heads, queries, keys],
    ]);
    let scores_shape = dims(&[batch, heads, queries, keys]);
    let scale = 0.5 / (width as f64).sqrt();

    cases.add(&inputs, |builder, [q, k, v, dy, bias]| {
        let mask = kind.build(&scores_shape, bias);
        // Some queries have no gradient, as padding has none.
        let is_padding = builder.positions(&dy.shape(), 2).binary(Binary::Rem, 5.0).equal(3.0);
        let dy = is_padding.select(dy.zeros_like(), dy);
        let [q, k, v, dy] = [q, k, v, dy].map(|operand| stored.operand(operand));
        let q = q.permute(&[0, 2, 1, 3]);
        let k = if stored == Stored::Wide { k.transpose() } else { k };

        let attention = Attention::new(scale, kind == MaskKind::EmptyRows).taking(&mask);
        let operands = [vec![q, k, v], mask.operands()].concat();
        let [y, statistics] = builder.ops(Composite::Attention(attention), &operands);
        let saved = [vec![q, k, v, stored.operand(y), statistics, dy], mask.operands()].concat();
        let [dq, dk, dv] = builder.ops(Composite::AttentionGrad(attention), &saved);
        [y, dq, dk, dv].map(|result| stored.result(result)).into()
    });
}

pub(super) fn attention_under_every_kind_of_mask(cases: &mut Cases) {
    let all_sizes = [
        [1, 1, 1, 1, 1, 1, 1],
        [2, 4, 2, 13, 19, 5, 17],
        [1, 2, 1, 300, 290, 3, 2],
        [2, 1, 1, 50, 70, 70, 8],
        // So few queries read the keys where they are.
        [1, 3, 1, 2, 270, 16, 32],
    ];
    for sizes in all_sizes {
        for kind in MaskKind::ALL {
            add_case(cases, sizes, kind, Stored::Wide);
        }
    }
    // The widest heads take the most scratch memory.
    add_case(cases, [1, 1, 1, 7, 128, 256, 256], MaskKind::Zeros, Stored::Wide);
}

/// Each case compiles three large kernels, so each has another mask, width and type.
pub(super) fn attention_in_bf16(cases: &mut Cases) {
    add_case(cases, [1, 2, 2, 70, 150, 128, 128], MaskKind::Zeros, Stored::Narrow);
    add_case(cases, [1, 4, 2, 131, 140, 64, 64], MaskKind::Dropout, Stored::Narrow);
    add_case(cases, [2, 1, 1, 290, 300, 32, 32], MaskKind::Segments, Stored::Narrow);
    add_case(cases, [2, 2, 1, 260, 200, 8, 16], MaskKind::Zoned, Stored::Wide);
    add_case(cases, [1, 1, 1, 150, 135, 5, 17], MaskKind::EmptyRows, Stored::Narrow);
    add_case(cases, [2, 2, 2, 13, 70, 40, 3], MaskKind::Filled, Stored::Wide);
}

pub(super) fn rotary_embedding_and_its_transpose(cases: &mut Cases) {
    for [batch, heads, positions, width] in [[1, 1, 1, 2], [2, 3, 131, 38]] {
        let table = [batch, 1, positions, width];
        let inputs = randoms(&[&[batch, positions, heads, width], &table, &table[2..]]);
        cases.add(&inputs, |builder, [x, cos, sin]| {
            let x = x.permute(&[0, 2, 1, 3]);
            let operands = [x, cos, sin].map(|operand| operand.broadcast(&x.shape()));
            let turned =
                |transposed| builder.op(Composite::Rotary(Rotary { transposed }), &operands);
            vec![turned(false), turned(true)]
        });
    }
    // In bf16, with whole vectors, and the second time in place.
    cases.add(&randoms(&[&[2, 5, 3, 32], &[5, 32], &[5, 32]]), |builder, [x, cos, sin]| {
        // Small integers keep all roundings exact.
        let [x, cos, sin] = [x, cos, sin].map(|value| (value * 1.2).apply(Unary::Floor));
        let x = Stored::Narrow.operand(x).permute(&[0, 2, 1, 3]);
        let [cos, sin] = [cos, sin].map(|table| table.broadcast(&x.shape()));
        let turned =
            |x, transposed| builder.op(Composite::Rotary(Rotary { transposed }), &[x, cos, sin]);
        let once = Stored::Narrow.operand(turned(x, false));
        vec![Stored::Narrow.result(turned(once, true))]
    });
}
