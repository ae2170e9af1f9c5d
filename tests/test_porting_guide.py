"""The program that the guide ports from ONNX Runtime Training."""

import re

import onnx
import pytest
from helpers import DIGITS

# What the guide's other program prints with onnxruntime-training-cpu 1.19.2.
LOSS_IN_ONNXRUNTIME = 0.5627


def test_the_ported_program_reaches_onnx_runtimes_loss(tmp_path, monkeypatch, capsys):
    root = DIGITS.parent.parent
    page = (root / "docs/guides/onnxruntime-training.md").read_text()
    start, _, ported = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (tmp_path / "examples").symlink_to(root / "examples")
    monkeypatch.chdir(tmp_path)
    exec(start + ported, {})
    assert float(capsys.readouterr().out) == pytest.approx(LOSS_IN_ONNXRUNTIME, abs=2e-4)
    onnx.checker.check_model("digits.onnx")
