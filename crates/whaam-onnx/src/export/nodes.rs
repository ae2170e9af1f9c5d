//! Picks the standard ops for each core op that is left after `simplify`.

use whaam_ir::{
    Binary, DType, Dim, Graph, Node, Op, Reduction, Result, Span, TensorType, Unary, bail, ensure,
};

use super::windows::Convolution;
use super::writer::{Writer, int, string};

impl Writer {
    /// Writes a node of `graph` on these operands, and returns the names of its outputs.
    pub(super) fn core_node(
        &mut self,
        graph: &Graph,
        node: &Node,
        operands: &[&str],
    ) -> Result<Vec<String>> {
        let types: Vec<_> = node.inputs.iter().map(|&input| graph.ty(input)).collect();
        let result_type = graph.ty(node.outputs[0]);
        let has_container = types.iter().chain([&result_type]).any(|ty| ty.dtype.is_container());
        ensure!(
            !has_container,
            Unsupported,
            "standard ops cannot carry the gradients of sequences, or of shapes that change in a loop or a branch"
        );
        match &node.op {
            Op::If => self.branch(node, operands),
            Op::Loop { .. } | Op::While { .. } => self.repeat(graph, node, operands),
            op => Ok(vec![self.core_op(op, operands, &types, result_type)?]),
        }
    }

    /// Writes an op with one result. `types` are those of the operands.
    fn core_op(
        &mut self,
        op: &Op,
        operands: &[&str],
        types: &[&TensorType],
        result_type: &TensorType,
    ) -> Result<String> {
        Ok(match (op, operands) {
            (Op::Const(tensor), _) => self.constant(tensor.clone()),
            (Op::Dims { values, .. }, _) => {
                let vector = self.vector(values)?;
                self.reshape(&vector, &result_type.shape)?
            }
            (&Op::Iota(len), _) => {
                let start = self.size(Dim::ZERO)?;
                let end = self.size(len)?;
                let step = self.size(Dim::ONE)?;
                self.op("Range", &[&start, &end, &step])
            }
            (Op::Measure(symbols), &[x]) => {
                for (index, &symbol) in symbols.iter().enumerate() {
                    let name = self.element(x, index)?;
                    self.sizes.insert(symbol, name);
                }
                x.into()
            }

            (Op::Unary(Unary::RoundThrough), _) => self.op("Round", operands),
            // These core ops are named after the standard ones.
            (Op::Unary(_) | Op::Composite(_) | Op::MatMul(_), _) => self.op(&op.name(), operands),
            (&Op::Binary(function), _) => self.binary(function, types[0].dtype, operands)?,
            (&Op::Cast(dtype), &[x]) => self.cast(x, dtype),
            (Op::Select, _) => self.op("Where", operands),

            (Op::Reshape(shape), &[x]) => self.reshape(x, shape)?,
            (Op::Permute(axes), &[x]) => self.transpose(x, axes),
            (Op::Broadcast(shape), &[x]) => {
                let shape = self.vector(shape)?;
                self.op("Expand", &[x, &shape])
            }
            (Op::Slice(span), &[x]) => self.slice(x, span)?,
            (&Op::Concat(axis), _) => self.op_with("Concat", operands, vec![int("axis", axis)]),
            (&Op::Gather(axis), &[x, indices]) => self.gather(x, types[0], indices, axis)?,
            (&Op::ScatterAdd(axis), _) => self.scatter(operands, types, axis, Reduction::Sum)?,
            (&Op::Scatter(reduction), _) => self.scatter(operands, types, 0, reduction)?,

            (Op::Reduce(reduction, axes), &[x]) => {
                let axes = self.integers(axes.iter().map(|&axis| axis as i64).collect());
                let is_product = *reduction == Reduction::Product;
                let op_type = if is_product { "ReduceProd".into() } else { op.name() };
                self.op(&op_type, &[x, &axes])
            }
            (Op::SumTo(shape), &[x]) => self.sum_to(x, &types[0].shape, shape)?,
            (&Op::ArgMax(axis), _) => self.op_with("ArgMax", operands, vec![int("axis", axis)]),
            (&Op::TopK { axis, count, largest }, &[x]) => {
                let count = self.vector(&[count])?;
                let attributes = vec![int("axis", axis), int("largest", largest.into())];
                // The core op gives only the indices, which are the standard one's second output.
                self.node("TopK", &[x, &count], attributes, 2).swap_remove(1)
            }
            (&Op::CumSum(axis), &[x]) => {
                let axis = self.size(axis.into())?;
                self.op("CumSum", &[x, &axis])
            }

            (Op::Conv { window, groups }, &[x, weight]) => {
                self.conv(x, weight, &Convolution { window, groups: *groups })?
            }
            (Op::ConvInputGrad { window, groups, shape }, &[dy, weight]) => {
                let conv = Convolution { window, groups: *groups };
                self.conv_input_gradient(dy, weight, &conv, &types[0].shape, shape)?
            }
            (Op::ConvWeightGrad { window, groups }, &[x, dy]) => {
                let conv = Convolution { window, groups: *groups };
                self.conv_weight_gradient(x, dy, &conv, &types[0].shape, &result_type.shape)?
            }
            _ => bail!(Unsupported, "no standard op does what {} does", op.name()),
        })
    }

    fn binary(&mut self, function: Binary, dtype: DType, operands: &[&str]) -> Result<String> {
        Ok(match function {
            Binary::Rem => self.op_with("Mod", operands, vec![int("fmod", 1)]),
            Binary::LessEqual => self.op("LessOrEqual", operands),
            Binary::And | Binary::Or | Binary::Xor if dtype != DType::Bool => {
                self.op(&format!("Bitwise{function:?}"), operands)
            }
            // In this opset only unsigned numbers shift. What whaam shifts are the packed codes of
            // quantised weights, and those are not negative.
            Binary::ShiftLeft | Binary::ShiftRight => {
                let x = self.cast(operands[0], DType::U64);
                let amount = self.cast(operands[1], DType::U64);
                let direction = if function == Binary::ShiftLeft { "LEFT" } else { "RIGHT" };
                let shifted =
                    self.op_with("BitShift", &[&x, &amount], vec![string("direction", direction)]);
                self.cast(&shifted, dtype)
            }
            Binary::Philox => {
                bail!(Unsupported, "standard ops cannot repeat whaam's random numbers")
            }
            // The others are named after the standard ops.
            _ => self.op(&format!("{function:?}"), operands),
        })
    }

    fn slice(&mut self, x: &str, span: &Span) -> Result<String> {
        let start = self.vector(&[span.start])?;
        let end = self.vector(&[span.start + span.len * span.step])?;
        let axis = self.integers(vec![span.axis as i64]);
        let step = self.integers(vec![span.step]);
        Ok(self.op("Slice", &[x, &start, &end, &axis, &step]))
    }

    /// Undoes a broadcast: sums `x`, of the shape `from`, over the axes that `to` has 1 for or lacks.
    fn sum_to(&mut self, x: &str, from: &[Dim], to: &[Dim]) -> Result<String> {
        let mut target = vec![Dim::ONE; from.len() - to.len()];
        target.extend(to);

        let axes_are_known =
            target.iter().zip(from).all(|(to, from)| to == from || to.known().is_some());
        let axes = if axes_are_known {
            let summed = (0..target.len()).filter(|&axis| target[axis] == Dim::ONE);
            self.vector(&summed.map(Dim::from).collect::<Vec<_>>())?
        } else {
            // Whether an axis was stretched shows only when the model runs.
            let lengths = self.vector(&target)?;
            let one = self.size(Dim::ONE)?;
            let flat = self.integers(vec![-1]);
            let is_summed = self.op("Equal", &[&lengths, &one]);
            let positions = self.op("NonZero", &[&is_summed]);
            self.op("Reshape", &[&positions, &flat])
        };
        let sum = self.op_with("ReduceSum", &[x, &axes], vec![int("noop_with_empty_axes", 1)]);
        self.reshape(&sum, to)
    }
}
