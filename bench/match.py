"""Check whaam's GPU against its CPU on real models: gradients, losses, and the same bits twice."""

from bench import report
from bench.arguments import Arguments
from bench.comparison import prepared_job
from bench.engines import Engine
from bench.job import FINGERPRINT_STEPS, Failure, Match

# How far the losses may be from the CPU's in f32, as a share of them.
LOSS_TOLERANCES = {"f32": 1e-3, "tf32": 2e-2, "bf16": 2e-2}


def verdict(outcome: Match | Failure, precision: str) -> str | None:
    """Say what is wrong with one model's outcome, if anything is."""
    if isinstance(outcome, Failure):
        return f"failed: {outcome.reason}"
    if not outcome.loss_error <= LOSS_TOLERANCES[precision]:  # NaN is too far as well.
        return f"the losses are over {LOSS_TOLERANCES[precision]:.0e} apart"
    if not outcome.repeats:
        return "a second run gives other bits"
    return None


def run(arguments: Arguments) -> bool:
    """Print a row for each workload, and return whether all match."""
    rows = []
    problems = []
    for workload in arguments.workloads:
        with prepared_job(workload, "training", arguments) as job:
            outcome: Match | Failure = Engine("whaam:match").ask(job)
        problems.append(verdict(outcome, arguments.precision))
        row = {"Model": workload, "Matches": f"no: {problems[-1]}" if problems[-1] else "yes"}
        if isinstance(outcome, Match):
            row["Gradients"] = f"{outcome.gradient_error:.1e}"
            row["Losses"] = f"{outcome.loss_error:.1e}"
            row["Same bits twice"] = "yes" if outcome.repeats else "no"
        rows.append(row)
    caption = f"Distance from the CPU in f32 over {FINGERPRINT_STEPS} steps, as a share of its norm"
    print(report.table(caption, rows))
    return not any(problems)
