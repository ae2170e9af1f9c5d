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
# Where NVIDIA's packages put each library, under site-packages/nvidia, by the stand-in's source.
LAYOUTS = {
    12: {"nvrtc.cpp": "cuda_nvrtc/lib/libnvrtc.so.12", "blas.cpp": "cublas/lib/libcublasLt.so.12"},
    13: {"nvrtc.cpp": "cu13/lib/libnvrtc.so.13", "blas.cpp": "cu13/lib/libcublasLt.so.13"},
}
# Each folder that may go on Python's path, with the libraries in it.
PACKAGES = {
    "cuda12": LAYOUTS[12],
    "cuda13": LAYOUTS[13],
    "cudnn": {"cudnn.cpp": "cudnn/lib/libcudnn.so.9"},
    "nccl": {"nccl.cpp": "nccl/lib/libnccl.so.2"},
}


def compile_library(library: Path, *inputs: Path | str) -> None:
    library.parent.mkdir(parents=True, exist_ok=True)
    flags = ["-std=c++17", "-O2", "-Wall", "-Werror", "-shared", "-fPIC"]
    # A fortified longjmp refuses to jump between the stacks of the fibres.
    flags.append("-U_FORTIFY_SOURCE")
    for package in ["cuda_runtime", "cuda_nvrtc"]:
        flags.append(f"-isystem{NVIDIA_PACKAGES / package / 'include'}")
    subprocess.run(["c++", *flags, *inputs, "-o", library], check=True)


def build(folder: Path) -> dict[str, str]:
    """Builds them in ``folder``, and returns the usual ``environment`` for them."""
    driver = folder / "libcuda.so"
    # Kernels are linked to the driver alone, and get the C library's maths through it.
    flags = ["-Wl,-soname,libcuda.so", "-Wl,--no-as-needed", "-lm"]
    compile_library(
        driver,
        SOURCES / "driver.cpp",
        SOURCES / "threads.cpp",
        SOURCES / "instructions.cpp",
        *flags,
    )
    sources = {source for libraries in PACKAGES.values() for source in libraries}
    with ThreadPoolExecutor() as pool:
        builds = [
            pool.submit(compile_library, folder / f"{source}.so", SOURCES / source, driver)
            for source in sources
        ]
    for finished in builds:
        finished.result()

    for package, libraries in PACKAGES.items():
        for source, library in libraries.items():
            path = folder / package / "nvidia" / library
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(folder / f"{source}.so", path)
    shutil.copy(SOURCES / "shim.h", folder)
    return environment(folder)


def environment(folder: Path, cuda: int = 12, packages: list[str] | None = None) -> dict[str, str]:
    """What a new process needs to use the stand-ins in ``folder``, with a driver for ``cuda``.

    It finds the ``packages``, which by default are all for that version.
    """
    if packages is None:
        packages = [f"cuda{cuda}", "cudnn", "nccl"]
    python_path = [str(folder / package) for package in packages]
    if os.environ.get("PYTHONPATH"):
        python_path.append(os.environ["PYTHONPATH"])
    return {
        "LD_LIBRARY_PATH": str(folder),
        "PYTHONPATH": os.pathsep.join(python_path),
        "STAND_IN_FOLDER": str(folder),
        "STAND_IN_NVRTC": str(NVIDIA_PACKAGES / LAYOUTS[cuda]["nvrtc.cpp"]),
        "STAND_IN_VERSION": str(1000 * cuda),
        "WHAAM_CACHE": str(folder / "cache"),
    }
