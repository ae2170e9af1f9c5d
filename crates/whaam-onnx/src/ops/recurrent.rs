//! The recurrent layers RNN, GRU and LSTM.
//!
//! A cell's gates are `x W^T + h R^T + biases`. The first matmul does not depend on the state, so it is
//! done once for all steps, and only the second is in the loop. The usual LSTM and GRU are composites
//! with kernels of their own, and every other cell is a loop in the graph.
//!
//! The letters are those of ONNX's formulas: `h` is the hidden state, and `c` an LSTM's cell state.

use whaam_ir::{Composite, Dim, Reduction, Result, Val, ensure};

use super::activations::{NamedActivation, clamp};
use super::index::{reverse_each, sequence_lengths};
use super::quantize::dynamically_rounded;
use crate::import::node::Node;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "RNN" 1 Exact Wide => recurrent_layer(n, Cell::Rnn)?;
    "GRU" 1 Exact Wide => recurrent_layer(n, Cell::Gru)?;
    "LSTM" 1 Exact Wide => recurrent_layer(n, Cell::Lstm)?;
}

// The optional inputs. An LSTM's initial `c` follows its initial `h`.
const BIASES: usize = 3;
const SEQUENCE_LENGTHS: usize = 4;
const INITIAL_STATES: usize = 5;
const PEEPHOLES: usize = 7;

#[derive(Clone, Copy)]
enum Cell {
    Rnn,
    Gru,
    Lstm,
    /// It rounds `x` and `h` to 8 bits before their matmuls, each to its range over the whole batch.
    QuantizedLstm,
}

impl Cell {
    fn default_activations(self) -> &'static [&'static str] {
        match self {
            Self::Rnn => &["Tanh"],
            Self::Gru => &["Sigmoid", "Tanh"],
            Self::Lstm | Self::QuantizedLstm => &["Sigmoid", "Tanh", "Tanh"],
        }
    }

    fn state_count(self) -> usize {
        match self {
            Self::Rnn | Self::Gru => 1,
            Self::Lstm | Self::QuantizedLstm => 2,
        }
    }
}

#[derive(Clone, Copy)]
enum Direction {
    Forward,
    Reverse,
}

impl Direction {
    /// Puts `[steps, batch, ...]` into the order in which the cell reads it, or back again.
    fn reorder<'b>(self, x: Val<'b>, lens: Option<Val<'b>>) -> Val<'b> {
        match (self, lens) {
            (Self::Forward, _) => x,
            (Self::Reverse, None) => x.flip(0),
            (Self::Reverse, Some(lens)) => reverse_each(x, lens),
        }
    }
}

/// The activations of one direction.
struct Activations {
    functions: Vec<NamedActivation>,
    /// The largest magnitude that goes into an activation.
    clip: Option<f64>,
    /// Whether they are the cell's defaults without a clip, which is what the composites compute.
    are_default: bool,
}

impl Activations {
    /// Reads them for each of the node's directions.
    fn of(n: &Node<'_, '_>, cell: Cell, directions: usize) -> Result<Vec<Self>> {
        let defaults = cell.default_activations();
        let stated = n.strings("activations")?;
        let mut names: Vec<_> = stated.iter().map(String::as_str).collect();
        if names.is_empty() {
            names = defaults.repeat(directions);
        }
        let expected = defaults.len() * directions;
        ensure!(names.len() >= expected, Model, "expected {expected} activations");
        let mut alphas = n.floats("activation_alpha")?.unwrap_or_default().iter().copied();
        let mut betas = n.floats("activation_beta")?.unwrap_or_default().iter().copied();
        let clip = n.optional_float("clip")?.map(f64::from);

        let mut per_direction = Vec::new();
        for names in names[..expected].chunks(defaults.len()) {
            let mut functions = Vec::new();
            for name in names {
                functions.push(NamedActivation::new(name, &mut alphas, &mut betas)?);
            }
            let has_default_names = names
                .iter()
                .zip(defaults)
                .all(|(name, default)| name.eq_ignore_ascii_case(default));
            per_direction.push(Self {
                functions,
                clip,
                are_default: has_default_names && clip.is_none(),
            });
        }
        Ok(per_direction)
    }

    /// Clips `x`, and applies the function at `position`.
    fn apply<'r>(&self, position: usize, x: Val<'r>) -> Val<'r> {
        let clipped = self.clip.map_or(x, |limit| clamp(x, -limit, limit));
        self.functions[position].apply(clipped)
    }
}

/// The operands of one direction, with time running forwards.
struct Operands<'b> {
    /// `x W^T`, as `[steps, batch, gates * hidden]`.
    projected: Val<'b>,
    /// `R`, as `[gates * hidden, hidden]`.
    recurrence: Val<'b>,
    input_bias: Val<'b>,
    recurrent_bias: Val<'b>,
    /// Each state before the first step, as `[batch, hidden]`.
    initial: Vec<Val<'b>>,
    peepholes: Option<Val<'b>>,
    activations: Activations,
}

/// ONNX Runtime's DynamicQuantizeLSTM, for a node whose weights have been decoded.
pub(super) fn quantized_lstm<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    recurrent_layer(n, Cell::QuantizedLstm)
}

/// Gives `h` after every step, and then each state after the last step. Steps beyond a sequence's
/// length are computed, and then dropped.
fn recurrent_layer<'b>(n: &Node<'_, 'b>, cell: Cell) -> Result<Vec<Val<'b>>> {
    n.ignore(&["output_sequence"]);
    let directions: &[Direction] =
        match n.choice("direction", &["forward", "reverse", "bidirectional"])? {
            "forward" => &[Direction::Forward],
            "reverse" => &[Direction::Reverse],
            _ => &[Direction::Forward, Direction::Reverse],
        };
    // Everything here has the batch on axis 1. With this layout, inputs and outputs have it first.
    let is_batch_first = n.flag("layout", false)?;
    let swap_layout = |x: Val<'b>| if is_batch_first { x.permute(&[1, 0, 2]) } else { x };

    let mut x = swap_layout(n.input_with_rank(0, 3)?);
    let weights = n.input_with_rank(1, 3)?;
    let (recurrences, [stored_directions, gate_width, hidden]) = n.shaped(2)?;
    let stated_hidden = n.optional_int("hidden_size")?.map_or(hidden, Dim::from);
    ensure!(
        !stated_hidden.contradicts(hidden)
            && !stored_directions.contradicts(directions.len().into()),
        Model,
        "the recurrent weight {} does not fit hidden_size and direction",
        recurrences.ty()
    );
    let batch = x.dim(1);
    let lens = match n.optional(SEQUENCE_LENGTHS) {
        Some(_) => Some(sequence_lengths(n, SEQUENCE_LENGTHS, x.dim(0))?.reshape(&[batch])),
        None => None,
    };

    if matches!(cell, Cell::QuantizedLstm) {
        // The range is that of all steps up to the end of the longest sequence.
        let longest = lens.map(|lens| lens.reduce(Reduction::Max, &[0]));
        x = dynamically_rounded(zero_beyond(x, longest));
    }

    let mut sequences = Vec::new();
    let mut final_states = vec![Vec::new(); cell.state_count()];
    for (index, activations) in Activations::of(n, cell, directions.len())?.into_iter().enumerate()
    {
        let direction = directions[index];
        let [input_bias, recurrent_bias] = match n.optional(BIASES) {
            Some(biases) => biases.layer(0, index).chunks(0),
            None => [n.b.filled(x.dtype(), &[gate_width], 0.0); 2],
        };
        let ordered = direction.reorder(zero_beyond(x, lens), lens);
        let projected = ordered.matmul(weights.layer(0, index).transpose());
        let recurrence = recurrences.layer(0, index);
        let mut initial = Vec::new();
        for state in 0..cell.state_count() {
            initial.push(match n.optional(INITIAL_STATES + state) {
                Some(states) => swap_layout(states).layer(0, index).reshape(&[batch, hidden]),
                None => n.b.filled(x.dtype(), &[batch, hidden], 0.0),
            });
        }
        let peepholes = n.optional(PEEPHOLES).map(|peepholes| peepholes.layer(0, index));

        let operands = Operands {
            projected,
            recurrence,
            input_bias,
            recurrent_bias,
            initial,
            peepholes,
            activations,
        };
        // Each state after each step, as `[steps, batch, hidden]`.
        let histories = match cell {
            Cell::Rnn => rnn(operands)?,
            Cell::Gru => gru(operands, n.flag("linear_before_reset", false)?)?,
            Cell::Lstm => lstm(operands, n.flag("input_forget", false)?, None)?,
            Cell::QuantizedLstm => {
                let lens = lens.unwrap_or_else(|| n.b.dim_value(x.dim(0)).broadcast(&[batch]));
                lstm(operands, n.flag("input_forget", false)?, Some(lens))?
            }
        };
        sequences.push(direction.reorder(zero_beyond(histories[0], lens), lens).unsqueeze(1));
        for (finals, history) in final_states.iter_mut().zip(histories) {
            finals.push(last_step(history, lens, [x.dim(0), batch]));
        }
    }

    let y = n.b.concat(&sequences, 1);
    let mut outputs = vec![if is_batch_first { y.move_axis(2, 0) } else { y }];
    outputs.extend(final_states.iter().map(|finals| swap_layout(n.b.concat(finals, 0))));
    Ok(outputs)
}

/// `[steps, batch, features]` with zeros in the steps beyond each sequence's length.
fn zero_beyond<'b>(x: Val<'b>, lens: Option<Val<'b>>) -> Val<'b> {
    let Some(lens) = lens else { return x };
    x.builder.positions(&x.shape(), 0).less(lens.unsqueeze(1)).select(x, 0.0)
}

/// The state after each sequence's last step, as `[1, batch, hidden]`.
fn last_step<'b>(history: Val<'b>, lens: Option<Val<'b>>, [steps, batch]: [Dim; 2]) -> Val<'b> {
    let Some(lens) = lens else { return history.narrow(0, steps - 1, 1) };
    // An empty sequence has a negative index, for which a gather gives zeros.
    history.indexed_by(&[lens - 1.0, history.builder.iota(batch)], &[batch]).gather().unsqueeze(0)
}

// A loop's body gives each state twice: to carry it to the next step, and to stack it. The cells
// return the stacks.

fn rnn(operands: Operands<'_>) -> Result<Vec<Val<'_>>> {
    let Operands { projected, recurrence, initial, activations, .. } = operands;
    let biased = projected + (operands.input_bias + operands.recurrent_bias);
    let outputs = projected.recur(
        [initial[0]],
        [biased, recurrence],
        |step, [h], [biased, recurrence]| {
            let h = activations.apply(0, biased.gather(0, step) + h.matmul(recurrence.transpose()));
            vec![h, h]
        },
    )?;
    Ok(vec![outputs[1]])
}

/// If it `couples_gates`, the forget gate is one minus the input gate. With `quantized_lens`, the
/// lengths of the sequences, `h` is rounded to 8 bits before its matmul.
fn lstm<'b>(
    operands: Operands<'b>,
    couples_gates: bool,
    quantized_lens: Option<Val<'b>>,
) -> Result<Vec<Val<'b>>> {
    let Operands { projected, recurrence, initial, peepholes, activations, .. } = operands;
    let b = projected.builder;
    let biased = projected + (operands.input_bias + operands.recurrent_bias);
    if activations.are_default && peepholes.is_none() && !couples_gates && quantized_lens.is_none()
    {
        return Ok(b
            .ops::<2>(Composite::Lstm, &[biased, recurrence, initial[0], initial[1]])
            .into());
    }

    let hidden = recurrence.dim(1);
    let peepholes = peepholes.unwrap_or_else(|| b.filled(recurrence.dtype(), &[hidden * 3], 0.0));
    let lens = quantized_lens.unwrap_or_else(|| b.dim_value(biased.dim(0)));
    let captures = [biased, recurrence, peepholes, lens];
    let outputs = biased.recur([initial[0], initial[1]], captures, |step, [h, c], captures| {
        let [biased, recurrence, peepholes, lens] = captures;
        let h = if quantized_lens.is_some() {
            // A sequence that has ended must not widen the range of the others.
            dynamically_rounded(step.at_most(lens).unsqueeze(1).select(h, 0.0))
        } else {
            h
        };
        let gates = biased.gather(0, step) + h.matmul(recurrence.transpose());
        let [input, output, forget, candidate] = gates.chunks(1);
        let [input_peephole, output_peephole, forget_peephole] = peepholes.chunks(0);

        let input = activations.apply(0, input + input_peephole * c);
        let forget = if couples_gates {
            1.0 - input
        } else {
            activations.apply(0, forget + forget_peephole * c)
        };
        let c = forget * c + input * activations.apply(1, candidate);
        let output = activations.apply(0, output + output_peephole * c);
        // The clip applies to the gates, and not to the cell state.
        let h = output * activations.functions[2].apply(c);
        vec![h, c, h, c]
    })?;
    Ok(vec![outputs[2], outputs[3]])
}

/// The reset gate scales the state before its matmul, or if it `resets_after_matmul`, the result. The
/// second is what PyTorch and the composite compute.
fn gru<'b>(operands: Operands<'b>, resets_after_matmul: bool) -> Result<Vec<Val<'b>>> {
    let Operands { projected, recurrence, initial, activations, .. } = operands;
    let b = projected.builder;
    let hidden = recurrence.dim(1);
    // The update and reset gates come first, and the candidate for the next state last.
    let split =
        |x: Val<'b>, axis| [x.narrow(axis, 0, hidden * 2), x.narrow(axis, hidden * 2, hidden)];
    let [gate_bias, candidate_bias] = split(operands.recurrent_bias, 0);
    let [gate_inputs, candidate_inputs] = split(projected + operands.input_bias, 2);
    if resets_after_matmul && activations.are_default {
        let gate_inputs = gate_inputs + gate_bias;
        let candidate_bias = candidate_bias.broadcast(&candidate_inputs.shape());
        let inputs = b.concat(&[gate_inputs, candidate_bias, candidate_inputs], 2);
        return Ok(vec![b.op(Composite::Gru, &[inputs, recurrence, initial[0]])]);
    }

    let [gate_weight, candidate_weight] = split(recurrence, 0).map(Val::transpose);
    let captures =
        [gate_inputs + gate_bias, candidate_inputs, gate_weight, candidate_weight, candidate_bias];
    let outputs = projected.recur([initial[0]], captures, |step, [h], captures| {
        let [gate_inputs, candidate_inputs, gate_weight, candidate_weight, candidate_bias] =
            captures;
        let gates = activations.apply(0, gate_inputs.gather(0, step) + h.matmul(gate_weight));
        let [update, reset] = gates.chunks(1);

        let from_input = candidate_inputs.gather(0, step);
        let from_state = if resets_after_matmul {
            reset * (h.matmul(candidate_weight) + candidate_bias)
        } else {
            (reset * h).matmul(candidate_weight) + candidate_bias
        };
        let candidate = activations.apply(1, from_input + from_state);
        let h = update * (h - candidate) + candidate;
        vec![h, h]
    })?;
    Ok(vec![outputs[1]])
}
