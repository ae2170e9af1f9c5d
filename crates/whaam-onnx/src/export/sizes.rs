//! Writes dimensions as the ops that compute them.

use whaam_ir::{DType, Dim, DimFunction, Expression, Result, error};

use super::Writer;
use crate::Attribute;

impl Writer {
    pub(super) fn integers(&mut self, values: impl IntoIterator<Item = i64>) -> String {
        self.op_with(
            "Constant",
            &[],
            [("value_ints", Attribute::Ints(values.into_iter().collect()))],
        )
    }

    /// One element of a vector, as a scalar.
    pub(super) fn element(&mut self, vector: &str, index: usize) -> Result<String> {
        let index = self.size(index.into())?;
        Ok(self.op("Gather", &[vector, &index]))
    }

    /// `dim` as an int64 scalar.
    pub(super) fn size(&mut self, dim: Dim) -> Result<String> {
        if let Some(name) = self.sizes.get(&dim) {
            return Ok(name.clone());
        }
        let name = match dim.expression() {
            Expression::Known(value) => {
                self.op_with("Constant", &[], [("value_int", Attribute::Int(value))])
            }
            Expression::Symbol => {
                let (input, axis) = self
                    .axes
                    .get(&dim)
                    .cloned()
                    .ok_or_else(|| error!(Internal, "nothing gives a value to {dim}"))?;
                let shape = self.op("Shape", &[&input]);
                self.element(&shape, axis)?
            }
            Expression::Element(input, index) => {
                let (wide, flat) = (self.cast(&input, DType::I64), self.integers([-1]));
                let vector = self.op("Reshape", &[&wide, &flat]);
                self.element(&vector, index)?
            }
            Expression::Call(function, a, b) => self.call(function, a, b)?,
            Expression::Sum(terms) => {
                let mut sum = self.size(Dim::ZERO)?;
                for (factors, coefficient) in terms {
                    let factors = factors
                        .into_iter()
                        .map(|factor| self.size(factor))
                        .collect::<Result<Vec<_>>>()?;
                    let first = self.size(coefficient.into())?;
                    let product = factors
                        .iter()
                        .fold(first, |product, factor| self.op("Mul", &[&product, factor]));
                    sum = self.op("Add", &[&sum, &product]);
                }
                sum
            }
        };
        self.sizes.insert(dim, name.clone());
        Ok(name)
    }

    fn call(&mut self, function: DimFunction, a: Dim, b: Dim) -> Result<String> {
        let (a, b, zero, one) =
            (self.size(a)?, self.size(b)?, self.size(Dim::ZERO)?, self.size(Dim::ONE)?);
        let mut unless = |x: &str, special: &str, then: &str| {
            let is_special = self.op("Equal", &[x, special]);
            self.op("Where", &[&is_special, then, x])
        };
        Ok(match function {
            DimFunction::Broadcast => unless(&a, &one, &b),
            // A size is divided by zero only where it is zero itself.
            DimFunction::FloorDiv => {
                let divisor = unless(&b, &zero, &one);
                let remainder = self.op("Mod", &[&a, &divisor]);
                let multiple = self.op("Sub", &[&a, &remainder]);
                self.op("Div", &[&multiple, &divisor])
            }
            DimFunction::Product => self.op("Mul", &[&a, &b]),
            DimFunction::Min => self.op("Min", &[&a, &b]),
            DimFunction::Max => self.op("Max", &[&a, &b]),
        })
    }

    /// `dims` as an int64 vector.
    pub(super) fn vector(&mut self, dims: &[Dim]) -> Result<String> {
        if let Some(numbers) = dims.iter().map(|dim| dim.known()).collect::<Option<Vec<_>>>() {
            return whaam_ir::Tensor::new(&numbers, &[numbers.len()])
                .map(|numbers| self.constant(numbers));
        }
        let axis = self.integers([0]);
        let parts = dims
            .iter()
            .map(|&dim| self.size(dim).map(|size| self.op("Unsqueeze", &[&size, &axis])))
            .collect::<Result<Vec<_>>>()?;
        Ok(self.op_with(
            "Concat",
            &parts.iter().map(String::as_str).collect::<Vec<_>>(),
            [("axis", Attribute::Int(0))],
        ))
    }

    pub(super) fn reshape(&mut self, x: &str, shape: &[Dim]) -> Result<String> {
        let shape = self.vector(shape)?;
        Ok(self.op_with("Reshape", &[x, &shape], [("allowzero", Attribute::Int(1))]))
    }
}
