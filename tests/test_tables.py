"""Tables as other tools write them give the right numbers, or a message that names the cause."""

import json

import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import call, make_model, result, write_table


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def identity(element_type="float", width=2):
    """The path of a model that gives back what it is fed."""
    shape = f"{element_type}[n, {width}]"
    onnx.save(make_model(f"({shape} x) => ({shape} y) {{ y = Identity(x) }}"), "model.onnx")
    return "model.onnx"


def write_column(path, values, element_type):
    if path.suffix == ".csv":
        write_table(path, ["x"], values)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps({"x": value}) + "\n" for value in values))
    else:
        pq.write_table(pa.table({"x": pa.array(values, element_type)}), path)
    return path


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize(
    ("element_type", "values"),
    [("int64", [2**53 + 1, -(2**63), 2**63 - 1, 7]), ("uint64", [2**64 - 1, 2**53 + 1, 0])],
)
def test_long_integers_are_exact(kind, element_type, values, tmp_path):
    data = write_column(tmp_path / f"data.{kind}", values, element_type)
    found = result("run", identity(element_type, 1), "--data", data)["y"]
    assert found == [[value] for value in values]


def test_an_integer_just_beyond_its_type_is_refused(tmp_path):
    data = write_column(tmp_path / "data.csv", [1, 2**63], None)
    message = call("run", identity("int64", 1), "--data", data, status=1).stderr
    assert "line 3" in message
    assert "9223372036854775808 is not a value of int64" in message
