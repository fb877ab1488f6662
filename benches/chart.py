"""The flush comparison as an SVG. Its ground is clear, and its inks suit light and dark pages."""

import matplotlib
from matplotlib.figure import Figure

from . import report
from .stores import LABELS, PEERS

_INK, _OURS, _THEIRS = "#7a838e", "#2f81f7", "#9aa4b0"
_STYLE = {
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "font.size": 10,
    "svg.fonttype": "none",
    "svg.hashsalt": "sessionwal",
    "text.color": _INK,
    "axes.labelcolor": _INK,
    "ytick.color": _INK,
}


def draw(panels, path):
    """`panels` maps a workload's name and a number of sessions to each contestant's rate."""
    rows, columns = (list(dict.fromkeys(keys)) for keys in zip(*panels, strict=True))
    with matplotlib.rc_context(_STYLE):
        size = 2.1 + 2.2 * len(columns), 2.1 * len(rows)
        figure = Figure(figsize=size, layout="constrained")
        strips = figure.subfigures(len(rows), squeeze=False)[:, 0]
        for strip, workload in zip(strips, rows, strict=True):
            title = f"Durable flushes a second: {workload}"
            strip.suptitle(title, x=0.005, ha="left", fontsize=11, fontweight="bold")
            panes = strip.subplots(1, len(columns), sharey=True, squeeze=False)[0]
            for axes, sessions in zip(panes, columns, strict=True):
                _draw_panel(axes, sessions, panels[workload, sessions])
        figure.savefig(path, format="svg", transparent=True, metadata={"Date": None})


def _draw_panel(axes, sessions, rates):
    names = [name for name in ("native", *PEERS) if name in rates]
    values = [rates[name] for name in names]
    colours = [_OURS if name == "native" else _THEIRS for name in names]
    bars = axes.barh([LABELS[name] for name in names], values, height=0.68, color=colours)
    labels = axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=9)
    if "native" in names:
        labels[0].set(color=_OURS, fontweight="bold")
    axes.set_title(report.plural(sessions, "session"), loc="left", fontsize=10)
    axes.set(xlim=(0, 1.4 * max(values, default=1)), ylim=(len(names) - 0.5, -0.5), xticks=[])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
