"""A chart of how much faster whaam is than each peer."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.comparison import Comparison
from bench.report import ratios

# The share of the space between two models that their bars fill.
GROUP_HEIGHT = 0.8
COLOURS = {
    "baseline": "#999999",
    "pytorch": "#e69f00",
    "torch-compile": "#d55e00",
    "ort-training": "#0072b2",
    "onnxruntime": "#0072b2",
    "openvino": "#009e73",
}


def draw(path: Path, machine: str, comparisons: list[Comparison]) -> None:
    """Write one panel for each mode."""
    modes = list(dict.fromkeys(row.mode for row in comparisons))
    height = 1.6 + 0.42 * len(comparisons) / len(modes)
    figure = Figure(figsize=(5.5 * len(modes), height), layout="constrained")
    panels = figure.subplots(1, len(modes), squeeze=False)[0]
    for mode, axes in zip(modes, panels, strict=True):
        draw_mode(axes, [row for row in comparisons if row.mode == mode])
        axes.set_title(mode.capitalize())
    figure.suptitle(machine, fontsize="medium")
    # Without random ids and a date, the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "whaam"}):
        figure.savefig(path, metadata={"Date": None})


def draw_mode(axes: Axes, rows: list[Comparison]) -> None:
    """Bars start at 1 on a logarithmic axis, so a loss is as plain as a win."""
    ratios_by_model = [ratios(row) for row in rows]
    peers = [peer for peer in COLOURS if any(peer in known for known in ratios_by_model)]
    for index, peer in enumerate(peers):
        values = np.array([known.get(peer, np.nan) for known in ratios_by_model])
        height = GROUP_HEIGHT / len(peers)
        centres = np.arange(len(rows)) - GROUP_HEIGHT / 2 + (index + 0.5) * height
        bars = axes.barh(centres, values - 1, height, left=1, color=COLOURS[peer], label=peer)
        axes.bar_label(bars, [f"{value:.2f}" for value in values], padding=2, fontsize="x-small")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.12)
    axes.use_sticky_edges = False
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [f"{row.workload} ({row.shape})" for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel("The peer's time over whaam's; above 1, whaam is faster")
    axes.legend(fontsize="small")
