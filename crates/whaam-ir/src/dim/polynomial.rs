//! The normal form of a symbolic dimension.
//!
//! A polynomial is a sum of terms, and a term is a coefficient times some factors: `2*h*w + 1` has
//! the terms `2*h*w` and `1`. Factors and terms are sorted, like terms are merged and zero terms are
//! dropped, so two ways to compute one polynomial give the same interned value.

use std::collections::BTreeMap;

use internment::Intern;

use super::bounds::Bounds;
use super::{Dim, DimFunction, Repr};

/// A dimension whose calls nest more deeply than this [is unwieldy](Dim::is_unwieldy).
const MAX_DEPTH: u32 = 40;
/// So is one that mentions symbols more often than this when it is written out.
const MAX_SYMBOLS: u32 = 4000;

/// A sum of terms in normal form. The other fields are facts about the terms, kept so that nobody
/// has to walk nested calls again.
#[derive(PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Polynomial {
    pub terms: Vec<Term>,
    pub bounds: Bounds,
    complexity: Complexity,
    /// See [`Dim::newest_measurement`].
    pub newest_measurement: Option<u32>,
}

/// A coefficient times the product of sorted factors. A constant has no factors.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Term {
    pub factors: Vec<Factor>,
    pub coefficient: i64,
}

/// What a polynomial treats as a variable.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Factor {
    /// The length of an input's axis.
    Size(Intern<String>),
    /// An element of an integer input.
    Element { input: Intern<String>, index: usize },
    /// A number that a node finds at run time.
    Measured { serial: u32, is_length: bool },
    /// A function of two dimensions that could not be simplified.
    Call(DimFunction, Dim, Dim),
}

/// How large an expression is.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Complexity {
    /// How deeply its calls nest.
    depth: u32,
    /// How often it mentions a symbol when it is written out.
    symbols: u32,
}

impl Complexity {
    /// The complexity of two expressions side by side.
    fn join(self, other: Self) -> Self {
        Self {
            depth: self.depth.max(other.depth),
            symbols: self.symbols.saturating_add(other.symbols),
        }
    }
}

impl Factor {
    fn complexity(self) -> Complexity {
        let Self::Call(_, left, right) = self else {
            return Complexity { depth: 0, symbols: 1 };
        };
        let arguments = left.complexity().join(right.complexity());
        Complexity { depth: arguments.depth + 1, ..arguments }
    }

    fn newest_measurement(self) -> Option<u32> {
        match self {
            Self::Size(_) | Self::Element { .. } => None,
            Self::Measured { serial, .. } => Some(serial),
            Self::Call(_, left, right) => left.newest_measurement().max(right.newest_measurement()),
        }
    }
}

impl Term {
    pub fn times(&self, other: &Self) -> Self {
        let mut factors = [self.factors.as_slice(), &other.factors].concat();
        factors.sort();
        Self { factors, coefficient: self.coefficient.saturating_mul(other.coefficient) }
    }

    /// The quotient, if the division leaves no remainder: `6*h*w` divided by `2*h` is `3*w`.
    pub fn divided_by(mut self, divisor: &Self) -> Option<Self> {
        for cancelled in &divisor.factors {
            let position = self.factors.iter().position(|factor| factor == cancelled)?;
            self.factors.remove(position);
        }
        if self.coefficient.checked_rem(divisor.coefficient)? != 0 {
            return None;
        }
        self.coefficient /= divisor.coefficient;
        Some(self)
    }
}

/// Sorts `terms`, merges those with the same factors, and drops those that cancel.
fn normalize(terms: Vec<Term>) -> Vec<Term> {
    let mut coefficients = BTreeMap::<Vec<Factor>, i64>::new();
    for term in terms {
        let total = coefficients.entry(term.factors).or_default();
        *total = total.saturating_add(term.coefficient);
    }

    let mut merged = Vec::new();
    for (factors, coefficient) in coefficients {
        if coefficient != 0 {
            merged.push(Term { factors, coefficient });
        }
    }
    merged
}

impl Dim {
    /// Whether it has grown so large that arithmetic on it would be slow, or run out of stack.
    pub fn is_unwieldy(self) -> bool {
        let complexity = self.complexity();
        complexity.depth > MAX_DEPTH || complexity.symbols > MAX_SYMBOLS
    }

    /// The sum of `terms`. Every symbolic dimension is made here, so all are in normal form.
    pub(super) fn from_terms(terms: Vec<Term>) -> Self {
        let terms = normalize(terms);
        let bounds = Bounds::of_sum(&terms);
        if let Some(value) = bounds.only_value() {
            return value.into();
        }

        let mut complexity = Complexity::default();
        let mut newest_measurement = None;
        for term in &terms {
            for factor in &term.factors {
                complexity = complexity.join(factor.complexity());
                newest_measurement = newest_measurement.max(factor.newest_measurement());
            }
        }
        let polynomial = Polynomial { terms, bounds, complexity, newest_measurement };
        Self(Repr::Symbolic(Intern::new(polynomial)))
    }

    pub(super) fn from_factor(factor: Factor) -> Self {
        Self::from_terms(vec![Term { factors: vec![factor], coefficient: 1 }])
    }

    /// Its terms, with the constant one first.
    pub(super) fn terms(self) -> Vec<Term> {
        match self.0 {
            Repr::Known(value) => vec![Term { factors: Vec::new(), coefficient: value }],
            Repr::Symbolic(polynomial) => polynomial.terms.clone(),
        }
    }

    /// The factor, if this is nothing but one factor.
    pub(super) fn lone_factor(self) -> Option<Factor> {
        let Repr::Symbolic(polynomial) = self.0 else { return None };
        match polynomial.terms.as_slice() {
            [Term { factors, coefficient: 1 }] if factors.len() == 1 => Some(factors[0]),
            _ => None,
        }
    }

    fn complexity(self) -> Complexity {
        match self.0 {
            Repr::Known(_) => Complexity::default(),
            Repr::Symbolic(polynomial) => polynomial.complexity,
        }
    }
}
