//! Reverse-mode differentiation.

use std::collections::{HashMap, HashSet};

use whaam_ir::{Builder, Node, Op, Origin, Phase, Result, Val, ValueId, bail, error};

mod control;
mod rules;

/// The gradient of a value, where `None` stands for zeros that need no computing.
pub(crate) type Gradient<'b> = Option<Val<'b>>;

/// Adds nodes for the gradient of `sum(value * seed)` over `seeds`, with respect to each of `wrt`.
/// The result is `None` for a value that no gradient reaches.
pub fn backpropagate<'b>(
    b: &'b Builder,
    seeds: &[(Val<'b>, Val<'b>)],
    wrt: &[Val<'b>],
) -> Result<Vec<Option<Val<'b>>>> {
    sweep(b, 0, seeds, wrt)
}

/// Like [`backpropagate`], looking only at the nodes from `first_node` on.
fn sweep<'b>(
    b: &'b Builder,
    first_node: usize,
    seeds: &[(Val<'b>, Val<'b>)],
    wrt: &[Val<'b>],
) -> Result<Vec<Gradient<'b>>> {
    let outer = b.origin();
    let nodes = b.graph().nodes()[first_node..].to_vec();
    let varying = varying_values(b, &nodes, wrt);
    let mut gradients = HashMap::<ValueId, Val<'b>>::new();
    let accumulate = |gradients: &mut HashMap<_, _>, value: ValueId, term: Val<'b>| {
        if varying.contains(&value) {
            gradients.entry(value).and_modify(|sum| *sum = *sum + term).or_insert(term);
        }
    };
    for &(value, seed) in seeds {
        accumulate(&mut gradients, value.id, seed);
    }
    for node in nodes.iter().rev() {
        let incoming: Vec<_> = node.outputs.iter().map(|id| gradients.get(id).copied()).collect();
        if incoming.iter().all(Option::is_none) {
            continue;
        }
        b.set_origin(Origin { phase: Phase::Backward, ..node.origin.clone() });
        let wanted: Vec<_> = node.inputs.iter().map(|input| varying.contains(input)).collect();
        for (&input, term) in node.inputs.iter().zip(pull_back(b, node, &incoming, &wanted)?) {
            term.into_iter().for_each(|term| accumulate(&mut gradients, input, term));
        }
        b.check()?;
    }
    b.set_origin(outer);
    Ok(wrt.iter().map(|value| gradients.get(&value.id).copied()).collect())
}

/// The floats, and the lists, that change when `wrt` changes.
pub fn varying_values(b: &Builder, nodes: &[Node], wrt: &[Val<'_>]) -> HashSet<ValueId> {
    let is_float = |value: &ValueId| b.graph().ty(*value).dtype.is_differentiable();
    let mut varying: HashSet<_> = wrt.iter().map(|value| value.id).filter(is_float).collect();
    for node in nodes.iter().filter(|node| node.op != Op::StopGradient) {
        if node.inputs.iter().any(|input| varying.contains(input)) {
            varying.extend(node.outputs.iter().copied().filter(is_float));
        }
    }
    varying
}

/// The gradients of the inputs of `node`, given those of its outputs.
fn pull_back<'b>(
    b: &'b Builder,
    node: &Node,
    incoming: &[Gradient<'b>],
    wanted: &[bool],
) -> Result<Vec<Gradient<'b>>> {
    let handles = |values: &[ValueId]| values.iter().map(|&id| b.val(id)).collect::<Vec<_>>();
    let (inputs, outputs) = (handles(&node.inputs), handles(&node.outputs));
    if let Some(terms) = rules::gradients(&node.op, &inputs, &outputs, incoming) {
        return Ok(terms);
    }
    match &node.op {
        Op::If => control::branch_gradients(&node.regions, &inputs, incoming, wanted),
        &Op::Loop { count, carried } | &Op::While { count, carried } => {
            control::loop_gradients(&node.regions[0], count, carried, &inputs, incoming, wanted)
        }
        Op::Fused => through(b, &inputs, incoming, wanted, |x| b.inline(&node.regions[0], x)),
        Op::Composite(composite) => {
            through(b, &inputs, incoming, wanted, |x| composite.decompose(b, x))
        }
        Op::Host(op) => {
            Err(node.origin.blame(error!(Unsupported, "the op {} has no gradient", op.name)))
        }
        op => bail!(Internal, "{} has no gradient rule", op.name()),
    }
}

/// Differentiates whatever `compute` adds to the graph when it is applied to `inputs`.
pub(crate) fn through<'b>(
    b: &'b Builder,
    inputs: &[Val<'b>],
    incoming: &[Gradient<'b>],
    wanted: &[bool],
    compute: impl FnOnce(&[Val<'b>]) -> Result<Vec<Val<'b>>>,
) -> Result<Vec<Gradient<'b>>> {
    // A value that is passed twice gets its whole gradient once.
    let mut seen = HashSet::new();
    let chosen: Vec<_> = inputs.iter().zip(wanted).map(|(x, &w)| w && seen.insert(x.id)).collect();
    let wrt: Vec<_> =
        inputs.iter().zip(&chosen).filter(|pair| *pair.1).map(|pair| *pair.0).collect();
    let first_node = b.graph().nodes().len();
    let outputs = compute(inputs)?.into_iter().zip(incoming);
    let seeds: Vec<_> = outputs.filter_map(|(output, seed)| Some((output, (*seed)?))).collect();
    let mut terms = sweep(b, first_node, &seeds, &wrt)?.into_iter();
    Ok(chosen
        .into_iter()
        .map(|chosen| if chosen { terms.next().flatten() } else { None })
        .collect())
}
