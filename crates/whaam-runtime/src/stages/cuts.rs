//! Runs the nodes at which a schedule is cut, on the host: branches, loops, measurements, and ops on
//! strings and containers.

use std::time::Instant;

use whaam_compile::{Backend, KernelInfo};
use whaam_ir::{Dim, Graph, Node, Op, Result, Tensor, ensure};

use super::run::Run;
use super::stack::Stack;
use super::values::Value;
use super::{Cut, Stage, StagedGraph};
use crate::interrupt::InterruptPoint;

/// A Loop or a While.
///
/// Its inputs are the first carried values and then the captures. Its body takes the iteration's
/// number and then the same. The body gives the next carried values, and then one layer of each
/// scan output, which the loop stacks along a new first axis.
struct Loop<'s> {
    node: &'s Node,
    body: &'s StagedGraph,
    carried_count: usize,
    /// The number of iterations of a Loop. A While runs as long as its first carried value is true.
    count: Option<Dim>,
}

impl<'a, B: Backend> Run<'a, B> {
    /// Runs a `cut` of `graph`, and returns its node's outputs.
    pub(super) fn run_cut(
        &mut self,
        graph: &Graph,
        stage: &Stage,
        cut: &Cut,
        mut inputs: Vec<Value<'a, B::Buffer>>,
    ) -> Result<Vec<Value<'a, B::Buffer>>> {
        let node = &graph.nodes()[cut.node];
        let as_loop =
            |carried_count, count| Loop { node, body: &cut.regions[0], carried_count, count };
        match node.op {
            Op::If => {
                let condition = inputs.remove(0);
                let branch = if self.is_true(&condition)? { 0 } else { 1 };
                self.run_graph(&cut.regions[branch], inputs)
            }
            Op::Loop { count, carried } => {
                self.run_loop(graph, stage, &as_loop(carried, Some(count)), inputs)
            }
            Op::While { carried, .. } => {
                self.run_loop(graph, stage, &as_loop(carried, None), inputs)
            }
            _ => {
                let start = self.is_reported().then(Instant::now);
                let outputs = self
                    .evaluate_on_host(stage, node, &inputs)
                    .map_err(|error| node.origin.blame(error.blaming_inputs()))?;
                let describe = || vec![KernelInfo::new(format!("host:{}", node.op.name()), node)];
                if let Some(start) = start {
                    self.record(stage, &describe, &[start.elapsed().into()]);
                }
                Ok(outputs.into_iter().map(Value::Tensor).collect())
            }
        }
    }

    fn is_true(&self, condition: &Value<'_, B::Buffer>) -> Result<bool> {
        Ok(self.device.to_tensor(condition)?.bytes()[0] != 0)
    }

    fn evaluate_on_host(
        &mut self,
        stage: &Stage,
        node: &Node,
        inputs: &[Value<'_, B::Buffer>],
    ) -> Result<Vec<Tensor>> {
        let inputs =
            inputs.iter().map(|input| self.device.to_tensor(input)).collect::<Result<Vec<_>>>()?;

        if let Op::Measure(symbols) = &node.op {
            for (&symbol, &value) in symbols.iter().zip(inputs[0].as_slice::<i64>()?) {
                ensure!(symbol.admits(value), Input, "{value} cannot be the length of an axis");
                self.symbols.bind(symbol, value);
            }
            return Ok(inputs);
        }

        // The interpreter needs numbers for the dimensions among the op's attributes.
        let mut op = node.op.clone();
        let mut bindings = self.bindings_for(stage);
        for dim in op.dims_mut() {
            *dim = bindings.eval(*dim)?;
        }
        whaam_reference::evaluate(&op, &[], &inputs)
    }

    /// Sends a loop's captures to the device once, and not in each iteration.
    fn captures_for(
        &self,
        body: &StagedGraph,
        captures: Vec<Value<'a, B::Buffer>>,
    ) -> Result<Vec<Value<'a, B::Buffer>>> {
        let inputs = &body.graph.inputs[body.graph.inputs.len() - captures.len()..];
        let mut prepared = Vec::new();
        for (&input, capture) in inputs.iter().zip(captures) {
            if body.readers.only_device_reads(input) && body.graph.ty(input).dtype.is_plain() {
                prepared.push(self.device.as_invariant(capture)?);
            } else {
                prepared.push(capture);
            }
        }
        Ok(prepared)
    }

    /// Returns the last carried values, and then the scan outputs.
    fn run_loop(
        &mut self,
        graph: &Graph,
        stage: &Stage,
        repeated: &Loop<'_>,
        mut carried: Vec<Value<'a, B::Buffer>>,
    ) -> Result<Vec<Value<'a, B::Buffer>>> {
        let &Loop { node, body, carried_count, count } = repeated;
        let count = match count {
            Some(count) => Some(self.bindings_for(stage).eval(count)?.bound()?),
            None => None,
        };
        let captures = self.captures_for(body, carried.split_off(carried_count))?;
        let scan_outputs = &node.outputs[carried_count..];
        let mut stacks = scan_outputs.iter().map(|_| Stack::Empty).collect::<Vec<_>>();
        let layer_count = count.and_then(|count| usize::try_from(count).ok());
        let held_outside = self.held_bytes;

        let mut iteration = 0;
        loop {
            let goes_on = match count {
                Some(count) => iteration < count,
                None => self.is_true(&carried[0])?,
            };
            if !goes_on {
                break;
            }
            self.interrupts
                .check(InterruptPoint::Loop)
                .map_err(|error| node.origin.blame(error))?;

            let mut arguments = vec![Value::Tensor(Tensor::new(&[iteration], &[])?)];
            arguments.extend(carried);
            arguments.extend_from_slice(&captures);
            let mut results = self.run_graph(body, arguments)?;

            for (stack, layer) in stacks.iter_mut().zip(results.split_off(carried_count)) {
                stack
                    .push(&self.device, &layer, layer_count)
                    .map_err(|error| node.origin.blame(error))?;
                self.held_bytes += layer.bytes();
            }
            carried = results;
            iteration += 1;
        }

        // The caller counts the stacks again, as this stage's outputs.
        self.held_bytes = held_outside;
        // A While measures its own number of iterations, which the shapes of its stacks mention.
        for &symbol in node.op.measures() {
            self.symbols.bind(symbol, iteration);
        }

        let mut outputs = carried
            .into_iter()
            .map(|value| self.device.as_feed(value))
            .collect::<Result<Vec<_>>>()?;
        let mut bindings = self.bindings_for(stage);
        for (stack, &output) in stacks.into_iter().zip(scan_outputs) {
            let ty = graph.ty(output);
            let shape =
                ty.shape.iter().map(|&dim| bindings.eval(dim)).collect::<Result<Vec<_>>>()?;
            let stacked = stack.finish(self.device.backend, &ty.with_shape(shape));
            outputs.push(stacked.map_err(|error| node.origin.blame(error))?);
        }
        Ok(outputs)
    }
}
