//! Gives a KV cache to a decoder that was exported without one.
//!
//! If every node that depends on the tokens works position by position, or is a causal attention,
//! then a later token changes nothing that was computed for an earlier one. So each such node can run
//! on the new tokens alone, and attention gets inputs for the keys and values of the others.
//!
//! What depends only on positions, such as a mask, is still made for the whole sequence, and sliced.
//! Exporters have many formulas for those. Instead of knowing them, this file computes each for a
//! few lengths, and checks that it only grows at the end.

use std::collections::{HashMap, HashSet};

use whaam_ir::mask::QUERY_AXIS;
use whaam_ir::{
    Bindings, Builder, Composite, DType, Dim, Entry, Graph, Node, Op, Port, Program, Result,
    Tensor, Val, ValueId, bail, ensure, error,
};

use super::ProgramBuilder;
use super::inputs::feed;
use super::lengths::Lengths;
use crate::analysis::{ValueTable, dependents};
use crate::passes::dead::input_axes;

/// The lengths at which what depends on positions is compared with its start at a longer one.
const SHORT_LENGTHS: [usize; 2] = [1, 5];
const LONG_LENGTH: usize = 16;
/// The length of an encoder's input in that comparison.
const ENCODER_LENGTH: i64 = 3;
/// The operands of an attention that are its keys and its values.
const CACHED_OPERANDS: [usize; 2] = [1, 2];

/// A decoder in the form that exporters give one with a cache.
pub(super) struct WithCache {
    pub program: Program,
    /// The names of its new inputs.
    pub past: Vec<String>,
}

/// Takes a prepared program whose input `tokens` has the past and the new ones in one row. Its other
/// inputs must not grow with those.
pub(super) fn add_cache(old: &Program, tokens: &str, lengths: Lengths) -> Result<WithCache> {
    let keeps_state = !old.entries[0].updates.is_empty();
    ensure!(!keeps_state, Unsupported, "it has variables or draws random numbers");
    let graph = &old.graph;
    let tokens = feed(old, tokens)?;
    let reads_tokens = dependents(graph, &[tokens.value]);
    let Lengths { past, new, .. } = lengths;

    let builder = Builder::default();
    let mut program = ProgramBuilder::new(&builder);
    let mut inputs = HashMap::new();
    let new_tokens =
        program.add_feed(&tokens.name, tokens.ty.with_shape([tokens.ty.shape[0], new]));
    inputs.insert(tokens.value, new_tokens);
    for slot in &old.state {
        inputs.insert(slot.port.value, program.add_state(slot.clone()));
    }
    for Port { name, ty, value } in old.feeds.iter().filter(|port| port.name != tokens.name) {
        let grows = ty.shape.iter().any(|&dim| lengths.grows(dim));
        ensure!(!grows, Unsupported, "its input '{name}' grows with the tokens");
        inputs.insert(*value, program.add_feed(name, ty.clone()));
    }
    let inputs: Vec<_> = graph.inputs.iter().map(|input| inputs[input]).collect();

    // The axis of the positions, in each value that depends on the tokens.
    let mut token_axes = HashMap::from([(tokens.value, 1)]);
    let mut names = Vec::new();
    let mut presents = Vec::new();
    let outputs = builder.replay(graph, &inputs, |node, operands| {
        if !reads_tokens.any(&node.inputs) {
            return Ok(builder.copy(node, operands));
        }
        let Some(axes) = TokenAxes::of(graph, node, &reads_tokens, &token_axes, lengths) else {
            let name = node.op.name();
            return Err(node.origin.blame(error!(Unsupported, "{name} combines positions")));
        };
        token_axes.insert(node.outputs[0], axes.output);

        let mut operands = operands.to_vec();
        for (position, axis) in axes.inputs.into_iter().enumerate() {
            if let Some(axis) = axis
                && !reads_tokens[node.inputs[position]]
            {
                operands[position] = operands[position].narrow(axis, past, new);
            }
        }
        if is_self_attention(node, &reads_tokens) {
            for position in CACHED_OPERANDS {
                let added = operands[position];
                let name = format!("KV cache {}", names.len());
                let ty = added.ty().with_shape(added.shape_with(QUERY_AXIS, past));
                operands[position] =
                    builder.concat(&[program.add_feed(&name, ty), added], QUERY_AXIS);
                presents.push(operands[position].id);
                names.push(name);
            }
        }
        let mut op = node.op.clone();
        if let Op::Reshape(shape) | Op::Broadcast(shape) = &mut op {
            shape[axes.output] = new;
        }
        Ok(builder.node(op, &operands, node.regions.clone()))
    })?;
    let has_row_for_each_token = token_axes.get(&graph.outputs[0]) == Some(&1);
    ensure!(has_row_for_each_token, Unsupported, "its logits have no row for each token");
    check_only_grows(old, &reads_tokens, lengths)?;

    let entry =
        Entry { outputs: [vec![outputs[0].id], presents].concat(), ..old.entries[0].clone() };
    Ok(WithCache { program: program.finish(entry)?, past: names })
}

/// An attention to an encoder's keys and values is none, and works position by position.
fn is_self_attention(node: &Node, reads_tokens: &ValueTable<bool>) -> bool {
    matches!(node.op, Op::Composite(Composite::Attention(_)))
        && CACHED_OPERANDS.iter().all(|&position| reads_tokens[node.inputs[position]])
}

/// Where a node has the positions.
struct TokenAxes {
    output: usize,
    /// `None` for an input that is needed whole.
    inputs: Vec<Option<usize>>,
}

impl TokenAxes {
    /// It is `None` unless `node` can run on the new tokens alone, given a cache if it is an attention.
    fn of(
        graph: &Graph,
        node: &Node,
        reads_tokens: &ValueTable<bool>,
        token_axes: &HashMap<ValueId, usize>,
        lengths: Lengths,
    ) -> Option<Self> {
        let shape = &graph.ty(node.outputs[0]).shape;
        let growing: Vec<_> = (0..shape.len()).filter(|&axis| lengths.grows(shape[axis])).collect();
        let [output] = growing[..] else { return None };
        if shape[output] != lengths.past + lengths.new {
            return None;
        }

        let mut inputs = match node.op {
            // These stay out of `input_axes`, whose passes must not drop a check.
            Op::CheckIndex { .. } => vec![Some(output)],
            Op::Assert { .. } if !reads_tokens[node.inputs[1]] => vec![Some(output), None],
            _ => input_axes(graph, node, output)?,
        };
        if is_self_attention(node, reads_tokens) {
            if reads_tokens.any(&node.inputs[3..]) {
                return None;
            }
            for position in CACHED_OPERANDS {
                inputs[position] = Some(QUERY_AXIS);
            }
        }
        for (input, axis) in node.inputs.iter().zip(&inputs) {
            if reads_tokens[*input] && (axis.is_none() || token_axes.get(input) != axis.as_ref()) {
                return None;
            }
        }
        Some(Self { output, inputs })
    }
}

/// Fails unless a longer sequence leaves the masks and tables of the earlier positions as they were.
fn check_only_grows(
    program: &Program,
    reads_tokens: &ValueTable<bool>,
    lengths: Lengths,
) -> Result<()> {
    let corner = Dim::symbol("compared positions");
    let mut probe = position_values(&program.graph, reads_tokens, lengths, corner)?;
    probe.inputs.clear();
    let mut weights = Vec::new();
    for slot in &program.state {
        if let Some(tensor) = &slot.initial {
            probe.inputs.push(slot.port.value);
            weights.push(tensor.clone());
        }
    }
    let is_needed = probe.needed(&probe.outputs);
    for port in program.feeds.iter().filter(|port| is_needed[port.value.index()]) {
        probe.inputs.push(port.value);
        weights.push(ones_for(port)?);
    }
    let probe = probe.sliced(&probe.outputs);
    let run = |len: usize, compared: usize| -> Result<Vec<f64>> {
        let mut bindings = Bindings::assuming(ENCODER_LENGTH);
        bindings.bind(lengths.past, 0);
        bindings.bind(lengths.new, len as i64);
        bindings.bind(corner, compared as i64);
        let values = whaam_reference::run(&probe.bound(&mut bindings)?, &weights)?;
        Ok(values.iter().flat_map(Tensor::floats).collect())
    };

    let long = LONG_LENGTH.min(lengths.capacity);
    for short in SHORT_LENGTHS.map(|short| short.min(long)) {
        let mut pairs = run(short, short)?.into_iter().zip(run(long, short)?);
        if !pairs.all(|(alone, as_start)| {
            alone.total_cmp(&as_start).is_eq() || (alone - as_start).abs() < 1e-6
        }) {
            bail!(Unsupported, "it is not causal: a later token changes what earlier ones give");
        }
    }
    Ok(())
}

/// Stands for what an encoder gives, such as its mask.
fn ones_for(port: &Port) -> Result<Tensor> {
    let mut bindings = Bindings::assuming(ENCODER_LENGTH);
    let mut shape = Vec::new();
    for &dim in &port.ty.shape {
        shape.push(bindings.eval(dim)?.size().unwrap_or(0));
    }
    Tensor::from_floats(port.ty.dtype, &shape, std::iter::repeat_n(1.0, shape.iter().product()))
}

/// A graph for the first `corner` positions of all that changes with the length and meets the tokens.
/// A mask is given as the weights that it leads to, since only those matter.
fn position_values(
    graph: &Graph,
    reads_tokens: &ValueTable<bool>,
    lengths: Lengths,
    corner: Dim,
) -> Result<Graph> {
    let builder = Builder::extending(graph.clone());
    let mut reads_length = ValueTable::new(graph, false);
    let mut seen_masks = HashSet::new();
    let mut seen_values = HashSet::new();
    let mut values = Vec::new();
    for node in graph.nodes() {
        if !reads_tokens.any(&node.inputs) {
            if reads_length.any(&node.inputs) || node.dims().iter().any(|&dim| lengths.grows(dim)) {
                reads_length.set_all(&node.outputs, true);
            }
        } else if let Op::Composite(Composite::Attention(form)) = node.op
            && is_self_attention(node, reads_tokens)
        {
            if seen_masks.insert(&node.inputs[3..]) {
                let mask = form.mask(&node.inputs).map(|operand| builder.val(operand));
                let shape = mask.bias.shape_with(QUERY_AXIS, lengths.past + lengths.new);
                let zeros = builder.filled(DType::F32, &shape, 0.0);
                let identity = builder.positions(&shape, 2).equal(builder.positions(&shape, 3));
                let identity = identity.cast(DType::F32).broadcast(&shape);
                values.push(form.apply([zeros, zeros, identity], mask));
            }
        } else {
            for &input in &node.inputs {
                let source = match graph.producer(input) {
                    Some(Node { op: Op::Broadcast(_), inputs, .. }) => inputs[0],
                    _ => input,
                };
                if reads_length[source] && seen_values.insert(source) {
                    values.push(builder.val(source));
                }
            }
        }
    }

    let corners: Vec<_> =
        values.into_iter().map(|value| first_positions(value, lengths, corner)).collect();
    builder.finish(&corners)
}

fn first_positions(mut value: Val<'_>, lengths: Lengths, count: Dim) -> Val<'_> {
    for axis in 0..value.rank() {
        if lengths.grows(value.dim(axis)) {
            value = value.narrow(axis, 0, count);
        }
    }
    value
}
