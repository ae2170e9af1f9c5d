"""Each technique fires on the forms that exporters write, and changes no result."""

import warnings

import numpy as np
import onnx
import pytest
import whaam
from helpers import linear, make_model, normal, run_in_onnxruntime

LOWEST = np.finfo(np.float32).min


def kernel_names(plan):
    return [kernel["name"] for kernel in plan["kernels"]]


def count(names, op):
    """How many kernels start with ``op``. A name reads like ``MatMul 1x4x8x8+Add+Relu``."""
    first_ops = [name.split("+")[0].split()[0] for name in names]
    return first_ops.count(op)


def check(model, feed):
    """Outputs against ONNX Runtime, and gradients against the reference without passes."""
    expected = run_in_onnxruntime(model, feed)["y"]
    np.testing.assert_allclose(whaam.Session(model).run(feed)["y"], expected, rtol=1e-4, atol=1e-5)
    batch = feed | {"labels": normal(*expected.shape, seed=1)}
    tuned = whaam.Trainer(model, loss=whaam.MSE("y"))
    plain = whaam.Trainer(model, loss=whaam.MSE("y"), device="reference", passes=False)
    found = tuned.gradients(batch)
    wanted = plain.gradients(batch)
    assert found.keys() == wanted.keys()
    scale = max(np.abs(gradient).max() for gradient in wanted.values())
    for name, gradient in wanted.items():
        np.testing.assert_allclose(
            found[name], gradient, rtol=1e-3, atol=2e-5 * scale, err_msg=name
        )
    return kernel_names(tuned.plan(batch))


SCORES = {
    "unmasked": "z = Div(s, root)",
    "added": "t = Mul(half, s) z = Add(additive, t)",
    "learned": "t = Add(additive, bias) z = Add(s, t)",
    "filled": "t = Div(s, root) z = Where(open, t, lowest)",
    "inverted": "shut = Not(open) z = Where(shut, billion, s)",
}


@pytest.mark.parametrize("form", SCORES)
def test_attention(form):
    t = 7 if form == "learned" else "t"
    model = make_model(
        f"""(float[n, 2, {t}, 4] x, bool[n, 1, {t}, {t}] open) => (float[n, 2, {t}, 4] y)
        <float root = {{2}}, float half = {{0.5}}, float zero = {{0}}, float billion = {{-1e10}}> {{
            q = MatMul(x, wq) k = MatMul(x, wk) kt = Transpose<perm = [0, 1, 3, 2]>(k)
            s = MatMul(q, kt) additive = Where(open, zero, lowest) {SCORES[form]}
            p = Softmax(z) y = MatMul(p, x)
        }}""",
        wq=normal(4, 4),
        wk=normal(4, 4, seed=1),
        bias=normal(2, 7, 7),
        lowest=LOWEST,
    )
    mask = normal(3, 1, 7, 7) > 0
    mask[1, 0, 2] = False
    if form == "learned":
        mask[..., 0] = True
    names = check(model, {"x": normal(3, 2, 7, 4), "open": mask})
    assert count(names, "Attention") == 1
    assert count(names, "AttentionGrad") == 1


def test_grouped_heads_are_not_copied():
    model = make_model(
        """(float[1, 6, 5, 4] q, float[1, 2, 5, 4] x) => (float[1, 6, 5, 4] y)
        <int64[1] two = {2}, int64[5] wide = {1, 2, 3, 5, 4}, int64[4] flat = {1, 6, 5, 4}> {
            a = MatMul(x, w) b = Unsqueeze(a, two) [repeat] c = Expand(b, wide)
            [regroup] k = Reshape(c, flat)
            kt = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, kt)
            p = Softmax(s) y = MatMul(p, k)
        }""",
        w=normal(4, 4),
    )
    feed = {"q": normal(1, 6, 5, 4), "x": normal(1, 2, 5, 4)}
    assert count(check(model, feed), "Attention") == 1
    for kernel in whaam.Session(model).plan(feed)["kernels"]:
        assert "repeat" not in kernel["nodes"]
        assert "regroup" not in kernel["nodes"]


NORMS = {
    "layer": "m = ReduceMean(h, last) c = Sub(h, m) p = Pow(c, two) v = ReduceMean(p, last)"
    " e = Add(v, eps) d = Sqrt(e) u = Div(c, d) g = Mul(u, scale) y = Add(g, bias)",
    "rms": "p = Pow(h, two) v = ReduceMean(p, last) e = Add(v, eps) d = Sqrt(e)"
    " r = Reciprocal(d) u = Mul(h, r) y = Mul(scale, u)",
}


@pytest.mark.parametrize("form", [*NORMS, "softmax"])
def test_decomposed_norms_and_softmax(form):
    softmax = "m = ReduceMax(h, last) c = Sub(h, m) e = Exp(c) s = ReduceSum(e, last) y = Div(e, s)"
    model = make_model(
        f"""(float[n, 3, 4] x) => (float[n, 3, 9] y)
        <int64[1] last = {{-1}}, float two = {{2}}, float eps = {{1e-5}}>
        {{ h = MatMul(x, w) {NORMS.get(form, softmax)} }}""",
        w=normal(4, 9),
        scale=normal(9),
        bias=normal(9, seed=1),
    )
    feed = {"x": normal(2, 3, 4)}
    check(model, feed)
    names = kernel_names(whaam.Session(model).plan(feed))
    assert names[-1] == ("LayerNorm" if form in NORMS else "Softmax")
    assert [name for name in names if name != "Copy"][1:] == names[-1:]


HEADS = {
    "first": "r = Gather<axis = 1>(h2, origin)",
    "last": "r = Gather<axis = 1>(h2, end)",
    "mean": "u = Unsqueeze(mask, two) f = Cast<to = 1>(u) p = Mul(h2, f)"
    " r = ReduceSum<keepdims = 0>(p, one)",
    "all": "r = ReduceSum<keepdims = 0>(h2, one)",
}


def encoder(head):
    """Two layers of attention over padded tokens, and then ``head``."""
    layers = " ".join(
        f"""q{i} = MatMul(h{i}, wq) k{i} = MatMul(h{i}, wk) v{i} = MatMul(h{i}, wv)
        t{i} = Transpose<perm = [0, 2, 1]>(k{i}) s{i} = MatMul(q{i}, t{i})
        m{i} = Add(s{i}, additive)
        p{i} = Softmax(m{i}) a{i} = MatMul(p{i}, v{i}) b{i} = Add(a{i}, h{i})
        n{i} = LayerNormalization(b{i}, scale) f{i} = MatMul(n{i}, wf) h{i + 1} = Tanh(f{i})"""
        for i in range(2)
    )
    weights = {name: normal(8, 8, seed=i) / 3 for i, name in enumerate(["wq", "wk", "wv", "wf"])}
    return make_model(
        f"""(int64[n, t] ids, int64[n, t] mask) => (float[n, 8] y)
        <int64 origin = {{0}}, int64 end = {{-1}}, int64[1] one = {{1}}, int64[1] two = {{2}},
         float zero = {{0}}> {{
            h0 = Gather(table, ids) wide = Unsqueeze(mask, one) open = Cast<to = 9>(wide)
            additive = Where(open, zero, lowest) {layers} {HEADS[head]} y = Identity(r)
        }}""",
        table=normal(11, 8),
        scale=normal(8),
        lowest=LOWEST,
        **weights,
    )


PADDED = {
    "ids": np.random.default_rng(0).integers(11, size=(4, 6)),
    # Right padding, left padding, none, and nothing but padding.
    "mask": np.array([[1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1], [1] * 6, [0] * 6]),
}


@pytest.mark.parametrize("head", HEADS)
def test_dead_rows_and_padding_change_nothing(head):
    names = check(encoder(head), PADDED)
    computes_one_token = any(name.startswith("MatMul 1x4x8x8") for name in names)
    assert computes_one_token == (head in ("first", "last"))
    assert count(names, "SparseAdam") == 1


def test_padded_tokens_are_skipped_only_where_they_are_dead():
    def finds_live_tokens(model, **options):
        names = kernel_names(whaam.Session(model, **options).plan(PADDED))
        return any("Less" in name for name in names)

    assert finds_live_tokens(encoder("mean"))
    assert not finds_live_tokens(encoder("mean"), passes={"dead-tokens": False})
    wanted = whaam.Session(encoder("mean"), outputs=["y", "k1", "f0"], passes=False).run(PADDED)
    found = whaam.Session(encoder("mean"), outputs=["y", "k1", "f0"]).run(PADDED)
    for name, values in wanted.items():
        np.testing.assert_allclose(found[name], values, atol=1e-5)


def test_updates_in_epilogues_and_on_rows_are_the_plain_ones():
    batch = PADDED | {"labels": normal(4, 8)}
    model = make_model(
        """(int64[n, t] ids, int64[n, t] mask) => (float[n, 8] y) <int64[1] one = {1}> {
            e = Gather(table, ids) a = MatMul(e, w) b = Relu(a) c = MatMul(b, v)
            y = ReduceSum<keepdims = 0>(c, one)
        }""",
        table=normal(11, 8),
        w=normal(8, 20),
        v=normal(20, 8),
    )
    tuned = whaam.Trainer(model, loss=whaam.MSE("y"), passes=True)
    plain = whaam.Trainer(model, loss=whaam.MSE("y"), passes=False)
    assert sum(name.endswith("+Adam") for name in kernel_names(tuned.plan(batch))) == 2
    for _ in range(3):
        assert tuned.step(batch)["loss"] == pytest.approx(plain.step(batch)["loss"], rel=1e-5)
    for name, weight in plain.weights().items():
        np.testing.assert_allclose(tuned.weights()[name], weight, atol=1e-6)


def test_nothing_is_differentiated_before_the_first_trained_layer():
    model = make_model(
        "(float[n, 4] x) => (float[n, 3] y) { a = MatMul(x, c) b = Tanh(a) y = MatMul(b, w) }",
        w=normal(5, 3),
    )
    frozen = onnx.numpy_helper.from_array(normal(4, 5), "c")
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["c"], value=frozen))
    assert count(check(model, {"x": normal(6, 4)}), "MatMul") == 3


@pytest.mark.parametrize("linear_before_reset", [0, 1])
def test_gru(linear_before_reset):
    model = make_model(
        f"""(float[t, n, 3] x) => (float[t, 2, n, 5] y) {{ y = GRU<hidden_size = 5,
            direction = "bidirectional", linear_before_reset = {linear_before_reset}>
            (x, w, r, b) }}""",
        w=normal(2, 15, 3),
        r=normal(2, 15, 5) / 2,
        b=normal(2, 30),
    )
    assert count(check(model, {"x": normal(4, 2, 3)}), "GruGrad") == 2 * linear_before_reset


def test_bf16_tracks_f32_or_says_that_it_cannot_help(monkeypatch):
    model = make_model(
        "(float[n, 40] x) => (float[n, 30] y) { a = MatMul(x, w) b = Tanh(a) y = MatMul(b, v) }",
        w=normal(40, 50) / 6,
        v=normal(50, 30) / 7,
    )
    batch = {"x": normal(64, 40), "labels": normal(64, 30)}

    def losses(precision):
        trainer = whaam.Trainer(model, loss=whaam.MSE("y"), precision=precision)
        return [trainer.step(batch)["loss"] for _ in range(40)]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        np.testing.assert_allclose(losses("bf16"), losses("f32"), rtol=2e-3)
    monkeypatch.setenv("WHAAM_ISA", "portable")
    with pytest.warns(UserWarning, match="no faster") as caught:
        assert losses("bf16") == losses("f32")
    assert caught[0].filename == __file__
    with pytest.raises(whaam.Error, match="expected f32, bf16 or tf32"):
        whaam.Session(linear(), precision="fp8")


def test_bf16_storage_saves_memory_and_tracks_f32():
    layers = range(6)
    blocks = " ".join(
        f"n{i} = LayerNormalization(h{i}, scale) a{i} = MatMul(n{i}, up{i}) "
        f"b{i} = Relu(a{i}) c{i} = MatMul(b{i}, down{i}) h{i + 1} = Add(h{i}, c{i})"
        for i in layers
    )
    model = make_model(
        "(float[n, 64] x) => (float[n, 8] y) "
        f"{{ h0 = MatMul(x, first) {blocks} y = MatMul(h6, last) }}",
        first=normal(64, 128) / 8,
        last=normal(128, 8) / 11,
        scale=np.ones(128, np.float32),
        **{f"up{i}": normal(128, 160) / 11 for i in layers},
        **{f"down{i}": normal(160, 128) / 25 for i in layers},
    )
    batch = {"x": normal(600, 64), "labels": normal(600, 8)}
    forced = {"bf16-storage": True}

    def trainer(**options):
        return whaam.Trainer(model, loss=whaam.MSE("y"), optimizer=whaam.SGD(lr=0.01), **options)

    wide = trainer()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        narrow = trainer(precision="bf16", passes=forced)
    assert narrow.plan(batch)["workspace_bytes"] < 0.6 * wide.plan(batch)["workspace_bytes"]

    wide_losses = [wide.step(batch)["loss"] for _ in range(15)]
    narrow_losses = [narrow.step(batch)["loss"] for _ in range(15)]
    assert narrow_losses != wide_losses
    assert wide_losses[-1] < 0.9 * wide_losses[0]
    np.testing.assert_allclose(narrow_losses, wide_losses, rtol=2e-3)

    with pytest.raises(whaam.Error, match="needs the precision bf16"):
        trainer(passes=forced)


def test_frozen_weights_stay_in_half_precision_under_lora(tmp_path):
    weights = {"table": normal(500, 256), "w": normal(256, 256) / 16}
    weights = {name: value.astype(np.float16) for name, value in weights.items()}

    def trainer(element_type, dtype):
        model = make_model(
            f"""(int64[n, t] ids) => ({element_type}[n, t, 500] y) {{
                rows = Gather(table, ids) [layer] z = MatMul(rows, w) h = Tanh(z)
                tied = Transpose(table) y = MatMul(h, tied)
            }}""",
            **{name: value.astype(dtype) for name, value in weights.items()},
        )
        lora = whaam.LoRA(rank=2, targets=["w"])
        return whaam.Trainer(model, loss=whaam.CrossEntropy("y"), lora=lora)

    narrow = trainer("float16", np.float16)
    wide = trainer("float", np.float32)
    batch = {"ids": np.arange(6).reshape(2, 3), "labels": np.arange(6, 12).reshape(2, 3)}
    for _ in range(3):
        assert narrow.step(batch)["loss"] == pytest.approx(wide.step(batch)["loss"], rel=1e-5)

    stored = sum(value.nbytes for value in weights.values())
    plan = narrow.plan(batch)
    assert plan["state_bytes"] + plan["workspace_bytes"] < 1.25 * stored
    narrow.export(tmp_path / "tuned.onnx")
    exported = onnx.load(tmp_path / "tuned.onnx")
    assert {tensor.data_type for tensor in exported.graph.initializer} == {onnx.TensorProto.FLOAT16}


@pytest.mark.parametrize("negation", ["Neg(z)", "Mul(z, minus_one)"])
def test_a_sigmoid_that_is_spelled_out_has_a_gradient_far_from_zero(negation):
    model = make_model(
        f"""(float[4] x) => (float[4] y) <float one = {{1}}, float minus_one = {{-1}}> {{
            z = Mul(x, w) n = {negation} e = Exp(n) s = Add(e, one) y = Reciprocal(s)
        }}""",
        w=np.ones(4, np.float32),
    )
    x = np.array([-200, -1, 2, 200], np.float32)
    sigmoid = 1 / (1 + np.exp(-x.astype(np.float64)))
    gradient = whaam.Trainer(model, loss=whaam.L1("y")).gradients({"x": x, "labels": x * 0 - 1})
    np.testing.assert_allclose(gradient["w"], x * sigmoid * (1 - sigmoid) / 4, atol=1e-6)
