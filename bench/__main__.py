"""Compare whaam with other engines on real models.

Each engine runs in its own process, one at a time, with the same number of threads and the same
batch. A training step is the forward pass, mean cross-entropy, the backward pass and AdamW. The
time is the median after warm-up. Times differ between machines, so compare only within one run.

The exit status is 1 if whaam fails or any engines' answers disagree. A peer that fails is reported.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from bench import chart, ranks, report
from bench.comparison import Comparison, compare
from bench.engines import ENGINES, VERSATILE_ENGINES
from bench.job import Mode

# Training batch size and sequence length. Inference uses a batch of one, at the same length.
SIZES = {
    "mlp": (128, 0),
    "cnn": (64, 0),
    "resnet18": (16, 0),
    "mobilenet_v2": (16, 0),
    "minilm": (16, 128),
    "distilbert": (8, 128),
    "distilgpt2": (4, 128),
    "vit": (4, 0),
    "lstm": (32, 64),
}
OTHER_SIZES = {"efficientnet_b0": (8, 0), "smollm2": (2, 128), "gru": (32, 64)}
ENGINE_NAMES = list(dict.fromkeys(name for engines in ENGINES.values() for name in engines))


def positive(text: str) -> int:
    """Parse a count."""
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    models = f"default: all of {', '.join(SIZES)}; there are also {', '.join(OTHER_SIZES)}"
    add("names", nargs="*", metavar="NAME", help=models)
    add("--mode", choices=[*ENGINES, "both"], default="both")
    add("--engines", default=",".join(ENGINE_NAMES), help="default: %(default)s")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="cuda is training only")
    add("--precision", choices=["f32", "bf16", "tf32"], default="f32", help="f32, or training only")
    add("--threads", type=positive, default=len(os.sched_getaffinity(0)), help="default: all cores")
    add("--batch", type=positive, help="instead of each model's own batch size")
    add("--scale", type=positive, default=1, help="multiply the batch sizes by this")
    add("--sequence", type=positive, help="instead of each text model's own length")
    add("--seconds", type=float, default=3, help="to time each engine on each model (default: 3)")
    add("--ranks", type=positive, help="instead, train on this many MPI ranks of one thread")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--chart", type=Path, metavar="FILE", help="also draw the results, as .svg or .png")
    args = parser.parse_intermixed_args()

    chosen = args.engines.split(",")
    for kind, given, known in [
        ("model", args.names, [*SIZES, *OTHER_SIZES]),
        ("engine", chosen, ENGINE_NAMES),
    ]:
        if unknown := [name for name in given if name not in known]:
            parser.error(f"unknown {kind} {unknown[0]!r}; expected one of {', '.join(known)}")
    if args.device == "cuda" and args.ranks:
        parser.error("--ranks measures only the CPU")
    if (args.device, args.precision) == ("cpu", "tf32"):
        parser.error("tf32 needs --device cuda")
    if (args.device, args.precision) != ("cpu", "f32"):
        chosen = [name for name in chosen if name in VERSATILE_ENGINES]
        args.mode = "training"
    args.engines_by_mode = {
        mode: names
        for mode, engines in ENGINES.items()
        if args.mode in (mode, "both") and (names := [name for name in engines if name in chosen])
    }
    if not args.engines_by_mode:
        parser.error(f"none of the engines {args.engines} does {args.mode}")
    for path in filter(None, [args.json, args.chart]):
        if not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    return args


def processor_name() -> str:
    """Return what the processor calls itself."""
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


def gpu_name() -> str:
    """Return the name of the first visible GPU, and leave no context on it."""
    ask = "import torch; print(torch.cuda.get_device_name())"
    done = subprocess.run([sys.executable, "-c", ask], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"PyTorch cannot use a GPU: {done.stderr.splitlines()[-1]}")
    return done.stdout.strip()


def run_mode(mode: Mode, engines: list[str], args: argparse.Namespace) -> list[Comparison]:
    """Compare the engines on each chosen model."""
    sizes = SIZES | OTHER_SIZES
    return [
        compare(
            name,
            mode,
            engines,
            size=args.scale * (args.batch or (sizes[name][0] if mode == "training" else 1)),
            sequence=args.sequence or sizes[name][1],
            threads=args.threads,
            seconds=args.seconds,
            precision=args.precision,
            device=args.device,
        )
        for name in args.names or SIZES
    ]


def write_json(path: Path, processor: str, threads: int, comparisons: list[Comparison]) -> None:
    """Write all that was measured, with the losses but without the logits."""
    results = [asdict(row) for row in comparisons]
    for result, row in zip(results, comparisons, strict=True):
        result["ratios"] = report.ratios(row)
        for measurement in result["measured"].values():
            answer = measurement.pop("answer")
            if result["mode"] == "training":
                measurement["losses"] = answer.tolist()
    document = {"processor": processor, "threads": threads, "results": results}
    path.write_text(json.dumps(document, indent=2) + "\n")


def main() -> int:
    """Run the benchmark and return the exit status."""
    args = parse_arguments()
    processor = gpu_name() if args.device == "cuda" else processor_name()
    if args.ranks:
        print(processor)
        for name in args.names or ["minilm"]:
            size, sequence = (SIZES | OTHER_SIZES)[name]
            print(
                "",
                ranks.table(name, args.batch or size, args.sequence or sequence, args.ranks),
                sep="\n",
            )
        return 0
    comparisons: list[Comparison] = []
    sections = []
    with tempfile.TemporaryDirectory() as cache:
        # Code that an earlier run compiled would hide the time to the first step.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["WHAAM_CACHE"] = cache
        for mode, engines in args.engines_by_mode.items():
            rows = run_mode(mode, engines, args)
            sections.append(report.section(mode, engines, rows))
            comparisons += rows
    isa = f" ({peak.isa})" if (peak := comparisons[0].peak) else ""
    machine = f"{processor}{isa}, threads: {args.threads}, {args.precision}"
    print(machine, *sections, sep="\n\n")
    if args.json:
        write_json(args.json, processor, args.threads, comparisons)
    if args.chart:
        chart.draw(args.chart, machine, comparisons)
    return int(any(row.disagreements or "whaam" in row.failed for row in comparisons))


if __name__ == "__main__":
    sys.exit(main())
