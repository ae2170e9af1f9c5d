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
from popart_helpers import (
    GRADIENT,
    model_with_given_gradients,
    read_weight,
    run,
    session_of,
    sum_loss,
)
from whaam._arrays import pack

ROOT = Path(__file__).parent.parent
W = normal(3, 4)
Anchor = popart.AnchorReturnType


def four_layers(annotate=None):
    """A builder and its loss. ``annotate`` is called with the result of each matmul."""
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [4, 8], "x")
    for layer in range(4):
        weight = builder.addInitializedInputTensor(normal(8, 8, seed=layer), "w")
        matmul = builder.aiOnnx.matmul([x, weight])
        x = builder.aiOnnx.sin([matmul], "wave")
        if annotate is not None:
            annotate(builder, matmul)
    return builder, builder.aiGraphcore.l1loss([x], 1)


def kernels(session, **inputs):
    """The kernels of a session's first micro-batch, in the order in which they run."""
    return session._native.plan(pack(inputs), 0)["kernels"]


def test_a_built_model_is_valid_onnx_with_inferred_shapes():
    builder = popart.Builder()
    ops = builder.aiOnnx
    x = builder.addInputTensor(popart.TensorInfo("FLOAT", [2, 3, 8, 8]))
    with builder.nameScope("stem"), builder.virtualGraph(1):
        w = builder.addInitializedInputTensor(normal(4, 3, 3, 3), "w")
        y = ops.conv([x, w], pads=[1] * 4, strides=[2, 2])
    [pooled] = ops.maxpool([y], 1, [2, 2], strides=[2, 2], debugContext="pool")
    # This shape is known only if the builder follows the values of small constants.
    rows = ops.gather([ops.shape([pooled]), ops.constant(np.array([0]))])
    flat_shape = ops.concat([rows, ops.constant(np.array([-1]))], 0)
    out = ops.cast([ops.reshape([pooled, flat_shape])], "FLOAT16")
    builder.addOutputTensor(out)

    assert [x, w, y, pooled] == ["input", "stem/w", "stem/Conv:0", "pool:0"]
    assert builder.getTensorShape(out) == [2, 16]
    assert builder.getTensorDtypeString(out) == "float16"
    assert builder.getVirtualGraph(y) == 1

    model = onnx.load_from_string(builder.getModelProto())
    onnx.checker.check_model(model, full_check=True)
    feed = {x: normal(2, 3, 8, 8)}
    found = run(session_of(builder, [out]), **feed)
    np.testing.assert_allclose(found[out], run_in_onnxruntime(model, feed)[out], rtol=2e-3)

    loaded = popart.Builder(builder.getModelProto())
    assert loaded.getTensorShape(loaded.aiOnnx.transpose([out])) == [16, 2]
    assert loaded.addInputTensor("INT32", []) == "input/1"


def test_the_builder_names_mistakes():
    builder = popart.Builder()
    ops = builder.aiOnnx
    x = builder.addInputTensor("FLOAT", [2, 3])
    for mistake, message in [
        (lambda: ops.add([x]), "at least 2"),
        (lambda: ops.abs(["y"]), "no tensor 'y'"),
        (lambda: builder.getTensorShape(ops.abs([ops.matmul([x, x])])), "MatMul"),
        (lambda: builder.getFloatNodeAttribute("axis", {ops.softmax([x], 1)}), "type INT"),
        (builder.addUntypedInputTensor, "only a subgraph"),
    ]:
        with pytest.raises(popart.popart_exception, match=message):
            mistake()
    with pytest.raises(RuntimeError, match="model of opset 10"):
        builder.aiOnnxOpset11.abs([x])


@pytest.mark.parametrize(
    ("steps", "accumulation", "replicas"), [(1, 1, 1), (4, 1, 1), (4, 3, 2), (1, 3, 1), (2, 1, 2)]
)
def test_each_anchor_type(steps, accumulation, replicas):
    builder, loss = model_with_given_gradients(w=W)
    x = normal(steps, accumulation, replicas, 3, 4)
    period = min(steps, 2)
    micro_batches = x.reshape(-1, replicas, 3, 4)
    every_nth = micro_batches[period - 1 :: period].reshape(-1, accumulation, replicas, 3, 4)
    for anchor, expected in [
        (Anchor("All"), x),
        (Anchor("EveryN", period), every_nth),
        (Anchor("Final"), x[-1, -1]),
        (Anchor("Sum"), x.sum((0, 1))),
    ]:
        session = session_of(
            builder, {"dw": anchor}, loss, steps=steps, accumulation=accumulation, replicas=replicas
        )
        # The second run shows that nothing is left over from the first.
        for _ in range(2):
            found = run(session, dw=x)["dw"]
            np.testing.assert_allclose(found, expected.squeeze(), atol=2e-6, strict=True)


def test_the_gradient_of_any_tensor():
    builder = popart.Builder()
    ops = builder.aiOnnx
    x = builder.addInputTensor("FLOAT", [3, 4], "x")
    same = ops.identity([x])
    constant = ops.constant(W)
    loss = sum_loss(builder, ops.add([ops.mul([same, constant]), x]))

    expected = {x: W + 1, same: W, constant: 2 * W, loss: 1}
    found = run(session_of(builder, [GRADIENT + name for name in expected], loss), x=2 * W)
    assert list(found) == [GRADIENT + name for name in expected]
    for name, gradient in expected.items():
        np.testing.assert_array_equal(found[GRADIENT + name], gradient)


def test_callbacks_take_one_replica_at_a_time():
    builder = popart.Builder()
    y = builder.aiOnnx.neg([builder.addInputTensor("INT64", [1], "x")])
    # One buffer serves all calls, so the session must copy it before it is cleared.
    buffer = np.zeros(1, np.int32)
    calls = []
    results = []

    def give_input(name, is_prefetch):
        calls.append(name)
        buffer[0] = len(calls)
        return buffer

    stepio = popart.PyStepIOCallback(
        input_callback=give_input,
        input_complete_callback=lambda name: buffer.fill(0),
        output_callback=lambda name: buffer,
        output_complete_callback=lambda name: results.append(int(buffer[0])),
    )
    session_of(builder, [y], steps=3, replicas=2).run(stepio)
    assert calls == ["x"] * 6
    assert results == [-1, -2, -3, -4, -5, -6]


@pytest.mark.parametrize(
    ("group_type", "peers"),
    [
        (None, [[0, 1, 2, 3]] * 4),
        ("Consecutive", [[0, 1], [0, 1], [2, 3], [2, 3]]),
        ("Orthogonal", [[0, 2], [1, 3], [0, 2], [1, 3]]),
    ],
)
def test_collectives_and_their_gradients(group_type, peers):
    """``peers`` lists, for each of four replicas, the replicas of its group."""
    group = None if group_type is None else popart.CommGroup(popart.CommGroupType[group_type], 2)
    reductions = {"Add": np.sum, "Mean": np.mean, "Mul": np.prod, "Min": np.min, "Max": np.max}

    builder = popart.Builder()
    builder.addInputTensor("FLOAT", [3], "x")
    reduced = {}
    for name in reductions:
        operator = popart.CollectiveOperator[name]
        reduced[name] = builder.aiGraphcore.replicatedallreduce(["x"], operator, group)
    shares = builder.aiGraphcore.replicatedreducescatter(["x"], None, group)
    builder.addInputTensor("FLOAT", [3], "factors")
    loss = sum_loss(builder, builder.aiOnnx.mul([reduced["Add"], "factors"]))

    x = normal(4, 3)
    factors = normal(4, 3, seed=1)
    session = session_of(builder, [*reduced.values(), shares, GRADIENT + "x"], loss, replicas=4)
    found = run(session, x=x, factors=factors)

    for name, reduction in reductions.items():
        np.testing.assert_allclose(found[reduced[name]], reduction(x[peers], axis=1), rtol=1e-5)
    # The three sums are padded to four, so that the group can share them out evenly.
    padded = np.pad(x[peers].sum(1), [(0, 0), (0, 1)]).reshape(4, len(peers[0]), -1)
    expected_shares = [padded[replica, peers[replica].index(replica)] for replica in range(4)]
    np.testing.assert_allclose(found[shares], expected_shares, rtol=1e-5)
    np.testing.assert_allclose(found[GRADIENT + "x"], factors[peers].sum(1), rtol=1e-5)


def test_a_broadcast_input_is_given_once():
    builder = popart.Builder()
    settings = popart.InputSettings(popart.ReplicatedStreamMode.Broadcast)
    x = builder.addInputTensor(popart.TensorInfo(W), settings, "x")
    found = run(session_of(builder, [x], replicas=2), x=W)
    np.testing.assert_array_equal(found[x], [W, W])


def test_dropout_differs_by_call_step_and_replica_and_repeats_with_its_seed():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [64], "x")
    callee = builder.createSubgraphBuilder()
    [dropped] = callee.aiOnnx.dropout([callee.addUntypedInputTensor()], 1)
    callee.addOutputTensor(dropped)
    calls = [builder.aiGraphcore.call([x], 1, callee, "same name")[0] for _ in range(2)]
    loss = sum_loss(builder, builder.aiOnnx.add(calls))
    session = session_of(
        builder,
        [*calls, GRADIENT + x],
        loss,
        steps=2,
        replicas=2,
        autoRecomputation=popart.RecomputationType.Standard,
    )
    session.setRandomSeed(2**64 - 1)

    # On ones, each call gives its scaled mask: 2 calls x 2 steps x 2 replicas in all.
    ones = np.ones((2, 2, 64), np.float32)
    *masks, gradient = run(session, x=ones).values()
    assert len({mask.tobytes() for mask in np.reshape(masks, (8, 64))}) == 8
    np.testing.assert_array_equal(gradient, sum(masks))

    assert (run(session, x=ones)[calls[0]] != masks[0]).any()
    session.setRandomSeed(session.getRandomSeed())
    np.testing.assert_array_equal(run(session, x=ones)[calls[0]], masks[0])

    inference = session_of(builder, calls)
    assert run(inference, x=ones[0, 0])[calls[0]].tolist() == [1] * 64


def test_running_statistics_update_on_each_replica():
    builder = popart.Builder()
    from_all_replicas = popart.VariableSettings(popart.VariableRetrievalMode.AllReplicas)
    weights = [
        builder.addInitializedInputTensor(np.ones(3, np.float32), from_all_replicas, name)
        for name in ("scale", "bias", "mean", "variance")
    ]
    builder.addInputTensor("FLOAT", [5, 3, 2], "x")
    y = builder.aiOnnx.batchnormalization(["x", *weights], 5)[0]
    session = session_of(builder, [], builder.aiGraphcore.l1loss([y], 1), replicas=2)

    x = normal(2, 5, 3, 2)
    run(session, x=x)
    means = read_weight(session, "mean", [2, 3])
    np.testing.assert_allclose(means, 0.9 + 0.1 * x.mean((1, 3)), rtol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"autoRecomputation": popart.RecomputationType.RecomputeAll},
        {"batchSerializationSettings": popart.BatchSerializationSettings(2)},
        {"enablePipelining": True, "useHostCopyOps": True, "enableEngineCaching": True},
    ],
)
def test_options_that_keep_the_results(options, caplog):
    caplog.set_level("INFO", "whaam.popart")
    builder, loss = four_layers()
    plain = session_of(builder, [loss, "w"], loss)
    with_options = session_of(builder, [loss, "w"], loss, **options)

    x = normal(4, 8)
    expected = run(plain, x=x)
    found = run(with_options, x=x)
    for name in (loss, "w"):
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-5, atol=1e-6)

    has_no_effect = "enablePipelining" in options
    assert (kernels(plain, x=x) == kernels(with_options, x=x)) == has_no_effect
    assert ("no effect here: enableEngineCaching, enablePipelining" in caplog.text) == has_no_effect


@pytest.mark.parametrize(
    "annotate",
    [
        lambda builder, name: builder.recomputeOutputInBackwardPass(name),
        lambda builder, name: builder.setSerializeMatMul({name}, "reducing_dim", 2),
    ],
)
def test_annotations_that_add_matmuls(annotate):
    x = normal(4, 8)

    def session_for(builder, loss):
        return session_of(builder, ["w"], loss)

    def matmul_count(session):
        return sum("MatMul" in kernel["name"] for kernel in kernels(session, x=x))

    plain = session_for(*four_layers())
    annotated = session_for(*four_layers(annotate))
    assert matmul_count(annotated) > matmul_count(plain)
    np.testing.assert_allclose(run(plain, x=x)["w"], run(annotated, x=x)["w"], rtol=1e-5, atol=1e-6)


def test_priorities_and_excluded_patterns():
    builder = popart.Builder()
    ops = builder.aiOnnx
    x = builder.addInputTensor("FLOAT", [3, 4], "x")
    first = ops.softmax([x], debugContext="first")
    with builder.schedulePriority(1):
        urgent = ops.logsoftmax([x], debugContext="urgent")
    # A pattern removes these multiplications by 1, unless it is excluded.
    outputs = [ops.mul([name, ops.constant(np.float32(1))], "idle") for name in (first, urgent)]

    def nodes_in_order():
        names = []
        for kernel in kernels(session_of(builder, outputs), x=W):
            names += kernel["nodes"]
        return list(dict.fromkeys(names))

    assert nodes_in_order() == ["urgent", "first"]
    builder.excludePatterns(outputs[0], ["OpToIdentity"])
    assert "idle" in nodes_in_order()


def test_weights_go_in_and_out():
    builder = popart.Builder()
    w = builder.addInitializedInputTensor(W, "w")
    order = builder.addInitializedInputTensor(np.int32([0, 1]), "order")
    y = builder.aiOnnx.gather([w, order])
    with pytest.raises(popart.popart_exception, match="constantWeights"):
        session_of(builder, [y]).writeWeights(popart.PyWeightsIO({w: W}))

    session = session_of(builder, [y], constantWeights=False)
    session.writeWeights(popart.PyWeightsIO({w: -W, order: np.int32([2, 0])}))
    # So far only the host's copy has changed.
    np.testing.assert_array_equal(run(session)[y], W[:2])
    session.weightsFromHost()
    np.testing.assert_array_equal(run(session)[y], -W[[2, 0]])

    with pytest.raises(popart.popart_exception, match="12 elements"):
        session.writeWeights(popart.PyWeightsIO({w: W[0]}))
    session.resetHostWeights(builder.getModelProto())
    session.weightsFromHost()
    np.testing.assert_array_equal(read_weight(session, w), W)


def test_a_standard_model_trains_as_in_a_trainer():
    builder = popart.Builder(linear(head="Tanh").SerializeToString())
    loss = builder.aiGraphcore.l1loss(["y"], 1)
    # The model leaves its batch size open.
    with pytest.raises(popart.popart_exception, match="InputShapeInfo"):
        session_of(builder, [], loss)

    x = normal(5, 4)
    shapes = popart.InputShapeInfo()
    shapes.add("x", popart.TensorInfo(x))
    model = builder.getModelProto()
    device = popart.DeviceManager().acquireAvailableDevice(4)
    flow = popart.DataFlow(1, [])
    session = popart.TrainingSession(model, flow, loss, popart.ConstSGD(0.1), device, shapes)
    trainer = whaam.Trainer(model, loss=loss, optimizer=whaam.SGD(lr=0.1), outputs=["y"])
    run(session, x=x)
    trainer.step({"x": x})
    np.testing.assert_allclose(read_weight(session, "w"), trainer.weights()["w"], rtol=1e-6)


def test_external_data_is_saved_beside_each_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    builder, loss = model_with_given_gradients(w=W)
    builder.saveInitializersExternally(["w"], "weights.bin")
    session = session_of(builder, ["w"], loss, popart.SGD({"defaultMomentum": (0.5, True)}))
    trained = run(session, dw=W)["w"]
    Path("later").mkdir()
    session.modelToHost("later/model.onnx")

    assert Path("weights.bin").read_bytes() == W.tobytes()
    saved = stored_weights(onnx.load("later/model.onnx"))
    np.testing.assert_array_equal(saved["w"], trained)
    np.testing.assert_array_equal(saved["Accl___w"], W)
    assert Path("later/weights.bin").stat().st_size == 2 * W.nbytes


@pytest.mark.parametrize("is_absolute", [False, True])
def test_external_data_cannot_lie_elsewhere(is_absolute, tmp_path):
    (tmp_path / "private.bin").write_bytes(W.tobytes())
    location = str(tmp_path / "private.bin") if is_absolute else "../private.bin"
    model = build("y = Neg(w)", {}, w=W)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    path = tmp_path / "folder" / "model.onnx"
    path.parent.mkdir()
    path.write_bytes(model.SerializeToString())

    with pytest.raises(popart.popart_exception, match="outside the model's folder"):
        popart.Builder(path)
    with pytest.raises(popart.popart_exception, match="outside the model's folder"):
        session_of(path, ["y"])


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
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    # ONNX gives each element a word of the list. PopART copies the array's bytes over the words.
    if values.dtype == np.uint32:
        field = tensor.uint64_data
        words = np.zeros(len(values), np.uint64)
    else:
        field = tensor.int32_data
        words = np.zeros(2 if values.dtype == np.float16 else len(values), np.int32)
    words.view(values.dtype)[: len(values)] = values
    field.extend(words.tolist())

    np.testing.assert_array_equal(whaam.Session(model).run({})["y"], values, strict=True)
    session = session_of(model.SerializeToString(), ["y"])
    np.testing.assert_array_equal(run(session)["y"], values, strict=True)


def test_a_model_may_store_strings():
    x = np.int64([1, 0])
    body = "chosen = Gather(names, x)  y = Equal(chosen, wanted)"
    strings = {"names": np.array(["cat", "dog"], object), "wanted": np.array(["dog"], object)}
    model = build(body, {"x": x}, **strings).SerializeToString()
    assert run(session_of(model, ["y"]), x=x)["y"].tolist() == [True, False]


def test_a_transformer_converts_types_and_freezes_weights():
    builder, loss = model_with_given_gradients(w=W, v=W)
    transformer = popart.GraphTransformer(builder.getModelProto())
    transformer.convertFloatsToHalfs()
    transformer.convertInitializersToConstants(["v"])

    half = W.astype(np.float16)
    session = session_of(transformer.getModelProto(), ["w", "v"], loss, popart.ConstSGD(1))
    found = run(session, dw=half, dv=half)
    np.testing.assert_array_equal(found["w"], np.zeros_like(half), strict=True)
    np.testing.assert_array_equal(found["v"], half, strict=True)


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
        ({"enableDistributedReplicatedGraphs": True}, {}, "not supported"),
    ],
)
def test_bad_sessions_are_named(settings, inputs, message):
    builder, loss = model_with_given_gradients(w=W)
    settings = {"anchors": [loss]} | settings
    with pytest.raises(popart.popart_exception, match=message):
        run(session_of(builder, **settings), **inputs)


def synthetic_input(mode, dtype, replicas=1):
    """The input that a session makes up, read from a weight whose gradient it is."""
    builder = popart.Builder()
    x = builder.addInputTensor(np.dtype(dtype), [4000])
    builder.addInitializedInputTensor(np.zeros(4000), "w")
    loss = sum_loss(builder, builder.aiOnnx.mul(["w", builder.aiOnnx.cast([x], "DOUBLE")]))
    mode = popart.SyntheticDataMode[mode]
    optimizer = popart.ConstSGD(1)
    session = session_of(builder, [loss], loss, optimizer, 2, replicas, syntheticDataMode=mode)
    # Neither the input nor the anchor needs an array.
    session.run(popart.PyStepIO({}, {}))
    # Both steps of each replica have subtracted the same input.
    return -read_weight(session, "w") / (2 * replicas)


@pytest.mark.parametrize(
    ("mode", "dtype", "mean", "deviation"),
    [
        ("Zeros", "int32", 0, 0),
        ("RandomNormal", "float32", 0, 1),
        # Rounding adds 1/12 to the variance.
        ("RandomNormal", "int64", 0, (13 / 12) ** 0.5),
        ("RandomUniform", "bool", 0.5, 0.5),
        ("RandomUniform", "uint8", 127.5, 256 / 12**0.5),
        ("RandomUniform", "int64", 0, 2**32 / 12**0.5),
        ("RandomUniform", "float16", 0, 2 * 65504 / 12**0.5),
    ],
)
def test_synthetic_data_has_its_distribution(mode, dtype, mean, deviation):
    x = synthetic_input(mode, dtype)
    assert [x.mean(), x.std()] == pytest.approx([mean, deviation], abs=0.05 * deviation)


def test_all_sessions_and_replicas_get_the_same_synthetic_data():
    alone = synthetic_input("RandomNormal", "uint32")
    assert set(alone) >= {0, 1, 2}
    assert alone.max() < 6
    np.testing.assert_array_equal(synthetic_input("RandomNormal", "uint32", replicas=2), alone)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("conv", {"args": ["x", "w"], "kernel_shape": [2, 2]}, r"kernels of \[3, 3\]"),
        ("conv", {"args": ["x", "w"], "dilations": [1, 3]}, "spans 7 positions of axis 3"),
        ("conv", {"args": ["x", "w"], "strides": [1]}, "needs 2 values in strides"),
        ("averagepool", {"args": ["x"], "kernel_shape": [2, 2], "pads": [1, 1]}, "needs 4 values"),
        ("maxpool", {"args": ["row"], "num_outputs": 1, "kernel_shape": [2]}, "at least 3 axes"),
        ("pad", {"args": ["row"], "pads": [1, 1, 1, 1]}, "needs 2 values in pads"),
        ("dropout", {"args": ["x"], "num_outputs": 3}, "at most 2 outputs"),
    ],
)
def test_the_builder_refuses_a_node_at_once_where_popart_does(method, arguments, message):
    builder = popart.Builder()
    builder.addInputTensor("FLOAT", [1, 1, 4, 4], "x")
    builder.addInputTensor("FLOAT", [1, 1, 3, 3], "w")
    builder.addInputTensor("FLOAT", [4], "row")
    with pytest.raises(popart.popart_exception, match=message):
        getattr(builder.aiOnnx, method)(**arguments)
    assert builder.getValueTensorIds() == []

    # A window that is wider than the image may still fit with the pads.
    for padding in ({"pads": [0, 1, 0, 2]}, {"auto_pad": "SAME_UPPER"}):
        y = builder.aiOnnx.conv(["x", "w"], dilations=[1, 3], **padding)
        assert builder.getTensorShape(y)[3] > 0


def test_an_attribute_of_the_wrong_type_is_named():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [2, 2])
    with pytest.raises(TypeError, match="axis of Softmax must be of the type INT, found 'name'"):
        builder.aiOnnx.softmax([x], "name")


def test_an_anchor_that_does_not_fit_32_bits_is_not_cut():
    model = build("y = Mul(x, x)", {"x": np.int64([0])})
    session = session_of(model.SerializeToString(), ["y"])
    np.testing.assert_array_equal(run(session, x=np.int32([3]))["y"], np.int32([9]), strict=True)
    with pytest.raises(popart.popart_exception, match="does not fit 32 bits"):
        run(session, x=np.int64([2**20]))


def test_the_example_learns():
    example = ROOT / "examples" / "popart" / "bert.py"
    printed = subprocess.check_output([sys.executable, example], text=True)
    losses = [float(line.split()[-1]) for line in printed.splitlines()]
    assert losses[-1] < losses[0] / 2


def test_both_programs_of_the_guide_agree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guide = (ROOT / "docs" / "popart.md").read_text()
    # The second program goes on with the names of the first.
    namespace = {}
    for code in re.findall(r"```python\n(.*?)```", guide, re.DOTALL):
        exec(code, namespace)
    from_popart = stored_weights(onnx.load("popart.onnx"))["w"]
    from_whaam = stored_weights(onnx.load("whaam.onnx"))["w"]
    assert abs(from_popart).max() > 0.1
    np.testing.assert_allclose(from_popart, from_whaam, rtol=1e-4, atol=1e-6)
