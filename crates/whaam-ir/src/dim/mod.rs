//! Symbolic dimensions: integers, such as `2*batch+1`, that depend on the sizes of a model's inputs.
//!
//! A model is compiled once, before those sizes are known, so every length in the IR is a [`Dim`].
//! A symbolic one is a polynomial in a normal form, and is interned. So a `Dim` is `Copy`, and
//! `n*(h+1)` and `h*n+n` are the same pointer.
//!
//! There is no prover. Each polynomial has an interval that its value lies in, which settles some
//! comparisons: `max(n, -1)` is `n`. What stays open, such as `min(n, 512)`, becomes an opaque
//! factor, and gets its value when [`Bindings`] supply the sizes.

mod arithmetic;
mod bindings;
mod bounds;
mod display;
mod polynomial;

use std::cmp::Ordering;
use std::collections::BTreeSet;

use internment::Intern;

pub use self::bindings::Bindings;
use self::polynomial::{Factor, Polynomial};
use crate::{DType, Result, error};

/// Integer inputs of up to this many elements may decide shapes, through [`Dim::element`].
const MAX_TRACKED_ELEMENTS: usize = 64;

/// An integer that is known, or that follows from the inputs or from a measurement at run time.
/// Arithmetic on it saturates.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Dim(Repr);

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Repr {
    Known(i64),
    Symbolic(Intern<Polynomial>),
}

/// The outermost operation of a [`Dim`], for code that turns dimensions back into ops.
pub enum Expression {
    /// A number.
    Known(i64),
    /// A [`Dim::symbol`] or a [`Dim::measured`].
    Symbol,
    /// A [`Dim::element`]: the name of an input and an index into it.
    Element(String, usize),
    /// A function and its two arguments.
    Call(DimFunction, Dim, Dim),
    /// A sum of products. Each has its factors and its coefficient.
    Sum(Vec<(Vec<Dim>, i64)>),
}

/// A function of two dimensions that could not be simplified, and so stays an opaque factor.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum DimFunction {
    /// A product that would have too many terms if it were multiplied out.
    Product,
    /// [`Dim::floor_div`].
    FloorDiv,
    /// [`Dim::minimum`].
    Min,
    /// [`Dim::maximum`].
    Max,
    /// [`Dim::broadcast`].
    Broadcast,
}

impl Dim {
    /// The number 0.
    pub const ZERO: Self = Self(Repr::Known(0));
    /// The number 1.
    pub const ONE: Self = Self(Repr::Known(1));

    /// The length of an input's axis, by its name, such as `batch`.
    pub fn symbol(name: &str) -> Self {
        Self::from_factor(Factor::Size(Intern::from_ref(name)))
    }

    /// The value of one element of an integer input, such as the target shape of a Reshape.
    pub fn element(input: &str, index: usize) -> Self {
        Self::from_factor(Factor::Element { input: Intern::from_ref(input), index })
    }

    /// The number that [`Op::Measure`](crate::Op::Measure) or a loop finds at run time. `serial`
    /// tells measurements apart, and one that `is_length` is known not to be negative.
    pub fn measured(serial: u32, is_length: bool) -> Self {
        Self::from_factor(Factor::Measured { serial, is_length })
    }

    /// Whether a scalar or vector input of `count` elements has an [`element`](Self::element) for
    /// each of them.
    pub fn follows(dtype: DType, count: usize) -> bool {
        (dtype.is_integer() || dtype == DType::Bool) && count <= MAX_TRACKED_ELEMENTS
    }

    /// The number, if it is known.
    pub fn known(self) -> Option<i64> {
        match self.0 {
            Repr::Known(value) => Some(value),
            Repr::Symbolic(_) => None,
        }
    }

    /// The number, if it is known and not negative.
    pub fn size(self) -> Option<usize> {
        self.known()?.try_into().ok()
    }

    /// The number, for a dimension that must have been bound.
    pub fn bound(self) -> Result<i64> {
        self.known().ok_or_else(|| error!(Internal, "the dimension {self} was never bound"))
    }

    /// Whether this is a bare [`symbol`](Self::symbol).
    pub fn is_symbol(self) -> bool {
        matches!(self.lone_factor(), Some(Factor::Size(_)))
    }

    /// Whether both are known and differ.
    pub fn contradicts(self, other: Self) -> bool {
        self != other && self.known().is_some() && other.known().is_some()
    }

    /// The highest serial number of a [`measured`](Self::measured) symbol in it.
    pub fn newest_measurement(self) -> Option<u32> {
        match self.0 {
            Repr::Known(_) => None,
            Repr::Symbolic(polynomial) => polynomial.newest_measurement,
        }
    }

    /// Takes it apart by one step.
    pub fn expression(self) -> Expression {
        let polynomial = match self.0 {
            Repr::Known(value) => return Expression::Known(value),
            Repr::Symbolic(polynomial) => polynomial,
        };
        match self.lone_factor() {
            Some(Factor::Size(_) | Factor::Measured { .. }) => Expression::Symbol,
            Some(Factor::Element { input, index }) => Expression::Element(input.to_string(), index),
            Some(Factor::Call(function, left, right)) => Expression::Call(function, left, right),
            None => {
                let mut products = Vec::new();
                for term in &polynomial.terms {
                    let factors = term.factors.iter().copied().map(Self::from_factor).collect();
                    products.push((factors, term.coefficient));
                }
                Expression::Sum(products)
            }
        }
    }

    /// The symbols, elements and measurements that `dims` are made of, each once.
    pub fn symbols_in(dims: impl IntoIterator<Item = Self>) -> Vec<Self> {
        find_symbols(dims.into_iter().filter(|dim| dim.known().is_none()).collect())
    }
}

fn find_symbols(mut pending: Vec<Dim>) -> Vec<Dim> {
    // Subexpressions are shared, so visiting one twice could take exponential time.
    let mut seen = BTreeSet::new();
    let mut symbols = Vec::new();
    while let Some(dim) = pending.pop() {
        if !seen.insert(dim) {
            continue;
        }
        match dim.expression() {
            Expression::Known(_) => {}
            Expression::Symbol | Expression::Element(..) => symbols.push(dim),
            Expression::Call(_, left, right) => pending.extend([left, right]),
            Expression::Sum(products) => {
                for (factors, _) in products {
                    pending.extend(factors);
                }
            }
        }
    }
    symbols
}

impl Ord for Dim {
    /// An order for sorting into normal form, which says nothing about which value is larger. It
    /// compares contents and not pointers, so it is the same in every process.
    fn cmp(&self, other: &Self) -> Ordering {
        // Equal pointers spare a walk through both polynomials.
        if self == other { Ordering::Equal } else { self.0.cmp(&other.0) }
    }
}

impl PartialOrd for Dim {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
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
