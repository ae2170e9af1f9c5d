"""Attention's masks as exporters write them: the results, and memory for long sequences."""

import numpy as np
import pytest
import whaam
from helpers import make_model, normal, run_in_onnxruntime

LOWEST = np.finfo(np.float32).min

CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64 three = {3}, float nought = {0},
    int64[1] first = {0}, int64[1] second = {1}, int64[1] third = {2}, int64[1] fourth = {3},
    int64[1] fifth = {4}, int64[2] middle = {1, 2}, float root = {2}>"""

# The positions of keys are `column`, those of queries `row`, and the padding's flags `real`.
POSITIONS = """
    count = Shape<start = 0, end = 1>(x) length = Shape<start = 2, end = 3>(x)
    limit = Squeeze(length) column = Range(zero, limit, one) row = Unsqueeze(column, second)
    square = Concat<axis = 0>(length, length) flags = Unsqueeze(mask, middle)
    real = Cast<to = 9>(flags) full = Concat<axis = 0>(count, second, length, length)
    q = MatMul(x, wq) k = MatMul(x, wk) kt = Transpose<perm = [0, 1, 3, 2]>(k)
    dots = MatMul(q, kt) s = Div(dots, root)"""


def grid(name, positions):
    return f"{name}_grid = Expand({positions}, full) {name} = Unsqueeze({name}_grid, fifth)"


FORMS = {
    "compared": """causal = LessOrEqual(column, row) open = And(causal, real)
        bias = Where(open, nought, lowest) z = Add(s, bias)""",
    "window": """causal = LessOrEqual(column, row) start = Sub(row, three)
        near = Greater(column, start) band = And(causal, near) open = And(band, real)
        bias = Where(open, nought, lowest) z = Add(s, bias)""",
    "both-sides": """gap = Sub(row, column) distance = Abs(gap) near = LessOrEqual(distance, three)
        open = And(near, real) z = Where(open, s, lowest)""",
    "triangle": """all = Expand(lowest, square) bias = Trilu(all, one) z = Add(s, bias)""",
    "filled-then-added": """causal = LessOrEqual(column, row) hidden = Where(causal, s, lowest)
        bias = Where(real, nought, lowest) z = Add(hidden, bias)""",
    "padding": """always = GreaterOrEqual(row, zero) open = And(always, real)
        bias = Where(open, nought, lowest) z = Add(s, bias)""",
    # `bias[:, :, :, :length] = padded`, as PyTorch's TorchScript exporter writes it.
    "assigned": f"""all = Expand(lowest, square) upper = Trilu(all, one)
        causal = Expand(upper, full) padded = Where(real, causal, lowest)
        batch = Squeeze(count) examples = Range(zero, batch, one)
        trailing = Concat<axis = 0>(second, third, fourth) example = Unsqueeze(examples, trailing)
        {grid("i0", "example")} {grid("i1", "first")} {grid("i2", "row")} {grid("i3", "column")}
        places = Concat<axis = -1>(i0, i1, i2, i3) bias = ScatterND(causal, places, padded)
        z = Add(s, bias)""",
    # A packed row, in which the mask holds the id of each token's text.
    "segments": """ids = Transpose<perm = [0, 1, 3, 2]>(flags) same = Equal(ids, flags)
        causal = LessOrEqual(column, row) open = And(causal, same)
        bias = Where(open, nought, lowest) z = Add(s, bias)""",
    "op": "y = Attention<is_causal = 1>(q, k, x)",
    "op-with-padding": """open = Expand(real, full) y = Attention<is_causal = 1>(q, k, x, open)""",
}

ENDING = "p = Softmax(z) y = MatMul(p, x)"

DROPOUT = "p = Softmax(z) dropped = Dropout(p, ratio, on) y = MatMul(dropped, x)"
DROPOUTS = {
    "constant": f"""ratio = Constant<value = float {{0.3}}>() on = Constant<value = bool {{1}}>()
        {DROPOUT}""",
    "computed": f"""size = Cast<to = 1>(limit) ratio = Div(root, size) on = Greater(limit, three)
        {DROPOUT}""",
}


def attention(form, length="t", ending=ENDING):
    if form.startswith("op"):
        ending = ""
    heads = f"float[n, 2, {length}, 4]"
    return make_model(
        f"({heads} x, int64[n, {length}] mask) => ({heads} y) {CONSTANTS}"
        f"{{ {POSITIONS} {FORMS[form]} {ending} }}",
        opset=23,
        wq=normal(4, 4),
        wk=normal(4, 4, seed=1),
        lowest=LOWEST,
    )


def attention_layer(form, width, dropout=None):
    """Attention between matmuls, as in a transformer, so that its operands may be stored in bf16.

    Without a ``form`` it has no mask.
    """
    scores = FORMS[form] if form else "z = Identity(s)"
    weights = DROPOUTS[dropout] if dropout else ENDING
    ending = weights.replace("y = MatMul", "mixed = MatMul").replace(", x)", ", v)")
    heads = f"float[n, 2, t, {width}]"
    names = ["wq", "wk", "wv", "wo"]
    return make_model(
        f"({heads} x, int64[n, t] mask) => ({heads} y) {CONSTANTS}"
        f"{{ {POSITIONS} {scores} v = MatMul(x, wv) {ending} y = MatMul(mixed, wo) }}",
        opset=23,
        lowest=LOWEST,
        **{name: normal(width, width, seed=seed) / width**0.6 for seed, name in enumerate(names)},
    )


def padded(length, width=4):
    """Three examples: one whole, one padded on the right, and one on the left."""
    mask = np.ones((3, length), np.int64)
    mask[1, length - length // 3 :] = 0
    mask[2, : length // 3] = 0
    return {"x": normal(3, 2, length, width), "mask": mask}


@pytest.mark.parametrize("length", [1, 9, 900])
@pytest.mark.parametrize("form", FORMS)
def test_results_and_gradients(form, length):
    model = attention(form)
    feed = padded(length)
    expected = run_in_onnxruntime(model, feed)["y"]
    np.testing.assert_allclose(whaam.Session(model).run(feed)["y"], expected, rtol=1e-4, atol=1e-5)

    batch = feed | {"labels": normal(*expected.shape, seed=1)}
    options = {"loss": whaam.MSE("y"), "train": ["wq", "wk"]}
    found = whaam.Trainer(model, **options).gradients(batch)
    wanted = whaam.Trainer(model, passes=False, **options).gradients(batch)
    for name, gradient in wanted.items():
        np.testing.assert_allclose(found[name], gradient, rtol=1e-3, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_the_workspace_grows_in_proportion_to_the_length(form, is_fixed):
    def workspace(length):
        model = attention(form, length if is_fixed else "t")
        trainer = whaam.Trainer(model, loss="y", train=["wq", "wk"])
        batch = {name: value[:1] for name, value in padded(length).items()}
        return trainer.plan(batch)["workspace_bytes"]

    assert workspace(32_768) < 1.1 * 64 * workspace(512)


@pytest.mark.parametrize("length", [3, 9, 300])
@pytest.mark.parametrize("dropout", DROPOUTS)
def test_dropout_draws_the_same_numbers_inside_attention(dropout, length):
    model = attention("compared", ending=DROPOUTS[dropout])
    batch = padded(length) | {"labels": normal(3, 2, length, 4, seed=1)}
    options = {"loss": whaam.MSE("y"), "train": ["wq", "wk"], "seed": 5}
    fused = whaam.Trainer(model, **options)
    plain = whaam.Trainer(model, passes=False, **options)
    assert any(kernel["name"] == "AttentionGrad" for kernel in fused.plan(batch)["kernels"])

    found = fused.gradients(batch)
    for name, gradient in plain.gradients(batch).items():
        np.testing.assert_allclose(found[name], gradient, rtol=1e-3, atol=1e-6, err_msg=name)
    for _ in range(2):
        assert fused.step(batch) == pytest.approx(plain.step(batch), rel=1e-5)

    without = whaam.Trainer(attention("compared"), **options).evaluate(batch)
    assert whaam.Trainer(model, **options).evaluate(batch) == pytest.approx(without, rel=1e-6)


def test_dropout_keeps_no_tensor_of_the_length_squared():
    model = attention("compared", ending=DROPOUTS["constant"])
    trainer = whaam.Trainer(model, loss="y", train=["wq", "wk"])
    short, long = (trainer.plan(padded(length))["workspace_bytes"] for length in (512, 32_768))
    assert long < 1.1 * 64 * short


@pytest.mark.parametrize("garbage", [np.nan, np.inf, 1e20])
@pytest.mark.parametrize("fill", [-1e4, -1e9, -np.inf])
def test_a_key_whose_score_is_filled_has_no_effect(fill, garbage):
    heads = "float[n, 2, t, 8]"
    model = make_model(
        f"""({heads} q, {heads} k, {heads} v, bool[n, 1, t, t] keep) => ({heads} y) {{
            kt = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, kt) z = Where(keep, s, fill)
            p = Softmax(z) y = MatMul(p, v)
        }}""",
        fill=np.float32(fill),
    )
    feed = {name: normal(2, 2, 6, 8, seed=seed) for seed, name in enumerate("qkv")}
    feed["keep"] = np.tile(np.tri(6, dtype=bool), (2, 1, 1, 1))
    feed["k"][:, :, 4:] = garbage

    session = whaam.Session(model)
    assert any(kernel["name"] == "Attention" for kernel in session.plan(feed)["kernels"])
    expected = run_in_onnxruntime(model, feed)["y"][:, :, :4]
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(session.run(feed)["y"][:, :, :4], expected, atol=1e-5)


@pytest.mark.parametrize("start", [0, 2])
def test_an_assignment_to_a_slice_lists_no_positions(start):
    model = make_model(
        f"""(float[n, t, 3] x, float[n, u, 3] update) => (float[n, t, 3] y)
        <int64 zero = {{0}}, int64 one = {{1}}, int64[1] start = {{{start}}}, int64[1] end = {{5}},
         int64[1] second = {{1}}, int64[1] third = {{2}}> {{
            sizes = Shape(x) n = Gather(sizes, zero) t = Gather(sizes, one)
            examples = Range(zero, n, one) column = Unsqueeze(examples, second)
            times = Range(zero, t, one) chosen = Slice(times, start, end)
            both = Add(column, chosen) shape = Shape(both)
            a = Expand(column, shape) i0 = Unsqueeze(a, third)
            b = Expand(chosen, shape) i1 = Unsqueeze(b, third)
            places = Concat<axis = -1>(i0, i1) y = ScatterND(x, places, update)
        }}"""
    )
    feed = {"x": normal(2, 7, 3), "update": normal(2, 5 - start, 3)}
    session = whaam.Session(model)
    np.testing.assert_array_equal(session.run(feed)["y"], run_in_onnxruntime(model, feed)["y"])
    assert not any("Scatter" in kernel["name"] for kernel in session.plan(feed)["kernels"])


ROTATIONS = {
    "halves": """a = Slice(q, start, half, last) b = Slice(q, half, end, last) minus = Neg(b)
        turned = Concat<axis = -1>(minus, a) plain = Mul(q, cos) other = Mul(turned, sin)
        y = Add(plain, other)""",
    "op": """c = Slice(cos, start, half, last) s = Slice(sin, start, half, last)
        cs = Squeeze(c, second) ss = Squeeze(s, second) y = RotaryEmbedding(q, cs, ss)""",
}
# The sign is on the other half, so this turns the other way.
ROTATIONS["near-miss"] = (
    ROTATIONS["halves"].replace("Neg(b)", "Neg(a)").replace("minus, a", "b, minus")
)


@pytest.mark.parametrize("form", ROTATIONS)
def test_rotary_embedding_is_one_kernel_in_each_direction(form):
    table = "float[n, 1, t, 6]"
    model = make_model(
        f"""(float[n, 2, t, 6] x, {table} cos, {table} sin) => (float[n, 2, t, 6] y)
        <int64[1] start = {{0}}, int64[1] half = {{3}}, int64[1] end = {{6}},
         int64[1] last = {{-1}}, int64[1] second = {{1}}>
        {{ q = MatMul(x, w) {ROTATIONS[form]} }}""",
        opset=23,
        w=normal(6, 6),
    )
    feed = {"x": normal(2, 2, 5, 6), "cos": normal(2, 1, 5, 6, seed=1)}
    feed["sin"] = normal(2, 1, 5, 6, seed=2)
    expected = run_in_onnxruntime(model, feed)["y"]
    np.testing.assert_allclose(whaam.Session(model).run(feed)["y"], expected, rtol=1e-4, atol=1e-5)

    batch = feed | {"labels": normal(*expected.shape, seed=3)}
    options = {"loss": whaam.MSE("y"), "train": ["w"]}
    trainer = whaam.Trainer(model, **options)
    names = [kernel["name"] for kernel in trainer.plan(batch)["kernels"]]
    assert names.count("Rotary") == (0 if form == "near-miss" else 2)
    wanted = whaam.Trainer(model, passes=False, **options).gradients(batch)["w"]
    np.testing.assert_allclose(trainer.gradients(batch)["w"], wanted, rtol=1e-4, atol=1e-5)
