//! Recurrent layers.

use whaam_ir::{Composite, Result, Span, TensorType, Val, ensure};

use crate::node::Node;

/// The products with the inputs are hoisted out of the recurrence, as one product over all steps.
pub(super) fn lstm<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    n.expect_default("input_forget", 0)?;
    let activations = n.strings("activations")?;
    let are_standard = activations.chunks(3).all(|three| three == ["Sigmoid", "Tanh", "Tanh"]);
    ensure!(
        are_standard,
        Unsupported,
        "activations {activations:?} are not supported; expected Sigmoid, Tanh, Tanh"
    );
    ensure!(n.optional(4).is_none(), Unsupported, "the input sequence_lens is not supported");
    ensure!(n.optional(7).is_none(), Unsupported, "peephole weights are not supported");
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

    let (mut sequences, mut last_states) = (Vec::new(), [Vec::new(), Vec::new()]);
    for (direction, &is_reversed) in reversed.iter().enumerate() {
        let own = |x: Val<'b>| x.slice(Span::new(0, direction, 1)).squeeze(&[0]);
        let in_time = |x: Val<'b>| if is_reversed { x.flip(0) } else { x };
        let mut gates = in_time(x).matmul(own(w).transpose());
        if let Some([input_bias, recurrent_bias]) =
            n.optional(3).map(|biases| own(biases).chunks(0))
        {
            gates = gates + (input_bias + recurrent_bias);
        }
        let zeros = n.b.full(&TensorType::new(x.dtype(), [x.dim(1), r.dim(2)]), 0.0);
        let [h0, c0] =
            [5, 6].map(|position| n.optional(position).map_or(zeros, |state| own(reorient(state))));
        let [hs, cs, _] = n.b.ops(Composite::Lstm, &[gates, own(r), h0, c0]);
        sequences.push(in_time(hs).unsqueeze(1));
        for (last, states) in last_states.iter_mut().zip([hs, cs]) {
            last.push(states.slice(Span::new(0, x.dim(0) - 1, 1)));
        }
    }
    let y = n.b.concat(&sequences, 1);
    let [h, c] = last_states.map(|states| reorient(n.b.concat(&states, 0)));
    Ok(vec![if is_batch_first { y.move_axis(2, 0) } else { y }, h, c])
}
