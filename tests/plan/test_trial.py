"""One split in the simulator, against figures that can be worked out by hand."""

import random
from itertools import pairwise

import pytest
from msgspec.structs import replace

from baton.bench.traces import Shape
from baton.bench.workloads import Lane, Request
from baton.core.engine.costs import Terms
from baton.plan import trial, worker
from baton.plan.fit import fit_costs
from baton.plan.profile import CacheShape, Costs, override, parse_overrides
from baton.plan.trial import Question, Split, Trial, figures_of


def try_split(question, split):
    return figures_of(question, Trial(question, split).play())


def ask(profile, requests, *settings, clients=None, bandwidth=1e12):
    profile = override(profile, parse_overrides(list(settings)))
    return Question(profile, "load", Lane(requests, clients), {"ttft": 150}, bandwidth)


def test_a_lone_request_takes_its_steps(profile):
    summary = try_split(ask(profile, [Request(Shape(104), 200)]), Split(0, 1))
    assert summary.latency_ms["ttft"].max == pytest.approx(2 + 10 + 100, abs=0.5)
    assert summary.latency_ms["itl"].max == summary.latency_ms["itl"].p50 == 10
    assert (summary.output_tokens, summary.attainment) == (200, 1)


def test_a_handoff_adds_its_bytes_and_a_step_on_decode(profile):
    summary = try_split(ask(profile, [Request(Shape(105), 2)], bandwidth=1e6), Split(1, 1))
    assert summary.latency_ms["ttft"].max == pytest.approx(2 + 110 + 104 + 10, abs=1.5)
    assert summary.attainment == 0


@pytest.mark.parametrize(
    ("cache", "num_bytes"),
    [
        (CacheShape(), 256_000),
        (CacheShape(windows=(None, 32, 32, 32)), 256 * 250 + 32 * 750),
        (CacheShape(state_bytes=64_000, handoff_snapshot_interval=1024), 256_000 + 64_000),
    ],
    ids=["full", "windows", "state"],
)
def test_a_handoff_takes_the_time_of_what_its_groups_send(profile, cache, num_bytes):
    def ttft_ms(bandwidth):
        question = ask(replace(profile, cache=cache), [Request(Shape(257), 1)], bandwidth=bandwidth)
        return try_split(question, Split(1, 1)).latency_ms["ttft"].max

    assert ttft_ms(1e6) - ttft_ms(1e12) == pytest.approx(num_bytes / 1000, rel=0.02)


def test_windows_let_more_requests_share_a_pool(profile):
    def longest_ttft_ms(*windows):
        own = replace(profile, cache=CacheShape(windows=windows))
        limits = ("num_kv_blocks=80", "max_num_batched_tokens=32")
        question = ask(own, [Request(Shape(800), 400)] * 2, *limits)
        return try_split(question, Split(0, 1)).latency_ms["ttft"].max

    # With full attention, the second request waits for the 400 steps of the first.
    assert longest_ttft_ms(None, 32, 32, 32) < 4000 < longest_ttft_ms(None)


def test_shared_blocks_are_cached_and_other_tokens_are_not(profile):
    shapes = [Shape(200, ((2**70, 128),)), Shape(200, ((2**70, 128),)), Shape(200, ((5, 128),))]
    summary = try_split(ask(profile, [Request(s, 2) for s in shapes], clients=1), Split(1, 1))
    assert summary.cached_tokens == 128


def test_a_full_queue_and_a_queue_timeout_count_as_failures(profile):
    settings = ("max_num_seqs=1", "max_queued_requests=2", "queue_timeout=1.5")
    summary = try_split(ask(profile, [Request(Shape(4), 100)] * 5, *settings), Split(0, 1))
    assert summary.completed == 2
    assert {error.split(" (")[0]: count for error, count in summary.failures.items()} == {
        "The queue is full": 2,
        "The request was not admitted within the queue timeout": 1,
    }


def test_prompts_are_paced_beside_a_stream(profile):
    requests = [Request(Shape(4), 300), Request(Shape(2000), 1, at_s=0.5)]
    free, paced, by_default = (
        try_split(ask(profile, requests, *settings), Split(0, 1)).latency_ms["itl"].max
        for settings in (["target_itl_ms=1e6"], ["target_itl_ms=30"], [])
    )
    assert free > 250 and 24 < paced < 36 and 40 < by_default < 60


@pytest.mark.parametrize("split", [Split(0, 1), Split(1, 1)], ids=str)
@pytest.mark.parametrize("setting", ["num_kv_blocks=4096", "num_kv_blocks=60", "max_num_seqs=2"])
def test_playing_foregone_steps_as_repeats_changes_no_time(profile, monkeypatch, split, setting):
    monkeypatch.setattr(trial, "_HOP_S", 1e-12)
    profile = replace(profile, costs=replace(profile.costs, pair_s=1e-7, context_s=2e-6))
    rng = random.Random(0)
    starts = sorted(rng.uniform(0, 20) for _ in range(40))
    requests = [Request(Shape(rng.randint(1, 300)), rng.randint(1, 300), at_s) for at_s in starts]

    def play():
        played = Trial(ask(profile, requests, setting), split)
        samples = sorted(played.play().requests, key=lambda sample: sample.sent_s)
        assert [each.engine.audit() for each in played.workers] == [[]] * sum(split)
        engine = played.workers[-1].engine
        assert bool(engine.counters.preemptions) == (setting == "num_kv_blocks=60")
        return [ms for sample in samples for ms in sample.chunks_ms], engine.counters.steps

    quick, num_played = play()
    monkeypatch.setattr(worker, "MAX_REPEATS", 0)
    plain, num_steps = play()
    assert quick == pytest.approx(plain, abs=1e-4)
    assert num_played < num_steps / 3


def test_the_fit_finds_costs_that_bend_through_noise_and_stalls():
    true = Costs(
        step_s=0.006, row_s=[(1, 2e-6), (256, 3e-5)], pair_s=1e-9, context_s=4e-8, logit_row_s=1e-5
    )
    rng = random.Random(0)

    def draw():
        rows, start = round(2 ** rng.uniform(0, 13)), rng.choice([0, 500, 8000])
        if rows <= 256 and rng.random() < 0.7:
            return Terms(rows, rows * (start + 1), rows * (start + 1), rows)
        return Terms(rows, rows * (start + rows / 2), start + rows, 0)

    # One step in twenty takes five times as long, so the mean is 1.2 times the usual.
    shapes = [draw() for _ in range(8000)]
    factors = [rng.uniform(0.9, 1.1) * (5 if index % 20 == 0 else 1) for index in range(8000)]
    costs = fit_costs([(t, true.predict(t) * f) for t, f in zip(shapes, factors, strict=True)])
    for terms in shapes[:200]:
        assert costs.predict(terms) == pytest.approx(1.2 * true.predict(terms), rel=0.12)


def test_workers_that_share_cores_are_slower_only_while_both_compute(profile):
    """The prompt takes 1.03 s on all cores. One prompt and one stream have half each."""
    shared = replace(profile, workers_sharing_cores=2)
    stream, long_prompt = Request(Shape(4), 600), Request(Shape(1000), 1, at_s=1)

    def play(*requests):
        run = Trial(ask(shared, list(requests)), Split(1, 1)).play()
        return sorted(run.requests, key=lambda sample: sample.sent_s)

    assert play(long_prompt)[0].chunks_ms[0] == pytest.approx(1035, abs=10)
    streamed, prompted = play(stream, long_prompt)
    gaps = [b - a for a, b in pairwise(streamed.chunks_ms)]
    assert (min(gaps), max(gaps)) == pytest.approx((10, 20), abs=0.1)
    assert prompted.chunks_ms[0] == pytest.approx(2 * 1035, abs=40)


def test_repeats_hardly_change_the_times_of_workers_that_share_cores(profile, monkeypatch):
    costs = replace(profile.costs, pair_s=1e-7, context_s=2e-6)
    profile, rng = replace(profile, workers_sharing_cores=2, costs=costs), random.Random(0)
    starts = sorted(rng.uniform(0, 20) for _ in range(40))
    requests = [Request(Shape(rng.randint(1, 300)), rng.randint(1, 300), at_s) for at_s in starts]

    def play():
        samples = Trial(ask(profile, requests), Split(1, 1)).play().requests
        return [ms for s in sorted(samples, key=lambda s: s.sent_s) for ms in s.chunks_ms]

    quick = play()
    monkeypatch.setattr(worker, "MAX_REPEATS", 0)
    assert quick == pytest.approx(play(), rel=0.01, abs=1)
