"""What a job says of a model: metrics before and after, each class, warnings and the report."""

import html.parser
import warnings

import numpy as np
import onnx
import pytest
import whaam
from helpers import call, linear, make_model, normal, result, run_in_onnxruntime, write_table
from sklearn import metrics

X = normal(60, 4)
FEATURES = dict(zip("abcd", X.T.astype(float).tolist(), strict=True))
BIRDS = np.array(["crow", "owl", "wren"])
NAMES = BIRDS[X[:, :3].argmax(1)]
TABLE = FEATURES | {"label": NAMES.tolist()}


def outputs(model):
    return run_in_onnxruntime(model, {"x": X})["y"]


def as_classes(names, labels, predicted):
    figures = metrics.precision_recall_fscore_support(labels, predicted, zero_division=0)
    return {
        name: pytest.approx({"precision": precision, "recall": recall, "count": count})
        for name, precision, recall, _, count in zip(names, *figures, strict=True)
    }


def test_each_class_has_the_figures_of_scikit_learn():
    expected = as_classes(BIRDS, NAMES, BIRDS[outputs(linear()).argmax(1)])
    assert whaam.evaluate(linear(), TABLE, batch_size=7)["classes"] == expected


def test_a_single_logit_has_two_classes():
    labels = (X[:, 0] > 0).astype(int)
    found = whaam.evaluate(linear(1), FEATURES | {"label": labels.tolist()})
    assert found["classes"] == as_classes("01", labels, outputs(linear(1))[:, 0] > 0)


@pytest.mark.filterwarnings("ignore:the model never predicts")
def test_each_column_of_flags_is_a_class(tmp_path):
    flags = (normal(60, 3, seed=1) > 0).astype(int)
    table = FEATURES | dict(zip("pqr", flags.T.tolist(), strict=True))
    out = tmp_path / "out.onnx"
    found = whaam.train(linear(), table, out=out, label=[*"pqr"], epochs=1)
    assert found["classes"] == as_classes("pqr", flags, outputs(out) > 0)


@pytest.mark.parametrize("width", [1, 3])
def test_a_regression_has_the_mae_and_r2_of_scikit_learn(width):
    predicted = outputs(linear(width))
    labels = predicted + normal(60, width, seed=2) * np.float32([0.5, 2, 9][:width])
    data = {"x": X, "labels": labels}
    expected = {
        "loss": metrics.mean_squared_error(labels, predicted),
        "mae": metrics.mean_absolute_error(labels, predicted),
        "r2": metrics.r2_score(labels, predicted),
    }
    assert whaam.evaluate(linear(width), data, batch_size=7) == pytest.approx(expected, rel=1e-5)
    trainer = whaam.Trainer(linear(width), loss=whaam.MSE("y"))
    assert trainer.evaluate(data) == pytest.approx(expected, rel=1e-5)


@pytest.mark.filterwarnings("ignore:the model never predicts")
def test_a_run_gives_the_metrics_from_before_it(tmp_path):
    expected = whaam.evaluate(linear(), TABLE)
    del expected["classes"]
    trained = whaam.train(linear(), TABLE, out=tmp_path / "out.onnx", validation=TABLE, epochs=2)
    assert trained["before"] == expected
    assert trained["loss"] < expected["loss"]


def test_a_run_warns_of_a_class_that_is_never_predicted_and_of_no_progress(tmp_path):
    graph = "(float[n, 4] x) => (float[n, 3] y) { y = Gemm(x, w, b) }"
    model = make_model(graph, w=np.eye(4, 3, dtype=np.float32), b=np.float32([0, -99, 0]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        whaam.train(model, TABLE, out=tmp_path / "out.onnx", epochs=1, lr=0)
    first, second = (str(warning.message) for warning in caught)
    assert "never predicts the class 'owl'; try more --epochs, or --class-weight balanced" in first
    assert "no better than before training" in second


@pytest.mark.filterwarnings("error")
def test_a_good_run_warns_of_nothing(tmp_path):
    trained = whaam.train(linear(), TABLE, out=tmp_path / "out.onnx", epochs=30, lr=0.2)
    assert trained["accuracy"] > 0.9


def test_the_command_shows_the_classes_and_the_start(tmp_path):
    onnx.save(linear(), tmp_path / "model.onnx")
    data = write_table(tmp_path / "data.csv", TABLE, *TABLE.values())
    arguments = [tmp_path / "model.onnx", "--data", data]
    before = call("eval", *arguments)
    assert before.stdout.count("\n") == 1
    owl = result("eval", *arguments)["classes"]["owl"]
    row = ["owl", f"{owl['precision']:.1%}", f"{owl['recall']:.1%}", str(owl["count"])]
    assert row in [line.split() for line in before.stderr.splitlines()]

    trained = call("train", *arguments, "--out", tmp_path / "out.onnx", "--epochs", 1)
    assert f"Before training: {before.stdout}" in trained.stderr
    assert "The task is classification. The loss is cross-entropy, since" in trained.stderr


class Tables(html.parser.HTMLParser):
    """The rows of each table of a page, by the heading above it."""

    def __init__(self, path):
        super().__init__()
        self.by_heading = {}
        self.tag = None
        self.feed(path.read_text())

    def handle_starttag(self, tag, _):
        self.tag = tag
        if tag == "tr":
            self.rows.append([])

    def handle_endtag(self, _):
        self.tag = None

    def handle_data(self, text):
        if self.tag == "h2":
            self.rows = self.by_heading[text] = []
        elif self.tag == "td":
            self.rows[-1].append(text)


@pytest.mark.filterwarnings("ignore:the model never predicts")
def test_the_report_lists_the_classes_and_the_worst_mistakes(tmp_path):
    names = np.array(["<b>crow</b>", "owl", "wren"])
    labels = np.searchsorted(BIRDS, NAMES)
    data = write_table(tmp_path / "data.csv", TABLE, *FEATURES.values(), names[labels])
    out = tmp_path / "out.onnx"
    whaam.train(linear(), data, out=out, epochs=2, report=tmp_path / "report.html")
    tables = Tables(tmp_path / "report.html").by_heading
    assert [row[0] for row in tables["Classes"][1:]] == names.tolist()

    logits = outputs(out)
    of_label = (np.exp(logits) / np.exp(logits).sum(1, keepdims=True))[np.arange(60), labels]
    wrong = [row for row in of_label.argsort() if logits[row].argmax() != labels[row]]
    mistakes = tables["Worst mistakes"][1:]
    assert [row[0] for row in mistakes] == [f"line {row + 2}" for row in wrong[:20]]
    _, cells, label, prediction = mistakes[0]
    assert cells == " | ".join(str(column[wrong[0]]) for column in FEATURES.values())
    assert label == f"{names[labels[wrong[0]]]} ({of_label[wrong[0]]:.0%})"
    assert prediction.startswith(names[logits[wrong[0]].argmax()])


def test_the_report_of_a_regression_lists_the_largest_errors(tmp_path):
    labels = normal(60, 1, seed=3)
    out = tmp_path / "out.onnx"
    options = {"epochs": 2, "validation": {"x": X, "labels": labels}, "report": tmp_path / "r.html"}
    whaam.train(linear(1), {"x": X, "labels": labels}, out=out, **options)
    tables = Tables(tmp_path / "r.html").by_heading
    worst = np.argsort(-abs(outputs(out) - labels)[:, 0])[:20]
    assert [row[0] for row in tables["Worst mistakes"][1:]] == [f"example {row}" for row in worst]
    assert {"mae", "r2"} <= tables.keys()


def test_inspect_lists_inner_tensors_with_their_types(tmp_path):
    onnx.save(linear(head="Tanh"), tmp_path / "model.onnx")
    found = result("inspect", tmp_path / "model.onnx", "--tensors")["tensors"]
    assert found == [{"name": "z", "op": "Gemm", "dtype": "float32", "shape": ["n", 3]}]
    text = call("inspect", tmp_path / "model.onnx", "--tensors").stdout
    assert "Inner tensors\n  z  float32[n, 3]  from Gemm" in text
