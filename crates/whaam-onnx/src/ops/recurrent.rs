//! Recurrent layers. The products with the inputs are hoisted out of the recurrence, as one product
//! over all steps.

use whaam_ir::{Activation, Composite, Result, Span, TensorType, Unary, Val, ensure};

use crate::node::Node;

/// The operands of one direction, with time running forwards.
struct Direction<'b, const STATES: usize> {
    x: Val<'b>,
    w: Val<'b>,
    r: Val<'b>,
    /// The biases of the inputs' product and of the recurrent one.
    biases: [Val<'b>; 2],
    first: [Val<'b>; STATES],
}

/// Applies `layer`, which gives each state after each step, in every direction.
fn recurrent<'b, const STATES: usize>(
    n: &Node<'_, 'b>,
    standard: &[&str],
    layer: impl Fn(Direction<'b, STATES>) -> Result<[Val<'b>; STATES]>,
) -> Result<Vec<Val<'b>>> {
    let activations = n.strings("activations")?;
    let are_standard = activations.chunks(standard.len()).all(|own| own == standard);
    ensure!(
        are_standard,
        Unsupported,
        "activations {activations:?} are not supported; expected {}",
        standard.join(", ")
    );
    ensure!(n.optional(4).is_none(), Unsupported, "the input sequence_lens is not supported");
    let reversed: &[bool] = match n.choice("direction", &["forward", "reverse", "bidirectional"])? {
        "forward" => &[false],
        "reverse" => &[true],
        _ => &[false, true],
    };
    let is_batch_first = n.flag("layout", false)?;
    let reorient = |x: Val<'b>| if is_batch_first { x.permute(&[1, 0, 2]) } else { x };
    let (x, w, r) =
        (reorient(n.input_of_rank(0, 3)?), n.input_of_rank(1, 3)?, n.input_of_rank(2, 3)?);
    let stated = n.optional_int("hidden_size")?.map_or(r.dim(2), Into::into);
    let fits = !stated.contradicts(r.dim(2)) && !r.dim(0).contradicts(reversed.len().into());
    ensure!(fits, Model, "the recurrent weight {} does not fit hidden_size and direction", r.ty());

    let zeros = |shape: &[_]| n.b.full(&TensorType::new(x.dtype(), shape), 0.0);
    let (mut sequences, mut last_states) = (Vec::new(), [const { Vec::new() }; STATES]);
    for (direction, &is_reversed) in reversed.iter().enumerate() {
        let own = |x: Val<'b>| x.slice(Span::new(0, direction, 1)).squeeze(&[0]);
        let in_time = |x: Val<'b>| if is_reversed { x.flip(0) } else { x };
        let first = |state: usize| {
            n.optional(5 + state)
                .map_or_else(|| zeros(&[x.dim(1), r.dim(2)]), |first| own(reorient(first)))
        };
        let biases =
            n.optional(3).map_or_else(|| [zeros(&[r.dim(1)]); 2], |biases| own(biases).chunks(0));
        let states = layer(Direction {
            x: in_time(x),
            w: own(w),
            r: own(r),
            biases,
            first: std::array::from_fn(first),
        })?;
        sequences.push(in_time(states[0]).unsqueeze(1));
        for (last, states) in last_states.iter_mut().zip(states) {
            last.push(states.slice(Span::new(0, x.dim(0) - 1, 1)));
        }
    }
    let y = n.b.concat(&sequences, 1);
    let y = if is_batch_first { y.move_axis(2, 0) } else { y };
    Ok([y].into_iter().chain(last_states.map(|states| reorient(n.b.concat(&states, 0)))).collect())
}

pub(super) fn lstm<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    n.expect_default("input_forget", 0)?;
    ensure!(n.optional(7).is_none(), Unsupported, "peephole weights are not supported");
    recurrent(n, &["Sigmoid", "Tanh", "Tanh"], |Direction { x, w, r, biases, first: [h0, c0] }| {
        Ok(n.b
            .ops(Composite::Lstm, &[x.matmul(w.transpose()) + (biases[0] + biases[1]), r, h0, c0]))
    })
}

pub(super) fn gru<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let resets_product = n.flag("linear_before_reset", false)?;
    recurrent(n, &["Sigmoid", "Tanh"], |Direction { x, w, r, biases, first: [h0] }| {
        let hidden = r.dim(1);
        let split = |x: Val<'b>, axis| {
            [(0.into(), hidden * 2), (hidden * 2, hidden)]
                .map(|(start, len)| x.slice(Span::new(axis, start, len)))
        };
        let [gate_bias, candidate_bias] = split(biases[1], 0);
        let [gates, candidate] = split(x.matmul(w.transpose()) + biases[0], 2);
        let gates = gates + gate_bias;
        if resets_product {
            let terms =
                n.b.concat(&[gates, candidate_bias.broadcast(&candidate.shape()), candidate], 2);
            return Ok([n.b.op(Composite::Gru, &[terms, r, h0])]);
        }
        // Here the candidate's product needs the reset gate first, so the step has two products.
        let [gate_weight, candidate_weight] = split(r, 0).map(Val::transpose);
        let captures = [gates, candidate + candidate_bias, gate_weight, candidate_weight];
        let outputs = x.recur(
            [h0],
            captures,
            |t, [h], [gates, candidate, gate_weight, candidate_weight]| {
                let [z, r] = (gates.gather(0, t) + h.matmul(gate_weight))
                    .apply(Activation::Sigmoid)
                    .chunks(1);
                let candidate =
                    (candidate.gather(0, t) + (r * h).matmul(candidate_weight)).apply(Unary::Tanh);
                vec![z * (h - candidate) + candidate; 2]
            },
        )?;
        Ok([outputs[1]])
    })
}
