"""Whatever starts several processes, they train together or stop, and none trains alone unseen."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import MPICH, call
from test_distributed import (
    OPEN_MPI,
    TRAIN_DIGITS,
    assert_same_model,
    finish,
    start_command,
    transformer_arguments,
)

PRTERUN = [OPEN_MPI[0].with_name("prterun"), *OPEN_MPI[1:]]
PMI_PORT = [*MPICH, "-pmi-port"]
LIBRARIES = Path(sys.prefix) / "lib"
TORCHRUN = {"WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0", "TORCHELASTIC_RUN_ID": "none"}


def train_digits(folder):
    return [*TRAIN_DIGITS, "--epochs", 1, "--batch-size", 512, "--out", folder / "out.onnx"]


def set_variables(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("launcher", "variables"),
    [
        (PRTERUN, {}),
        (PMI_PORT, {}),
        # In a Slurm job, the ranks inherit the count of the launcher's daemons.
        (PRTERUN, {"SLURM_STEP_NUM_TASKS": "1"}),
        (MPICH, {"WORLD_SIZE": "2", "RANK": "0"}),
        (MPICH, {"WHAAM_MPI_LIBRARY": str(LIBRARIES / "libmpi_abi.so.1")}),
    ],
    ids=["prterun", "pmi-port", "prterun in Slurm", "with PyTorch's variables", "standard ABI"],
)
def test_the_processes_train_as_one(launcher, variables, tmp_path, monkeypatch):
    arguments = [*transformer_arguments(tmp_path, 8), "--epochs", 2, "--lr", 0.01]
    call(*arguments, "--out", tmp_path / "one.onnx")
    set_variables(monkeypatch, variables)
    printed = finish(start_command(launcher, 2, *arguments, "--out", tmp_path / "two.onnx"))
    assert printed.stderr.count("On 2 ranks") == 1
    assert printed.stderr.count("Wrote") == 1
    assert_same_model(tmp_path / "one.onnx", tmp_path / "two.onnx")


@pytest.mark.parametrize("launcher", [PRTERUN, PMI_PORT], ids=["prterun", "pmi-port"])
def test_a_launcher_may_start_only_one(launcher, tmp_path):
    assert "Wrote" in finish(start_command(launcher, 1, *train_digits(tmp_path))).stderr


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (TORCHRUN, "Start them with `mpiexec -n 2`"),
        (TORCHRUN | {"SLURM_STEP_NUM_TASKS": "2"}, "Start them with `mpiexec -n 2`"),
        ({"WORLD_SIZE": "4", "RANK": "3"}, "unset WORLD_SIZE"),
        (
            {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"},
            "started 2 processes, but MPI sees one",
        ),
        ({"PALS_RANKID": "2"}, "started at least 3 processes, but MPI sees one"),
    ],
    ids=["torchrun", "torchrun under srun", "like torchrun", "srun without PMI", "PALS"],
)
def test_a_process_that_cannot_join_stops(variables, message, tmp_path, monkeypatch):
    set_variables(monkeypatch, variables)
    assert message in call(*train_digits(tmp_path), status=1).stderr
    assert not list(tmp_path.iterdir())


def test_one_process_of_torchrun_trains(tmp_path, monkeypatch):
    set_variables(monkeypatch, TORCHRUN | {"WORLD_SIZE": "1"})
    assert "Wrote" in call(*train_digits(tmp_path)).stderr


@pytest.mark.parametrize(
    ("name", "abi_version", "message"),
    [
        ("Some MPI", -1, "'Some MPI' has an unknown ABI"),
        ("MPICH built for a draft", -1, "has an unknown ABI"),
        ("MPICH of the future", 2, "version 2 of the standard ABI"),
    ],
)
def test_a_library_with_an_unknown_abi_is_refused(
    name, abi_version, message, tmp_path, monkeypatch
):
    source = f"""#include <cstdio>
        extern "C" int MPI_Abi_get_version(int *major, int *minor) {{
            *major = {abi_version}; *minor = 0; return 0; }}
        extern "C" int MPI_Get_library_version(char *text, int *length) {{
            *length = std::snprintf(text, 256, "{name}"); return 0; }}"""
    library = tmp_path / "libmpi.so"
    compiler = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
    subprocess.run(compiler, input=source, text=True, check=True)
    monkeypatch.setenv("WHAAM_MPI_LIBRARY", str(library))
    assert message in call(*train_digits(tmp_path), "--distributed", "data", status=1).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux binds ranks to cores")
def test_a_rank_that_is_bound_to_one_core_says_so(tmp_path):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("there is only one core to bind to")
    bound = [*OPEN_MPI, "--bind-to", "hwthread"]
    stderr = finish(start_command(bound, 1, *train_digits(tmp_path))).stderr
    assert "warning: Open MPI has bound this rank to 1 of" in stderr
    assert "--bind-to none" in stderr
    unbound = [*OPEN_MPI, "--bind-to", "none"]
    assert "bound" not in finish(start_command(unbound, 1, *train_digits(tmp_path))).stderr.split()
