"""What the recipes for Whisper and wav2vec2 share: reading clips, and the error rates."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jiwer
import numpy as np
import scipy.signal
import soundfile

from bench.job import Array
from bench.tasks.phrases import read_rows

RATE = 16000


@dataclass(frozen=True)
class Clip:
    samples: Array
    text: str


def read_clips(table: Path) -> list[Clip]:
    clips = []
    for row in read_rows(table):
        samples, rate = soundfile.read(table.parent / row["audio"])
        resampled = scipy.signal.resample_poly(samples, RATE, rate).astype(np.float32)
        clips.append(Clip(resampled, row["text"]))
    return clips


def error_rates(expected: Sequence[str], texts: Sequence[str]) -> dict[str, float]:
    pairs = list(expected), [text.strip() for text in texts]
    return {"wer": jiwer.wer(*pairs), "cer": jiwer.cer(*pairs)}
