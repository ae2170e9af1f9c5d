"""Signals and forks in the middle of training."""

import os
import signal
import time
from contextlib import contextmanager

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


@pytest.fixture(scope="module")
def long_step():
    """A batch whose step takes over half a second, its time, and the weights after two steps."""
    rows, seconds = 512, 0
    while seconds < 0.6:
        trainer, batch = slow_trainer(), {"x0": normal(rows := 2 * rows, WIDTH)}
        trainer.step(batch)
        start = time.perf_counter()
        trainer.step(batch)
        seconds = time.perf_counter() - start
    return batch, seconds, trainer.weights()["w"]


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
    (batch, _, after), trainer = long_step, slow_trainer()
    trainer.step(batch)
    before = trainer.weights()["w"]
    with alarm(0.03, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        trainer.step(batch)
    np.testing.assert_array_equal(trainer.weights()["w"], before)
    trainer.step(batch)
    np.testing.assert_array_equal(trainer.weights()["w"], after)


def test_a_later_ctrl_c_never_leaves_half_an_update(long_step):
    (batch, seconds, after), trainer = long_step, slow_trainer()
    trainer.step(batch)
    before = trainer.weights()["w"]
    with alarm(0.6 * seconds, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        trainer.step(batch)
        time.sleep(seconds)
    assert any(np.array_equal(trainer.weights()["w"], whole) for whole in (before, after))


def test_a_handler_of_the_users_may_call_the_trainer(long_step):
    (batch, _, after), trainer, saved = long_step, slow_trainer(), {}
    trainer.step(batch)
    with alarm(0.03, lambda *_: saved.update(trainer.weights())):
        trainer.step(batch)
    np.testing.assert_array_equal(saved["w"], after)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_goes_on_training(long_step):
    (batch, _, after), trainer = long_step, slow_trainer()
    trainer.step(batch)
    child = os.fork()
    trainer.step(batch)
    agrees = np.array_equal(trainer.weights()["w"], after)
    if child == 0:
        os._exit(int(not agrees))
    assert agrees and os.waitpid(child, 0)[1] == 0
