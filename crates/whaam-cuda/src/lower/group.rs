//! Kernels generated from graphs of elementwise ops, with or without reductions of whole rows.

use std::collections::HashMap;

use whaam_compile::bind::{View, group_name};
use whaam_ir::{Builder, DType, Graph, Op, Reduction, Result, TensorType, Val, ValueId, ensure};

use super::{Binder, emit};
use crate::code::{Code, THREADS, origin, put, scalar};

/// From this many elements on, a thread takes several, so that more loads are under way.
const UNROLLED_FROM: usize = 1 << 16;

type Variables = HashMap<ValueId, String>;

/// A graph in one iteration space, to which all its values broadcast.
pub(super) struct Group {
    graph: Graph,
    shape: Vec<usize>,
    /// The values that are in memory.
    views: HashMap<ValueId, View>,
}

fn reduction(op: &Op) -> Option<Reduction> {
    match *op {
        Op::Reduce(reduction, _) => Some(reduction),
        Op::SumTo(_) => Some(Reduction::Sum),
        _ => None,
    }
}

/// The graph of `formula` on values like `inputs`.
pub(super) fn traced(
    inputs: &[View],
    formula: impl for<'b> FnOnce(&'b Builder, &[Val<'b>]) -> Result<Vec<Val<'b>>>,
) -> Result<Graph> {
    let b = Builder::default();
    let inputs = inputs.iter().map(|view| b.input(TensorType::known(view.dtype, &view.shape)));
    b.finish(&formula(&b, &Vec::from_iter(inputs))?)
}

/// Writes each of `results` to its target, at all positions of the first. All are computed before any
/// is stored, so a target may be an operand.
pub(super) fn map(
    targets: &[View],
    operands: &[View],
    results: impl FnOnce(&mut Code, &[String]) -> Vec<String>,
) -> Code {
    let (mut code, lead) = (Code::default(), &targets[0]);
    let each = if lead.count() >= UNROLLED_FROM { 4 } else { 1 };
    code.grid([lead.count().div_ceil(each * THREADS), 1]);
    put!(
        code,
        "const unsigned count = {}, first = blockIdx.x * {each} * THREADS + threadIdx.x;",
        code.int(lead.count())
    );
    for (at, target) in targets.iter().enumerate() {
        put!(
            code,
            "{} results{at}[{each}]; int offsets{at}[{each}];",
            scalar::type_name(target.dtype)
        );
    }
    let turns = format!("#pragma unroll\nfor (int turn = 0; turn < {each}; turn++)");
    put!(code, "{turns} {{\nunsigned own = smaller(first + turn * THREADS, count - 1);");
    let mut position = origin(lead.rank());
    code.locate("own", (&lead.shape, &lead.order()), &[targets, operands].concat(), &mut position);
    for (at, result) in results(&mut code, &position).iter().enumerate() {
        put!(
            code,
            "results{at}[turn] = {result}, offsets{at}[turn] = {};",
            code.offset(&targets[at], &position)
        );
    }
    put!(code, "}}\n{turns} if (first + turn * THREADS < count) {{");
    for (at, target) in targets.iter().enumerate() {
        put!(code, "{}[offsets{at}[turn]] = results{at}[turn];", code.target(target));
    }
    code.line("}");
    code
}

impl Group {
    pub fn new(b: &mut Binder<'_>, graph: &Graph, inputs: &[View]) -> Result<Self> {
        let plain = Builder::default();
        let outputs =
            plain.replay(graph, &plain.inputs_like(graph), |node, inputs| match &node.op {
                Op::Composite(composite) => composite.decompose(&plain, inputs),
                _ => Ok(plain.copy(node, inputs)),
            })?;
        let graph = plain.finish(&outputs)?;
        let graph = graph.sliced(&graph.outputs);
        let mut shape = graph.ty(graph.outputs[0]).sizes()?;
        let mut views: HashMap<_, _> =
            graph.inputs.iter().copied().zip(inputs.iter().cloned()).collect();
        for node in graph.nodes() {
            let own = graph.ty(node.outputs[0]).sizes()?;
            let operands: Option<Vec<_>> =
                node.inputs.iter().map(|input| views.get(input).cloned()).collect();
            if reduction(&node.op).is_some() {
                shape = graph.ty(node.inputs[0]).sizes()?;
            } else if let Some(operands) = operands.filter(|_| !node.op.is_elementwise()) {
                views.extend(
                    b.lower_as_view(&node.op, &operands, &own)?.map(|view| (node.outputs[0], view)),
                );
            } else {
                let keeps_positions = node.op.is_elementwise()
                    || matches!(node.op, Op::Broadcast(_) | Op::StopGradient);
                ensure!(keeps_positions, Internal, "{} cannot be part of a group", node.op.name());
            }
        }
        // Only what is loaded must fit the iteration space.
        let loaded = graph.nodes().iter().filter(|node| !views.contains_key(&node.outputs[0]));
        let loaded = loaded.flat_map(|node| &node.inputs).chain(&graph.outputs);
        let views = loaded
            .filter_map(|value| Some((*value, views.get(value)?.broadcast(&shape))))
            .collect();
        Ok(Self { graph, shape, views })
    }

    pub fn operands(&self) -> Vec<View> {
        self.views.values().cloned().collect()
    }

    /// The variable that holds `value` at a position, computed unless it is `known`.
    fn variable(
        &self,
        code: &mut Code,
        known: &mut Variables,
        at: &[String],
        value: ValueId,
    ) -> String {
        if let Some(name) = known.get(&value) {
            return name.clone();
        }
        let expression = match (self.views.get(&value), self.graph.producer(value)) {
            (Some(view), _) => code.element(view, at),
            (None, Some(node)) => {
                let mut operands = Vec::from_iter(
                    node.inputs.iter().map(|&input| self.variable(code, known, at, input)),
                );
                match node.op.is_view() {
                    true => operands.remove(0),
                    false => {
                        scalar::apply(&node.op, self.graph.ty(node.inputs[0]).dtype, &operands)
                    }
                }
            }
            (None, None) => unreachable!("inputs are in memory"),
        };
        let name = code.local(scalar::type_name(self.graph.ty(value).dtype), expression);
        known.insert(value, name.clone());
        name
    }

    /// The outputs at a position, of a group without reductions.
    pub fn results(&self, code: &mut Code, at: &[String]) -> Vec<String> {
        let mut known = Variables::new();
        self.graph
            .outputs
            .iter()
            .map(|&output| self.variable(code, &mut known, at, output))
            .collect()
    }

    /// One pass over each row for each reduction, and one for the results. Between them only what is
    /// the same for a whole row is kept.
    fn rows(&self, targets: &[View]) -> Code {
        let (mut code, last) = (Code::default(), self.shape.len() - 1);
        let (row, mut at) =
            (code.row(self.shape[..last].iter().product(), self.shape[last]), origin(last + 1));
        let outer = Vec::from_iter(targets[0].order().into_iter().filter(|&axis| axis != last));
        code.locate(&row, (&self.shape, &outer), &[targets, &self.operands()].concat(), &mut at);
        let pass = format!(
            "for (unsigned column = lane; column < {}; column += lanes) {{",
            code.int(self.shape[last])
        );
        let (mut known, in_pass) = (Variables::new(), [&at[..last], &["column".into()]].concat());
        for node in
            self.graph.nodes().iter().filter(|node| !self.views.contains_key(&node.outputs[0]))
        {
            for input in &node.inputs {
                if self.views.get(input).is_some_and(|view| view.repeats_along(last)) {
                    self.variable(&mut code, &mut known, &at, *input);
                }
            }
            if let Some(reduction) = reduction(&node.op) {
                let total = code.local("float", scalar::neutral(reduction, DType::F32));
                put!(code, "#pragma unroll 4\n{pass}");
                let term = self.variable(&mut code, &mut known.clone(), &in_pass, node.inputs[0]);
                put!(code, "{total} = {};\n}}", scalar::combine(reduction, &total, &term));
                put!(code, "{total} = across<{}>({total}, lanes);", reduction == Reduction::Max);
                known.insert(node.outputs[0], total);
            } else if !node.inputs.is_empty()
                && node.inputs.iter().all(|input| known.contains_key(input))
            {
                self.variable(&mut code, &mut known, &at, node.outputs[0]);
            }
        }
        for (target, &output) in targets.iter().zip(&self.graph.outputs) {
            let (start, at) =
                if target.width() == 1 { ("if (lane == 0) {", &at) } else { (&*pass, &in_pass) };
            code.line(start);
            let result = self.variable(&mut code, &mut known.clone(), at, output);
            put!(code, "{} = {result};\n}}", code.place(target, at));
        }
        code
    }

    pub fn emit(&self, b: &mut Binder<'_>, name: &str, targets: &[View]) {
        let code = match self.graph.nodes().iter().any(|node| reduction(&node.op).is_some()) {
            true => self.rows(targets),
            false => map(targets, &self.operands(), |code, at| self.results(code, at)),
        };
        emit(b, name, code);
    }
}

/// Adds a kernel that writes `formula` of `inputs` to `targets`.
pub(super) fn compute(
    b: &mut Binder<'_>,
    name: &str,
    [inputs, targets]: [&[View]; 2],
    formula: impl for<'b> FnOnce(&'b Builder, &[Val<'b>]) -> Result<Vec<Val<'b>>>,
) -> Result<()> {
    Group::new(b, &traced(inputs, formula)?, inputs).map(|group| group.emit(b, name, targets))
}

pub(super) fn fused(b: &mut Binder<'_>, graph: &Graph) -> Result<View> {
    let (group, output) = (Group::new(b, graph, &b.inputs())?, b.group_output(graph, View::order));
    group.emit(b, &group_name(graph), std::slice::from_ref(&output));
    Ok(output)
}
