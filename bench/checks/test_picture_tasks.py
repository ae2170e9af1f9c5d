"""Segmentation, image-to-image and detection, against PyTorch, Ultralytics and pycocotools."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
import torch
import whaam

from bench.checks import test_guides
from bench.tasks import detection, pictures
from bench.tasks.race import SCALE, run_recipe, run_whaam, scaled
from examples.shapes import draw, networks

OLD_CLASSES = ["square", "triangle", "disc", "diamond"]
NEW_CLASSES = ["hourglass", "arch", "tee"]

onnxruntime.disable_telemetry_events()


def in_onnxruntime(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda pixels: session.run(None, {session.get_inputs()[0].name: pixels})[0]


def in_pytorch(module, weights):
    module.load_state_dict(torch.load(weights))
    module.eval().requires_grad_(False)

    def run(pixels):
        output = module(torch.from_numpy(pixels))
        return (output[0] if isinstance(output, tuple) else output).numpy()

    return run


def train(model, data, out):
    """With no tuning options, unless the check is scaled down, which would only add epochs."""
    shortened = ["--epochs", 10] if SCALE < 1 else []
    return run_whaam("train", model, "--data", data, "--out", out, *shortened)


def like(ours, data, out):
    """The options with which PyTorch follows the run ``ours``."""
    return [
        "--data",
        data,
        "--validation",
        data,
        "--out",
        out,
        "--epochs",
        ours.printed["epochs"],
        "--batch-size",
        16,
    ]


def describe(metric, score, ours, peer_score, peer):
    speed = f"{peer.seconds / ours.seconds:.2f} times as fast"
    return f"{metric} {score:.4f} in {ours}; PyTorch {peer_score:.4f} in {peer}; {speed}"


def write_pairs(name, folder, count, seed):
    if name == "unet":
        draw.write_masks(folder, count, 64, ["square", "triangle"], seed)
    else:
        draw.write_noisy(folder, count, 64, seed)
    return folder


@pytest.mark.parametrize(
    ("name", "metric", "judge", "margin"),
    [("unet", "iou", pictures.mean_iou, 0.02), ("denoiser", "psnr", pictures.mean_psnr, 0.5)],
)
def test_a_dense_model_learns_as_well_as_in_pytorch(name, metric, judge, margin, tmp_path, show):
    data = write_pairs(name, tmp_path / "train", scaled(2048), seed=0)
    held_out = write_pairs(name, tmp_path / "held out", 192, seed=1)
    networks.export(name, tmp_path / "model.onnx")
    ours = train(tmp_path / "model.onnx", data, tmp_path / "tuned.onnx")
    peer = run_recipe("pictures", *like(ours, data, tmp_path / "peer.pt"), "--lr", 1e-3)

    score = judge(in_onnxruntime(tmp_path / "tuned.onnx"), held_out)
    peer_score = judge(in_pytorch(networks.fresh(name), tmp_path / "peer.pt"), held_out)
    show(describe(metric, score, ours, peer_score, peer))
    assert whaam.evaluate(tmp_path / "tuned.onnx", held_out)[metric] == pytest.approx(
        score, abs=1e-3
    )
    assert score > peer_score - margin


def test_a_detector_learns_as_well_as_in_pytorch_and_ultralytics_runs_it(tmp_path, show):
    draw.write_boxes(tmp_path, {"train": scaled(1024), "val": 192}, 64, NEW_CLASSES, seed=1)
    data = tmp_path / "train.json"
    tuned = tmp_path / "tuned.onnx"
    ours = train(detection.export(tmp_path), data, tuned)
    rates = ["--lr", 2e-4, "--head-lr", 2e-3, "--clip-norm", 10]
    peer = run_recipe("detection", *like(ours, data, tmp_path / "peer.pt"), *rates)

    scores = detection.coco_map(in_onnxruntime(tuned), tmp_path / "val.json")
    peer_network = in_pytorch(detection.network(len(NEW_CLASSES)), tmp_path / "peer.pt")
    peer_scores = detection.coco_map(peer_network, tmp_path / "val.json")
    show(describe("map50", scores["map50"], ours, peer_scores["map50"], peer))
    show(f"map {scores['map']:.4f}; PyTorch {peer_scores['map']:.4f}")
    assert peer_scores["map50"] > 0.5
    evaluated = whaam.evaluate(tuned, tmp_path / "data.yaml")
    for name, score in scores.items():
        assert score > peer_scores[name] - 0.02
        assert evaluated[name] == pytest.approx(score, abs=1e-3)

    yolo = detection.import_ultralytics().YOLO(tuned)
    for picture in sorted((tmp_path / "images" / "val").iterdir())[:6]:
        [expected] = yolo.predict(picture)
        [found] = whaam.predict(tuned, picture)
        assert list(found["classes"]) == [
            expected.names[int(label)] for label in expected.boxes.cls
        ]
        np.testing.assert_allclose(found["boxes"], expected.boxes.xyxy, atol=0.01)
        np.testing.assert_allclose(found["scores"], expected.boxes.conf, atol=1e-4)


@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])
def test_the_detection_loss_and_its_gradients_are_those_of_ultralytics(dynamic, tmp_path, show):
    # The shapes are new to the model, and are called as its own, so it has much to learn.
    draw.write_boxes(tmp_path, {"train": 16}, 64, NEW_CLASSES, seed=2)
    (tmp_path / "data.yaml").write_text(f"train: images/train\nnames: {json.dumps(OLD_CLASSES)}")
    model = detection.export(tmp_path, dynamic=dynamic)
    options = {"epochs": 1, "lr": 1e-9, "clip_norm": 1e9, "checkpoint": tmp_path / "run"}
    result = whaam.train(model, tmp_path / "data.yaml", out=tmp_path / "tuned.onnx", **options)

    network = detection.network()
    batch = detection.batch_of(sorted((tmp_path / "images" / "train").iterdir()))
    loss = network.loss(batch)[0].sum() / 16
    loss.backward()
    assert result["history"][0]["loss"] == pytest.approx(loss.item(), rel=1e-4)

    state = safetensors.numpy.load_file(tmp_path / "run" / "checkpoint.safetensors")
    gradients = {name: weight.grad for name, weight in network.named_parameters()}
    gradients = {name: gradient for name, gradient in gradients.items() if gradient is not None}
    assert sum(name.startswith("state/first_moment/") for name in state) == len(gradients)
    errors = []
    for name, expected in gradients.items():
        # After one step, Adam's first moment is a tenth of the gradient.
        found = 10 * state[f"state/first_moment/{name}"]
        errors.append(np.linalg.norm(found - expected.numpy()) / max(expected.norm().item(), 1e-30))
    show(
        f"loss {loss.item():.5f}; the worst of {len(errors)} gradients is off by {max(errors):.1e}"
    )
    assert max(errors) < 1e-3


@pytest.mark.parametrize(
    ("config", "name"), [("yolov8n", None), ("yolo26n", "YOLO26n"), ("yolo11n-seg", "segment")]
)
def test_other_exports_of_ultralytics_train_or_are_refused_by_name(
    config, name, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    draw.write_boxes(tmp_path, {"train": 4}, 64, NEW_CLASSES, seed=2)
    ultralytics = detection.import_ultralytics()
    model = ultralytics.YOLO(f"{config}.yaml").export(format="onnx", imgsz=64)
    if name:
        with pytest.raises(whaam.Error, match=name):
            whaam.train(model, "data.yaml", out="tuned.onnx")
    else:
        whaam.train(model, "data.yaml", out="tuned.onnx", epochs=1)
        [result] = ultralytics.YOLO("tuned.onnx").predict("images/train/00000.png")
        assert list(result.names.values()) == NEW_CLASSES


@pytest.mark.parametrize("name", ["unet", "denoiser", "detector"])
def test_ten_times_the_pictures_take_no_more_memory(name, tmp_path, show):
    peaks = []
    for count in [scaled(1024), 10 * scaled(1024)]:
        folder = tmp_path / str(count)
        if name == "detector":
            draw.write_boxes(folder, {"train": count, "val": 16}, 64, NEW_CLASSES, seed=0)
            model = detection.export(tmp_path)
            validation = folder / "data.yaml"
        else:
            write_pairs(name, folder, count, seed=0)
            model = tmp_path / "model.onnx"
            networks.export(name, model)
            validation = write_pairs(name, tmp_path / f"held out {count}", 16, seed=1)
        options = ["--validation", validation, "--max-steps", 8, "--out", tmp_path / "out.onnx"]
        peaks.append(run_whaam("train", model, "--data", folder, *options).peak_mb)
    show(f"{peaks[0]:.0f} MB, and {peaks[1]:.0f} MB for ten times the pictures")
    assert peaks[1] < 1.1 * peaks[0]


@pytest.mark.parametrize("guide", ["segmentation", "image-to-image", "detection"])
def test_the_guide_runs(guide, tmp_path):
    if guide == "detection":
        # This also sets the environment under which the guide's Ultralytics contacts nothing.
        detection.import_ultralytics()
        shutil.copy(detection.pretrained(), tmp_path)
    test_guides.test_the_guide_runs(guide, tmp_path)
    assert (tmp_path / "report.html").exists()
