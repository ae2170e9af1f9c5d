"""Formats of tables, and images."""

import datetime
import json

import numpy as np
import onnx
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import call, linear, make_model, normal, result, rows, write_table
from PIL import ExifTags, Image

X = normal(12, 4).astype(float).round(3)
COLUMNS = dict(zip("abcd", X.T.tolist(), strict=True)) | {"label": ["x", "y", "z"] * 4}


def write_workbook(path, columns):
    book = openpyxl.Workbook()
    book.create_sheet("Notes").append(["ignored"])
    for row in [["Measurements"], [], list(columns), *zip(*columns.values(), strict=True)]:
        book.active.append(row)
    book.save(path)


def write_parquet(path, columns):
    pq.write_table(pa.table(columns), path, row_group_size=5)


def write_zstd_parquet(path, columns):
    pq.write_table(pa.table(columns), path, compression="zstd")


def write_csv(path, columns):
    write_table(path, columns, *columns.values())


def write_lines(path, columns):
    """JSON Lines, with a byte order mark, Windows line ends and blank lines."""
    lines = []
    for row in zip(*columns.values(), strict=True):
        record = dict(zip(columns, row, strict=True))
        lines.append(json.dumps(record))
    path.write_text("\r\n\r\n".join(lines), encoding="utf-8-sig")


WRITERS = {
    "xlsx": write_workbook,
    "jsonl": write_lines,
    "parquet": write_parquet,
    "zstd.parquet": write_zstd_parquet,
    "csv": write_csv,
}


@pytest.fixture
def evaluate(tmp_path):
    onnx.save(linear(), tmp_path / "model.onnx")

    def evaluate(kind, columns, status=0):
        data = tmp_path / f"data.{kind}"
        WRITERS[kind](data, columns)
        return call("eval", tmp_path / "model.onnx", "--data", data, "--json", status=status)

    return evaluate


@pytest.mark.parametrize("kind", WRITERS)
def test_each_format_gives_the_same_result(evaluate, kind):
    expected = evaluate("csv", COLUMNS).stdout
    assert evaluate(kind, COLUMNS).stdout == expected
    if kind != "xlsx":
        as_lists = {"features": X.tolist(), "label": COLUMNS["label"]}
        assert evaluate(kind, as_lists).stdout == expected


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        ("xlsx", None, "data.xlsx: row 6, column 'b': the cell is empty"),
        (
            "xlsx",
            datetime.date(2024, 3, 1),
            "row 6, column 'b': expected a finite number, found '2024-03-01",
        ),
        ("xlsx", "#DIV/0!", "found '#DIV/0!'"),
        ("jsonl", None, "data.jsonl: record 3, column 'b': the cell is empty"),
        ("parquet", None, "data.parquet: row 3, column 'b': the cell is empty"),
        ("parquet", float("nan"), "found 'NaN'"),
    ],
)
def test_a_bad_cell_is_named(evaluate, kind, value, message):
    column = [1.0, 2.0, value] + [0.0] * 9
    assert message in evaluate(kind, COLUMNS | {"b": column}, status=1).stderr


@pytest.mark.parametrize("kind", ["xlsx", "parquet", "jsonl"])
def test_a_truncated_file_is_refused(evaluate, kind, tmp_path):
    evaluate(kind, COLUMNS)
    path = tmp_path / f"data.{kind}"
    path.write_bytes(path.read_bytes()[:-20])
    assert "panic" not in call("eval", tmp_path / "model.onnx", "--data", path, status=1).stderr


@pytest.mark.parametrize(
    ("labels", "classes", "width"),
    [([-1, 1], ["-1", "1"], 2), ([1, 2], None, 3), ([0.5, 2], None, 1)],
)
def test_a_new_head_follows_the_labels(labels, classes, width, tmp_path):
    onnx.save(linear(), tmp_path / "model.onnx")
    data = write_table(tmp_path / "data.csv", [*"abcd", "label"], *X.T, np.array(labels * 6, float))
    out = tmp_path / "out.onnx"
    options = ["--head", "auto", "--validation", data, "--epochs", 1]
    call("train", tmp_path / "model.onnx", "--data", data, "--out", out, *options)
    described = result("inspect", out)
    assert described["classes"] == classes
    assert described["outputs"][0]["shape"] == ["n", width]


def test_both_forms_of_an_accent_are_one_class(evaluate):
    labels = ["x", "y", "z\u00e9", "x", "y", "ze\u0301"] * 2
    found = json.loads(evaluate("csv", COLUMNS | {"label": labels}).stdout)
    expected = json.loads(evaluate("csv", COLUMNS).stdout)
    expected["classes"]["z\u00e9"] = expected["classes"].pop("z")
    assert found == expected


def test_an_archive_too_large_for_memory_is_read_by_rows(tmp_path):
    graph = "(float[n, 2048] x) => (float[n, 1] y) { y = ReduceMax<axes=[1]>(x) }"
    onnx.save(make_model(graph, 13), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=normal(600, 2048).astype(">f4"))
    found = result("run", tmp_path / "model.onnx", "--data", tmp_path / "data.npz")["y"]
    np.testing.assert_allclose(np.ravel(found), normal(600, 2048).max(1))


MEAN = [0.4, 0.5, 0.6]
STD = [0.2, 0.3, 0.4]
STATISTICS = {"image_mean": MEAN, "image_std": STD}


def save_sideways(picture, path, **options):
    """Stores the picture as a camera on its side does: turned, with a tag that says so."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    picture.transpose(Image.ROTATE_90).save(path, exif=exif, **options)


@pytest.mark.parametrize(
    ("config", "resized", "resample"),
    [
        ({"size": 16} | STATISTICS, (16, 16), Image.BILINEAR),
        (
            {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}, "resample": 3}
            | STATISTICS,
            (30, 20),
            Image.BICUBIC,
        ),
        ({"size": 16, "crop_pct": 0.8, "resample": 3} | STATISTICS, (30, 20), Image.BICUBIC),
        (
            {
                "pretrained_cfg": {
                    "input_size": [3, 16, 16],
                    "crop_pct": 0.84,
                    "interpolation": "bilinear",
                    "mean": MEAN,
                    "std": STD,
                }
            },
            (28, 19),
            Image.BILINEAR,
        ),
    ],
)
@pytest.mark.parametrize("shape", ["n, 3, h, w", "n, 16, 16, 3"])
def test_preprocessing_matches_pillow(config, resized, resample, shape, tmp_path):
    picture = Image.fromarray(np.random.default_rng(0).integers(40, 200, (40, 60, 3), np.uint8))
    save_sideways(picture, tmp_path / "turned.png")
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = make_model(f"(float[{shape}] x) => (float[{shape}] y) {{ y = Identity(x) }}")
    onnx.save(model, tmp_path / "model.onnx")
    table = write_table(tmp_path / "data.csv", ["file"], ["turned.png"])
    outputs = result("run", tmp_path / "model.onnx", "--data", table, "--preprocess", tmp_path)
    found = np.array(outputs["y"][0])
    if shape == "n, 3, h, w":
        found = found.transpose(1, 2, 0)

    # timm rounds the offset of a centre crop, and Transformers truncates it.
    to_pixel = round if "pretrained_cfg" in config else int
    width, height = resized
    left = to_pixel((width - 16) / 2)
    top = to_pixel((height - 16) / 2)
    expected = np.array(picture.resize(resized, resample))[top : top + 16, left : left + 16]
    np.testing.assert_allclose((found * STD + MEAN) * 255, expected, atol=1.01)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
def test_a_photo_is_turned_upright(suffix, tmp_path):
    upright = np.zeros((16, 32, 3), np.uint8)
    upright[:, :16] = 200
    save_sideways(Image.fromarray(upright), tmp_path / f"photo.{suffix}", lossless=True)
    config = dict.fromkeys(["do_resize", "do_rescale", "do_normalize"], False)
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = make_model("(float[n, 3, h, w] x) => (float[n, 3, h, w] y) { y = Identity(x) }")
    onnx.save(model, tmp_path / "model.onnx")
    table = write_table(tmp_path / "data.csv", ["file"], [f"photo.{suffix}"])
    found = result("run", tmp_path / "model.onnx", "--data", table, "--preprocess", tmp_path)["y"]
    np.testing.assert_allclose(found[0], upright.transpose(2, 0, 1), atol=2)


def write_picture_folder(folder):
    """Eight bright pictures of class 10 and eight dark ones of class 9, among stray files."""
    rng = np.random.default_rng(0)
    formats = [("L", "png"), ("RGBA", "png"), ("RGB", "JPG"), ("P", "bmp")] * 2
    for name, level in {"10": 200, "9": 40}.items():
        (folder / name / "more").mkdir(parents=True)
        for index, (mode, suffix) in enumerate(formats):
            pixels = rng.integers(level, level + 40, (9 + index, 12, 3), np.uint8)
            parent = folder / name / "more" if index % 2 else folder / name
            Image.fromarray(pixels).convert(mode).save(parent / f"{index}.{suffix}")
    for stray in ("9/Thumbs.db", "9/._0.png"):
        (folder / stray).write_text("no image")


def test_a_folder_of_images_trains_a_new_head(tmp_path):
    folder = tmp_path / "pictures"
    write_picture_folder(folder)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": 8} | STATISTICS))
    graph = "(float[n, 3, 8, 8] x) => (float[n, 4, 6, 6] y) { y = Conv(x, w) }"
    onnx.save(make_model(graph, w=normal(4, 3, 3, 3) / 5), tmp_path / "model.onnx")
    out = tmp_path / "out.onnx"
    command = ["train", tmp_path / "model.onnx", "--data", folder, "--out", out]
    command += ["--head", "auto", "--lr", 0.03, "--epochs", 15]
    assert "images need preprocess" in call(*command, status=1).stderr
    command += ["--preprocess", tmp_path]
    plain_loss = result(*command)["loss"]
    augmented_loss = result(*command, "--augment", "flip,crop")["loss"]
    assert augmented_loss != plain_loss
    assert result(*command, "--augment", "flip,crop")["loss"] == augmented_loss
    written = rows("run", out, "--data", folder)
    classes = ["10"] * 8 + ["9"] * 8
    assert [row["class"] for row in written] == classes
    assert [row["file"].split("/")[0] for row in written] == classes
    assert result("inspect", out)["classes"] == ["9", "10"]
    (folder / "9" / "0.png").write_bytes((folder / "9" / "0.png").read_bytes()[:60])
    assert "image '9/0.png': cannot read" in call(*command, status=1).stderr
