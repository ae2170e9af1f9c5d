"""Trains the tiny detector a little, and records what Ultralytics and pycocotools make of it."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from helpers import run_in_onnxruntime
from tiny_detector import FOLDER, SIDE, detector, write_data
from torch.nn.functional import conv2d

from bench.tasks.detection import coco_map, import_ultralytics, letterboxed

ultralytics = import_ultralytics()
torch.manual_seed(0)
shapes = {
    "stem": (8, 3, 4, 4),
    "down0": (12, 8, 3, 3),
    "down1": (12, 12, 3, 3),
    "down2": (12, 12, 3, 3),
}
for level in range(3):
    shapes |= {f"box{level}": (64, 12, 1, 1), f"class{level}": (3, 12, 1, 1)}
weights = {}
for name, shape in shapes.items():
    weights[f"{name}_w"] = (
        torch.nn.init.kaiming_normal_(torch.empty(shape)).mul(0.5).requires_grad_()
    )
    weights[f"{name}_b"] = torch.full(
        shape[:1], -3.0 if "class" in name else 0.0, requires_grad=True
    )

# Only the loss of this model is used, which is for the same strides and classes.
yolo = ultralytics.nn.tasks.DetectionModel("yolov8n.yaml", nc=3, verbose=False)
yolo.args = ultralytics.cfg.get_cfg()
criterion = yolo.init_criterion()


def layer(name, x, **options):
    return conv2d(x, weights[f"{name}_w"], weights[f"{name}_b"], **options)


def loss_of(batch):
    features = [layer("stem", batch["img"], stride=4).relu()]
    for level in range(3):
        features.append(layer(f"down{level}", features[-1], stride=2, padding=1).relu())
    predictions = {"feats": features[1:]}
    for key, name in [("boxes", "box"), ("scores", "class")]:
        predictions[key] = torch.cat(
            [layer(f"{name}{level}", features[level + 1]).flatten(2) for level in range(3)], 2
        )
    # Ultralytics multiplies its loss by the size of the batch.
    return criterion(predictions, batch)[0].sum() / len(batch["img"])


def batch_in(folder):
    coco = json.loads((folder / "coco.json").read_text())
    rows = []
    for annotation in coco["annotations"]:
        image = coco["images"][annotation["image_id"]]
        x, y, w, h = annotation["bbox"]
        centre = [
            x + w / 2 + (SIDE - image["width"]) // 2,
            y + h / 2 + (SIDE - image["height"]) // 2,
        ]
        rows.append(
            [image["id"], annotation["category_id"] // 10, *np.array([*centre, w, h]) / SIDE]
        )
    boxes = torch.tensor(rows, dtype=torch.float32)
    pictures = torch.stack([letterboxed(folder / image["file_name"]) for image in coco["images"]])
    return {"img": pictures, "batch_idx": boxes[:, 0], "cls": boxes[:, 1:2], "bboxes": boxes[:, 2:]}


with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    batches = [batch_in(write_data(folder / str(seed), 24, seed)) for seed in range(10, 20)]
    optimizer = torch.optim.Adam(weights.values(), 3e-3)
    for batch in batches * 90:
        optimizer.zero_grad()
        loss_of(batch).backward()
        optimizer.step()
    np.savez(
        FOLDER / "weights.npz",
        **{name: weight.detach().numpy() for name, weight in weights.items()},
    )

    optimizer.zero_grad()
    loss = loss_of(batch_in(write_data(folder / "batch", 12)))
    loss.backward()
    np.savez(
        FOLDER / "gradients.npz",
        loss=loss.item(),
        **{name: weight.grad for name, weight in weights.items()},
    )

    model = detector()
    crowds = write_data(folder / "crowds", 30, seed=1, has_crowds=True) / "coco.json"
    precision = coco_map(
        lambda images: run_in_onnxruntime(model, {"images": images})["output0"], crowds
    )
    (FOLDER / "precision.json").write_text(json.dumps(precision) + "\n")
