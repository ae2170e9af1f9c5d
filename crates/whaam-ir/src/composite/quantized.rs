//! A matmul whose weight stays quantised in memory, as small integer codes with a scale and a zero
//! point for each block. A kernel decodes it a piece at a time, so it never exists as floats.

use serde::{Deserialize, Serialize};

use super::signature::Signature;
use crate::{Binary, Composite, DType, Dim, Result, TensorType, Val, bail, ensure};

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
    /// Whether the file allows `x` to be rounded to 8 bits first, as [`Rounded`](crate::Rounded) does.
    pub may_round: bool,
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
    /// Codes in blocks, which are multiplied by floats as those are.
    pub const fn in_blocks(bits: u32, block: usize) -> Self {
        Self { bits, block: Some(block), is_integral: false, may_round: false }
    }

    /// Whether codes of the type `codes` are as ONNX's MatMulNBits has them: without a sign, and in
    /// blocks of a multiple of 16.
    pub fn is_blockwise(self, codes: DType) -> bool {
        codes == DType::U8
            && !self.is_integral
            && self.block.is_some_and(|block| block > 0 && block.is_multiple_of(16))
    }

    /// The type of the scales and of the zero points, if `x` can be multiplied by `codes`.
    pub(super) fn per_block(self, x: &TensorType, codes: &TensorType) -> Result<TensorType> {
        if x.rank() < 2 || codes.rank() != 2 {
            bail!(Model, "expected matrices, found {x} and {codes}");
        }
        let depth = x.shape[x.rank() - 1];
        let columns = codes.shape[0];
        let bytes_per_column = codes.shape[1];

        // The last block is stored whole, even if the depth ends inside it.
        let blocks = self.block.map_or(Dim::ONE, |block| depth.ceil_div(block as i64));
        let padded_depth = self.block.map_or(depth, |block| blocks * block);
        let needed_bits = padded_depth * i64::from(self.bits);
        let are_bytes = matches!(codes.dtype, DType::U8 | DType::I8);
        let fits = are_bytes && !needed_bits.contradicts(bytes_per_column * 8);
        ensure!(fits, Model, "cannot multiply {x} by the codes {codes}");
        Ok(x.with_shape([columns, blocks]))
    }

    pub(super) fn signature(self, x: &TensorType, codes: &TensorType) -> Result<Signature> {
        let per_block = self.per_block(x, codes)?;
        let mut y = x.clone();
        y.shape[x.rank() - 1] = codes.shape[0];
        Ok(Signature::new(&[x, codes, &per_block, &per_block], &[&y]))
    }

    pub(super) fn gradient_signature(
        self,
        dy: &TensorType,
        codes: &TensorType,
    ) -> Result<Signature> {
        let is_valid = dy.rank() >= 2 && codes.rank() == 2 && self.is_blockwise(codes.dtype);
        ensure!(is_valid, Model, "expected a matrix and blocks of codes, found {dy} and {codes}");
        let last = dy.rank() - 1;
        let mut dx = dy.clone();
        dx.shape[last] = codes.shape[1] * i64::from(8 / self.bits);
        let mut expected_dy = dy.clone();
        expected_dy.shape[last] = codes.shape[0];
        let per_block = self.per_block(&dx, codes)?;
        Ok(Signature::new(&[&expected_dy, codes, &per_block, &per_block], &[&dx]))
    }

    /// `codes - zeros` as `[n, blocks, block]`.
    fn steps<'b>(self, codes: Val<'b>, zero_points: Val<'b>) -> Val<'b> {
        let codes = codes.unpacked(self.bits).cast(zero_points.dtype());
        let block_len = self.block.map_or(codes.dim(1), Dim::from);
        codes.regroup(1, 1, &[zero_points.dim(1), block_len]) - zero_points.unsqueeze(2)
    }

    /// The weight as floats, with a row for each output, whose last block is whole.
    pub(super) fn decoded(self, [codes, scales, zero_points]: [Val<'_>; 3]) -> Val<'_> {
        (self.steps(codes, zero_points) * scales.unsqueeze(2)).flatten(1)
    }

    /// The matrix of floats that `x` is multiplied by.
    pub(super) fn weight_for<'b>(self, x: Val<'b>, weight: [Val<'b>; 3]) -> Val<'b> {
        self.decoded(weight).narrow(1, 0, x.last_dim()).transpose()
    }

    /// The gradients of `x`, the scales and the zero points of a weight [in blocks](Self::is_blockwise).
    /// The last two are dead code unless those train.
    pub fn gradients<'b>(self, inputs: [Val<'b>; 4], dy: Val<'b>) -> [Val<'b>; 3] {
        let [x, codes, scales, zero_points] = inputs;
        let last = x.last_axis();
        let operands = [dy, codes, scales, zero_points];
        let whole_blocks = x.builder.op(Composite::QuantizedMatMulGrad(self), &operands);
        let dx = whole_blocks.narrow(last, 0, x.last_dim());

        let steps = self.steps(codes, zero_points);
        let dweight = dy.flatten(last).transpose().matmul(x.flatten(last));
        let padding = whole_blocks.last_dim() - x.last_dim();
        let dweight = dweight.pad(1, [Dim::ZERO, padding], 0.0).reshape(&steps.shape());
        let sum_of_block = |terms: Val<'b>| terms.sum(&[2]).squeeze(&[2]);
        [dx, sum_of_block(dweight * steps), -sum_of_block(dweight) * scales]
    }
}
