"""How many workers a load needs."""

import pytest
from msgspec.structs import replace

from baton.bench.traces import Shape
from baton.bench.workloads import Lane, Request
from baton.plan import fewest
from baton.plan.demand import explain_impossible
from baton.plan.estimate import estimate
from baton.plan.fewest import WorkerSearch
from baton.plan.trial import Question, Split


def ask(profile, shapes, output_len=2, gap_s=0.3, **targets_ms):
    requests = [Request(shape, output_len, gap_s * i) for i, shape in enumerate(shapes)]
    return Question(profile, "load", Lane(requests), targets_ms, 1e12, is_steady=True)


def finder(question, most=256, on_result=lambda split, figures: None):
    return WorkerSearch(question, 0.95, most, 1, on_result)


def test_no_split_of_fewer_workers_serves_the_load(profile):
    """Prompts are 1.7 workers' work, and a stream must not wait for one."""
    question = ask(profile, [Shape(500)] * 40, 40, ttft=700, itl=20)
    search = finder(question)
    assert search.find_fewest().best == Split(2, 1)
    assert not any(estimate(question, Split(*s)).serves(0.95) for s in [(0, 1), (0, 2), (1, 1)])
    assert search.reserve_for_costs(Split(2, 1), 0.05).split == Split(2, 1)
    assert search.reserve_for_costs(Split(2, 1), 0.25).split == Split(3, 1)
    assert search.reserve_for_sampling(Split(2, 1)).split is None  # 40 requests cannot show 95%.
    assert finder(question, most=2).find_fewest() is None


def test_a_count_that_falls_behind_does_not_serve_although_it_meets_the_targets_so_far(profile):
    found = finder(ask(profile, [Shape(600)] * 120, gap_s=0.5, ttft=60_000)).find_fewest()
    assert sum(found.best) == 2


@pytest.mark.parametrize("guess", [(0.1, 0.1), (30, 2), (3, 40), (900, 900)])
@pytest.mark.parametrize(
    ("needed", "unsplit", "best"),
    [((40, 7), 90, (40, 7)), ((2, 20), 30, (2, 20)), ((9, 9), 12, (0, 12)), ((1, 1), 1, (0, 1))],
)
def test_the_search_gets_from_any_guess_to_the_fewest(
    profile, monkeypatch, guess, needed, unsplit, best
):
    question = ask(profile, [Shape(4)] * 2, ttft=1)
    some, tried = estimate(question, Split(0, 1)), []

    def share(split):
        if not split.num_prefill:
            return min(1, split.num_decode / unsplit) ** 9
        return min(1, split.num_prefill / needed[0], split.num_decode / needed[1]) ** 9

    def play(question, splits, num_processes):
        return {split: replace(some, attainment=share(split)) for split in splits}

    monkeypatch.setattr(fewest, "play", play)
    monkeypatch.setattr(fewest, "guess_workers", lambda question: guess)
    found = finder(question, on_result=lambda split, _: tried.append(split)).find_fewest()
    assert found.best == best and len(set(tried)) == len(tried) < 100


def test_a_long_load_starts_from_the_answer_for_its_busiest_stretch(profile, monkeypatch):
    monkeypatch.setattr(fewest, "_LEAST_PILOT_EFFORT", 1)
    monkeypatch.setattr(fewest, "guess_workers", lambda question: (3, 1))
    search = finder(ask(profile, [Shape(4)] * 450, ttft=100))
    assert search.find_fewest().best_figures.completed == 450 and list(search.rounds) == [1]


def test_a_target_below_an_idle_workers_latency_is_impossible(profile):
    question = ask(profile, [Shape(104)] * 8 + [Shape(1004)] * 2, ttft=150, itl=50)
    assert explain_impossible(question, 0.8, 1) is None
    cause = explain_impossible(question, 0.9, 1)
    assert "only 80.0% of the requests" in cause and ": ttft is 112." in cause
    assert "itl is" not in cause


def test_prompts_that_cannot_fit_count_against_the_share(profile):
    question = ask(profile, [Shape(10)] * 9 + [Shape(5000)], ttft=150)
    assert explain_impossible(question, 0.9, 1) is None
    assert "1 of the 10 requests exceed" in explain_impossible(question, 0.95, 1)


def test_a_target_is_possible_if_the_caches_of_more_workers_would_meet_it(profile):
    small = replace(profile.decode, num_kv_blocks=40)
    shapes = [Shape(520, ((i % 2, 512),)) for i in range(20)]
    question = ask(replace(profile, prefill=small, decode=small), shapes, ttft=100)
    assert explain_impossible(question, 0.9, 1) is None
