"""A small U-Net and a small denoiser, with fresh weights. This exports one at a batch of one.

python examples/shapes/networks.py unet|denoiser FILE
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn


def two_convolutions(inputs: int, outputs: int) -> nn.Sequential:
    first = nn.Conv2d(inputs, outputs, 3, padding=1)
    second = nn.Conv2d(outputs, outputs, 3, padding=1)
    for layer in (first, second):
        nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())


class UNet(nn.Module):
    """Halves the picture three times, and doubles it again with the features of the way down."""

    def __init__(self, classes: int = 3) -> None:
        super().__init__()
        widths = [8, 16, 32, 64]
        self.down = nn.ModuleList(map(two_convolutions, [3, *widths[:-1]], widths))
        self.enlarge = nn.ModuleList(
            nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1]
        )
        self.up = nn.ModuleList(two_convolutions(2 * width, width) for width in widths[-2::-1])
        self.last = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skipped: list[Tensor] = []
        for block in self.down:
            x = block(nn.functional.max_pool2d(x, 2) if skipped else x)
            skipped.append(x)
        for enlarge, block, features in zip(self.enlarge, self.up, skipped[-2::-1], strict=True):
            x = block(torch.cat([enlarge(x), features], 1))
        logits: Tensor = self.last(x)
        return logits


class Denoiser(nn.Module):
    """Predicts the noise, and subtracts it."""

    def __init__(self) -> None:
        super().__init__()
        self.noise = nn.Sequential(
            two_convolutions(3, 16), two_convolutions(16, 16), nn.Conv2d(16, 3, 3, padding=1)
        )

    def forward(self, x: Tensor) -> Tensor:
        noise: Tensor = self.noise(x)
        return x - noise


def fresh(name: str) -> nn.Module:
    """The network called ``name``, with the same weights each time."""
    torch.manual_seed(0)
    return UNet() if name == "unet" else Denoiser()


def export(name: str, path: Path) -> None:
    torch.onnx.export(fresh(name).eval(), (torch.zeros(1, 3, 64, 64),), path, external_data=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description="Exports a network for pictures of 64 x 64 pixels."
    )
    parser.add_argument("name", choices=["unet", "denoiser"])
    parser.add_argument("file", type=Path)
    arguments = parser.parse_args()
    export(arguments.name, arguments.file)
