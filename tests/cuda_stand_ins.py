"""Builds the stand-ins for NVIDIA's driver and libraries, whose sources are in tests/cuda.

A process that loads them in place of the real ones runs the GPU back end on the host. Building them
needs a C++ compiler, and the headers in NVIDIA's Python packages.
"""

import os
import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent / "cuda"
NVIDIA_PACKAGES = Path(sysconfig.get_path("purelib")) / "nvidia"
# The source of each library. Two are laid out as NVIDIA's Python packages, which tests the search
# for those. The stand-in for NVRTC has another name than the real one, because it calls that.
LIBRARY_SOURCES = {
    "libnvrtc.so": "nvrtc.cpp",
    "packages/nvidia/cublas/lib/libcublasLt.so.12": "blas.cpp",
    "packages/nvidia/nccl/lib/libnccl.so.2": "nccl.cpp",
}


def compile_library(library, *inputs):
    library.parent.mkdir(parents=True, exist_ok=True)
    flags = ["-std=c++17", "-O2", "-Wall", "-Werror", "-shared", "-fPIC"]
    # A fortified longjmp refuses to jump between the stacks of the fibres.
    flags.append("-U_FORTIFY_SOURCE")
    for package in ["cuda_runtime", "cuda_nvrtc"]:
        flags.append(f"-isystem{NVIDIA_PACKAGES / package / 'include'}")
    flags.append(f"-Wl,-soname,{library.name}")
    subprocess.run(["c++", *flags, *inputs, "-o", library], check=True)


def build(folder):
    """Builds them in ``folder``, and returns the environment in which a new process uses them."""
    driver = folder / "libcuda.so"
    # Kernels are linked to the driver alone, and get the C library's maths through it.
    keep_maths = ["-Wl,--no-as-needed", "-lm"]
    compile_library(driver, SOURCES / "driver.cpp", SOURCES / "threads.cpp", *keep_maths)
    with ThreadPoolExecutor() as pool:
        builds = [
            pool.submit(compile_library, folder / library, SOURCES / source, driver)
            for library, source in LIBRARY_SOURCES.items()
        ]
    for finished in builds:
        finished.result()
    shutil.copy(SOURCES / "shim.h", folder)

    python_path = [str(folder / "packages")]
    if os.environ.get("PYTHONPATH"):
        python_path.append(os.environ["PYTHONPATH"])
    return {
        "LD_LIBRARY_PATH": str(folder),
        "PYTHONPATH": os.pathsep.join(python_path),
        "STAND_IN_FOLDER": str(folder),
        "WHAAM_CACHE": str(folder / "cache"),
    }
