//! DequantizePacked, which decodes the block formats of GGUF, the file format of llama.cpp.
//!
//! A tensor is a run of blocks. Each block holds a fixed number of small integer *codes*, and the
//! scales that turn them into floats. A block of Q4_0, for example, is a float16 scale in bytes 0 and
//! 1, and 32 codes of four bits in bytes 2 to 17. Each element is `scale * (code - 8)`.
//!
//! Each format is a formula over all blocks at once. The offsets are those of ggml's `block_*`
//! structs.

use std::ops::Range;

use whaam_ir::{Binary, DType, Dim, Op, Result, Tensor, Unary, Val, bail, element_count, ensure};

use crate::import::node::Node;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "DequantizePacked" 29 None Plain => dequantize_packed(n)?;
}

fn dequantize_packed<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let name = n.required_string("format")?;
    let shape = n.required_ints("shape")?;
    let short_name = name.strip_prefix("gguf:");
    let Some(format) = FORMATS.iter().find(|format| short_name == Some(format.name)) else {
        bail!(Unsupported, "the format '{name}' is not supported");
    };
    ensure!(
        shape.last().is_some_and(|len| len % format.elements == 0),
        Model,
        "the last axis of {shape:?} must hold whole blocks of {}",
        format.elements
    );

    let shape: Vec<_> = shape.into_iter().map(Dim::from).collect();
    let block_count = element_count(&shape).floor_div(format.elements.into());
    let blocks = Blocks { rows: n.input(0)?.reshape(&[block_count, format.bytes.into()]) };
    let values = (format.decode)(blocks).reshape(&shape);
    Ok(values.cast(n.dtype("output_dtype")?.unwrap_or(DType::F32)))
}

struct Format {
    name: &'static str,
    /// The number of elements in a block.
    elements: i64,
    /// The size of a block.
    bytes: i64,
    /// Gives the floats `[blocks, elements]`.
    decode: for<'b> fn(Blocks<'b>) -> Val<'b>,
}

const FORMATS: &[Format] = &[
    Format { name: "q1_0", elements: 128, bytes: 18, decode: q1_0 },
    Format { name: "q2_0", elements: 64, bytes: 18, decode: q2_0 },
    Format { name: "q4_0", elements: 32, bytes: 18, decode: q4_0 },
    Format { name: "q4_1", elements: 32, bytes: 20, decode: q4_1 },
    Format { name: "q5_0", elements: 32, bytes: 22, decode: q5_0 },
    Format { name: "q5_1", elements: 32, bytes: 24, decode: q5_1 },
    Format { name: "q8_0", elements: 32, bytes: 34, decode: q8_0 },
    Format { name: "q8_1", elements: 32, bytes: 36, decode: q8_1 },
    Format { name: "q2_k", elements: 256, bytes: 84, decode: q2_k },
    Format { name: "q3_k", elements: 256, bytes: 110, decode: q3_k },
    Format { name: "q4_k", elements: 256, bytes: 144, decode: q4_k },
    Format { name: "q5_k", elements: 256, bytes: 176, decode: q5_k },
    Format { name: "q6_k", elements: 256, bytes: 210, decode: q6_k },
    Format { name: "q8_k", elements: 256, bytes: 292, decode: q8_k },
    Format { name: "iq4_nl", elements: 32, bytes: 18, decode: iq4_nl },
    Format { name: "iq4_xs", elements: 256, bytes: 136, decode: iq4_xs },
    Format { name: "tq1_0", elements: 256, bytes: 54, decode: tq1_0 },
    Format { name: "tq2_0", elements: 256, bytes: 66, decode: tq2_0 },
    Format { name: "mxfp4", elements: 32, bytes: 17, decode: mxfp4 },
    Format { name: "nvfp4", elements: 64, bytes: 36, decode: nvfp4 },
];

/// The blocks of a tensor. Each method reads one field of all blocks, with a row for each block.
#[derive(Clone, Copy)]
struct Blocks<'b> {
    /// `[blocks, bytes]`.
    rows: Val<'b>,
}

impl<'b> Blocks<'b> {
    /// Unsigned bytes, as int64.
    fn bytes(self, range: Range<usize>) -> Val<'b> {
        self.rows.narrow(1, range.start, range.len()).cast(DType::I64)
    }

    fn signed_bytes(self, range: Range<usize>) -> Val<'b> {
        self.bytes(range).cast(DType::I8)
    }

    /// The little-endian float16 or float32 at `offset`, as f32.
    fn float(self, offset: usize, dtype: DType) -> Val<'b> {
        let bytes = self.bytes(offset..offset + dtype.size());
        let shifts = self.rows.builder.iota(dtype.size()) * 8.0;
        let bits = bytes.binary(Binary::ShiftLeft, shifts).sum(&[1]);
        let unsigned = if dtype == DType::F16 { DType::U16 } else { DType::U32 };
        bits.cast(unsigned).apply(Op::BitCast(dtype)).cast(DType::F32)
    }

    fn half(self, offset: usize) -> Val<'b> {
        self.float(offset, DType::F16)
    }

    /// Codes of `bits` each, in the order that suits SIMD. Each run of `group` bytes holds the first
    /// codes in the low bits of all its bytes, the next codes in the next bits, and so on.
    fn codes(self, range: Range<usize>, bits: u32, group: usize) -> Val<'b> {
        let shape = [range.len() / group, group, 8 / bits as usize].map(Dim::from);
        self.bytes(range).unpacked(bits).regroup(1, 1, &shape).transpose().flatten(1)
    }

    /// Codes of -1, 0 or 1, of which each byte holds `digits`, as a fraction of 256 in base 3.
    fn ternary_codes(self, range: Range<usize>, digits: usize) -> Val<'b> {
        let b = self.rows.builder;
        let fractions = self.bytes(range).unsqueeze(1);
        let powers = b.scalar(DType::F32, 3.0).pow(b.iota(digits).cast(DType::F32));
        let powers = powers.apply(Unary::Round).cast(DType::I64).unsqueeze(1);
        // Multiplying by a power of 3 shifts the earlier digits out of the byte.
        let shifted = (fractions * powers).binary(Binary::And, 255.0);
        (shifted * 3.0 / 256.0 - 1.0).flatten(1)
    }

    /// The eight scales and eight minima of Q4_K and Q5_K, of six bits each.
    ///
    /// The first four of each are the low bits of four bytes. The other four take their two high bits
    /// from those same bytes, and their low bits from the nibbles of bytes 12 to 15.
    fn six_bit_scales_and_minima(self) -> [Val<'b>; 2] {
        let unpack = |range: Range<usize>, first_nibble: usize| {
            let bytes = self.bytes(range);
            let first_four = bytes.binary(Binary::And, 63.0);
            let last_four =
                self.codes(12..16, 4, 4).narrow(1, first_nibble, 4) + bytes / 64.0 * 16.0;
            self.rows.builder.concat(&[first_four, last_four], 1)
        };
        [unpack(4..8, 0), unpack(8..12, 4)]
    }
}

/// Repeats each of `values`, as f32, for its equal share of the `codes`.
fn per_code<'b>(values: Val<'b>, codes: Val<'b>) -> Val<'b> {
    values.cast(DType::F32).repeat_each(1, codes.dim(1).floor_div(values.dim(1)))
}

/// Multiplies equal runs of `codes` by one of the `scales` each.
fn scaled<'b>(scales: Val<'b>, codes: Val<'b>) -> Val<'b> {
    per_code(scales, codes) * codes.cast(DType::F32)
}

/// `scale * code - minimum`, with a scale and a minimum for each run of codes. These two are
/// quantised themselves, and their float16 scales are at `offset`.
fn with_minima<'b>(
    blocks: Blocks<'b>,
    offset: usize,
    [scales, minima]: [Val<'b>; 2],
    codes: Val<'b>,
) -> Val<'b> {
    let values = scaled(scaled(blocks.half(offset), scales), codes);
    values - per_code(scaled(blocks.half(offset + 2), minima), codes)
}

/// The values of the 16 codes of the IQ4 formats.
const NON_LINEAR: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// The values of float4e2m1, doubled to make them integers. The formats halve their scales instead.
const TWICE_FLOAT4: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

fn look_up(table: [i8; 16], codes: Val<'_>) -> Val<'_> {
    match Tensor::new(&table, &[16]) {
        Ok(table) => codes.builder.constant(table).gather(0, codes),
        Err(error) => codes.builder.fail(error),
    }
}

fn power_of_two(exponents: Val<'_>) -> Val<'_> {
    exponents.builder.scalar(DType::F32, 2.0).pow(exponents.cast(DType::F32))
}

// The formats with one scale for a block. Those that end in 1 add an offset. Codes of five bits keep
// the fifth in a field apart.

fn q1_0(blocks: Blocks<'_>) -> Val<'_> {
    scaled(blocks.half(0), blocks.codes(2..18, 1, 1) * 2.0 - 1.0)
}

fn q2_0(blocks: Blocks<'_>) -> Val<'_> {
    scaled(blocks.half(0), blocks.codes(2..18, 2, 1) - 1.0)
}

fn q4_0(blocks: Blocks<'_>) -> Val<'_> {
    scaled(blocks.half(0), blocks.codes(2..18, 4, 16) - 8.0)
}

fn q4_1(blocks: Blocks<'_>) -> Val<'_> {
    scaled(blocks.half(0), blocks.codes(4..20, 4, 16)) + blocks.half(2)
}

fn q5_0(blocks: Blocks<'_>) -> Val<'_> {
    let scale = blocks.half(0);
    let codes = blocks.codes(6..22, 4, 16) + blocks.codes(2..6, 1, 1) * 16.0;
    scaled(scale, codes - 16.0)
}

fn q5_1(blocks: Blocks<'_>) -> Val<'_> {
    let scale = blocks.half(0);
    let codes = blocks.codes(8..24, 4, 16) + blocks.codes(4..8, 1, 1) * 16.0;
    scaled(scale, codes) + blocks.half(2)
}

fn q8_0(blocks: Blocks<'_>) -> Val<'_> {
    scaled(blocks.half(0), blocks.signed_bytes(2..34))
}

/// Bytes 2 and 3 hold no offset here, but a sum that only ggml's dot products use.
fn q8_1(blocks: Blocks<'_>) -> Val<'_> {
    scaled(blocks.half(0), blocks.signed_bytes(4..36))
}

// The K formats, in which each run of 16 or 32 codes has a small scale under the block's.

fn q2_k(blocks: Blocks<'_>) -> Val<'_> {
    with_minima(blocks, 80, blocks.codes(0..16, 4, 16).chunks(1), blocks.codes(16..80, 2, 32))
}

fn q3_k(blocks: Blocks<'_>) -> Val<'_> {
    let scales = blocks.codes(96..104, 4, 8) + blocks.codes(104..108, 2, 4) * 16.0 - 32.0;
    let scales = scaled(blocks.half(108), scales);
    scaled(scales, blocks.codes(32..96, 2, 32) + blocks.codes(0..32, 1, 32) * 4.0 - 4.0)
}

fn q4_k(blocks: Blocks<'_>) -> Val<'_> {
    with_minima(blocks, 0, blocks.six_bit_scales_and_minima(), blocks.codes(16..144, 4, 32))
}

fn q5_k(blocks: Blocks<'_>) -> Val<'_> {
    let scales_and_minima = blocks.six_bit_scales_and_minima();
    let codes = blocks.codes(48..176, 4, 32) + blocks.codes(16..48, 1, 32) * 16.0;
    with_minima(blocks, 0, scales_and_minima, codes)
}

fn q6_k(blocks: Blocks<'_>) -> Val<'_> {
    let scales = scaled(blocks.half(208), blocks.signed_bytes(192..208));
    scaled(scales, blocks.codes(0..128, 4, 64) + blocks.codes(128..192, 2, 32) * 16.0 - 32.0)
}

fn q8_k(blocks: Blocks<'_>) -> Val<'_> {
    scaled(blocks.float(0, DType::F32), blocks.signed_bytes(4..260))
}

// The formats whose codes index a table of unevenly spaced values.

fn iq4_nl(blocks: Blocks<'_>) -> Val<'_> {
    scaled(blocks.half(0), look_up(NON_LINEAR, blocks.codes(2..18, 4, 16)))
}

fn iq4_xs(blocks: Blocks<'_>) -> Val<'_> {
    let scale = blocks.half(0);
    let scales = blocks.codes(4..8, 4, 1) + blocks.codes(2..4, 2, 1) * 16.0 - 32.0;
    scaled(scaled(scale, scales), look_up(NON_LINEAR, blocks.codes(8..136, 4, 16)))
}

/// The scale is a bare exponent with a bias of 127.
fn mxfp4(blocks: Blocks<'_>) -> Val<'_> {
    let half_scale = power_of_two(blocks.bytes(0..1) - 128.0);
    scaled(half_scale, look_up(TWICE_FLOAT4, blocks.codes(1..17, 4, 16)))
}

/// The four scales are floats with four bits of exponent and three of fraction. NaN counts as zero.
fn nvfp4(blocks: Blocks<'_>) -> Val<'_> {
    const NAN: f64 = 127.0;
    let bytes = blocks.bytes(0..4);
    let exponents = (bytes / 8.0).binary(Binary::And, 15.0);
    let fractions = bytes.binary(Binary::And, 7.0);
    // Only a normal float, whose exponent is not zero, has a leading one.
    let significands = (!bytes.equal(NAN)).select(fractions + exponents.min(1.0) * 8.0, 0.0);
    // The 11 is the bias of 7, the three bits of the fraction, and the halving.
    let half_scales = significands.cast(DType::F32) * power_of_two(exponents.max(1.0) - 11.0);
    scaled(half_scales, look_up(TWICE_FLOAT4, blocks.codes(4..36, 4, 8)))
}

// The ternary formats.

fn tq1_0(blocks: Blocks<'_>) -> Val<'_> {
    let scale = blocks.half(52);
    let parts = [
        blocks.ternary_codes(0..32, 5),
        blocks.ternary_codes(32..48, 5),
        blocks.ternary_codes(48..52, 4),
    ];
    scaled(scale, blocks.rows.builder.concat(&parts, 1))
}

fn tq2_0(blocks: Blocks<'_>) -> Val<'_> {
    scaled(blocks.half(64), blocks.codes(0..64, 2, 32) - 1.0)
}
