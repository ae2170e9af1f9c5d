//! A product with a weight that stays quantised in memory.

use serde::{Deserialize, Serialize};

use crate::{Binary, DType, Dim, Result, TensorType, Val, bail, ensure};

/// `(x [..., k], codes [n, bytes], scales [n, blocks], zeros [n, blocks]) -> x * w'`, where `w` is
/// `(codes - zeros) * scales`. The codes are bytes, or are packed into bytes from the low bits up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Quantized {
    /// The size of a code: 2, 4 or 8.
    pub bits: u32,
    /// How many codes share a scale and a zero, unless a whole row does.
    pub block: Option<usize>,
    /// Whether each row of `x` is bytes less one whole zero, as each row of `codes - zeros` is.
    pub is_integral: bool,
}

impl Val<'_> {
    /// The codes of this many bits in the last axis's bytes, as int64.
    pub fn unpacked(self, bits: u32) -> Self {
        if bits == 8 {
            return self.cast(DType::I64);
        }
        let (last, count) = (self.last_axis(), Dim::from(8 / bits as usize));
        let shifted = self
            .cast(DType::I64)
            .unsqueeze(last + 1)
            .binary(Binary::ShiftRight, self.builder.iota(count) * f64::from(bits));
        shifted.binary(Binary::And, f64::from((1 << bits) - 1)).regroup(
            last,
            2,
            &[self.dim(last) * count],
        )
    }
}

impl Quantized {
    pub(super) fn signature(
        self,
        inputs: &[&TensorType],
    ) -> Result<(Vec<TensorType>, Vec<TensorType>)> {
        let [x, codes, ..] = inputs else { bail!(Model, "too few inputs") };
        let ([leading @ .., _, depth], &[columns, bytes]) = (&x.shape[..], &codes.shape[..]) else {
            bail!(Model, "expected matrices, found {x} and {codes}");
        };
        let blocks = self.block.map_or(Dim::ONE, |block| depth.ceil_div(block as i64));
        let needed = self.block.map_or(*depth, |block| blocks * block) * i64::from(self.bits);
        let fits = matches!(codes.dtype, DType::U8 | DType::I8) && !needed.contradicts(bytes * 8);
        ensure!(fits, Model, "cannot multiply {x} by the codes {codes}");
        let (settings, rows) = (x.with_shape([columns, blocks]), &x.shape[..=leading.len()]);
        Ok((
            vec![(*x).clone(), (*codes).clone(), settings.clone(), settings],
            vec![x.with_shape([rows, &[columns]].concat())],
        ))
    }

    pub(super) fn product<'b>(self, [x, codes, scales, zeros]: [Val<'b>; 4]) -> Val<'b> {
        let (values, depth) = (codes.unpacked(self.bits).cast(x.dtype()), x.dim(x.last_axis()));
        let blocks = values.regroup(1, 1, &[scales.dim(1), self.block.map_or(depth, Dim::from)]);
        x.matmul(
            ((blocks - zeros.unsqueeze(2)) * scales.unsqueeze(2))
                .flatten(1)
                .narrow(1, 0, depth)
                .transpose(),
        )
    }
}
