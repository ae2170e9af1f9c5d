"""PopART's builder, sessions, streams and files."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import whaam
import whaam.popart as popart
from helpers import build, linear, normal, run_in_onnxruntime, stored_weights
from popart_helpers import GRADIENT, read, run, session_of, weighted
from whaam._arrays import pack

ROOT, W = Path(__file__).parent.parent, normal(3, 4)
Anchor = popart.AnchorReturnType


def layers(annotate=lambda b, name: None):
    b = popart.Builder()
    x = b.addInputTensor("FLOAT", [4, 8], "x")
    for at in range(4):
        product = b.aiOnnx.matmul([x, b.addInitializedInputTensor(normal(8, 8, seed=at), "w")])
        x = b.aiOnnx.sin([product], "wave")
        annotate(b, product)
    return b, b.aiGraphcore.l1loss([x], 1)


def kernels(session, **inputs):
    return session._native.plan(pack(inputs), 0)["kernels"]


def test_a_built_model_is_valid_onnx_with_inferred_shapes():
    b = popart.Builder()
    x = b.addInputTensor(popart.TensorInfo("FLOAT", [2, 3, 8, 8]))
    with b.nameScope("stem"), b.virtualGraph(1):
        w = b.addInitializedInputTensor(normal(4, 3, 3, 3), "w")
        y = b.aiOnnx.conv([x, w], pads=[1] * 4, strides=[2, 2])
    [pooled] = b.aiOnnx.maxpool([y], 1, [2, 2], strides=[2, 2], debugContext="pool")
    rows = b.aiOnnx.gather([b.aiOnnx.shape([pooled]), b.aiOnnx.constant(np.array([0]))])
    flat = b.aiOnnx.reshape([pooled, b.aiOnnx.concat([rows, b.aiOnnx.constant(np.array([-1]))], 0)])
    b.addOutputTensor(out := b.aiOnnx.cast([flat], "FLOAT16"))
    assert [x, w, y, pooled] == ["input", "stem/w", "stem/Conv:0", "pool:0"]
    assert (b.getTensorShape(out), b.getTensorDtypeString(out), b.getVirtualGraph(y)) == (
        [2, 16],
        "float16",
        1,
    )
    model = onnx.load_from_string(b.getModelProto())
    onnx.checker.check_model(model, full_check=True)
    feed = {x: normal(2, 3, 8, 8)}
    np.testing.assert_allclose(
        run(session_of(b, [out]), **feed)[out], run_in_onnxruntime(model, feed)[out], 2e-3
    )
    again = popart.Builder(b.getModelProto())
    assert again.getTensorShape(again.aiOnnx.transpose([out])) == [16, 2]
    assert again.addInputTensor("INT32", []) == "input/1"


def test_the_builder_names_mistakes():
    b = popart.Builder()
    x = b.addInputTensor("FLOAT", [2, 3])
    for mistake, message in [
        (lambda: b.aiOnnx.add([x]), "at least 2"),
        (lambda: b.aiOnnx.abs(["y"]), "no tensor 'y'"),
        (lambda: b.getTensorShape(b.aiOnnx.abs([b.aiOnnx.matmul([x, x])])), "MatMul"),
        (lambda: b.getFloatNodeAttribute("axis", {b.aiOnnx.softmax([x], 1)}), "type INT"),
        (b.addUntypedInputTensor, "only a subgraph"),
    ]:
        with pytest.raises(popart.popart_exception, match=message):
            mistake()
    with pytest.raises(RuntimeError, match="model of opset 10"):
        b.aiOnnxOpset11.abs([x])


@pytest.mark.parametrize(
    ("steps", "accumulation", "replicas"), [(1, 1, 1), (4, 1, 1), (4, 3, 2), (1, 3, 1), (2, 1, 2)]
)
def test_each_anchor_type(steps, accumulation, replicas):
    b, loss = weighted(w=W)
    x, period = normal(steps, accumulation, replicas, 3, 4), min(steps, 2)
    every = x.reshape(-1, replicas, 3, 4)[period - 1 :: period].reshape(
        -1, accumulation, replicas, 3, 4
    )
    for anchor, wanted in [
        (Anchor("All"), x),
        (Anchor("EveryN", period), every),
        (Anchor("Final"), x[-1, -1]),
        (Anchor("Sum"), x.sum((0, 1))),
    ]:
        session = session_of(
            b, {"dw": anchor}, loss, steps=steps, accumulation=accumulation, replicas=replicas
        )
        for _ in range(2):
            np.testing.assert_allclose(
                run(session, dw=x)["dw"], wanted.squeeze(), atol=2e-6, strict=True
            )


def test_the_gradient_of_any_tensor():
    b = popart.Builder()
    x = b.addInputTensor("FLOAT", [3, 4], "x")
    same, constant = b.aiOnnx.identity([x]), b.aiOnnx.constant(W)
    loss = b.aiGraphcore.identityloss(
        [b.aiOnnx.add([b.aiOnnx.mul([same, constant]), x])], popart.ReductionType.Sum
    )
    found = run(session_of(b, [GRADIENT + own for own in (x, same, constant, loss)], loss), x=2 * W)
    for own, wanted in zip(found.values(), [W + 1, W, 2 * W, 1], strict=True):
        np.testing.assert_array_equal(own, wanted)


def test_callbacks_take_one_replica_at_a_time():
    b = popart.Builder()
    y = b.aiOnnx.neg([b.addInputTensor("INT64", [1], "x")])
    buffer, results, calls = np.zeros(1, np.int32), [], []

    def fill(name, prefetch):
        calls.append(name)
        buffer[0] = len(calls)
        return buffer

    stepio = popart.PyStepIOCallback(
        fill, lambda _: buffer.fill(0), lambda _: buffer, lambda _: results.append(int(buffer[0]))
    )
    session_of(b, [y], steps=3, replicas=2).run(stepio)
    assert (calls, results) == (["x"] * 6, [-1, -2, -3, -4, -5, -6])


@pytest.mark.parametrize(
    ("group", "members"),
    [
        (None, [[0, 1, 2, 3]] * 4),
        ("Consecutive", [[0, 1], [0, 1], [2, 3], [2, 3]]),
        ("Orthogonal", [[0, 2], [1, 3], [0, 2], [1, 3]]),
    ],
)
def test_collectives_and_their_gradients(group, members):
    b, x, factors = popart.Builder(), normal(4, 3), normal(4, 3, seed=1)
    b.addInputTensor("FLOAT", [3], "x")
    group, operators = (
        group and popart.CommGroup(popart.CommGroupType[group], 2),
        popart.CollectiveOperator,
    )
    functions = {"Add": np.sum, "Mean": np.mean, "Mul": np.prod, "Min": np.min, "Max": np.max}
    reduced = [
        b.aiGraphcore.replicatedallreduce(["x"], operators[name], group) for name in functions
    ]
    shares = b.aiGraphcore.replicatedreducescatter(["x"], None, group)
    weighed = b.aiOnnx.mul([reduced[0], b.addInputTensor("FLOAT", [3], "factors")])
    loss = b.aiGraphcore.identityloss([weighed], popart.ReductionType.Sum)
    found = run(
        session_of(b, [*reduced, shares, GRADIENT + "x"], loss, replicas=4), x=x, factors=factors
    )
    for name, function in zip(reduced, functions.values(), strict=True):
        np.testing.assert_allclose(found[name], function(x[members], 1), 1e-5)
    padded = np.pad(x[members].sum(1), [(0, 0), (0, 1)]).reshape(4, len(members[0]), -1)
    np.testing.assert_allclose(
        found[shares], [padded[at, own.index(at)] for at, own in enumerate(members)], 1e-5
    )
    np.testing.assert_allclose(found[GRADIENT + "x"], factors[members].sum(1), 1e-5)


def test_a_broadcast_input_is_given_once():
    b = popart.Builder()
    x = b.addInputTensor(
        popart.TensorInfo(W), popart.InputSettings(popart.ReplicatedStreamMode.Broadcast), "x"
    )
    np.testing.assert_array_equal(run(session_of(b, [x], replicas=2), x=W)[x], [W, W])


def test_dropout_differs_by_call_step_and_replica_and_repeats_with_its_seed():
    b = popart.Builder()
    x, inner = b.addInputTensor("FLOAT", [64], "x"), b.createSubgraphBuilder()
    inner.addOutputTensor(inner.aiOnnx.dropout([inner.addUntypedInputTensor()], 1)[0])
    calls = [b.aiGraphcore.call([x], 1, inner, "same name")[0] for _ in range(2)]
    loss, ones = (
        b.aiGraphcore.identityloss([b.aiOnnx.add(calls)], popart.ReductionType.Sum),
        np.ones((2, 2, 64), np.float32),
    )
    session = session_of(
        b,
        [*calls, GRADIENT + x],
        loss,
        steps=2,
        replicas=2,
        autoRecomputation=popart.RecomputationType.Standard,
    )
    session.setRandomSeed(2**64 - 1)
    *masks, gradient = run(session, x=ones).values()
    assert len({row.tobytes() for row in np.reshape(masks, (8, 64))}) == 8
    np.testing.assert_array_equal(gradient, sum(masks))
    assert (run(session, x=ones)[calls[0]] != masks[0]).any()
    session.setRandomSeed(session.getRandomSeed())
    np.testing.assert_array_equal(run(session, x=ones)[calls[0]], masks[0])
    assert run(session_of(b, calls), x=ones[0, 0])[calls[0]].tolist() == [1] * 64


def test_running_statistics_update_on_each_replica():
    b, x = popart.Builder(), normal(2, 5, 3, 2)
    each = popart.VariableSettings(popart.VariableRetrievalMode.AllReplicas)
    operands = [
        b.addInitializedInputTensor(np.ones(3, np.float32), each, name)
        for name in ("scale", "bias", "mean", "variance")
    ]
    y = b.aiOnnx.batchnormalization([b.addInputTensor("FLOAT", [5, 3, 2], "x"), *operands], 5)[0]
    session = session_of(b, [], b.aiGraphcore.l1loss([y], 1), replicas=2)
    run(session, x=x)
    np.testing.assert_allclose(read(session, "mean", [2, 3]), 0.9 + 0.1 * x.mean((1, 3)), 1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"autoRecomputation": popart.RecomputationType.RecomputeAll},
        {"batchSerializationSettings": popart.BatchSerializationSettings(2)},
        {"enablePipelining": True, "useHostCopyOps": True, "enableEngineCaching": True},
    ],
)
def test_options_that_keep_the_results(options, caplog):
    (b, loss), x = layers(), normal(4, 8)
    caplog.set_level("INFO", "whaam.popart")
    sessions = [session_of(b, [loss, "w"], loss, **own) for own in ({}, options)]
    for plain, other in zip(*(run(own, x=x).values() for own in sessions), strict=True):
        np.testing.assert_allclose(other, plain, 1e-5, 1e-6)
    is_idle = "enablePipelining" in options
    assert (kernels(sessions[0], x=x) == kernels(sessions[1], x=x)) == is_idle
    assert ("no effect here: enableEngineCaching, enablePipelining" in caplog.text) == is_idle


@pytest.mark.parametrize(
    "annotate",
    [
        lambda b, name: b.recomputeOutputInBackwardPass(name),
        lambda b, name: b.setSerializeMatMul({name}, "reducing_dim", 2),
    ],
)
def test_annotations_that_add_products(annotate):
    models, x = [layers(), layers(annotate)], normal(4, 8)
    sessions = [session_of(b, ["w"], loss) for b, loss in models]
    plain, annotated = (
        [own for own in kernels(session, x=x) if "MatMul" in own["name"]] for session in sessions
    )
    assert len(annotated) > len(plain)
    np.testing.assert_allclose(*(run(own, x=x)["w"] for own in sessions), 1e-5, 1e-6)


def test_priorities_and_excluded_patterns():
    b = popart.Builder()
    x = b.addInputTensor("FLOAT", [3, 4], "x")
    first = b.aiOnnx.softmax([x], debugContext="first")
    with b.schedulePriority(1):
        urgent = b.aiOnnx.logsoftmax([x], debugContext="urgent")
    idle = [
        b.aiOnnx.mul([own, b.aiOnnx.constant(np.float32(1))], "idle") for own in (first, urgent)
    ]
    order = [name for own in kernels(session_of(b, idle), x=W) for name in own["nodes"]]
    assert list(dict.fromkeys(order)) == ["urgent", "first"]
    b.excludePatterns(idle[0], ["OpToIdentity"])
    assert any("idle" in own["nodes"] for own in kernels(session_of(b, idle), x=W))


def test_weights_go_in_and_out(tmp_path):
    b = popart.Builder()
    w, order = (
        b.addInitializedInputTensor(W, "w"),
        b.addInitializedInputTensor(np.int32([0, 1]), "order"),
    )
    y = b.aiOnnx.gather([w, order])
    with pytest.raises(popart.popart_exception, match="constantWeights"):
        session_of(b, [y]).writeWeights(popart.PyWeightsIO({w: W}))
    session = session_of(b, [y], constantWeights=False)
    session.writeWeights(popart.PyWeightsIO({w: -W, order: np.int32([2, 0])}))
    np.testing.assert_array_equal(run(session)[y], W[:2])
    session.weightsFromHost()
    np.testing.assert_array_equal(run(session)[y], -W[[2, 0]])
    with pytest.raises(popart.popart_exception, match="12 elements"):
        session.writeWeights(popart.PyWeightsIO({w: W[0]}))
    session.resetHostWeights(b.getModelProto())
    session.weightsFromHost()
    np.testing.assert_array_equal(read(session, w), W)


def test_a_standard_model_trains_as_in_a_trainer():
    model, x = linear(head="Tanh"), normal(5, 4)
    b = popart.Builder(model.SerializeToString())
    loss = b.aiGraphcore.l1loss(["y"], 1)
    with pytest.raises(popart.popart_exception, match="InputShapeInfo"):
        session_of(b, [], loss)
    shapes = popart.InputShapeInfo()
    shapes.add("x", popart.TensorInfo(x))
    device = popart.DeviceManager().acquireAvailableDevice(4)
    session = popart.TrainingSession(
        b.getModelProto(), popart.DataFlow(1, []), loss, popart.ConstSGD(0.1), device, shapes
    )
    trainer = whaam.Trainer(
        b.getModelProto(), loss=loss, optimizer=whaam.SGD(lr=0.1), outputs=["y"]
    )
    run(session, x=x)
    trainer.step({"x": x})
    np.testing.assert_allclose(read(session, "w"), trainer.weights()["w"], 1e-6)


def test_external_data_is_saved_beside_each_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    b, loss = weighted(w=W)
    b.saveInitializersExternally(["w"], "weights.bin")
    session = session_of(b, ["w"], loss, popart.SGD({"defaultMomentum": (0.5, True)}))
    trained = run(session, dw=W)["w"]
    Path("later").mkdir()
    session.modelToHost("later/model.onnx")
    assert Path("weights.bin").read_bytes() == W.tobytes()
    saved = stored_weights(onnx.load("later/model.onnx"))
    np.testing.assert_array_equal([saved["w"], saved["Accl___w"]], [trained, W])
    assert Path("later/weights.bin").stat().st_size == 2 * W.nbytes


@pytest.mark.parametrize("is_absolute", [False, True])
def test_external_data_cannot_lie_elsewhere(is_absolute, tmp_path):
    (tmp_path / "private.bin").write_bytes(W.tobytes())
    model = build("y = Neg(w)", {}, w=W)
    onnx.external_data_helper.set_external_data(
        model.graph.initializer[0],
        str(tmp_path / "private.bin") if is_absolute else "../private.bin",
    )
    (tmp_path / "folder").mkdir()
    (path := tmp_path / "folder" / "model.onnx").write_bytes(model.SerializeToString())
    for opens in (popart.Builder, lambda path: session_of(path, ["y"])):
        with pytest.raises(popart.popart_exception, match="outside the model's folder"):
            opens(path)


@pytest.mark.parametrize(
    "values",
    [
        np.float16([1, -2, 3]),
        np.int8([1, -2, 3, 4, 5]),
        np.uint32([7, 8, 9]),
        np.array([True, True, False]),
    ],
)
def test_narrow_types_as_popart_packs_them(values):
    model = build("y = Identity(w)", {}, w=values)
    tensor, is_wide = model.graph.initializer[0], values.dtype == np.uint32
    words = np.zeros(
        2 if values.dtype == np.float16 else len(values), np.uint64 if is_wide else np.int32
    )
    words.view(values.dtype)[: len(values)] = values
    tensor.ClearField("raw_data")
    (tensor.uint64_data if is_wide else tensor.int32_data).extend(words.tolist())
    for found in (whaam.Session(model).run({}), run(session_of(model.SerializeToString(), ["y"]))):
        np.testing.assert_array_equal(found["y"], values, strict=True)


def test_a_transformer_converts_types_and_freezes_weights():
    b, loss = weighted(w=W, v=W)
    transformer = popart.GraphTransformer(b.getModelProto())
    transformer.convertFloatsToHalfs()
    transformer.convertInitializersToConstants(["v"])
    half = W.astype(np.float16)
    found = run(
        session_of(transformer.getModelProto(), ["w", "v"], loss, popart.ConstSGD(1)),
        dw=half,
        dv=half,
    )
    np.testing.assert_array_equal([found["w"], found["v"]], np.stack([0 * half, half]), strict=True)


@pytest.mark.parametrize(
    ("settings", "inputs", "message"),
    [
        ({}, {}, "'dw' is missing"),
        ({}, {"dw": W.astype(float)}, "needs an array of float32"),
        ({"steps": 2}, {"dw": W}, r"2 x \[3, 4\]"),
        ({}, {"dw": W, "w": W}, "stores or computes"),
        ({"anchors": ["nothing"]}, {}, "no tensor 'nothing'"),
        ({"anchors": [GRADIENT + "w"]}, {}, "no tensor 'Gradient___w'"),
        ({"anchors": {"w": Anchor("EveryN", 2)}}, {}, "does not divide"),
        ({"accumulation": 2}, {}, "only a TrainingSession"),
        ({"syntheticDataMode": popart.SyntheticDataMode.Zeros}, {}, "not supported"),
        ({"enableDistributedReplicatedGraphs": True}, {}, "not supported"),
    ],
)
def test_bad_sessions_are_named(settings, inputs, message):
    b, loss = weighted(w=W)
    with pytest.raises(popart.popart_exception, match=message):
        run(session_of(b, **{"anchors": [loss]} | settings), **inputs)


def test_an_anchor_that_does_not_fit_32_bits_is_not_cut():
    session = session_of(build("y = Mul(x, x)", {"x": np.int64([0])}).SerializeToString(), ["y"])
    np.testing.assert_array_equal(run(session, x=np.int32([3]))["y"], np.int32([9]), strict=True)
    with pytest.raises(popart.popart_exception, match="does not fit 32 bits"):
        run(session, x=np.int64([2**20]))


def test_the_example_learns():
    printed = subprocess.check_output(
        [sys.executable, ROOT / "examples" / "popart" / "bert.py"], text=True
    )
    losses = [float(line.split()[-1]) for line in printed.splitlines()]
    assert losses[-1] < losses[0] / 2


def test_both_programs_of_the_guide_agree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "popart.md").read_text(), re.S):
        exec(code, names)
    old, new = (stored_weights(onnx.load(f"{name}.onnx"))["w"] for name in ("popart", "whaam"))
    assert abs(old).max() > 0.1
    np.testing.assert_allclose(old, new, 1e-4, 1e-6)
