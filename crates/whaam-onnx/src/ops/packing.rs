//! Pack and Unpack, which store small digits densely in bytes or words.
//!
//! A digit is a few bits, or a number below any `radix`. Each group of digits is read as one number:
//! five ternary digits, for example, are below 3^5 = 243 and fit 8 bits. The numbers then form one
//! stream of bits, the lowest first, which is cut into words.

use whaam_ir::{Binary, DType, Dim, Result, Tensor, Val, bail};

use crate::import::node::Node;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "Pack" 29 None => pack(n)?;
    "Unpack" 29 None => unpack(n)?;
}

/// How digits form groups.
struct Grouping<'b> {
    radix: Dim,
    /// The number of digits in a group.
    size: Dim,
    /// What each digit of a group is worth: 1, `radix`, `radix^2` and so on.
    place_values: Val<'b>,
    /// The number of bits that a group takes.
    bits: i64,
}

impl<'b> Grouping<'b> {
    fn of(n: &Node<'_, 'b>) -> Result<Self> {
        let stated =
            (n.optional_int("bits")?, n.optional_int("radix")?, n.optional_int("group_size")?);
        let (radix, size) = match stated {
            (Some(bits @ 1..=8), None, None) => (1 << bits, 1),
            (None, Some(radix @ 2..=256), Some(size @ 1..=62)) => (radix, size as u32),
            _ => bail!(Model, "expected bits from 1 to 8, or else a radix and a group_size"),
        };
        let Some(combinations) = i64::checked_pow(radix, size) else {
            bail!(Model, "a group does not fit 63 bits");
        };
        let place_values: Vec<_> = (0..size).map(|digit| radix.pow(digit)).collect();
        Ok(Self {
            radix: radix.into(),
            size: place_values.len().into(),
            place_values: n.b.constant(Tensor::new(&place_values, &[place_values.len()])?),
            bits: i64::from((combinations - 1).ilog2()) + 1,
        })
    }

    /// The number of groups that hold this many digits.
    fn group_count(&self, digits: Dim) -> Dim {
        (digits + self.size - 1).floor_div(self.size)
    }
}

/// Splits the last axis into `[count, len]`, after cutting it or padding it with zeros to fit.
fn split_last_axis(x: Val<'_>, count: Dim, len: Dim) -> Val<'_> {
    let last = x.last_axis();
    x.pad(last, [Dim::ZERO, count * len - x.dim(last)], 0.0).regroup(last, 1, &[count, len])
}

fn sum_last_axis(x: Val<'_>) -> Val<'_> {
    x.sum(&[x.last_axis()]).squeeze(&[x.last_axis()])
}

/// Reads the last axis, which holds numbers of `from_bits`, as `count` numbers of `to_bits`.
fn regroup_bits(x: Val<'_>, from_bits: i64, to_bits: i64, count: Dim) -> Val<'_> {
    let b = x.builder;
    let last = x.last_axis();
    let bits = x
        .unsqueeze(last + 1)
        .binary(Binary::ShiftRight, b.iota(from_bits))
        .binary(Binary::And, 1.0);
    let stream = bits.regroup(last, 2, &[x.dim(last) * from_bits]);
    let regrouped = split_last_axis(stream, count, to_bits.into());
    sum_last_axis(regrouped.binary(Binary::ShiftLeft, b.iota(to_bits)))
}

fn pack<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.integers(0)?;
    let grouping = Grouping::of(n)?;
    let dtype = n.dtype("output_type")?.unwrap_or(DType::U8);
    let axis = n.axis(-1, x.rank())?;
    let last = x.last_axis();

    let groups = grouping.group_count(x.dim(axis));
    let digits = split_last_axis(x.move_axis(axis, last), groups, grouping.size);
    let numbers = sum_last_axis(digits * grouping.place_values);
    let word_bits = i64::from(dtype.bits());
    let word_count = (groups * grouping.bits).ceil_div(word_bits);
    let words = regroup_bits(numbers, grouping.bits, word_bits, word_count);
    Ok(words.cast(dtype).move_axis(last, axis))
}

fn unpack<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let words = n.integers(0)?;
    let digit_count = n.dim(1)?;
    let grouping = Grouping::of(n)?;
    let axis = n.axis(-1, words.rank())?;
    let last = words.last_axis();

    let groups = grouping.group_count(digit_count);
    let word_bits = i64::from(n.input(0)?.dtype().bits());
    let numbers = regroup_bits(words.move_axis(axis, last), word_bits, grouping.bits, groups);
    let digits =
        (numbers.unsqueeze(last + 1) / grouping.place_values).binary(Binary::Rem, grouping.radix);
    let digits = digits.regroup(last, 2, &[groups * grouping.size]).narrow(last, 0, digit_count);
    Ok(digits.cast(DType::U8).move_axis(last, axis))
}
