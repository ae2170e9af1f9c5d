"""The guides that need a download run as they are written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bench.job import ROOT
from bench.tasks import in_optimum

GUIDES = ["text", "images", "lora", "embedding", "token-classification"]
# These export a model first.
OPTIMUM_GUIDES = ["seq2seq", "speech"]


@pytest.mark.parametrize("guide", GUIDES + OPTIMUM_GUIDES)
def test_the_guide_runs(guide, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    page = (ROOT / "docs" / "guides" / f"{guide}.md").read_text()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path}
    if guide in OPTIMUM_GUIDES:
        environment = in_optimum.environment()
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        command = [sys.executable, "-c", code] if language == "python" else ["sh", "-ec", code]
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    assert list(tmp_path.rglob("*.onnx"))
