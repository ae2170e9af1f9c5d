"""The fixtures that give the checks their models, and that report what they measure."""

from collections.abc import Callable
from pathlib import Path

import pytest

from bench import workloads
from bench.zoo import ZOO

FIGURES = pytest.StashKey[list[str]]()


@pytest.fixture(scope="module", params=ZOO)
def workload(request: pytest.FixtureRequest) -> str:
    return str(request.param)


@pytest.fixture(params=workloads.EXPORTERS)
def model(workload: str, request: pytest.FixtureRequest) -> Path:
    return workloads.model_file(workload, request.param)


@pytest.fixture
def model_file() -> Callable[[str], Path]:
    """For test files that also run as a child process, and so must not import PyTorch."""
    return workloads.model_file


@pytest.fixture
def show(request: pytest.FixtureRequest) -> Callable[[str], None]:
    """Add a measured figure to the end of the run's output, whether or not the test passes."""
    figures = request.config.stash.setdefault(FIGURES, [])
    return lambda figure: figures.append(f"{request.node.name}: {figure}")


def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, config: pytest.Config
) -> None:
    terminalreporter.section("measured")
    terminalreporter.line("\n".join(config.stash.get(FIGURES, [])))
