"""Finds the fewest workers that serve a load.

Trying every split of every count would take far too long. The search therefore holds the share of
prefill workers fixed, and bisects the count. Then it tries the other splits of one worker fewer. If
one of those serves the load too, it goes on from there with that split's share. It assumes that a
further worker never does harm, and that the splits of one count have a single peak.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from baton.plan.demand import explain_impossible, guess_workers
from baton.plan.estimate import Estimate
from baton.plan.rounds import Round, play
from baton.plan.sensitivity import scale_costs
from baton.plan.stretch import cut_stretch, effort_of
from baton.plan.trial import Question, Split, all_splits

_HEADROOM = 1.25  # over the bare work, for the first guess
_LEAST_PILOT_EFFORT, _RUNS_OF_A_PILOT = 600, 20
_RESERVES = (1.1, 1.25, 1.5)  # the counts to try for a margin, as factors


@dataclass(frozen=True)
class Reserve:
    """A count that was found to serve the load with some margin. It may not be the fewest."""

    split: Split | None  # None if no count that was tried does
    most_tried: int


class WorkerSearch:
    """`rounds` holds the results on the whole load, for each count that was tried."""

    def __init__(
        self,
        question: Question,
        share: float,
        max_workers: int,
        num_processes: int | None,
        on_result: Callable[[Split, Estimate], None] = lambda split, figures: None,
        *,
        is_exhaustive: bool = False,
    ) -> None:
        self.rounds: dict[int, Round] = {}
        self._question = question
        self._share = share
        self._max_workers = max_workers
        self._num_processes = num_processes
        self._on_result = on_result
        self._is_exhaustive = is_exhaustive

    def find_fewest(self) -> Round | None:
        """The splits of the fewest workers that serve the load. None if the most allowed do not."""
        guess, shape = self._guess()
        count = self._bisect(shape, guess, max(1, guess // 4))
        while count > 1:
            fewer = self._climb(count - 1, shape, until_served=True)
            if not fewer.best_figures.serves(self._share):
                break
            shape = _shape_of(fewer.best)
            count = self._bisect(shape, count - 1, 1)
        if count > self._max_workers:
            return None
        return self._climb(count, shape, until_served=False)

    def reserve_for_sampling(self, found: Split) -> Reserve:
        """A count at which even the low end of the share's interval is enough."""

        def is_enough(split: Split) -> bool:
            return self._try([split]).results[split].surely_serves(self._share)

        return self._find_reserve(found, (1, *_RESERVES), is_enough)

    def reserve_for_costs(self, found: Split, error: float) -> Reserve:
        """A count that serves the load even if all steps are slower by this fraction."""
        slower = scale_costs(self._question, 1 + error, 1 + error)

        def is_enough(split: Split) -> bool:
            return play(slower, [split], self._num_processes)[split].serves(self._share)

        return self._find_reserve(found, (1, 1 + error, (1 + error) ** 2, 2 + 2 * error), is_enough)

    def _guess(self) -> tuple[int, float]:
        """A count and a share of prefill. For a long load, its busiest stretch is searched first.

        That whole search takes about as long as one or two runs that a poor guess would waste.
        """
        effort = max(_LEAST_PILOT_EFFORT, effort_of(self._question) / _RUNS_OF_A_PILOT)
        stretch = cut_stretch(self._question, effort)
        if stretch and 4 * effort_of(stretch) < effort_of(self._question):
            pilot = WorkerSearch(stretch, self._share, self._max_workers, self._num_processes)
            if not explain_impossible(stretch, self._share, self._num_processes) and (
                found := pilot.find_fewest()
            ):
                return sum(found.best), _shape_of(found.best)
        prompts, output = guess_workers(self._question)
        count = min(math.ceil(_HEADROOM * (prompts + output)), self._max_workers)
        return count, prompts / (prompts + output)

    def _find_reserve(
        self, found: Split, factors: Iterable[float], is_enough: Callable[[Split], bool]
    ) -> Reserve:
        counts = sorted({min(math.ceil(sum(found) * f), self._max_workers) for f in factors})
        splits = (_split_of(count, _shape_of(found)) for count in counts)
        return Reserve(next(filter(is_enough, splits), None), counts[-1])

    def _bisect(self, shape: float, count: int, stride: int) -> int:
        """The fewest workers that serve at this share of prefill, or one more than are allowed."""
        too_few, enough = 0, self._max_workers + 1
        while enough - too_few > 1:
            if self._try([_split_of(count, shape)]).best_figures.serves(self._share):
                enough, count = count, count - stride
            else:
                too_few, count = count, min(count + stride, self._max_workers)
            stride *= 2
            if not too_few < count < enough:
                count = (too_few + enough) // 2
        return enough

    def _climb(self, count: int, shape: float, *, until_served: bool) -> Round:
        """Tries decode workers only, then hill-climbs from the given share of prefill workers."""
        first = [Split(0, count), _split_of(count, shape or 0.5)]
        if self._is_exhaustive:
            first = all_splits(count)
        round = self._try(first)
        while count > 1 and not (until_served and round.best_figures.serves(self._share)):
            if not (splits := round.next_splits(max(1, count // 16))):
                break
            round = self._try(splits)
        return round

    def _try(self, splits: list[Split]) -> Round:
        """Play those of these splits that are new. They all have the same number of workers."""
        count = sum(splits[0])
        round = self.rounds.get(count) or Round(self._question, {}, self._share)
        new = [split for split in dict.fromkeys(splits) if split not in round.results]
        results = play(self._question, new, self._num_processes)
        for split, figures in results.items():
            self._on_result(split, figures)
        self.rounds[count] = round.with_results(results)
        return self.rounds[count]


def _shape_of(split: Split) -> float:
    return split.num_prefill / sum(split)


def _split_of(count: int, shape: float) -> Split:
    """So many workers, of which about the share `shape` do prefill."""
    num_prefill = min(max(1, round(count * shape)), count - 1) if shape else 0
    return Split(num_prefill, count - num_prefill)
