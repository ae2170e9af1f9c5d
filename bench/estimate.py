"""Count what a GPU would do in a training step, and estimate its time. No GPU is needed.

whaam plans each model on the stand-ins for NVIDIA's libraries, and nothing is computed.
"""

import tempfile
from pathlib import Path

from bench import report
from bench.arguments import Arguments
from bench.cards import Card
from bench.comparison import prepared_job
from bench.engines import Engine
from bench.job import Failure, PlannedKernel
from tests import cuda_stand_ins

# An assumption: the gap between two kernels of a CUDA graph.
LAUNCH_SECONDS = 2e-6


def estimated_seconds(kernels: list[PlannedKernel], card: Card, precision: str) -> float:
    """Give each kernel the longer of its traffic and its arithmetic, both at the peak rate."""
    total = 0.0
    for kernel in kernels:
        traffic = kernel.bytes / (card.tb_per_s * 1e12)
        arithmetic = kernel.flops / (card.tflops[precision] * 1e12)
        total += LAUNCH_SECONDS + max(traffic, arithmetic)
    return total


def counts(kernels: list[PlannedKernel], card: Card, precision: str) -> report.Row:
    """Return the cells of one model."""
    return {
        "Launches": str(len(kernels)),
        "GB moved": report.figure(sum(kernel.bytes for kernel in kernels) / 1e9),
        "TFLOP": report.figure(sum(kernel.flops for kernel in kernels) / 1e12),
        "Ops on the CPU": str(sum(kernel.name.startswith("cpu:") for kernel in kernels)),
        "Estimated ms": report.figure(estimated_seconds(kernels, card, precision) * 1e3),
    }


def run(arguments: Arguments, card: Card) -> bool:
    """Print a row for each workload, and return whether all could be planned."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        variables = cuda_stand_ins.build(Path(folder))
        variables["STAND_IN_ARCHITECTURE"] = str(card.architecture)
        engine = Engine("whaam:plan", variables=variables)
        for workload in arguments.workloads:
            with prepared_job(workload, "training", arguments) as job:
                outcome: list[PlannedKernel] | Failure = engine.ask(job)
            row = {"Model": workload, "Batch": arguments.shape_of(workload, "training")}
            if isinstance(outcome, Failure):
                rows.append(row | {"Failure": outcome.reason})
            else:
                rows.append(row | counts(outcome, card, arguments.precision))

    print(report.table(f"The plan of one training step in {arguments.precision}", rows))
    print(
        f"\nThe times are estimates for an {card.name}, and no GPU produced them. They assume"
        f" {card.tb_per_s} TB/s, {card.tflops[arguments.precision]} TFLOP/s and"
        f" {LAUNCH_SECONDS * 1e6:.0f} microseconds for each launch. Real kernels stay below the"
        " peak rates, a library's call may launch several, and the batch's upload is left out."
    )
    return not any("Failure" in row for row in rows)
