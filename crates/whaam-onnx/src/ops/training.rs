//! The domain `ai.onnx.preview.training`: Gradient, and three optimisers as ops.
//!
//! These serve models that spell out their training step. whaam's trainer has optimisers of its own,
//! in `whaam-train`.

use whaam_ir::{Result, Val, ensure};

use crate::import::node::Node;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "Gradient" 1 Exact => crate::import::gradient::lower(n)?;
    "Adagrad" 1 Exact => adagrad(n)?;
    "Momentum" 1 Exact => momentum(n)?;
    "Adam" 1 Exact => adam(n)?;
}

/// What an optimiser gets for one tensor.
struct Update<'b> {
    rate: Val<'b>,
    /// The number of updates so far.
    step: Val<'b>,
    weight: Val<'b>,
    /// With the L2 penalty added.
    gradient: Val<'b>,
    /// The optimiser's state for this tensor, such as Adam's two moments.
    state: Vec<Val<'b>>,
}

/// Applies `rule` to each of the node's tensors. It gives the next weight and then the next state.
///
/// The inputs are the rate, the step, all weights, all gradients, and then each of the `state_kinds`
/// for all weights. The outputs are all weights, and then each kind of state for all.
fn update_each<'b>(
    n: &Node<'_, 'b>,
    state_kinds: usize,
    rule: &dyn Fn(Update<'b>) -> Vec<Val<'b>>,
) -> Result<Vec<Val<'b>>> {
    let rate = n.input(0)?;
    let step = n.input(1)?;
    let inputs = n.inputs_from(2)?;
    let penalty = n.float("norm_coefficient", 0.0)?;
    let per_tensor = 2 + state_kinds;
    ensure!(
        inputs.len().is_multiple_of(per_tensor),
        Model,
        "expected {per_tensor} inputs for each tensor"
    );
    let count = inputs.len() / per_tensor;

    let mut outputs = vec![Vec::new(); 1 + state_kinds];
    for tensor in 0..count {
        let weight = inputs[tensor];
        let results = rule(Update {
            rate: rate.cast(weight.dtype()),
            step: step.cast(weight.dtype()),
            weight,
            gradient: inputs[count + tensor] + weight * penalty,
            state: (2..per_tensor).map(|kind| inputs[kind * count + tensor]).collect(),
        });
        for (of_kind, result) in outputs.iter_mut().zip(results) {
            of_kind.push(result);
        }
    }
    Ok(outputs.concat())
}

fn adagrad<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let decay = n.float("decay_factor", 0.0)?;
    let epsilon = n.float("epsilon", 1e-6)?;
    update_each(n, 1, &|Update { rate, step, weight, gradient, state }| {
        let squares = state[0] + gradient * gradient;
        let rate = rate / (step * decay + 1.0);
        vec![weight - rate * gradient / (squares.sqrt() + epsilon), squares]
    })
}

fn momentum<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let alpha = n.float("alpha", 0.0)?;
    let beta = n.float("beta", 1.0)?;
    let is_nesterov = n.choice("mode", &["standard", "nesterov"])? == "nesterov";
    update_each(n, 1, &|Update { rate, step, weight, gradient, state }| {
        // The first gradient is not dampened.
        let velocity = state[0] * alpha + step.greater(0.0).select(gradient * beta, gradient);
        let direction = if is_nesterov { gradient + velocity * alpha } else { velocity };
        vec![weight - rate * direction, velocity]
    })
}

fn adam<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let alpha = n.float("alpha", 0.9)?;
    let beta = n.float("beta", 0.999)?;
    let epsilon = n.float("epsilon", 1e-6)?;
    let decay = n.float("norm_coefficient_post", 0.0)?;
    update_each(n, 2, &|Update { rate, step, weight, gradient, state }| {
        let mean = state[0] * alpha + gradient * (1.0 - alpha);
        let squares = state[1] * beta + gradient * gradient * (1.0 - beta);
        let rate = rate * bias_correction(beta, step).sqrt() / bias_correction(alpha, step);
        let weight = weight - rate * mean / (squares.sqrt() + epsilon);
        vec![weight * (1.0 - decay), mean, squares]
    })
}

/// `1 - factor^step`, or 1 at step 0, where ONNX makes no correction.
fn bias_correction(factor: f64, step: Val<'_>) -> Val<'_> {
    step.greater(0.0).select(1.0 - (step * factor.ln()).exp(), 1.0)
}
