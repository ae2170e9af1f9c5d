"""The GPUs that a time can be estimated for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    """A GPU's peak rates, as NVIDIA states them for dense matrices."""

    name: str
    architecture: int
    tb_per_s: float
    tflops: dict[str, float]
    """By precision."""


CARDS = {
    "a100": Card("A100 SXM 80 GB", 80, 2.039, {"f32": 19.5, "tf32": 156, "bf16": 312}),
    "h100": Card("H100 SXM", 90, 3.35, {"f32": 67, "tf32": 494, "bf16": 989}),
}
