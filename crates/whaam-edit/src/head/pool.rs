//! Pools the features of a sequence or an image into one vector for each example.
//!
//! These nodes are exported with the model, so they are written in the model's own opset.

use std::collections::BTreeMap;
use std::str::FromStr;

use whaam_ir::{DType, Error, Result, Tensor, bail, ensure};
use whaam_onnx::proto::text;
use whaam_onnx::{Attribute, Document, dtype_code};

use crate::{Editor, Head};

/// How a sequence becomes one vector.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pool {
    /// The mean of the positions that the mask keeps, or of all pixels.
    #[default]
    Mean,
    /// The first position that the mask keeps.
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

/// What the names of the nodes that pick the first position of a mask start with.
const FIRST_KEPT: &str = "added/first_kept";

/// How many nodes of each op `document` has, as a checkpoint's fingerprint counts them.
///
/// Checkpoints and adapters exist whose heads took position 0 with a Constant and a Gather, whatever
/// the mask said. So that they still open, the nodes that do this job now count as those two.
pub fn fingerprinted_ops(document: &Document) -> BTreeMap<&str, usize> {
    let mut counts = BTreeMap::new();
    for node in &document.graph().node {
        if !text(&node.name).starts_with(FIRST_KEPT) {
            *counts.entry(text(&node.op_type)).or_default() += 1;
        } else if node.is("Hardmax") {
            *counts.entry("Constant").or_default() += 1;
            *counts.entry("Gather").or_default() += 1;
        }
    }
    counts
}

impl Editor {
    /// Pools the features of `head`, and returns the name of the result, of `[batch, width]`.
    pub(super) fn pool(&mut self, head: &Head<'_>, pool: Pool) -> Result<String> {
        let Head { features, ty, mask, channel_axis, .. } = *head;
        let position_axes = (1..ty.rank()).filter(|&axis| axis != channel_axis);
        let position_axes: Vec<_> = position_axes.map(|axis| axis as i64).collect();
        match (&position_axes[..], pool, mask) {
            ([], ..) if ty.rank() == 2 => Ok(features.into()),
            (&[axis], Pool::First, None) => self.position(features, axis, 0),
            (&[axis], Pool::Last, None) => self.position(features, axis, -1),
            (&[axis], Pool::First, Some(mask)) => self.first_kept(head, axis, mask),
            (&[axis], Pool::Mean | Pool::Last, Some(mask)) => {
                let weights = self.position_weights(mask, pool)?;
                let weights = self.unsqueeze(&weights, channel_axis as i64)?;
                let weights = self.cast(&weights, ty.dtype);
                let weighted = self.op("Mul", &[features, &weights], Vec::new());
                self.reduce_sum(&weighted, axis)
            }
            ([_, ..], Pool::Mean, _) => self.reduce_mean(features, &position_axes),
            _ => bail!(
                Options,
                "'{features}' is {ty}; expected [batch, width], [batch, sequence, width], or for the mean [batch, channels, height, width]"
            ),
        }
    }

    /// One position along `axis` of each sequence. A negative `index` counts from the end.
    fn position(&mut self, sequences: &str, axis: i64, index: i64) -> Result<String> {
        let index = self.constant(Tensor::new(&[index], &[])?);
        Ok(self.op("Gather", &[sequences, &index], vec![("axis", Attribute::Int(axis))]))
    }

    /// The first position along `axis` that `mask` keeps, whichever side is padded.
    fn first_kept(&mut self, head: &Head<'_>, axis: i64, mask: &str) -> Result<String> {
        let first_new_node = self.document.graph().node.len();

        // Hardmax marks the first of a row's largest numbers.
        let mask = self.cast(mask, DType::F32);
        let is_first = self.op("Hardmax", &[&mask], vec![("axis", Attribute::Int(1))]);
        let is_first = self.unsqueeze(&is_first, head.channel_axis as i64)?;
        // Unlike a product, Where is not spoilt by a NaN in the padding. It came with opset 9.
        let picked = if self.document.opset().is_none_or(|opset| opset >= 9) {
            let is_first = self.cast(&is_first, DType::Bool);
            let zero = self.constant(Tensor::zeros(head.ty.dtype, &[])?);
            self.op("Where", &[&is_first, head.features, &zero], Vec::new())
        } else {
            let weights = self.cast(&is_first, head.ty.dtype);
            self.op("Mul", &[head.features, &weights], Vec::new())
        };
        let pooled = self.reduce_sum(&picked, axis)?;

        for node in &mut self.document.graph_mut().node[first_new_node..] {
            node.name = Some(format!("{FIRST_KEPT}/{}", node.result()));
        }
        Ok(pooled)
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
