//! Writes each core op that is left after simplifying.

use whaam_ir::{
    Binary, DType, Dim, Graph, Node, Op, Reduction, Result, Tensor, TensorType, Unary, bail,
    element_count, ensure,
};

use super::Writer;
use crate::Attribute;

fn int(name: &'static str, value: usize) -> (&'static str, Attribute) {
    (name, Attribute::Int(value as i64))
}

impl Writer {
    /// Returns the names of the node's outputs.
    pub(super) fn write(
        &mut self,
        graph: &Graph,
        node: &Node,
        inputs: &[String],
    ) -> Result<Vec<String>> {
        let (ty, types): (_, Vec<_>) =
            (graph.ty(node.outputs[0]), node.inputs.iter().map(|&input| graph.ty(input)).collect());
        let is_listed = types.iter().copied().chain([ty]).any(|own| own.dtype.is_container());
        ensure!(
            !is_listed,
            Unsupported,
            "standard ops cannot carry the gradients of sequences, or of shapes that change in a loop or a branch"
        );
        let names: Vec<_> = inputs.iter().map(String::as_str).collect();
        Ok(vec![match (&node.op, &names[..]) {
            (Op::If, _) => return self.branch(node, inputs),
            (Op::Loop { .. } | Op::While { .. }, _) => return self.repeat(graph, node, inputs),
            (Op::Const(tensor), _) => self.constant(tensor.clone()),
            (Op::Dims { values, .. }, _) => {
                self.vector(values).and_then(|vector| self.reshape(&vector, &ty.shape))?
            }
            (&Op::Iota(len), _) => {
                let [start, end, step] =
                    [self.size(Dim::ZERO)?, self.size(len)?, self.size(Dim::ONE)?];
                self.op("Range", &[&start, &end, &step])
            }
            (Op::Measure(symbols), &[x]) => {
                for (index, &symbol) in symbols.iter().enumerate() {
                    let name = self.element(x, index)?;
                    self.sizes.insert(symbol, name);
                }
                x.into()
            }
            (Op::Unary(Unary::RoundThrough), _) => self.op("Round", &names),
            (Op::Unary(_) | Op::Composite(_) | Op::MatMul(_), _) => {
                self.op(&node.op.name(), &names)
            }
            (&Op::Binary(function), _) => self.binary(function, types[0].dtype, &names)?,
            (&Op::Cast(dtype), &[x]) => self.cast(x, dtype),
            (Op::Select, _) => self.op("Where", &names),
            (Op::Reshape(shape), &[x]) => self.reshape(x, shape)?,
            (Op::Permute(axes), _) => self.transpose(names[0], axes.iter().copied()),
            (Op::Broadcast(shape), &[x]) => {
                self.vector(shape).map(|shape| self.op("Expand", &[x, &shape]))?
            }
            (Op::Slice(span), &[x]) => {
                let (start, end) = (
                    self.vector(&[span.start])?,
                    self.vector(&[span.start + span.len * span.step])?,
                );
                let (axis, step) = (self.integers([span.axis as i64]), self.integers([span.step]));
                self.op("Slice", &[x, &start, &end, &axis, &step])
            }
            (&Op::Concat(axis), _) => self.op_with("Concat", &names, [int("axis", axis)]),
            (&Op::Gather(axis), &[x, indices]) => self.gather((x, types[0]), indices, axis)?,
            (&Op::ScatterAdd(axis), _) => self.scatter(&names, &types, axis, "add")?,
            (&Op::Scatter(reduction), _) => {
                self.scatter(&names, &types, 0, ["add", "max", "min", "mul"][reduction as usize])?
            }
            (Op::Reduce(reduction, axes), &[x]) => {
                let axes = self.integers(axes.iter().map(|&axis| axis as i64));
                self.op(
                    &if *reduction == Reduction::Product {
                        "ReduceProd".into()
                    } else {
                        node.op.name()
                    },
                    &[x, &axes],
                )
            }
            (Op::SumTo(shape), &[x]) => self.sum_to(x, &types[0].shape, shape)?,
            (&Op::ArgMax(axis), _) => self.op_with("ArgMax", &names, [int("axis", axis)]),
            (&Op::TopK { axis, count, largest }, &[x]) => {
                let (count, attributes) =
                    (self.vector(&[count])?, [int("axis", axis), int("largest", largest.into())]);
                self.node(
                    "TopK",
                    &[x, &count],
                    attributes.map(|(name, value)| value.named(name)).into(),
                    2,
                )
                .swap_remove(1)
            }
            (&Op::CumSum(axis), &[x]) => {
                self.size(axis.into()).map(|axis| self.op("CumSum", &[x, &axis]))?
            }
            (Op::Conv { window, groups }, &[x, w]) => self.conv([x, w], window, *groups)?,
            (Op::ConvInputGrad { window, groups, shape }, &[dy, w]) => {
                self.input_gradient([dy, w], window, *groups, [&types[0].shape, shape])?
            }
            (Op::ConvWeightGrad { window, groups }, &[x, dy]) => {
                self.weight_gradient([x, dy], window, *groups, [&types[0].shape, &ty.shape])?
            }
            (op, _) => bail!(Unsupported, "no standard op does what {} does", op.name()),
        }])
    }

    pub(super) fn transpose(&mut self, x: &str, axes: impl IntoIterator<Item = usize>) -> String {
        self.op_with(
            "Transpose",
            &[x],
            [("perm", Attribute::Ints(axes.into_iter().map(|axis| axis as i64).collect()))],
        )
    }

    fn binary(&mut self, function: Binary, dtype: DType, names: &[&str]) -> Result<String> {
        Ok(match function {
            Binary::Rem => self.op_with("Mod", names, [int("fmod", 1)]),
            Binary::LessEqual => self.op("LessOrEqual", names),
            Binary::And | Binary::Or | Binary::Xor if dtype != DType::Bool => {
                self.op(&format!("Bitwise{function:?}"), names)
            }
            // Only unsigned numbers shift in this opset, and the codes that are unpacked are not negative.
            Binary::ShiftLeft | Binary::ShiftRight => {
                let [x, amount] = [0, 1].map(|at| self.cast(names[at], DType::U64));
                let direction = if function == Binary::ShiftLeft { "LEFT" } else { "RIGHT" };
                let shifted = self.op_with(
                    "BitShift",
                    &[&x, &amount],
                    [("direction", Attribute::Text(direction.into()))],
                );
                self.cast(&shifted, dtype)
            }
            Binary::Philox => {
                bail!(Unsupported, "standard ops cannot repeat whaam's random numbers")
            }
            _ => self.op(&format!("{function:?}"), names),
        })
    }

    /// `x` with one more layer of zeros at the end of `axis`, and `indices` with that in place of any
    /// that are outside.
    fn with_spare_layer(
        &mut self,
        (x, ty): (&str, &TensorType),
        indices: &str,
        axis: usize,
    ) -> Result<[String; 2]> {
        let (mut layer, len, zero) =
            (ty.shape.clone(), self.size(ty.shape[axis])?, self.size(Dim::ZERO)?);
        layer[axis] = Dim::ONE;
        let (blank, layer) = (self.constant(Tensor::zeros(ty.dtype, &[])?), self.vector(&layer)?);
        let (layer, is_before, capped) = (
            self.op("Expand", &[&blank, &layer]),
            self.op("Less", &[indices, &zero]),
            self.op("Min", &[indices, &len]),
        );
        Ok([
            self.op_with("Concat", &[x, &layer], [int("axis", axis)]),
            self.op("Where", &[&is_before, &len, &capped]),
        ])
    }

    fn gather(&mut self, x: (&str, &TensorType), indices: &str, axis: usize) -> Result<String> {
        let [x, indices] = self.with_spare_layer(x, indices, axis)?;
        Ok(self.op_with("Gather", &[&x, &indices], [int("axis", axis)]))
    }

    fn scatter(
        &mut self,
        names: &[&str],
        types: &[&TensorType],
        axis: usize,
        reduction: &str,
    ) -> Result<String> {
        let (shape, count) = (&types[0].shape, element_count(&types[1].shape));
        let [x, indices] = self.with_spare_layer((names[0], types[0]), names[1], axis)?;
        let (mut rows, mut column) = (shape.clone(), vec![Dim::ONE; shape.len()]);
        (rows[axis], column[axis]) = (count, count);
        let (updates, indices, rows) =
            (self.reshape(names[2], &rows)?, self.reshape(&indices, &column)?, self.vector(&rows)?);
        let indices = self.op("Expand", &[&indices, &rows]);
        let y = self.op_with(
            "ScatterElements",
            &[&x, &indices, &updates],
            [int("axis", axis), ("reduction", Attribute::Text(reduction.into()))],
        );
        let (start, end, axis) =
            (self.integers([0]), self.integers([-1]), self.integers([axis as i64]));
        Ok(self.op("Slice", &[&y, &start, &end, &axis]))
    }

    fn sum_to(&mut self, x: &str, from: &[Dim], to: &[Dim]) -> Result<String> {
        let target = [&vec![Dim::ONE; from.len() - to.len()], to].concat();
        let axes =
            match target.iter().zip(from).all(|(to, from)| to == from || to.known().is_some()) {
                true => self.vector(
                    &(0..from.len())
                        .filter(|&axis| target[axis] == Dim::ONE)
                        .map(Dim::from)
                        .collect::<Vec<_>>(),
                )?,
                // Whether an axis was stretched shows only when the model runs.
                false => {
                    let (target, one, flat) =
                        (self.vector(&target)?, self.size(Dim::ONE)?, self.integers([-1]));
                    let is_single = self.op("Equal", &[&target, &one]);
                    let axes = self.op("NonZero", &[&is_single]);
                    self.op("Reshape", &[&axes, &flat])
                }
            };
        let sum = self.op_with("ReduceSum", &[x, &axes], [int("noop_with_empty_axes", 1)]);
        self.reshape(&sum, to)
    }

    fn typed(&mut self, region: &Graph, inputs: &[String]) -> Result<Vec<(String, TensorType)>> {
        Ok(self
            .graph(region, inputs)?
            .into_iter()
            .zip(region.outputs.iter().map(|&output| region.ty(output).clone()))
            .collect())
    }

    fn branch(&mut self, node: &Node, inputs: &[String]) -> Result<Vec<String>> {
        let branch = |(region, name): (&whaam_ir::Region, _)| {
            Ok(self.subgraph(&[], |writer, _| writer.typed(region, &inputs[1..]))?.named(name))
        };
        let branches = node
            .regions
            .iter()
            .zip(["then_branch", "else_branch"])
            .map(branch)
            .collect::<Result<_>>()?;
        Ok(self.node("If", &[&inputs[0]], branches, node.outputs.len()))
    }

    /// The body also stacks its iterations' numbers, which is how a While is counted.
    fn repeat(&mut self, graph: &Graph, node: &Node, inputs: &[String]) -> Result<Vec<String>> {
        let (Op::Loop { count, carried } | Op::While { count, carried }) = node.op else {
            bail!(Internal, "expected a loop")
        };
        let (stops, region) = (matches!(node.op, Op::While { .. }), &node.regions[0]);
        let [number, truth] = [DType::I64, DType::Bool].map(|dtype| TensorType::new(dtype, []));
        let types: Vec<_> = [number.clone(), truth.clone()]
            .into_iter()
            .chain(region.inputs[1..=carried].iter().map(|&input| region.ty(input).clone()))
            .collect();
        let body = self.subgraph(&types, |writer, own| {
            let outputs =
                writer.typed(region, &[&own[..1], &own[2..], &inputs[carried..]].concat())?;
            let go = if stops { outputs[0].clone() } else { (own[1].clone(), truth) };
            Ok([vec![go], outputs, vec![(own[0].clone(), number)]].concat())
        })?;
        let first = if stops {
            [String::new(), inputs[0].clone()]
        } else {
            [self.size(count)?, self.constant(Tensor::new(&[true], &[])?)]
        };
        let operands: Vec<_> = first.iter().chain(&inputs[..carried]).map(String::as_str).collect();
        let mut outputs =
            self.node("Loop", &operands, vec![body.named("body")], node.outputs.len() + 1);
        if let Some(numbers) = outputs.pop().filter(|_| stops) {
            let name = self.op("Size", &[&numbers]);
            self.sizes.insert(count, name);
        }
        // Without an iteration, a runtime cannot know the shape of a layer.
        for (name, &output) in outputs.iter_mut().zip(&node.outputs).skip(carried) {
            *name = self.reshape(name, &graph.ty(output).shape)?;
        }
        Ok(outputs)
    }
}
