"""The results of one mode, as Markdown."""

from collections.abc import Callable, Mapping, Sequence
from statistics import geometric_mean

from tabulate import tabulate

from bench.comparison import Comparison
from bench.job import Measurement


def section(mode: str, engines: list[str], comparisons: list[Comparison]) -> str:
    """Return every table of the mode, and then what went wrong."""

    def cells(row: Comparison, show: Callable[[Measurement], str]) -> dict[str, str]:
        return {e: show(row.measured[e]) if e in row.measured else "failed" for e in engines}

    times, memory, first_steps = [], [], []
    for row in comparisons:
        name = {"Model": row.workload}
        times.append(
            name | {"Batch": row.shape} | cells(row, lambda m: figure(m.step_ms)) | limits(row)
        )
        memory.append(name | cells(row, lambda m: f"{m.peak_mb:.0f} ({m.imports_mb:.0f})"))
        first_steps.append(name | cells(row, lambda m: f"{m.first_step_s:.2f}"))

    parts = [f"## {mode.capitalize()}", table("Median milliseconds per step", times)]
    if "whaam" in engines:
        peers = [engine for engine in engines if engine != "whaam"]
        caption = "Each time over whaam's; above 1, whaam is faster"
        parts.append(table(caption, ratio_rows(peers, comparisons)))
    parts.append(table("Peak MB of the process on the host (and MB after its imports)", memory))
    if shares := memory_rows(comparisons):
        parts.append(table("whaam's peak memory over a peer's; below 1, whaam needs less", shares))
    parts.append(table("Seconds from loading the model to the end of the first step", first_steps))
    parts.append("\n".join(f"- {row.workload}: {n}" for row in comparisons for n in notes(row)))
    return "\n\n".join(parts).strip()


def limits(row: Comparison) -> dict[str, str]:
    """Return the columns that say how fast a step could be."""
    columns = {"Floor": row.floor_ms, "Forward GFLOP": row.work.forward_gflop}
    if row.peak:
        columns |= {"Peak GFLOP/s": row.peak.gflops, "Peak GB/s": row.peak.gb_per_s}
    return {name: figure(value) for name, value in columns.items() if value is not None}


def ratios(row: Comparison) -> dict[str, float]:
    """Return the peers' times and the floor, as multiples of whaam's time."""
    if "whaam" not in row.measured:
        return {}
    times = {engine: m.step_ms for engine, m in row.measured.items() if engine != "whaam"}
    if times:
        times["Fastest peer"] = min(times.values())
    if row.floor_ms is not None:
        times["Floor"] = row.floor_ms
    return {column: time / row.measured["whaam"].step_ms for column, time in times.items()}


def ratio_rows(peers: list[str], comparisons: list[Comparison]) -> list[dict[str, str]]:
    """Return a row of ratios for each workload, and one of their geometric means."""
    by_model = {row.workload: ratios(row) for row in comparisons}
    rows = {model: {"Model": model} for model in [*by_model, "Geometric mean"]}
    for column in [*peers, "Fastest peer", "Floor"]:
        known = {model: found[column] for model, found in by_model.items() if column in found}
        for model, row in rows.items():
            row[column] = f"{known[model]:.2f}" if model in known else "-"
        if known:
            coverage = f" ({len(known)} of {len(by_model)})" if len(known) < len(by_model) else ""
            rows["Geometric mean"][column] = f"{geometric_mean(known.values()):.2f}{coverage}"
    return list(rows.values())


def memory_rows(comparisons: list[Comparison]) -> list[dict[str, str]]:
    """Compare whole processes with the lowest peer's, and with PyTorch's without the imports."""
    rows = []
    for row in comparisons:
        peers = dict(row.measured)
        if (own := peers.pop("whaam", None)) and peers:
            lowest = min(peer.peak_mb for peer in peers.values())
            rows.append({"Model": row.workload, "Lowest peer": f"{own.peak_mb / lowest:.2f}"})
            if torch := peers.get("pytorch"):
                share = (own.peak_mb - own.imports_mb) / (torch.peak_mb - torch.imports_mb)
                rows[-1]["pytorch, without imports"] = f"{share:.2f}"
    return rows


def notes(row: Comparison) -> list[str]:
    """List the workload's failures and disagreements."""
    failures = [f"{engine} failed: {reason}" for engine, reason in row.failed.items()]
    unchecked = ["its answers were not checked, as only one engine ran"] * (len(row.measured) == 1)
    return failures + row.disagreements + unchecked


def table(caption: str, rows: Sequence[Mapping[str, str]]) -> str:
    """Return a captioned Markdown table."""
    return f"{caption}:\n\n{tabulate(rows, 'keys', 'github', disable_numparse=True)}"


def figure(value: float) -> str:
    """Show three significant digits, or the whole number if it has more."""
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
