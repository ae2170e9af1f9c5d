"""The benchmark's command line: its options, and the checks of how they combine."""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path

from bench.cards import CARDS, Card
from bench.engines import ENGINES, GPU_ONLY_ENGINES, VERSATILE_ENGINES, WHAAM
from bench.job import Mode
from bench.workloads import EXTRA_SIZES, GPU_SIZES, SIZES, Size

DESCRIPTION = """\
Compare whaam with other engines, or with another build of itself, on real models.

Each engine runs in its own process, one at a time, with the same number of threads and the same
batch. A training step is the forward pass, mean cross-entropy, the backward pass and AdamW. The
time is the median after warm-up. Times differ between machines, so compare only within one run.

The exit status is 1 if a build of whaam fails, if any engines' answers disagree, or if --same-bits
or --match finds a difference. Any other engine that fails is only reported.

With --device cuda there are ten models, which have random weights. On a machine with no network,
bring a --wheel, and set BENCH_PYTHON to a Python that has PyTorch, torchvision, Transformers, onnx,
onnxscript and tabulate. The wheel is installed into that.
"""
ENGINE_NAMES = list(dict.fromkeys([*ENGINES["training"], *ENGINES["inference"]]))
DEFAULT_ROUNDS = 4
# The usual batches are sized for a CPU, and would leave a GPU idle.
ESTIMATE_SCALE = 16


@dataclass(frozen=True)
class Arguments:
    """What one run of the benchmark is to do. ``--help`` explains each field."""

    workloads: list[str]
    engines: dict[Mode, list[str]]
    """The modes to run, each with its engines."""
    device: str
    precision: str
    random_weights: bool
    match: bool
    estimate: Card | None
    threads: int
    batch: int | None
    scale: int
    sequence: int | None
    seconds: float
    ranks: int | None
    wheel: Path | None
    baseline: str | None
    rounds: int
    same_bits: bool
    json: Path | None
    chart: Path | None

    def size_of(self, workload: str, mode: Mode) -> Size:
        """Return the size of the batch that the workload gets in this run."""
        sizes = SIZES | EXTRA_SIZES | (GPU_SIZES if self.device == "cuda" else {})
        default = sizes[workload]
        default_batch = default.batch if mode == "training" else 1
        return Size(
            batch=self.scale * (self.batch or default_batch),
            sequence=self.sequence or default.sequence,
        )

    def shape_of(self, workload: str, mode: Mode) -> str:
        """Return that size as the tables show it."""
        size = self.size_of(workload, mode)
        is_text = (SIZES | EXTRA_SIZES)[workload].sequence > 0
        return f"{size.batch} x {size.sequence}" if is_text else str(size.batch)


def positive(text: str) -> int:
    """Parse a count."""
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    """Declare the options."""
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description=DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    models = f"default: all of {', '.join(SIZES)}; there are also {', '.join(EXTRA_SIZES)}"
    add("names", nargs="*", metavar="NAME", help=models)
    add("--mode", choices=[*ENGINES, "both"], default="both")
    add("--engines", default=",".join(ENGINE_NAMES), help="default: %(default)s")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="cuda is training only")
    add("--precision", choices=["f32", "bf16", "tf32"], help="f32 by default, or training only")
    add("--random-weights", action="store_true", help="download no model; implied by --device cuda")
    add("--threads", type=positive, default=len(os.sched_getaffinity(0)), help="default: all cores")
    add("--batch", type=positive, help="instead of each model's own batch size")
    add("--scale", type=positive, help="multiply the batch sizes by this")
    add("--sequence", type=positive, help="instead of each text model's own length")
    add("--seconds", type=float, default=3, help="to time each engine on each model (default: 3)")
    add("--ranks", type=positive, help="instead, train on this many MPI ranks of one thread")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--chart", type=Path, metavar="FILE", help="also draw the results, as .svg or .png")

    add = (
        parser.add_argument_group("instead of timing a GPU")
        .add_mutually_exclusive_group()
        .add_argument
    )
    add("--match", action="store_true", help="compare whaam on --device cuda with whaam on the CPU")
    add(
        "--estimate",
        choices=CARDS,
        help="with no GPU, count a step's launches and bytes, and estimate this card's time;"
        f" by default in bf16 at --scale {ESTIMATE_SCALE}",
    )

    add = parser.add_argument_group("builds of whaam").add_argument
    add("--wheel", type=Path, metavar="FILE", help="measure this wheel, not the working tree")
    add(
        "--baseline",
        metavar="WHEEL_OR_REVISION",
        help="race this build too; with --engines whaam, only the two builds run",
    )
    add("--rounds", type=positive, help=f"of that race, each --seconds (default: {DEFAULT_ROUNDS})")
    add(
        "--same-bits",
        action="store_true",
        help="also check that three training steps give both builds the same losses and weights",
    )
    return parser


def fill_in_defaults(given: argparse.Namespace) -> None:
    """Settle the options whose defaults depend on others."""
    if given.estimate:
        given.device = "cuda"
    elif given.device == "cuda":
        given.random_weights = True
    given.precision = given.precision or ("bf16" if given.estimate else "f32")
    given.scale = given.scale or (ESTIMATE_SCALE if given.estimate else 1)


def check(given: argparse.Namespace) -> None:
    """Raise ValueError for a mistake now, since building and measuring take minutes."""
    engines = given.engines.split(",")
    check_known("model", given.names, [*SIZES, *EXTRA_SIZES])
    if given.random_weights:
        check_known("model with random weights", given.names, list(GPU_SIZES))
    check_known("engine", engines, ENGINE_NAMES)
    if given.device == "cuda" and given.ranks:
        raise ValueError("--ranks measures only the CPU")
    if given.ranks and given.random_weights:
        raise ValueError("--ranks has no --random-weights")
    if given.match and given.device != "cuda":
        raise ValueError("--match needs --device cuda")
    if given.match or given.estimate:
        if given.baseline or given.json or given.chart:
            raise ValueError("--match and --estimate take no --baseline, --json or --chart")
        if WHAAM not in engines:
            raise ValueError("--match and --estimate need whaam among the --engines")
    if given.device == "cpu" and given.precision == "tf32":
        raise ValueError("tf32 needs --device cuda")

    if given.baseline is None:
        if given.same_bits:
            raise ValueError("--same-bits needs --baseline")
        if given.rounds:
            raise ValueError("--rounds needs --baseline")
    elif given.ranks:
        raise ValueError("--ranks cannot race a --baseline")
    elif WHAAM not in engines:
        raise ValueError("--baseline needs whaam among the --engines")

    if given.wheel and not (given.wheel.suffix == ".whl" and given.wheel.is_file()):
        raise ValueError(f"there is no wheel {given.wheel}")
    for path in [given.json, given.chart]:
        if path and not path.parent.is_dir():
            raise ValueError(f"there is no folder {path.parent}")


def check_known(kind: str, names: list[str], known: list[str]) -> None:
    """Raise ValueError for the first name that is not known."""
    for name in names:
        if name not in known:
            raise ValueError(f"unknown {kind} {name!r}; expected one of {', '.join(known)}")


def engines_by_mode(given: argparse.Namespace) -> dict[Mode, list[str]]:
    """Return the chosen engines that can do each chosen mode, or raise ValueError if none can."""
    chosen_engines = given.engines.split(",")
    chosen_mode = given.mode
    if given.device == "cpu":
        chosen_engines = [name for name in chosen_engines if name not in GPU_ONLY_ENGINES]
    if given.device != "cpu" or given.precision != "f32":
        chosen_engines = [name for name in chosen_engines if name in VERSATILE_ENGINES]
        chosen_mode = "training"

    by_mode = {}
    for mode, engines in ENGINES.items():
        names = [name for name in engines if name in chosen_engines]
        if names and chosen_mode in (mode, "both"):
            by_mode[mode] = names
    if not by_mode:
        raise ValueError(f"none of the engines {given.engines} does {chosen_mode}")
    return by_mode


def parse_arguments() -> Arguments:
    """Read the command line, and exit with a message if it is wrong."""
    parser = make_parser()
    given = parser.parse_intermixed_args()
    fill_in_defaults(given)
    try:
        check(given)
        engines = engines_by_mode(given)
    except ValueError as error:
        parser.error(str(error))
    default_workloads = list(GPU_SIZES if given.device == "cuda" else SIZES)
    if given.ranks:
        default_workloads = ["minilm"]
    return Arguments(
        workloads=given.names or default_workloads,
        engines=engines,
        device=given.device,
        precision=given.precision,
        random_weights=given.random_weights,
        match=given.match,
        estimate=CARDS.get(given.estimate),
        threads=given.threads,
        batch=given.batch,
        scale=given.scale,
        sequence=given.sequence,
        seconds=given.seconds,
        ranks=given.ranks,
        wheel=given.wheel,
        baseline=given.baseline,
        rounds=given.rounds or DEFAULT_ROUNDS,
        same_bits=given.same_bits,
        json=given.json,
        chart=given.chart,
    )
