"""Checks of the GPU's attention, recurrent layers and quantised matmuls, which test_cuda.py runs on
the stand-ins: ``python cuda_layers_program.py FUNCTION ARGUMENT...``.
"""

import sys
import warnings
from collections import Counter

import numpy as np
import whaam
from helpers import build, make_model, normal, run_in_onnxruntime

# bf16 keeps 8 bits, and a gradient passes through a few roundings.
BF16_ERROR = 0.02
COPIES = ("Cast", "Copy", "Pack")


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def kernel_names(trainer, batch):
    return [kernel["name"] for kernel in trainer.plan(batch)["kernels"]]


def train_in_bf16(model, batch, passes=True, **options):
    """A trainer on the GPU, whose gradients have been compared with the CPU's in f32."""
    options |= {"loss": whaam.MSE("y"), "seed": 5}
    trainer = whaam.Trainer(model, device="cuda", precision="bf16", passes=passes, **options)
    found = trainer.gradients(batch)
    for name, expected in whaam.Trainer(model, **options).gradients(batch).items():
        assert relative_error(found[name], expected) < BF16_ERROR, name
    return trainer


def decoder_layer():
    """Causal attention with padding and dropout, whose q, k and v come from one matmul."""
    heads = "".join(
        f"{name}4 = Reshape({name}_all, split) {name} = Transpose<perm = {order}>({name}4) "
        for name, order in [("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3])]
    )
    graph = f"""(float[n, t, 64] x, bool[n, 1, 1, t] real) => (float[n, t, 64] y)
        <float root = {{5.6}}, float nought = {{0}}, float lowest = {{-3e38}},
         float ratio = {{0.3}}, bool on = {{1}}> {{
        all = MatMul(x, w_in) q_all, k_all, v_all = Split<axis = 2, num_outputs = 3>(all) {heads}
        length = Shape<start = 1, end = 2>(x) limit = Squeeze(length)
        column = Range(zero, limit, one) row = Unsqueeze(column, second)
        causal = LessOrEqual(column, row) open = And(causal, real)
        bias = Where(open, nought, lowest)
        dots = MatMul(q, k) s = Div(dots, root) z = Add(s, bias) p = Softmax(z)
        dropped = Dropout(p, ratio, on) mixed = MatMul(dropped, v)
        tokens = Transpose<perm = [0, 2, 1, 3]>(mixed) flat = Reshape(tokens, merged)
        y = MatMul(flat, w_out) }}"""
    numbers = {"zero": 0, "one": 1, "second": [1], "split": [0, 0, 2, 32], "merged": [0, 0, 64]}
    return make_model(graph, w_in=normal(64, 192) / 8, w_out=normal(64, 64, seed=1) / 8, **numbers)


def attention_is_three_launches_without_copies():
    # The second example's first queries see only padding, so they need the tiles that are hidden.
    real = np.ones((2, 1, 1, 140), bool)
    real[1, ..., :70] = False
    batch = {"x": normal(2, 140, 64), "real": real, "labels": normal(2, 140, 64, seed=1)}
    weights = ["w_in", "w_out"]

    trainer = train_in_bf16(decoder_layer(), batch, train=weights)
    kernels = trainer.plan(batch)["kernels"]
    found = [kernel["name"] for kernel in kernels if "Attention" in kernel["name"]]
    assert found == ["FlashAttention", "FlashAttentionQueryGrad", "FlashAttentionKeyGrad"]
    # The one large copy rounds the input.
    copies = [kernel["bytes"] for kernel in kernels if kernel["name"].startswith(COPIES)]
    assert [size for size in copies if size >= batch["x"].nbytes] == [batch["x"].size * (4 + 2)]

    plain = train_in_bf16(decoder_layer(), batch, {"tensor-core-attention": False}, train=weights)
    assert not [name for name in kernel_names(plain, batch) if name.startswith("Flash")]


def both_directions_share_a_launch_for_each_time_step(op):
    # The GRU's width needs padding, and the LSTM's does not.
    gates, hidden, option = (4, 32, "") if op == "LSTM" else (3, 36, ", linear_before_reset = 1")
    model = make_model(
        f"""(float[t, 3, 8] x) => (float[t, 2, 3, {hidden}] y) {{
            y = {op}<hidden_size = {hidden}, direction = "bidirectional"{option}>
                (x, w, r, , , h0) }}""",
        w=normal(2, gates * hidden, 8) / 3,
        r=normal(2, gates * hidden, hidden, seed=1) / 6,
        h0=normal(2, 3, hidden, seed=2),
    )

    def batch_of(steps):
        return {"x": normal(steps, 3, 8), "labels": normal(steps, 2, 3, hidden, seed=1)}

    def launches_for_a_step(passes):
        trainer = train_in_bf16(model, batch_of(5), passes, train=["w", "r", "h0"])
        longer, shorter = (Counter(kernel_names(trainer, batch_of(steps))) for steps in (6, 5))
        # Other kernels may have the number of steps in their names.
        added = longer - shorter
        return {name: count for name, count in added.items() if name.upper().startswith(op)}

    name = op.title()
    assert launches_for_a_step(True) == {f"{name}Step (2 jobs)": 1, f"{name}GradStep (2 jobs)": 1}
    # A matmul and a cell for each direction, forwards and backwards.
    assert sum(launches_for_a_step({"fuse-epilogues": False}).values()) == 8


def stacked_recurrent_layers_keep_their_order():
    """Their time steps have the same code, as those of two directions do."""
    graph = """(float[4, 3, 32] x) => (float[4, 1, 3, 32] y) {
        first = LSTM<hidden_size = 32>(x, w1, r1) h = Squeeze(first, second)
        y = LSTM<hidden_size = 32>(h, w2, r2) }"""
    names = ["w1", "r1", "w2", "r2"]
    weights = {name: normal(1, 128, 32, seed=seed) / 6 for seed, name in enumerate(names)}
    batch = {"x": normal(4, 3, 32), "labels": normal(4, 1, 3, 32, seed=1)}
    trainer = train_in_bf16(make_model(graph, second=[1], **weights), batch)
    assert kernel_names(trainer, batch).count("LstmStep") == 8


def quantised_weights_stay_narrow():
    depth, columns = 256, 96
    codes = np.random.default_rng(0).integers(0, 256, (columns, depth // 32, 16), np.uint8)
    scales = normal(columns * depth // 32) / 64
    product = f"com.microsoft.MatMulNBits<K = {depth}, N = {columns}, bits = 4, block_size = 32>"

    feed = {"x": normal(3, depth)}
    model = build(f"y = {product}(x, codes, scales)", feed, codes=codes, scales=scales)
    session = whaam.Session(model, device="cuda")
    assert relative_error(session.run(feed)["y"], run_in_onnxruntime(model, feed)["y"]) < 1e-5
    moved = sum(kernel["bytes"] for kernel in session.plan(feed)["kernels"])
    assert moved < 2 * codes.nbytes

    batch = {"x": normal(40, 32), "labels": normal(40, columns, seed=1)}
    body = f"h = MatMul(x, w) y = {product}(h, codes, scales)"
    model = build(body, {"x": batch["x"]}, w=normal(32, depth) / 6, codes=codes, scales=scales)
    trainer = train_in_bf16(model, batch, train=["w"])
    decodes = [kernel for kernel in trainer.plan(batch)["kernels"] if kernel["name"] == "Decode"]
    # Each direction writes the weight once, in bf16.
    assert len(decodes) == 2
    assert all(kernel["bytes"] < 2.7 * depth * columns for kernel in decodes)


if __name__ == "__main__":
    warnings.simplefilter("error")
    _, function, *arguments = sys.argv
    globals()[function](*arguments)
