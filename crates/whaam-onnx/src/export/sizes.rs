//! Writes symbolic dimensions as the ops that compute them.
//!
//! A core op holds its sizes as formulas, such as `2 * batch`. A standard op takes them as int64
//! tensors, so that one becomes a Shape of the input that has the axis `batch`, a Gather and a Mul.

use whaam_ir::{DType, Dim, DimFunction, Expression, Result, Tensor, bail};

use super::writer::{InputAxis, Writer, int};
use crate::Attribute;

impl Writer {
    /// A constant int64 vector.
    pub(super) fn integers(&mut self, values: Vec<i64>) -> String {
        self.op_with("Constant", &[], vec![Attribute::Ints(values).named("value_ints")])
    }

    /// One element of a vector, as a scalar.
    pub(super) fn element(&mut self, vector: &str, index: usize) -> Result<String> {
        let index = self.size(index.into())?;
        Ok(self.op("Gather", &[vector, &index]))
    }

    /// `dim` as an int64 scalar. Each is computed only once.
    pub(super) fn size(&mut self, dim: Dim) -> Result<String> {
        if let Some(name) = self.sizes.get(&dim) {
            return Ok(name.clone());
        }
        let name = self.new_size(dim)?;
        self.sizes.insert(dim, name.clone());
        Ok(name)
    }

    /// `dims` as an int64 vector.
    pub(super) fn vector(&mut self, dims: &[Dim]) -> Result<String> {
        let numbers: Option<Vec<_>> = dims.iter().map(|dim| dim.known()).collect();
        if let Some(numbers) = numbers {
            return Ok(self.constant(Tensor::new(&numbers, &[numbers.len()])?));
        }

        let first_axis = self.integers(vec![0]);
        let mut parts = Vec::new();
        for &dim in dims {
            let size = self.size(dim)?;
            parts.push(self.op("Unsqueeze", &[&size, &first_axis]));
        }
        let parts: Vec<_> = parts.iter().map(String::as_str).collect();
        Ok(self.op_with("Concat", &parts, vec![int("axis", 0)]))
    }

    pub(super) fn reshape(&mut self, x: &str, shape: &[Dim]) -> Result<String> {
        let shape = self.vector(shape)?;
        // Without `allowzero`, a length of 0 would mean to keep the input's.
        Ok(self.op_with("Reshape", &[x, &shape], vec![int("allowzero", 1)]))
    }

    fn new_size(&mut self, dim: Dim) -> Result<String> {
        match dim.expression() {
            Expression::Known(value) => {
                Ok(self.op_with("Constant", &[], vec![Attribute::Int(value).named("value_int")]))
            }
            Expression::Symbol => {
                let Some(InputAxis { input, axis }) = self.symbols.get(&dim).cloned() else {
                    bail!(Internal, "nothing gives a value to {dim}");
                };
                let shape = self.op("Shape", &[&input]);
                self.element(&shape, axis)
            }
            Expression::Element(input, index) => {
                let integers = self.cast(&input, DType::I64);
                let flat = self.integers(vec![-1]);
                let vector = self.op("Reshape", &[&integers, &flat]);
                self.element(&vector, index)
            }
            Expression::Call(function, left, right) => self.size_function(function, left, right),
            Expression::Sum(terms) => {
                let mut sum = self.size(Dim::ZERO)?;
                for (factors, coefficient) in terms {
                    let term = self.size_product(coefficient, &factors)?;
                    sum = self.op("Add", &[&sum, &term]);
                }
                Ok(sum)
            }
        }
    }

    fn size_product(&mut self, coefficient: i64, factors: &[Dim]) -> Result<String> {
        let mut sizes = Vec::new();
        for &factor in factors {
            sizes.push(self.size(factor)?);
        }
        let mut product = self.size(coefficient.into())?;
        for size in sizes {
            product = self.op("Mul", &[&product, &size]);
        }
        Ok(product)
    }

    fn size_function(&mut self, function: DimFunction, left: Dim, right: Dim) -> Result<String> {
        let left = self.size(left)?;
        let right = self.size(right)?;
        let zero = self.size(Dim::ZERO)?;
        let one = self.size(Dim::ONE)?;
        Ok(match function {
            DimFunction::Broadcast => self.replace_value(&left, &one, &right),
            DimFunction::FloorDiv => {
                // A size is divided by zero only where it is zero itself.
                let divisor = self.replace_value(&right, &zero, &one);
                // Div rounds towards zero, so the remainder is taken off first.
                let remainder = self.op("Mod", &[&left, &divisor]);
                let multiple = self.op("Sub", &[&left, &remainder]);
                self.op("Div", &[&multiple, &divisor])
            }
            DimFunction::Product => self.op("Mul", &[&left, &right]),
            DimFunction::Min => self.op("Min", &[&left, &right]),
            DimFunction::Max => self.op("Max", &[&left, &right]),
        })
    }

    /// `new` where `x` equals `old`, and else `x`.
    fn replace_value(&mut self, x: &str, old: &str, new: &str) -> String {
        let is_old = self.op("Equal", &[x, old]);
        self.op("Where", &[&is_old, new, x])
    }
}
