"""Tells whether the best split is ahead of the others by more than the load's sampling error."""

from dataclasses import dataclass
from typing import Literal

from baton.plan.estimate import goodput_lead
from baton.plan.intervals import Interval
from baton.plan.rounds import Round
from baton.plan.trial import Split

Verdict = Literal["worse", "too close", "better", "falls behind", "unknown"]


@dataclass(frozen=True)
class Rival:
    split: Split
    verdict: Verdict
    num_requests: int  # on which the two were compared
    lead: float  # of the best split's goodput, in requests a second
    interval: Interval | None
    # A neighbour is the nearest tried split on its side of the best, or has no prefill workers.
    is_neighbour: bool


def find_rivals(rounds: list[Round]) -> list[Rival]:
    """Each other split is compared with the best on the longest stretch that both have played."""
    best = rounds[-1].best
    latest = {
        split: round
        for round in rounds
        if best in round.results and not round.is_screening
        for split in round.results
    }
    if not best.num_prefill:  # Without prefill workers, the neighbour is the runner-up.
        neighbours = rounds[-1].ranked[1:2]
    else:
        fewer, more = sorted(s for s in latest if s < best), sorted(s for s in latest if s > best)
        neighbours = [Split(0, sum(best)), *fewer[-1:], *more[:1]]
    return [
        _compare(round, best, split, split in neighbours)
        for split, round in sorted(latest.items())
        if split != best
    ]


def _compare(round: Round, best: Split, split: Split, is_neighbour: bool) -> Rival:
    ours, theirs = round.results[best], round.results[split]
    interval = goodput_lead(ours, theirs)
    verdict: Verdict
    if interval is None:
        verdict = "falls behind" if theirs.falls_behind else "unknown"
    elif interval.low > 0:
        verdict = "worse"
    else:
        verdict = "better" if interval.high is not None and interval.high < 0 else "too close"
    count = len(round.question.lane.requests)
    return Rival(split, verdict, count, ours.goodput - theirs.goodput, interval, is_neighbour)
