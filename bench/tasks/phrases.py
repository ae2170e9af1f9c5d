"""Made-up data from templates, for the tasks seq2seq and speech. The voices are espeak-ng's.

``python -m bench.tasks.phrases`` writes the small data set of a guide to ``examples/text``.
"""

import csv
import itertools
import random
import subprocess
from collections.abc import Sequence
from pathlib import Path

from bench.job import ROOT

Row = dict[str, str]

NUMBERS = [
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "eleven",
    "twelve",
]
MINUTES = {"o'clock": "00", "fifteen": "15", "thirty": "30", "forty-five": "45"}
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
ROOMS = ["kitchen", "hall", "bedroom", "garage", "office", "attic"]
# How people ask for each action.
WORDINGS = {
    "alarm": ["Wake me at {time} on {day}", "On {day} I have to be up by {time}"],
    "lights on": ["Light the {room} at {time} on {day}", "On {day} at {time}, brighten the {room}"],
    "heating": ["Warm up the {room} by {time} on {day}", "The {room} is cold on {day} at {time}"],
}

# A pharmacy's orders, with names that everyday speech lacks.
MEDICINES = ["warfarin", "metformin", "ramipril", "sertraline", "naproxen", "digoxin"]
ORDERS = ["give {} units of {}", "order {} boxes of {}", "return {} packs of {}"]
VOICES = ["en-us", "en-us+f3", "en-gb", "en-gb+m3"]


def commands() -> list[Row]:
    """Requests to a home assistant, each with the line that a program would read."""
    rows = {}
    choices = itertools.product(WORDINGS.items(), enumerate(NUMBERS, 1), MINUTES, DAYS, ROOMS)
    for (action, wordings), (hour, spelt), minute, day, room in choices:
        for wording in wordings:
            source = wording.format(time=f"{spelt} {minute}", day=day, room=room)
            place = f" | {room}" if "{room}" in wording else ""
            target = f"{action}{place} | {day[:3]} {hour}:{MINUTES[minute]}"
            rows[source] = {"source": source, "target": target}
    return random.Random(0).sample(list(rows.values()), len(rows))


def spoken_orders(folder: Path, count: int) -> list[Row]:
    """Write clips of different sentences to ``folder``, as WAV files at 22,050 Hz."""
    rng = random.Random(0)
    sentences = list(itertools.product(ORDERS, NUMBERS[1:], MEDICINES))
    rows = []
    for number, (order, amount, medicine) in enumerate(rng.sample(sentences, count)):
        text = order.format(amount, medicine)
        name = f"{number}.wav"
        voice = ["-v", rng.choice(VOICES), "-s", str(rng.randrange(150, 190))]
        subprocess.run(["espeak-ng", *voice, "-w", folder / name, text], check=True)
        rows.append({"audio": name, "text": text})
    return rows


def write_rows(path: Path, rows: Sequence[Row]) -> Path:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_rows(path: Path) -> list[Row]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


if __name__ == "__main__":
    write_rows(ROOT / "examples" / "text" / "commands.csv", commands()[:200])
