//! The values of symbols.

use std::collections::HashMap;

use super::{Dim, DimFunction, Factor, Repr};
use crate::{Port, Result, TensorView, error};

/// The values of the symbols for one set of inputs.
#[derive(Clone, Debug, Default)]
pub struct Bindings {
    values: HashMap<Dim, i64>,
    /// The elements of integer inputs that were needed, so that a cached plan can be guarded by them.
    elements_read: Vec<(String, usize)>,
    /// The value of any symbol that has none.
    assumed: Option<i64>,
}

impl Bindings {
    /// Bindings that give every symbol this value, to compare sizes before they are known.
    pub fn assuming(value: i64) -> Self {
        Self { assumed: Some(value), ..Self::default() }
    }

    /// Gives a value to a [`Dim::symbol`] or [`Dim::element`].
    pub fn bind(&mut self, symbol: Dim, value: i64) {
        self.values.insert(symbol, value);
    }

    /// Binds the symbols that `feed` decides, but for those that an earlier input has.
    pub fn observe(&mut self, port: &Port, feed: &TensorView<'_>) {
        for (&dim, &len) in port.ty.shape.iter().zip(feed.shape()).filter(|axis| axis.0.is_symbol())
        {
            self.values.entry(dim).or_insert(len as i64);
        }
        if feed.shape().len() <= 1
            && Dim::follows(feed.dtype(), feed.bytes().len() / feed.dtype().size())
        {
            for (index, value) in feed.integers().into_iter().enumerate() {
                self.bind(Dim::element(&port.name, index), value as i64);
            }
        }
    }

    /// The value that `symbol` was given.
    pub fn get(&self, symbol: Dim) -> Option<i64> {
        self.values.get(&symbol).copied()
    }

    /// The input name and index of each element that [`eval`](Self::eval) has read.
    pub fn elements_read(&self) -> &[(String, usize)] {
        &self.elements_read
    }

    /// The known dimension that `dim` stands for.
    pub fn eval(&mut self, dim: Dim) -> Result<Dim> {
        let Repr::Symbolic(polynomial) = dim.0 else { return Ok(dim) };
        if let Some(Factor::Element(input, index)) = dim.lone_factor() {
            self.elements_read.push((input.to_string(), index));
        }
        if let Some(value) = self.get(dim) {
            return Ok(value.into());
        }
        let value = match dim.lone_factor() {
            Some(Factor::Call(function, a, b)) => {
                let (a, b) = (self.eval(a)?, self.eval(b)?);
                match function {
                    DimFunction::FloorDiv => a.floor_div(b),
                    DimFunction::Min => a.minimum(b),
                    DimFunction::Product => a * b,
                    DimFunction::Max => a.maximum(b),
                    // A clash is reported by the Broadcast node, which can name the shapes.
                    DimFunction::Broadcast => a.broadcast(b).unwrap_or(a),
                }
            }
            Some(symbol) => self
                .assumed
                .ok_or_else(|| error!(Internal, "no input gives a value to {symbol}"))?
                .into(),
            None => {
                polynomial.terms.iter().try_fold(Dim::ZERO, |sum, (factors, coefficient)| {
                    let mut factors = factors.iter().map(|&factor| self.eval(Dim::of(factor)));
                    let product =
                        factors.try_fold(Dim::from(*coefficient), |p, f| f.map(|f| p * f));
                    product.map(|product| sum + product)
                })?
            }
        };
        self.values.extend(value.known().map(|value| (dim, value)));
        Ok(value)
    }
}
