"""whaam's use of cuDNN and the stand-in for it, against the real library that PyTorch brings."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bench import workloads
from tests import cuda_stand_ins

NVIDIA = cuda_stand_ins.NVIDIA_PACKAGES
SOURCES = Path(__file__).with_name("cudnn")
INCLUDES = [SOURCES, NVIDIA / "cudnn/include", NVIDIA / "cu13/include"]
FLAGS = ["-std=c++17", "-w", *(f"-I{folder}" for folder in INCLUDES)]

COMMON_PROPERTIES = {
    "warpSize": 32,
    "maxSharedMemoryPerBlock": 48 << 10,
    "reservedSharedMemoryPerBlock": 1024,
    "oversizedSharedMemoryPerBlock": 0,
    "maxRegistersPerSM": 65536,
    "regsPerBlock": 65536,
    "maxCtasPerSM": 32,
    "maxThreadsPerBlock": 1024,
    "maxThreadsPerSM": 2048,
    "maxBlockSize": [1024, 1024, 64],
    "maxGridSize": [2**31 - 1, 65535, 65535],
    "totalGlobalMem": 80 << 30,
    "memoryBusWidth": 5120,
    "supportCoopLaunch": 1,
    "isTccDriver": 0,
    "pciDeviceId": 0,
    "cudaDeviceId": 0,
    "driverVer": 13000,
}
DEVICES = {
    "A100": {
        "deviceVer": 800,
        "multiProcessorCount": 108,
        "maxSharedMemoryPerBlockOptin": 163 << 10,
        "smClockRateKHz": 1_410_000,
        "memClockRateKHz": 1_593_000,
        "l2CacheSize": 40 << 20,
    },
    "H100": {
        "deviceVer": 900,
        "multiProcessorCount": 132,
        "maxSharedMemoryPerBlockOptin": 227 << 10,
        "smClockRateKHz": 1_980_000,
        "memClockRateKHz": 2_619_000,
        "l2CacheSize": 50 << 20,
    },
}

PLAN = """
import json, sys, numpy, whaam
batch = dict(numpy.load(sys.argv[2]))
names = {}
for precision in ["f32", "tf32", "bf16"]:
    loss = whaam.CrossEntropy("logits")
    trainer = whaam.Trainer(sys.argv[1], loss=loss, device="cuda", precision=precision)
    names[precision] = [kernel["name"] for kernel in trainer.plan(batch)["kernels"]]
print(json.dumps(names))
"""


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    cuda_stand_ins.build(folder)
    library = folder / "real-cudnn/nvidia/cudnn/lib/libcudnn.so.9"
    library.parent.mkdir(parents=True)
    source = SOURCES / "without_gpu.cpp"
    subprocess.run(["c++", *FLAGS, "-shared", "-fPIC", source, "-o", library], check=True)

    # A part of cuDNN loads only beside a driver. All calls of this one fail.
    part = NVIDIA / "cudnn/lib/libcudnn_engines_runtime_compiled.so.9"
    imports = subprocess.check_output(["nm", "--dynamic", "--undefined-only", part], text=True)
    driver = "".join(
        f"int {name}() {{ return 3; }}\n" for name in re.findall(r" (cu[A-Z]\w+)", imports)
    )
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=driver, text=True, check=True)
    return folder


def test_the_stand_in_has_the_constants_of_the_header():
    declared = re.findall(r"(CUDNN_\w+) = (\d+)", (cuda_stand_ins.SOURCES / "cudnn.h").read_text())
    assert len(declared) > 80
    source = "#include <cudnn_graph.h>\n"
    source += "".join(f"static_assert({name} == {value});\n" for name, value in declared)
    subprocess.run(
        ["c++", *FLAGS, "-fsyntax-only", "-xc++", "-"], input=source.encode(), check=True
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["cnn", "resnet18", "mobilenet_v2"])
def test_the_real_library_has_an_algorithm_wherever_the_stand_in_has(
    name, device, stand_ins, tmp_path, show
):
    batch = tmp_path / "batch.npz"
    workloads.write_batch(batch, name, workloads.Size(16 * workloads.SIZES[name].batch))

    def plan(cudnn):
        environment = os.environ | cuda_stand_ins.environment(stand_ins, 13, ["cuda13", cudnn])
        environment["REAL_CUDNN"] = str(NVIDIA / "cudnn/lib/libcudnn.so.9")
        properties = COMMON_PROPERTIES | DEVICES[device] | {"deviceName": device}
        environment["REAL_CUDNN_DEVICE"] = json.dumps(properties)
        command = [sys.executable, "-c", PLAN, workloads.model_file(name), batch]
        done = subprocess.run(command, env=environment, capture_output=True, check=False)
        assert done.returncode == 0, done.stderr[-2000:].decode()
        return json.loads(done.stdout)

    real = plan("real-cudnn")
    expected = plan("cudnn")
    assert real["bf16"] == expected["bf16"]
    for precision, names in real.items():
        calls, wanted = (
            sum(name.startswith("cudnn:") for name in kernels)
            for kernels in (names, expected[precision])
        )
        assert wanted > 0
        show(f"{precision}: cuDNN takes {calls} of {wanted} convolutions")
