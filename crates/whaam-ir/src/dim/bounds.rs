//! Interval arithmetic: the least and the greatest value that a dimension can take.
//!
//! This is all the reasoning that there is about symbolic dimensions. It knows, for example, that
//! an axis is never negative, so an exporter's test of `n == -1` is false at import.

use super::polynomial::{Factor, Term};
use super::{Dim, DimFunction, Repr};

/// No axis is longer than this, which lets `min(n, i64::MAX)` become `n`.
const LONGEST_AXIS: i64 = 1 << 48;

/// An interval that includes both its ends.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Bounds {
    pub low: i64,
    pub high: i64,
}

impl Bounds {
    const ANY: Self = Self { low: i64::MIN, high: i64::MAX };
    const AXIS_LENGTH: Self = Self { low: 0, high: LONGEST_AXIS };

    fn exactly(value: i64) -> Self {
        Self { low: value, high: value }
    }

    /// The value, if the interval holds just one.
    pub fn only_value(self) -> Option<i64> {
        (self.low == self.high).then_some(self.low)
    }

    pub fn of_sum(terms: &[Term]) -> Self {
        // Summing in a wider type and saturating once keeps the order of the terms from mattering.
        let mut low = 0_i128;
        let mut high = 0_i128;
        for term in terms {
            let bounds = Self::of_term(term);
            low += i128::from(bounds.low);
            high += i128::from(bounds.high);
        }
        let saturate = |bound: i128| bound.clamp(i64::MIN.into(), i64::MAX.into()) as i64;
        Self { low: saturate(low), high: saturate(high) }
    }

    fn of_term(term: &Term) -> Self {
        let mut product = Self::exactly(term.coefficient);
        for &factor in &term.factors {
            product = product.times(Self::of_factor(factor));
        }
        product
    }

    fn of_factor(factor: Factor) -> Self {
        match factor {
            Factor::Size(_) | Factor::Measured { is_length: true, .. } => Self::AXIS_LENGTH,
            Factor::Element { .. } | Factor::Measured { .. } => Self::ANY,
            Factor::Call(function, left, right) => {
                Self::of_call(function, left.bounds(), right.bounds())
            }
        }
    }

    fn of_call(function: DimFunction, left: Self, right: Self) -> Self {
        match function {
            DimFunction::Broadcast => Self::AXIS_LENGTH,
            DimFunction::Product if left.low >= 0 && right.low >= 0 => {
                Self { low: 0, high: left.high.saturating_mul(right.high) }
            }
            DimFunction::Product => Self::ANY,
            DimFunction::Min => {
                Self { low: left.low.min(right.low), high: left.high.min(right.high) }
            }
            DimFunction::Max => {
                Self { low: left.low.max(right.low), high: left.high.max(right.high) }
            }
            DimFunction::FloorDiv => left.floor_div(right),
        }
    }

    fn times(self, other: Self) -> Self {
        // Signs may flip the order, but the extremes are always products of two ends.
        let [a, b] = [other.low, other.high].map(|end| self.low.saturating_mul(end));
        let [c, d] = [other.low, other.high].map(|end| self.high.saturating_mul(end));
        Self { low: a.min(b).min(c).min(d), high: a.max(b).max(c).max(d) }
    }

    fn floor_div(self, divisor: Self) -> Self {
        match divisor.only_value() {
            Some(divisor @ 1..) => {
                Self { low: self.low.div_euclid(divisor), high: self.high.div_euclid(divisor) }
            }
            // Such a divisor moves the dividend towards zero, or gives zero.
            _ if divisor.low >= 0 => Self { low: self.low.min(0), high: self.high.max(0) },
            _ => Self::ANY,
        }
    }
}

impl Dim {
    /// Whether this is certainly not below zero.
    pub fn is_non_negative(self) -> bool {
        self.bounds().low >= 0
    }

    /// Whether this could be `value`, as far as its bounds can tell.
    pub fn admits(self, value: i64) -> bool {
        let bounds = self.bounds();
        (bounds.low..=bounds.high).contains(&value)
    }

    /// Whether this is certainly no larger than `other`.
    pub(super) fn is_at_most(self, other: Self) -> bool {
        if self.bounds().high <= other.bounds().low {
            return true;
        }
        // The intervals of `n` and `n+1` overlap, but their difference is plain.
        let are_symbolic = self.known().is_none() && other.known().is_none();
        are_symbolic && (other - self).is_non_negative()
    }

    pub(super) fn bounds(self) -> Bounds {
        match self.0 {
            Repr::Known(value) => Bounds::exactly(value),
            Repr::Symbolic(polynomial) => polynomial.bounds,
        }
    }
}
