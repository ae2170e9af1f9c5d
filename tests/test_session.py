"""Loading, running, and what bad input is told."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import whaam
from helpers import DIGITS, build, linear, make_model, normal, run_in_onnxruntime

ATTENTION = """
(int64[batch, length] ids) => (float[batch, length, 6] y) {
    zero = Constant <value_ints = [0]> ()
    heads = Constant <value_ints = [0, 0, -1, 3]> ()
    length = Shape <start = 1> (ids)
    words = Gather (table, ids)
    places = Slice (positions, zero, length)
    x = Add (words, places)
    normal = LayerNormalization (x, scale)
    split = Reshape (normal, heads)
    q = Transpose <perm = [0, 2, 1, 3]> (split)
    k = Transpose <perm = [0, 2, 3, 1]> (split)
    scores = MatMul (q, k)
    weights = Softmax (scores)
    mixed = MatMul (weights, q)
    joined = Transpose <perm = [0, 2, 1, 3]> (mixed)
    shape = Shape (x)
    flat = Reshape (joined, shape)
    y = Gelu (flat)
}"""
IMAGES = """
(float[batch, 3, height, width] x) => (float[batch, 4, ?, ?] y) {
    c = Conv <strides = [2, 2], auto_pad = "SAME_UPPER"> (x, w)
    r = Relu (c)
    m = MaxPool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1> (r)
    y = AveragePool <kernel_shape = [2, 2], pads = [1, 1, 0, 0]> (m)
}"""


def attention():
    return make_model(ATTENTION, table=normal(9, 6), positions=normal(8, 6), scale=normal(6))


@pytest.mark.parametrize("options", [{}, {"passes": False}, {"device": "reference"}])
def test_one_session_takes_any_sizes(options):
    rng = np.random.default_rng(0)
    sequences = [{"ids": rng.integers(-9, 9, shape)} for shape in [(2, 5), (1, 1), (3, 8), (2, 5)]]
    images = [{"x": normal(*shape)} for shape in [(1, 3, 9, 12), (2, 3, 16, 7)]]
    for model, feeds in [
        (attention(), sequences),
        (make_model(IMAGES, w=normal(4, 3, 3, 3)), images),
    ]:
        session = whaam.Session(model, **options)
        for feed in feeds:
            want = run_in_onnxruntime(model, feed)["y"]
            np.testing.assert_allclose(session.run(feed)["y"], want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_lstm(direction):
    count = 2 if direction == "bidirectional" else 1
    graph = f"""(float[t, n, 3] x) => (float[?, ?, ?, ?] y, float[?, ?, ?] h, float[?, ?, ?] c) {{
        y, h, c = LSTM <hidden_size = 5, direction = "{direction}"> (x, w, r, b) }}"""
    model = make_model(graph, w=normal(count, 20, 3), r=normal(count, 20, 5), b=normal(count, 40))
    feed = {"x": normal(4, 2, 3)}
    got = whaam.Session(model).run(feed)
    for name, want in run_in_onnxruntime(model, feed).items():
        np.testing.assert_allclose(got[name], want, atol=1e-5)


def test_sizes_that_come_from_an_input_are_bound_anew():
    session = whaam.Session(
        make_model("(float[n] x, int64[2] s) => (float[?, ?] y) { y = Reshape(x, s) }")
    )
    for shape, want in [([2, -1], (2, 6)), ([-1, 4], (3, 4)), ([0, 1], (12, 1))]:
        assert session.run({"x": normal(12), "s": np.array(shape)})["y"].shape == want


def test_a_model_describes_itself_and_saves_unchanged(tmp_path):
    path = DIGITS / "model.onnx"
    for source in (path, str(path), path.read_bytes(), onnx.load(path)):
        model = whaam.load(source)
        assert model.inputs == [whaam.TensorInfo("pixels", np.dtype("float32"), ("batch", 64))]
        assert [output.name for output in model.outputs] == ["logits"]
        assert model.parameters[0].shape == (16, 1, 3, 3)
        assert all(parameter.trainable for parameter in model.parameters)
        assert model.classes is None
    model.save(tmp_path / "copy.onnx")
    assert onnx.load(tmp_path / "copy.onnx") == onnx.load(path)
    assert (tmp_path / "copy.onnx").read_bytes() == model.to_bytes()


def test_settings_and_statistics_do_not_train():
    graph = """(float[n, 2] x) => (float[n, 2] y) {
        tied = Identity(variance)
        normal = BatchNormalization(x, scale, bias, mean, tied)
        scaled = Mul(normal, factor)
        y = Pow(scaled, power) }"""
    names = ["scale", "bias", "mean", "variance", "power", "unused"]
    model = make_model(graph, factor=np.float32(2), **dict.fromkeys(names, normal(2)))
    parameters = whaam.load(model).parameters
    trainable = [parameter.name for parameter in parameters if parameter.trainable]
    assert trainable == ["scale", "bias"]


def test_arrays_of_any_layout_go_in_and_owned_arrays_come_out():
    session = whaam.Session(linear(), outputs=["z", "w"])
    x = normal(6, 4)
    want = session.run({"x": x})
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(6, 4)
    for form in (np.asfortranarray(x), x.astype(">f4"), np.repeat(x, 2, 0)[::2], unaligned):
        got = session.run({"x": form})
        np.testing.assert_array_equal(got["z"], want["z"])
        np.testing.assert_array_equal(got["w"], normal(4, 3))
        assert got["w"].flags.owndata
        got["w"][:] = 0
    assert session.run({"x": x[:0]})["z"].shape == (0, 3)


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({}, r"'x' is missing; expected float32\[n, 4\]"),
        ({"x": normal(2, 4), "typo": normal(1)}, "no input 'typo'; expected 'x'"),
        ({"x": normal(2, 5)}, r"'x': expected float32\[n, 4\], found float32\[2, 5\]"),
        ({"x": np.zeros((2, 4))}, r"'x': expected float32\[n, 4\], found float64\[2, 4\]"),
        ({"x": np.array([["a"]])}, r"'x': expected float32\[n, 4\], found string"),
        ({"x": np.array([[None]])}, "'x'.*expected numbers or strings, found NoneType"),
        ({"x": np.zeros((2, 4), complex)}, "'x'.*complex128"),
        ([normal(2, 4)], "expected a dict"),
    ],
)
def test_bad_inputs_are_named(feed, message):
    with pytest.raises(whaam.Error, match=message):
        whaam.Session(linear()).run(feed)


def test_a_size_that_only_a_node_rejects_names_the_node():
    with pytest.raises(whaam.Error, match=r"node 'x' \(Add\).*8.*9"):
        whaam.Session(attention()).run({"ids": np.zeros((1, 9), np.int64)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 0}, "threads must be from 1"),
        ({"threads": "2"}, "threads cannot be '2'"),
        ({"device": "ipu"}, "no device 'ipu'"),
        ({"outputs": ["nothing"]}, "no tensor 'nothing'"),
        ({"passes": {"typo": False}}, "no pass 'typo'"),
        ({"passes": {"schedule": False}}, "mandatory"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(whaam.Error, match=message):
        whaam.Session(linear(), **options)


def test_an_unknown_attribute_is_refused():
    model = make_model("(float[2] x) => (float[2] y) { y = Relu <leak = 0.1> (x) }")
    with pytest.raises(whaam.Error, match=r"node 'y' \(Relu\): attribute 'leak' is not supported"):
        whaam.Session(model)


def test_damaged_files_give_errors_or_run():
    whole = attention().SerializeToString()
    rng = np.random.default_rng(0)
    refused = 0
    for _ in range(1500):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole))] = rng.choice([0, 1, 2, 127, rng.integers(256)])
        try:
            whaam.Session(damaged, threads=1).run({"ids": np.ones((2, 3), np.int64)})
        except whaam.Error as error:
            assert type(error).__name__ != "InternalError", error
            refused += 1
    assert refused > 500


def large_session():
    model = make_model(
        "(float[n, 512] x) => (float[n, 512] y) { y = MatMul(x, w) }", w=normal(512, 512)
    )
    return whaam.Session(model, threads=2)


def test_threads_share_a_session():
    session = large_session()
    feeds = [{"x": normal(20 + rows, 512)} for rows in range(24)]
    want = [session.run(feed)["y"] for feed in feeds]
    with ThreadPoolExecutor(8) as pool:
        for got, expected in zip(pool.map(session.run, feeds), want, strict=True):
            np.testing.assert_array_equal(got["y"], expected)


def test_other_threads_run_while_whaam_computes():
    model = make_model("(float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }")
    session = whaam.Session(model, device="reference")
    worker = threading.Thread(target=session.run, args=[{"x": normal(600, 600)}])
    ticks = 0
    worker.start()
    while worker.is_alive():
        time.sleep(0.001)
        ticks += 1
    assert ticks > 10


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_goes_on_working():
    session = large_session()
    feed = {"x": normal(64, 512)}
    want = session.run(feed)["y"]
    child = os.fork()
    if child == 0:
        agrees = np.array_equal(session.run(feed)["y"], want)
        os._exit(0 if agrees else 1)
    _, child_status = os.waitpid(child, 0)
    assert child_status == 0


def test_a_level_signal_keeps_the_small_bins_of_its_window():
    """Kokoro takes the phase of each bin, which is NaN if one cancels to zero."""
    window = np.hanning(21)[:20].astype(np.float32)
    feed = {"x": np.repeat(normal(50, 1, 1), 20, axis=1)}
    model = build("y = STFT(x, step, window)", feed, step=np.int64(5), window=window)
    got = whaam.Session(model).run(feed)["y"][:, 0] @ [1, 1j]
    want = np.fft.rfft(feed["x"][..., 0].astype(np.float64) * window)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-14)


def test_masked_elements_are_refused():
    session = whaam.Session(linear())
    x = normal(2, 4)
    np.testing.assert_array_equal(
        session.run({"x": np.ma.array(x)})["y"], session.run({"x": x})["y"]
    )
    with pytest.raises(whaam.Error, match="masked"):
        session.run({"x": np.ma.masked_less(x, 0)})


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64])
@pytest.mark.parametrize("order", [[0, 2, 1], [2, 1, 0], [1, 2, 0]])
def test_a_large_transpose_with_ragged_edges(dtype, order):
    x = np.random.default_rng(0).integers(256, size=(17, 45, 83)).astype(dtype)
    session = whaam.Session(build(f"y = Transpose <perm = {order}> (x)", {"x": x}))
    np.testing.assert_array_equal(session.run({"x": x})["y"], x.transpose(order))


@pytest.mark.parametrize("length", [600, 1021, 1024, 2048])
@pytest.mark.parametrize("inverse", [0, 1])
def test_a_long_fourier_transform_is_numpys(length, inverse):
    x = normal(2, length, 2)
    session = whaam.Session(build(f"y = DFT <inverse = {inverse}> (x)", {"x": x}))
    transform = np.fft.ifft if inverse else np.fft.fft
    expected = transform(x @ [1, 1j])
    np.testing.assert_allclose(session.run({"x": x})["y"] @ [1, 1j], expected, atol=1e-4)
