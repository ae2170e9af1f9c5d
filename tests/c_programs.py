"""What the tests of the C library share, whether that is a debug build or an installed one."""

import json
import subprocess
from pathlib import Path

import onnx
from helpers import DIGITS, make_model

ROOT = Path(__file__).parent.parent
HEADER = ROOT / "crates/whaam-c/include/whaam.h"


def run(*command, **options):
    command = [str(part) for part in command]
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compiled(source, flags, folder):
    """The program of one C or C++ file, which must compile without a warning."""
    compiler = ["cc", "-std=c99"] if source.suffix == ".c" else ["c++", "-std=c++17"]
    program = folder / source.stem
    warnings = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    run(*compiler, *warnings, "-g", "-pthread", source, *flags, "-o", program)
    return program


def write_files_for_calls(folder):
    """Write what c/calls.c and npm/training.js read."""
    strings = "(string[n] x) => (string[n] y) { y = Identity(x) }"
    onnx.save(make_model(strings), folder / "strings.onnx")
    for name, side in {"huge": 10**8, "four-gibibytes": 2**15}.items():
        graph = f"""(float x) => (float[a, b] y) {{
            shape = Constant<value_ints = [{side}, {side}]>() y = Expand(x, shape) }}"""
        onnx.save(make_model(graph), folder / f"{name}.onnx")
    lines = (DIGITS / "test.csv").read_text().splitlines(keepends=True)
    (folder / "few.csv").write_text("".join(lines[:31]))


def assert_personalised(output):
    """``output`` is that of an example called personalise, in any language."""
    lines = dict(line.split(": ", 1) for line in output.splitlines())
    assert json.loads(lines["as shipped"])["accuracy"] < 0.6
    assert json.loads(lines["personalised"])["accuracy"] > 0.9
