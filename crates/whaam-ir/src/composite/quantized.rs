//! A matmul whose weight stays quantised in memory, as small integer codes with a scale and a zero
//! point for each block. A kernel decodes it a piece at a time, so it never exists as floats.

use serde::{Deserialize, Serialize};

use super::signature::Signature;
use crate::{Binary, DType, Dim, Result, TensorType, Val, bail, ensure};

/// `(x [..., k], codes [n, bytes], scales [n, blocks], zeros [n, blocks]) -> x * w'`, where `w` is
/// `(codes - zeros) * scales`. The codes are bytes, or are packed into bytes from the low bits up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Quantized {
    /// The number of bits in a code: 2, 4 or 8.
    pub bits: u32,
    /// How many codes share a scale and a zero point. `None` means a whole row.
    pub block: Option<usize>,
    /// Whether each row of `x` holds bytes minus one integer zero point, as each row of
    /// `codes - zeros` does. A kernel may then multiply them as integers.
    pub is_integral: bool,
}

impl Val<'_> {
    /// The codes of this many bits in the bytes along the last axis, as int64. With 4 bits, the byte
    /// `0x21` gives 1 and then 2.
    pub fn unpacked(self, bits: u32) -> Self {
        if bits == 8 {
            return self.cast(DType::I64);
        }
        let last = self.last_axis();
        let codes_per_byte = Dim::from(8 / bits as usize);
        let bytes = self.cast(DType::I64).unsqueeze(last + 1);
        let shifts = self.builder.iota(codes_per_byte) * f64::from(bits);
        let mask = f64::from((1 << bits) - 1);
        let codes = bytes.binary(Binary::ShiftRight, shifts).binary(Binary::And, mask);
        codes.regroup(last, 2, &[self.dim(last) * codes_per_byte])
    }
}

impl Quantized {
    pub(super) fn signature(self, x: &TensorType, codes: &TensorType) -> Result<Signature> {
        if x.rank() < 2 || codes.rank() != 2 {
            bail!(Model, "expected matrices, found {x} and {codes}");
        }
        let last = x.rank() - 1;
        let depth = x.shape[last];
        let columns = codes.shape[0];
        let bytes_per_column = codes.shape[1];

        // The last block is stored whole, even if the depth ends inside it.
        let blocks = self.block.map_or(Dim::ONE, |block| depth.ceil_div(block as i64));
        let padded_depth = self.block.map_or(depth, |block| blocks * block);
        let needed_bits = padded_depth * i64::from(self.bits);
        let are_bytes = matches!(codes.dtype, DType::U8 | DType::I8);
        let fits = are_bytes && !needed_bits.contradicts(bytes_per_column * 8);
        ensure!(fits, Model, "cannot multiply {x} by the codes {codes}");

        let per_block = x.with_shape([columns, blocks]);
        let mut y = x.clone();
        y.shape[last] = columns;
        Ok(Signature::new(&[x, codes, &per_block, &per_block], &[&y]))
    }

    /// The decomposition: decodes the whole weight, and multiplies by it.
    pub(super) fn matmul<'b>(
        self,
        x: Val<'b>,
        codes: Val<'b>,
        scales: Val<'b>,
        zero_points: Val<'b>,
    ) -> Val<'b> {
        let depth = x.dim(x.last_axis());
        let block_len = self.block.map_or(depth, Dim::from);
        let codes = codes.unpacked(self.bits).cast(x.dtype());
        let blocks = codes.regroup(1, 1, &[scales.dim(1), block_len]);
        let decoded = (blocks - zero_points.unsqueeze(2)) * scales.unsqueeze(2);
        let weight = decoded.flatten(1).narrow(1, 0, depth);
        x.matmul(weight.transpose())
    }
}
