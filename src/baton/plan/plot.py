"""Draws goodput against the number of prefill workers, with a panel for each round."""

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from baton.bench.summary import describe_targets
from baton.plan.report import describe_load
from baton.plan.search import Round
from baton.plan.trial import Split


def draw_plan(rounds: list[Round]) -> Figure:
    whole = rounds[-1].question
    canvas = Figure((7, 1 + 2.4 * len(rounds)), layout="constrained")
    panels = canvas.subplots(len(rounds), sharex=True, squeeze=False)[:, 0]
    for panel, round in zip(panels, rounds, strict=True):
        best = round.ranked[0]
        counts = [split.num_prefill for split in round.results]
        colours = [_colour(round, split, best) for split in round.results]
        panel.bar(counts, [figures.goodput for figures in round.results.values()], color=colours)
        load = describe_load(round, len(whole.lane.requests))
        panel.set_title(f"On {load}, the best is {best}", loc="left")
        panel.set(ylabel="Goodput (requests a second)", ylim=(0, None))
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        panel.spines[["top", "right"]].set_visible(False)
    is_any_behind = any(f.falls_behind for round in rounds for f in round.results.values())
    grey = "; grey falls behind" * is_any_behind
    panels[-1].set_xlabel(f"Prefill workers, of {sum(best)} in all; 0 is no split{grey}")
    targets = describe_targets(whole.targets_ms)
    canvas.suptitle(f"{whole.name}: {targets}", fontweight="bold")
    return canvas


def _colour(round: Round, split: Split, best: Split) -> str:
    if round.results[split].falls_behind:
        return "tab:grey"
    return "tab:orange" if split == best else "tab:blue"
