//! Generates one kernel from a whole graph of elementwise ops, so that its intermediate values stay
//! in registers.
//!
//! The graph may also reduce along its last axis, as softmax and layer norm do. That is how most
//! composites get a kernel without any CUDA being written for them: their decomposition is fused.

use std::collections::HashMap;

use whaam_compile::bind::{View, group_name};
use whaam_ir::{
    Builder, DType, Graph, Node, Op, Reduction, Result, TensorType, Val, ValueId, ensure,
};

use super::{Binder, elementwise, emit};
use crate::codegen::{Code, cuda, origin, scalar};

/// Builds the nodes that compute some results from some operands.
pub(super) type Formula<'a> = &'a dyn for<'b> Fn(&'b Builder, &[Val<'b>]) -> Result<Vec<Val<'b>>>;

/// The CUDA variable of each value that has been computed in the current scope.
type Variables = HashMap<ValueId, String>;

/// Lowers a fused group, or a single elementwise op as a group of one.
pub(super) fn lower(binder: &mut Binder<'_>, graph: &Graph) -> Result<Vec<View>> {
    let fusion = Fusion::new(binder, graph, &binder.inputs())?;
    let first = binder.group_output(graph, View::order);
    let outputs = binder.all_group_outputs(first);
    emit(binder, &group_name(graph), fusion.kernel(&outputs));
    Ok(outputs)
}

/// Adds a kernel that writes the results of `formula` on `operands` to `targets`.
pub(super) fn emit_formula(
    binder: &mut Binder<'_>,
    name: &str,
    operands: &[View],
    targets: &[View],
    formula: Formula<'_>,
) -> Result<()> {
    let fusion = Fusion::of_formula(binder, operands, formula)?;
    emit(binder, name, fusion.kernel(targets));
    Ok(())
}

/// A graph that one kernel can compute, with the memory that it reads.
pub(super) struct Fusion {
    graph: Graph,
    /// The positions that the kernel visits. All values broadcast to this shape.
    shape: Vec<usize>,
    /// The values that are loaded from memory, each as a view of `shape`.
    loads: HashMap<ValueId, View>,
}

impl Fusion {
    /// The fusion of `formula` on `operands`.
    pub fn of_formula(
        binder: &mut Binder<'_>,
        operands: &[View],
        formula: Formula<'_>,
    ) -> Result<Self> {
        let builder = Builder::default();
        let inputs: Vec<_> = operands
            .iter()
            .map(|view| builder.input(TensorType::known(computed_type(view), &view.shape)))
            .collect();
        let graph = builder.finish(&formula(&builder, &inputs)?)?;
        Self::new(binder, &graph, operands)
    }

    fn new(binder: &mut Binder<'_>, graph: &Graph, inputs: &[View]) -> Result<Self> {
        let graph = decomposed(graph)?;
        let mut shape = graph.ty(graph.outputs[0]).sizes()?;
        let mut in_memory: HashMap<ValueId, View> =
            graph.inputs.iter().copied().zip(inputs.iter().cloned()).collect();

        for node in graph.nodes() {
            let output = node.outputs[0];
            let operand_views: Option<Vec<View>> =
                node.inputs.iter().map(|input| in_memory.get(input).cloned()).collect();
            if reduction_of(node).is_some() {
                // The kernel must visit every term, though the results may be smaller.
                shape = graph.ty(node.inputs[0]).sizes()?;
            } else if node.op.is_elementwise() {
                continue;
            } else if let Some(operands) = operand_views {
                // A constant, or a slice or the like of what is in memory, is just another view.
                let output_shape = graph.ty(output).sizes()?;
                if let Some(view) = binder.lower_as_view(&node.op, &operands, &output_shape)? {
                    in_memory.insert(output, view);
                }
            } else {
                // A computed value exists only at the thread's position, so it cannot be moved.
                let keeps_positions = matches!(node.op, Op::Broadcast(_) | Op::StopGradient);
                ensure!(keeps_positions, Internal, "{} cannot be part of a group", node.op.name());
            }
        }

        // A view that only leads to other views need not broadcast to `shape`.
        let mut needed = graph.outputs.clone();
        for node in graph.nodes() {
            if !in_memory.contains_key(&node.outputs[0]) {
                needed.extend(&node.inputs);
            }
        }
        let mut loads = HashMap::new();
        for value in needed {
            if let Some(view) = in_memory.get(&value) {
                loads.insert(value, view.broadcast(&shape));
            }
        }
        Ok(Self { graph, shape, loads })
    }

    /// The views that it reads.
    pub fn operands(&self) -> Vec<View> {
        self.loads.values().cloned().collect()
    }

    /// Writes the code for all outputs at `position`, and returns their variables. The graph must have
    /// no reduction.
    pub fn outputs_at(&self, code: &mut Code, position: &[String]) -> Vec<String> {
        let mut variables = Variables::new();
        let outputs = self.graph.outputs.iter();
        outputs.map(|&output| self.compute(code, &mut variables, position, output)).collect()
    }

    /// The kernel that writes each output to its target.
    fn kernel(&self, targets: &[View]) -> Code {
        if self.graph.nodes().iter().any(|node| reduction_of(node).is_some()) {
            return self.row_kernel(targets);
        }
        elementwise::map(&self.operands(), targets, &|code, position| {
            let values = self.outputs_at(code, position);
            let mut stored = Vec::new();
            for ((value, &output), target) in values.iter().zip(&self.graph.outputs).zip(targets) {
                stored.push(scalar::convert(value, self.graph.ty(output).dtype, target.dtype));
            }
            stored
        })
    }

    /// Returns the variable that holds `value` at `position`. Unless `variables` has one, it first
    /// writes the code for the value, and for all that this needs.
    fn compute(
        &self,
        code: &mut Code,
        variables: &mut Variables,
        position: &[String],
        value: ValueId,
    ) -> String {
        if let Some(name) = variables.get(&value) {
            return name.clone();
        }
        let expression = if let Some(view) = self.loads.get(&value) {
            scalar::convert(&code.element(view, position), view.dtype, self.graph.ty(value).dtype)
        } else {
            let node = self.graph.producer(value).expect("inputs are in memory");
            let mut operands = Vec::new();
            for &input in &node.inputs {
                operands.push(self.compute(code, variables, position, input));
            }
            if node.op.is_view() {
                // Such as a broadcast, which changes nothing at one position.
                operands.remove(0)
            } else {
                scalar::apply(&node.op, self.graph.ty(node.inputs[0]).dtype, &operands)
            }
        };
        let name = code.declare(scalar::type_name(self.graph.ty(value).dtype), &expression);
        variables.insert(value, name.clone());
        name
    }

    /// The kernel of a graph with reductions, in which a group of lanes shares each row.
    ///
    /// The lanes pass over the row once for each reduction, and once for each output. A row may not
    /// fit in registers, so each pass loads and computes its elements again. Only the values that are
    /// the same for the whole row are kept in between.
    fn row_kernel(&self, targets: &[View]) -> Code {
        let last_axis = self.shape.len() - 1;
        let width = self.shape[last_axis];
        let row_count = self.shape[..last_axis].iter().product();

        let mut code = Code::default();
        let row = code.lanes_per_row(row_count, width);
        let mut outer_axes = targets[0].order();
        outer_axes.retain(|&axis| axis != last_axis);
        let all_views = [targets, &self.operands()].concat();
        let mut row_start = origin(self.shape.len());
        code.unravel(&row, &self.shape, &outer_axes, &all_views, &mut row_start);

        let width = code.pass_int(width);
        let open_pass =
            format!("for (unsigned column = lane; column < {width}; column += lanes) {{");
        let mut in_pass = row_start.clone();
        in_pass[last_axis] = "column".into();

        // A pass works on a clone of this, since its variables end with its loop.
        let mut row_variables = Variables::new();
        for node in self.graph.nodes() {
            let output = node.outputs[0];
            if self.loads.contains_key(&output) {
                continue;
            }
            for &input in &node.inputs {
                if self.loads.get(&input).is_some_and(|view| view.repeats_along(last_axis)) {
                    self.compute(&mut code, &mut row_variables, &row_start, input);
                }
            }

            let has_only_row_operands = !node.inputs.is_empty()
                && node.inputs.iter().all(|input| row_variables.contains_key(input));
            if let Some(reduction) = reduction_of(node) {
                let total = code.declare("float", scalar::identity(reduction, DType::F32));
                cuda!(code, "#pragma unroll 4\n{open_pass}");
                let term =
                    self.compute(&mut code, &mut row_variables.clone(), &in_pass, node.inputs[0]);
                let combined = scalar::combine(reduction, &total, &term);
                // Decompositions take only sums and maxima.
                let across_lanes = if reduction == Reduction::Max { "Max" } else { "Sum" };
                cuda!(
                    code,
                    "    {total} = {combined};
                     }}
                     {total} = reduce_lanes<Reduction::{across_lanes}>({total}, lanes);"
                );
                row_variables.insert(output, total);
            } else if has_only_row_operands {
                self.compute(&mut code, &mut row_variables, &row_start, output);
            }
        }

        for (target, &output) in targets.iter().zip(&self.graph.outputs) {
            let position = if target.width() == 1 {
                code.append("if (lane == 0) {");
                &row_start
            } else {
                code.append(&open_pass);
                &in_pass
            };
            let value = self.compute(&mut code, &mut row_variables.clone(), position, output);
            let value = scalar::convert(&value, self.graph.ty(output).dtype, target.dtype);
            let element = code.element_mut(target, position);
            cuda!(code, "{element} = {value};\n}}");
        }
        code
    }
}

/// The type in which a kernel computes with the elements of `view`.
pub(super) fn computed_type(view: &View) -> DType {
    if view.dtype.is_half() { DType::F32 } else { view.dtype }
}

/// `graph` with its composites replaced by core ops, and without the nodes that no output needs.
fn decomposed(graph: &Graph) -> Result<Graph> {
    let builder = Builder::default();
    let inputs = builder.inputs_like(graph);
    let outputs = builder.replay(graph, &inputs, |node, operands| match &node.op {
        Op::Composite(composite) => composite.decompose(&builder, operands),
        _ => Ok(builder.copy(node, operands)),
    })?;
    let graph = builder.finish(&outputs)?;
    Ok(graph.sliced(&graph.outputs))
}

fn reduction_of(node: &Node) -> Option<Reduction> {
    match node.op {
        Op::Reduce(reduction, _) => Some(reduction),
        Op::SumTo(_) => Some(Reduction::Sum),
        _ => None,
    }
}
