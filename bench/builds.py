"""Install the builds of whaam that the benchmark measures.

The current build goes into the peers' environment. A baseline goes into a folder of its own, which
its workers put first on their path. So the two builds run on the same Python and the same NumPy.
"""

import hashlib
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from bench.job import ROOT

BASELINES = ROOT / "target" / "baselines"


@dataclass(frozen=True)
class Baseline:
    """Another build of whaam, installed apart from the current one."""

    name: str
    """Its wheel's path, or its commit."""
    folder: Path
    """The folder that holds its package."""


def pip(*arguments: str | Path, cargo_target: Path | None = None) -> None:
    """Run pip, and exit if it fails. Its output stays out of the report."""
    environment = dict(os.environ)
    if cargo_target:
        environment["CARGO_TARGET_DIR"] = str(cargo_target)
    command = [sys.executable, "-m", "pip", "--quiet", *map(str, arguments)]
    if subprocess.run(command, env=environment, stdout=sys.stderr, check=False).returncode:
        sys.exit(f"pip could not install {arguments[-1]}")


def install_current(wheel: Path | None) -> None:
    """Install the wheel, or else build the working tree. Nothing is kept from an earlier run.

    No extra is needed for a GPU, since whaam finds the libraries that PyTorch has brought.
    """
    source = wheel.resolve() if wheel else ROOT
    if wheel:
        # Without force, pip would keep an installed build that has the same version number.
        pip("install", "--force-reinstall", "--no-deps", source)
    else:
        print("Building whaam", file=sys.stderr)
    pip("install", source)


def install_baseline(wheel_or_revision: str) -> Baseline:
    """Install a wheel or build a Git revision, unless an earlier run has done so."""
    if wheel_or_revision.endswith(".whl"):
        return install_wheel(Path(wheel_or_revision))
    return install_revision(wheel_or_revision)


def install_wheel(wheel: Path) -> Baseline:
    """Install under the hash of the contents, since all builds of a version have one file name."""
    if not wheel.is_file():
        sys.exit(f"there is no wheel {wheel}")
    folder = BASELINES / hashlib.sha256(wheel.read_bytes()).hexdigest()
    if not folder.exists():
        install_apart(wheel.resolve(), folder)
    return Baseline(str(wheel), folder)


def install_revision(revision: str) -> Baseline:
    """Build a copy of the revision's files, and leave the working tree alone."""
    command = ["git", "rev-parse", "--verify", "--quiet", f"{revision}^{{commit}}"]
    found = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    if found.returncode:
        sys.exit(f"{revision!r} is neither a wheel nor a revision of this repository")
    commit = found.stdout.strip()

    folder = BASELINES / commit
    if not folder.exists():
        print(f"Building the baseline, {commit}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as checkout:
            archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
            subprocess.run(["tar", "-x", "-C", checkout], input=archive, check=True)
            install_apart(Path(checkout), folder)
    return Baseline(commit, folder)


def install_apart(source: Path, folder: Path) -> None:
    """Install a wheel or a source tree into ``folder``, which appears only once it is complete."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        staged = Path(scratch, "packages")
        # Cargo goes by the files' times, so in a shared target folder it could take the working
        # tree's crates for the baseline's.
        cargo_target = Path(scratch, "cargo")
        pip("install", "--no-deps", "--target", staged, source, cargo_target=cargo_target)
        # Otherwise the workers would import the current build, and race it against itself.
        if not (staged / "whaam" / "__init__.py").is_file():
            sys.exit(f"{source} is not a build of whaam")
        staged.rename(folder)
