"""Branches, loops, sequences and shapes that depend on data."""

import contextlib
import signal

import numpy as np
import onnx
import pytest
import whaam
from helpers import assert_agrees_with_onnxruntime, make_model, normal, run_in_onnxruntime
from slopes import check_slopes

ONE = "one = Constant <value_ints = [1]> () zero = Constant <value_ints = [0]> ()"
# Each takes x [n, 3], w [3, 3] and a count, and gives y.
BODIES = {
    "a counted loop that stacks": """
        h, hs = Loop (count, , x) <body = b (int64 i, bool c, float[] s) => (bool d, float[] t, float[] u) {
            d = Identity(c) p = MatMul(s, w) t = Tanh(p) u = Mul(t, s) }>
        total = ReduceSum <keepdims = 0> (hs, zero) y = Add(total, h)""",
    "a loop that data stops": """
        go = Constant <value = bool {1}> () limit = Constant <value = float {40}> ()
        y = Loop (, go, x) <body = b (int64 i, bool c, float[] s) => (bool d, float[] t) {
            p = MatMul(s, w) q = Sin(p) r = Add(s, s) t = Add(r, q)
            size = ReduceL2 <keepdims = 0> (t) d = Less(size, limit) }>""",
    "a value that grows": """
        y = Loop (count, , x) <body = b (int64 i, bool c, float[m, 3] s) => (bool d, float[k, 3] t) {
            d = Identity(c) p = MatMul(s, w) q = ReduceMean(p, zero) t = Concat <axis = 0> (s, q) }>""",
    "a branch in a loop in a scan": """
        start = ReduceMax <keepdims = 0> (x, zero)
        last, y = Scan (start, x) <num_scan_inputs = 1, scan_input_directions = [1], body = o
            (float[3] s, float[3] row) => (float[3] t, float[3] u) {
            t = Loop (count, , s) <body = b (int64 i, bool c, float[3] a) => (bool d, float[3] e) {
                d = Identity(c) total = ReduceSum <keepdims = 0> (a) sign = Sign(total)
                is_up = Less(total, sign)
                e = If (is_up) <then_branch = l () => (float[3] f) { f = MatMul(a, w) },
                                else_branch = r () => (float[3] g) { k = Cos(a) g = Mul(k, row) }> }>
            u = Add(t, row) }>""",
    "branches of different lengths": """
        is_set = Cast <to = 9> (count)
        z = If (is_set) <then_branch = l () => (float[a, 3] f) { f = Concat <axis = 0> (x, w) },
                         else_branch = r () => (float[b, 3] g) { g = Exp(x) }>
        y = Softmax <axis = 0> (z)""",
    "a sequence that a loop fills": """
        first = SplitToSequence(x, two)
        all = Loop (count, , first) <body = b (int64 i, bool c, seq(float[a, 3]) s) => (bool d, seq(float[a, 3]) t) {
            d = Identity(c) item = SequenceAt(s, i) new = MatMul(item, w) t = SequenceInsert(s, new) }>
        mapped = SequenceMap (all) <body = m (float[a, 3] v) => (float[a, 3] u) { u = Sin(v) }>
        y = ConcatFromSequence <axis = 0> (mapped)""",
    "a selection by value": """
        p = MatMul(x, w) positive = Relu(p) at = NonZero(positive) rows = Transpose(at)
        picked = GatherND(p, rows) y = CumSum(picked, scalar_zero)""",
    "an optional": """
        some = Optional(x) has = OptionalHasElement(some)
        y = If (has) <then_branch = l () => (float[a, 3] f) { v = OptionalGetElement(some) f = MatMul(v, w) },
                      else_branch = r () => (float[b, 3] g) { g = Identity(w) }>""",
}
# The bodies whose gradient models other runtimes can run.
IN_STANDARD_OPS = [
    "a counted loop that stacks",
    "a loop that data stops",
    "a branch in a loop in a scan",
    "a selection by value",
]


def model_of(name):
    graph = f"(float[n, 3] x, float[3, 3] w, int64 count) => (float[] y) {{ {ONE} {BODIES[name]} }}"
    model = make_model(
        graph.replace("float[]", "float[n, 3]"), two=np.int64(2), scalar_zero=np.int64(0)
    )
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    if "selection" in name:
        del model.graph.output[0].type.tensor_type.shape.dim[1]
    return model


def feed_of(rows, count):
    return {"x": normal(rows, 3), "w": normal(3, 3, seed=1) / 2, "count": np.array(count)}


@pytest.mark.parametrize("name", BODIES)
def test_outputs_and_gradients(name):
    feeds = [feed_of(4, 3), feed_of(1, 1), feed_of(5, 2)]
    assert_agrees_with_onnxruntime(model_of(name), *feeds)
    for feed in [*feeds, feed_of(2, 0)]:
        assert check_slopes(model_of(name), feed) == 2


@pytest.mark.parametrize("name", BODIES)
def test_second_derivatives(name):
    is_standard = name in IN_STANDARD_OPS or name == "an optional"
    with contextlib.nullcontext() if is_standard else pytest.warns():
        first = onnx.load_from_string(whaam.grad(model_of(name), of="y", wrt=["w"]).to_bytes())
    assert check_slopes(first, feed_of(3, 2)) == 4


@pytest.mark.parametrize("name", IN_STANDARD_OPS)
def test_gradient_models_run_elsewhere(name):
    model = whaam.grad(model_of(name), of="y", wrt=["x", "w"])
    written = onnx.load_from_string(model.to_bytes())
    onnx.checker.check_model(written, full_check=True)
    for feed in (feed_of(4, 3), feed_of(1, 1)):
        found = run_in_onnxruntime(written, feed)
        for key, want in whaam.Session(model).run(feed).items():
            np.testing.assert_allclose(found[key], want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", BODIES)
def test_a_weight_trains_through_it(name):
    model = model_of(name)
    feed = feed_of(4, 3)
    want = whaam.Session(whaam.grad(model, of="y", wrt=["w"])).run(feed)["grad/w"]
    w = feed.pop("w")
    del model.graph.input[1]
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    trainer = whaam.Trainer(model, loss="y", optimizer=whaam.SGD(lr=0.5))
    trainer.step(feed)
    np.testing.assert_allclose(trainer.weights()["w"], w - 0.5 * want, rtol=1e-4, atol=1e-5)


def test_ctrl_c_stops_an_endless_loop():
    graph = """(float x, bool go) => (float y) {
        y = Loop (, go, x) <body = b (int64 i, bool c, float s) => (bool d, float t) {
            d = Identity(c) t = Sin(s) }> }"""
    session = whaam.Session(make_model(graph))
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    with pytest.raises(KeyboardInterrupt):
        session.run({"x": np.float32(1), "go": np.True_})
    signal.signal(signal.SIGALRM, previous)
    assert session.run({"x": np.float32(1), "go": np.False_})["y"] == 1


def test_containers_and_strings_go_in_and_out():
    graph = """(seq(float[n]) items, optional(float[2]) extra, string[m] words)
        => (seq(float[n]) longer, optional(float[2]) same, string[m] joined) {
        first = SequenceAt(items, zero) longer = SequenceInsert(items, first)
        same = Identity(extra) joined = StringConcat(words, words) }"""
    session = whaam.Session(make_model(graph, zero=np.int64(0)))
    feed = {"items": [normal(2), normal(3)], "words": ["né", ""]}
    for extra in ({}, {"extra": None}):
        got = session.run(feed | extra)
        assert [len(item) for item in got["longer"]] == [2, 3, 2]
        assert got["same"] is None
        assert got["joined"].tolist() == ["néné", ""]
    assert (session.run(feed | {"extra": normal(2)})["same"] == normal(2)).all()
    for wrong, message in [
        ({"items": normal(2)}, "'items'.*expected a list"),
        ({"items": []}, "outside the sequence"),
        ({"items": [np.arange(2)]}, "int64"),
    ]:
        with pytest.raises(whaam.Error, match=message):
            session.run(feed | wrong)


def test_inputs_may_decide_ranks_and_axes():
    graph = "(float[] x, int64[1] axes) => (float[] y) { y = ReduceSum <keepdims = 0> (x, axes) }"
    session = whaam.Session(make_model(graph))
    for x, axis in [(normal(2, 3), 0), (normal(2, 3), 1), (normal(4, 2, 3), 1), (normal(5, 3), 0)]:
        np.testing.assert_allclose(session.run({"x": x, "axes": [axis]})["y"], x.sum(axis), 1e-5)


def test_random_ops_follow_the_seed_and_move_on():
    graph = """(float[n] x) => (float[n] y, float[n] z) {
        y = RandomNormalLike <mean = 1.0, scale = 2.0> (x) z = Dropout(x, ratio, training) }"""
    model = make_model(graph, ratio=np.float32(0.25), training=np.True_)
    feed = {"x": np.ones(20_000, np.float32)}
    session = whaam.Session(model, seed=1)
    first = session.run(feed)
    second = session.run(feed)
    assert (first["y"] == whaam.Session(model, seed=1, threads=1).run(feed)["y"]).all()
    for other in (second, whaam.Session(model, seed=2).run(feed)):
        assert abs(np.corrcoef(first["y"], other["y"])[0, 1]) < 0.05
    np.testing.assert_allclose([first["y"].mean(), first["y"].std()], [1, 2], atol=0.05)
    assert np.mean(first["z"] == 0) == pytest.approx(0.25, abs=0.02)
    got = whaam.Session(whaam.grad(model, of="z", wrt=["x"])).run(feed)
    assert (got["grad/x"] == got["z"]).all()
