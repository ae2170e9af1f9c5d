"""Made-up texts from templates, for the tasks embedding and token-classification.

``python -m bench.tasks.sentences`` writes the small data sets of their guides to ``examples/text``.
"""

import csv
import itertools
import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bench.job import ROOT

Row = dict[str, Any]

# A furniture shop's customers use the names of its ranges and finishes, which its catalogue lacks.
MATERIALS = {
    "Nordic": "pine", "Heritage": "oak", "Loft": "steel", "Island": "bamboo", "Palace": "marble",
    "Studio": "plastic", "Cottage": "wicker", "Gallery": "glass", "Ranch": "leather",
    "Harbour": "teak",
}  # fmt: skip
COLOURS = {
    "midnight": "black", "chalk": "white", "ember": "red", "lagoon": "blue", "meadow": "green",
    "dune": "beige", "storm": "grey", "harvest": "yellow", "orchid": "purple", "coral": "pink",
    "cocoa": "brown", "sunset": "orange",
}  # fmt: skip
FURNITURE = [
    "chair", "table", "desk", "bench", "shelf", "lamp", "stool", "wardrobe", "bed", "sofa",
    "cabinet", "mirror", "trolley", "cot", "screen", "planter", "dresser", "tray", "rack", "chest",
]  # fmt: skip
QUERIES = [
    "{line} {piece} in {finish}",
    "do you still sell the {finish} {line} {piece}?",
    "I am looking for a {piece} from the {line} range, in {finish}",
    "price of the {line} {piece}, {finish} finish",
]
PASSAGES = [
    "A {colour} {piece} made of {material}.",
    "This {material} {piece} comes in {colour}.",
    "Our {piece} is built from {material}, and its colour is {colour}.",
]
SMALL_PRINT = [
    "It is delivered within five working days.",
    "Some assembly is needed.",
    "Wipe it clean with a damp cloth.",
    "It has a guarantee of two years.",
]

# Held-out sentences have only names from the second half of each list.
FIRST_NAMES = (
    "Amara Bruno Chen Dalia Emeka Farah Goran Hana Ivan Jorge Keiko Lena "
    "Mateo Nadia Oskar Priya Rafael Sofia Tariq Ursula Viktor Wanda Yusuf Zofia"
)
SURNAMES = (
    "Abara Brandt Costa Dubois Eriksen Fontaine Gupta Horvat Ibarra Jansen Kowalski Lindqvist "
    "Moreau Nakamura Okafor Petrov Quiroga Rossi Silva Tanaka Ulloa Vargas Weber Zhang"
)
PLACES = (
    "Lisbon,Nairobi,New York,Oslo,Buenos Aires,Kyoto,Cairo,Leeds,Sri Lanka,Quito,Perth,Gdansk,"
    "Lima,Cape Town,Bergen,Hanoi,San Diego,Accra,Porto,Costa Rica,Osaka,Tunis,Cork,Graz"
)
TRADES = "Logistics Foods Bank Motors Labs Press Textiles Airways Energy Insurance Studios Mining"
STATEMENTS = [
    "PER joined ORG last spring .",
    "ORG opens an office in LOC next month .",
    "We met PER and PER at the station in LOC .",
    "The flight from LOC to LOC was late again .",
    "According to PER , nobody at ORG had read the report .",
    "Please send the invoice to ORG by Friday .",
    "PER , who grew up in LOC , now advises ORG on its contracts with ORG .",
    "Has anybody heard from PER ?",
    "Has anybody heard from ORG ?",
    "The meeting was moved to Tuesday afternoon .",
]


def catalogue() -> list[Row]:
    """Return 2,400 queries in a random order, each with the passage about a different article."""
    rng = random.Random(0)
    rows = []
    for line, finish, piece in itertools.product(MATERIALS, COLOURS, FURNITURE):
        query = rng.choice(QUERIES).format(line=line, finish=finish, piece=piece)
        facts = {"material": MATERIALS[line], "colour": COLOURS[finish], "piece": piece}
        sentences = [
            rng.choice(PASSAGES).format(**facts),
            *rng.sample(SMALL_PRINT, rng.randrange(3)),
        ]
        rows.append({"query": query, "passage": " ".join(sentences)})
    rng.shuffle(rows)
    return rows


def tagged_sentences(count: int, *, held_out: bool) -> list[Row]:
    """Return sentences as ``tokens`` and ``tags``, which mark people, places and organisations."""
    rng = random.Random(held_out)

    def pick(names: list[str]) -> str:
        middle = len(names) // 2
        return rng.choice(names[middle:] if held_out else names[:middle])

    def name_of(kind: str) -> str:
        surname = pick(SURNAMES.split())
        place = pick(PLACES.split(","))
        if kind == "PER":
            return rng.choice([surname, f"{pick(FIRST_NAMES.split())} {surname}"])
        if kind == "ORG":
            return f"{rng.choice([surname, place])} {pick(TRADES.split())}"
        return place

    rows = []
    for _ in range(count):
        tokens = []
        tags = []
        for word in rng.choice(STATEMENTS).split():
            if word in ("PER", "LOC", "ORG"):
                name = name_of(word).split()
                tokens += name
                tags += [f"B-{word}"] + [f"I-{word}"] * (len(name) - 1)
            else:
                tokens.append(word)
                tags.append("O")
        rows.append({"tokens": tokens, "tags": tags})
    return rows


def write_lines(path: Path, rows: Iterable[Row]) -> Path:
    """Write JSON Lines."""
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path: Path) -> list[Row]:
    """Read JSON Lines."""
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_examples(folder: Path) -> None:
    """Write the data sets of the guides."""
    with (folder / "catalogue.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, ["query", "passage"], lineterminator="\n")
        table.writeheader()
        table.writerows(catalogue()[:200])

    sentences = []
    for row in tagged_sentences(150, held_out=False):
        words = zip(row["tokens"], row["tags"], strict=True)
        sentences.append("".join(f"{word} {tag}\n" for word, tag in words))
    (folder / "names.conll").write_text("\n".join(sentences))


if __name__ == "__main__":
    write_examples(ROOT / "examples" / "text")
