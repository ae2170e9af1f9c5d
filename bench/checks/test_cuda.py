"""Real models' kernels, compiled by NVRTC. The stand-ins check each call, and compute nothing."""

import os
import subprocess
import sys

import pytest

from bench import workloads
from tests import cuda_stand_ins

STEP = """
import sys, numpy, whaam
trainer = whaam.Trainer(sys.argv[1], loss=whaam.CrossEntropy("logits"), device="cuda")
batch = dict(numpy.load(sys.argv[2]))
trainer.step(batch)
print(*(kernel["name"] for kernel in trainer.plan(batch)["kernels"]), sep="\\n")
"""


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    return cuda_stand_ins.build(tmp_path_factory.mktemp("cuda"))


def test_a_step_compiles_for_two_architectures(workload, model_file, stand_ins, tmp_path, show):
    batch = tmp_path / "batch.npz"
    trace = tmp_path / "trace"
    workloads.write_batch(batch, workload, workloads.SIZES[workload])
    settings = {
        "STAND_IN_IDLE": "1",
        "STAND_IN_MIB": "16384",
        "STAND_IN_SECOND_TARGET": "--gpu-architecture=sm_90",
        "STAND_IN_TRACE": str(trace),
        "WHAAM_CACHE": str(tmp_path),
    }
    command = [sys.executable, "-c", STEP, model_file(workload), batch]
    environment = os.environ | stand_ins | settings
    names = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert not [name for name in names if name.startswith("cpu:")]
    calls = trace.read_text()
    assert calls.count("sm_80") == calls.count("sm_90") > 0
    assert calls.count("launch") == 1
    show(f"{len(names)} kernels and calls, from {calls.count('sm_80')} sources")
