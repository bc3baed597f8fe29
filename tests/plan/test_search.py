"""Which split is recommended."""

import pytest
from msgspec.structs import replace

from baton.bench.traces import Shape
from baton.bench.workloads import Lane, Request
from baton.plan import search
from baton.plan.estimate import estimate
from baton.plan.trial import Question, Split


def rounds(profile, requests, targets_ms, num_workers=6, **more):
    question = Question(profile, "load", Lane(requests), targets_ms, 1e12, **more)
    return list(search.search(question, num_workers, 1, is_exhaustive=False))


def steady(length, output_len, gap_s, count=120, from_s=0):
    return [Request(Shape(length), output_len, from_s + gap_s * i) for i in range(count)]


def test_heavy_prompts_beside_smooth_streams_get_the_prefill_workers_that_they_need(profile):
    """Prompts are 3.4 workers' work, and streams more than one's."""
    (only,) = rounds(profile, steady(1000, 400, 0.3), {"ttft": 1500, "itl": 20})
    assert list(only.results) == [Split(count, 6 - count) for count in range(6)]
    assert only.ranked[0] == Split(4, 2)
    assert [s.attainment == 1 for s in only.results.values()] == [0, 0, 0, 0, 1, 0]


def test_among_splits_that_all_meet_the_targets_the_one_with_most_room_wins(profile):
    (only,) = rounds(profile, steady(200, 200, 0.5, count=21), {"itl": 1000}, 2)
    assert [figures.goodput for figures in only.results.values()] == [21 / 10] * 2
    assert only.ranked == [Split(1, 1), Split(0, 2)]


def test_a_goodput_within_a_hundredth_of_the_best_counts_as_equal(profile):
    (only,) = rounds(profile, steady(200, 200, 0.5, count=21), {"itl": 1000}, 2)
    for share, best in ((0.995, Split(1, 1)), (0.98, Split(0, 2))):
        only.results[Split(1, 1)].request_goodput = share * only.results[Split(0, 2)].goodput
        assert only.ranked[0] == best


def test_a_split_whose_queue_grows_loses_although_it_meets_the_targets_so_far(profile):
    """Prompts are 1.2 workers' work, which one prefill worker cannot do for long."""
    requests, targets_ms = steady(600, 2, 0.5), {"ttft": 60_000}
    (only,) = rounds(profile, requests, targets_ms, 3, is_steady=True)
    assert {figures.attainment for figures in only.results.values()} == {1}
    assert [figures.falls_behind for figures in only.results.values()] == [False, True, False]
    assert only.ranked[-1] == Split(1, 2) and only.results[Split(1, 2)].goodput < 1 / 0.6


def test_a_long_load_is_screened_on_its_busiest_stretch_and_decided_on_the_whole(
    profile, monkeypatch
):
    monkeypatch.setattr(search, "_EFFORT_OF_SCREENING", 1)
    monkeypatch.setattr(search, "_EFFORT_OF_CLIMB", 1)
    requests = steady(100, 10, 2, 50) + steady(1000, 400, 0.3, 100, 100) + steady(99, 9, 2, 50, 200)
    first, _, last = rounds(profile, requests, {"ttft": 1500, "itl": 20})
    assert {request.prompt.length for request in first.question.lane.requests} == {1000}
    assert len(first.results) == 6 and last.ranked == [Split(4, 2), Split(0, 6)]
    assert {figures.completed for figures in last.results.values()} == {200}


@pytest.mark.parametrize(("start", "peak"), [(51, 40), (63, 55), (1, 4), (58, 58), (20, 31)])
def test_the_climb_gets_from_a_poor_start_to_the_peak(profile, monkeypatch, start, peak):
    question = Question(profile, "load", Lane(steady(4, 1, 1, 2)), {"ttft": 1}, 1e12)
    some = estimate(question, Split(0, 1))

    def play(question, splits, num_processes):
        goodputs = (0.9 ** abs(split.num_prefill - peak) for split in splits)
        results = (replace(some, request_goodput=goodput) for goodput in goodputs)
        return dict(zip(splits, results, strict=True))

    monkeypatch.setattr(search, "play", play)
    climbed = search._climb(question, Split(start, 64 - start), 1)
    assert abs(climbed.ranked[0].num_prefill - peak) <= 1 and len(climbed.results) <= 11
