"""A tiny detector with the head of YOLOv8, and pictures of coloured blocks for it.

``tests/detection`` has its weights, and what Ultralytics and pycocotools make of it.
"""

import json
from pathlib import Path

import numpy as np
import onnx
from helpers import make_model
from PIL import Image

FOLDER = Path(__file__).parent / "detection"
SIDE = 64
STRIDES = [8, 16, 32]
NAMES = ["red", "green", "blue"]
ANCHORS = sum((SIDE // stride) ** 2 for stride in STRIDES)

BACKBONE = """
    stem = Conv<strides = [4, 4]>(images, stem_w, stem_b) f = Relu(stem)
    c0 = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(f, down0_w, down0_b) f0 = Relu(c0)
    c1 = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(f0, down1_w, down1_b) f1 = Relu(c1)
    c2 = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(f1, down2_w, down2_b) f2 = Relu(c2)
"""
DECODING = """
    by_side = Reshape(distances, sides_shape)
    by_bin = Transpose<perm = [0, 2, 1, 3]>(by_side)
    probabilities = Softmax<axis = 1>(by_bin)
    weighted = Conv(probabilities, kernel)
    means = Reshape(weighted, means_shape)
    before, after = Split<axis = 1>(means, halves)
    start = Sub(anchors, before) end = Add(anchors, after)
    both = Add(start, end) centre = Div(both, two) size = Sub(end, start)
    in_cells = Concat<axis = 1>(centre, size) boxes = Mul(in_cells, strides)
    scores = Sigmoid(logits)
    output0 = Concat<axis = 1>(boxes, scores)
"""


def detector(layout="apart"):
    """For a batch of one. Older exports keep distances and logits ``together`` until a Split."""
    nodes = BACKBONE
    for level in range(3):
        nodes += f"box{level} = Conv(f{level}, box{level}_w, box{level}_b) "
        nodes += f"class{level} = Conv(f{level}, class{level}_w, class{level}_b) "
        if layout == "together":
            nodes += f"all{level} = Concat<axis = 1>(box{level}, class{level}) "
            nodes += f"a{level} = Reshape(all{level}, all_shape) "
        else:
            nodes += f"d{level} = Reshape(box{level}, box_shape) "
            nodes += f"l{level} = Reshape(class{level}, class_shape) "
    if layout == "together":
        nodes += (
            "all = Concat<axis = 2>(a0, a1, a2) distances, logits = Split<axis = 1>(all, parts)"
        )
        shapes = {"all_shape": [1, 67, -1], "parts": [64, 3]}
    else:
        nodes += "distances = Concat<axis = 2>(d0, d1, d2) logits = Concat<axis = 2>(l0, l1, l2)"
        shapes = {"box_shape": [1, 64, -1], "class_shape": [1, 3, -1]}
    shapes |= {"sides_shape": [1, 4, 16, ANCHORS], "means_shape": [1, 4, ANCHORS], "halves": [2, 2]}

    grids = [
        np.mgrid[: SIDE // stride, : SIDE // stride][::-1].reshape(2, -1) for stride in STRIDES
    ]
    constants = {
        "kernel": np.arange(16).reshape(1, 16, 1, 1),
        "anchors": np.concatenate(grids, 1)[None] + 0.5,
        "strides": np.repeat(STRIDES, [grid.shape[1] for grid in grids])[None],
        "two": 2,
    }
    model = make_model(
        f"(float[1, 3, {SIDE}, {SIDE}] images) => (float[1, 7, {ANCHORS}] output0) "
        f"{{ {nodes} {DECODING} }}",
        **np.load(FOLDER / "weights.npz"),
        **{name: np.array(shape, np.int64) for name, shape in shapes.items()},
        **{name: np.array(value, np.float32) for name, value in constants.items()},
    )
    metadata = {"task": "detect", "imgsz": str([SIDE, SIDE]), "names": str(dict(enumerate(NAMES)))}
    onnx.helper.set_model_props(model, metadata)
    return model


def blocks(rng, width, height):
    """A picture, and a class, left, top, width and height for each block. They may overlap."""
    pixels = rng.integers(0, 40, (height, width, 3), np.uint8)
    boxes = []
    for _ in range(rng.integers(0, 5)):
        w, h = rng.integers(5, 36, 2).tolist()
        x, y, label = rng.integers([width - w, height - h, 3]).tolist()
        pixels[y : y + h, x : x + w] = np.eye(3, dtype=np.uint8)[label] * rng.integers(150, 256)
        boxes.append((label, x, y, w, h))
    return pixels, boxes


def write_data(folder, count, seed=0, names=NAMES, has_crowds=False):
    """Writes the same pictures as ``data.yaml``, for both splits, and as ``coco.json``."""
    rng = np.random.default_rng(seed)
    for name in ["images", "labels"]:
        (folder / name).mkdir(parents=True)
    images, annotations = [], []
    for number in range(count):
        width, height = [(SIDE, SIDE), (SIDE, 47), (40, SIDE)][number % 3]
        pixels, boxes = blocks(rng, width, height)
        Image.fromarray(pixels).save(folder / "images" / f"{number:03}.png")
        images.append(
            {"id": number, "file_name": f"images/{number:03}.png", "width": width, "height": height}
        )
        lines = ""
        for label, x, y, w, h in boxes:
            lines += (
                f"{label} {(x + w / 2) / width} {(y + h / 2) / height} {w / width} {h / height}\n"
            )
            is_crowd = int(has_crowds and len(annotations) % 7 == 0)
            box = {"bbox": [x, y, w, h], "area": w * h, "iscrowd": is_crowd}
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": number,
                    "category_id": 10 * label + 1,
                    **box,
                }
            )
        (folder / "labels" / f"{number:03}.txt").write_text(lines)

    categories = [{"id": 10 * label + 1, "name": name} for label, name in enumerate(names)]
    coco = {"images": images, "annotations": annotations, "categories": categories[::-1]}
    (folder / "coco.json").write_text(json.dumps(coco))
    (folder / "data.yaml").write_text(f"train: images\nval: images\nnames: {json.dumps(names)}\n")
    return folder
