"""Tables as other tools write them give the right numbers, or a message that names the cause."""

import decimal
import json
import zipfile
from pathlib import Path

import datasets
import numpy as np
import onnx
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import whaam
from helpers import call, make_model, normal, result, write_table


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


def outputs(data, *options, element_type="float", width=2):
    return result("run", identity(element_type, width), "--data", data, *options)["y"]


def refusal(data, *options, element_type="float", width=2):
    return call("run", identity(element_type, width), "--data", data, *options, status=1).stderr


def write(name, text):
    Path(name).write_text(text)
    return name


def test_long_integers_are_exact_in_lists_decimals_and_frames():
    ids = [2**53 + 1, 2**62 + 1]
    decimals = pa.array([decimal.Decimal(value) for value in ids], pa.decimal128(20, 0))
    pq.write_table(pa.table({"a": decimals[:1], "b": decimals[1:]}), "decimals.parquet")
    pq.write_table(pa.table({"x": pa.ListArray.from_arrays([0, 2], decimals)}), "lists.parquet")
    for data in (
        "decimals.parquet",
        "lists.parquet",
        write("lists.csv", f'x\n"{ids}"'),
        write("points.csv", f"a,b\n{ids[0]}.0,{ids[1]}.00"),
        pd.DataFrame({"a": ids[:1], "b": ids[1:]}),
        pl.DataFrame({"x": [ids]}),
        [{"x": np.array(ids)}],
    ):
        assert whaam.predict(identity("int64"), data)[0]["y"].tolist() == ids


def test_a_large_float_keeps_its_value_as_an_integer():
    table = pa.table({"a": pa.array([2.0**30], pa.float32()), "b": [2.0**60]})
    pq.write_table(table, "data.parquet")
    assert outputs("data.parquet", element_type="int64") == [[2**30, 2**60]]


def test_a_workbook_needs_long_integers_as_text():
    pd.DataFrame({"x": [2**53 + 1]}).to_excel("numbers.xlsx", index=False)
    assert "store it as text" in refusal("numbers.xlsx", element_type="int64", width=1)
    assert outputs("numbers.xlsx", element_type="double", width=1) == [[2.0**53]]
    pd.DataFrame({"x": [str(2**53 + 1)]}).to_excel("texts.xlsx", index=False)
    assert outputs("texts.xlsx", element_type="int64", width=1) == [[2**53 + 1]]


def test_an_unused_column_does_not_turn_thousands_into_a_fraction():
    data = write("data.csv", 'price,rate,rooms\n"1,250",0.5,"2,3"\n980,0.25,4\n')
    assert "'1,250' is ambiguous" in refusal(data, "--columns", "price,rate")


FRAME = pd.DataFrame({"a": [1.5, -2.0, 0.25], "b": [True, False, True]}, index=[7, 3, 5])
FRAME_VALUES = [[1.5, 1], [-2, 0], [0.25, 1]]


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split"])
def test_the_json_that_pandas_writes_is_read(orient):
    FRAME.to_json("data.json", orient=orient)
    assert outputs("data.json") == FRAME_VALUES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FRAME.to_json(orient="values"), "record 1 is no object"),
        (FRAME.set_axis([*"pqr"]).to_json(), 'orient="records"'),
        ('{"a": 1, "b": 2}\n{"a": 1, "a": 3, "b": 2}', "the key 'a' has two values at line 2"),
        (json.dumps({"a": float("nan"), "b": 1}), "column 'a': the cell is empty"),
        (json.dumps({"a": float("-inf"), "b": 1}), "found '-Infinity'"),
    ],
)
def test_json_that_cannot_be_read_is_named(text, message):
    assert message in refusal(write("data.json", text))


def test_records_that_share_no_keys_are_refused_at_a_limit():
    records = "\n".join(json.dumps({str(key): 1}) for key in range(100_000))
    assert "limit of 10000" in refusal(write("data.jsonl", records))


def test_a_dict_of_columns_in_a_file_is_not_silently_one_example():
    data = write("data.json", json.dumps({"a": [1, 2], "b": [3, 4]}))
    assert "a single example" in call("run", identity(width="w"), "--data", data).stderr


def test_lists_are_read_as_pandas_writes_them_to_csv():
    matrix = np.array([[1.0, -2.5], [30.0, 4.0]])
    pd.DataFrame({"x": [matrix, matrix.ravel(), [True, 2.5, 3, 4]]}).to_csv("data.csv")
    assert outputs("data.csv", width=4) == [[1, -2.5, 30, 4], [1, -2.5, 30, 4], [1, 2.5, 3, 4]]


def test_the_columns_of_a_frame_that_was_an_array_are_no_example():
    pd.DataFrame(FRAME_VALUES).to_csv("data.csv")
    assert outputs("data.csv") == FRAME_VALUES


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
def test_a_time_is_no_number(unit):
    times = np.array(["2024-03-01"], f"datetime64[{unit}]")
    pd.DataFrame({"x": times}).to_parquet("data.parquet")
    for data in ("data.parquet", {"x": times}, pd.DataFrame({"x": times})):
        with pytest.raises(whaam.Error, match="found '2024-03-01"):
            whaam.predict(identity(width=1), data)


def test_parquet_has_decimals_and_categories():
    prices = [decimal.Decimal("1.250"), decimal.Decimal("-0.050")]
    pd.DataFrame({"a": prices, "b": pd.Categorical([30, 10])}).to_parquet("data.parquet")
    assert outputs("data.parquet", element_type="double") == [[1.25, 30], [-0.05, 10]]


def write_workbook(cells, **more_sheets):
    """The sheet with these cells comes last. The others are in the given states."""
    book = openpyxl.Workbook()
    for place, value in cells.items():
        book.active[place] = value
    for name, state in more_sheets.items():
        sheet = book.create_sheet(name, 0)
        sheet.sheet_state = state
        sheet["A1"] = " " if state == "visible" else "hidden"
    book.save("data.xlsx")
    return "data.xlsx"


def test_a_far_cell_in_a_workbook_costs_nothing():
    # The sheet's rectangle has 17 billion cells.
    data = write_workbook({"B2": "x", "B3": 1.5, "XFD1048576": " "})
    assert outputs(data, width=1) == [[1.5]]


def test_a_far_cell_in_an_opendocument_sheet_is_refused_at_a_limit():
    def write_sheet(gap):
        text = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
        rows = [text.format("x"), text.format("1.5")]
        sheet = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
        sheet += f'<table:table-row table:number-rows-repeated="{gap}"></table:table-row>'
        far = f'<table:table-cell table:number-columns-repeated="{gap}"/>{text.format(" ")}'
        sheet += f"<table:table-row>{far}</table:table-row>"
        with zipfile.ZipFile("data.ods", "w") as book:
            book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
            book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
            book.writestr("content.xml", f'<table:table table:name="S">{sheet}</table:table>')
        return "data.ods"

    assert outputs(write_sheet(100), width=1) == [[1.5]]
    assert "reaches row 9003 and column 9001, past the limit" in refusal(write_sheet(9000), width=1)


def test_hidden_and_blank_sheets_are_passed_over_with_a_warning():
    data = write_workbook({"A1": "x", "A2": 1.5}, Old="hidden", Blank="visible")
    done = call("run", identity(width=1), "--data", data)
    assert done.stdout == "x,y\n1.5,1.5\n"
    assert "only the sheet 'Sheet' is read, of 3" in done.stderr
    assert "only the sheet 'Sheet' is read" in refusal(data, "--columns", "absent")


def test_a_formula_without_a_result_is_no_empty_cell():
    data = write_workbook({"A1": "a", "B1": "b", "A2": 1, "B2": "=A2*2"})
    assert "row 2, column 'b': the formula '=A2*2' has no result" in refusal(data)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("Sales,\na,b,c\n1,2,3\n1,2,3", "line 2 is taken for the header"),
        ("a,,b,c\n1,9,2,3", "a column without a name is left out, though it has '9' in line 2"),
    ],
)
def test_what_is_left_out_is_named(text, warning):
    assert warning in call("run", identity(width=3), "--data", write("data.csv", text)).stderr


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (pd.DataFrame({"x": ["a", None, "b"]}).to_csv(index=False), "skipped.*first line 3"),
        (pl.DataFrame({"x": ["a", None, "b"]}).write_csv(), "skipped.*first line 3"),
        ("It never arrived here\nToo late\nBroken", "line 1 is taken for the header"),
    ],
)
def test_a_single_column_loses_no_example_in_silence(text, warning):
    with pytest.warns(UserWarning, match=warning):
        assert len(whaam.predict(identity("string", 1), write("data.csv", text))) == 2


def test_json_under_another_name_is_not_read_as_text():
    data = write("data.txt", '{"x": "a"}\n{"x": "b"}')
    assert "it looks like JSON" in refusal(data, element_type="string", width=1)


def test_series_with_different_indices_are_not_paired_by_position():
    with pytest.raises(whaam.Error, match="different indices"):
        whaam.predict(identity(), {"a": FRAME.a, "b": FRAME.b.sort_index()})


def test_a_wide_header_in_another_letter_case_is_read():
    # Comparing each name with every other would take hours.
    names = [f"feature {column}" for column in range(50_000)]
    model = onnx.load(identity(width=len(names)))
    onnx.helper.set_model_props(model, {"whaam.columns": json.dumps(names)})
    values = list(range(len(names)))
    header = [name.upper() for name in reversed(names)]
    write_table(Path("data.csv"), header, *([value] for value in reversed(values)))
    assert whaam.predict(model, "data.csv")[0]["y"].tolist() == values


def test_a_frames_index_does_not_feed_the_model():
    FRAME.to_csv("once.csv")
    pd.read_csv("once.csv").to_csv("twice.csv")
    pd.read_csv("twice.csv").to_csv("thrice.csv", index=False)
    FRAME.to_parquet("unnamed.parquet")
    FRAME.rename_axis("id").to_parquet("named.parquet")
    FRAME.to_json("table.json", orient="table")
    FRAME.to_excel("data.xlsx")
    data_set = datasets.Dataset.from_pandas(FRAME)
    data_set.to_json("datasets.jsonl")
    model = identity(width="any")
    for data in [*(path for path in Path().iterdir() if path.name != model), data_set]:
        assert [row["y"].tolist() for row in whaam.predict(model, data)] == FRAME_VALUES, data
    assert outputs("twice.csv", "--columns", "Unnamed: 0,a")[0] == [7, 1.5]


def test_taking_columns_by_position_is_printed_with_its_reason():
    printed = call("run", identity(), "--data", write("data.csv", "b,a\n1,2")).stderr
    assert "in the order b, a, as in the table, since the model records no names" in printed


def test_a_list_that_is_named_after_the_only_input_feeds_it_alone():
    data = write("data.jsonl", json.dumps({"id": 7, "x": [1, 2], "mask": [1, 1]}))
    assert outputs(data, width="any") == [[1, 2]]
    assert outputs(write("data.csv", "y,x\n1,2"), width="any") == [[1, 2]]


def test_nested_lists_are_not_reshaped_into_other_axes():
    data = write("data.jsonl", json.dumps({"x": [[1, 2], [3, 4], [5, 6]]}))
    assert "holds lists of shape [3, 2]" in refusal(data, width="2, 3")
    assert outputs(data, width=6) == [[1, 2, 3, 4, 5, 6]]


def test_a_record_of_nulls_is_not_skipped_in_silence():
    with pytest.warns(UserWarning, match="1 rows are skipped.*record 2"):
        assert len(whaam.predict(identity(width=1), {"x": [1.0, None, 3.0]})) == 2
    with pytest.raises(whaam.Error, match="the table is empty"):
        whaam.predict(identity(width=1), {"x": [None]})


def train_head(data):
    """What training a new head prints, and the export."""
    onnx.save(
        make_model("(float[n, 1] x) => (float[n, 2] y) { y = MatMul(x, w) }", w=normal(1, 2)),
        "model.onnx",
    )
    options = ["--head", "auto", "--epochs", 1, "--out", "out.onnx"]
    return call("train", "model.onnx", "--data", data, *options).stderr, whaam.load("out.onnx")


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
@pytest.mark.parametrize("first", [2**53, 2**63, 10**25])
def test_long_numbers_as_labels_stay_different_classes(kind, first):
    labels = [5, first, first + 1]
    write_table(Path("data.csv"), ["a", "label"], range(3), labels)
    write("data.jsonl", "\n".join(json.dumps({"a": 1, "label": label}) for label in labels))
    _, export = train_head(f"data.{kind}")
    assert sorted(export.classes) == sorted(map(str, labels))


@pytest.mark.parametrize(
    ("labels", "warning"),
    [
        (["cat", "NA", "dog"], "the label 'NA' in line 3 is taken for a class"),
        (["cat", "#REF!", "dog"], "the label '#REF!' in line 3 is taken for a class"),
        (["$1,200", "$980", "$75"], "labels such as '$1,200' are taken for names"),
        (["0,4", "3", "1,2"], "the commas in column 'label' are taken for decimal ones"),
    ],
)
def test_labels_that_may_mean_something_else_get_a_warning(labels, warning):
    printed, _ = train_head(write_table(Path("data.csv"), ["a", "label"], range(3), labels))
    assert warning in printed


def test_inputs_and_labels_settle_each_others_decimal_comma():
    for rows, loss in [("0,25;1,250", 1), ("1,250;0,25", 1)]:
        data = write("data.csv", f"a;label\n{rows}")
        assert result("eval", identity(width=1), "--data", data)["loss"] == pytest.approx(loss)


def test_a_workbook_warns_of_error_cells_only_where_they_are_read():
    data = write_workbook({"A1": "x", "B1": "note", "A2": "fine", "B2": "#NAME?"})
    command = ["run", identity("string", 1), "--data", data, "--columns"]
    assert "row 2 holds a formula's error" in call(*command, "note").stderr
    assert "formula" not in call(*command, "x").stderr


def reviews(labels, names=("pos", "neg")):
    """A data set that `identity` classifies rightly if its classes are neg and then pos."""
    scores = [[0.0, 1.0] if names[label] == "pos" else [1.0, 0.0] for label in labels]
    data_set = datasets.Dataset.from_dict({"x": scores, "label": labels})
    data_set = data_set.cast_column("label", datasets.ClassLabel(names=list(names)))
    data_set.to_parquet("data.parquet")
    return data_set


def test_a_class_label_is_matched_with_the_models_classes_by_name():
    model = onnx.load(identity())
    onnx.helper.set_model_props(model, {"whaam.classes": json.dumps(["NEG", "POS"])})
    for data in (reviews([0, 1, 0]), "data.parquet"):
        assert whaam.evaluate(model, data)["accuracy"] == 1
    assert whaam.evaluate(model, reviews([0, 1, 0], ("bad", "pos")))["accuracy"] == 1
    with pytest.raises(whaam.Error, match="record 2, column 'label': -1 is none of the data's"):
        whaam.evaluate(model, reviews([0, -1]))


@pytest.mark.parametrize("head", [None, "auto"])
def test_a_class_label_names_the_classes_and_changes_no_loss(head):
    graph = "(float[n, 2] x) => (float[n, 2] y) { y = MatMul(x, w) }"
    model = make_model(graph, w=normal(2, 2))
    data_set = reviews([0, 1, 0])
    options = {"out": "out.onnx", "epochs": 2, "head": head}
    expected = whaam.train(model, data_set.to_list(), **options)["loss"]
    for data in (data_set, "data.parquet"):
        assert whaam.train(model, data, **options)["loss"] == expected
        assert whaam.load("out.onnx").classes == ["pos", "neg"]


def test_a_second_column_of_labels_is_named():
    data = write("data.csv", "x,label,labels\n1,0.5,2")
    assert "not from 'labels'" in call("eval", identity(width=1), "--data", data).stderr
