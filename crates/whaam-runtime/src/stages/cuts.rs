//! Runs the nodes at which a schedule is cut, on the host: branches, loops, measurements, and ops on
//! strings and containers.

use std::time::Instant;

use whaam_compile::{Backend, KernelInfo};
use whaam_ir::{Dim, Graph, Node, Object, Op, Result, Tensor, TensorType, ensure, error};

use super::run::{Run, Value};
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
        mut inputs: Vec<Value<'a>>,
    ) -> Result<Vec<Tensor>> {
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
                let start = Instant::now();
                let outputs = self
                    .evaluate_on_host(stage, node, &inputs)
                    .map_err(|error| node.origin.blame(error.blaming_inputs()))?;
                let describe = || vec![KernelInfo::new(format!("host:{}", node.op.name()), node)];
                self.record(stage, &describe, &[start.elapsed().into()]);
                Ok(outputs)
            }
        }
    }

    fn is_true(&self, condition: &Value<'_>) -> Result<bool> {
        Ok(self.to_tensor(condition)?.bytes()[0] != 0)
    }

    fn evaluate_on_host(
        &mut self,
        stage: &Stage,
        node: &Node,
        inputs: &[Value<'_>],
    ) -> Result<Vec<Tensor>> {
        let inputs =
            inputs.iter().map(|input| self.to_tensor(input)).collect::<Result<Vec<_>>>()?;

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

    /// Returns the last carried values, and then the scan outputs.
    fn run_loop(
        &mut self,
        graph: &Graph,
        stage: &Stage,
        repeated: &Loop<'_>,
        mut carried: Vec<Value<'a>>,
    ) -> Result<Vec<Tensor>> {
        let &Loop { node, body, carried_count, count } = repeated;
        let count = match count {
            Some(count) => Some(self.bindings_for(stage).eval(count)?.bound()?),
            None => None,
        };
        let captures = carried.split_off(carried_count);
        let scan_outputs = &node.outputs[carried_count..];
        let mut stacks = vec![Stack::default(); scan_outputs.len()];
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
                stack.push(&layer)?;
                self.held_bytes += layer.bytes().len();
            }
            carried = results.into_iter().map(Value::Tensor).collect();
            iteration += 1;
        }

        // The caller counts the stacks again, as this stage's outputs.
        self.held_bytes = held_outside;
        // A While measures its own number of iterations, which the shapes of its stacks mention.
        for &symbol in node.op.measures() {
            self.symbols.bind(symbol, iteration);
        }

        let mut outputs =
            carried.iter().map(|value| self.to_tensor(value)).collect::<Result<Vec<_>>>()?;
        let mut bindings = self.bindings_for(stage);
        for (stack, &output) in stacks.into_iter().zip(scan_outputs) {
            let ty = graph.ty(output);
            let shape =
                ty.shape.iter().map(|&dim| bindings.eval(dim)).collect::<Result<Vec<_>>>()?;
            let stacked = stack.into_tensor(&ty.with_shape(shape));
            outputs.push(stacked.map_err(|error| node.origin.blame(error))?);
        }
        Ok(outputs)
    }
}

/// The layers of a scan output so far. Numbers go to `bytes`, and strings and containers to `objects`.
#[derive(Clone, Default)]
struct Stack {
    bytes: Vec<u8>,
    objects: Vec<Object>,
}

impl Stack {
    fn push(&mut self, layer: &Tensor) -> Result<()> {
        // A loop that never ends must give an error, and not abort the process.
        let out_of_memory = |_| error!(Memory, "there is no memory left for the results of a loop");
        self.bytes.try_reserve(layer.bytes().len()).map_err(out_of_memory)?;
        self.objects.try_reserve(layer.objects().len()).map_err(out_of_memory)?;

        self.bytes.extend_from_slice(layer.bytes());
        self.objects.extend_from_slice(layer.objects());
        Ok(())
    }

    /// Fails if the layers do not add up to the shape of `ty`.
    fn into_tensor(self, ty: &TensorType) -> Result<Tensor> {
        let shape = ty.sizes()?;
        if ty.dtype.is_object() {
            Tensor::from_objects(ty.dtype, &shape, self.objects.into())
        } else {
            Tensor::from_bytes(ty.dtype, &shape, &self.bytes)
        }
    }
}
