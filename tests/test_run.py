"""What `run` writes, what reaches a terminal, and the inputs that are not read from the data."""

import csv
import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import whaam
from helpers import call, linear, make_model, normal, result, write_table

CLEAR_SCREEN = "\x1b[2J"
# The one-character form of an escape and a bracket, which JSON leaves as it is.
INTRODUCER = "\x9b"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = "(float[n, 2] x) => (float[n, 2] y, float[n, 2] z) { y = Identity(x) z = Neg(x) }"
    onnx.save(make_model(graph), "model.onnx")
    Path("data.csv").write_text("a,b\n1,2\n")


@pytest.mark.parametrize("name", ["x.png", "x.parquet", "x.json", "x.XLSX", "x.csv.gz", "x.npy"])
def test_an_ending_that_cannot_be_written_is_refused_before_the_data_is_read(name):
    message = call("run", "model.onnx", "--data", "absent.csv", "--out", name, status=1).stderr
    assert ".csv, .tsv or .npz" in message
    with pytest.raises(whaam.Error, match="predictions are written as") as refusal:
        whaam.predict("model.onnx", "data.csv", out=name)
    assert ("name a folder" in str(refusal.value)) == (name == "x.png")
    assert not Path(name).exists()


@pytest.mark.parametrize(
    ("name", "delimiter"),
    [("x.tsv", "\t")]
    + [(name, ",") for name in ["x.CSV", "x", "x.txt", "x.csv.part", "lr0.001", "tmp.k3ZpQ81xWc"]],
)
def test_the_ending_chooses_the_delimiter(name, delimiter):
    call("run", "model.onnx", "--data", "data.csv", "--out", name)
    row = Path(name).read_text().splitlines()[1]
    assert row.split(delimiter) == ["1", "2", "1.0", "2.0", "-1.0", "-2.0"]


@pytest.mark.parametrize("taken", [["y_0"], ["Y_1", "z"], ["y", "predicted_y_0"]])
def test_no_result_gets_a_name_that_the_table_has(taken):
    Path("data.csv").write_text(f"a,b,{','.join(taken)}\n1,2{',7' * len(taken)}\n")
    printed = call("run", "model.onnx", "--data", "data.csv", "--columns", "a,b").stdout
    header = printed.lower().splitlines()[0].split(",")
    assert len(set(header)) == len(header) == 6 + len(taken)


def test_results_do_not_repeat_one_another():
    graph = "(float[n, 2] x) => (float[n, 2] y, float[n, 1] y_0) { y = Neg(x) y_0 = MatMul(x, w) }"
    onnx.save(make_model(graph, w=normal(2, 1)), "model.onnx")
    printed = call("run", "model.onnx", "--data", "data.csv").stdout
    assert printed.splitlines()[0] == "a,b,y_0,y_1,predicted_y_0"


def on_a_terminal(*arguments):
    """All that the command shows."""
    pty = pytest.importorskip("pty")
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "whaam", *arguments]
    subprocess.run(command, stdout=terminal, stderr=terminal, check=True)
    shown = os.read(screen, 1 << 16).decode()
    os.close(terminal)
    os.close(screen)
    return shown


def test_control_codes_from_files_are_spelled_out(caplog):
    classes = [f"{CLEAR_SCREEN}cat", f"{INTRODUCER}dog"]
    header = [f"{CLEAR_SCREEN}a", *"bcd", "label"]
    write_table(Path("data.csv"), header, *normal(4, 2), classes)
    onnx.save(linear(2), "model.onnx")
    training = call("train", "model.onnx", "--data", "data.csv", "--out", "out.onnx", "--epochs", 1)
    described = call("inspect", "out.onnx", "--json").stdout
    assert json.loads(described)["classes"] == classes
    with caplog.at_level(logging.INFO, "whaam"):
        whaam.evaluate("out.onnx", "data.csv")
    with pytest.raises(whaam.Error) as refusal:
        whaam.evaluate("out.onnx", "data.csv", label="absent")
    for shown in (
        training.stderr,
        described,
        call("inspect", "out.onnx").stdout,
        call("eval", "out.onnx", "--data", "data.csv", "--label", "absent", status=1).stderr,
        on_a_terminal("run", "out.onnx", "--data", "data.csv"),
        caplog.text,
        str(refusal.value),
    ):
        assert "\\u001b[2J" in shown
        assert CLEAR_SCREEN not in shown
        assert INTRODUCER not in shown

    piped = call("run", "out.onnx", "--data", "data.csv").stdout
    assert [row["label"] for row in csv.DictReader(piped.split("\n"))] == classes


def test_data_cannot_contradict_a_switch_that_is_compiled_in():
    graph = """(float[n, 4] x, bool[1] flag) => (float[n, 3] y) {
        z = MatMul(x, w)
        minus = Neg(z)
        y = Where(flag, z, minus)
    }"""
    onnx.save(make_model(graph, w=normal(4, 3)), "model.onnx")
    np.savez("data.npz", x=normal(2, 4), flag=[True, True], labels=[0, 1])
    write_table(Path("data.csv"), [*"abcd", "flag", "label"], *normal(2, 4).T, [1, 1], [0, 1])
    np.savez("plain.npz", x=normal(2, 4), labels=[0, 1])
    expected = result("eval", "model.onnx", "--data", "plain.npz", "--set", "flag=true")
    classes = expected.pop("classes")
    for data in ("data.npz", "data.csv"):
        command = ["eval", "model.onnx", "--data", data, "--set"]
        assert "the data has another value" in call(*command, "flag=false", status=1).stderr
        found = result(*command, "flag=true")
        assert found.pop("classes") == classes
        assert found == pytest.approx(expected)


def test_a_fixed_value_is_exact_and_yields_to_the_data_with_a_warning():
    graph = "(int64[n, 1] x, int64[n, 1] offset) => (int64[n, 1] y) { y = Add(x, offset) }"
    onnx.save(make_model(graph), "model.onnx")
    command = ["run", "model.onnx", "--data", "data.csv", "--set", f"offset={2**53 + 1}"]
    Path("data.csv").write_text("x\n0\n")
    assert result(*command)["y"] == [[2**53 + 1]]
    Path("data.csv").write_text("x,offset\n1,2\n")
    done = call(*command, "--json")
    assert json.loads(done.stdout)["y"] == [[3]]
    assert "its values for 'offset' are used, and not the fixed one" in done.stderr


def test_inputs_that_are_made_up_are_named():
    graph = """(int64[n, t] input_ids, int64[n, t] position_ids) => (int64[n, t] y) {
        y = Add(input_ids, position_ids)
    }"""
    onnx.save(make_model(graph), "model.onnx")
    np.savez("data.npz", input_ids=[[5, 5]])
    done = call("run", "model.onnx", "--data", "data.npz", "--json")
    assert json.loads(done.stdout)["y"] == [[5, 6]]
    assert "the data lacks: 'position_ids' counted from 0" in done.stderr
