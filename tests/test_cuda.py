"""The GPU back end without a GPU. NVRTC compiles each kernel, and tests/cuda runs it."""

import ctypes
import json
import os
import subprocess
import sys
from contextlib import suppress

import cuda_program
import cuda_stand_ins
import pytest
from helpers import DIGITS, MPICH

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-ins are for Linux")

PROGRAM = [sys.executable, cuda_program.__file__]
WHAAM = [sys.executable, "-m", "whaam"]
TRAIN = [*WHAAM, "train", DIGITS / "model.onnx", "--data", DIGITS / "train.csv", "--device", "cuda"]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    return cuda_stand_ins.build(tmp_path_factory.mktemp("cuda"))


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "trace"


@pytest.fixture
def run(stand_ins, trace):
    def run(*command, status=0, **settings):
        trace.write_text("")
        own = {name: str(value) for name, value in (settings | {"STAND_IN_TRACE": trace}).items()}
        return execute(command, status, os.environ | stand_ins | own)

    return run


def execute(command, status, environment=None):
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 900}
    done = subprocess.run(list(map(str, command)), env=environment, check=False, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def skip_where_installed(*libraries):
    for library in libraries:
        with suppress(OSError):
            ctypes.CDLL(library)
            pytest.skip(f"this machine has {library}")


@pytest.mark.parametrize(
    "path", sorted(cuda_program.WORKLOADS.glob("*.onnx")), ids=lambda p: p.stem
)
def test_a_workload_compiles_for_two_architectures_and_trains_as_the_reference(path, run, trace):
    settings = {"STAND_IN_SECOND_TARGET": "--gpu-architecture=sm_90", "WHAAM_CACHE": trace.parent}
    run(*PROGRAM, "train_workload", path.stem, **settings)
    assert trace.read_text().count("sm_80") == trace.read_text().count("sm_90") > 0


def test_the_self_test_passes_on_the_stand_ins(run):
    outcome = json.loads(run(*WHAAM, "selftest", "--device", "cuda", "--json").stdout)
    assert (outcome["hardware"], outcome["failures"]) == ("a stand-in", [])
    assert outcome["cases"] > 100


def test_the_self_test_passes_on_the_cpu():
    assert "cases agree with the reference" in execute([*WHAAM, "selftest"], 0).stdout


@pytest.mark.parametrize(
    "function",
    [
        "a_step_is_one_launch",
        "options_agree_with_the_cpu",
        "a_failed_step_changes_nothing",
        "products_round_only_on_request",
        "a_fork_is_refused",
        "the_onnx_backend_has_the_gpu",
    ],
)
def test_library(function, run):
    run(*PROGRAM, function)


def test_checkpoints_move_between_devices(run, tmp_path):
    run(*PROGRAM, "checkpoints_move", tmp_path)


def test_a_card_without_tensor_cores_warns(run):
    run(*PROGRAM, "an_old_card_warns", STAND_IN_ARCHITECTURE=75)


def test_the_profile_shows_what_runs_on_the_cpu(run, tmp_path):
    run(*PROGRAM, "save_model_without_kernel", path := tmp_path / "model.onnx")
    kernels = json.loads(run(*WHAAM, "profile", path, "--device", "cuda", "--json").stdout)
    on_cpu = [own["name"].startswith("cpu:") for own in kernels["kernels"]]
    assert any(on_cpu) and not all(on_cpu)


def test_kernels_are_compiled_once_unless_the_cache_is_damaged(run, trace, tmp_path):
    def compiled():
        run(*PROGRAM, "a_step_is_one_launch", WHAAM_CACHE=tmp_path)
        return trace.read_text().count("sm_80")

    assert compiled() > 1
    assert compiled() == 0
    entry = next((tmp_path / "kernels").iterdir())
    entry.write_bytes(entry.read_bytes()[:100])
    assert compiled() == 1


def test_the_command_trains_the_digits(run, tmp_path):
    arguments = ["--validation", DIGITS / "test.csv", "--epochs", 2, "--lr", 0.01, "--json"]
    gpu = json.loads(run(*TRAIN, *arguments, "--out", tmp_path / "gpu.onnx").stdout)
    cpu = json.loads(run(*TRAIN[:-1], "cpu", *arguments, "--out", tmp_path / "cpu.onnx").stdout)
    assert gpu["loss"] == pytest.approx(cpu["loss"], rel=1e-2)


@pytest.mark.parametrize(("gpus", "uses_nccl"), [(2, True), (1, False)])
def test_each_rank_takes_a_gpu_and_nccl_needs_one_for_each(gpus, uses_nccl, run, trace):
    modes = ["data", "sharded", "pipeline"]
    run(*MPICH, "-n", 2, *PROGRAM, "train_on_ranks", *modes, STAND_IN_GPUS=gpus)
    seen = set(trace.read_text().splitlines())
    assert ("nccl 0" in seen, "device 1" in seen) == (uses_nccl, gpus == 2)


def test_without_a_driver_the_self_test_says_so():
    skip_where_installed("libcuda.so.1")
    assert "NVIDIA's driver" in execute([*WHAAM, "selftest", "--device", "cuda"], 1).stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"STAND_IN_VERSION": 11080}, "this one is older"),
        ({"STAND_IN_GPUS": 0}, "CUDA_VISIBLE_DEVICES"),
        ({"STAND_IN_MIB": 32}, "Use a smaller batch"),
        ({"STAND_IN_ARCHITECTURE": 990}, "pip install --upgrade"),
        ({"PYTHONPATH": ""}, "cuBLASLt. Run `pip install 'whaam[cuda]'`"),
    ],
)
def test_a_failure_says_what_to_do(settings, message, run, tmp_path):
    if "PYTHONPATH" in settings:
        skip_where_installed("libcublasLt.so.12", "libcublasLt.so")
    assert message in run(*TRAIN, "--out", tmp_path / "out.onnx", status=1, **settings).stderr
    assert not (tmp_path / "out.onnx").exists()
