"""PyTorch's recipe for segmentation and for denoising, which the data's folders choose between."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from bench.tasks.training import fit, parse_recipe
from examples.shapes.networks import fresh

Network = Callable[[NDArray[np.float32]], NDArray[np.float32]]


def pixels(paths: list[Path]) -> NDArray[np.float32]:
    pictures = np.stack([np.asarray(Image.open(path)) for path in paths])
    return np.ascontiguousarray(pictures.transpose(0, 3, 1, 2), dtype=np.float32) / np.float32(255)


def pictures_in(folder: Path) -> list[Path]:
    return sorted((folder / "images").iterdir())


def partner(picture: Path, folder: str) -> Path:
    return picture.parent.parent / folder / picture.name


def mean_iou(network: Network, folder: Path) -> float:
    """The mean over the classes, in all pictures of ``folder`` together."""
    paths = pictures_in(folder)
    predicted = np.concatenate([network(pixels([path])).argmax(1) for path in paths])
    masks = np.stack([np.asarray(Image.open(partner(path, "masks"))) for path in paths])
    overlaps = []
    for label in np.union1d(masks, predicted):
        overlaps.append(
            ((masks == label) & (predicted == label)).sum()
            / ((masks == label) | (predicted == label)).sum()
        )
    return float(np.mean(overlaps))


def mean_psnr(network: Network, folder: Path) -> float:
    ratios = []
    for path in pictures_in(folder):
        output = (network(pixels([path])).clip(0, 1) * 255).round() / 255
        ratios.append(-10 * np.log10(np.mean((output - pixels([partner(path, "targets")])) ** 2)))
    return float(np.mean(ratios))


def main() -> None:
    recipe = parse_recipe("Trains a U-Net on masks, or a denoiser on targets")
    has_masks = (recipe.data / "masks").is_dir()
    module = fresh("unet" if has_masks else "denoiser")

    def loss_of(paths: list[Path]) -> Tensor:
        # PyTorch's convolutions on the CPU are fastest with the channels last.
        output = module(
            torch.from_numpy(pixels(paths)).contiguous(memory_format=torch.channels_last)
        )
        if has_masks:
            masks = np.stack([np.asarray(Image.open(partner(path, "masks"))) for path in paths])
            return torch.nn.functional.cross_entropy(output, torch.from_numpy(masks).long())
        targets = pixels([partner(path, "targets") for path in paths])
        return torch.nn.functional.l1_loss(output, torch.from_numpy(targets))

    # The check judges both results afterwards, in one way.
    fit(recipe, module, pictures_in(recipe.data), loss_of=loss_of, evaluate=dict)


if __name__ == "__main__":
    main()
