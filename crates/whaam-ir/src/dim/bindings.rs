//! Gives numbers to symbolic dimensions, once a run's inputs are known.
//!
//! With an input of type `float32[batch, 4]` and a feed of shape `[8, 4]`, [`Bindings::observe`]
//! learns that `batch` is 8, and [`Bindings::eval`] then turns `2*batch+1` into 17.

use std::collections::HashMap;

use super::polynomial::{Factor, Term};
use super::{Dim, DimFunction, Repr};
use crate::{Port, Result, TensorView, bail};

/// The values of the symbols for one set of inputs.
#[derive(Clone, Debug, Default)]
pub struct Bindings {
    /// The values of symbols, and of the expressions that have been evaluated so far.
    values: HashMap<Dim, i64>,
    /// See [`Self::elements_read`].
    elements_read: Vec<(String, usize)>,
    /// The value of any symbol that has none in `values`.
    assumed: Option<i64>,
}

impl Bindings {
    /// Bindings that give every symbol this value, to compare sizes before they are known.
    pub fn assuming(value: i64) -> Self {
        Self { assumed: Some(value), ..Self::default() }
    }

    /// Gives a value to a [`Dim::symbol`], a [`Dim::element`] or a [`Dim::measured`].
    pub fn bind(&mut self, symbol: Dim, value: i64) {
        self.values.insert(symbol, value);
    }

    /// Binds the symbols that `feed` decides: its axes and, if it is a short vector of integers,
    /// its elements. An axis that an earlier input has bound keeps its value, and the type rules
    /// report any clash.
    pub fn observe(&mut self, port: &Port, feed: &TensorView<'_>) {
        for (&dim, &len) in port.ty.shape.iter().zip(feed.shape()) {
            if dim.is_symbol() {
                self.values.entry(dim).or_insert(len as i64);
            }
        }

        let count = feed.bytes().len() / feed.dtype().size();
        if feed.shape().len() <= 1 && Dim::follows(feed.dtype(), count) {
            for (index, value) in feed.integers().into_iter().enumerate() {
                self.bind(Dim::element(&port.name, index), value as i64);
            }
        }
    }

    /// The value that `symbol` was given.
    pub fn get(&self, symbol: Dim) -> Option<i64> {
        self.values.get(&symbol).copied()
    }

    /// The input name and index of each element that [`eval`](Self::eval) has read. A cached plan
    /// may be used again only while these elements keep their values.
    pub fn elements_read(&self) -> &[(String, usize)] {
        &self.elements_read
    }

    /// The known dimension that `dim` stands for.
    pub fn eval(&mut self, dim: Dim) -> Result<Dim> {
        let Repr::Symbolic(polynomial) = dim.0 else { return Ok(dim) };
        if let Some(Factor::Element { input, index }) = dim.lone_factor() {
            self.elements_read.push((input.to_string(), index));
        }
        if let Some(value) = self.get(dim) {
            return Ok(value.into());
        }

        let value = match dim.lone_factor() {
            Some(Factor::Call(function, left, right)) => self.eval_call(function, left, right)?,
            Some(symbol) => match self.assumed {
                Some(value) => value.into(),
                None => bail!(Internal, "no input gives a value to {symbol}"),
            },
            None => self.eval_sum(&polynomial.terms)?,
        };
        if let Some(number) = value.known() {
            self.values.insert(dim, number);
        }
        Ok(value)
    }

    fn eval_call(&mut self, function: DimFunction, left: Dim, right: Dim) -> Result<Dim> {
        let left = self.eval(left)?;
        let right = self.eval(right)?;
        Ok(match function {
            DimFunction::Product => left * right,
            DimFunction::FloorDiv => left.floor_div(right),
            DimFunction::Min => left.minimum(right),
            DimFunction::Max => left.maximum(right),
            // A clash is reported by the Broadcast node, which can name the shapes.
            DimFunction::Broadcast => left.broadcast(right).unwrap_or(left),
        })
    }

    fn eval_sum(&mut self, terms: &[Term]) -> Result<Dim> {
        let mut sum = Dim::ZERO;
        for term in terms {
            let mut product = Dim::from(term.coefficient);
            for &factor in &term.factors {
                product = product * self.eval(Dim::from_factor(factor))?;
            }
            sum = sum + product;
        }
        Ok(sum)
    }
}
