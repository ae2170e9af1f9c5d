"""Tables for scikit-learn's pipelines: inputs named after columns, strings, and missing values."""

import json
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import polars as pl
import pytest
import whaam
from helpers import call, make_model, normal, result
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler

pytestmark = pytest.mark.filterwarnings("ignore")

X = normal(12, 3)
Y = X @ np.float32([1, -2, 3])
WITH_GAPS = X.copy()
WITH_GAPS[[1, 4], 0] = np.nan
WITH_GAPS[[4, 7], 2] = np.nan


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def predicted(model, data, **options):
    return [row["variable"].item() for row in whaam.predict(model, data, **options)]


def as_every_table(frame):
    """The frame itself, and as each tool would save it."""
    frame.to_csv("pandas.csv", index=False)
    frame.to_csv("r.csv", index=False, na_rep="NA")
    frame.to_excel("data.xlsx", index=False, na_rep="#N/A")
    frame.to_json("pandas.jsonl", orient="records", lines=True)
    Path("python.json").write_text(json.dumps(frame.to_dict("records")))
    frame.to_parquet("data.parquet")
    files = ["pandas.csv", "r.csv", "data.xlsx", "pandas.jsonl", "python.json", "data.parquet"]
    return [*files, frame, frame.to_dict("records"), pl.from_pandas(frame)]


def test_numbers_and_strings_that_are_missing_reach_their_imputers():
    frame = pd.DataFrame(
        {
            "Size (cm)": WITH_GAPS[:, 0],
            "rooms": np.arange(12),
            "town": ["Ely", None, "Rye", "Ely"] * 3,
            "unused": WITH_GAPS[:, 2],
        }
    )
    # The last example has nothing but its rooms.
    frame.loc[11, ["Size (cm)", "town"]] = None
    towns = make_pipeline(
        SimpleImputer(missing_values="", strategy="most_frequent"), OneHotEncoder()
    )
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), ["Size (cm)", "rooms"]),
        (towns, ["town"]),
    )
    filled = frame.fillna({"town": ""})
    pipeline = make_pipeline(columns, Ridge()).fit(filled, Y)
    model = to_onnx(pipeline, filled)
    for data in as_every_table(frame):
        np.testing.assert_allclose(predicted(model, data), pipeline.predict(filled), atol=1e-4)


@pytest.mark.parametrize(
    "steps",
    [
        [SimpleImputer(), Ridge()],
        [StandardScaler(), SimpleImputer(strategy="median"), Ridge()],
        [MinMaxScaler(), SimpleImputer(), Ridge()],
        [HistGradientBoostingRegressor(max_iter=3, min_samples_leaf=1)],
    ],
    ids=str,
)
def test_a_row_with_nothing_in_it_is_an_example_too(steps):
    features = WITH_GAPS.copy()
    features[5] = np.nan
    pipeline = make_pipeline(*steps).fit(features, Y)
    model = to_onnx(pipeline, X)
    for data in [*as_every_table(pd.DataFrame(features, columns=[*"abc"])), {"X": features}]:
        np.testing.assert_allclose(predicted(model, data), pipeline.predict(features), atol=1e-4)


def test_an_empty_cell_becomes_the_imputers_own_marker():
    marked = np.nan_to_num(WITH_GAPS, nan=-999)
    pipeline = make_pipeline(SimpleImputer(missing_values=-999.0), Ridge()).fit(marked, Y)
    found = predicted(to_onnx(pipeline, X), pd.DataFrame(WITH_GAPS))
    np.testing.assert_allclose(found, pipeline.predict(marked), atol=1e-4)


def test_a_gap_in_a_column_that_is_not_imputed_is_refused():
    columns = make_column_transformer((SimpleImputer(), [2]), (StandardScaler(), [1, 0]))
    pipeline = make_pipeline(columns, Ridge()).fit(X, Y)
    model = to_onnx(pipeline, X)
    with pytest.raises(whaam.Error, match=r"record 2, column '0'.*but not in this column"):
        whaam.predict(model, pd.DataFrame(WITH_GAPS))
    with pytest.raises(whaam.Error, match="example 1: in 'X', the value NaN"):
        whaam.predict(model, {"X": WITH_GAPS})
    found = predicted(model, pd.DataFrame(WITH_GAPS[7:]))
    np.testing.assert_allclose(found, pipeline.predict(WITH_GAPS[7:]), atol=1e-4)


def test_a_pipeline_is_evaluated_and_trained_on_a_table_with_gaps():
    labels = (Y > 0).astype(np.int64)
    pipeline = make_pipeline(SimpleImputer(), LogisticRegression()).fit(WITH_GAPS, labels)
    model = to_onnx(pipeline, X)
    frame = pd.DataFrame(WITH_GAPS).assign(label=labels)
    before = whaam.evaluate(model, frame)
    assert before["accuracy"] == pytest.approx(pipeline.score(WITH_GAPS, labels))
    assert whaam.train(model, frame, out="out.onnx", epochs=5, lr=0.05)["loss"] < before["loss"]


def test_strings_are_spelled_as_the_encoder_knows_them():
    words = np.array([[" Private", "NA"], [" State", "EU"], [" State", "NA"]], object)
    imputer = SimpleImputer(missing_values="?", strategy="most_frequent")
    pipeline = make_pipeline(imputer, OneHotEncoder(handle_unknown="ignore"), Ridge()).fit(
        words, Y[:3]
    )
    model = to_onnx(pipeline, initial_types=[("X", StringTensorType([None, 2]))])
    Path("data.csv").write_text("work,region\n Private,NA\n, EU\nNA,\n")
    expected = pipeline.predict(np.array([[" Private", "NA"], ["?", "EU"], ["?", "?"]], object))
    np.testing.assert_allclose(predicted(model, "data.csv"), expected, atol=1e-4)


def difference(**metadata):
    model = make_model(
        "(float[n, 1] a, float[n, 1] b) => (float[n, 1] variable) { variable = Sub(a, b) }"
    )
    onnx.helper.set_model_props(model, metadata)
    return model


@pytest.mark.parametrize(
    ("columns", "expected"),
    [(["b", "a"], 9), (["B", "c"], 99), (["c", "A"], -90), (["d", "c"], 900), (["b", "b"], 0)],
)
def test_a_column_feeds_the_input_that_has_its_name(columns, expected):
    table = {"b": [1], "a": [10], "c": [100], "d": [1000]}
    assert predicted(difference(), table, columns=columns) == [expected]


def test_a_model_keeps_the_order_of_columns_that_it_was_trained_with():
    model = difference(**{"whaam.columns": json.dumps(["b", "a"])})
    for options in ({}, {"columns": ["b", "a"]}):
        assert predicted(model, {"a": [10], "b": [1]}, **options) == [-9]


def test_training_records_the_columns_in_the_order_of_the_inputs():
    graph = """(float[n, 2] pair, float[n, 1] size) => (float[n, 1] y) {
        x = Concat<axis=1>(pair, size)
        y = MatMul(x, w)
    }"""
    onnx.save(make_model(graph, w=np.float32([[1], [-2], [3]])), "model.onnx")
    pd.DataFrame(X, columns=["p", "q", "size"]).assign(label=Y).to_csv("data.csv", index=False)
    options = ["--data", "data.csv", "--columns", "size,p,q", "--lr", 0, "--epochs", 1]
    assert (
        "in the order p, q, size"
        in call("train", "model.onnx", *options, "--out", "out.onnx").stderr
    )
    assert result("eval", "out.onnx", "--data", "data.csv")["loss"] < 1e-10
