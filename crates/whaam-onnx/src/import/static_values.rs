//! Tracks the values of small tensors during the import, so that shapes can be inferred from them.
//!
//! Exporters compute shapes with ordinary ops. `x.reshape(x.shape[0], -1)` becomes Shape, Gather,
//! Unsqueeze, Concat and Reshape. Here each of those results is evaluated as a constant or as a list
//! of symbolic dimensions, such as `[batch, -1]`, so the Reshape gets a static type and the other
//! nodes disappear.
//!
//! A shape that cannot be followed this way is *measured*: the run stops to read the tensor, and
//! gives its elements to new symbols.

use std::collections::HashMap;

use whaam_ir::{
    Binary, DType, Dim, Graph, Node, Op, Origin, Result, Tensor, TensorType, Val, ValueId,
    element_count, ensure,
};

use crate::file::tensor::saturating_count;
use crate::import::partial_type::PartialType;
use crate::import::scope::Scope;
use crate::import::symbolic::{self, Operand};

/// Only tensors up to this many elements are tracked.
const TRACKED_ELEMENTS: usize = 1024;
/// [`StaticValue::Data`] is followed through this many arithmetic ops. It is seldom a size, and its
/// formulas would grow without end.
const MAX_ARITHMETIC_OPS: usize = 8;
/// How many nodes back a shape is followed, in search of parts that need no measuring.
const SEARCH_DEPTH: usize = 6;

/// What is known of a tensor's elements before the model runs.
#[derive(Clone)]
pub(crate) enum StaticValue {
    Constant(Tensor),
    /// Integers or truth values that follow from the inputs' shapes.
    Sizes(Vec<Dim>),
    /// Integers that follow from the values of inputs, or from measurements.
    Data {
        dims: Vec<Dim>,
        /// How many arithmetic ops lie between those and this.
        arithmetic_ops: usize,
    },
}

impl StaticValue {
    /// The elements of an input, or of a tensor that was just measured.
    pub fn data(dims: Vec<Dim>) -> Self {
        Self::Data { dims, arithmetic_ops: 0 }
    }

    /// The elements, if they are integers or truth values.
    pub fn dims(&self) -> Option<Vec<Dim>> {
        match self {
            Self::Constant(tensor) => {
                if tensor.dtype().is_float() || !tensor.dtype().is_plain() {
                    return None;
                }
                let integers = tensor.integers().into_iter();
                integers.map(|integer| i64::try_from(integer).ok().map(Dim::from)).collect()
            }
            Self::Sizes(dims) | Self::Data { dims, .. } => Some(dims.clone()),
        }
    }
}

/// A side effect of a node, such as a check or a print, as a condition that must hold.
pub(crate) struct Effect {
    pub condition: ValueId,
    /// The error of a run in which it does not hold.
    pub message: &'static str,
    pub origin: Origin,
}

/// What is known of the values of one builder, beyond their types.
#[derive(Default)]
pub(crate) struct StaticFacts {
    values: HashMap<ValueId, StaticValue>,
    /// How many of the builder's nodes have been evaluated.
    nodes_seen: usize,
    /// The type of each container's items.
    pub items: HashMap<ValueId, PartialType>,
    /// For a quantised tensor, the floats with the same values, through which gradients pass.
    pub shadows: HashMap<ValueId, Option<ValueId>>,
    /// The side effects of the nodes so far.
    pub effects: Vec<Effect>,
}

impl StaticFacts {
    /// `result`, made to depend on all side effects. The compiler would drop them otherwise.
    pub fn after_effects<'b>(&self, mut result: Val<'b>) -> Val<'b> {
        let builder = result.builder;
        let outer_origin = builder.origin();
        for effect in &self.effects {
            builder.set_origin(effect.origin.clone());
            result = result.provided(builder.val(effect.condition), effect.message);
        }
        builder.set_origin(outer_origin);
        result
    }

    /// Notes what `value` holds, where that does not follow from the node that computes it.
    pub fn declare(&mut self, value: Val<'_>, known: StaticValue) {
        self.values.insert(value.id, known);
    }

    /// Treats `value` as unknown from now on.
    pub fn forget(&mut self, value: Val<'_>) {
        self.evaluate_new_nodes(&value.builder.graph());
        self.values.remove(&value.id);
    }

    pub fn get(&mut self, value: Val<'_>) -> Option<StaticValue> {
        self.evaluate_new_nodes(&value.builder.graph());
        self.values.get(&value.id).cloned()
    }

    /// A node without inputs that equals `value` if there is one, and else `value` itself.
    pub fn folded<'b>(&mut self, value: Val<'b>) -> Val<'b> {
        match (self.get(value), value.ty().sizes()) {
            (Some(StaticValue::Constant(tensor)), _) => value.builder.constant(tensor),
            (Some(StaticValue::Sizes(values)), Ok(shape)) => {
                value.builder.op(Op::Dims { shape, values }, &[]).cast(value.dtype())
            }
            _ => value,
        }
    }

    /// Catches up with the builder. Only a node's first output is tracked.
    fn evaluate_new_nodes(&mut self, graph: &Graph) {
        for node in &graph.nodes()[self.nodes_seen..] {
            let output = node.outputs[0];
            // A host op may have side effects, or be the user's own code.
            if is_trackable(graph.ty(output))
                && !matches!(node.op, Op::Host(_))
                && let Some(known) = self.evaluate(graph, node)
            {
                self.values.insert(output, known);
            }
        }
        self.nodes_seen = graph.nodes().len();
    }

    fn evaluate(&self, graph: &Graph, node: &Node) -> Option<StaticValue> {
        let mut inputs = Vec::new();
        for input in &node.inputs {
            inputs.push(self.values.get(input)?);
        }
        match evaluate_constants(node, &inputs) {
            Some(tensor) => Some(StaticValue::Constant(tensor)),
            None => evaluate_symbols(graph, node, &inputs),
        }
    }
}

/// Whether a tensor of this type is small enough to follow, whatever the inputs are.
fn is_trackable(ty: &TensorType) -> bool {
    let sizes: Option<Vec<_>> = ty.shape.iter().map(|dim| dim.size()).collect();
    ty.dtype.is_plain() && sizes.is_some_and(|sizes| saturating_count(&sizes) <= TRACKED_ELEMENTS)
}

/// The first output of `node`, if all its `inputs` are constants.
fn evaluate_constants(node: &Node, inputs: &[&StaticValue]) -> Option<Tensor> {
    if !node.regions.is_empty() {
        return None;
    }
    let mut tensors = Vec::new();
    for input in inputs {
        let StaticValue::Constant(tensor) = input else { return None };
        tensors.push(tensor.clone());
    }
    // A failure is left for the run to report, since the node may be in a branch never taken.
    let mut outputs = whaam_reference::evaluate(&node.op, &[], &tensors).ok()?;
    Some(outputs.swap_remove(0))
}

/// The first output of `node` as formulas, if it is integers and its op has a symbolic form.
fn evaluate_symbols(graph: &Graph, node: &Node, inputs: &[&StaticValue]) -> Option<StaticValue> {
    let ty = graph.ty(node.outputs[0]);
    let is_integral = matches!(ty.dtype, DType::I64 | DType::I32 | DType::Bool);
    // Formulas have And and Or for truth values, but not for the bits of integers.
    let is_bitwise =
        matches!(node.op, Op::Binary(Binary::And | Binary::Or)) && ty.dtype != DType::Bool;
    if !is_integral || is_bitwise {
        return None;
    }

    // This stays `None` unless an input follows from data.
    let mut ops_since_data = None;
    for input in inputs {
        if let StaticValue::Data { arithmetic_ops, .. } = input {
            let with_this_op = arithmetic_ops + usize::from(node.op.is_elementwise());
            ops_since_data = ops_since_data.max(Some(with_this_op));
        }
    }
    if ops_since_data > Some(MAX_ARITHMETIC_OPS) {
        return None;
    }

    let mut operands = Vec::new();
    for (known, &id) in inputs.iter().zip(&node.inputs) {
        operands.push(Operand { shape: graph.ty(id).sizes().ok()?, elements: known.dims()? });
    }
    let dims = symbolic::evaluate(&node.op, &operands)?;
    if let Some(arithmetic_ops) = ops_since_data {
        return Some(StaticValue::Data { dims, arithmetic_ops });
    }

    // Picking the fixed lengths out of a shape gives a constant again.
    let numbers: Option<Vec<_>> = dims.iter().map(|dim| dim.known().map(i128::from)).collect();
    let Some(numbers) = numbers else { return Some(StaticValue::Sizes(dims)) };
    let tensor = Tensor::from_integers(ty.dtype, &ty.sizes().ok()?, numbers).ok()?;
    Some(StaticValue::Constant(tensor))
}

/// What the symbols of a measurement may stand for.
#[derive(Clone, Copy, PartialEq)]
enum Measured {
    /// Numbers that are never negative.
    Lengths,
    /// Any integers, such as the -1 in the shape of a Reshape.
    Integers,
}

impl<'b> Scope<'_, 'b> {
    pub fn static_value(&self, value: Val<'b>) -> Option<StaticValue> {
        self.facts.borrow_mut().get(value)
    }

    /// The value of a tensor that is one constant number.
    pub fn constant_number(&self, value: Val<'b>) -> Option<f64> {
        match self.static_value(value)? {
            StaticValue::Constant(tensor) if tensor.count() == 1 => Some(tensor.floats()[0]),
            _ => None,
        }
    }

    /// A symbol for a length that is known only at run time.
    pub fn new_length_symbol(&self) -> Dim {
        self.new_symbol(Measured::Lengths)
    }

    fn new_symbol(&self, measured: Measured) -> Dim {
        let serial_number = self.context.measurements.get();
        self.context.measurements.set(serial_number + 1);
        Dim::measured(serial_number, measured == Measured::Lengths)
    }

    /// New symbols for the elements of `value`, which are lengths. The run will stop to read them.
    pub fn measure_lengths(&self, value: Val<'b>) -> Result<Vec<Dim>> {
        self.measure(value, Measured::Lengths)
    }

    fn measure(&self, value: Val<'b>, measured: Measured) -> Result<Vec<Dim>> {
        let count = self.specialize(element_count(&value.shape()), "the number of sizes")?;
        let fits = count as usize <= TRACKED_ELEMENTS;
        ensure!(fits, Model, "{count} numbers are too many for a shape");

        let symbols: Vec<_> = (0..count).map(|_| self.new_symbol(measured)).collect();
        let vector = value.cast(DType::I64).reshape(&[count.into()]);
        self.b.op(Op::Measure(symbols.clone()), &[vector]);
        Ok(symbols)
    }

    /// The one element of `value` as a length, which is measured unless it is known.
    pub fn length(&self, value: Val<'b>) -> Result<Dim> {
        let known = self.static_value(value.cast(DType::I64));
        match known.and_then(|known| known.dims()?.pop()) {
            Some(length) => Ok(length),
            None => Ok(self.measure_lengths(value.reshape(&[]))?[0]),
        }
    }

    /// The elements of an integer tensor that decides a shape. Unknown ones are measured.
    pub fn dims_of(&self, value: Val<'b>) -> Result<Vec<Dim>> {
        self.dims_within(value, SEARCH_DEPTH)
    }

    fn dims_within(&self, value: Val<'b>, depth: usize) -> Result<Vec<Dim>> {
        if let Some(dims) = self.static_value(value).and_then(|known| known.dims()) {
            return Ok(dims);
        }
        let dims = match self.dims_from_operands(value, depth)? {
            Some(dims) => dims,
            None => self.measure(value, Measured::Integers)?,
        };
        // Later reads of this tensor get the same symbols, so their shapes are seen to be equal.
        if value.ty().sizes().is_ok() {
            self.facts.borrow_mut().declare(value, StaticValue::data(dims.clone()));
        }
        Ok(dims)
    }

    /// A shape often joins one computed length to constant ones. Measuring the operands of such a
    /// node, instead of its result, keeps the constant lengths known.
    fn dims_from_operands(&self, value: Val<'b>, depth: usize) -> Result<Option<Vec<Dim>>> {
        let Some((op, inputs)) = value.definition() else { return Ok(None) };
        let assembles_shapes = matches!(
            op,
            Op::Concat(_)
                | Op::Reshape(_)
                | Op::Broadcast(_)
                | Op::Select
                | Op::Binary(Binary::Equal)
                | Op::Cast(DType::I64)
        );
        let are_short = is_short(value) && inputs.iter().copied().all(is_short);
        if depth == 0 || !assembles_shapes || !are_short {
            return Ok(None);
        }

        let mut operands = Vec::new();
        for input in inputs {
            let elements = self.dims_within(input, depth - 1)?;
            operands.push(Operand { elements, shape: input.ty().sizes()? });
        }
        Ok(symbolic::evaluate(&op, &operands))
    }
}

/// Whether `value` is few enough integers to be a shape.
fn is_short(value: Val<'_>) -> bool {
    let count = element_count(&value.shape()).size();
    count.is_some_and(|count| Dim::follows(value.dtype(), count))
}
