"""Weights where other exporters keep them: in Constant nodes, behind a Cast, or quantised."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import whaam
from helpers import build, call, make_model, normal, result, run_in_onnxruntime, stored_weights
from onnxruntime.quantization import QuantType
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from test_parameters import assert_exports
from test_quantizers import quantize_static, quantize_to_4_bit_floats

STORED = Path(__file__).parent / "stored" / "version-1-choices"
FEED = {"x": normal(32, 4)}
BATCH = FEED | {"labels": FEED["x"][:, :3].argmax(1)}
LAYERS = """(float[n, 4] x) => (float[n, 3] y) {
    h = Gemm(x, w1, b1) a = Tanh(h) g = MatMul(a, w2) r = Relu(g) y = Gemm(r, w3, b3)
}"""
WEIGHTS = {
    "w1": normal(4, 6),
    "b1": normal(6),
    "w2": normal(6, 6) / 2,
    "w3": normal(6, 3),
    "b3": normal(3),
}


def network():
    return make_model(LAYERS, opset=17, **WEIGHTS)


def in_constants(model, names=None):
    """Moves initializers into Constant nodes, where Paddle2ONNX keeps all weights."""
    for tensor in list(model.graph.initializer):
        if names is None or tensor.name in names:
            node = onnx.helper.make_node("Constant", [], [tensor.name], value=tensor)
            model.graph.node.insert(0, node)
            model.graph.initializer.remove(tensor)
    return model


def behind_casts(model, names):
    """Stores these weights in half precision, for a model that still computes in float32."""
    for tensor in model.graph.initializer:
        if tensor.name in names:
            stored = tensor.name + "_half"
            model.graph.node.insert(0, onnx.helper.make_node("Cast", [stored], [tensor.name], to=1))
            half = onnx.numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(onnx.numpy_helper.from_array(half, stored))
    return model


def trainer_of(model, **options):
    options.setdefault("loss", whaam.CrossEntropy("y"))
    return whaam.Trainer(model, optimizer=whaam.Adam(lr=0.02), threads=1, **options)


def losses_of(trainer, steps=10):
    return [trainer.step(BATCH)["loss"] for _ in range(steps)]


@pytest.mark.parametrize("lora", [None, whaam.LoRA(rank=2)])
def test_constant_nodes_train_as_initializers_do(lora, tmp_path):
    expected = trainer_of(network(), lora=lora)
    trainer = trainer_of(in_constants(network()), lora=lora)
    np.testing.assert_allclose(losses_of(trainer), losses_of(expected), rtol=1e-5)
    exported = assert_exports(trainer, FEED, tmp_path)
    assert set(stored_weights(exported)) == set(WEIGHTS)

    trainer.save_checkpoint(tmp_path / "checkpoint")
    resumed = trainer_of(in_constants(network()), lora=lora)
    resumed.load_checkpoint(tmp_path / "checkpoint")
    assert losses_of(resumed) == losses_of(trainer)


def test_the_command_trains_a_model_whose_weights_are_all_constant_nodes(tmp_path):
    onnx.save(in_constants(network()), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", **BATCH)
    assert result("inspect", tmp_path / "model.onnx")["trainable_count"] == 87
    files = [tmp_path / "model.onnx", "--data", tmp_path / "data.npz"]
    result("train", *files, "--lr", 0.05, "--epochs", 80, "--out", tmp_path / "out.onnx")
    predicted = run_in_onnxruntime(tmp_path / "out.onnx", FEED)["y"].argmax(1)
    assert (predicted == BATCH["labels"]).mean() > 0.9


def test_the_constants_of_formulas_stay_as_they_are():
    """The names and shapes are those of Paddle2ONNX."""
    weights = {
        "conv.w_0": normal(2, 2, 1, 1),
        "gain.w_0": np.float32([2]),
        "last": normal(1, 2, 1, 1),
        "last_offset": np.float32([0.5]),
        "scale": normal(2),
        "offset": normal(2, seed=1),
    }
    others = {
        "mean": normal(2, seed=2),
        "variance": np.float32([1, 2]),
        "six": np.float32([6]),
        "p2o.helper.constant.7": np.float32([[[1]], [[2]]]),
        "scales": np.float32([1, 1, 2, 2]),
        "shape": np.array([1, 1, 1, 1]),
    }
    feed = {"x": normal(3, 2, 2, 2)}
    body = """c = Conv(x, "conv.w_0") n = BatchNormalization(c, scale, offset, mean, variance)
              g = Mul("gain.w_0", n) d = Div(g, six) m = Mul(d, "p2o.helper.constant.7")
              r = Resize(m, , scales) l = Conv(r, last) b = Reshape(last_offset, shape)
              y = Add(l, b)"""
    model = in_constants(build(body, feed, **weights, **others))
    parameters = whaam.load(model).parameters
    assert {parameter.name for parameter in parameters if parameter.trainable} == set(weights)

    trainer = whaam.Trainer(model, loss="y", batch_norm="update")
    trainer.step(feed)
    assert set(trainer.weights()) == set(weights)


def test_statistics_in_constant_nodes_can_update(tmp_path):
    ones = np.ones(4, np.float32)
    body = "y = BatchNormalization(x, scale, offset, mean, variance)"
    model = build(body, FEED, scale=ones, offset=ones, mean=0 * ones, variance=ones)
    trainer = whaam.Trainer(
        in_constants(model, {"mean", "variance"}), loss="y", batch_norm="update"
    )
    trainer.step(FEED)
    trainer.export(tmp_path / "out.onnx")
    mean = stored_weights(onnx.load(tmp_path / "out.onnx"))["mean"]
    np.testing.assert_allclose(mean, 0.1 * FEED["x"].mean(0), atol=1e-6)


def test_constant_nodes_in_a_subgraph_train_too(tmp_path):
    branch = """() => (float[n, 3] {0}) {{
        w = Constant <value = float[4, 3] {{{1}}}> () {0} = MatMul(x, w)
    }}"""
    numbers = ", ".join(map(str, normal(12)))
    model = make_model(
        f"""(float[n, 4] x) => (float[n, 3] y) {{
            total = ReduceSum <keepdims = 0> (x) is = Equal(total, total)
            y = If <then_branch = a {branch.format("s", numbers)},
                    else_branch = b {branch.format("t", numbers)}> (is)
        }}"""
    )
    trainer = trainer_of(model)
    losses = losses_of(trainer)
    assert losses[-1] < 0.9 * losses[0]
    assert_exports(trainer, FEED, tmp_path)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"w1", "b1", "w3"}),
        ({"train": "*"}, {"w1", "b1", "w3"}),
        ({"train": "w2"}, {"w2"}),
        ({"train": ["*", "b3"]}, {"w1", "b1", "w3", "b3"}),
        ({"freeze": ["w2", "w1"]}, {"b1", "w3"}),
        ({"lora": whaam.LoRA(rank=2)}, {"w1.lora_A.weight", "w1.lora_B.weight"}),
        ({"lora": whaam.LoRA(rank=2, targets="w2")}, {"w2.lora_A.weight", "w2.lora_B.weight"}),
    ],
)
def test_beside_other_weights_constant_nodes_train_only_by_name(options, expected, tmp_path):
    trainer = trainer_of(in_constants(network(), {"w2", "b3"}), **options)
    assert set(trainer.weights()) == expected
    losses = losses_of(trainer)
    assert losses[-1] < losses[0]
    assert_exports(trainer, FEED, tmp_path)


def with_new_head(tensor="r"):
    return whaam.load(in_constants(network())).with_head(tensor, classes=3)


def test_a_new_head_on_constant_nodes_trains_alone_and_says_so(tmp_path):
    loss = whaam.CrossEntropy("logits")
    with pytest.warns(UserWarning, match="most weights are in Constant nodes"):
        trainer = trainer_of(with_new_head("auto"), loss=loss)
    assert set(trainer.weights()) == {"head.weight", "head.bias"}
    assert trainer.weights()["head.weight"].shape == (3, 6)
    assert_exports(trainer, FEED, tmp_path)

    for model in (with_new_head(), tmp_path / "out.onnx"):
        everything = trainer_of(model, loss=loss, train="*")
        assert set(everything.weights()) == {"w1", "b1", "w2", "head.weight", "head.bias"}
    adapted = trainer_of(with_new_head(), loss=loss, lora=whaam.LoRA(rank=2))
    assert len(adapted.weights()) == 6


def test_an_adapter_for_other_constant_nodes_is_refused(tmp_path):
    trainer_of(in_constants(network()), lora=whaam.LoRA(rank=2)).save_adapter(tmp_path / "adapter")
    other = in_constants(make_model(LAYERS, opset=17, **WEIGHTS | {"w2": normal(6, 6, seed=1)}))
    with pytest.raises(whaam.Error, match="from another model"):
        trainer_of(other, lora=whaam.LoRA(rank=2)).load_adapter(tmp_path / "adapter")


@pytest.mark.parametrize("names", [{"w1", "w2", "w3"}, {"w2"}])
def test_lora_finds_weights_that_are_stored_in_half_precision(names, tmp_path):
    trainer = trainer_of(behind_casts(network(), names), lora=whaam.LoRA(rank=2))
    rounded = {name: np.float32(np.float16(WEIGHTS[name])) for name in names}
    expected = trainer_of(make_model(LAYERS, **WEIGHTS | rounded), lora=whaam.LoRA(rank=2))
    np.testing.assert_allclose(losses_of(trainer), losses_of(expected), rtol=1e-5)

    # The adapters are added to the weights, which rounds them to half precision again.
    exported = assert_exports(trainer, FEED, tmp_path, atol=5e-3)
    assert len(exported.graph.node) == len(network().graph.node) + len(names)
    assert stored_weights(exported)["w2_half"].dtype == np.float16


@pytest.mark.parametrize("form", ["4-bit floats", "operators"])
def test_lora_trains_beside_quantised_weights(form, tmp_path):
    if form == "operators":
        types = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
        model = quantize_static(network(), FEED, tmp_path, **types)
    else:
        model = quantize_to_4_bit_floats(network(), MatMulBnb4Quantizer.NF4)
    trainer = trainer_of(model, lora=whaam.LoRA(rank=2))
    assert len(trainer.weights()) == 4
    losses = losses_of(trainer, 30)
    assert losses[-1] < 0.7 * losses[0]

    trainer.export(tmp_path / "out.onnx")
    found = run_in_onnxruntime(tmp_path / "out.onnx", FEED)["y"]
    # A sum in another order can round to the next code.
    assert np.abs(found - trainer.run(FEED)["y"]).mean() < 0.01 * found.std()


# For these, release 0.1 chose other weights. It stored each file after three steps.
EARLIER_CHOICES = {
    "some-casts": lambda: trainer_of(behind_casts(network(), {"w2"}), lora=whaam.LoRA(rank=2)),
    "inner-casts": lambda: trainer_of(
        behind_casts(network(), {"w1", "w2"}), lora=whaam.LoRA(rank=2)
    ),
    "head": lambda: trainer_of(with_new_head(), loss=whaam.CrossEntropy("logits"), train="*"),
    "auto-head": lambda: trainer_of(with_new_head("auto"), loss=whaam.CrossEntropy("logits")),
}


def shapes_of(trainer):
    return {name: value.shape for name, value in trainer.weights().items()}


@pytest.mark.filterwarnings("ignore:most weights are in Constant nodes")
@pytest.mark.parametrize("name", EARLIER_CHOICES)
def test_a_stored_checkpoint_keeps_its_choice_of_weights(name, tmp_path):
    trainer = EARLIER_CHOICES[name]()
    trainer.save_checkpoint(tmp_path / "new")
    chosen_now = shapes_of(trainer)

    with pytest.warns(UserWarning, match="another choice of weights"):
        trainer.load_checkpoint(STORED / f"{name}.safetensors")
    assert shapes_of(trainer) != chosen_now
    np.testing.assert_allclose(losses_of(trainer), np.load(STORED / "losses.npz")[name], rtol=1e-4)
    assert_exports(trainer, FEED, tmp_path)

    with pytest.warns(UserWarning, match="another choice of weights"):
        trainer.load_checkpoint(tmp_path / "new")
    assert shapes_of(trainer) == chosen_now


def test_a_stored_adapter_keeps_its_choice_of_weights():
    trainer = EARLIER_CHOICES["some-casts"]()
    with pytest.warns(UserWarning, match="another choice of weights"):
        trainer.load_adapter(STORED / "some-casts-adapter.safetensors")
    expected = np.load(STORED / "losses.npz")["some-casts"][0]
    assert trainer.evaluate(BATCH)["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("body", "weights", "options", "reason"),
    [
        ("y = Relu(x)", {}, {}, "stores no weights"),
        ("y = Mul(x, k)", {"k": np.float32(2)}, {}, "'k' .a scalar constant"),
        ("y = Mul(x, w)", {"w": normal(4)}, {"freeze": "*"}, "freeze"),
        ("z = Mul(x, w) y = Relu(x)", {"w": normal(4)}, {}, "not computed from .* 'w'"),
        ("z = Mul(x, w) y = Round(z)", {"w": normal(4)}, {}, "gradient stops at .*Round"),
        (
            "w = DequantizeLinear(q, s) y = MatMul(x, w)",
            {"q": np.ones((4, 4), np.int8), "s": np.float32(1)},
            {"repair": "none"},
            "Quantised weights such as 'q' train if --train names them",
        ),
        (
            "w = Constant <value_floats = [1.0, 2.0, 3.0, 4.0]> () y = Mul(x, w)",
            {},
            {"repair": "none"},
            "Constant nodes 'w' train only if --train names them",
        ),
    ],
)
def test_nothing_to_train_says_why(body, weights, options, reason):
    with pytest.raises(whaam.Error, match=f"nothing to train.*{reason}"):
        whaam.Trainer(build(body, FEED, **weights), loss="y", **options)


def test_the_command_says_why_a_quantised_model_has_nothing_to_train(tmp_path):
    quantize_static(network(), FEED, tmp_path, activation_type=QuantType.QUInt8)
    np.savez(tmp_path / "data.npz", **BATCH)
    files = [tmp_path / "quantised.onnx", "--data", tmp_path / "data.npz"]
    assert "--lora" in call("train", *files, "--out", tmp_path / "out.onnx", status=1).stderr
