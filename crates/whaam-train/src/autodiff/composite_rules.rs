//! The gradient rules of composites.
//!
//! No composite needs a rule, since its decomposition can be differentiated. The rules here exist for
//! speed: most emit a single backward composite, for which back ends have a fused kernel. The letters
//! are those of `rules.rs`: `y` is the first output, and `g` its gradient.

use whaam_ir::{Composite, Span, Unary, Val};

use super::Gradient;
use super::rules::{leading, matmul};

/// The gradients of the leading inputs of `op`, or `None` if it has no rule.
pub(super) fn gradients<'b>(
    op: &Composite,
    inputs: &[Val<'b>],
    outputs: &[Val<'b>],
    g: Val<'b>,
) -> Option<Vec<Gradient<'b>>> {
    let b = g.builder;
    Some(match (op.clone(), inputs, outputs) {
        (Composite::Activation(function), &[x], &[y]) => {
            // The next layer keeps the output anyway, so where that is enough the input can be freed.
            let saved = if function.saves_output() { y } else { x };
            leading([b.op(Composite::ActivationGrad(function), &[saved, g])])
        }
        (Composite::Softmax | Composite::GuardedSoftmax, _, &[y]) => {
            leading([b.op(Composite::SoftmaxGrad, &[y, g])])
        }
        (Composite::LogSoftmax, _, &[y]) => {
            let softmax = y.apply(Unary::Exp);
            leading([g - softmax * g.sum(&[g.last_axis()])])
        }
        (Composite::LayerNorm { centred, .. }, &[x, scale, _], &[_, mean, inverse_deviation]) => {
            let operands = [x, scale, mean, inverse_deviation, g];
            let [dx, dscale, dbias] = b.ops(Composite::LayerNormGrad { centred }, &operands);
            leading([dx, dscale, dbias])
        }
        (Composite::Attention(form), &[query, key, value, ..], &[y, statistics]) => {
            let mask = form.mask(inputs);
            let operands = [vec![query, key, value, y, statistics, g], mask.operands()].concat();
            let [dquery, dkey, dvalue] = b.ops(Composite::AttentionGrad(form), &operands);
            // The kernel gives no gradient for the bias. This one is dead code unless the bias is learned.
            let dbias = form.gradients([query, key, value], mask, g)[3];
            leading([dquery, dkey, dvalue, dbias])
        }
        (Composite::Rotary(rotary), &[x, cos, sin], _) => {
            leading(rotary.gradients([x, cos, sin], g))
        }
        (Composite::LiveMatMul, &[x, weight, _], [_]) => leading(matmul(None, x, weight, g)),
        (Composite::QuantizedMatMul(format), &[x, codes, scales, zero_points], _)
            if format.is_blockwise(codes.dtype()) =>
        {
            let [dx, dscales, dzero_points] = format.gradients([x, codes, scales, zero_points], g);
            vec![Some(dx), None, Some(dscales), Some(dzero_points)]
        }
        (Composite::Gru, &[_, recurrence, initial_hidden], &[hidden, terms]) => {
            let operands = [g, terms, hidden, initial_hidden, recurrence];
            let [dinputs, dinitial_hidden] = b.ops(Composite::GruGrad, &operands);
            // The recurrence feeds only the first three of a step's four terms.
            let drecurrent_terms = dinputs.slice(Span::new(2, 0, recurrence.dim(0)));
            let drecurrence = recurrence_gradient(drecurrent_terms, hidden, initial_hidden);
            leading([dinputs, drecurrence, dinitial_hidden])
        }
        (Composite::CrossEntropy, &[logits, labels], _) => {
            leading([b.op(Composite::CrossEntropyGrad, &[logits, labels, g])])
        }
        (Composite::MaxPool(window), &[x], &[_, chosen_taps]) => {
            leading([b.op(Composite::MaxPoolGrad { window, shape: x.shape() }, &[chosen_taps, g])])
        }
        _ => return None,
    })
}

/// The rule of [`Composite::Lstm`], which unlike the others takes the gradients of two outputs: the
/// hidden states and the cell states.
pub(super) fn lstm<'b>(
    inputs: &[Val<'b>],
    outputs: &[Val<'b>],
    dhidden: Gradient<'b>,
    dcells: Gradient<'b>,
) -> Vec<Gradient<'b>> {
    let &[_, recurrence, initial_hidden, initial_cell] = inputs else {
        unreachable!("an LSTM has four inputs");
    };
    let &[hidden, cells, gates] = outputs else { unreachable!("an LSTM has three outputs") };
    let dhidden = dhidden.unwrap_or_else(|| hidden.zeros_like());
    let dcells = dcells.unwrap_or_else(|| hidden.zeros_like());

    let operands = [dhidden, dcells, gates, cells, initial_cell, recurrence];
    let [dinputs, dinitial_hidden, dinitial_cell] =
        hidden.builder.ops(Composite::LstmGrad, &operands);
    let drecurrence = recurrence_gradient(dinputs, hidden, initial_hidden);
    leading([dinputs, drecurrence, dinitial_hidden, dinitial_cell])
}

/// The gradient of a recurrent layer's weight, from those of the terms that it gave in each time step.
/// It is one large matmul over all steps, which is far faster than a small one in each.
fn recurrence_gradient<'b>(dterms: Val<'b>, hidden: Val<'b>, initial_hidden: Val<'b>) -> Val<'b> {
    let dterms = dterms.flatten(2).transpose();
    let previous_hidden = hidden.one_step_earlier(initial_hidden).flatten(2);
    dterms.matmul(previous_hidden)
}
