"""Detection, against what Ultralytics and pycocotools gave for a tiny detector.

``bench/checks/test_picture_tasks.py`` does the same with Ultralytics' own exports.
"""

import ast
import json
import shutil

import numpy as np
import onnx
import pytest
import whaam
from helpers import call, make_model, normal, rows, run_in_onnxruntime, stored_weights
from PIL import Image
from resuming import assert_resumes_to_the_same_bits
from tiny_detector import ANCHORS, FOLDER, NAMES, detector, write_data

PLAIN_STEP = {
    "optimizer": "sgd",
    "lr": 1,
    "schedule": "constant",
    "warmup": 0,
    "clip_norm": 1e9,
    "epochs": 1,
}


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path / "data", 12)


@pytest.mark.parametrize(("layout", "file"), [("apart", "data.yaml"), ("together", "coco.json")])
def test_the_loss_and_its_gradients_are_those_of_ultralytics(layout, file, data, tmp_path):
    expected = dict(np.load(FOLDER / "gradients.npz"))
    model = detector(layout)
    result = whaam.train(model, data / file, out=tmp_path / "out.onnx", **PLAIN_STEP)
    assert result["steps"] == 1
    assert result["history"][0]["loss"] == pytest.approx(expected.pop("loss"), rel=1e-5)

    tuned = onnx.load(tmp_path / "out.onnx")
    for name, before in stored_weights(model).items():
        np.testing.assert_allclose(
            before - stored_weights(tuned)[name], expected.get(name, 0), atol=2e-5, rtol=1e-3
        )
    assert tuned.graph.node == model.graph.node
    assert tuned.graph.input == model.graph.input


def test_the_precision_is_that_of_pycocotools(tmp_path):
    data = write_data(tmp_path, 30, seed=1, has_crowds=True) / "coco.json"
    scores = whaam.evaluate(detector(), data)
    for name, expected in json.loads((FOLDER / "precision.json").read_text()).items():
        assert scores[name] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("flag_type", [float, str, bool])
def test_a_coco_file_that_went_through_pandas_gives_the_same_scores(flag_type, tmp_path):
    data = write_data(tmp_path, 30, seed=1, has_crowds=True) / "coco.json"
    expected = whaam.evaluate(detector(), data)
    coco = json.loads(data.read_text())
    for annotation in coco["annotations"]:
        for key in ["id", "image_id", "category_id"]:
            annotation[key] = float(annotation[key])
        annotation["iscrowd"] = flag_type(annotation["iscrowd"])
        annotation |= {"note": 'a "NaN" in C:\\', "area": np.nan}
    coco["images"][1] |= {"width": np.nan, "height": np.nan}
    data.write_text(json.dumps(coco))
    assert whaam.evaluate(detector(), data) == expected


def test_the_decoding_does_not_train_with_any_loss():
    fixed = {
        parameter.name for parameter in whaam.load(detector()).parameters if not parameter.trainable
    }
    assert fixed == {"kernel", "anchors", "strides", "two"}


@pytest.mark.parametrize("layout", ["apart", "together"])
def test_new_classes_get_a_head_and_known_ones_keep_their_weights(layout, tmp_path):
    names = ["blue", 'it\'s "new"', "red", "é", "5"]
    data = write_data(tmp_path / "data", 6, names=names) / "data.yaml"
    whaam.train(detector(layout), data, out=tmp_path / "out.onnx", epochs=1, lr=1e-12)
    tuned = onnx.load(tmp_path / "out.onnx")
    onnx.checker.check_model(tuned, full_check=True)
    metadata = {entry.key: entry.value for entry in tuned.metadata_props}
    assert ast.literal_eval(metadata["names"]) == dict(enumerate(names))
    assert metadata["imgsz"] == "[64, 64]"

    feed = {"images": normal(1, 3, 64, 64)}
    output = run_in_onnxruntime(tuned, feed)["output0"]
    assert output.shape == (1, 4 + len(names), ANCHORS)
    before = run_in_onnxruntime(detector(layout), feed)["output0"]
    np.testing.assert_allclose(
        output[:, [0, 1, 2, 3, 6, 4]], before[:, [0, 1, 2, 3, 4, 6]], atol=1e-4
    )


def test_boxes_come_back_in_the_pixels_of_a_single_picture(tmp_path):
    small = np.zeros((32, 64, 3), np.uint8)
    small[4:28, 20:44, 1] = 220
    canvas = np.pad(small, [(16, 16), (0, 0), (0, 0)], constant_values=114)
    [output] = run_in_onnxruntime(
        detector(), {"images": canvas.transpose(2, 0, 1)[None] / np.float32(255)}
    )["output0"]
    x, y, w, h, *scores = output[:, output[4:].max(0).argmax()]

    Image.fromarray(small.repeat(3, 0).repeat(3, 1)).save(tmp_path / "large.png")
    [found] = whaam.predict(detector(), tmp_path / "large.png")
    expected = 3 * np.clip(
        [x - w / 2, y - 16 - h / 2, x + w / 2, y - 16 + h / 2], 0, [64, 32, 64, 32]
    )
    np.testing.assert_allclose(found["boxes"][0], expected, atol=1e-2)
    assert found["scores"][0] == pytest.approx(max(scores), abs=1e-5)
    assert found["classes"][0] == NAMES[np.argmax(scores)] == "green"
    assert min(found["scores"]) > 0.25

    onnx.save(detector(), tmp_path / "model.onnx")
    [row] = rows("run", tmp_path / "model.onnx", "--data", tmp_path / "large.png")
    assert row["image"] == "large.png"
    assert json.loads(row["classes"]) == list(found["classes"])


def test_a_flip_mirrors_the_boxes_with_the_picture(tmp_path):
    def loss(name, x, **options):
        for part in ["images", "labels"]:
            (tmp_path / name / part).mkdir(parents=True, exist_ok=True)
        pixels = np.zeros((40, 64, 3), np.uint8)
        pixels[8:30, x - 12 : x + 12, 0] = 200
        Image.fromarray(pixels).save(tmp_path / name / "images" / "a.png")
        (tmp_path / name / "labels" / "a.txt").write_text(
            f"0 {x / 64} {19 / 40} {24 / 64} {22 / 40}"
        )
        (tmp_path / name / "data.yaml").write_text(f"train: images\nnames: {NAMES}")
        result = whaam.train(
            detector(), tmp_path / name, out=tmp_path / "out.onnx", lr=1e-12, **options
        )
        return {round(epoch["loss"], 3) for epoch in result["history"]}

    both = loss("left", 15, epochs=1) | loss("right", 49, epochs=1)
    assert len(both) == 2
    assert loss("left", 15, epochs=16, augment="flip") == both


def test_layouts_that_tools_write_give_the_same_scores(data, tmp_path):
    expected = whaam.evaluate(detector(), data / "data.yaml")
    shutil.copytree(data, data / "valid")
    roboflow = f"train: ../train/images\r\nval: ../valid/images\r\n\r\nnc: 3\r\nnames: {NAMES}\r\n"
    (data / "roboflow.yaml").write_bytes(roboflow.encode("utf-8-sig"))
    (data / "list.txt").write_text("".join(f"./images/{number:03}.png\n" for number in range(12)))
    (data / "listed.yml").write_text(
        "path: data # root\nval: [list.txt]\nnames:\n  2: blue\n  0: red\n  1: green\n"
    )

    coco = json.loads((data / "coco.json").read_text())
    for image in coco["images"]:
        image["file_name"] = image["file_name"].removeprefix("images/")
    shutil.copytree(data / "images", tmp_path / "val2017")
    (tmp_path / "annotations").mkdir()
    (tmp_path / "annotations" / "instances_val2017.json").write_text(json.dumps(coco))
    for path in [
        data,
        data / "roboflow.yaml",
        data / "listed.yml",
        tmp_path / "annotations" / "instances_val2017.json",
    ]:
        assert whaam.evaluate(detector(), path) == pytest.approx(expected, rel=1e-5)

    for labels in (data / "labels").iterdir():
        outlines = ""
        for label, x, y, w, h in (
            map(float, line.split()) for line in labels.read_text().splitlines()
        ):
            outlines += f"{label} {x - w / 2} {y - h / 2} {x + w / 2} {y} {x} {y + h / 2}\n"
        labels.write_text(outlines)
    assert whaam.evaluate(detector(), data / "data.yaml") == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 0.9 0.5 0.4 0.2", "the box reaches outside its picture"),
        ("0 32 20 10 10", "must be shares from 0 to 1"),
        ("0 0.5 0.5 -0.2 0.2", "negative"),
        ("3 0.5 0.5 0.2 0.2", "there is no class 3"),
        ("0 0,5 0,5 0,2 0,2", "'0,5' is not a number"),
        ("0 0.5 0.5 0.2 0.2 0.9", "found 6 numbers"),
    ],
)
def test_a_bad_box_is_named_before_training(line, message, data, tmp_path):
    (data / "labels" / "007.txt").write_text(f"1 0.5 0.5 0.2 0.2\n{line}\n")
    with pytest.raises(whaam.Error, match=rf"007\.txt', line 2: .*{message}"):
        whaam.train(detector(), data / "data.yaml", out=tmp_path / "out.onnx")
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("annotations", {"bbox": [60, 0, 20, 10]}, "with the id 1 reaches outside its picture"),
        ("annotations", {"bbox": [np.nan, 0, 9, 9]}, "with the id 1 has a number that is NaN"),
        ("annotations", {"bbox": [0, 0, np.inf, 9]}, r"inf, 9.0\] .* NaN or infinite"),
        ("annotations", {"bbox": [0, 0, "wide", 9]}, 'a number in a box, but found "wide"'),
        ("annotations", {"image_id": np.nan}, "an id is null or NaN"),
        ("annotations", {"image_id": 1.5}, "as an id, but found 1.5"),
        ("annotations", {"image_id": 99}, "the image 99, which is not listed"),
        ("annotations", {"category_id": 2}, "the category 2, which is not listed"),
        ("images", {"width": 128}, r"000\.png' are for 128 x 64 pixels, but it is 64 x 64"),
        ("images", {"file_name": "gone.png"}, "cannot find its first picture, 'gone.png'"),
        ("categories", {"name": "violet"}, "the class 'violet', which the model does not have"),
    ],
)
def test_a_fault_in_cocos_json_is_named(part, change, message, data):
    coco = json.loads((data / "coco.json").read_text())
    coco[part][0] |= change
    (data / "coco.json").write_text(json.dumps(coco))
    with pytest.raises(whaam.Error, match=message):
        whaam.evaluate(detector(), data / "coco.json")


def test_missing_partners_are_named_and_the_report_shows_boxes(data, tmp_path):
    (data / "labels" / "003.txt").rename(data / "labels" / "stray.txt")
    onnx.save(detector(), tmp_path / "model.onnx")
    options = ["--out", tmp_path / "out.onnx", "--epochs", 1, "--report", tmp_path / "report.html"]
    said = call("train", tmp_path / "model.onnx", "--data", data / "data.yaml", *options).stderr
    assert f"no file of labels for '{data}/images/003.png'" in said
    assert f"no picture for '{data}/labels/stray.txt'" in said
    page = (tmp_path / "report.html").read_text()
    assert "on the validation data" in page
    assert page.count("<img") == 2 * 8


@pytest.mark.parametrize(
    ("outputs", "metadata", "name"),
    [
        (
            "output0",
            {"description": "Ultralytics YOLO26n model trained on x", "task": "detect"},
            "YOLO26n",
        ),
        (
            "output0",
            {"description": "Ultralytics YOLO11n-pose model", "task": "pose"},
            "YOLO11n-pose, for the task 'pose'",
        ),
        ("pred_boxes", {}, "a DETR"),
    ],
)
def test_another_kind_of_detector_is_refused_by_name(outputs, metadata, name, data):
    model = make_model(
        f"(float[1, 3, 64, 64] x) => (float[1, 3, 64, 64] {outputs}) {{ {outputs} = Relu(x) }}"
    )
    onnx.helper.set_model_props(model, metadata)
    with pytest.raises(whaam.Error, match=f"YOLOv8 and YOLO11.* this is {name}"):
        whaam.evaluate(model, data / "data.yaml")


def test_a_run_resumes_to_the_same_bits(tmp_path):
    data = write_data(tmp_path / "data", 10, names=["a", "b", "c", "d"]) / "data.yaml"
    assert_resumes_to_the_same_bits(
        detector(), data, tmp_path, batch_size=4, augment=["flip", "crop"]
    )


def test_a_detector_that_a_trainer_fed_with_pictures_keeps_its_raw_outputs(data):
    steps = {"resize": {"exactly": [64, 64]}, "resample": 2, "crop": None, "rounds_margin": False}
    steps |= {"rescale": 1 / 255, "mean": [0], "std": [1]}
    model = detector()
    model.metadata_props.add(key="whaam.preprocess", value=json.dumps(steps))
    [row] = whaam.predict(model, data / "images" / "000.png")
    assert row["output0"].shape == (7, ANCHORS)


def test_keypoints_are_not_taken_for_outlines(data):
    (data / "pose.yaml").write_text((data / "data.yaml").read_text() + "\nkpt_shape: [12, 2]\n")
    with pytest.raises(whaam.Error, match="keypoints"):
        whaam.evaluate(detector(), data / "pose.yaml")
