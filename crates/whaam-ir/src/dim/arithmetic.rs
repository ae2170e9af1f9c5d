//! Arithmetic on dimensions. Each operation simplifies what it can, so that the shapes which
//! exporters compute come out plain: `384*b*s` divided by `32*s*b` is the number 12.

use std::{cmp, ops};

use super::polynomial::{Factor, Term};
use super::{Dim, DimFunction};

/// A product of sums that would have more terms than this is not multiplied out.
const MAX_PRODUCT_TERMS: usize = 64;

impl Dim {
    /// Division that rounds down. Dividing by zero gives zero.
    pub fn floor_div(self, divisor: Self) -> Self {
        match (self.known(), divisor.known()) {
            (_, Some(0)) | (Some(0), _) => Self::ZERO,
            (Some(dividend), Some(divisor)) => floor_div_numbers(dividend, divisor).into(),
            (None, Some(divisor @ 1..)) => self.floor_div_by_number(divisor),
            _ => match self.exact_quotient(divisor) {
                Some(quotient) => quotient,
                None => Self::call(DimFunction::FloorDiv, self, divisor),
            },
        }
    }

    /// Division by a positive number that rounds up.
    pub fn ceil_div(self, divisor: i64) -> Self {
        (self + (divisor - 1)).floor_div(divisor.into())
    }

    /// The smaller of the two.
    pub fn minimum(self, other: Self) -> Self {
        if self.is_at_most(other) {
            self
        } else if other.is_at_most(self) {
            other
        } else {
            Self::commutative_call(DimFunction::Min, self, other)
        }
    }

    /// The larger of the two.
    pub fn maximum(self, other: Self) -> Self {
        if self.is_at_most(other) {
            other
        } else if other.is_at_most(self) {
            self
        } else {
            Self::commutative_call(DimFunction::Max, self, other)
        }
    }

    /// 1 if this is less than `other`, else 0.
    pub fn less(self, other: Self) -> Self {
        (other - self).maximum(Self::ZERO).minimum(Self::ONE)
    }

    /// 1 if this equals `other`, else 0.
    pub fn equal(self, other: Self) -> Self {
        Self::ONE - self.less(other) - other.less(self)
    }

    /// `then` where this is 1, and `otherwise` where it is 0.
    pub fn select(self, then: Self, otherwise: Self) -> Self {
        if then == otherwise {
            return then;
        }
        self * then + (Self::ONE - self) * otherwise
    }

    /// The length that both broadcast to, or `None` if they certainly clash.
    pub fn broadcast(self, other: Self) -> Option<Self> {
        if self == other {
            return Some(self);
        }
        match (self.known(), other.known()) {
            (Some(1), _) => Some(other),
            (_, Some(1)) => Some(self),
            (Some(_), Some(_)) => None,
            // The symbolic one must turn out to be 1 or this very number.
            (Some(_), None) => Some(self),
            (None, Some(_)) => Some(other),
            (None, None) if self.absorbs(other) => Some(self),
            (None, None) if other.absorbs(self) => Some(other),
            (None, None) => Some(Self::commutative_call(DimFunction::Broadcast, self, other)),
        }
    }

    /// Whether every valid broadcast of the two gives `self`.
    fn absorbs(self, other: Self) -> bool {
        // A table of positions is sliced to `min(512, n)` rows and then added to `n` rows. That must
        // not turn `n` into something opaque.
        if let Some(Factor::Call(DimFunction::Min, limit, capped)) = other.lone_factor()
            && limit.bounds().low > 1
            && capped == self
        {
            return true;
        }
        match self.lone_factor() {
            Some(Factor::Call(DimFunction::Broadcast, left, right)) => {
                left == other || right == other
            }
            _ => false,
        }
    }

    /// Divides the terms that `divisor` divides, and rounds only the rest: `(4*n+m)/2` becomes
    /// `2*n+div(m;2)`.
    fn floor_div_by_number(self, divisor: i64) -> Self {
        let mut divided = Vec::new();
        let mut rest = Vec::new();
        for term in self.terms() {
            if term.coefficient % divisor == 0 {
                divided.push(Term { coefficient: term.coefficient / divisor, ..term });
            } else {
                rest.push(term);
            }
        }

        let rest = Self::from_terms(rest);
        let rounded = match rest.known() {
            Some(number) => floor_div_numbers(number, divisor).into(),
            None => Self::call(DimFunction::FloorDiv, rest, divisor.into()),
        };
        Self::from_terms(divided) + rounded
    }

    /// The quotient, if there is no remainder and either the divisor or the quotient is one term.
    /// Those two cases cover what Reshape's `-1` needs, without long division.
    fn exact_quotient(self, divisor: Self) -> Option<Self> {
        let leading_term = divisor.terms().pop()?;
        let mut quotients = Vec::new();
        for term in self.terms() {
            if let Some(quotient) = term.divided_by(&leading_term) {
                quotients.push(quotient);
            }
        }

        let termwise = Self::from_terms(quotients.clone());
        if termwise * divisor == self {
            return Some(termwise);
        }
        let mut candidates = quotients.into_iter().map(|term| Self::from_terms(vec![term]));
        candidates.find(|&candidate| candidate * divisor == self)
    }

    fn call(function: DimFunction, left: Self, right: Self) -> Self {
        Self::from_factor(Factor::Call(function, left, right))
    }

    /// A call with sorted arguments, so that `min(a, b)` equals `min(b, a)`. A number comes first.
    fn commutative_call(function: DimFunction, left: Self, right: Self) -> Self {
        Self::call(function, cmp::min(left, right), cmp::max(left, right))
    }

    fn plus(self, other: Self) -> Self {
        if let Some(left) = self.known()
            && let Some(right) = other.known()
        {
            return left.saturating_add(right).into();
        }
        let mut terms = self.terms();
        terms.append(&mut other.terms());
        Self::from_terms(terms)
    }

    fn times(self, other: Self) -> Self {
        if let Some(left) = self.known()
            && let Some(right) = other.known()
        {
            return left.saturating_mul(right).into();
        }
        let left_terms = self.terms();
        let right_terms = other.terms();
        let are_sums = left_terms.len() > 1 && right_terms.len() > 1;
        if are_sums && left_terms.len() * right_terms.len() > MAX_PRODUCT_TERMS {
            return Self::commutative_call(DimFunction::Product, self, other);
        }

        let mut products = Vec::new();
        for left in &left_terms {
            for right in &right_terms {
                products.push(left.times(right));
            }
        }
        Self::from_terms(products)
    }
}

/// Rust's `/` rounds towards zero, which is one too high for a negative quotient with a remainder.
fn floor_div_numbers(dividend: i64, divisor: i64) -> i64 {
    let has_remainder = dividend.wrapping_rem(divisor) != 0;
    let is_negative = (dividend < 0) != (divisor < 0);
    dividend.saturating_div(divisor) - i64::from(has_remainder && is_negative)
}

impl<T: Into<Dim>> ops::Add<T> for Dim {
    type Output = Self;

    fn add(self, other: T) -> Self {
        self.plus(other.into())
    }
}

impl<T: Into<Dim>> ops::Sub<T> for Dim {
    type Output = Self;

    fn sub(self, other: T) -> Self {
        self.plus(other.into().times(Self::from(-1)))
    }
}

impl<T: Into<Dim>> ops::Mul<T> for Dim {
    type Output = Self;

    fn mul(self, other: T) -> Self {
        self.times(other.into())
    }
}
