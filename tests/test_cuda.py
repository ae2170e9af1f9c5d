"""Tests the GPU back end without a GPU.

The real NVRTC compiles each kernel, and the stand-ins in tests/cuda run it on the host. Each test
starts a process that loads them: the command, or a function of cuda_program.py.
"""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress

import cuda_convolutions_program
import cuda_layers_program
import cuda_program
import cuda_stand_ins
import pytest
from filelock import FileLock
from helpers import DIGITS, MPICH

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-ins are for Linux")

PROGRAM = [sys.executable, cuda_program.__file__]
CONVOLUTIONS = [sys.executable, cuda_convolutions_program.__file__]
WHAAM = [sys.executable, "-m", "whaam"]
TRAIN = [*WHAAM, "train", DIGITS / "model.onnx", "--data", DIGITS / "train.csv"]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory, worker_id):
    """The folder that they are built in. Workers share it, for the kernels in its cache."""
    root = tmp_path_factory.getbasetemp()
    if worker_id != "master":
        root = root.parent
    folder = root / "cuda"
    with FileLock(root / "cuda.lock"):
        if not (folder / "built").exists():
            cuda_stand_ins.build(folder)
            (folder / "built").touch()
    return folder


@pytest.fixture
def trace(tmp_path):
    """The file in which the stand-ins log the events of the last process."""
    return tmp_path / "trace"


@pytest.fixture
def run(stand_ins, trace):
    """Runs a command on the stand-ins. Keywords in capitals set its environment."""

    def run_on_stand_ins(*command, status=0, cuda=12, packages=None, **settings):
        trace.write_text("")
        environment = os.environ | cuda_stand_ins.environment(stand_ins, cuda, packages)
        environment["STAND_IN_TRACE"] = str(trace)
        for name, value in settings.items():
            environment[name] = str(value)
        return execute(command, status, environment)

    return run_on_stand_ins


def execute(command, status, environment=None):
    done = subprocess.run(
        [str(word) for word in command],
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=1800,
        check=False,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def skip_where_installed(*libraries):
    """Skips a test of the message about a missing library, if that is not missing."""
    for library in libraries:
        with suppress(OSError):
            ctypes.CDLL(library)
            pytest.skip(f"this machine has {library}")


@pytest.mark.parametrize("has_cudnn", [True, False], ids=["with cuDNN", "without cuDNN"])
@pytest.mark.parametrize("precision", ["f32", "bf16"])
@pytest.mark.parametrize(
    "path", sorted(cuda_program.WORKLOADS.glob("*.onnx")), ids=lambda path: path.stem
)
def test_a_workload_trains_as_the_reference(path, precision, has_cudnn, run, trace):
    # Compiling takes most of the time, so each precision has one real NVRTC and one architecture.
    # Each also meets the layouts of both versions.
    compiler = 12 if precision == "f32" else 13
    layout = compiler if has_cudnn else {12: 13, 13: 12}[compiler]
    nvrtc = cuda_stand_ins.NVIDIA_PACKAGES / cuda_stand_ins.LAYOUTS[compiler]["nvrtc.cpp"]
    run(
        *PROGRAM,
        "train_workload" if precision == "f32" else "track_workload_in_bf16",
        path.stem,
        cuda=layout,
        packages=[f"cuda{layout}", "cudnn"] if has_cudnn else [f"cuda{layout}"],
        STAND_IN_NVRTC=nvrtc,
        STAND_IN_ARCHITECTURE=80 if precision == "f32" else 90,
    )
    has_convolutions = path.stem in ["cnn", "resnet18", "mobilenet_v2", "vit"]
    assert ("convolution" in trace.read_text()) == (has_cudnn and has_convolutions)


def test_the_self_test_fails_only_where_a_library_is_wrong_and_names_its_pass(run):
    """It takes minutes, so one run shows both. The stand-in's fault affects a single case."""
    done = run(*WHAAM, "selftest", "--device", "cuda", "--json", status=1, STAND_IN_CUDNN_FAULT=1)
    outcome = json.loads(done.stdout)
    assert outcome["hardware"] == "a stand-in"
    versions = {"CUDA driver": "12.0", "NVRTC": "12.9", "cuBLASLt": "12.0.0", "cuDNN": "9.0.0"}
    assert outcome["versions"] == versions
    assert outcome["cases"] > 100
    [failure] = outcome["failures"]
    assert failure.startswith("convolutions of volumes, case 1")
    assert failure.endswith("It agrees with the pass 'cudnn' off")


@pytest.mark.parametrize(
    "function",
    [
        "convolutions_round_only_on_request",
        "a_weight_s_gradient_is_rounded_once",
        "a_failed_step_leaves_the_filters",
    ],
)
def test_convolutions(function, run):
    run(*CONVOLUTIONS, function)


@pytest.mark.parametrize("most_operations", [0, 1, 4])
def test_what_cudnn_refuses_is_done_without_it(most_operations, run):
    function = "awkward_layers_agree_with_the_reference"
    names = run(*CONVOLUTIONS, function, STAND_IN_CUDNN_OPERATIONS=most_operations).stdout
    assert ("Unfold" in names) == (most_operations == 0)
    assert ("cudnn:Conv 32x12x8+Relu" in names) == (most_operations == 4)


def test_cudnn_is_left_out_on_request_or_if_it_is_for_another_cuda(run):
    command = [*CONVOLUTIONS, "print_kernels", "cnn", "f32"]
    assert "cudnn:" in run(*command).stdout
    assert "cudnn:" not in run(*command, "cudnn").stdout
    assert "cudnn:" not in run(*command, STAND_IN_CUDNN_CUDA=13).stdout


@pytest.mark.parametrize("workload", ["resnet18", "mobilenet_v2"])
def test_no_kernel_only_casts_an_activation_around_a_convolution(workload, run):
    kernels = json.loads(run(*CONVOLUTIONS, "print_kernels", workload, "bf16").stdout)
    casts = [size for name, size in kernels if name.split()[0] in ["Cast", "Pack", "Unfold"]]
    # Only the pictures are large. They are packed for the first layer and its weight's gradient.
    picture_bytes = 256 * 3 * 24 * 24 * (4 + 2)
    assert [size for size in casts if size > 64 << 10] == [picture_bytes] * 2
    assert any("+Relu" in name or "depthwise+Clamp" in name for name, _ in kernels)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"cuda": 12, "packages": ["cuda13", "cuda12"]}, "cuda12"),
        ({"cuda": 13, "packages": ["cuda12", "cuda13"]}, "cuda13"),
        ({"cuda": 13, "packages": ["cuda13", "cuda12"], "STAND_IN_ARCHITECTURE": 70}, "cuda12"),
        ({"cuda": 13, "packages": ["cuda12"]}, "cuda12"),
    ],
)
def test_packages_win_over_the_system_and_the_newest_that_will_run(
    settings, expected, run, stand_ins, tmp_path
):
    for name in ["libnvrtc.so", "libnvrtc.so.12", "libnvrtc.so.13"]:
        shutil.copy(stand_ins / "nvrtc.cpp.so", tmp_path / name)
    for name in ["libcublasLt.so", "libcublasLt.so.12", "libcublasLt.so.13"]:
        shutil.copy(stand_ins / "blas.cpp.so", tmp_path / name)
    done = run(*PROGRAM, "print_libraries", LD_LIBRARY_PATH=f"{tmp_path}:{stand_ins}", **settings)
    libraries = cuda_stand_ins.PACKAGES[expected].values()
    assert set(done.stdout.split()) == {
        str(stand_ins / expected / "nvidia" / library) for library in libraries
    }


def test_the_system_s_libraries_serve_where_no_package_does(run, stand_ins):
    system = stand_ins / "cuda13/nvidia/cu13/lib"
    settings = {"cuda": 13, "packages": [], "LD_LIBRARY_PATH": f"{system}:{stand_ins}"}
    assert str(system / "libcublasLt.so.13") in run(*PROGRAM, "print_libraries", **settings).stdout


def test_the_self_test_passes_on_the_cpu():
    assert "cases agree with the reference" in execute([*WHAAM, "selftest"], 0).stdout


@pytest.mark.parametrize(
    "function",
    [
        "a_step_is_one_launch",
        "values_stay_on_the_device_between_stages",
        "control_flow_agrees_with_the_cpu",
        "options_agree_with_the_cpu",
        "attention_skips_only_masked_tiles",
        "a_failed_step_changes_nothing",
        "matmuls_round_only_on_request",
        "kept_copies_and_shared_launches_change_no_bit",
        "a_step_casts_only_its_input_and_updates_in_few_launches",
        "activations_join_their_matmul_unless_that_hides_nan",
        "a_large_vocabulary_is_fused_with_its_loss",
        "a_sum_over_a_batch_of_one_overwrites_no_operand",
        "a_fork_is_refused",
        "the_onnx_backend_has_the_gpu",
    ],
)
def test_library(function, run):
    run(*PROGRAM, function)


@pytest.mark.parametrize(
    "call",
    [
        "attention_is_three_launches_without_copies",
        "both_directions_share_a_launch_for_each_time_step LSTM",
        "both_directions_share_a_launch_for_each_time_step GRU",
        "stacked_recurrent_layers_keep_their_order",
        "quantised_weights_stay_narrow",
    ],
)
def test_layers(call, run):
    run(sys.executable, cuda_layers_program.__file__, *call.split())


def test_checkpoints_move_between_devices(run, tmp_path):
    run(*PROGRAM, "checkpoints_move", tmp_path)


def test_a_relu_that_drops_nan_is_not_used(run):
    run(*PROGRAM, "activations_join_their_matmul_unless_that_hides_nan", STAND_IN_RELU_DROPS_NAN=1)


def test_a_very_wide_sum_keeps_to_the_limits_of_a_grid(run):
    run(*PROGRAM, "sum_millions_of_columns", STAND_IN_IDLE=1)


def test_a_card_without_tensor_cores_warns(run):
    run(*PROGRAM, "an_old_card_warns", STAND_IN_ARCHITECTURE=75)


def test_the_profile_shows_what_runs_on_the_cpu(run, tmp_path):
    path = tmp_path / "model.onnx"
    run(*PROGRAM, "save_model_without_kernel", path)
    profile = json.loads(run(*WHAAM, "profile", path, "--device", "cuda", "--json").stdout)
    on_cpu = [kernel["name"].startswith("cpu:") for kernel in profile["kernels"]]
    assert any(on_cpu) and not all(on_cpu)


def test_kernels_are_compiled_once_unless_the_cache_is_damaged(run, trace, tmp_path):
    def count_compilations():
        run(*PROGRAM, "a_step_is_one_launch", WHAAM_CACHE=tmp_path)
        return trace.read_text().count("sm_80")

    assert count_compilations() > 1
    assert count_compilations() == 0

    entry = next((tmp_path / "kernels").iterdir())
    entry.write_bytes(entry.read_bytes()[:100])
    assert count_compilations() == 1


def test_an_empty_setting_leaves_the_cache_in_its_usual_place(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(*PROGRAM, "a_step_is_one_launch", WHAAM_CACHE="", XDG_CACHE_HOME=tmp_path / "cache")
    assert any((tmp_path / "cache" / "whaam" / "kernels").iterdir())
    assert not (tmp_path / "kernels").exists()


def test_the_command_trains_the_digits(run, tmp_path):
    arguments = ["--validation", DIGITS / "test.csv", "--epochs", 2, "--lr", 0.01, "--json"]
    losses = {}
    for device in ["cuda", "cpu"]:
        done = run(*TRAIN, "--device", device, *arguments, "--out", tmp_path / f"{device}.onnx")
        losses[device] = json.loads(done.stdout)["loss"]
    assert losses["cuda"] == pytest.approx(losses["cpu"], rel=1e-2)


@pytest.mark.parametrize(("gpus", "uses_nccl"), [(2, True), (1, False)])
def test_each_rank_takes_a_gpu_and_nccl_needs_one_for_each(gpus, uses_nccl, run, trace):
    modes = ["data", "sharded", "pipeline"]
    run(*MPICH, "-n", 2, *PROGRAM, "train_on_ranks", *modes, STAND_IN_GPUS=gpus)
    seen = set(trace.read_text().splitlines())
    assert ("nccl 0" in seen) == uses_nccl
    assert ("device 1" in seen) == (gpus == 2)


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
        ({"packages": []}, "Run `pip install 'whaam[cuda]'`"),
        ({"packages": [], "cuda": 13}, "Run `pip install 'whaam[cuda13]'`"),
        ({"packages": [], "cuda": 13, "STAND_IN_ARCHITECTURE": 70}, "'whaam[cuda]'"),
        ({"packages": ["cuda13"]}, "CUDA 13 is installed, but the driver is too old for it"),
    ],
)
def test_a_failure_says_what_to_do(settings, message, run, tmp_path):
    if "packages" in settings:
        skip_where_installed("libcublasLt.so.12", "libcublasLt.so.13")
    out = tmp_path / "out.onnx"
    done = run(*TRAIN, "--device", "cuda", "--out", out, status=1, **settings)
    assert message in done.stderr
    assert not out.exists()
