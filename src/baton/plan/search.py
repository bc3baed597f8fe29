"""Finds the best split of a given number of workers."""

from collections.abc import Iterator

from baton.plan.rounds import Round, play
from baton.plan.stretch import cut_stretch
from baton.plan.trial import Question, Split, all_splits

_EFFORT_OF_SCREENING = 25_000  # for all splits together
_EFFORT_OF_CLIMB = 6_500  # for each split
_FEW_SPLITS = 4
_MOST_CLIMBED = 10


def search(
    question: Question, num_workers: int, num_processes: int | None, *, is_exhaustive: bool
) -> Iterator[Round]:
    """One round, or up to three for a long load. The last plays the whole load and decides."""
    splits = all_splits(num_workers)
    is_few = is_exhaustive or len(splits) <= _FEW_SPLITS
    short = None if is_few else cut_stretch(question, _EFFORT_OF_SCREENING / len(splits))
    if short is None:
        yield Round(question, play(question, splits, num_processes))
        return
    yield (screened := Round(short, play(short, splits, num_processes), is_screening=True))
    longer = cut_stretch(question, max(_EFFORT_OF_CLIMB, 3 * _EFFORT_OF_SCREENING / len(splits)))
    yield (climbed := _climb(longer or question, screened.best_with_prefill, num_processes))
    if longer:
        yield Round(question, play(question, [splits[0], climbed.best_with_prefill], num_processes))


def _climb(question: Question, start: Split, num_processes: int | None) -> Round:
    """Hill-climbs from `start` in shrinking steps, since a short stretch can mislead."""
    total = sum(start)
    round, splits = Round(question, {}), [Split(0, total), start]
    while splits and len(round.results) < _MOST_CLIMBED:
        round = round.with_results(play(question, splits, num_processes))
        splits = round.next_splits(max(1, total // 8))
    return round
