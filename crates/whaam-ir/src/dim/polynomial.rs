//! Arithmetic on the normal form, and its bounds.

use std::collections::BTreeMap;
use std::ops;

use internment::Intern;

use super::{Dim, DimFunction, Factor, Polynomial, Repr, Term};

/// No axis is longer than this, which lets `min(n, i64::MAX)` become `n`.
const LONGEST_AXIS: i64 = 1 << 48;
/// A product with more terms stays an opaque factor.
const MOST_TERMS: usize = 64;

impl Dim {
    /// Brings a sum of terms into normal form.
    pub(super) fn sum(terms: impl IntoIterator<Item = Term>) -> Self {
        let mut merged = BTreeMap::<Vec<Factor>, i64>::new();
        for (factors, coefficient) in terms {
            let total = merged.entry(factors).or_default();
            *total = total.saturating_add(coefficient);
        }
        let terms: Vec<Term> = merged.into_iter().filter(|term| term.1 != 0).collect();
        let bounds = terms.iter().map(term_bounds).fold((0, 0), |sum: (i128, i128), term| {
            (sum.0 + i128::from(term.0), sum.1 + i128::from(term.1))
        });
        let narrow = |bound: i128| bound.clamp(i64::MIN.into(), i64::MAX.into()) as i64;
        let bounds = (narrow(bounds.0), narrow(bounds.1));
        let (mut extent, mut newest) = ((0, 0_u32), None);
        for factor in terms.iter().flat_map(|term| &term.0) {
            let (own, measurement) = match *factor {
                Factor::Call(_, a, b) => {
                    let (left, right) = (a.extent(), b.extent());
                    (
                        (left.0.max(right.0) + 1, left.1.saturating_add(right.1)),
                        a.newest_measurement().max(b.newest_measurement()),
                    )
                }
                Factor::Measured(serial, _) => ((0, 1), Some(serial)),
                _ => ((0, 1), None),
            };
            (extent, newest) =
                ((extent.0.max(own.0), extent.1.saturating_add(own.1)), newest.max(measurement));
        }
        match bounds.0 == bounds.1 {
            true => bounds.0.into(),
            false => {
                Self(Repr::Symbolic(Intern::new(Polynomial { terms, bounds, extent, newest })))
            }
        }
    }

    /// The quotient, where `divisor` is one term that divides all of ours, or the quotient is one term.
    pub(super) fn exact_quotient(self, divisor: Self) -> Option<Self> {
        let leading = divisor.terms().pop()?;
        let quotients = self.terms().into_iter().filter_map(|term| divide_term(term, &leading));
        let quotients: Vec<Term> = quotients.collect();
        let candidates = quotients.iter().map(|term| Self::sum([term.clone()]));
        std::iter::once(Self::sum(quotients.clone()))
            .chain(candidates)
            .find(|&q| q * divisor == self)
    }
}

fn divide_term((mut factors, coefficient): Term, divisor: &Term) -> Option<Term> {
    for factor in &divisor.0 {
        factors.remove(factors.iter().position(|own| own == factor)?);
    }
    (coefficient.checked_rem(divisor.1)? == 0).then(|| (factors, coefficient / divisor.1))
}

fn term_bounds((factors, coefficient): &Term) -> (i64, i64) {
    factors.iter().fold((*coefficient, *coefficient), |(low, high), factor| {
        let (a, b) = factor.bounds();
        let corners = [(low, a), (low, b), (high, a), (high, b)].map(|(x, y)| x.saturating_mul(y));
        (corners.into_iter().fold(i64::MAX, i64::min), corners.into_iter().fold(i64::MIN, i64::max))
    })
}

impl Factor {
    fn bounds(self) -> (i64, i64) {
        const ANY: (i64, i64) = (i64::MIN, i64::MAX);
        match self {
            Self::Size(_) | Self::Measured(_, true) | Self::Call(DimFunction::Broadcast, ..) => {
                (0, LONGEST_AXIS)
            }
            Self::Element(..) | Self::Measured(..) => ANY,
            Self::Call(function, a, b) => match (function, a.bounds(), b.bounds()) {
                (DimFunction::Product, a, b) if a.0 >= 0 && b.0 >= 0 => {
                    (0, a.1.saturating_mul(b.1))
                }
                (DimFunction::Product, ..) => ANY,
                (DimFunction::Min, a, b) => (a.0.min(b.0), a.1.min(b.1)),
                (DimFunction::Max, a, b) => (a.0.max(b.0), a.1.max(b.1)),
                (_, a, b) if b.0 == b.1 && b.0 > 0 => (a.0.div_euclid(b.0), a.1.div_euclid(b.0)),
                (_, a, b) if b.0 >= 0 => (a.0.min(0), a.1.max(0)),
                _ => ANY,
            },
        }
    }
}

impl<T: Into<Dim>> ops::Add<T> for Dim {
    type Output = Self;

    fn add(self, other: T) -> Self {
        let other = other.into();
        match (self.known(), other.known()) {
            (Some(a), Some(b)) => a.saturating_add(b).into(),
            _ => Self::sum(self.terms().into_iter().chain(other.terms())),
        }
    }
}

impl<T: Into<Dim>> ops::Sub<T> for Dim {
    type Output = Self;

    fn sub(self, other: T) -> Self {
        self + other.into() * -1
    }
}

impl<T: Into<Dim>> ops::Mul<T> for Dim {
    type Output = Self;

    fn mul(self, other: T) -> Self {
        let other = other.into();
        if let (Some(a), Some(b)) = (self.known(), other.known()) {
            return a.saturating_mul(b).into();
        }
        let (left, right) = (self.terms(), other.terms());
        if left.len().min(right.len()) > 1 && left.len() * right.len() > MOST_TERMS {
            return Self::symmetric_call(DimFunction::Product, self, other);
        }
        Self::sum(left.iter().flat_map(|a| {
            right.iter().map(move |b| {
                let mut factors = [a.0.as_slice(), &b.0].concat();
                factors.sort();
                (factors, a.1.saturating_mul(b.1))
            })
        }))
    }
}
