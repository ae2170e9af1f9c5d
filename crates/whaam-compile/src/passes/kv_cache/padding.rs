//! Rewrites the nodes of a decoder so that no shape depends on how full its cache is.
//!
//! An axis that grows with the cache gets the length that it has at the capacity. Its first positions
//! are *in use*, and hold what they did before. The others hold anything. Most ops treat each position
//! by itself, and only need new shapes. One that combines or checks positions is made to ignore those
//! that are not in use, and a length that was a number of the plan is now computed in each run.

use whaam_ir::mask::{KEY_AXIS, Mask, QUERY_AXIS};
use whaam_ir::{
    Attention, Combine, Composite, DType, Dim, DimFunction, Error, Expression, Graph, IndexKind,
    Node, Op, Reduction, Result, Shape, Span, Val, element_count, ensure, error,
};

use super::lengths::Lengths;

/// Rewrites one graph. A *shape* here is that of a value of the old graph.
pub(super) struct Padder<'g, 'b> {
    pub graph: &'g Graph,
    pub lengths: Lengths,
    /// The number of tokens in the cache before the run, as an int64 of rank 0.
    pub past_len: Val<'b>,
}

impl<'b> Padder<'_, 'b> {
    /// The outputs of `node` on the padded `inputs`.
    pub fn rewrite(&self, node: &Node, inputs: &[Val<'b>]) -> Result<Vec<Val<'b>>> {
        let builder = self.past_len.builder;
        let input_shape = |position: usize| &self.graph.ty(node.inputs[position]).shape[..];
        let reads_padding = (0..inputs.len()).any(|position| self.any_grows(input_shape(position)));
        if !reads_padding && !self.any_grows(&node.dims()) {
            return Ok(builder.copy(node, inputs));
        }
        let output_shape = &self.graph.ty(node.outputs[0]).shape;

        let output = match &node.op {
            Op::Dims { shape, values } => {
                let mut parts = Vec::new();
                for &value in values {
                    parts.push(self.value_of(value)?.unsqueeze(0));
                }
                let shape: Shape = shape.iter().map(|&len| len.into()).collect();
                builder.concat(&parts, 0).reshape(&shape)
            }
            Op::Iota(len) => builder.iota(self.padded(*len)?),
            Op::Broadcast(shape) => {
                // An axis that grows could be stretched only while it has length 1.
                for (&from, &to) in input_shape(0).iter().rev().zip(shape.iter().rev()) {
                    if from != to && self.lengths.grows(from) {
                        return Err(unsupported_dim(to));
                    }
                }
                inputs[0].broadcast(&self.padded_shape(shape)?)
            }
            Op::Reshape(shape) => self.reshape(inputs[0], input_shape(0), shape)?,
            Op::Slice(span) => self.slice(inputs[0], span)?,
            &Op::Concat(axis) if self.lengths.grows(output_shape[axis]) => {
                let mut joined =
                    builder.filled(inputs[0].dtype(), &self.padded_shape(output_shape)?, 0.0);
                let mut start = Dim::ZERO;
                // Each part overwrites the unused positions of the one before.
                for (position, &part) in inputs.iter().enumerate() {
                    joined = write_at(joined, axis, self.value_of(start)?, part);
                    start = start + input_shape(position)[axis];
                }
                joined
            }
            &Op::Gather(axis) if self.lengths.grows(input_shape(0)[axis]) => {
                // An index beyond the positions in use must still give zeros.
                let is_in_use = inputs[1].less(self.value_of(input_shape(0)[axis])?);
                inputs[0].gather(axis, is_in_use.select(inputs[1], -1.0))
            }
            &Op::CheckIndex { len, kind } => {
                self.check_index(self.fill_unused(inputs[0], input_shape(0), 0.0)?, len, kind)?
            }
            Op::Assert { .. } => {
                let condition = self.fill_unused(inputs[1], input_shape(1), 1.0)?;
                builder.op(node.op.clone(), &[inputs[0], condition])
            }
            Op::SumTo(shape) => {
                self.fill_unused(inputs[0], input_shape(0), 0.0)?.sum_to(&self.padded_shape(shape)?)
            }
            Op::Reduce(Reduction::Sum, axes) => {
                self.fill_unused(inputs[0], input_shape(0), 0.0)?.reduce(Reduction::Sum, axes)
            }
            &Op::Composite(Composite::Attention(form)) if !self.any_grows(input_shape(0)) => {
                return self.attention(form, inputs, input_shape(2)[QUERY_AXIS]);
            }
            // With a soft cap or sinks, attention is spelt out in these two.
            Op::Composite(Composite::Softmax | Composite::GuardedSoftmax) => {
                let scores = self.fill_unused(inputs[0], input_shape(0), f64::NEG_INFINITY)?;
                return Ok(builder.copy(node, &[scores]));
            }
            Op::MatMul(None) if inputs.len() == 2 => {
                let mut operands = inputs.to_vec();
                if input_shape(0).last().is_some_and(|&depth| self.lengths.grows(depth)) {
                    for (position, operand) in operands.iter_mut().enumerate() {
                        *operand = self.fill_unused(*operand, input_shape(position), 0.0)?;
                    }
                }
                return Ok(builder.copy(node, &operands));
            }
            // A running sum reads only the positions before each.
            Op::Permute(_) | Op::Concat(_) | Op::Gather(_) | Op::CumSum(_) | Op::StopGradient => {
                return Ok(builder.copy(node, inputs));
            }
            op if op.is_elementwise() => return Ok(builder.copy(node, inputs)),
            op => {
                let name = op.name();
                return Err(error!(
                    Unsupported,
                    "the KV cache cannot be kept in place, because {name} depends on its length"
                ));
            }
        };
        Ok(vec![output])
    }

    pub fn any_grows(&self, dims: &[Dim]) -> bool {
        dims.iter().any(|&dim| self.lengths.grows(dim))
    }

    fn padded(&self, dim: Dim) -> Result<Dim> {
        padded(self.lengths, dim)
    }

    fn padded_shape(&self, shape: &[Dim]) -> Result<Shape> {
        padded_shape(self.lengths, shape)
    }

    /// What `dim` is in this run, as an int64 of rank 0.
    fn value_of(&self, dim: Dim) -> Result<Val<'b>> {
        let builder = self.past_len.builder;
        if !self.lengths.grows(dim) {
            return Ok(builder.dim_value(dim));
        }
        match dim.expression() {
            Expression::Symbol => Ok(self.past_len),
            Expression::Call(DimFunction::Min, left, right) => {
                Ok(self.value_of(left)?.min(self.value_of(right)?))
            }
            Expression::Call(DimFunction::Max, left, right) => {
                Ok(self.value_of(left)?.max(self.value_of(right)?))
            }
            Expression::Sum(products) => {
                let mut sum = builder.scalar(DType::I64, 0.0);
                for (factors, coefficient) in products {
                    let mut product = builder.dim_value(coefficient.into());
                    for factor in factors {
                        product = product * self.value_of(factor)?;
                    }
                    sum = sum + product;
                }
                Ok(sum)
            }
            _ => Err(unsupported_dim(dim)),
        }
    }

    /// `x` with `fill` in each position that is not in use.
    fn fill_unused(&self, mut x: Val<'b>, shape: &[Dim], fill: f64) -> Result<Val<'b>> {
        for (axis, &dim) in shape.iter().enumerate() {
            if self.lengths.grows(dim) {
                x = x.builder.positions(&x.shape(), axis).less(self.value_of(dim)?).select(x, fill);
            }
        }
        Ok(x)
    }

    fn reshape(&self, x: Val<'b>, from: &[Dim], to: &[Dim]) -> Result<Val<'b>> {
        let padded_to = self.padded_shape(to)?;
        if self.growing_axes(from) == self.growing_axes(to) {
            return Ok(x.reshape(&padded_to));
        }

        // An axis that grows is joined with others or split, as when a mask is flattened to be indexed.
        // The gaps then lie elsewhere, so each element is fetched by its place in the unpadded order.
        let builder = x.builder;
        let mut place = builder.scalar(DType::I64, 0.0);
        for (axis, &dim) in to.iter().enumerate() {
            place = place * self.value_of(dim)? + builder.positions(&padded_to, axis);
        }
        let mut index = builder.scalar(DType::I64, 0.0);
        let mut stride = Dim::ONE;
        for &dim in from.iter().rev() {
            // An axis may be empty, and then no element is in use.
            let len = self.value_of(dim)?.max(1.0);
            let outer = place / len;
            index = index + (place - outer * len) * builder.dim_value(stride);
            place = outer;
            stride = stride * self.padded(dim)?;
        }
        Ok(x.ravel().gather(0, index.broadcast(&padded_to)))
    }

    /// The length of each axis that grows, and then the distance between its positions.
    fn growing_axes(&self, shape: &[Dim]) -> Vec<[Dim; 2]> {
        let growing = (0..shape.len()).filter(|&axis| self.lengths.grows(shape[axis]));
        growing.map(|axis| [shape[axis], element_count(&shape[axis + 1..])]).collect()
    }

    fn slice(&self, x: Val<'b>, span: &Span) -> Result<Val<'b>> {
        let len = self.padded(span.len)?;
        if !self.lengths.grows(span.start) {
            return Ok(x.slice(Span { len, ..*span }));
        }
        let steps = x.builder.iota(len) * x.builder.dim_value(span.step.into());
        Ok(x.gather(span.axis, steps + self.value_of(span.start)?))
    }

    fn check_index(&self, indices: Val<'b>, len: Dim, kind: IndexKind) -> Result<Val<'b>> {
        if !self.lengths.grows(len) {
            return Ok(indices.apply(Op::CheckIndex { len, kind }));
        }
        ensure!(
            kind != IndexKind::Label,
            Unsupported,
            "the number of classes grows with the KV cache"
        );
        let len = self.value_of(len)?;
        let mut resolved = indices;
        if kind == IndexKind::Position {
            resolved = indices.less(0.0).select(indices + len, indices);
        }
        Ok(resolved.provided(resolved.is_within(len), "an index is beyond the tokens so far"))
    }

    /// An attention in which the keys that are not in use get no weight.
    fn attention(&self, form: Attention, inputs: &[Val<'b>], keys: Dim) -> Result<Vec<Val<'b>>> {
        let builder = self.past_len.builder;
        let mask = form.mask(inputs);
        let is_in_use = builder.iota(mask.bias.dim(KEY_AXIS)).less(self.value_of(keys)?);
        let where_in_use = |operand: Val<'b>, fill: f64| {
            // What the operand repeats, as for each head, is not written out.
            let mut source = operand;
            while let Some((Op::Broadcast(_), operands)) = source.definition() {
                source = operands[0];
            }
            is_in_use.select(source, fill).broadcast(&operand.shape())
        };
        let mask = Mask {
            bias: where_in_use(mask.bias, f64::NEG_INFINITY),
            keep: mask.keep.map(|keep| where_in_use(keep, 0.0)),
            ..mask
        };
        let mut operands = inputs.to_vec();
        operands.truncate(inputs.len() - mask.operands().len());
        operands.extend(mask.operands());
        Ok(builder.node(Composite::Attention(form).into(), &operands, Vec::new()))
    }
}

/// `whole` with `part` written along `axis`, from the position `start` on.
pub(super) fn write_at<'b>(whole: Val<'b>, axis: usize, start: Val<'b>, part: Val<'b>) -> Val<'b> {
    let update = Op::DynamicUpdate { axes: vec![axis], combine: Combine::Replace, overlaps: true };
    whole.builder.op(update, &[whole, start.unsqueeze(0), part])
}

fn padded(lengths: Lengths, dim: Dim) -> Result<Dim> {
    if !lengths.grows(dim) {
        return Ok(dim);
    }
    lengths.at_capacity(dim).ok_or_else(|| unsupported_dim(dim))
}

/// `shape` with each axis that grows at its full length.
pub(super) fn padded_shape(lengths: Lengths, shape: &[Dim]) -> Result<Shape> {
    shape.iter().map(|&dim| padded(lengths, dim)).collect()
}

fn unsupported_dim(dim: Dim) -> Error {
    error!(
        Unsupported,
        "the KV cache cannot be kept in place, because the length {dim} does not grow evenly with it. \
         The capacity may be more than the model's context"
    )
}
