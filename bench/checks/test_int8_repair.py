"""A quantised classifier of Fashion-MNIST, by Zalando Research, wins back what it has lost.

The network is a small MobileNet that PyTorch trains here, and ONNX Runtime's quantiser then damages
in two ways that users meet. ONNX Runtime is also the judge, with its integer kernels.
"""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from torch import nn

from bench.checks.test_fashion_mnist import read_split
from bench.tasks.race import run_whaam

PRETRAINING_EXAMPLES = 20_000
BATCH_SIZE = 50
REPAIR_EXAMPLES = 4_000


def convolution(inputs, outputs, size, stride=1, groups=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return [layer, nn.BatchNorm2d(outputs), nn.ReLU()]


@pytest.fixture(scope="module")
def float_model(tmp_path_factory):
    torch.manual_seed(0)
    layers = convolution(1, 16, 3, 2)
    for inputs, outputs, stride in [(16, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1)]:
        layers += convolution(inputs, inputs, 3, stride, inputs) + convolution(inputs, outputs, 1)
    module = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))

    train = {name: torch.from_numpy(values) for name, values in read_split("train").items()}
    starts = range(0, PRETRAINING_EXAMPLES, BATCH_SIZE)
    optimizer = torch.optim.AdamW(module.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=len(starts))
    for start in starts:
        rows = slice(start, start + BATCH_SIZE)
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(train["x"][rows]), train["labels"][rows]).backward()
        optimizer.step()
        schedule.step()

    path = tmp_path_factory.mktemp("int8") / "float.onnx"
    names = {"input_names": ["x"], "output_names": ["logits"], "dynamic_shapes": [{0: "batch"}]}
    torch.onnx.export(module.eval(), (train["x"][:2],), path, external_data=False, **names)
    return path


def with_uneven_channels(path):
    """The same function, with depthwise filters whose sizes differ as much as MobileNetV2's do."""
    model = onnx.load(path)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    layers = [node for node in model.graph.node if node.op_type == "Conv"]
    rng = np.random.default_rng(0)

    def scale(name, factors):
        scaled = onnx.numpy_helper.to_array(stored[name]) * factors.astype(np.float32)
        stored[name].CopyFrom(onnx.numpy_helper.from_array(scaled, name))

    for depthwise, pointwise in zip(layers[1::2], layers[2::2], strict=True):
        factors = 12 ** rng.uniform(-1, 1, stored[depthwise.input[1]].dims[0])
        scale(depthwise.input[1], factors[:, None, None, None])
        scale(depthwise.input[2], factors)
        scale(pointwise.input[1], 1 / factors[:, None, None])
    return model


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, pictures):
        self.batches = iter([{"x": pictures}])

    def get_next(self):
        return next(self.batches, None)


def judge(path, test, folder):
    """The file's accuracy in ONNX Runtime, and the ops that it runs as."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    options.log_severity_level = 3  # Errors only.
    session = onnxruntime.InferenceSession(path, options)
    logits = [session.run(None, {"x": chunk})[0] for chunk in np.array_split(test["x"], 20)]
    ops = Counter(node.op_type for node in onnx.load(folder / "optimised.onnx").graph.node)
    return np.mean(np.concatenate(logits).argmax(1) == test["labels"]), ops


@pytest.mark.parametrize("signal", ["labels", "teacher", "labels and teacher"])
@pytest.mark.parametrize("damage", ["one scale for uneven channels", "an outlier in calibration"])
def test_three_quarters_come_back(float_model, damage, signal, tmp_path, show):
    train = {name: values[:REPAIR_EXAMPLES] for name, values in read_split("train").items()}
    pictures = train["x"][:200].copy()
    damaged = tmp_path / "int8.onnx"
    if damage == "an outlier in calibration":
        pictures[0] *= 16
        quantization.quantize_static(float_model, damaged, Calibration(pictures), per_channel=True)
    else:
        quantization.quantize_static(
            with_uneven_channels(float_model), damaged, Calibration(pictures)
        )

    np.savez(tmp_path / "data.npz", **(train if "labels" in signal else {"x": train["x"]}))
    teacher = ["--teacher", float_model] if "teacher" in signal else []
    repaired = tmp_path / "repaired.onnx"
    run = run_whaam("train", damaged, "--data", tmp_path / "data.npz", "--out", repaired, *teacher)

    test = read_split("t10k")
    original, _ = judge(float_model, test, tmp_path)
    before, kernels = judge(damaged, test, tmp_path)
    after, kernels_after = judge(repaired, test, tmp_path)
    show(f"float {original:.2%}, quantised {before:.2%}, repaired {after:.2%} in {run}")
    assert original - before >= 0.05
    assert after - before >= 0.75 * (original - before)
    assert kernels_after == kernels
    assert kernels["QLinearConv"] == 9
    # The export's metadata gains the task and the loss.
    assert repaired.stat().st_size == pytest.approx(damaged.stat().st_size, abs=128)
