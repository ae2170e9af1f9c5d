"""Builds the stand-ins for NVIDIA's driver and libraries that tests/cuda holds."""

import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent / "cuda"
NVIDIA = Path(sysconfig.get_path("purelib")) / "nvidia"
# whaam must find two of them as it finds NVIDIA's Python packages.
LIBRARIES = {
    "libnvrtc.so": "nvrtc.cpp",
    "packages/nvidia/cublas/lib/libcublasLt.so.12": "blas.cpp",
    "packages/nvidia/nccl/lib/libnccl.so.2": "nccl.cpp",
}


def link(library, *inputs):
    library.parent.mkdir(parents=True, exist_ok=True)
    flags = ["-std=c++17", "-O2", "-Wall", "-Werror", "-U_FORTIFY_SOURCE", "-shared", "-fPIC"]
    flags += [f"-isystem{NVIDIA / part / 'include'}" for part in ["cuda_runtime", "cuda_nvrtc"]]
    soname = f"-Wl,-soname,{library.name}"
    subprocess.run(["c++", *flags, soname, *inputs, "-o", library], check=True)


def build(folder):
    """Returns the environment in which a new process uses them."""
    driver = folder / "libcuda.so"
    link(driver, SOURCES / "driver.cpp", SOURCES / "threads.cpp", "-Wl,--no-as-needed", "-lm")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda own: link(folder / own, SOURCES / LIBRARIES[own], driver), LIBRARIES))
    shutil.copy(SOURCES / "shim.h", folder)
    return {
        "LD_LIBRARY_PATH": str(folder),
        "PYTHONPATH": str(folder / "packages"),
        "STAND_IN_FOLDER": str(folder),
        "WHAAM_CACHE": str(folder / "cache"),
    }
