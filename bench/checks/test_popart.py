"""A program in PopART's style trains as fast as the same file in a ``Trainer``."""

import runpy
import statistics
import time

import numpy as np
import whaam
import whaam.popart as popart

from bench.job import ROOT

MICRO_BATCHES = 4


def milliseconds(step):
    start = time.perf_counter()
    step()
    return (time.perf_counter() - start) * 1e3


def test_bert_is_timed_beside_a_trainer(show):
    example = runpy.run_path(ROOT / "examples" / "popart" / "bert.py")
    sizes = example["Sizes"](
        vocabulary=8192, length=64, width=256, heads=4, layers=4, accumulation=MICRO_BATCHES
    )
    model = example["Bert"](sizes)
    data = example["sentences"](sizes, 1, np.random.default_rng(0))
    session = example["session_of"](model, 1)
    anchors = session.initAnchorArrays()

    trainer = whaam.Trainer(
        model.builder.getModelProto(),
        loss=model.loss,
        optimizer=whaam.Lamb(lr=0.005),
        accumulate=MICRO_BATCHES,
    )
    micro_batches = []
    for index in range(MICRO_BATCHES):
        micro_batches.append({name: array[0, index] for name, array in data.items()})

    def popart_step():
        session.run(popart.PyStepIO(data, anchors))
        return anchors[model.loss]

    def trainer_step():
        return [trainer.step(batch)["loss"] for batch in micro_batches]

    np.testing.assert_allclose(popart_step(), trainer_step(), rtol=1e-5)
    popart_times = []
    trainer_times = []
    for _ in range(15):
        popart_times.append(milliseconds(popart_step))
        trainer_times.append(milliseconds(trainer_step))
    popart_ms = statistics.median(popart_times)
    trainer_ms = statistics.median(trainer_times)
    show(f"{popart_ms:.0f} ms a step, against {trainer_ms:.0f} ms for a Trainer")
