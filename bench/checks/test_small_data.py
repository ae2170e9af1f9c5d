"""A published model learns rare classes from few rows, with no tuning options.

The support requests are made from templates, whose words are model-written. Those that are held
out pair the same subjects and complaints in other ways.
"""

import itertools
import random

import pytest
import whaam
from huggingface_hub import hf_hub_download

MINILM = "Xenova/all-MiniLM-L6-v2"
TRAINING_COUNTS = {"delivery": 170, "billing": 40, "account": 14, "safety": 6}
HELD_OUT_COUNT = 25
OPENINGS = ["", "Hello, ", "Sorry, but ", "Please help: ", "Once again ", "Since Monday ", "Hi. "]
SUBJECTS = {
    "delivery": ["my parcel", "the package", "our order", "the courier", "the shipment", "my box"],
    "billing": ["the invoice", "my refund", "the charge", "this fee", "our payment", "the bill"],
    "account": ["my password", "the login", "my profile", "our username", "the sign-in code"],
    "safety": ["the battery", "the cable", "this heater", "the charger", "the plug"],
}
COMPLAINTS = {
    "delivery": ["is late", "never came", "went elsewhere", "is stuck", "is wrong", "got lost"],
    "billing": ["is too high", "is wrong", "was taken twice", "never came", "is overdue"],
    "account": ["is rejected", "is wrong", "was reset", "is locked", "has expired"],
    "safety": ["caught fire", "is smoking", "gave me a shock", "has melted", "gets too hot"],
}


def requests():
    training = []
    held_out = []
    for label, count in TRAINING_COUNTS.items():
        pairs = list(itertools.product(SUBJECTS[label], COMPLAINTS[label]))
        random.Random(0).shuffle(pairs)
        for rows, chosen, wanted in [
            (held_out, pairs[:6], HELD_OUT_COUNT),
            (training, pairs[6:], count),
        ]:
            texts = [f"{start}{subject} {rest}." for start in OPENINGS for subject, rest in chosen]
            rows += [
                {"text": text, "label": label} for text in random.Random(1).sample(texts, wanted)
            ]
    return training, held_out


@pytest.mark.filterwarnings("error")
def test_minilm_learns_every_class_of_230_rows(tmp_path, show):
    training, held_out = requests()
    hf_hub_download(MINILM, "tokenizer_config.json")
    options = {"head": "auto", "tokenizer": hf_hub_download(MINILM, "tokenizer.json")}
    out = tmp_path / "out.onnx"
    trained = whaam.train(hf_hub_download(MINILM, "onnx/model.onnx"), training, out=out, **options)
    scores = whaam.evaluate(out, held_out)
    recalls = {name: figures["recall"] for name, figures in scores["classes"].items()}
    show(f"{trained['steps']} steps, F1 {scores['f1']:.3f}, recalls {recalls}")
    assert min(recalls.values()) >= 0.7
