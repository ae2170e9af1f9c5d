//! Symbolic dimensions: interned polynomials over input sizes.
//!
//! There is no prover. Polynomials are kept in one normal form, and interval bounds settle the
//! comparisons that they can. What stays open is an opaque factor, evaluated when shapes are bound.

mod bindings;
mod display;
mod polynomial;

use std::cmp;
use std::collections::BTreeSet;

use internment::Intern;

pub use self::bindings::Bindings;
use crate::{DType, Result};

/// Integer inputs up to this many elements may decide shapes, through [`Dim::element`].
const MOST_ELEMENTS: usize = 64;

/// An integer that is either known or follows from the inputs' shapes or from a measurement. Arithmetic saturates.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Dim(Repr);

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Repr {
    Known(i64),
    Symbolic(Intern<Polynomial>),
}

/// Sorted factors and the coefficient of their product.
type Term = (Vec<Factor>, i64);

#[derive(PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Polynomial {
    terms: Vec<Term>,
    bounds: (i64, i64),
    /// How deeply its calls nest, and how many factors it has when written out.
    extent: (u32, u32),
    /// The newest measurement in it.
    newest: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Factor {
    /// The length of an input's axis.
    Size(Intern<String>),
    /// An element of an integer input.
    Element(Intern<String>, usize),
    /// A number that a node finds at run time, and whether it is a length.
    Measured(u32, bool),
    Call(DimFunction, Dim, Dim),
}

/// The outermost step of what a [`Dim`] stands for.
#[expect(missing_docs, reason = "the variants are those of the constructors")]
pub enum Expression {
    Known(i64),
    /// A [`Dim::symbol`] or a [`Dim::measured`].
    Symbol,
    Element(String, usize),
    Call(DimFunction, Dim, Dim),
    /// A sum of products, each with its coefficient.
    Sum(Vec<(Vec<Dim>, i64)>),
}

/// A function of two dimensions that stays as it is.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[expect(missing_docs, reason = "the variants are the methods of `Dim`")]
pub enum DimFunction {
    Product,
    FloorDiv,
    Min,
    Max,
    Broadcast,
}

impl Dim {
    /// The number 0.
    pub const ZERO: Self = Self(Repr::Known(0));
    /// The number 1.
    pub const ONE: Self = Self(Repr::Known(1));

    /// The length of an input's axis, by name.
    pub fn symbol(name: &str) -> Self {
        Self::of(Factor::Size(Intern::from_ref(name)))
    }

    /// The value of one element of an integer input.
    pub fn element(input: &str, index: usize) -> Self {
        Self::of(Factor::Element(Intern::from_ref(input), index))
    }

    /// The number, if it is known.
    pub fn known(self) -> Option<i64> {
        match self.0 {
            Repr::Known(value) => Some(value),
            Repr::Symbolic(_) => None,
        }
    }

    /// The number, for a dimension that must have been bound.
    pub fn bound(self) -> Result<i64> {
        self.known().ok_or_else(|| crate::error!(Internal, "the dimension {self} was never bound"))
    }

    /// Whether an input of at most one axis and this many elements has an [`element`](Self::element) each.
    pub fn follows(dtype: DType, count: usize) -> bool {
        (dtype.is_integer() || dtype == DType::Bool) && count <= MOST_ELEMENTS
    }

    /// The number that [`Op::Measure`](crate::Op::Measure) or a loop finds at run time.
    pub fn measured(serial: u32, is_length: bool) -> Self {
        Self::of(Factor::Measured(serial, is_length))
    }

    /// The highest serial number of a [`measured`](Self::measured) symbol in it.
    pub fn newest_measurement(self) -> Option<u32> {
        if let Repr::Symbolic(polynomial) = self.0 { polynomial.newest } else { None }
    }

    /// Whether it has grown so large that arithmetic on it would be slow, or run out of stack.
    pub fn is_unwieldy(self) -> bool {
        self.extent().0 > 40 || self.extent().1 > 4000
    }

    fn extent(self) -> (u32, u32) {
        if let Repr::Symbolic(polynomial) = self.0 { polynomial.extent } else { (0, 0) }
    }

    /// Takes it apart by one step.
    pub fn expression(self) -> Expression {
        let product = |(factors, coefficient): Term| {
            (factors.into_iter().map(Self::of).collect(), coefficient)
        };
        match (self.0, self.lone_factor()) {
            (Repr::Known(value), _) => Expression::Known(value),
            (_, Some(Factor::Size(_) | Factor::Measured(..))) => Expression::Symbol,
            (_, Some(Factor::Element(input, index))) => {
                Expression::Element(input.to_string(), index)
            }
            (_, Some(Factor::Call(function, a, b))) => Expression::Call(function, a, b),
            (_, None) => Expression::Sum(self.terms().into_iter().map(product).collect()),
        }
    }

    /// The symbols, elements and measurements that `dims` are made of.
    pub fn symbols_in(dims: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut pending: Vec<_> = dims.into_iter().filter(|dim| dim.known().is_none()).collect();
        let (mut seen, mut symbols) = (BTreeSet::new(), Vec::new());
        while let Some(dim) = pending.pop() {
            match seen.insert(dim).then(|| dim.expression()) {
                Some(Expression::Symbol | Expression::Element(..)) => symbols.push(dim),
                Some(Expression::Call(_, a, b)) => pending.extend([a, b]),
                Some(Expression::Sum(terms)) => {
                    pending.extend(terms.into_iter().flat_map(|term| term.0))
                }
                Some(Expression::Known(_)) | None => {}
            }
        }
        symbols
    }

    /// The number, if it is known and not negative.
    pub fn size(self) -> Option<usize> {
        self.known().and_then(|value| value.try_into().ok())
    }

    /// Whether this is a bare [`symbol`](Self::symbol).
    pub fn is_symbol(self) -> bool {
        matches!(self.lone_factor(), Some(Factor::Size(_)))
    }

    /// Whether both are known and differ.
    pub fn contradicts(self, other: Self) -> bool {
        self != other && self.known().is_some() && other.known().is_some()
    }

    /// Whether this cannot be below zero.
    pub fn is_non_negative(self) -> bool {
        self.bounds().0 >= 0
    }

    /// Whether `value` is within what is known of this.
    pub fn admits(self, value: i64) -> bool {
        (self.bounds().0..=self.bounds().1).contains(&value)
    }

    /// Division that rounds down. Dividing by zero gives zero.
    pub fn floor_div(self, divisor: Self) -> Self {
        match (self.known(), divisor.known()) {
            (_, Some(0)) | (Some(0), _) => Self::ZERO,
            (Some(a), Some(b)) => {
                let inexact_negative = a.wrapping_rem(b) != 0 && (a < 0) != (b < 0);
                (a.saturating_div(b) - i64::from(inexact_negative)).into()
            }
            (None, Some(b)) if b > 0 => {
                let (whole, rest): (Vec<_>, Vec<_>) =
                    self.terms().into_iter().partition(|term| term.1 % b == 0);
                let whole = Self::sum(whole.into_iter().map(|(factors, c)| (factors, c / b)));
                let rest = Self::sum(rest);
                match rest.known() {
                    Some(_) => whole + rest.floor_div(divisor),
                    None => whole + Self::call(DimFunction::FloorDiv, rest, divisor),
                }
            }
            _ => self
                .exact_quotient(divisor)
                .unwrap_or_else(|| Self::call(DimFunction::FloorDiv, self, divisor)),
        }
    }

    /// Division by a positive number that rounds up.
    pub fn ceil_div(self, divisor: i64) -> Self {
        (self + (divisor - 1)).floor_div(divisor.into())
    }

    /// The smaller of the two.
    pub fn minimum(self, other: Self) -> Self {
        match self.ordered(other) {
            Some((smaller, _)) => smaller,
            None => Self::symmetric_call(DimFunction::Min, self, other),
        }
    }

    /// The larger of the two.
    pub fn maximum(self, other: Self) -> Self {
        match self.ordered(other) {
            Some((_, larger)) => larger,
            None => Self::symmetric_call(DimFunction::Max, self, other),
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
        match then == otherwise {
            true => then,
            false => self * then + (Self::ONE - self) * otherwise,
        }
    }

    /// The length that both stretch to, or `None` if they certainly clash.
    pub fn broadcast(self, other: Self) -> Option<Self> {
        match (self.known(), other.known()) {
            _ if self == other => Some(self),
            (Some(1), _) => Some(other),
            (_, Some(1)) => Some(self),
            (Some(_), Some(_)) => None,
            (Some(_), None) => Some(self),
            (None, Some(_)) => Some(other),
            _ if self.absorbs(other) => Some(self),
            _ if other.absorbs(self) => Some(other),
            _ => Some(Self::symmetric_call(DimFunction::Broadcast, self, other)),
        }
    }

    /// Whether every valid broadcast of the two gives `self`. Position tables are sliced to
    /// `min(n, 512)` rows and then added to `n` rows; that must not turn `n` into something opaque.
    fn absorbs(self, other: Self) -> bool {
        let caps = |limit: Self, dim: Self| limit.bounds().0 > 1 && dim == self;
        matches!(other.lone_factor(), Some(Factor::Call(DimFunction::Min, a, b)) if caps(a, b))
            || matches!(self.lone_factor(), Some(Factor::Call(DimFunction::Broadcast, a, b))
                if a == other || b == other)
    }

    /// The two in ascending order, if their bounds settle it.
    fn ordered(self, other: Self) -> Option<(Self, Self)> {
        let at_most = |a: Self, b: Self| {
            a.bounds().1 <= b.bounds().0
                || (a.known().or(b.known()).is_none() && (b - a).is_non_negative())
        };
        [(self, other), (other, self)].into_iter().find(|&(a, b)| at_most(a, b))
    }

    fn of(factor: Factor) -> Self {
        Self::sum([(vec![factor], 1)])
    }

    fn call(function: DimFunction, a: Self, b: Self) -> Self {
        Self::of(Factor::Call(function, a, b))
    }

    /// Numbers sort first.
    fn symmetric_call(function: DimFunction, a: Self, b: Self) -> Self {
        Self::call(function, cmp::min(a, b), cmp::max(a, b))
    }

    fn lone_factor(self) -> Option<Factor> {
        let Repr::Symbolic(polynomial) = self.0 else { return None };
        match polynomial.terms.as_slice() {
            [(factors, 1)] if factors.len() == 1 => Some(factors[0]),
            _ => None,
        }
    }

    fn terms(self) -> Vec<Term> {
        match self.0 {
            Repr::Known(value) => vec![(Vec::new(), value)],
            Repr::Symbolic(polynomial) => polynomial.terms.clone(),
        }
    }

    fn bounds(self) -> (i64, i64) {
        match self.0 {
            Repr::Known(value) => (value, value),
            Repr::Symbolic(polynomial) => polynomial.bounds,
        }
    }
}

impl Ord for Dim {
    /// An arbitrary order that is the same in every process, for sorting into normal form.
    fn cmp(&self, other: &Self) -> cmp::Ordering {
        if self == other { cmp::Ordering::Equal } else { self.0.cmp(&other.0) }
    }
}

impl PartialOrd for Dim {
    fn partial_cmp(&self, other: &Self) -> Option<cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl From<i64> for Dim {
    fn from(value: i64) -> Self {
        Self(Repr::Known(value))
    }
}

impl From<usize> for Dim {
    fn from(value: usize) -> Self {
        i64::try_from(value).unwrap_or(i64::MAX).into()
    }
}

impl From<i32> for Dim {
    fn from(value: i32) -> Self {
        i64::from(value).into()
    }
}
