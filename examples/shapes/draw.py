"""Draws data sets of shapes on mottled backgrounds: with masks, with noise, or with boxes.

python examples/shapes/draw.py masks|noise|boxes FOLDER
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

# Each outline is a polygon in a box from 0 to 1.
OUTLINES: dict[str, list[tuple[float, float]]] = {
    "square": [(0, 0), (1, 0), (1, 1), (0, 1)],
    "triangle": [(0.5, 0), (1, 1), (0, 1)],
    "disc": [
        (0.5 + np.cos(angle) / 2, 0.5 + np.sin(angle) / 2)
        for angle in np.linspace(0, 2 * np.pi, 25)
    ],
    "diamond": [(0.5, 0), (1, 0.5), (0.5, 1), (0, 0.5)],
    "hourglass": [(0, 0), (1, 0), (0.62, 0.5), (1, 1), (0, 1), (0.38, 0.5)],
    "arch": [(0, 0), (1, 0), (1, 1), (0.7, 1), (0.7, 0.35), (0.3, 0.35), (0.3, 1), (0, 1)],
    "tee": [(0, 0), (1, 0), (1, 0.3), (0.65, 0.3), (0.65, 1), (0.35, 1), (0.35, 0.3), (0, 0.3)],
}


@dataclass
class Scene:
    picture: Image.Image
    # 0 for the background, and otherwise a shape's position among the names plus 1.
    mask: Image.Image
    # The class, and then the left, the top, the width and the height in pixels.
    boxes: list[tuple[int, int, int, int, int]]


def scene(rng: np.random.Generator, names: list[str], width: int, height: int) -> Scene:
    """One to three shapes that do not overlap."""
    blotches = rng.integers(0, 110, (4, 4, 3), dtype=np.uint8)
    picture = Image.fromarray(blotches).resize((width, height), Image.Resampling.BILINEAR)
    mask = Image.new("L", (width, height))
    boxes: list[tuple[int, int, int, int, int]] = []
    longest = max(width, height)
    for _ in range(3):
        w, h = (int(side) for side in rng.integers(longest // 4, longest // 2, 2))
        x, y = int(rng.integers(0, width - w)), int(rng.integers(0, height - h))
        if any(
            x < bx + bw and bx < x + w and y < by + bh and by < y + h for _, bx, by, bw, bh in boxes
        ):
            continue
        label = int(rng.integers(len(names)))
        points = [(x + u * (w - 1), y + v * (h - 1)) for u, v in OUTLINES[names[label]]]
        ImageDraw.Draw(picture).polygon(
            points, fill=tuple(int(level) for level in rng.integers(120, 256, 3))
        )
        ImageDraw.Draw(mask).polygon(points, fill=label + 1)
        boxes.append((label, x, y, w, h))
    return Scene(picture, mask, boxes)


def write_masks(folder: Path, count: int, side: int, names: list[str], seed: int) -> None:
    """Writes the folders `images` and `masks`."""
    rng = np.random.default_rng(seed)
    for name in ["images", "masks"]:
        (folder / name).mkdir(parents=True)
    for number in range(count):
        drawn = scene(rng, names, side, side)
        drawn.picture.save(folder / "images" / f"{number:05}.png")
        drawn.mask.save(folder / "masks" / f"{number:05}.png")


def write_noisy(folder: Path, count: int, side: int, seed: int) -> None:
    """Writes noisy pictures to the folder `images`, and the clean ones to `targets`."""
    rng = np.random.default_rng(seed)
    for name in ["images", "targets"]:
        (folder / name).mkdir(parents=True)
    for number in range(count):
        clean = scene(rng, list(OUTLINES), side, side).picture
        noisy = np.asarray(clean) + rng.normal(0, 25, (side, side, 3))
        Image.fromarray(noisy.round().clip(0, 255).astype(np.uint8)).save(
            folder / "images" / f"{number:05}.png"
        )
        clean.save(folder / "targets" / f"{number:05}.png")


def write_boxes(
    folder: Path, counts: dict[str, int], side: int, names: list[str], seed: int
) -> None:
    """Writes `data.yaml` with YOLO's labels, and the same boxes as COCO's JSON for each split."""
    rng = np.random.default_rng(seed)
    for split, count in counts.items():
        for name in ["images", "labels"]:
            (folder / name / split).mkdir(parents=True)
        images = []
        annotations: list[dict[str, object]] = []
        for number in range(count):
            width, height = [(side, side), (side, side * 3 // 4), (side * 3 // 4, side)][number % 3]
            drawn = scene(rng, names, width, height)
            file = f"images/{split}/{number:05}.png"
            drawn.picture.save(folder / file)
            images.append({"id": number, "file_name": file, "width": width, "height": height})
            lines = []
            for label, x, y, w, h in drawn.boxes:
                lines.append(
                    f"{label} {(x + w / 2) / width} {(y + h / 2) / height} "
                    f"{w / width} {h / height}\n"
                )
                box = {
                    "image_id": number,
                    "category_id": label + 1,
                    "bbox": [x, y, w, h],
                    "area": w * h,
                    "iscrowd": 0,
                }
                annotations.append({"id": len(annotations) + 1, **box})
            (folder / "labels" / split / f"{number:05}.txt").write_text("".join(lines))
        categories = [{"id": label + 1, "name": name} for label, name in enumerate(names)]
        coco = {"images": images, "annotations": annotations, "categories": categories}
        (folder / f"{split}.json").write_text(json.dumps(coco))
    splits = "".join(f"{split}: images/{split}\n" for split in counts)
    (folder / "data.yaml").write_text(f"{splits}names: {names}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description="Draws pictures of shapes, 64 pixels wide.")
    parser.add_argument("labels", choices=["masks", "noise", "boxes"])
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()

    counts = {"train": 384, "val": 96}
    if arguments.labels == "boxes":
        write_boxes(arguments.folder, counts, 64, ["hourglass", "arch", "tee"], seed=1)
        return
    for seed, (split, count) in enumerate(counts.items()):
        if arguments.labels == "masks":
            write_masks(arguments.folder / split, count, 64, ["square", "triangle"], seed)
        else:
            write_noisy(arguments.folder / split, count, 64, seed)


if __name__ == "__main__":
    main()
