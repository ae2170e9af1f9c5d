//! The layers of linear-time language models, such as Mamba and Gated DeltaNet.
//!
//! In place of a KV cache that grows, each takes a state of a fixed size and gives the next one, so
//! that a sequence can be fed in pieces.

use whaam_ir::{Activation, Dim, Pads, Result, Val, WindowAxis, ensure};

use super::attention::scale_queries;
use super::conv::{convolve, with_bias};
use crate::import::node::Node;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "CausalConvWithState" 27 Exact Wide => causal_conv(n)?;
    "LinearAttention" 27 Exact => linear_attention(n)?;
}

/// The input of both ops that holds the state from the last call. By default it is zeros.
const PAST_STATE: usize = 3;

/// A depthwise convolution over time that looks only back. Its state is the last few inputs.
fn causal_conv<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let (x, [batch, channels, steps]) = n.shaped(0)?;
    let weight = n.input_with_rank(1, 3)?;
    let window = WindowAxis {
        size: n.fixed(weight.dim(2), "the size of the kernel")?,
        stride: 1,
        dilation: n.count("dilation", Some(1))? as usize,
        pads: Pads::NONE,
    };
    let history_len = window.extent() - 1;
    let history_shape = [batch, channels, history_len];
    let history = match n.optional(PAST_STATE) {
        Some(past) => past.reshape(&history_shape),
        None => n.b.filled(x.dtype(), &history_shape, 0.0),
    };
    let whole = n.b.concat(&[history, x], 2);

    // A convolution needs at least one position, and the input may have none.
    let padded = whole.pad(2, [Dim::ZERO, Dim::ONE], 0.0);
    let groups = n.fixed(channels, "the number of channels")?;
    let convolved = convolve(padded, weight, vec![window], groups).narrow(2, 0, steps);
    let mut y = with_bias(convolved, n.optional(2));
    if n.choice("activation", &["none", "silu", "swish"])? != "none" {
        y = y.apply(Activation::Silu);
    }
    Ok(vec![y, whole.narrow(2, steps, history_len)])
}

/// How the state `S` of linear attention takes in a key `k` and a value `v`. Plainly, `S += k^T v`.
#[derive(Clone, Copy)]
struct UpdateRule {
    /// Whether `S` decays first.
    is_gated: bool,
    /// Whether it adds only a part, `beta`, of the error `v - k S`, in place of `v`.
    is_delta: bool,
}

impl UpdateRule {
    fn of(n: &Node<'_, '_>) -> Result<Self> {
        let rules = [
            ("gated_delta", Self { is_gated: true, is_delta: true }),
            ("linear", Self { is_gated: false, is_delta: false }),
            ("gated", Self { is_gated: true, is_delta: false }),
            ("delta", Self { is_gated: false, is_delta: true }),
        ];
        n.choose("update_rule", &rules)
    }

    /// The state after one step. `k` and `v` are rows.
    fn apply<'r>(self, state: Val<'r>, [k, v, decay, beta]: [Val<'r>; 4]) -> Val<'r> {
        let state = if self.is_gated { state * decay } else { state };
        let key_column = k.transpose();
        let written = if self.is_delta { beta * (v - k.matmul(state)) } else { v };
        state + key_column * written
    }
}

/// A loop over time. Each head's state is a matrix `[key width, value width]`, and a step's result is
/// its query times that. Gives the results, the last state and, if it is wanted, every state.
fn linear_attention<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    // It is a hint for kernels that work on several steps at once.
    n.ignore(&["chunk_size"]);
    let (query, [batch, steps, _]) = n.shaped(0)?;
    let query_heads = n.count("q_num_heads", None)?;
    let key_heads = n.count("kv_num_heads", None)?;
    let heads =
        if n.int("v_num_heads", 0)? == 0 { key_heads } else { n.count("v_num_heads", None)? };
    ensure!(
        query_heads % key_heads == 0 && heads % key_heads == 0,
        Model,
        "the heads do not share those of the keys"
    );

    // Each operand becomes `[steps, batch, heads, width]`.
    let time_first_heads = |x: Val<'b>, count: i64| {
        let width = x.dim(2).floor_div(count.into());
        x.widened().reshape(&[batch, steps, count.into(), width]).move_axis(1, 0)
    };
    // There is a state for each head of the values. Several may share a key and its queries.
    let sharing = Dim::from(heads / key_heads);
    let q = time_first_heads(query, query_heads).repeat_each(2, sharing);
    let k = time_first_heads(n.input(1)?, key_heads).repeat_each(2, sharing);
    let v = time_first_heads(n.input(2)?, heads);
    let scale = Some(n.float("scale", 0.0)?).filter(|&scale| scale != 0.0);
    // The queries that read one state are the rows of a matrix.
    let q =
        scale_queries(q, scale).regroup(2, 1, &[heads.into(), (query_heads / key_heads).into()]);

    // An operand that the rule does not use is never read, so any tensor can stand in for it.
    let rule = UpdateRule::of(n)?;
    let decay =
        if rule.is_gated { time_first_heads(n.input(4)?, heads).exp().unsqueeze(4) } else { k };
    let beta = if rule.is_delta {
        n.input_with_rank(5, 3)?.widened().move_axis(1, 0).unsqueeze(3).unsqueeze(4)
    } else {
        k
    };
    let state_shape = [batch, heads.into(), k.dim(3), v.dim(3)];
    let initial = match n.optional(PAST_STATE) {
        Some(past) => past.widened().reshape(&state_shape),
        None => n.b.filled(k.dtype(), &state_shape, 0.0),
    };

    let captures = [q, k.unsqueeze(3), v.unsqueeze(3), decay, beta];
    let loop_outputs = k.recur([initial], captures, |step, [state], captures| {
        let [q, operands @ ..] = captures.map(|operand| operand.gather(0, step));
        let state = rule.apply(state, operands);
        let mut outputs = vec![state, q.matmul(state)];
        if n.wants_output(2) {
            outputs.push(state);
        }
        outputs
    })?;

    let state_type = n.optional(PAST_STATE).unwrap_or(query).dtype();
    let y = loop_outputs[1].move_axis(0, 1).regroup(2, 3, &[q.dim(2) * q.dim(3) * v.dim(3)]);
    let mut outputs = vec![y.cast(query.dtype()), loop_outputs[0].cast(state_type)];
    if let Some(states) = loop_outputs.get(2) {
        outputs.push(states.move_axis(0, 1).cast(state_type));
    }
    Ok(outputs)
}
