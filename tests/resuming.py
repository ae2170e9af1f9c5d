"""Stops a job with Ctrl-C, and checks that it goes on as if nothing had happened."""

import logging
import signal

import pytest
import whaam


class CtrlCAfterAnEpoch(logging.Handler):
    def emit(self, record):
        if record.getMessage().startswith("epoch 1:"):
            signal.raise_signal(signal.SIGINT)


def assert_resumes_to_the_same_bits(model, data, folder, **options):
    """Returns the path of the export."""
    whaam.train(model, data, out=folder / "whole.onnx", epochs=3, **options)

    out = folder / "resumed.onnx"
    logger = logging.getLogger("whaam")
    level = logger.level
    handler = CtrlCAfterAnEpoch()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with pytest.raises(KeyboardInterrupt, match="stopped after step"):
            whaam.train(model, data, out=out, epochs=3, **options)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    assert not out.exists()

    whaam.train(model, data, out=out, epochs=3, resume=True, **options)
    assert out.read_bytes() == (folder / "whole.onnx").read_bytes()
    return out
