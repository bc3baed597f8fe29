"""How sure a plan says that it is."""

import random
from dataclasses import replace
from itertools import accumulate

import pytest
from msgspec.structs import asdict

from baton.bench.traces import Shape
from baton.bench.workloads import Lane, Request
from baton.plan import sensitivity
from baton.plan.estimate import estimate, goodput_lead
from baton.plan.intervals import Interval, cut_batches, percentile_intervals, share_interval
from baton.plan.rivals import find_rivals
from baton.plan.rounds import Round
from baton.plan.sensitivity import try_cost_errors
from baton.plan.trial import Question, Split, Trial, figures_of


def ask(profile, rate, count=60, length=200, clients=None, **targets_ms):
    rng = random.Random(1)
    times = accumulate(rng.expovariate(rate) for _ in range(count))
    requests = [Request(Shape(length), 8, at_s) for at_s in times]
    return Question(profile, "load", Lane(requests, clients), targets_ms, 1e12, is_steady=True)


def play(question, *splits, **more):
    return Round(question, {Split(*s): estimate(question, Split(*s)) for s in splits}, **more)


def share_of(hits):
    batches = cut_batches(hits)
    return share_interval([sum(batch) for batch in batches], [len(batch) for batch in batches])


def test_intervals_hold_the_true_share_although_misses_come_in_runs():
    """A miss follows a miss nine times in ten, as in a queue. A fifth of all are misses."""
    rng, num_held = random.Random(0), 0
    for _ in range(200):
        hits = [rng.random() < 0.8]
        while len(hits) < 1000:
            hits.append(rng.random() < (0.975 if hits[-1] else 0.1))
        low, high = share_of(hits)
        num_held += low <= 0.8 <= high
    assert 180 <= num_held < 200


def test_a_load_without_a_miss_is_surer_the_longer_it_is():
    (short, top), (long, _) = share_of([True] * 60), share_of([True] * 6000)
    assert 0.85 < short < 0.95 and 0.998 < long < 1 and top == 1


def test_a_percentile_has_no_upper_bound_until_enough_values_lie_beyond_it():
    def intervals(count):
        values = random.Random(0).sample(range(count), count)
        return percentile_intervals(cut_batches(values), (50, 99))

    assert intervals(100)["p99"].high is None and 30 < intervals(100)["p50"].low < 50
    assert 9800 < intervals(10_000)["p99"].low < 9900 < intervals(10_000)["p99"].high < 9999
    assert percentile_intervals(cut_batches([7.0] * 600), [50]) == {"p50": Interval(7, 7)}


@pytest.mark.parametrize(("rate", "clients"), [(3, None), (1e6, 4), (50, None)])
def test_an_estimate_has_the_figures_of_a_trial_inside_their_intervals(profile, rate, clients):
    question = ask(profile, rate, 120, clients=clients, ttft=800)
    result = estimate(question, Split(1, 1))
    played = Trial(question, Split(1, 1)).play()
    assert asdict(figures_of(question, played)).items() <= asdict(result).items()
    assert (result.intervals is None) == result.falls_behind == (rate == 50)
    for name in ("request_goodput", "attainment", "failed", "output_throughput"):
        if interval := getattr(result.intervals, name, None):
            assert interval.low <= getattr(result, name) <= interval.high


def test_a_share_is_less_sure_where_latencies_drift_toward_the_target(profile):
    """Prompts are a little more than one worker's work, so the queue grows all the time."""

    def least_share(ttft):
        result = estimate(ask(profile, 6, 90, ttft=ttft), Split(1, 1))
        assert result.share == 1
        return result.intervals.attainment.low

    longest_ms = estimate(ask(profile, 6, 90), Split(1, 1)).latency_ms["ttft"].max
    assert least_share(1.1 * longest_ms) < 0.7 and least_share(10 * longest_ms) > 0.9


def test_a_few_requests_give_no_intervals(profile):
    round = play(ask(profile, 1, count=10, ttft=800), (0, 2), (1, 1))
    assert round.best_figures.intervals is None
    assert [rival.verdict for rival in find_rivals([round])] == ["unknown"]


def test_rivals_are_told_apart_only_beyond_the_sampling_error(profile):
    round = play(ask(profile, 6, ttft=700, itl=30), (0, 6), (1, 5), (3, 3), (4, 2), (5, 1))
    verdicts = {rival.split: rival.verdict for rival in find_rivals([round])}
    assert verdicts.pop(Split(1, 5)) == "worse"
    assert list(verdicts.values()) == ["too close"] * 3


def test_luck_that_two_splits_share_is_no_error_in_their_difference(profile):
    result = estimate(ask(profile, 3, ttft=400), Split(1, 1))
    assert 0 < result.share < 1 and goodput_lead(result, result) == Interval(0, 0)


def test_a_rival_is_compared_on_the_longest_stretch_but_never_on_the_screening(profile):
    whole = ask(profile, 6, ttft=700, itl=30)
    short = replace(whole, lane=Lane(whole.lane.requests[:40]))
    rounds = [
        play(short, (1, 3), (3, 1), is_screening=True),
        play(short, (0, 4), (2, 2), (3, 1)),
        play(whole, (0, 4), (3, 1)),
    ]
    compared = [(rival.split, rival.num_requests) for rival in find_rivals(rounds)]
    assert compared == [(Split(0, 4), 60), (Split(2, 2), 40)]


def test_each_cost_error_slows_its_own_part_and_tries_the_split_that_it_favours(profile):
    scenarios = try_cost_errors(play(ask(profile, 0.1, 10, ttft=900), (2, 2)), 0.5, 0, 1)
    rounds = {scenario.name: scenario.round for scenario in scenarios}
    latencies = {name: round.results[Split(2, 2)].latency_ms for name, round in rounds.items()}
    assert [own["itl"].p50 for own in latencies.values()] == [10, 5, 15, 10, 15]
    assert latencies["prompts slower"]["ttft"].p50 > 1.4 * latencies["as measured"]["ttft"].p50
    assert list(rounds["prompts slower"].results) == [Split(2, 2), Split(3, 1)]
    assert list(rounds["output slower"].results) == [Split(2, 2), Split(1, 3)]


def test_cost_errors_are_tried_on_a_stretch_of_a_long_load(profile, monkeypatch):
    monkeypatch.setattr(sensitivity, "_LEAST_EFFORT", 1)
    scenarios = try_cost_errors(play(ask(profile, 1, 150, 8, ttft=900), (0, 1)), 0.1, 0, 1)
    assert [scenario.round.best_figures.completed for scenario in scenarios] == [100] * 5
