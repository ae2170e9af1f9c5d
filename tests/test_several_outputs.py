"""Models with several outputs, each of which has its own labels and loss."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import whaam
from helpers import (
    MPICH,
    make_model,
    normal,
    result,
    rows,
    run_guide,
    run_in_onnxruntime,
    stored_weights,
    write_table,
)
from sklearn import metrics

pytestmark = pytest.mark.filterwarnings("ignore:the (model never predicts|output .* no loss)")

X = normal(30, 4)
KINDS = np.array(["barn", "flat", "house"])
CLASSES = X[:, :3].argmax(1)
PRICES = X.sum(1).astype(float)
FEATURES = dict(zip("abcd", X.T.astype(float).tolist(), strict=True))
TABLE = FEATURES | {"cost": PRICES.tolist(), "kind": KINDS[CLASSES].tolist()}
FIRST = {"v": normal(4, 1), "w": normal(4, 3)}
ONE_STEP = {"optimizer": "sgd", "lr": 1, "warmup": 0, "epochs": 1}


def two_heads(softmax="kind = Softmax(scores)"):
    graph = f"""(float[n, 4] x) => (float[n, 1] price, float[n, 3] kind) {{
        price = MatMul(x, v)  scores = MatMul(x, w)  {softmax}
    }}"""
    return make_model(graph, **FIRST)


@pytest.mark.parametrize("weights", [np.ones(30), abs(normal(30)).astype(float)])
@pytest.mark.parametrize(
    "softmax",
    [
        "kind = Softmax(scores)",
        """e = Exp(scores)  axes = Constant<value_ints=[1]>()  total = ReduceSum(e, axes)
        kind = Div(e, total)""",
    ],
)
def test_a_step_follows_the_weighted_sum_of_the_losses(softmax, weights, tmp_path):
    options = {"label": {"price": "cost"}, "loss": {"price": "l1"}, "loss_weight": {"kind": 0.25}}
    table = TABLE
    if weights.std():
        table = TABLE | {"weight": weights.tolist()}
        options["sample_weight"] = "weight"
    whaam.train(two_heads(softmax), table, out=tmp_path / "out.onnx", **options, **ONE_STEP)
    trained = stored_weights(onnx.load(tmp_path / "out.onnx"))

    first = run_in_onnxruntime(two_heads(), {"x": X})
    shares = (weights / weights.sum())[:, None]
    of_price = np.sign(first["price"] - PRICES[:, None]) * shares
    of_kind = 0.25 * (first["kind"] - np.eye(3)[CLASSES]) * shares
    np.testing.assert_allclose(trained["v"], FIRST["v"] - X.T @ of_price, atol=1e-5)
    np.testing.assert_allclose(trained["w"], FIRST["w"] - X.T @ of_kind, atol=1e-5)


@pytest.fixture
def arguments(tmp_path):
    onnx.save(two_heads(), tmp_path / "model.onnx")
    data = write_table(tmp_path / "data.csv", TABLE, *TABLE.values())
    options = ["--label", "price=cost", "--loss-weight", "price=0.5", "--batch-size", "7"]
    return ["train", tmp_path / "model.onnx", "--data", data, *options, "--epochs", "3"]


def test_an_export_is_judged_and_run_without_options(arguments, tmp_path):
    out = tmp_path / "out.onnx"
    trained = result(*arguments, "--out", out, "--validation", tmp_path / "data.csv")
    assert onnx.load(out).graph.node == two_heads().graph.node

    outputs = run_in_onnxruntime(out, {"x": X})
    predicted = outputs["kind"].argmax(1)
    expected = {
        "price/loss": metrics.mean_squared_error(PRICES, outputs["price"]),
        "price/mae": metrics.mean_absolute_error(PRICES, outputs["price"]),
        "price/r2": metrics.r2_score(PRICES, outputs["price"]),
        "kind/loss": metrics.log_loss(CLASSES, outputs["kind"]),
        "kind/accuracy": metrics.accuracy_score(CLASSES, predicted),
        "kind/f1": metrics.f1_score(CLASSES, predicted, average="macro"),
    }
    expected["loss"] = 0.5 * expected["price/loss"] + expected["kind/loss"]
    evaluated = whaam.evaluate(out, TABLE)
    assert evaluated.pop("classes") == trained["classes"]
    assert list(trained["classes"]) == [f"kind/{kind}" for kind in KINDS]
    assert evaluated == pytest.approx(expected, rel=1e-5)
    assert {name: trained[name] for name in expected} == pytest.approx(expected, rel=1e-5)

    written = rows("run", out, "--data", tmp_path / "data.csv")
    assert [row["kind/class"] for row in written] == KINDS[predicted].tolist()
    prices = [row["price"] for row in whaam.predict(out, FEATURES)]
    np.testing.assert_allclose(np.ravel(prices), outputs["price"][:, 0], atol=1e-5)


@pytest.mark.parametrize("weighting", [[], ["--sample-weight", "weight"]])
def test_two_ranks_train_as_one_does(arguments, weighting, tmp_path):
    if weighting:
        table = TABLE | {"weight": [1, 0, 5] * 10}
        write_table(tmp_path / "data.csv", table, *table.values())
    arguments = [*arguments, *weighting, "--threads", "1", "--log", tmp_path / "log.csv"]
    alone = result(*arguments, "--out", tmp_path / "alone.onnx")
    command = [*MPICH, "-n", "2", sys.executable, "-m", "whaam", *arguments, "--json"]
    command += ["--out", tmp_path / "shared.onnx"]
    done = subprocess.run(command, capture_output=True, check=True, timeout=120)
    shared = json.loads(done.stdout)
    assert shared["classes"] == alone["classes"]
    for name in ("loss", "price/r2", "kind/loss"):
        assert shared[name] == pytest.approx(alone[name], rel=1e-5)
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 1 + alone["steps"]


def test_the_guide_learns_both_outputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_guide("tables")
    assert whaam.evaluate("price.onnx", "homes.csv")["r2"] > 0.95
    scores = whaam.evaluate("tuned.onnx", "homes.csv")
    assert scores["price/r2"] > 0.95
    assert scores["kind/accuracy"] > 0.9


def test_a_column_with_the_whole_name_wins():
    table = FEATURES | {"price=cost": PRICES.tolist()}
    found = whaam.evaluate(two_heads(), table, output="price", label="price=cost")
    assert found.keys() == {"loss", "mae", "r2"}


def test_an_output_without_labels_is_left_out_with_a_warning():
    with pytest.warns(match="'kind' gets no loss.* --label kind=COLUMN"):
        found = whaam.evaluate(two_heads(), FEATURES | {"cost": TABLE["cost"]}, label="price=cost")
    assert "kind/loss" not in found


def test_only_the_named_outputs_are_judged():
    arrays = {"x": X, "price": PRICES, "kind": CLASSES}
    assert "kind/f1" in whaam.evaluate(two_heads(), arrays, output=["price", "kind"])
    found = whaam.evaluate(two_heads(), arrays, output="price", loss="price=l1")
    assert found.keys() == {"loss", "price/loss", "price/mae", "price/r2"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": ["price", "kind"]}, "no column 'price'.* --label price=COLUMN"),
        ({"label": ["price=cost", "kind"]}, "--label takes OUTPUT=COLUMN, and 'kind'"),
        ({"loss": {"prize": "l1"}}, "'prize' is no output of the model"),
        ({"loss": {"kind": "hinge"}}, "hinge"),
        ({"loss": {"kind": "ctc"}}, "ctc is no loss for one of several outputs"),
        ({"loss_weight": {"kind": -1}}, "loss weight of 'kind' must be"),
        ({"loss_weight": {"kind": 0}}, "all loss weights are 0"),
        ({"loss_weight": "kind"}, "expected OUTPUT=NUMBER"),
        ({"output": ["kind", "kind"]}, "names 'kind' twice"),
        ({"label": {"price": "cost"}, "task": "regression"}, "regression trains one output"),
        ({"label": {"price": "cost"}, "head": "scores"}, "takes no new head|cannot both be set"),
        ({"label": {"price": "cost"}, "class_weight": "balanced"}, "classes of one output"),
    ],
)
def test_a_mistake_is_named(options, message, tmp_path):
    with pytest.raises(whaam.Error, match=message):
        whaam.train(two_heads(), TABLE, out=tmp_path / "out.onnx", **options)
