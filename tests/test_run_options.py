"""The options that shape a run of ``train``: its length, its weights, its best epoch, its log."""

import csv
import json
import logging
import signal

import numpy as np
import onnx
import pytest
import whaam
from helpers import linear, make_model, normal, stored_weights, write_table
from sklearn.utils.class_weight import compute_sample_weight

pytestmark = pytest.mark.filterwarnings("ignore:the (model never predicts|result is no better)")

X = normal(40, 4)
CLASSES = np.array([0] * 28 + [1] * 9 + [2] * 3)
WEIGHTS = abs(normal(40, seed=1)).round(2)
FEATURES = dict(zip("abcd", X.T.astype(float).tolist(), strict=True))
TABLE = FEATURES | {"label": CLASSES.tolist()}
ONE_STEP = {"optimizer": "sgd", "lr": 1, "warmup": 0, "epochs": 1, "batch_size": 40}


@pytest.fixture
def train(tmp_path):
    """Returns the result, with the exported weights."""

    def train(model=None, data=TABLE, **options):
        out = tmp_path / "out.onnx"
        result = whaam.train(model or linear(), data, out=out, **options)
        return result | stored_weights(onnx.load(out))

    return train


def logits(width):
    weights = stored_weights(linear(width))
    return X @ weights["w"] + weights["b"]


def softmax(scores):
    return np.exp(scores) / np.exp(scores).sum(1, keepdims=True)


def sigmoid(scores):
    return 1 / (1 + np.exp(-scores))


def assert_took_step(trained, slopes, weights):
    """``slopes`` are those of each term of the loss, which is their mean with these ``weights``."""
    gradient = X.T @ (slopes * weights) / weights.sum()
    expected = stored_weights(linear(slopes.shape[1]))["w"] - gradient
    np.testing.assert_allclose(trained["w"], expected, atol=1e-5)


@pytest.mark.parametrize("by_class", [None, "balanced"])
@pytest.mark.parametrize("by_example", [None, "cost"])
def test_weights_scale_each_examples_share_of_a_step(by_class, by_example, train):
    table = TABLE | {"cost": WEIGHTS.tolist()} if by_example else TABLE
    trained = train(data=table, class_weight=by_class, sample_weight=by_example, **ONE_STEP)
    weights = compute_sample_weight(by_class, CLASSES) * (WEIGHTS if by_example else 1)
    assert_took_step(trained, softmax(logits(3)) - np.eye(3)[CLASSES], weights[:, None])
    # An evaluation counts every example once.
    assert trained["before"]["loss"] == pytest.approx(whaam.evaluate(linear(), TABLE)["loss"])


def test_each_of_several_flags_is_balanced_by_itself(train):
    flags = np.float32(normal(40, 3, seed=2) > [-0.5, 0, 1])
    trained = train(data={"x": X, "labels": flags}, class_weight="balanced", **ONE_STEP)
    weights = np.stack([compute_sample_weight("balanced", column) for column in flags.T], 1)
    assert_took_step(trained, sigmoid(logits(3)) - flags, weights)


def test_a_regression_takes_its_weights_from_an_array(train):
    labels = normal(40, 3, seed=3)
    trained = train(data={"x": X, "labels": labels, "w": WEIGHTS}, sample_weight="w", **ONE_STEP)
    assert_took_step(trained, 2 * (logits(3) - labels), np.tile(WEIGHTS[:, None], 3))


def test_a_language_model_learns_nothing_from_a_text_of_weight_zero(train):
    graph = """(int64[n, t] input_ids) => (float[n, t, 6] logits) {
        embedded = Gather(words, input_ids)  logits = MatMul(embedded, w)
    }"""
    model = make_model(graph, words=normal(6, 4), w=normal(4, 6))
    tokens = np.random.default_rng(0).integers(0, 6, (8, 5))
    data = {"input_ids": tokens, "keep": np.float32([2, 0] * 4)}
    weighted = train(model, data, sample_weight="keep", **ONE_STEP)
    expected = train(model, {"input_ids": tokens[::2]}, **ONE_STEP)
    np.testing.assert_allclose(weighted["w"], expected["w"], atol=1e-6)


def test_validation_data_and_later_jobs_need_no_weights(train, tmp_path):
    table = {"cost": WEIGHTS.tolist()} | TABLE
    trained = train(data=table, sample_weight="cost", validation=TABLE, epochs=2)
    assert whaam.evaluate(tmp_path / "out.onnx", table)["loss"] == pytest.approx(trained["loss"])


def test_weight_decay_is_the_optimisers(train):
    plain = train(**ONE_STEP)
    decayed = train(weight_decay=0.25, **ONE_STEP)
    first = stored_weights(linear())["w"]
    np.testing.assert_allclose(decayed["w"], plain["w"] - 0.25 * first, atol=1e-6)


def test_max_steps_ends_a_run_within_an_epoch(train):
    options = {"batch_size": 8, "schedule": "constant", "warmup": 0, "validation": TABLE}
    cut = train(max_steps=12, **options)
    assert (cut["steps"], cut["epochs"]) == (12, 3)
    assert cut["history"][:2] == train(epochs=3, **options)["history"][:2]
    assert cut["loss"] == cut["history"][2]["validation_loss"]
    assert train(max_steps=12, epochs=2, **options)["steps"] == 10


def test_best_exports_the_epoch_with_the_best_of_that_metric(train, tmp_path):
    # Learning the commonest class lowers the loss, and the F1 with it.
    trained = train(validation=TABLE, best="f1", epochs=12, lr=0.2)
    f1 = [epoch["validation_f1"] for epoch in trained["history"]]
    losses = [epoch["validation_loss"] for epoch in trained["history"]]
    assert trained["best_epoch"] == np.argmax(f1) + 1 != np.argmin(losses) + 1
    evaluated = whaam.evaluate(tmp_path / "out.onnx", TABLE)
    assert evaluated == {name: trained[name] for name in evaluated}
    assert evaluated["f1"] == max(f1)


def test_one_hot_labels_train_a_new_head_as_their_numbers_do(train):
    options = {"head": "z", "task": "classification", "epochs": 2}
    one_hot = train(data={"x": X, "labels": np.eye(3)[CLASSES]}, **options)
    numbered = train(data={"x": X, "labels": CLASSES}, **options)
    np.testing.assert_array_equal(one_hot["head.weight"], numbered["head.weight"], strict=True)


@pytest.fixture(scope="module")
def pretrained():
    """A model that is large enough to count as one, and of which little trains."""
    graph = """(float[n, 4] x) => (float[n, 3] y) { y = Gemm(x, w, b)  unused = Neg(large) }"""
    return make_model(graph, w=normal(4, 3), b=normal(3), large=np.ones(2_000_000, np.float32))


@pytest.mark.filterwarnings("ignore:no gradient reaches")
@pytest.mark.parametrize(("batch_size", "steps"), [(40, 25), (4, 150)])
def test_a_pretrained_model_gets_enough_steps_on_small_data(batch_size, steps, pretrained, train):
    assert train(pretrained, batch_size=batch_size)["steps"] == steps


@pytest.mark.filterwarnings("ignore:no gradient reaches")
def test_a_stored_run_keeps_its_number_of_epochs(pretrained, train, tmp_path):
    stored = train(pretrained, epochs=3, checkpoint=tmp_path / "saved")
    resumed = train(pretrained, resume=True, checkpoint=tmp_path / "saved")
    assert resumed["history"] == stored["history"]


def test_a_pretrained_language_model_gets_three_epochs(train):
    graph = """(int64[n, t] input_ids) => (float[n, t, 6] logits) {
        embedded = Gather(words, input_ids)  logits = MatMul(embedded, w)
    }"""
    model = make_model(graph, words=np.ones((500_000, 4), np.float32), w=normal(4, 6))
    assert train(model, {"input_ids": np.eye(4, dtype=np.int64)})["epochs"] == 3


def test_a_stored_run_does_not_resume_with_other_weights(train, tmp_path):
    train(epochs=1, class_weight="balanced", checkpoint=tmp_path / "saved")
    with pytest.raises(whaam.Error, match="differs in: class weights"):
        train(epochs=1, resume=True, checkpoint=tmp_path / "saved")


def read_log(path):
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_text().splitlines()]
    with path.open() as file:
        rows = list(csv.DictReader(file))
    return [{name: float(cell) for name, cell in row.items() if cell} for row in rows]


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl"])
def test_the_log_has_each_step_and_each_validation(name, train, tmp_path):
    options = {"epochs": 2, "batch_size": 20, "lr": 0.1, "warmup": 0, "validation": TABLE}
    trained = train(log=tmp_path / name, **options)
    first, *steps = read_log(tmp_path / name)
    before = {f"validation_{name}": value for name, value in trained["before"].items()}
    assert first == {"step": 0, "epoch": 0} | before
    assert [(step["step"], step["epoch"]) for step in steps] == [(1, 1), (2, 1), (3, 2), (4, 2)]
    assert [step["lr"] for step in steps] == pytest.approx([0.1, 0.075, 0.05, 0.025])
    for epoch, pair in zip(trained["history"], (steps[:2], steps[2:]), strict=True):
        assert epoch["loss"] == pytest.approx(np.mean([step["loss"] for step in pair]))
        assert "validation_f1" not in pair[0]
        assert pair[1]["validation_f1"] == epoch["validation_f1"]


class CtrlCAfterTwoEpochs(logging.Handler):
    def emit(self, record):
        if record.getMessage().startswith("epoch 2:"):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl"])
def test_a_resumed_run_ends_with_the_same_log_and_result(name, train, tmp_path, caplog):
    log = tmp_path / name
    options = {"max_steps": 7, "validation": 0.25, "batch_size": 15, "best": "accuracy"}
    options |= {"class_weight": "balanced", "log": log}
    expected = train(**options)
    whole_log = log.read_text()

    caplog.set_level(logging.INFO, logger="whaam")
    handler = CtrlCAfterTwoEpochs()
    logging.getLogger("whaam").addHandler(handler)
    try:
        with pytest.raises(KeyboardInterrupt, match="stopped after step 4"):
            train(**options)
    finally:
        logging.getLogger("whaam").removeHandler(handler)
    # A run that is killed has logged steps that its checkpoint lacks, the last perhaps in part.
    log.write_text(whole_log[:-5])
    np.testing.assert_equal(train(resume=True, **options), expected)
    assert log.read_text() == whole_log


def test_a_folder_gets_a_record_for_each_step(train, tmp_path):
    # bench/checks/test_tensorboard.py has TensorBoard itself read the events.
    train(log=tmp_path / "runs" / "lr0.1", epochs=3)
    [events] = (tmp_path / "runs" / "lr0.1").glob("events.out.tfevents.*")
    assert events.read_bytes().count(b"train/loss") == 6


def test_fit_holds_a_share_out_as_train_does(train):
    trainer = whaam.Trainer(linear(), loss=whaam.CrossEntropy("y"), optimizer=whaam.SGD(lr=0))
    [epoch] = trainer.fit(whaam.Data(TABLE), epochs=1, validation=0.25)
    assert epoch["validation_loss"] == train(epochs=1, validation=0.25)["before"]["loss"]
    with pytest.raises(whaam.Error, match="share of ready batches"):
        trainer.fit([{"x": X, "labels": CLASSES}], validation=0.25)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, {"best": "f1"}, "best needs validation"),
        ({}, {"best": "r2", "validation": 0.5}, "metrics are loss, accuracy, f1"),
        ({}, {"max_steps": 0}, "max_steps must be at least 1"),
        ({}, {"class_weight": "even"}, "expected balanced"),
        ({}, {"class_weight": "balanced", "loss": "mse"}, "needs a loss on the classes"),
        ({}, {"sample_weight": "cost"}, "no column 'cost'"),
        ({"cost": [1, -2] * 20}, {"sample_weight": "cost"}, "line 3: the weight -2 in 'cost'"),
        ({"cost": [1, ""] * 20}, {"sample_weight": "cost"}, "line 3, column 'cost'"),
        ({"cost": [0] * 40}, {"sample_weight": "cost"}, "all weights in 'cost' are 0"),
        ({}, {"log": "log.txt"}, "a .csv or .jsonl file, or a folder"),
        ({}, {"log": "data.csv"}, "would overwrite an input"),
        ({}, {"log": "out.onnx"}, "writes something else"),
        ({"label": None, "kind": CLASSES}, {}, "found a, b, c, d, kind. Name .* with --label"),
        ({"b": ["so good"] * 40}, {}, "If 'b' is to feed .* --tokenizer; if not, .* --columns"),
    ],
)
def test_a_mistake_is_named_with_its_cure(columns, options, message, train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = {name: cells for name, cells in (TABLE | columns).items() if cells is not None}
    data = write_table(tmp_path / "data.csv", table, *table.values())
    with pytest.raises(whaam.Error, match=message):
        train(data=data, **options)
    assert list(tmp_path.iterdir()) == [data]
