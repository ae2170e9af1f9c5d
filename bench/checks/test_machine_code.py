"""The machine code that NVRTC makes of the GPU's hottest kernels, as NVIDIA's cuobjdump shows it.

The stand-ins run one of the steps below, compute nothing, and keep each kernel's binaries. To check
another kernel, write a step that uses it, and a test that says what its code must contain.
"""

import importlib.metadata
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests import cuda_stand_ins

ARCHITECTURES = ["sm_80", "sm_90"]
TESTS = Path(cuda_stand_ins.__file__).parent

TENSOR_INSTRUCTION = r"HMMA\.16816\.F32\.BF16"
# A load of 16 bytes, to registers or straight to shared memory.
WIDE_LOAD = r"LDG(STS)?\.E\S*\.128"
WIDE_STORE = r"STG\.E\S*\.128"
LOCAL_ACCESS = r"\b(LDL|STL)\b"

ATTENTION_STEP = """
import sys, whaam
from test_attention import attention_layer, padded
width = int(sys.argv[1])
model = attention_layer(sys.argv[2], width, sys.argv[3])
batch = padded(200, width)
passes = {"structure-masks": sys.argv[4] == "zoned"}
trainer = whaam.Trainer(model, loss=whaam.MSE("y"), device="cuda", precision="bf16", passes=passes)
trainer.step(batch | {"labels": batch["x"]})
"""

RECURRENT_STEP = """
import sys, whaam
from helpers import make_model, normal
op, gates = sys.argv[1], int(sys.argv[2])
graph = f"(float[3, 64, 32] x) => (float[3, 1, 64, 256] y) {{ y = {op}(x, w, r) }}"
model = make_model(graph, w=normal(1, gates * 256, 32), r=normal(1, gates * 256, 256))
trainer = whaam.Trainer(model, loss=whaam.MSE("y"), device="cuda", precision="bf16")
trainer.step({"x": normal(3, 64, 32), "labels": normal(3, 1, 64, 256)})
"""

QUANTISED_STEP = """
import sys, numpy, whaam
from helpers import build, normal
bits, rows = map(int, sys.argv[1:])
feed = {"x": normal(rows, 1024)}
product = f"com.microsoft.MatMulNBits<K = 1024, N = 64, bits = {bits}, block_size = 32>"
codes = numpy.ones((64, 32, 4 * bits), numpy.uint8)
model = build(f"y = {product}(x, codes, scales)", feed, codes=codes, scales=normal(64 * 32))
whaam.Session(model, device="cuda", precision="bf16").run(feed)
"""

DENSE_STEP = """
import numpy as np, whaam
from helpers import make_model, normal
graph = '''(int64[n] x) => (float[n, 4099] y) {
    e = Gather(table, x)  a = Gemm(e, w, b)  g = Gelu(a)  p = Gemm(g, w, c)
    s = Add(p, a)  h = LayerNormalization(s, scale, b)
    tied = Transpose(table)  y = MatMul(h, tied)
}'''
vectors = {name: normal(768) for name in ["b", "c", "scale"]}
model = make_model(graph, table=normal(4099, 768), w=normal(768, 768), **vectors)
options = {"optimizer": whaam.AdamW(), "device": "cuda", "precision": "bf16"}
trainer = whaam.Trainer(model, loss=whaam.CrossEntropy("y"), **options)
trainer.step({"x": np.arange(2048), "labels": np.arange(2048)})
"""


@dataclass
class Kernel:
    """One kernel, compiled for one architecture."""

    name: str
    registers: int
    local_bytes: int
    instructions: str

    def has(self, pattern):
        return re.search(pattern, self.instructions) is not None

    def check(self, *patterns):
        """It must have an instruction for each pattern, and keep all its variables in registers."""
        for pattern in patterns:
            assert self.has(pattern), f"{self.name} lacks {pattern}"
        assert self.local_bytes == 0 and not self.has(LOCAL_ACCESS), f"{self.name} spills"


def tool_path(name):
    files = importlib.metadata.files(f"nvidia-cuda-{name}")
    return next(Path(file.locate()) for file in files if file.name == name)


def disassemble(name, binary):
    command = [tool_path("cuobjdump"), "--dump-resource-usage", "--dump-sass", binary]
    environment = os.environ | {"NVDISASM_PATH": str(tool_path("nvdisasm").parent)}
    listing = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    usage = dict(re.findall(r"\b(REG|STACK|LOCAL):(\d+)", listing.stdout))
    local_bytes = int(usage["STACK"]) + int(usage["LOCAL"])
    return Kernel(name, int(usage["REG"]), local_bytes, listing.stdout)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    return cuda_stand_ins.build(tmp_path_factory.mktemp("cuda"))


@pytest.fixture
def compiled(stand_ins, tmp_path, show):
    """Runs a step, and returns the kernels whose bodies call one of the library's ``functions``.

    The cache is shared, so a kernel that an earlier step has compiled does not count.
    """

    def kernels_of(step, arguments, functions):
        environment = os.environ | stand_ins
        environment["PYTHONPATH"] += os.pathsep + str(TESTS)
        environment["STAND_IN_IDLE"] = "1"
        environment["STAND_IN_SECOND_TARGET"] = f"--gpu-architecture={ARCHITECTURES[1]}"
        environment["STAND_IN_MACHINE_CODE"] = str(tmp_path)
        command = [sys.executable, "-c", step, *map(str, arguments)]
        subprocess.run(command, env=environment, check=True)

        kernels = []
        for function in functions:
            sources = [path for path in tmp_path.glob("*.cu") if function in body_of(path)]
            assert sources, f"no new kernel calls {function}"
            for source in sources:
                for architecture in ARCHITECTURES:
                    binary = source.with_suffix(f".{architecture}.cubin")
                    kernels.append(disassemble(f"{function} for {architecture}", binary))
        show("registers " + ", ".join(str(kernel.registers) for kernel in kernels))
        return kernels

    return kernels_of


def body_of(source):
    """The kernel's own text, without the libraries before it."""
    text = source.read_text()
    return text.rpartition("void run_job" if "void run_job" in text else "__global__")[2]


@pytest.mark.parametrize("width", [32, 64, 128])
@pytest.mark.parametrize(
    ("mask", "dropout", "form"),
    [
        ("", "", "zoned"),
        ("padding", "constant", "zoned"),
        ("compared", "", "zoned"),
        ("both-sides", "constant", "zoned"),
        ("both-sides", "constant", "dense"),
        ("segments", "", "zoned"),
    ],
)
def test_attention(width, mask, dropout, form, compiled):
    functions = ["flash_attention", "flash_query_grad", "flash_key_grad"]
    for kernel in compiled(ATTENTION_STEP, [width, mask, dropout, form], functions):
        kernel.check(TENSOR_INSTRUCTION, r"LDSM\.16\.M88\.4", WIDE_LOAD, WIDE_STORE)


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU<linear_before_reset = 1>", 3)])
def test_recurrent_steps(op, gates, compiled):
    for kernel in compiled(RECURRENT_STEP, [op, gates], [f"StepTile<{gates},", "StepTile<1,"]):
        kernel.check(TENSOR_INSTRUCTION, WIDE_LOAD)


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_matmuls_of_few_rows(bits, rows, compiled):
    for kernel in compiled(QUANTISED_STEP, [bits, rows], ["multiply_rows"]):
        kernel.check(WIDE_LOAD)
        # Converting the codes would take a slow instruction each.
        assert not kernel.has(r"\bI2F")


@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_weights_are_decoded(bits, compiled):
    for kernel in compiled(QUANTISED_STEP, [bits, 64], ["weight.decode"]):
        kernel.check(WIDE_STORE)


def test_norms_sums_the_loss_and_updates(compiled):
    functions = ["store_column_sums", "cross_entropy_and_grad", "load_vector<8>"]
    for kernel in compiled(DENSE_STEP, [], functions):
        # A launch with several jobs reads its addresses from a table, so its loads are generic.
        kernel.check(r"\bLDG?\.E\S*\.128")
