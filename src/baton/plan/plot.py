"""Draws a plan: goodput for the splits of each round, and the share that each count serves."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from baton.bench.summary import describe_targets
from baton.plan.answer import Answer
from baton.plan.estimate import Estimate
from baton.plan.intervals import CONFIDENCE, Interval
from baton.plan.report import describe_load
from baton.plan.rounds import Round


def draw_plan(answer: Answer) -> Figure:
    whole, num_panels = answer.question, len(answer.rounds) + bool(answer.counts)
    canvas = Figure((7, 1 + 2.6 * num_panels), layout="constrained")
    panels = canvas.subplots(num_panels, sharex=not answer.counts, squeeze=False)[:, 0]
    if answer.counts:
        _draw_counts(panels[0], answer)
    for panel, round in zip(panels[bool(answer.counts) :], answer.rounds, strict=True):
        _draw_round(panel, round, len(whole.lane.requests))
    if answer.rounds:
        total = sum(answer.rounds[-1].best)
        panels[-1].set_xlabel(f"Prefill workers, of {total} in all; 0 is no split")
    for panel in panels:
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        panel.spines[["top", "right"]].set_visible(False)
    canvas.suptitle(f"{whole.name}: {describe_targets(whole.targets_ms)}", fontweight="bold")
    legend = f"Orange is the choice, grey falls behind, and a line is a {CONFIDENCE:.0%} interval."
    canvas.supxlabel(legend, fontsize=9, color="dimgrey")
    return canvas


def _draw_round(panel: Any, round: Round, num_requests: int) -> None:
    best = round.best
    for split, figures in round.results.items():
        panel.bar(split.num_prefill, figures.goodput, color=_colour(figures, split == best))
        if figures.intervals and not round.is_screening:
            _draw_interval(panel, split.num_prefill, figures.intervals.request_goodput)
    panel.set_title(f"On {describe_load(round, num_requests)}, the best is {best}", loc="left")
    panel.set(ylabel="Goodput (requests a second)", ylim=(0, None))


def _draw_counts(panel: Any, answer: Answer) -> None:
    chosen = sum(answer.rounds[-1].best) if answer.rounds else None
    for count, round in answer.counts.items():
        figures = round.best_figures
        panel.bar(count, figures.share, color=_colour(figures, count == chosen))
        if figures.intervals:
            _draw_interval(panel, count, figures.intervals.attainment)
    panel.axhline(answer.share, color="dimgrey", linestyle="--", linewidth=1)
    panel.set_title("The best split that was tried, for each count", loc="left")
    panel.set(xlabel="Workers", ylabel="Requests within targets", ylim=(0, 1.02))
    panel.yaxis.set_major_formatter(PercentFormatter(1))


def _draw_interval(panel: Any, place: int, interval: Interval) -> None:
    panel.vlines(place, interval.low, interval.high, color="black", linewidth=1)


def _colour(figures: Estimate, is_chosen: bool) -> str:
    if figures.falls_behind:
        return "tab:grey"
    return "tab:orange" if is_chosen else "tab:blue"
