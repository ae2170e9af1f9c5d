"""The ``whaam`` command, as users call it."""

import csv
import io
import itertools
import json
import re

import numpy as np
import onnx
import pytest
import whaam
from helpers import (
    DIGITS,
    build,
    call,
    digits,
    linear,
    make_model,
    normal,
    result,
    rows,
    run_in_onnxruntime,
    write_table,
)

MODEL, TRAIN, TEST = (DIGITS / name for name in ("model.onnx", "train.csv", "test.csv"))


@pytest.fixture
def small(tmp_path):
    """Trains ``linear`` on a table of four features and these labels."""

    def train(labels, *arguments, outputs=3, status=0):
        onnx.save(linear(outputs), tmp_path / "model.onnx")
        write_table(tmp_path / "data.csv", [*"abcd", "label"], *FEATURES.T, labels)
        files = ["--data", tmp_path / "data.csv", "--out", tmp_path / "out.onnx"]
        return call("train", tmp_path / "model.onnx", *files, *arguments, status=status)

    return train


FEATURES = normal(90, 4)
CLASSES = FEATURES[:, :3].argmax(1)


def test_the_digits_train(tmp_path):
    out, test = tmp_path / "digits.onnx", digits("test")
    trained = result("train", MODEL, "--data", TRAIN, "--validation", TEST, "--out", out)
    assert trained["accuracy"] >= 0.96
    onnx.checker.check_model(out, full_check=True)
    logits = run_in_onnxruntime(out, {"pixels": test["pixels"]})["logits"]
    assert np.mean(logits.argmax(1) == test["labels"]) == trained["accuracy"]
    assert result("eval", out, "--data", TEST).items() <= trained.items()

    written = rows("run", out, "--data", TEST)
    table = [[float(row[f"logits_{at}"]) for at in range(10)] for row in written]
    assert [int(row["label"]) for row in written] == list(test["labels"])
    assert [int(row["class"]) for row in written] == list(logits.argmax(1))
    sevens = np.exp(logits[:, 7]) / np.exp(logits).sum(1)
    np.testing.assert_allclose([float(row["probability_7"]) for row in written], sevens, atol=1e-4)
    call("run", out, "--data", TEST, "--out", tmp_path / "out.npz")
    for got in (
        table,
        np.load(tmp_path / "out.npz")["logits"],
        result("run", out, "--data", TEST)["logits"],
    ):
        np.testing.assert_allclose(got, logits, atol=1e-4)


def test_inspect_shows_what_would_train():
    assert "conv1.weight  float32[16, 1, 3, 3]" in call("inspect", MODEL).stdout
    described = result("inspect", MODEL)
    assert described["inputs"] == [{"name": "pixels", "dtype": "float32", "shape": ["batch", 64]}]
    assert described["trainable_count"] == 9930


def test_archives_of_any_type_and_order_give_the_tables_result(tmp_path):
    want, (pixels, labels) = result("eval", MODEL, "--data", TEST), digits("test").values()
    forms = [
        (np.savez, pixels, labels),
        (np.savez_compressed, np.asfortranarray(pixels, ">f8"), labels.astype(np.uint8)[:, None]),
        (np.savez, pixels.astype(np.uint8), labels.astype(str)),
    ]
    for save, x, y in forms:
        save(tmp_path / "data.npz", pixels=x, labels=y, notes=np.array([{}]))
        assert result("eval", MODEL, "--data", tmp_path / "data.npz") == want


def test_class_names_and_columns_travel_with_the_model(small, tmp_path):
    names = np.array(["wren", "=1+1", "crow"])[CLASSES]
    small(names, "--lr", "0.1", "--validation", "0.2")
    out = tmp_path / "out.onnx"
    assert whaam.load(out).classes == ["=1+1", "crow", "wren"]
    shuffled = write_table(
        tmp_path / "other.csv", ["Label", *"dcba", "id"], names, *FEATURES.T[::-1], names
    )
    assert result("eval", out, "--data", shuffled)["accuracy"] > 0.9
    predicted = [
        row["class"]
        for row in csv.DictReader(io.StringIO(call("run", out, "--data", shuffled).stdout))
    ]
    assert np.mean(np.array(["wren", "'=1+1", "crow"])[CLASSES] == predicted) > 0.9
    write_table(shuffled, ["label", *"abcd"], ["owl"], *FEATURES[:1].T)
    assert (
        "line 2: label 'owl' is none of" in call("eval", out, "--data", shuffled, status=1).stderr
    )


@pytest.mark.parametrize(
    ("labels", "outputs", "loss"),
    [
        (CLASSES, 3, "cross-entropy"),
        (CLASSES % 2, 1, "binary-cross-entropy"),
        (np.where(CLASSES % 2, "yes", "no"), 1, "binary-cross-entropy"),
        (FEATURES.sum(1), 1, "mse"),
    ],
)
def test_the_loss_follows_the_labels(small, labels, outputs, loss):
    done = small(labels, "--lr", "0.1", "--json", outputs=outputs)
    assert f"with {loss} on 'y'" in done.stderr
    assert "examples/s" in done.stderr
    metrics = json.loads(done.stdout)
    assert metrics["loss"] < 1e-3 if loss == "mse" else metrics["accuracy"] > 0.8


@pytest.mark.parametrize(
    ("labels", "arguments", "message"),
    [
        (CLASSES + 1, [], f"data.csv: line {np.argmax(CLASSES == 2) + 2}: label 3 is out of range"),
        (CLASSES / 2, [], "suit no loss"),
        (np.arange(90).astype(str).astype(object) + "x", [], "90 classes"),
        (CLASSES, ["--label", "kind"], "no column 'kind'; found a, b, c, d, label"),
        (CLASSES, ["--columns", "a,b"], "expected 4 columns"),
        (CLASSES, ["--lr", "1e38"], "NaN"),
        (CLASSES, ["--validation", "missing.csv"], "missing.csv: cannot read it"),
    ],
)
def test_a_failure_is_named_and_overwrites_no_file(small, tmp_path, labels, arguments, message):
    (tmp_path / "out.onnx").write_text("earlier")
    assert message in small(labels, *arguments, status=1).stderr
    assert (tmp_path / "out.onnx").read_text() == "earlier"
    assert len(list(tmp_path.iterdir())) == 3


def test_classes_that_differ_only_in_case_get_a_warning(small):
    labels = np.array(["cat", "Cat", "dog"])[CLASSES]
    assert "'Cat' and 'cat' are different classes" in small(labels, "--epochs", 1).stderr


def test_a_wrong_destination_is_found_before_training(tmp_path):
    for out in (tmp_path / "missing" / "out.onnx", tmp_path, TRAIN):
        message = call("train", MODEL, "--data", TRAIN, "--out", out, status=1).stderr
        assert message.startswith("error: cannot write")
        assert ("there is no folder" in message) == (not out.parent.exists())


def test_the_settings_count_one_epoch_in_the_singular(small):
    assert "1 epoch in batches of 32 (3 steps)" in small(CLASSES, "--epochs", 1).stderr


def test_a_share_in_percent_is_answered_with_a_fraction(small):
    assert "such as 0.2" in small(CLASSES, "--validation", "20%", status=2).stderr


def test_a_model_with_a_fixed_batch_gets_that_size(tmp_path):
    model = make_model("(float[1, 4] x) => (float[1, 3] y) { y = MatMul(x, w) }", w=normal(4, 3))
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=FEATURES, labels=CLASSES)
    files = [tmp_path / "model.onnx", "--data", tmp_path / "data.npz"]
    assert result("train", *files, "--out", tmp_path / "out.onnx", "--epochs", 1)["steps"] == 90
    np.testing.assert_allclose(result("run", *files)["y"], FEATURES @ normal(4, 3), atol=1e-5)


@pytest.mark.parametrize("arguments", [["--epochs", "0"], ["--lr", "-1"], ["--loss", "hinge"]])
def test_wrong_usage_exits_with_2(small, arguments):
    assert arguments[0] in small(CLASSES, *arguments, status=2).stderr


@pytest.mark.parametrize("page", ["README.md", "docs/library.md", "docs/guides/custom-loss.md"])
def test_the_python_in_the_docs_runs(page, tmp_path, monkeypatch):
    root = DIGITS.parent.parent
    (tmp_path / "examples").symlink_to(root / "examples")
    monkeypatch.chdir(tmp_path)
    for block in re.findall(r"```python\n(.*?)```", (root / page).read_text(), re.DOTALL):
        exec(block, {})
    onnx.checker.check_model("digits.onnx")


def test_accumulation_clipping_and_a_limit_reach_the_trainer(small):
    def loss(*arguments):
        return json.loads(small(CLASSES, "--epochs", 1, "--lr", 0.5, "--json", *arguments).stdout)[
            "loss"
        ]

    plain = ["--optimizer", "sgd", "--batch-size", 90]
    assert (
        loss(*plain, "--memory-limit", "1MiB") == loss(*plain) < loss(*plain, "--clip-norm", 0.01)
    )
    assert loss("--accumulate", 2) != loss()
    assert "smallest limit" in small(CLASSES, "--memory-limit", "100", status=1).stderr


def test_profile_names_the_users_nodes_and_writes_a_trace(tmp_path):
    assert "GFLOP/s" in call("profile", MODEL).stdout
    kernels = result("profile", MODEL, "--training", "--trace", tmp_path / "trace.json")["kernels"]
    convolutions = [k for k in kernels if "conv2" in k["nodes"] and k["flops"]]
    assert [k["phase"] for k in convolutions] == ["forward", "backward", "backward"]
    assert all(k["seconds"] > 0 and k["live_bytes"] > 0 for k in convolutions)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert len(slices) == len(kernels)
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(slices))


def test_profile_shows_how_well_each_kernel_uses_the_threads():
    assert "balance" in call("profile", MODEL).stdout
    alone = result("profile", MODEL, "--training", "--threads", 1)["kernels"]
    assert all(kernel["balance"] == 1 for kernel in alone)
    kernels = result("profile", MODEL, "--training", "--threads", 4)["kernels"]
    assert all(0 < kernel["balance"] <= 1 for kernel in kernels)
    # The check of the loss has one number to look at.
    assert [kernel["balance"] for kernel in kernels if kernel["name"] == "Assert"] == [0.25]


def test_too_few_names_for_a_model_without_any_are_ambiguous(tmp_path):
    onnx.save(linear(), tmp_path / "model.onnx")
    write_table(tmp_path / "data.csv", [*"abcd", "label"], *FEATURES[:2].T, ["wren", "crow"])
    done = call("eval", tmp_path / "model.onnx", "--data", tmp_path / "data.csv", status=1)
    assert "in the order a, b, c, d" in done.stderr
    assert "2 names cannot be matched to its 3 outputs" in done.stderr


def test_grad_writes_a_model_that_other_runtimes_run(tmp_path):
    onnx.save(linear(), tmp_path / "m.onnx")
    call("grad", tmp_path / "m.onnx", "--of", "y", "--wrt", "x", "b", "--out", tmp_path / "g.onnx")
    got = run_in_onnxruntime(tmp_path / "g.onnx", {"x": normal(2, 4)})
    np.testing.assert_allclose(got["grad/x"][1], normal(4, 3).sum(1), rtol=1e-5)
    assert (got["grad/b"] == 2).all()


def test_inspect_lists_every_obstacle_and_where_gradients_stop(tmp_path):
    feed, path = {"x": normal(2, 4)}, tmp_path / "m.onnx"
    onnx.save(
        build("a = custom.One(x) b = custom.Two(a) c = Relu <odd = 1> (x) y = Add(b, c)", feed),
        path,
    )
    done = call("inspect", path, "--json", status=1)
    listed = " ".join(json.loads(done.stdout)["unsupported"])
    assert all(word in listed for word in ("One", "Two", "'odd'"))

    body = "a = Mul(x, w) [wall] b = Floor(a) y = Mul(b, v)"
    onnx.save(build(body, feed, w=normal(4), v=normal(4)), path)
    found = result("inspect", path)
    assert (found["gradient_stops"], found["unreached"]) == (["node 'wall' (Floor)"], ["w"])
