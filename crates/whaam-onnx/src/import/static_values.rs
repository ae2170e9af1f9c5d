//! Tracks the small tensors that shapes are computed from, as constants or as symbolic dimensions.

use std::collections::HashMap;

use whaam_ir::{
    Binary, Builder, DType, Dim, Node, Op, Origin, Reduction, Result, Tensor, Unary, Val, ValueId,
    bail,
};

use crate::import::partial_type::PartialType;
use crate::import::scope::Scope;

/// Only tensors up to this many elements are tracked.
const TRACKED_ELEMENTS: usize = 1024;
/// Values of inputs are followed through this many arithmetic ops. They are usually data, not
/// sizes, and their polynomials would grow without end.
const INPUT_ARITHMETIC: usize = 8;

/// How many nodes up a size is followed in search of parts that need no measuring.
const MEASURED_DEPTH: usize = 6;

/// What is known of a tensor before the model runs.
#[derive(Clone)]
pub(crate) enum StaticValue {
    Constant(Tensor),
    /// Integers or truth values that follow from the inputs' shapes.
    Sizes(Vec<Dim>),
    /// Integers that follow from the values of inputs or from measurements, through this many arithmetic ops.
    InputValues(Vec<Dim>, usize),
}

impl StaticValue {
    /// The elements, unless they are floats.
    pub fn dims(&self) -> Option<Vec<Dim>> {
        match self {
            Self::Constant(tensor) if tensor.dtype().is_float() || !tensor.dtype().is_plain() => {
                None
            }
            Self::Constant(tensor) => tensor
                .integers()
                .into_iter()
                .map(|x| i64::try_from(x).ok().map(Dim::from))
                .collect(),
            Self::Sizes(dims) | Self::InputValues(dims, _) => Some(dims.clone()),
        }
    }
}

/// What is known of each value of one builder.
#[derive(Default)]
pub(crate) struct StaticFacts {
    values: HashMap<ValueId, StaticValue>,
    nodes_seen: usize,
    /// The form of each container's items.
    pub items: HashMap<ValueId, PartialType>,
    /// For a quantised tensor, the floats with the same values, through which gradients pass.
    pub shadows: HashMap<ValueId, Option<ValueId>>,
    /// The conditions that stand for the effects of nodes, each with the failure if it is false.
    pub required: Vec<(ValueId, &'static str, Origin)>,
}

impl StaticFacts {
    /// `result`, which now also needs all effects.
    pub fn after_effects<'b>(&self, result: Val<'b>) -> Val<'b> {
        let (b, outer) = (result.builder, result.builder.origin());
        let result = self.required.iter().fold(result, |result, (condition, message, origin)| {
            b.set_origin(origin.clone());
            result.provided(b.val(*condition), *message)
        });
        b.set_origin(outer);
        result
    }

    pub fn declare(&mut self, value: Val<'_>, known: StaticValue) {
        self.values.insert(value.id, known);
    }

    pub fn forget(&mut self, value: Val<'_>) {
        self.get(value);
        self.values.remove(&value.id);
    }

    pub fn get(&mut self, value: Val<'_>) -> Option<StaticValue> {
        let graph = value.builder.graph();
        for node in &graph.nodes()[self.nodes_seen..] {
            let ty = graph.ty(node.outputs[0]);
            let is_pure = ty.dtype.is_plain() && !matches!(node.op, Op::Host(_));
            let shape = ty
                .shape
                .iter()
                .map(|dim| dim.size())
                .collect::<Option<Vec<_>>>()
                .filter(|_| is_pure);
            let is_small = |shape: &Vec<usize>| {
                shape.iter().fold(1_usize, |n, &len| n.saturating_mul(len)) <= TRACKED_ELEMENTS
            };
            if let Some(known) = shape.filter(is_small).and_then(|_| self.evaluate(&graph, node)) {
                self.values.insert(node.outputs[0], known);
            }
        }
        self.nodes_seen = graph.nodes().len();
        self.values.get(&value.id).cloned()
    }

    /// `value`, or a node without inputs that stands for it.
    pub fn folded<'b>(&mut self, b: &'b Builder, value: Val<'b>) -> Val<'b> {
        match (self.get(value), value.ty().sizes()) {
            (Some(StaticValue::Constant(tensor)), _) => b.constant(tensor),
            (Some(StaticValue::Sizes(values)), Ok(shape)) => {
                b.op(Op::Dims { shape, values }, &[]).cast(value.dtype())
            }
            _ => value,
        }
    }

    fn evaluate(&self, graph: &whaam_ir::Graph, node: &Node) -> Option<StaticValue> {
        let inputs: Vec<&StaticValue> =
            node.inputs.iter().map(|input| self.values.get(input)).collect::<Option<_>>()?;
        let constant = |known: &&StaticValue| {
            if let StaticValue::Constant(tensor) = known { Some(tensor.clone()) } else { None }
        };
        let constants: Option<Vec<_>> = inputs.iter().map(constant).collect();
        // A failure is left for the run to report, since the node may be in a branch never taken.
        if let Some(Ok(mut outputs)) = constants
            .filter(|_| node.regions.is_empty())
            .map(|x| whaam_reference::evaluate(&node.op, &[], &x))
        {
            return Some(StaticValue::Constant(outputs.swap_remove(0)));
        }
        let shapes: Vec<_> =
            node.inputs.iter().map(|&input| graph.ty(input).sizes().ok()).collect::<Option<_>>()?;
        let ty = graph.ty(node.outputs[0]);
        let followed = |known: &&StaticValue| {
            if let StaticValue::InputValues(_, ops) = known { Some(*ops) } else { None }
        };
        let arithmetic = inputs
            .iter()
            .filter_map(followed)
            .max()
            .map(|ops| ops + usize::from(node.op.is_elementwise()));
        if !matches!(ty.dtype, DType::I64 | DType::I32 | DType::Bool)
            || arithmetic > Some(INPUT_ARITHMETIC)
        {
            return None;
        }
        let is_bitwise =
            matches!(node.op, Op::Binary(Binary::And | Binary::Or)) && ty.dtype != DType::Bool;
        let operands: Vec<_> = inputs
            .iter()
            .map(|known| known.dims().filter(|_| !is_bitwise))
            .collect::<Option<_>>()?;
        let dims = symbolic(&node.op, &operands, &shapes)
            .filter(|dims| !dims.iter().any(|dim| dim.is_unwieldy()))?;
        let numbers: Option<Vec<_>> = dims.iter().map(|dim| dim.known().map(i128::from)).collect();
        Some(match (arithmetic, numbers) {
            (Some(ops), _) => StaticValue::InputValues(dims, ops),
            (None, Some(numbers)) => StaticValue::Constant(
                Tensor::from_integers(ty.dtype, &ty.sizes().ok()?, numbers).ok()?,
            ),
            (None, None) => StaticValue::Sizes(dims),
        })
    }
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

    /// New symbols for the elements of `value`, which the run will stop to read.
    pub fn measure(&self, value: Val<'b>, are_lengths: bool) -> Result<Vec<Dim>> {
        let count =
            self.specialize(whaam_ir::element_count(&value.shape()), "the number of sizes")?;
        if count as usize > TRACKED_ELEMENTS {
            bail!(Model, "{count} numbers are too many for a shape");
        }
        let symbols: Vec<_> = (0..count).map(|_| self.new_symbol(are_lengths)).collect();
        self.b.op(Op::Measure(symbols.clone()), &[value.cast(DType::I64).reshape(&[count.into()])]);
        Ok(symbols)
    }

    /// A length that is known only at run time, unless it is a constant.
    pub fn length(&self, value: Val<'b>) -> Result<Dim> {
        let known = self.static_value(value.cast(DType::I64)).and_then(|known| known.dims()?.pop());
        known.map_or_else(|| Ok(self.measure(value.reshape(&[]), true)?[0]), Ok)
    }

    /// The elements of an integer tensor that decides a shape.
    pub fn dims_of(&self, value: Val<'b>) -> Result<Vec<Dim>> {
        self.dims_within(value, MEASURED_DEPTH)
    }

    /// A shape often joins one computed length to constant ones, which stay known this way.
    fn dims_within(&self, value: Val<'b>, depth: usize) -> Result<Vec<Dim>> {
        if let Some(dims) = self.static_value(value).and_then(|known| known.dims()) {
            return Ok(dims);
        }
        let is_small = |x: &Val<'b>| {
            whaam_ir::element_count(&x.shape())
                .size()
                .is_some_and(|count| Dim::follows(x.dtype(), count))
        };
        let moves = |op: &Op| {
            matches!(
                op,
                Op::Concat(_)
                    | Op::Reshape(_)
                    | Op::Broadcast(_)
                    | Op::Select
                    | Op::Binary(Binary::Equal)
                    | Op::Cast(DType::I64)
            )
        };
        let mut dims = None;
        if let Some((op, operands)) = value.definition().filter(|(op, operands)| {
            depth > 0 && moves(op) && is_small(&value) && operands.iter().all(is_small)
        }) {
            let parts = operands
                .iter()
                .map(|&x| self.dims_within(x, depth - 1))
                .collect::<Result<Vec<_>>>()?;
            dims = symbolic(
                &op,
                &parts,
                &operands.iter().map(|x| x.ty().sizes()).collect::<Result<Vec<_>>>()?,
            );
        }
        let dims = dims
            .filter(|dims| !dims.iter().any(|dim| dim.is_unwieldy()))
            .map_or_else(|| self.measure(value, false), Ok)?;
        if value.ty().sizes().is_ok() {
            self.facts.borrow_mut().declare(value, StaticValue::InputValues(dims.clone(), 0));
        }
        Ok(dims)
    }
}

fn symbolic_binary(function: Binary, a: Dim, b: Dim) -> Option<Dim> {
    // Division rounds towards zero, which is down only for a dividend that is not negative.
    let quotient = || {
        let divides = b.is_non_negative() && b != Dim::ZERO;
        divides.then(|| a.less(Dim::ZERO).select((a * -1).floor_div(b) * -1, a.floor_div(b)))
    };
    Some(match function {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul | Binary::And => a * b,
        Binary::Div => quotient()?,
        Binary::Rem => a - quotient()? * b,
        Binary::Min => a.minimum(b),
        Binary::Max | Binary::Or => a.maximum(b),
        Binary::Equal => a.equal(b),
        Binary::Less => a.less(b),
        Binary::LessEqual => Dim::ONE - b.less(a),
        Binary::Pow | Binary::Xor | Binary::ShiftLeft | Binary::ShiftRight | Binary::Philox => {
            return None;
        }
    })
}

fn symbolic(op: &Op, operands: &[Vec<Dim>], shapes: &[Vec<usize>]) -> Option<Vec<Dim>> {
    match (op, operands) {
        (Op::Dims { values, .. }, []) => Some(values.clone()),
        (Op::Cast(DType::Bool), [x]) => {
            Some(x.iter().map(|x| Dim::ONE - x.equal(Dim::ZERO)).collect())
        }
        (Op::Cast(_), [x]) => Some(x.clone()),
        (Op::Unary(Unary::Abs), [x]) => Some(x.iter().map(|&x| x.maximum(x * -1)).collect()),
        (Op::Unary(Unary::Neg), [x]) => Some(x.iter().map(|&x| x * -1).collect()),
        (Op::Unary(Unary::Not), [x]) => Some(x.iter().map(|&x| Dim::ONE - x).collect()),
        (Op::Binary(function), [x, y]) => {
            x.iter().zip(y).map(|(&x, &y)| symbolic_binary(*function, x, y)).collect()
        }
        (Op::Select, [c, x, y]) => {
            Some((0..c.len()).map(|at| c[at].select(x[at], y[at])).collect())
        }
        (Op::Reduce(Reduction::Product, _), [x]) if shapes[0].len() == 1 => {
            Some(vec![whaam_ir::element_count(x)])
        }
        (Op::Reshape(_) | Op::Permute(_) | Op::Broadcast(_) | Op::Slice(_) | Op::Concat(_), _) => {
            moved(op, operands, shapes, &[])
        }
        (Op::Gather(_), [_, indices]) => {
            let indices: Vec<_> =
                indices.iter().map(|index| index.known()).collect::<Option<_>>()?;
            moved(op, &operands[..1], shapes, &[Tensor::new(&indices, &shapes[1]).ok()?])
        }
        _ => None,
    }
}

/// Applies an op that only moves elements, by letting the reference move their serial numbers.
fn moved(
    op: &Op,
    operands: &[Vec<Dim>],
    shapes: &[Vec<usize>],
    others: &[Tensor],
) -> Option<Vec<Dim>> {
    let (mut table, mut inputs) = (vec![Dim::ZERO], Vec::new());
    for (operand, shape) in operands.iter().zip(shapes) {
        let numbers = (table.len() as i128..).take(operand.len());
        inputs.push(Tensor::from_integers(DType::I64, shape, numbers).ok()?);
        table.extend(operand);
    }
    let result = whaam_reference::evaluate(op, &[], &[&inputs, others].concat()).ok()?;
    Some(result[0].integers().into_iter().map(|number| table[number as usize]).collect())
}
