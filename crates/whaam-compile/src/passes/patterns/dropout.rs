//! Reads the formula that Dropout is imported as, so that attention's kernels can make the same draws.
//!
//! ```text
//! draws = Cast(Philox(key, counters) & (2^24 - 1)) / 2^24
//! Select(is_on, Select(ratio <= draws, x / (1 - ratio), 0), x)
//! ```

use whaam_ir::mask::{DROPOUT_FRACTIONS, Dropout};
use whaam_ir::{Binary, DType, Dim, Op, Val, element_count};

use super::Site;
use super::matching::{broadcast_source, is_integer, is_number};

/// A value after dropout.
pub(super) struct Dropped<'b> {
    /// The value before, which nothing else reads.
    pub input: Val<'b>,
    /// These have one element for each of its rows.
    pub operands: Dropout<Val<'b>>,
}

pub(super) fn match_dropout<'b>(site: &Site<'_, 'b>, value: Val<'b>) -> Option<Dropped<'b>> {
    let (Op::Select, operands) = site.sole_definition(value)? else { return None };
    // The outer Select is gone if it is known that dropout is on.
    let has_switch = operands[1].operands_of::<3>(Op::Select).is_some();
    let dropped = if has_switch { operands[1] } else { value };
    let [is_kept, scaled, zero] = dropped.operands_of(Op::Select)?;
    let [input, divisor] = scaled.operands_of(Binary::Div)?;
    let [ratio, draws] = is_kept.operands_of(Binary::LessEqual)?;
    let [key, counters] = drawn_bits(draws)?.operands_of(Binary::Philox)?;

    let mut ratio = repeated_scalar(ratio)?;
    let reader_count = if has_switch { 2 } else { 1 };
    if site.use_counts.get(&input.id) != Some(&reader_count)
        || !is_number(zero, 0.0)
        || !is_one_minus(repeated_scalar(divisor)?, ratio)
    {
        return None;
    }
    if has_switch {
        if operands[2] != input {
            return None;
        }
        // A ratio of zero drops nothing, and kernels then make no draws.
        ratio = repeated_scalar(operands[0])?.select(ratio, 0.0);
    }

    let shape = input.shape_with(input.last_axis(), 1);
    let operands = Dropout {
        key: repeated_scalar(key)?.broadcast(&shape),
        first_counter: first_of_each_row(counters)?,
        ratio: ratio.broadcast(&shape),
    };
    Some(Dropped { input, operands })
}

/// The integers whose low bits are the fractions `draws`.
fn drawn_bits(draws: Val<'_>) -> Option<Val<'_>> {
    let [numerator, denominator] = draws.operands_of(Binary::Div)?;
    let [low_bits] = numerator.operands_of(Op::Cast(DType::F32))?;
    let [bits, ones] = low_bits.operands_of(Binary::And)?;
    let is_fraction =
        is_number(denominator, DROPOUT_FRACTIONS as f64) && is_integer(ones, DROPOUT_FRACTIONS - 1);
    is_fraction.then_some(bits)
}

/// The scalar that `value` is a broadcast of.
fn repeated_scalar(value: Val<'_>) -> Option<Val<'_>> {
    let source = broadcast_source(value)?;
    (element_count(&source.shape()) == Dim::ONE).then(|| source.reshape(&[]))
}

/// Whether the f32 scalar `value` is `1 - ratio`.
fn is_one_minus<'b>(value: Val<'b>, ratio: Val<'b>) -> bool {
    if let Some(ratio) = ratio.as_number() {
        return is_number(value, f64::from(1.0 - ratio as f32));
    }
    value.operands_of(Binary::Sub).is_some_and(|[one, other]| is_number(one, 1.0) && other == ratio)
}

/// The first column of `counters`, if they count up by one through all elements.
fn first_of_each_row(counters: Val<'_>) -> Option<Val<'_>> {
    let (op, operands) = counters.definition()?;
    match (op, &operands[..]) {
        // A process that has a share of the batch starts further on.
        (Op::Binary(Binary::Add), &[counters, offset]) => {
            Some(first_of_each_row(counters)? + repeated_scalar(offset)?)
        }
        (Op::Reshape(_), &[flat]) if matches!(flat.definition()?, (Op::Iota(_), _)) => {
            let shape = counters.shape_with(counters.last_axis(), 1);
            let rows = counters.builder.iota(element_count(&shape)).reshape(&shape);
            Some(rows * counters.last_dim())
        }
        _ => None,
    }
}
