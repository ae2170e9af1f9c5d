"""A program in PopART's style trains as fast as the same file in a ``Trainer``."""

import runpy
import statistics
import time

import numpy as np
import whaam
import whaam.popart as popart

from bench.job import ROOT


def test_bert_is_timed_beside_a_trainer(show):
    example = runpy.run_path(ROOT / "examples" / "popart" / "bert.py")
    sizes = example["Sizes"](
        vocabulary=8192, length=64, width=256, heads=4, layers=4, accumulation=4
    )
    model, data = example["Bert"](sizes), example["sentences"](sizes, 1, np.random.default_rng(0))
    session = example["session_of"](model, 1)
    anchors = session.initAnchorArrays()
    trainer = whaam.Trainer(
        model.builder.getModelProto(), loss=model.loss, optimizer=whaam.Lamb(lr=0.005), accumulate=4
    )
    batches = [{name: own[0, at] for name, own in data.items()} for at in range(4)]
    steps = [
        lambda: session.run(popart.PyStepIO(data, anchors)) or anchors[model.loss],
        lambda: [trainer.step(batch)["loss"] for batch in batches],
    ]
    np.testing.assert_allclose(*(step() for step in steps), rtol=1e-5)
    times = [[], []]
    for _ in range(15):
        for step, taken in zip(steps, times, strict=True):
            start = time.perf_counter()
            step()
            taken.append(time.perf_counter() - start)
    own, native = (statistics.median(taken) * 1e3 for taken in times)
    show(f"{own:.0f} ms a step, against {native:.0f} ms for a Trainer")
