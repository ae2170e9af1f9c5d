"""The examples for the small models in ``sequences``, which PyTorch is given too."""

import csv
import wave
from pathlib import Path

import numpy as np

MODELS = Path(__file__).parent / "sequences"
RATE = 16000
SOURCES = ["one two", "three", "four five six", "seven 8 nine zero", "a"]
TARGETS = ["1 2", "three times", "456", "7 eight 90", "b"]
TRANSCRIPTS = ["go on", "all off", "a", "turn it up"]
LANGUAGES = ["en", "de", "de", "zh"]
SECONDS = [0.5, 0.61, 0.3, 0.83]


def chord(times, pitch=220):
    """Three tones that swell and fade, all far below the limit of any usual sampling rate."""
    tones = sum(np.sin(2 * np.pi * pitch * factor * times) for factor in (1, 2.7, 6.1))
    return 0.2 * tones * np.sin(2 * np.pi * 5 * times) ** 2


def clip(number):
    """One of the clips that ``TRANSCRIPTS`` go with, exactly as a file of 16 bits holds it."""
    times = np.arange(int(SECONDS[number] * RATE)) / RATE
    noise = 0.02 * np.sin(times * times * 40000)
    samples = chord(times, pitch=150 + 170 * number) + noise
    return (np.round(samples * 32768) / 32768).astype(np.float32)


def write_wav(path, samples, rate=RATE):
    """``samples`` has a column for each channel, or is a vector."""
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.size // len(samples), 2, rate, 0, "NONE", ""))
        file.writeframes(np.round(samples * 32768).astype("<i2").tobytes())
    return path


def write_clips(folder, **columns):
    """The clips with their transcripts, as a table with any other ``columns``."""
    names = [f"{number}.wav" for number in range(len(TRANSCRIPTS))]
    for number, name in enumerate(names):
        write_wav(folder / name, clip(number))
    columns = {"audio": names, "text": TRANSCRIPTS} | columns
    with (folder / "clips.csv").open("w", newline="") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return folder / "clips.csv"
