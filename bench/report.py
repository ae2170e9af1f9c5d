"""The benchmark's results, as Markdown tables."""

from collections.abc import Callable
from statistics import geometric_mean, median

from tabulate import tabulate

from bench.comparison import Comparison
from bench.engines import BASELINE, BUILDS, WHAAM
from bench.job import FINGERPRINT_STEPS, Measurement
from bench.same_bits import Verdict

Row = dict[str, str]
"""A table's cells, by the heading of their column."""


def section(
    mode: str, engines: list[str], comparisons: list[Comparison], *, with_baseline: bool
) -> str:
    """Return every table of the mode, and then what went wrong."""
    peers = [engine for engine in engines if engine != WHAAM]
    columns = [*BUILDS, *peers] if with_baseline else engines

    times = []
    memory = []
    first_steps = []
    notes = []
    for comparison in comparisons:
        model = {"Model": comparison.workload}
        step_times = cells(comparison, columns, show_step_time)
        times.append(model | {"Batch": comparison.shape} | step_times | limits(comparison))
        memory.append(model | cells(comparison, columns, show_memory))
        first_steps.append(model | cells(comparison, columns, show_first_step))
        notes += [f"- {comparison.workload}: {note}" for note in notes_on(comparison)]

    parts = [f"## {mode.capitalize()}", table("Median milliseconds per step", times)]
    if with_baseline:
        caption = "The baseline's time over whaam's in the same round; above 1, whaam is faster"
        parts.append(table(caption, race_rows(comparisons)))
    if WHAAM in engines and (peers or not with_baseline):
        caption = "Each time over whaam's; above 1, whaam is faster"
        parts.append(table(caption, ratio_rows(peers, comparisons)))
    parts.append(table("Peak MB of the process on the host (and MB after its imports)", memory))
    if shares := memory_rows(comparisons):
        parts.append(table("whaam's peak memory over a peer's; below 1, whaam needs less", shares))
    parts.append(table("Seconds from loading the model to the end of the first step", first_steps))
    parts.append("\n".join(notes))
    return "\n\n".join(parts).strip()


def same_bits_section(verdicts: list[Verdict]) -> str:
    """Return a table of which workloads the two builds train alike."""
    rows = [
        {
            "Model": verdict.workload,
            "Weights compared": str(verdict.compared_weights),
            "Same bits": "no: " + "; ".join(verdict.problems) if verdict.problems else "yes",
        }
        for verdict in verdicts
    ]
    caption = f"Each loss of {FINGERPRINT_STEPS} training steps and the weights after them"
    return f"## Same bits\n\n{table(caption, rows)}"


def cells(comparison: Comparison, engines: list[str], show: Callable[[Measurement], str]) -> Row:
    """Return a cell for each engine."""
    row = {}
    for engine in engines:
        if engine in comparison.measured:
            row[engine] = show(comparison.measured[engine])
        elif engine in comparison.failed:
            row[engine] = "failed"
        else:
            # The race ended when the other build failed.
            row[engine] = "-"
    return row


def show_step_time(measurement: Measurement) -> str:
    return figure(measurement.step_ms)


def show_memory(measurement: Measurement) -> str:
    return f"{measurement.peak_mb:.0f} ({measurement.imports_mb:.0f})"


def show_first_step(measurement: Measurement) -> str:
    return f"{measurement.first_step_s:.2f}"


def limits(comparison: Comparison) -> Row:
    """Return the columns that say how fast a step could be."""
    row = {}
    if comparison.floor_ms is not None:
        row["Floor"] = figure(comparison.floor_ms)
    if comparison.work:
        row["Forward GFLOP"] = figure(comparison.work.forward_gflop)
    if comparison.peak:
        row["Peak GFLOP/s"] = figure(comparison.peak.gflops)
        row["Peak GB/s"] = figure(comparison.peak.gb_per_s)
    return row


def ratios(comparison: Comparison) -> dict[str, float]:
    """Return the other engines' times and the floor, as multiples of whaam's time."""
    if WHAAM not in comparison.measured:
        return {}
    times = {name: peer.step_ms for name, peer in comparison.peers.items()}
    if times:
        times["Fastest peer"] = min(times.values())
    if comparison.floor_ms is not None:
        times["Floor"] = comparison.floor_ms

    whaam_ms = comparison.measured[WHAAM].step_ms
    by_column = {column: time / whaam_ms for column, time in times.items()}
    if comparison.round_ratios:
        by_column[BASELINE] = median(comparison.round_ratios)
    return by_column


def ratio_rows(peers: list[str], comparisons: list[Comparison]) -> list[Row]:
    """Return a row of ratios for each workload, and one of their geometric means."""
    rows = [{"Model": comparison.workload} for comparison in comparisons]
    means = {"Model": "Geometric mean"}
    for column in [*peers, "Fastest peer", "Floor"]:
        values = [ratios(comparison).get(column) for comparison in comparisons]
        for row, value in zip(rows, values, strict=True):
            row[column] = "-" if value is None else f"{value:.2f}"
        means[column] = mean_cell(values, decimals=2)
    return [*rows, means]


def race_rows(comparisons: list[Comparison]) -> list[Row]:
    """Return each workload's median ratio, beside the extremes that show the machine's noise."""
    rows = []
    for comparison in comparisons:
        row = {"Model": comparison.workload, "Median": "-"}
        if comparison.round_ratios:
            row["Median"] = f"{median(comparison.round_ratios):.3f}"
            row["Lowest"] = f"{min(comparison.round_ratios):.3f}"
            row["Highest"] = f"{max(comparison.round_ratios):.3f}"
        rows.append(row)
    medians = [ratios(comparison).get(BASELINE) for comparison in comparisons]
    return [*rows, {"Model": "Geometric mean", "Median": mean_cell(medians, decimals=3)}]


def mean_cell(values: list[float | None], decimals: int) -> str:
    """Show the geometric mean of a column, and how many rows it covers if some are missing."""
    known = [value for value in values if value is not None]
    if not known:
        return "-"
    coverage = f" ({len(known)} of {len(values)})" if len(known) < len(values) else ""
    return f"{geometric_mean(known):.{decimals}f}{coverage}"


def memory_rows(comparisons: list[Comparison]) -> list[Row]:
    """Compare whole processes with the lowest peer's, and with PyTorch's without the imports."""
    rows = []
    for comparison in comparisons:
        whaam = comparison.measured.get(WHAAM)
        if not whaam or not comparison.peers:
            continue
        lowest_mb = min(peer.peak_mb for peer in comparison.peers.values())
        row = {"Model": comparison.workload, "Lowest peer": f"{whaam.peak_mb / lowest_mb:.2f}"}
        if pytorch := comparison.peers.get("pytorch"):
            share = (whaam.peak_mb - whaam.imports_mb) / (pytorch.peak_mb - pytorch.imports_mb)
            row["pytorch, without imports"] = f"{share:.2f}"
        rows.append(row)
    return rows


def notes_on(comparison: Comparison) -> list[str]:
    """List the workload's failures and disagreements."""
    notes = [f"{engine} failed: {reason}" for engine, reason in comparison.failed.items()]
    notes += comparison.disagreements
    if len(comparison.measured) == 1:
        notes.append("its answers were not checked, as only one engine ran")
    return notes


def table(caption: str, rows: list[Row]) -> str:
    """Return a captioned Markdown table."""
    body = tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True)
    return f"{caption}:\n\n{body}"


def figure(value: float) -> str:
    """Show three significant digits, or the whole number if it has more."""
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
