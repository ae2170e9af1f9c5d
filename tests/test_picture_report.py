"""The report's pictures of a classifier's worst mistakes."""

import base64
import io
import re

import numpy as np
import whaam
from helpers import make_model
from PIL import Image


def test_the_worst_mistake_comes_first_and_shows_where_the_model_looked(tmp_path):
    # The model says "lit" if the top right corner is bright, and sees nothing else.
    weights = np.zeros((2, 3, 32, 32), np.float32)
    weights[1, :, :8, 24:] = 0.05
    graph = "(float[1, 3, 32, 32] x) => (float[1, 2] y) { z = Conv(x, w, b) y = Flatten(z) }"
    model = make_model(graph, w=weights, b=np.float32([5, 0]))
    for name, corner in [("dark/a", 0), ("dark/wrong", 255), ("lit/b", 255), ("lit/c", 200)]:
        pixels = np.full((32, 32, 3), 60, np.uint8)
        pixels[:8, 24:] = corner
        path = tmp_path / "data" / f"{name}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    (tmp_path / "preprocessor_config.json").write_text('{"size": 32, "do_normalize": false}')

    report = tmp_path / "report.html"
    whaam.train(
        model,
        tmp_path / "data",
        preprocess=tmp_path,
        out=tmp_path / "out.onnx",
        epochs=1,
        lr=1e-9,
        report=report,
    )
    page = report.read_text()
    assert re.findall(r"(\w+)\.png", page)[0] == "wrong"
    assert "lit (99%)" in page

    files = [base64.b64decode(text) for text in re.findall(r'base64,([^"]+)"', page)]
    picture, looked = (np.array(Image.open(io.BytesIO(file)), float) for file in files[:2])
    brightness = looked[..., 0] / picture[..., 0]
    assert brightness[:32, -32:].min() > 0.9
    assert brightness[128:].max() < 0.3
    assert brightness[:, :128].max() < 0.3
