"""The guides that need a download run as they are written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bench.job import ROOT


@pytest.mark.parametrize("guide", ["text", "images", "lora", "embedding", "token-classification"])
def test_the_guide_runs(guide, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    page = (ROOT / "docs" / "guides" / f"{guide}.md").read_text()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        command = [sys.executable, "-c", code] if language == "python" else ["sh", "-ec", code]
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)
    assert list(tmp_path.rglob("*.onnx"))
