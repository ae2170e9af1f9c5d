"""Signals and forks in the middle of training."""

import os
import signal
import time
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pytest
import whaam
from helpers import make_model, normal

WIDTH = 512


def slow_trainer():
    body = " ".join(f"h{at} = MatMul(x{at}, w)  x{at + 1} = Tanh(h{at})" for at in range(8))
    graph = f"(float[n, {WIDTH}] x0) => (float[n, {WIDTH}] x8) {{ {body} }}"
    model = make_model(graph, w=normal(WIDTH, WIDTH) / WIDTH**0.5)
    return whaam.Trainer(model, loss="x8", threads=2)


class LongStep(NamedTuple):
    batch: dict
    seconds: float
    weight_after_two_steps: np.ndarray


@pytest.fixture(scope="module")
def long_step():
    """A step that takes over half a second on this machine."""
    rows = 512
    seconds = 0
    while seconds < 0.6:
        rows *= 2
        batch = {"x0": normal(rows, WIDTH)}
        trainer = slow_trainer()
        trainer.step(batch)
        start = time.perf_counter()
        trainer.step(batch)
        seconds = time.perf_counter() - start
    return LongStep(batch, seconds, trainer.weights()["w"])


@contextmanager
def alarm(seconds, handler):
    previous = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_ctrl_c_in_the_forward_pass_changes_nothing(long_step):
    trainer = slow_trainer()
    trainer.step(long_step.batch)
    before = trainer.weights()["w"]
    with alarm(0.03, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        trainer.step(long_step.batch)
    np.testing.assert_array_equal(trainer.weights()["w"], before)
    trainer.step(long_step.batch)
    np.testing.assert_array_equal(trainer.weights()["w"], long_step.weight_after_two_steps)


def test_a_later_ctrl_c_never_leaves_half_an_update(long_step):
    trainer = slow_trainer()
    trainer.step(long_step.batch)
    before = trainer.weights()["w"]
    delay = 0.6 * long_step.seconds
    with alarm(delay, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        trainer.step(long_step.batch)
        time.sleep(long_step.seconds)
    found = trainer.weights()["w"]
    assert np.array_equal(found, before) or np.array_equal(found, long_step.weight_after_two_steps)


def test_a_handler_of_the_users_may_call_the_trainer(long_step):
    trainer = slow_trainer()
    trainer.step(long_step.batch)
    saved = {}
    with alarm(0.03, lambda *_: saved.update(trainer.weights())):
        trainer.step(long_step.batch)
    np.testing.assert_array_equal(saved["w"], long_step.weight_after_two_steps)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_goes_on_training(long_step):
    trainer = slow_trainer()
    trainer.step(long_step.batch)
    child = os.fork()
    trainer.step(long_step.batch)
    agrees = np.array_equal(trainer.weights()["w"], long_step.weight_after_two_steps)
    if child == 0:
        os._exit(0 if agrees else 1)
    _, child_status = os.waitpid(child, 0)
    assert agrees
    assert child_status == 0
