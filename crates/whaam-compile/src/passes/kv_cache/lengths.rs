//! Arithmetic on the dimensions of a decoder, given that its past and new tokens fit a capacity.

use std::collections::HashMap;

use whaam_ir::{Bindings, Dim, DimFunction, Expression, Program, Result};

/// The two lengths that a decoder's dimensions are made of, and the limit of their sum.
#[derive(Clone, Copy)]
pub(super) struct Lengths {
    /// The symbol for the tokens in the cache before a run.
    pub past: Dim,
    /// The tokens of one run, of which there is at least one.
    pub new: Dim,
    pub capacity: usize,
}

impl Lengths {
    /// Whether `dim` changes as the cache fills.
    pub fn grows(self, dim: Dim) -> bool {
        Dim::symbols_in([dim]).contains(&self.past)
    }

    /// The largest value of a dimension that [`grows`](Self::grows), which it has when the run fills
    /// the cache. It is `None` unless each past token adds the same to it, as in `2*past+2*new`.
    pub fn at_capacity(self, dim: Dim) -> Option<Dim> {
        let with_past = |past: Dim| Substitution::new(Some(self), [(self.past, past)]).apply(dim);
        let when_empty = with_past(Dim::ZERO);
        let growth = with_past(Dim::ONE) - when_empty;
        if !growth.is_non_negative() || dim != when_empty + growth * self.past {
            return None;
        }
        Some(when_empty + growth * (Dim::from(self.capacity) - self.new))
    }

    /// Whether `left <= right` for all lengths that fit. It is false where that is not known.
    fn is_at_most(self, left: Dim, right: Dim) -> bool {
        let difference = right - left;
        if !is_linear(difference) {
            return false;
        }
        // The lengths that fit form a triangle, and a linear function is least at one of its corners.
        let capacity = self.capacity as i64;
        let corners = match self.new.known() {
            Some(new) => vec![[0, new], [capacity - new, new]],
            None => vec![[0, 1], [0, capacity], [capacity - 1, 1]],
        };
        corners.into_iter().all(|[past, new]| {
            let mut bindings = Bindings::default();
            bindings.bind(self.past, past);
            bindings.bind(self.new, new);
            bindings.eval(difference).is_ok_and(Dim::is_non_negative)
        })
    }
}

fn is_linear(dim: Dim) -> bool {
    let Expression::Sum(products) = dim.expression() else {
        return dim.known().is_some() || dim.is_symbol();
    };
    products.iter().all(|(factors, _)| match factors[..] {
        [] => true,
        [factor] => factor.is_symbol(),
        _ => false,
    })
}

/// Replaces symbols in dimensions, and settles each `min` and `max` that the capacity decides. With a
/// capacity of 512, a table of 1,024 positions is sliced to `past+new` rows, not `min(1024, past+new)`.
pub(super) struct Substitution {
    /// Without them, there is no capacity.
    lengths: Option<Lengths>,
    /// The symbols' replacements, and the result for each dimension so far.
    results: HashMap<Dim, Dim>,
}

impl Substitution {
    pub fn new(
        lengths: Option<Lengths>,
        replacements: impl IntoIterator<Item = (Dim, Dim)>,
    ) -> Self {
        Self { lengths, results: replacements.into_iter().collect() }
    }

    pub fn apply_to(mut self, program: Program) -> Result<Program> {
        let mut program =
            program.rewritten(|graph| graph.with_dims(&mut |dim| Ok(self.apply(dim))))?;
        for port in &mut program.feeds {
            port.ty = program.graph.ty(port.value).clone();
        }
        Ok(program)
    }

    fn apply(&mut self, dim: Dim) -> Dim {
        if let Some(&result) = self.results.get(&dim) {
            return result;
        }
        let result = match dim.expression() {
            Expression::Known(_) | Expression::Symbol | Expression::Element(..) => dim,
            Expression::Call(function, left, right) => self.call(function, left, right),
            Expression::Sum(products) => {
                let mut sum = Dim::ZERO;
                for (factors, coefficient) in products {
                    let mut product = Dim::from(coefficient);
                    for factor in factors {
                        product = product * self.apply(factor);
                    }
                    sum = sum + product;
                }
                sum
            }
        };
        self.results.insert(dim, result);
        result
    }

    fn call(&mut self, function: DimFunction, left: Dim, right: Dim) -> Dim {
        let left = self.apply(left);
        let right = self.apply(right);
        let is_at_most =
            |left, right| self.lengths.is_some_and(|lengths| lengths.is_at_most(left, right));
        match function {
            DimFunction::Product => left * right,
            DimFunction::FloorDiv => left.floor_div(right),
            // A clash is reported by the Broadcast node, which can name the shapes.
            DimFunction::Broadcast => left.broadcast(right).unwrap_or(left),
            DimFunction::Min if is_at_most(left, right) => left,
            DimFunction::Min if is_at_most(right, left) => right,
            DimFunction::Min => left.minimum(right),
            DimFunction::Max if is_at_most(left, right) => right,
            DimFunction::Max if is_at_most(right, left) => left,
            DimFunction::Max => left.maximum(right),
        }
    }
}
