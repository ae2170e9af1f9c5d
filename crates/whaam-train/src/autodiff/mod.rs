//! Reverse-mode automatic differentiation, from graph to graph.
//!
//! [`backpropagate`] walks a graph's nodes backwards, and for each adds the nodes that turn the
//! gradients of its outputs into those of its inputs. What it adds are ordinary nodes, so the
//! compiler optimises them like any others, and they can be differentiated in turn.
//!
//! A node is differentiated in the first of these ways that applies:
//!
//! 1. By its op's rule, in `rules.rs` for core ops and in `composite_rules.rs` for composites.
//! 2. If it is a branch or a loop, by another branch or loop (`branches.rs`, `loops.rs`).
//! 3. If it is a composite or a fused group, by differentiating the ops that it consists of.

mod branches;
mod composite_rules;
mod loops;
mod roots;
mod rules;

use std::collections::{HashMap, HashSet};

use whaam_ir::{
    Builder, Composite, Graph, Node, Op, Origin, Phase, Result, Val, ValueId, bail, error,
};

/// The gradient of a value, where `None` stands for zeros that need no computing.
type Gradient<'b> = Option<Val<'b>>;

/// Adds nodes for the gradients of a scalar with respect to each of `wrt`, and returns those.
///
/// Each of `seeds` is a value with the scalar's gradient for it. So `[(loss, 1)]` differentiates
/// `loss`. The result is `None` for a value that no gradient reaches.
pub fn backpropagate<'b>(
    b: &'b Builder,
    seeds: &[(Val<'b>, Val<'b>)],
    wrt: &[Val<'b>],
) -> Result<Vec<Option<Val<'b>>>> {
    backpropagate_from(b, 0, seeds, wrt)
}

/// The differentiable values that depend on any of `wrt` through `nodes`, and so have a gradient
/// that is worth computing.
pub fn varying_values(b: &Builder, nodes: &[Node], wrt: &[Val<'_>]) -> HashSet<ValueId> {
    let is_differentiable = |value: &ValueId| b.graph().ty(*value).dtype.is_differentiable();
    let mut varying: HashSet<_> =
        wrt.iter().map(|value| value.id).filter(is_differentiable).collect();
    for node in nodes {
        if node.op != Op::StopGradient && node.inputs.iter().any(|input| varying.contains(input)) {
            varying.extend(node.outputs.iter().copied().filter(is_differentiable));
        }
    }
    varying
}

/// The gradients that a backward walk has found so far.
struct GradientSums<'b> {
    /// Only these values get one.
    varying: HashSet<ValueId>,
    sums: HashMap<ValueId, Val<'b>>,
}

impl<'b> GradientSums<'b> {
    fn get(&self, value: ValueId) -> Gradient<'b> {
        self.sums.get(&value).copied()
    }

    /// A value that is read in several places gets a term from each.
    fn add(&mut self, value: ValueId, term: Val<'b>) {
        if self.varying.contains(&value) {
            let sum = self.get(value).map_or(term, |sum| sum + term);
            self.sums.insert(value, sum);
        }
    }
}

/// Like [`backpropagate`], but looks only at the nodes from position `first_node` on.
fn backpropagate_from<'b>(
    b: &'b Builder,
    first_node: usize,
    seeds: &[(Val<'b>, Val<'b>)],
    wrt: &[Val<'b>],
) -> Result<Vec<Gradient<'b>>> {
    let outer_origin = b.origin();
    // A copy, because the graph grows during the walk.
    let nodes = b.graph().nodes()[first_node..].to_vec();
    let mut gradients =
        GradientSums { varying: varying_values(b, &nodes, wrt), sums: HashMap::new() };
    for &(value, seed) in seeds {
        gradients.add(value.id, seed);
    }

    // All readers of a value come after its producer, so its gradient is complete in time.
    for node in nodes.iter().rev() {
        let of_outputs: Vec<_> = node.outputs.iter().map(|&output| gradients.get(output)).collect();
        if of_outputs.iter().all(Option::is_none) {
            continue;
        }
        b.set_origin(Origin { phase: Phase::Backward, ..node.origin.clone() });
        let is_wanted: Vec<_> =
            node.inputs.iter().map(|input| gradients.varying.contains(input)).collect();
        let of_inputs = input_gradients(b, node, &of_outputs, &is_wanted)?;
        for (&input, term) in node.inputs.iter().zip(of_inputs) {
            if let Some(term) = term {
                gradients.add(input, term);
            }
        }
        b.check()?;
    }

    b.set_origin(outer_origin);
    Ok(wrt.iter().map(|value| gradients.get(value.id)).collect())
}

/// The gradients of the inputs of `node`, given those of its outputs. They may stop short of the
/// last inputs, and need be right only where `is_wanted`.
fn input_gradients<'b>(
    b: &'b Builder,
    node: &Node,
    output_gradients: &[Gradient<'b>],
    is_wanted: &[bool],
) -> Result<Vec<Gradient<'b>>> {
    let inputs: Vec<_> = node.inputs.iter().map(|&input| b.val(input)).collect();
    let outputs: Vec<_> = node.outputs.iter().map(|&output| b.val(output)).collect();
    if let Some(gradients) = apply_rule(&node.op, &inputs, &outputs, output_gradients) {
        return Ok(gradients);
    }

    let call = Call { b, inputs: &inputs, output_gradients, is_wanted };
    match &node.op {
        Op::If => branches::gradients(&call, &node.regions),
        // By now a While has run, so its count is known and it is like any other loop.
        &Op::Loop { count, carried } | &Op::While { count, carried } => {
            loops::gradients(&call, &node.regions[0], count, carried)
        }
        Op::Fused => call.differentiate(&|| b.inline(&node.regions[0], &inputs)),
        Op::Composite(composite) => call.differentiate(&|| composite.decompose(b, &inputs)),
        Op::Host(op) => {
            Err(node.origin.blame(error!(Unsupported, "the op {} has no gradient", op.name)))
        }
        op => bail!(Internal, "{} has no gradient rule", op.name()),
    }
}

/// The gradients of the inputs of `op` by a rule, or `None` if no rule applies.
fn apply_rule<'b>(
    op: &Op,
    inputs: &[Val<'b>],
    outputs: &[Val<'b>],
    output_gradients: &[Gradient<'b>],
) -> Option<Vec<Gradient<'b>>> {
    match (op, output_gradients) {
        (Op::Host(op), _) => {
            let gradients = with_explicit_zeros(output_gradients, outputs);
            op.gradient.as_ref().map(|rule| rule([inputs, outputs, &gradients]))
        }
        (Op::Composite(Composite::Lstm), &[of_hidden, of_cells, None]) => {
            Some(composite_rules::lstm(inputs, outputs, of_hidden, of_cells))
        }
        // All other rules cover only the first output. A composite's further ones are saved for its
        // backward kernel, and get a gradient only when that is differentiated again.
        (_, [Some(gradient), others @ ..]) if others.iter().all(Option::is_none) => match op {
            Op::Composite(op) => composite_rules::gradients(op, inputs, outputs, *gradient),
            _ => rules::gradients(op, inputs, outputs[0], *gradient),
        },
        _ => None,
    }
}

/// The `gradients` of `values`, with a tensor of zeros for each that is `None`.
fn with_explicit_zeros<'b>(gradients: &[Gradient<'b>], values: &[Val<'b>]) -> Vec<Val<'b>> {
    let pairs = gradients.iter().zip(values);
    pairs.map(|(gradient, value)| gradient.unwrap_or_else(|| value.zeros_like())).collect()
}

/// The inverse of dropping the `None`s from `pattern`: `values` take the places of its `Some`s.
fn in_places_of<'v>(pattern: &[Gradient<'_>], values: &[Val<'v>]) -> Vec<Gradient<'v>> {
    let mut values = values.iter().copied();
    pattern.iter().map(|place| if place.is_some() { values.next() } else { None }).collect()
}

/// One for each of `is_wanted`: the next of `gradients` if it is true, and otherwise `None`.
fn where_wanted<'b>(
    is_wanted: &[bool],
    gradients: impl IntoIterator<Item = Gradient<'b>>,
) -> Vec<Gradient<'b>> {
    let mut gradients = gradients.into_iter();
    is_wanted.iter().map(|&wanted| if wanted { gradients.next().flatten() } else { None }).collect()
}

/// One application of an op or of a graph, whose inputs' gradients are to be found.
struct Call<'a, 'b> {
    b: &'b Builder,
    inputs: &'a [Val<'b>],
    output_gradients: &'a [Gradient<'b>],
    /// For each input, whether its gradient is needed.
    is_wanted: &'a [bool],
}

impl<'b> Call<'_, 'b> {
    /// Has `forward` add nodes that compute the outputs from the inputs, and differentiates those.
    fn differentiate(
        &self,
        forward: &dyn Fn() -> Result<Vec<Val<'b>>>,
    ) -> Result<Vec<Gradient<'b>>> {
        // A value that is passed twice gets its whole gradient in its first place.
        let mut seen = HashSet::new();
        let mut gets_gradient = Vec::new();
        let mut wrt = Vec::new();
        for (&input, &is_wanted) in self.inputs.iter().zip(self.is_wanted) {
            let is_first_wanted = is_wanted && seen.insert(input.id);
            gets_gradient.push(is_first_wanted);
            if is_first_wanted {
                wrt.push(input);
            }
        }

        let first_node = self.b.graph().nodes().len();
        let mut seeds = Vec::new();
        for (output, gradient) in forward()?.into_iter().zip(self.output_gradients) {
            if let Some(gradient) = *gradient {
                seeds.push((output, gradient));
            }
        }
        let gradients = backpropagate_from(self.b, first_node, &seeds, &wrt)?;
        Ok(where_wanted(&gets_gradient, gradients))
    }

    /// Runs `graph` on the inputs once more, and returns the gradients of only the wanted ones. They
    /// are to be a region's outputs, so zeros are explicit.
    fn differentiate_region(&self, graph: &Graph) -> Result<Vec<Val<'b>>> {
        let gradients = self.differentiate(&|| self.b.inline(graph, self.inputs))?;
        let gradients = with_explicit_zeros(&gradients, self.inputs);
        let mut wanted = Vec::new();
        for (gradient, &is_wanted) in gradients.into_iter().zip(self.is_wanted) {
            if is_wanted {
                wanted.push(gradient);
            }
        }
        Ok(wanted)
    }
}
