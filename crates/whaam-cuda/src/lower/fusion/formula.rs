//! A fused graph with the memory that it reads, and the CUDA that computes its values at one position.

use std::collections::{BTreeMap, HashMap};

use whaam_compile::AxisOrder;
use whaam_compile::bind::{View, leading_order, row_major};
use whaam_ir::{
    Builder, DType, Dim, Graph, Node, Op, Reduction, Result, TensorType, Val, ValueId, ensure,
};

use crate::codegen::{Code, cuda, scalar};
use crate::lower::Binder;

/// Builds the nodes that compute some results from some operands.
pub type Formula<'a> = &'a dyn for<'b> Fn(&'b Builder, &[Val<'b>]) -> Result<Vec<Val<'b>>>;

/// The values that have been computed in the current scope.
#[derive(Clone, Default)]
pub(super) struct Variables {
    /// A CUDA expression for each.
    pub known: HashMap<ValueId, String>,
    /// Where values go that must outlive the scope. Any other gets a new variable.
    pub places: HashMap<ValueId, String>,
}

/// A graph that one kernel can compute, with the memory that it reads.
pub struct Fusion {
    pub(super) graph: Graph,
    /// The positions that the kernel visits. All values broadcast to this shape.
    pub(super) shape: Vec<usize>,
    /// The values that are loaded from memory, each as a view of `shape`.
    pub(super) loads: BTreeMap<ValueId, View>,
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

    pub(super) fn new(binder: &mut Binder<'_>, graph: &Graph, inputs: &[View]) -> Result<Self> {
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
                let keeps_positions =
                    matches!(node.op, Op::Broadcast(_) | Op::StopGradient | Op::Widen);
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
        let mut loads = BTreeMap::new();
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

    /// The order of the axes in the memory that it reads.
    pub(super) fn leading_order(&self) -> AxisOrder {
        let operands = self.operands();
        if operands.is_empty() { row_major(self.shape.len()) } else { leading_order(&operands) }
    }

    /// The layout of a result that follows `operand`, as far as rows stay together.
    pub(super) fn layout_like(&self, operand: &View) -> AxisOrder {
        let mut order = operand.order();
        if self.reduces_rows() {
            order.sort_by_key(|&axis| axis == self.shape.len() - 1);
        }
        order
    }

    /// How `node` reduces each row to one element, if it does.
    pub(super) fn row_reduction(&self, node: &Node) -> Option<Reduction> {
        let reduction = reduction_of(node)?;
        let (_, leading_axes) = self.graph.ty(node.inputs[0]).shape.split_last()?;
        let is_of_rows =
            self.graph.ty(node.outputs[0]).shape == [leading_axes, &[Dim::ONE]].concat();
        is_of_rows.then_some(reduction)
    }

    pub(super) fn reduces_rows(&self) -> bool {
        self.graph.nodes().iter().any(|node| self.row_reduction(node).is_some())
    }

    /// What `value` sums, if it is a sum across rows. Nothing in the graph reads such a sum.
    pub(super) fn term_of_closing_sum(&self, value: ValueId) -> Option<ValueId> {
        let node = self.graph.producer(value)?;
        let is_closing = reduction_of(node).is_some() && self.row_reduction(node).is_none();
        is_closing.then(|| node.inputs[0])
    }

    /// Writes the code for all outputs at `position`, and returns their variables. The graph must have
    /// no reduction. Its first operands are not loaded. They have these
    /// `expressions`.
    pub fn outputs_given(
        &self,
        code: &mut Code,
        position: &[String],
        expressions: &[String],
    ) -> Vec<String> {
        let mut variables = Variables::default();
        variables.known.extend(self.graph.inputs.iter().copied().zip(expressions.iter().cloned()));
        let outputs = self.graph.outputs.iter();
        outputs.map(|&output| self.compute(code, &mut variables, position, output)).collect()
    }

    /// Returns the variable that holds `value` at `position`. Unless `variables` has one, it first
    /// writes the code for the value, and for all that this needs.
    pub(super) fn compute(
        &self,
        code: &mut Code,
        variables: &mut Variables,
        position: &[String],
        value: ValueId,
    ) -> String {
        if let Some(name) = variables.known.get(&value) {
            return name.clone();
        }
        let dtype = self.graph.ty(value).dtype;
        let expression = if let Some(view) = self.loads.get(&value) {
            scalar::convert(&code.element(view, position), view.dtype, dtype)
        } else {
            let node = self.graph.producer(value).expect("inputs are in memory");
            let mut operands = Vec::new();
            for &input in &node.inputs {
                operands.push(self.compute(code, variables, position, input));
            }
            let operand_type = self.graph.ty(node.inputs[0]).dtype;
            if node.op.is_view() {
                // A broadcast changes nothing at one position, and a Widen only the type.
                scalar::convert(&operands[0], operand_type, dtype)
            } else {
                scalar::apply(&node.op, operand_type, &operands)
            }
        };

        let name = match variables.places.get(&value) {
            Some(place) => {
                cuda!(code, "{place} = {expression};");
                place.clone()
            }
            None => code.declare(scalar::type_name(dtype), &expression),
        };
        variables.known.insert(value, name.clone());
        name
    }
}

/// The type in which a kernel computes with the elements of `view`.
pub fn computed_type(view: &View) -> DType {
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
