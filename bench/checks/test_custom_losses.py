"""A physics-informed loss against PyTorch, and federated averaging under Flower."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import whaam
from torch import nn

from bench.job import ROOT

EXAMPLE = ROOT / "examples" / "federated"


def test_a_physics_informed_network_trains_as_in_pytorch(tmp_path, show):
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    )
    points = torch.rand(256, 2)
    path = tmp_path / "network.onnx"
    names = {"input_names": ["x"], "output_names": ["u"], "dynamic_shapes": [{0: "batch"}]}
    torch.onnx.export(module.eval(), (points,), path, external_data=False, **names)
    model = whaam.load(path)

    def loss(b):
        x = b.input("x", np.float32, ["n", 2])
        u = b.call(model, inputs={"x": x})["u"]
        residual = b.grad(u, x)[:, 0] - u[:, 0]
        return (residual**2).mean() + 0.01 * (b.parameter("0.weight") ** 2).sum()

    def twin_loss():
        x = points.clone().requires_grad_()
        u = module(x)
        residual = torch.autograd.grad(u.sum(), x, create_graph=True)[0][:, 0] - u[:, 0]
        return (residual**2).mean() + 0.01 * (module[0].weight ** 2).sum()

    batch = {"x": points.numpy()}
    trainer = whaam.Trainer(model, loss=loss, optimizer=whaam.Adam(lr=1e-3))
    twin_loss().backward()
    gradients = trainer.gradients(batch)
    for name, parameter in module.named_parameters():
        np.testing.assert_allclose(gradients[name], parameter.grad, rtol=1e-4, atol=1e-6)

    optimizer = torch.optim.Adam(module.parameters(), lr=1e-3)
    losses = []
    twin_losses = []
    for _ in range(200):
        losses.append(trainer.step(batch)["loss"])
        optimizer.zero_grad()
        value = twin_loss()
        value.backward()
        optimizer.step()
        twin_losses.append(value.item())
    show(f"loss from {losses[0]:.6f} to {losses[-1]:.6f}; PyTorch's ends at {twin_losses[-1]:.6f}")
    np.testing.assert_allclose(losses, twin_losses, rtol=1e-3)

    trainer.export(tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx").graph.node == onnx.load(path).graph.node
    (got,) = onnxruntime.InferenceSession(tmp_path / "out.onnx").run(None, batch)
    np.testing.assert_allclose(got, module(points).detach(), atol=1e-4)


def flower_python():
    """A Python with Flower, which needs an older protobuf than the peers have."""
    if "FLOWER_PYTHON" in os.environ:
        return os.environ["FLOWER_PYTHON"]
    folder = ROOT / "target" / "venvs" / "flower"
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    install = ["-m", "pip", "install", "--quiet", "--requirement", EXAMPLE / "requirements.txt"]
    subprocess.run([folder / "bin" / "python", *install], check=True)
    return folder / "bin" / "python"


def test_federated_averaging_under_flower(tmp_path, show):
    # That Python gets this one's whaam, and none of its other packages.
    (tmp_path / "whaam").symlink_to(Path(whaam.__file__).parent)
    out = tmp_path / "averaged.onnx"
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "FLWR_HOME": str(tmp_path / "flower")}
    command = [flower_python(), EXAMPLE / "run.py", out]
    reported = json.loads(subprocess.check_output(command, env=environment, timeout=300))

    table = np.loadtxt(ROOT / "examples/digits/test.csv", np.float32, delimiter=",", skiprows=1)
    (logits,) = onnxruntime.InferenceSession(out).run(None, {"pixels": table[:, :-1]})
    accuracy = np.mean(logits.argmax(1) == table[:, -1])
    show(f"{accuracy:.2%} in ONNX Runtime")
    assert accuracy == reported["accuracy"] > 0.9
    stored = {tensor.name: tensor for tensor in onnx.load(out).graph.initializer}
    assert onnx.numpy_helper.to_array(stored["norm.running_var"]).min() > 1
