"""PyTorch's recipe for tuning a detector, with Ultralytics' network, letterbox and loss.

It also makes the detector that both sides start from, and judges them with pycocotools.
"""

import contextlib
import functools
import io
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import torch
import torchvision
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from bench.job import ROOT
from bench.tasks.training import fit, parse_recipe
from examples.shapes import draw

CACHE = ROOT / "target" / "detector"
SIDE = 64


@functools.cache
def import_ultralytics() -> Any:
    """Import Ultralytics with settings of its own, under which it contacts nothing."""
    settings = CACHE / "settings"
    (settings / "Ultralytics").mkdir(parents=True, exist_ok=True)
    # Even offline, it tries to download this font unless it has one of the name.
    font = Path(matplotlib.get_data_path()) / "fonts" / "ttf" / "DejaVuSans.ttf"
    shutil.copy(font, settings / "Ultralytics" / "Arial.ttf")
    os.environ.update(
        YOLO_OFFLINE="true",
        YOLO_AUTOINSTALL="false",
        YOLO_VERBOSE="false",
        YOLO_CONFIG_DIR=str(settings),
    )
    import ultralytics.data.augment

    ultralytics.settings.update(sync=False)
    return ultralytics


def pretrained() -> Path:
    """Return the weights of a YOLO11n that knows four shapes. The first call takes minutes."""
    weights = CACHE / "yolo11n.pt"
    if not weights.exists():
        data = CACHE / "data"
        shutil.rmtree(data, ignore_errors=True)
        draw.write_boxes(
            data,
            {"train": 2048, "val": 64},
            SIDE,
            ["square", "triangle", "disc", "diamond"],
            seed=0,
        )
        model = import_ultralytics().YOLO("yolo11n.yaml")
        recipe = {
            "epochs": 8,
            "batch": 32,
            "nbs": 32,
            "optimizer": "AdamW",
            "lr0": 2e-3,
            "mosaic": 0,
            "scale": 0.1,
        }
        warmup = {"warmup_epochs": 0.5, "warmup_bias_lr": 0}
        plain = {
            "device": "cpu",
            "workers": 0,
            "amp": False,
            "plots": False,
            "val": False,
            "pretrained": False,
        }
        model.train(data=data / "data.yaml", imgsz=SIDE, project=CACHE, **recipe, **warmup, **plain)
        shutil.copy(model.trainer.last, weights)
    return weights


def export(folder: Path, **options: object) -> Path:
    """Export the pretrained detector into ``folder``, by default with a fixed batch of one."""
    weights = shutil.copy(pretrained(), folder)
    return Path(import_ultralytics().YOLO(weights).export(format="onnx", imgsz=SIDE, **options))


def network(class_count: int | None = None) -> Any:
    """The pretrained network with BatchNorm folded, as exported. New classes start as in whaam."""
    model = import_ultralytics().YOLO(pretrained()).model.float().fuse(verbose=False)
    model.args = import_ultralytics().cfg.get_cfg()
    head = model.model[-1]
    if class_count:
        for branch in head.cv3:
            old = branch[-1]
            branch[-1] = nn.Conv2d(old.in_channels, class_count, 1)
            for new, learnt in zip(branch[-1].parameters(), old.parameters(), strict=True):
                new.data[:] = learnt.mean(0, keepdim=True)
        head.no += class_count - head.nc
        head.nc = class_count
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".dfl." not in name)
    return model.train()


def letterboxed(path: Path) -> Tensor:
    letterbox = import_ultralytics().data.augment.LetterBox((SIDE, SIDE))
    pixels = letterbox(image=np.asarray(Image.open(path).convert("RGB")))
    return torch.from_numpy(pixels).permute(2, 0, 1) / 255


def batch_of(paths: list[Path]) -> dict[str, Tensor]:
    """The pictures and their boxes for Ultralytics' loss. No picture may need resizing."""
    rows = []
    for position, path in enumerate(paths):
        size = np.array(Image.open(path).size)
        labels = path.parents[2] / "labels" / path.parent.name / f"{path.stem}.txt"
        for label, *shares in np.loadtxt(labels, ndmin=2):
            centre = (shares[:2] * size + (SIDE - size) // 2) / SIDE
            rows.append([position, label, *centre, *(shares[2:] * size / SIDE)])
    boxes = torch.tensor(rows, dtype=torch.float32)
    pictures = torch.stack([letterboxed(path) for path in paths]).contiguous(
        memory_format=torch.channels_last
    )
    return {"img": pictures, "batch_idx": boxes[:, 0], "cls": boxes[:, 1:2], "bboxes": boxes[:, 2:]}


def suppressed(output: Tensor) -> Tensor:
    """Rows of four sides, a score and a class. Unlike Ultralytics', this keeps ties in order."""
    labels, anchors = (output[4:] > 0.001).nonzero().T
    boxes = torchvision.ops.box_convert(output[:4].T, "cxcywh", "xyxy")[anchors]
    scores = output[4:][labels, anchors]
    # Moving each class far from the others keeps its boxes from suppressing theirs.
    kept = torchvision.ops.nms(boxes.double() + 1e4 * labels[:, None], scores.double(), 0.7)
    return torch.cat([boxes, scores[:, None], labels[:, None]], 1)[kept[:300]]


def coco_map(run: Callable[[NDArray[np.float32]], Any], annotations: Path) -> dict[str, float]:
    """The precision of the detector that ``run`` computes, by pycocotools."""
    import_ultralytics()
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval
    from ultralytics.utils.ops import scale_boxes

    listed = json.loads(annotations.read_text())
    categories = sorted(category["id"] for category in listed["categories"])
    results = []
    for image in listed["images"]:
        output = torch.as_tensor(
            run(letterboxed(annotations.parent / image["file_name"])[None].numpy())
        )
        found = suppressed(output[0])
        found[:, :4] = scale_boxes((SIDE, SIDE), found[:, :4], (image["height"], image["width"]))
        for left, top, right, bottom, score, label in found.tolist():
            box = [left, top, right - left, bottom - top]
            results.append(
                {
                    "image_id": image["id"],
                    "category_id": categories[int(label)],
                    "bbox": box,
                    "score": score,
                }
            )

    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(annotations)
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return {"map": float(evaluation.stats[0]), "map50": float(evaluation.stats[1])}


def main() -> None:
    recipe = parse_recipe("Tunes the pretrained YOLO11n on the boxes in a file of COCO's JSON")
    listed = json.loads(recipe.data.read_text())
    model = network(len(listed["categories"]))
    new_head = nn.ModuleList(branch[-1] for branch in model.model[-1].cv3)

    def loss_of(paths: list[Path]) -> Tensor:
        terms: Tensor = model.loss(batch_of(paths))[0]
        # Ultralytics multiplies its loss by the size of the batch.
        return terms.sum() / len(paths)

    paths = [recipe.data.parent / image["file_name"] for image in listed["images"]]
    # The check judges both results afterwards, in one way.
    fit(recipe, model, paths, loss_of=loss_of, evaluate=dict, new_head=new_head)


if __name__ == "__main__":
    main()
