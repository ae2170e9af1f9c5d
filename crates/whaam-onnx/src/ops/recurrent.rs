//! Recurrent layers. The products with the inputs are hoisted out of the recurrence, as one product
//! over all steps. The usual LSTM and GRU are composites, and every other cell is a loop.

use whaam_ir::{Composite, Dim, Result, Val, ensure};

use super::activations::{NamedActivation, clamp};
use super::index::{reverse_each, sequence_lengths};
use crate::import::node::Node;

operators! { n:
    "RNN" 1 Exact Wide => recurrent(n, &["Tanh"], plain)?;
    "GRU" 1 Exact Wide => recurrent(n, &["Sigmoid", "Tanh"], |layer| gru(layer, n.flag("linear_before_reset", false)?))?;
    "LSTM" 1 Exact Wide => recurrent(n, &["Sigmoid", "Tanh", "Tanh"], |layer| lstm(layer, n.flag("input_forget", false)?))?;
}

/// The activations of one direction.
struct Gates {
    functions: Vec<NamedActivation>,
    clip: Option<f64>,
    are_usual: bool,
}

impl Gates {
    fn apply<'r>(&self, which: usize, x: Val<'r>) -> Val<'r> {
        self.functions[which].apply(self.clip.map_or(x, |limit| clamp(x, -limit, limit)))
    }
}

/// The operands of one direction, with time running forwards.
struct Layer<'b, const STATES: usize> {
    /// The inputs' product, without a bias.
    terms: Val<'b>,
    r: Val<'b>,
    /// The biases of the inputs' product and of the recurrent one.
    biases: [Val<'b>; 2],
    first: [Val<'b>; STATES],
    peepholes: Option<Val<'b>>,
    gates: Gates,
}

fn gates(n: &Node<'_, '_>, usual: &[&str], directions: usize) -> Result<Vec<Gates>> {
    let given = n.strings("activations")?;
    let names = if given.is_empty() {
        usual.repeat(directions)
    } else {
        given.iter().map(String::as_str).collect()
    };
    ensure!(
        names.len() >= usual.len() * directions,
        Model,
        "expected {} activations",
        usual.len() * directions
    );
    let [mut alphas, mut betas] = [n.floats("activation_alpha")?, n.floats("activation_beta")?]
        .map(|own| own.into_iter().flatten().copied());
    let clip = n.optional_float("clip")?.map(f64::from);
    let direction = |names: &[&str]| {
        let functions = names
            .iter()
            .map(|name| NamedActivation::new(name, &mut alphas, &mut betas))
            .collect::<Result<_>>()?;
        Ok(Gates {
            functions,
            clip,
            are_usual: clip.is_none()
                && names.iter().zip(usual).all(|(a, b)| a.eq_ignore_ascii_case(b)),
        })
    };
    names.chunks(usual.len()).take(directions).map(direction).collect()
}

/// Applies `layer`, which gives each state after each step, in every direction. Steps beyond a
/// sequence's length are computed and then dropped.
fn recurrent<'b, const STATES: usize>(
    n: &Node<'_, 'b>,
    usual: &[&str],
    layer: impl Fn(Layer<'b, STATES>) -> Result<[Val<'b>; STATES]>,
) -> Result<Vec<Val<'b>>> {
    n.ignore(&["output_sequence"]);
    let reversed: &[bool] = match n.choice("direction", &["forward", "reverse", "bidirectional"])? {
        "forward" => &[false],
        "reverse" => &[true],
        _ => &[false, true],
    };
    let is_batch_first = n.flag("layout", false)?;
    let reorient = |x: Val<'b>| if is_batch_first { x.permute(&[1, 0, 2]) } else { x };
    let (x, w, r) = (reorient(n.shaped::<3>(0)?.0), n.shaped::<3>(1)?.0, n.shaped::<3>(2)?.0);
    let stated = n.optional_int("hidden_size")?.map_or(r.dim(2), Into::into);
    let fits = !stated.contradicts(r.dim(2)) && !r.dim(0).contradicts(reversed.len().into());
    ensure!(fits, Model, "the recurrent weight {} does not fit hidden_size and direction", r.ty());
    let (steps, batch) = (x.dim(0), x.dim(1));
    let lens = n
        .optional(4)
        .map(|_| sequence_lengths(n, 4, steps).map(|lens| lens.reshape(&[batch])))
        .transpose()?;
    let masked = |x: Val<'b>| {
        lens.map_or(x, |lens| n.b.positions(&x.shape(), 0).less(lens.unsqueeze(1)).select(x, 0.0))
    };

    let zeros = |shape: &[_]| n.b.filled(x.dtype(), shape, 0.0);
    let (mut sequences, mut last_states) = (Vec::new(), [const { Vec::new() }; STATES]);
    for (direction, (&is_reversed, gates)) in
        reversed.iter().zip(gates(n, usual, reversed.len())?).enumerate()
    {
        let own = |x: Val<'b>| x.layer(0, direction);
        let in_time = |x: Val<'b>| {
            if is_reversed {
                lens.map_or_else(|| x.flip(0), |lens| reverse_each(x, lens))
            } else {
                x
            }
        };
        let first = |state: usize| {
            n.optional(5 + state).map_or_else(
                || zeros(&[batch, r.dim(2)]),
                |first| own(reorient(first)).reshape(&[batch, r.dim(2)]),
            )
        };
        let biases =
            n.optional(3).map_or_else(|| [zeros(&[r.dim(1)]); 2], |biases| own(biases).chunks(0));
        let terms = in_time(masked(x)).matmul(own(w).transpose());
        let states = layer(Layer {
            terms,
            r: own(r),
            biases,
            first: std::array::from_fn(first),
            peepholes: n.optional(7).map(own),
            gates,
        })?;
        sequences.push(in_time(masked(states[0])).unsqueeze(1));
        for (last, states) in last_states.iter_mut().zip(states) {
            let each = |lens: Val<'b>| states.indexed_by(&[lens - 1.0, n.b.iota(batch)], &[batch]);
            last.push(lens.map(each).map_or_else(
                || states.narrow(0, steps - 1, 1),
                |index| index.gather().unsqueeze(0),
            ));
        }
    }
    let y = n.b.concat(&sequences, 1);
    let y = if is_batch_first { y.move_axis(2, 0) } else { y };
    Ok([y].into_iter().chain(last_states.map(|states| reorient(n.b.concat(&states, 0)))).collect())
}

fn plain(Layer { terms, r, biases, first, gates, .. }: Layer<'_, 1>) -> Result<[Val<'_>; 1]> {
    let outputs =
        terms.recur(first, [terms + (biases[0] + biases[1]), r], |t, [h], [terms, r]| {
            vec![gates.apply(0, terms.gather(0, t) + h.matmul(r.transpose())); 2]
        })?;
    Ok([outputs[1]])
}

fn lstm(
    Layer { terms, r, biases, first, peepholes, gates }: Layer<'_, 2>,
    couples_gates: bool,
) -> Result<[Val<'_>; 2]> {
    let (b, terms) = (r.builder, terms + (biases[0] + biases[1]));
    if gates.are_usual && peepholes.is_none() && !couples_gates {
        return Ok(b.ops(Composite::Lstm, &[terms, r, first[0], first[1]]));
    }
    let peepholes = peepholes.unwrap_or_else(|| b.filled(r.dtype(), &[r.dim(1) * 3], 0.0));
    let outputs =
        terms.recur(first, [terms, r, peepholes], |t, [h, c], [terms, r, peepholes]| {
            let ([i, o, f, g], [to_i, to_o, to_f]) =
                ((terms.gather(0, t) + h.matmul(r.transpose())).chunks(1), peepholes.chunks(0));
            let i = gates.apply(0, i + to_i * c);
            let c = if couples_gates { 1.0 - i } else { gates.apply(0, f + to_f * c) } * c
                + i * gates.apply(1, g);
            let h = gates.apply(0, o + to_o * c) * gates.functions[2].apply(c);
            vec![h, c, h, c]
        })?;
    Ok([outputs[2], outputs[3]])
}

fn gru<'b>(
    Layer { terms, r, biases, first, gates, .. }: Layer<'b, 1>,
    resets_product: bool,
) -> Result<[Val<'b>; 1]> {
    let (b, hidden) = (r.builder, r.dim(1));
    let split = |x: Val<'b>, axis| {
        [(Dim::ZERO, hidden * 2), (hidden * 2, hidden)]
            .map(|(start, len)| x.narrow(axis, start, len))
    };
    let ([gate_bias, candidate_bias], [gate_terms, candidate]) =
        (split(biases[1], 0), split(terms + biases[0], 2));
    if resets_product && gates.are_usual {
        let terms = b.concat(
            &[gate_terms + gate_bias, candidate_bias.broadcast(&candidate.shape()), candidate],
            2,
        );
        return Ok([b.op(Composite::Gru, &[terms, r, first[0]])]);
    }
    let [gate_weight, candidate_weight] = split(r, 0).map(Val::transpose);
    let captures =
        [gate_terms + gate_bias, candidate, gate_weight, candidate_weight, candidate_bias];
    let outputs = terms.recur(
        first,
        captures,
        |t, [h], [gate_terms, candidate, gate_weight, weight, bias]| {
            let [z, r] = gates.apply(0, gate_terms.gather(0, t) + h.matmul(gate_weight)).chunks(1);
            let candidate = gates.apply(
                1,
                candidate.gather(0, t)
                    + if resets_product {
                        r * (h.matmul(weight) + bias)
                    } else {
                        (r * h).matmul(weight) + bias
                    },
            );
            vec![z * (h - candidate) + candidate; 2]
        },
    )?;
    Ok([outputs[1]])
}
