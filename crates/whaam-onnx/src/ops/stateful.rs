//! The layers of linear-time language models, which pass a state from call to call.

use whaam_ir::{Activation, Dim, Result, Val, WindowAxis, ensure};

use super::attention::scale_queries;
use super::conv::{convolve, with_bias};
use crate::import::node::Node;

operators! { n:
    "CausalConvWithState" 27 Exact Wide => causal_conv(n)?;
    "LinearAttention" 27 Exact => linear_attention(n)?;
}

fn causal_conv<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    let ((x, [_, channels, len]), (w, [.., size])) = (n.shaped(0)?, n.shaped::<3>(1)?);
    let axis = WindowAxis {
        size: n.fixed(size, "the size of the kernel")?,
        stride: 1,
        dilation: n.count("dilation", Some(1))? as usize,
        pads: whaam_ir::Pads::NONE,
    };
    let history = x.shape_with(2, axis.extent() - 1);
    let whole = n.b.concat(
        &[
            n.optional(3).map_or_else(
                || n.b.filled(x.dtype(), &history, 0.0),
                |past| past.reshape(&history),
            ),
            x,
        ],
        2,
    );
    // A convolution needs at least one position, and the input may have none.
    let padded = whole.pad(2, [Dim::ZERO, Dim::ONE], 0.0);
    let y = with_bias(
        convolve(padded, w, vec![axis], n.fixed(channels, "the number of channels")?)
            .narrow(2, 0, len),
        n.optional(2),
    );
    let is_plain = n.choice("activation", &["none", "silu", "swish"])? == "none";
    Ok(vec![if is_plain { y } else { y.apply(Activation::Silu) }, whole.narrow(2, len, history[2])])
}

fn linear_attention<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    n.ignore(&["chunk_size"]);
    let (query, [batch, steps, _]) = n.shaped(0)?;
    let (query_heads, key_heads) = (n.count("q_num_heads", None)?, n.count("kv_num_heads", None)?);
    let heads =
        if n.int("v_num_heads", 0)? == 0 { key_heads } else { n.count("v_num_heads", None)? };
    ensure!(
        query_heads % key_heads == 0 && heads % key_heads == 0,
        Model,
        "the heads do not share those of the keys"
    );
    // Each is [steps, batch, heads, width].
    let split = |x: Val<'b>, count: i64| {
        x.widened()
            .reshape(&[batch, steps, count.into(), x.dim(2).floor_div(count.into())])
            .move_axis(1, 0)
    };
    let shared = |x: Val<'b>| x.repeat_each(2, (heads / key_heads).into());
    let (q, k, v) = (
        shared(split(query, query_heads)),
        shared(split(n.input(1)?, key_heads)),
        split(n.input(2)?, heads),
    );
    let q = scale_queries(q, Some(n.float("scale", 0.0)?).filter(|&scale| scale != 0.0)).regroup(
        2,
        1,
        &[heads.into(), (query_heads / key_heads).into()],
    );
    let rule = n.choice("update_rule", &["gated_delta", "linear", "gated", "delta"])?;
    let (is_gated, corrects) = (rule.starts_with("gated"), rule.ends_with("delta"));
    let decay = if is_gated { split(n.input(4)?, heads).exp().unsqueeze(4) } else { k };
    let beta = if corrects {
        n.shaped::<3>(5)?.0.widened().move_axis(1, 0).unsqueeze(3).unsqueeze(4)
    } else {
        k
    };
    let shape = [batch, heads.into(), k.dim(3), v.dim(3)];
    let first = n
        .optional(3)
        .map_or_else(|| n.b.filled(k.dtype(), &shape, 0.0), |past| past.widened().reshape(&shape));
    let outputs = k.recur(
        [first],
        [q, k.unsqueeze(3), v.unsqueeze(3), decay, beta],
        |t, [state], operands| {
            let [q, k, v, decay, beta] = operands.map(|x| x.gather(0, t));
            let state = if is_gated { state * decay } else { state };
            let state =
                state + k.transpose() * if corrects { beta * (v - k.matmul(state)) } else { v };
            [state, q.matmul(state)].into_iter().chain(n.wants_output(2).then_some(state)).collect()
        },
    )?;
    let state_type = n.optional(3).unwrap_or(query).dtype();
    let y = outputs[1]
        .move_axis(0, 1)
        .regroup(2, 3, &[q.dim(2) * q.dim(3) * v.dim(3)])
        .cast(query.dtype());
    Ok([y, outputs[0].cast(state_type)]
        .into_iter()
        .chain(outputs.get(2).map(|states| states.move_axis(0, 1).cast(state_type)))
        .collect())
}
