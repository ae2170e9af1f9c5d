//! Writes the core ops that have subgraphs, as ONNX's If and Loop.
//!
//! A core region gets all that it reads as inputs. An ONNX subgraph reads the tensors around it by
//! name instead, so those inputs are bound to the outer names.

use whaam_ir::{DType, Graph, Node, Op, Result, Tensor, TensorType, bail};

use super::writer::{Typed, Writer};

impl Writer {
    /// Writes an If. Its operands are the condition, and then what the branches read.
    pub(super) fn branch(&mut self, node: &Node, operands: &[&str]) -> Result<Vec<String>> {
        let mut branches = Vec::new();
        for (region, name) in node.regions.iter().zip(["then_branch", "else_branch"]) {
            let branch = self.subgraph(&[], |writer, _| writer.region(region, &operands[1..]))?;
            branches.push(branch.named(name));
        }
        Ok(self.node("If", &operands[..1], branches, node.outputs.len()))
    }

    /// Writes a Loop or a While of `graph`. Its operands are the first values of the `carried`
    /// tensors, and then what the body reads. A While's first carried tensor is its condition.
    pub(super) fn repeat(
        &mut self,
        graph: &Graph,
        node: &Node,
        operands: &[&str],
    ) -> Result<Vec<String>> {
        let (Op::Loop { count, carried } | Op::While { count, carried }) = node.op else {
            bail!(Internal, "expected a loop")
        };
        let is_while = matches!(node.op, Op::While { .. });
        let region = &node.regions[0];
        let (initial, captured) = operands.split_at(carried);

        // ONNX's body takes the iteration's number, the condition and the carried tensors.
        let number_type = TensorType::new(DType::I64, []);
        let condition_type = TensorType::new(DType::Bool, []);
        let mut input_types = vec![number_type.clone(), condition_type.clone()];
        for &input in &region.inputs[1..=carried] {
            input_types.push(region.ty(input).clone());
        }
        let body = self.subgraph(&input_types, |writer, inputs| {
            let number = Typed { name: inputs[0].clone(), ty: number_type };
            let condition = Typed { name: inputs[1].clone(), ty: condition_type };

            let mut arguments = vec![number.name.as_str()];
            arguments.extend(inputs[2..].iter().map(String::as_str));
            arguments.extend(captured);
            let results = writer.region(region, &arguments)?;

            let mut outputs = vec![if is_while { results[0].clone() } else { condition }];
            outputs.extend(results);
            // The iterations' numbers are stacked too, which is how a While is counted.
            outputs.push(number);
            Ok(outputs)
        })?;

        // ONNX's Loop takes a limit, which may be left out, and the first condition.
        let limit = if is_while { String::new() } else { self.size(count)? };
        let condition =
            if is_while { initial[0].into() } else { self.constant(Tensor::new(&[true], &[])?) };
        let inputs = [&[limit.as_str(), condition.as_str()], initial].concat();
        let output_count = node.outputs.len();
        let mut outputs = self.node("Loop", &inputs, vec![body.named("body")], output_count + 1);

        let numbers = outputs.remove(output_count);
        if is_while {
            let iterations = self.op("Size", &[&numbers]);
            self.sizes.insert(count, iterations);
        }
        // After no iteration, a runtime cannot know the shape of a stacked output.
        for (name, &output) in outputs.iter_mut().zip(&node.outputs).skip(carried) {
            *name = self.reshape(name, &graph.ty(output).shape)?;
        }
        Ok(outputs)
    }

    /// Writes the nodes of `region` on these arguments, and returns its outputs.
    fn region(&mut self, region: &Graph, arguments: &[&str]) -> Result<Vec<Typed>> {
        let mut outputs = Vec::new();
        for (name, &output) in self.graph(region, arguments)?.into_iter().zip(&region.outputs) {
            outputs.push(Typed { name, ty: region.ty(output).clone() });
        }
        Ok(outputs)
    }
}
