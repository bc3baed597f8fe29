"""Draws runs side by side, with workloads as rows, figures as columns and labels as bars."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure

from baton.bench.compare import Repeats, group_runs
from baton.bench.report import figure
from baton.bench.results import Run
from baton.errors import SetupError

_TITLES = {
    "output_throughput": "Output tokens a second\nmore is better",
    "ttft p50": "First token, p50 (ms)\nless is better",
    "itl p50": "Between tokens, p50 (ms)\nless is better",
    "itl p99": "Between tokens, p99 (ms)\nless is better",
    "request_goodput": "Goodput (requests a second)\nmore is better",
}
_STYLE: Any = {"text.parse_math": False, "font.size": 10, "axes.titlesize": 10}


def save_plot(draw: Callable[[], Figure], path: Path) -> None:
    with rc_context(_STYLE):
        try:
            draw().savefig(path, dpi=130)
        except OSError as error:
            raise SetupError(f"Cannot write {path}: {error.strerror}.") from error


def draw_runs(runs: list[Run]) -> Figure:
    rows = group_runs(runs)
    everything = [repeats for row in rows.values() for repeats in row]
    labels = list(dict.fromkeys(repeats.label for repeats in everything))
    palette = colormaps["tab10"]
    colours = {label: palette(index % palette.N) for index, label in enumerate(labels)}
    has_goodput = any(run.targets_ms for run in runs)
    names = [name for name in _TITLES if has_goodput or name != "request_goodput"]

    # Sizes are in inches.
    heights = [0.27 * len(row) for row in rows.values()]
    width = 1.3 + 0.08 * max(map(len, labels)) + 2.3 * len(names)
    canvas = Figure((width, 0.8 + sum(heights) + 0.22 * len(rows)), layout="constrained")
    grid = canvas.subplots(len(rows), len(names), squeeze=False, height_ratios=heights)
    canvas.get_layout_engine().set(h_pad=0.11, hspace=0)  # type: ignore[call-arg, union-attr]
    for panels, (workload, row) in zip(grid, rows.items(), strict=True):
        for panel, name in zip(panels, names, strict=True):
            _draw_bars(panel, name, row, [colours[repeats.label] for repeats in row])
        panels[0].set_yticks(range(len(row)), [_bar_name(repeats) for repeats in row])
        panels[0].set_ylabel(workload, fontweight="bold", rotation=0, ha="right", va="center")
    for panel, name in zip(grid[0], names, strict=True):
        panel.set_title(_TITLES[name], loc="left")
    canvas.align_ylabels(grid[:, 0])
    canvas.supxlabel(_caption(everything), fontsize=9, color="dimgrey")
    return canvas


def _draw_bars(panel: Any, name: str, row: list[Repeats], colours: list[Any]) -> None:
    medians = [repeats.median(name) for repeats in row]
    panel.barh(range(len(row)), [median or 0 for median in medians], 0.8, color=colours)
    ends = [max(repeats.values(name), default=0) for repeats in row]
    for place, repeats in enumerate(row):
        if len(values := repeats.values(name)) > 1:
            panel.hlines(place, min(values), max(values), color="black", linewidth=1)
        text, end = figure(medians[place]), (ends[place], place)
        panel.annotate(text, end, (4, 0), textcoords="offset points", va="center")
    panel.set(xlim=(0, 1.35 * max(ends) or 1), ylim=(len(row) - 0.5, -0.5), xticks=[], yticks=[])
    panel.tick_params(left=False)
    panel.spines[["top", "right", "bottom"]].set_visible(False)


def _bar_name(repeats: Repeats) -> str:
    return repeats.label + f" ({repeats.num_failed:,} failed)" * bool(repeats.num_failed)


def _caption(everything: list[Repeats]) -> str:
    counts = [len(repeats.summaries) for repeats in everything]
    least, most = min(counts), max(counts)
    scale = "Each panel has its own scale, from 0."
    if most == 1:
        return f"One run each. {scale}"
    count = most if least == most else f"{least} to {most}"
    return f"Medians of {count} runs; a line spans the lowest and the highest. {scale}"
