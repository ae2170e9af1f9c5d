//! Codes that are packed into bytes or words.

use std::ops::Range;

use whaam_ir::{Binary, DType, Dim, Op, Result, Tensor, Val, bail, element_count, ensure, error};

use crate::import::node::{Node, required};

operators! { n:
    "Pack" 29 None => pack(n)?;
    "Unpack" 29 None => unpack(n)?;
    "DequantizePacked" 29 None Plain => dequantize(n)?;
}

/// Groups of digits, each stored as one number of `width` bits.
struct Code<'b> {
    radix: Dim,
    /// The value of each digit of a group.
    places: Val<'b>,
    width: i64,
}

fn code<'b>(n: &Node<'_, 'b>) -> Result<Code<'b>> {
    let (radix, size) =
        match (n.optional_int("bits")?, n.optional_int("radix")?, n.optional_int("group_size")?) {
            (Some(bits @ 1..=8), None, None) => (1 << bits, 1),
            (None, Some(radix @ 2..=256), Some(size @ 1..=62)) => (radix, size as u32),
            _ => bail!(Model, "expected bits from 1 to 8, or else a radix and a group_size"),
        };
    let count = i64::checked_pow(radix, size)
        .ok_or_else(|| error!(Model, "a group does not fit 63 bits"))?;
    let places: Vec<_> = (0..size).map(|digit| radix.pow(digit)).collect();
    Ok(Code {
        radix: radix.into(),
        places: n.b.constant(Tensor::new(&places, &[places.len()])?),
        width: i64::from((count - 1).ilog2()) + 1,
    })
}

/// The last axis as `count` runs of `len`, padded with zeros or cut.
fn runs(x: Val<'_>, count: Dim, len: Dim) -> Val<'_> {
    x.pad(x.last_axis(), [Dim::ZERO, count * len - x.dim(x.last_axis())], 0.0).regroup(
        x.last_axis(),
        1,
        &[count, len],
    )
}

fn total(x: Val<'_>) -> Val<'_> {
    x.sum(&[x.last_axis()]).squeeze(&[x.last_axis()])
}

/// Reads the last axis's numbers of `from` bits as `count` numbers of `to` bits.
fn recut(x: Val<'_>, [from, to]: [i64; 2], count: Dim) -> Val<'_> {
    let (b, last) = (x.builder, x.last_axis());
    let bits =
        x.unsqueeze(last + 1).binary(Binary::ShiftRight, b.iota(from)).binary(Binary::And, 1.0);
    total(
        runs(bits.regroup(last, 2, &[x.dim(last) * from]), count, to.into())
            .binary(Binary::ShiftLeft, b.iota(to)),
    )
}

fn pack<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, Code { places, width, .. }, dtype) =
        (n.integers(0)?, code(n)?, n.dtype("output_type")?.unwrap_or(DType::U8));
    let (axis, word) = (n.axis(-1, x.rank())?, i64::from(dtype.bits()));
    let groups = (x.dim(axis) + places.dim(0) - 1).floor_div(places.dim(0));
    let numbers = total(runs(x.move_axis(axis, x.last_axis()), groups, places.dim(0)) * places);
    Ok(recut(numbers, [width, word], (groups * width).ceil_div(word))
        .cast(dtype)
        .move_axis(x.last_axis(), axis))
}

fn unpack<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, count, Code { radix, places, width }) = (n.integers(0)?, n.dim(1)?, code(n)?);
    let (axis, last, groups) = (
        n.axis(-1, x.rank())?,
        x.last_axis(),
        (count + places.dim(0) - 1).floor_div(places.dim(0)),
    );
    let numbers =
        recut(x.move_axis(axis, last), [n.input(0)?.dtype().bits().into(), width], groups);
    let digits = (numbers.unsqueeze(last + 1) / places).binary(Binary::Rem, radix);
    Ok(digits
        .regroup(last, 2, &[groups * places.dim(0)])
        .narrow(last, 0, count)
        .cast(DType::U8)
        .move_axis(last, axis))
}

/// The blocks of a GGUF tensor, one row of bytes each.
#[derive(Clone, Copy)]
struct Blocks<'b>(Val<'b>);

impl<'b> Blocks<'b> {
    fn bytes(self, range: Range<usize>) -> Val<'b> {
        self.0.narrow(1, range.start, range.len()).cast(DType::I64)
    }

    fn signed(self, range: Range<usize>) -> Val<'b> {
        self.bytes(range).cast(DType::I8)
    }

    /// The little-endian float at `at`.
    fn float(self, at: usize, dtype: DType) -> Val<'b> {
        let bits = self
            .bytes(at..at + dtype.size())
            .binary(Binary::ShiftLeft, self.0.builder.iota(dtype.size()) * 8.0)
            .sum(&[1]);
        bits.cast(if dtype == DType::F16 { DType::U16 } else { DType::U32 })
            .apply(Op::BitCast(dtype))
            .cast(DType::F32)
    }

    fn half(self, at: usize) -> Val<'b> {
        self.float(at, DType::F16)
    }

    /// Codes of `bits` each. Each `group` of bytes holds first its low codes, and then its next ones.
    fn planes(self, range: Range<usize>, bits: u32, group: usize) -> Val<'b> {
        let codes = self.bytes(range.clone()).unpacked(bits);
        codes
            .regroup(1, 1, &[range.len() / group, group, 8 / bits as usize].map(Dim::from))
            .transpose()
            .flatten(1)
    }

    /// Digits in base 3, stored as a fraction of 256.
    fn ternary(self, range: Range<usize>, digits: usize) -> Val<'b> {
        let b = self.0.builder;
        let shifted = self.bytes(range).unsqueeze(1)
            * b.scalar(DType::F32, 3.0)
                .pow(b.iota(digits).cast(DType::F32))
                .apply(whaam_ir::Unary::Round)
                .cast(DType::I64)
                .unsqueeze(1);
        (shifted.binary(Binary::And, 255.0) * 3.0 / 256.0 - 1.0).flatten(1)
    }

    /// The six-bit scales and minima of Q4_K and Q5_K.
    fn six_bits(self) -> [Val<'b>; 2] {
        [(4, 0), (8, 4)].map(|(first, nibble)| {
            let own = self.bytes(first..first + 4);
            self.0.builder.concat(
                &[
                    own.binary(Binary::And, 63.0),
                    self.planes(12..16, 4, 4).narrow(1, nibble, 4) + own / 64.0 * 16.0,
                ],
                1,
            )
        })
    }
}

/// Multiplies equal runs of `codes` by one of `factors` each.
fn scaled<'b>(factors: Val<'b>, codes: Val<'b>) -> Val<'b> {
    each_run(factors, codes) * codes.cast(DType::F32)
}

fn each_run<'b>(values: Val<'b>, codes: Val<'b>) -> Val<'b> {
    values.cast(DType::F32).repeat_each(1, codes.dim(1).floor_div(values.dim(1)))
}

fn looked_up<'b>(table: [i8; 16], codes: Val<'b>) -> Val<'b> {
    Tensor::new(&table, &[16]).map_or_else(
        |error| codes.builder.fail(error),
        |table| codes.builder.constant(table).gather(0, codes),
    )
}

const NON_LINEAR: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
const TWICE_FLOAT4: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

fn with_minima<'b>(
    x: Blocks<'b>,
    at: usize,
    [scales, minima]: [Val<'b>; 2],
    codes: Val<'b>,
) -> Val<'b> {
    scaled(scaled(x.half(at), scales), codes) - each_run(scaled(x.half(at + 2), minima), codes)
}

type Decoder = for<'b> fn(Blocks<'b>) -> Val<'b>;

/// The elements and the bytes in a block of `format`, and how to decode it.
fn format(name: &str) -> Option<(i64, i64, Decoder)> {
    Some(match name.strip_prefix("gguf:")? {
        "q1_0" => (128, 18, |x| scaled(x.half(0), x.planes(2..18, 1, 1) * 2.0 - 1.0)),
        "q2_0" => (64, 18, |x| scaled(x.half(0), x.planes(2..18, 2, 1) - 1.0)),
        "q4_0" => (32, 18, |x| scaled(x.half(0), x.planes(2..18, 4, 16) - 8.0)),
        "q4_1" => (32, 20, |x| scaled(x.half(0), x.planes(4..20, 4, 16)) + x.half(2)),
        "q5_0" => (32, 22, |x| {
            scaled(x.half(0), x.planes(6..22, 4, 16) + x.planes(2..6, 1, 1) * 16.0 - 16.0)
        }),
        "q5_1" => (32, 24, |x| {
            scaled(x.half(0), x.planes(8..24, 4, 16) + x.planes(4..8, 1, 1) * 16.0) + x.half(2)
        }),
        "q8_0" => (32, 34, |x| scaled(x.half(0), x.signed(2..34))),
        "q8_1" => (32, 36, |x| scaled(x.half(0), x.signed(4..36))),
        "q2_k" => (256, 84, |x| {
            with_minima(x, 80, x.planes(0..16, 4, 16).chunks(1), x.planes(16..80, 2, 32))
        }),
        "q3_k" => (256, 110, |x| {
            let scales = x.planes(96..104, 4, 8) + x.planes(104..108, 2, 4) * 16.0 - 32.0;
            scaled(
                scaled(x.half(108), scales),
                x.planes(32..96, 2, 32) + x.planes(0..32, 1, 32) * 4.0 - 4.0,
            )
        }),
        "q4_k" => (256, 144, |x| with_minima(x, 0, x.six_bits(), x.planes(16..144, 4, 32))),
        "q5_k" => (256, 176, |x| {
            with_minima(
                x,
                0,
                x.six_bits(),
                x.planes(48..176, 4, 32) + x.planes(16..48, 1, 32) * 16.0,
            )
        }),
        "q6_k" => (256, 210, |x| {
            scaled(
                scaled(x.half(208), x.signed(192..208)),
                x.planes(0..128, 4, 64) + x.planes(128..192, 2, 32) * 16.0 - 32.0,
            )
        }),
        "q8_k" => (256, 292, |x| scaled(x.float(0, DType::F32), x.signed(4..260))),
        "iq4_nl" => (32, 18, |x| scaled(x.half(0), looked_up(NON_LINEAR, x.planes(2..18, 4, 16)))),
        "iq4_xs" => (256, 136, |x| {
            scaled(
                scaled(x.half(0), x.planes(4..8, 4, 1) + x.planes(2..4, 2, 1) * 16.0 - 32.0),
                looked_up(NON_LINEAR, x.planes(8..136, 4, 16)),
            )
        }),
        "tq1_0" => (256, 54, |x| {
            scaled(
                x.half(52),
                x.0.builder
                    .concat(&[x.ternary(0..32, 5), x.ternary(32..48, 5), x.ternary(48..52, 4)], 1),
            )
        }),
        "tq2_0" => (256, 66, |x| scaled(x.half(64), x.planes(0..64, 2, 32) - 1.0)),
        "mxfp4" => (32, 17, |x| {
            scaled(
                x.0.builder.scalar(DType::F32, 2.0).pow((x.bytes(0..1) - 128.0).cast(DType::F32)),
                looked_up(TWICE_FLOAT4, x.planes(1..17, 4, 16)),
            )
        }),
        "nvfp4" => (64, 36, |x| {
            let codes = x.bytes(0..4);
            let (exponents, fractions) =
                ((codes / 8.0).binary(Binary::And, 15.0), codes.binary(Binary::And, 7.0));
            let units = (!codes.equal(127.0))
                .select(fractions + exponents.min(1.0) * 8.0, 0.0)
                .cast(DType::F32);
            scaled(
                units
                    * x.0
                        .builder
                        .scalar(DType::F32, 2.0)
                        .pow((exponents.max(1.0) - 11.0).cast(DType::F32)),
                looked_up(TWICE_FLOAT4, x.planes(4..36, 4, 8)),
            )
        }),
        _ => return None,
    })
}

fn dequantize<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (name, shape) =
        (required(n.string("format")?, "format")?, required(n.ints("shape")?, "shape")?);
    let (elements, bytes, decode) =
        format(&name).ok_or_else(|| error!(Unsupported, "the format '{name}' is not supported"))?;
    ensure!(
        shape.last().is_some_and(|len| len % elements == 0),
        Model,
        "the last axis of {shape:?} must hold whole blocks of {elements}"
    );
    let shape: Vec<_> = shape.into_iter().map(Dim::from).collect();
    let blocks =
        n.input(0)?.reshape(&[element_count(&shape).floor_div(elements.into()), bytes.into()]);
    Ok(decode(Blocks(blocks)).reshape(&shape).cast(n.dtype("output_dtype")?.unwrap_or(DType::F32)))
}
