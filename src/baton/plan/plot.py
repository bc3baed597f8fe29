"""Draws goodput against the number of prefill workers, with a panel for each round."""

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from baton.plan.report import describe_load
from baton.plan.search import Round, goodput


def draw_plan(rounds: list[Round]) -> Figure:
    whole = rounds[-1].question
    canvas = Figure((7, 1 + 2.4 * len(rounds)), layout="constrained")
    panels = canvas.subplots(len(rounds), sharex=True, squeeze=False)[:, 0]
    for panel, round in zip(panels, rounds, strict=True):
        best = round.ranked[0]
        counts = [split.num_prefill for split in round.results]
        colours = ["tab:orange" if split == best else "tab:blue" for split in round.results]
        panel.bar(counts, list(map(goodput, round.results.values())), color=colours)
        load = describe_load(round, len(whole.lane.requests))
        panel.set_title(f"On {load}, the best is {best}", loc="left")
        panel.set(ylabel="Goodput (requests a second)", ylim=(0, None))
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel(f"Prefill workers, of {sum(best)} in all; 0 is no split")
    targets = ", ".join(f"{name} \u2264 {ms:,.10g} ms" for name, ms in whole.targets_ms.items())
    canvas.suptitle(f"{whole.name}: {targets}", fontweight="bold")
    return canvas
