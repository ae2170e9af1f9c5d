//! The domain `ai.onnx.preview.training`.

use whaam_ir::{Result, Val, ensure};

use crate::import::node::Node;

operators! { n:
    "Gradient" 1 Exact => crate::import::gradient::lower(n)?;
    "Adagrad" 1 Exact => {
        let (decay, epsilon) = (n.float("decay_factor", 0.0)?, n.float("epsilon", 1e-6)?);
        update(n, |rate, step, gradient, [x, squares]| {
            let squares = squares + gradient * gradient;
            [x - rate / (step * decay + 1.0) * gradient / (squares.sqrt() + epsilon), squares]
        })?
    };
    "Momentum" 1 Exact => {
        let (alpha, beta) = (n.float("alpha", 0.0)?, n.float("beta", 1.0)?);
        let looks_ahead = n.choice("mode", &["standard", "nesterov"])? == "nesterov";
        update(n, |rate, step, gradient, [x, velocity]| {
            let velocity = velocity * alpha + step.greater(0.0).select(gradient * beta, gradient);
            [x - rate * if looks_ahead { gradient + velocity * alpha } else { velocity }, velocity]
        })?
    };
    "Adam" 1 Exact => {
        let (alpha, beta, epsilon) = (n.float("alpha", 0.9)?, n.float("beta", 0.999)?, n.float("epsilon", 1e-6)?);
        let decay = n.float("norm_coefficient_post", 0.0)?;
        update(n, |rate, step, gradient, [x, mean, squares]| {
            let (mean, squares) = (mean * alpha + gradient * (1.0 - alpha), squares * beta + gradient * gradient * (1.0 - beta));
            let correction = |factor: f64| step.greater(0.0).select(1.0 - (step * factor.ln()).exp(), 1.0);
            let rate = rate * correction(beta).sqrt() / correction(alpha);
            [(x - rate * mean / (squares.sqrt() + epsilon)) * (1.0 - decay), mean, squares]
        })?
    };
}

/// The inputs are the rate, the step, all tensors, all gradients, and then each kind of state for all.
fn update<'b, const N: usize>(
    n: &Node<'_, 'b>,
    rule: impl Fn(Val<'b>, Val<'b>, Val<'b>, [Val<'b>; N]) -> [Val<'b>; N],
) -> Result<Vec<Val<'b>>> {
    let (rate, step, inputs, penalty) =
        (n.input(0)?, n.input(1)?, n.inputs_from(2)?, n.float("norm_coefficient", 0.0)?);
    ensure!(inputs.len().is_multiple_of(N + 1), Model, "expected {} inputs for each tensor", N + 1);
    let count = inputs.len() / (N + 1);
    let updated = |at: usize| {
        let (x, state) = (
            inputs[at],
            std::array::from_fn(|kind| {
                inputs[if kind == 0 { at } else { (kind + 1) * count + at }]
            }),
        );
        rule(rate.cast(x.dtype()), step.cast(x.dtype()), inputs[count + at] + x * penalty, state)
    };
    let updated: Vec<_> = (0..count).map(updated).collect();
    Ok((0..N).flat_map(|kind| updated.iter().map(move |own| own[kind])).collect())
}
