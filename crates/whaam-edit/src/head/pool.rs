//! Pools the features of a sequence or an image into one vector for each example.
//!
//! These nodes are exported with the model, so they are written in the model's own opset.

use std::str::FromStr;

use whaam_ir::{DType, Error, Result, Tensor, bail, ensure};
use whaam_onnx::{Attribute, dtype_code};

use crate::{Editor, Head};

/// How a sequence becomes one vector.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pool {
    /// The mean of the positions that the mask keeps, or of all pixels.
    #[default]
    Mean,
    /// The first position.
    First,
    /// The last position that the mask keeps.
    Last,
}

impl FromStr for Pool {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "mean" => Ok(Self::Mean),
            "first" => Ok(Self::First),
            "last" => Ok(Self::Last),
            _ => bail!(Options, "there is no pooling '{name}'; expected mean, first or last"),
        }
    }
}

impl Editor {
    /// Pools the features of `head`, and returns the name of the result, of `[batch, width]`.
    pub(super) fn pool(&mut self, head: &Head<'_>) -> Result<String> {
        let Head { features, ty, pool, mask, .. } = *head;
        match (ty.rank(), pool, mask) {
            (2, ..) => Ok(features.into()),
            (3, Pool::First, _) => self.position(features, 0),
            (3, Pool::Last, None) => self.position(features, -1),
            (3, Pool::Mean, None) => self.reduce_mean(features, &[1]),
            (3, Pool::Mean | Pool::Last, Some(mask)) => {
                let weights = self.position_weights(mask, pool)?;
                let weights = self.unsqueeze(&weights, 2)?;
                let weights = self.cast(&weights, ty.dtype);
                let weighted = self.op("Mul", &[features, &weights], Vec::new());
                self.reduce_sum(&weighted, 1)
            }
            (rank @ 4.., Pool::Mean, _) => {
                let pixel_axes: Vec<_> = (2..rank as i64).collect();
                self.reduce_mean(features, &pixel_axes)
            }
            _ => bail!(
                Options,
                "'{features}' is {ty}; expected [batch, width], [batch, sequence, width], or for the mean [batch, channels, height, width]"
            ),
        }
    }

    /// One position of each sequence. A negative `index` counts from the end.
    fn position(&mut self, sequences: &str, index: i64) -> Result<String> {
        let index = self.constant(Tensor::new(&[index], &[])?);
        Ok(self.op("Gather", &[sequences, &index], vec![("axis", Attribute::Int(1))]))
    }

    /// How much each position counts, as `[batch, sequence]`. Each row adds up to 1, unless the mask
    /// keeps nothing of it.
    fn position_weights(&mut self, mask: &str, pool: Pool) -> Result<String> {
        let mask = self.cast(mask, DType::F32);
        let count = self.reduce_sum(&mask, 1)?;
        let count = self.unsqueeze(&count, 1)?;
        if pool == Pool::Mean {
            let one = self.constant(Tensor::new(&[1.0_f32], &[])?);
            let divisor = self.op("Max", &[&count, &one], Vec::new());
            return Ok(self.op("Div", &[&mask, &divisor], Vec::new()));
        }

        // The last kept position is the kept one at which the running count reaches the total.
        // That holds whichever side is padded.
        let has_cum_sum = self.document.opset() >= Some(11);
        ensure!(has_cum_sum, Unsupported, "pooling the last of a mask needs opset 11");
        let axis = self.constant(Tensor::new(&[1_i64], &[])?);
        let running_count = self.op("CumSum", &[&mask, &axis], Vec::new());
        let has_seen_all = self.op("Equal", &[&running_count, &count], Vec::new());
        let has_seen_all = self.cast(&has_seen_all, DType::F32);
        Ok(self.op("Mul", &[&has_seen_all, &mask], Vec::new()))
    }

    fn cast(&mut self, input: &str, dtype: DType) -> String {
        let code = dtype_code(dtype).unwrap_or(0);
        self.op("Cast", &[input], vec![("to", Attribute::Int(code.into()))])
    }

    fn unsqueeze(&mut self, input: &str, axis: i64) -> Result<String> {
        self.op_with_axes("Unsqueeze", input, &[axis], Vec::new())
    }

    fn reduce_sum(&mut self, input: &str, axis: i64) -> Result<String> {
        self.op_with_axes("ReduceSum", input, &[axis], vec![("keepdims", Attribute::Int(0))])
    }

    fn reduce_mean(&mut self, input: &str, axes: &[i64]) -> Result<String> {
        self.op_with_axes("ReduceMean", input, axes, vec![("keepdims", Attribute::Int(0))])
    }

    /// Adds an op whose axes are an attribute in older opsets, and an input in newer ones.
    fn op_with_axes(
        &mut self,
        op_type: &str,
        input: &str,
        axes: &[i64],
        mut attributes: Vec<(&str, Attribute)>,
    ) -> Result<String> {
        let input_since = if op_type == "ReduceMean" { 18 } else { 13 };
        if self.document.opset().is_some_and(|opset| opset < input_since) {
            attributes.push(("axes", Attribute::Ints(axes.into())));
            return Ok(self.op(op_type, &[input], attributes));
        }
        let axes = self.constant(Tensor::new(axes, &[axes.len()])?);
        Ok(self.op(op_type, &[input, &axes], attributes))
    }
}
