"""Lookahead, drafts and pacing, on the virtual clock."""

import random
from itertools import pairwise

import pytest

from baton.core.engine.costs import StepCosts, Terms
from baton.core.protocol.events import Launch, StepDone
from tests.scripted import Script, prompt, worker

OVERLAP = {"steps_in_flight": 2, "lookahead": True}
ROOMY = {"max_model_len": 1000, "num_blocks": 400, "max_num_batched_tokens": 256}


def watch(script, name="decode-0"):
    """The slices of each launched step, and when each step ended."""
    steps, ends = [], []

    def observe(process, event, effects):
        steps.extend(effect.step.slices for effect in effects if isinstance(effect, Launch))
        if isinstance(event, StepDone):
            ends.append((script.world.now, event.duration_s))

    script[name].observers.append(observe)
    return steps, ends


def test_the_next_step_is_launched_before_the_last_has_sampled():
    script = Script(worker("decode-0", **OVERLAP))
    steps, _ = watch(script)
    client = script.send(prompt(6), 10)
    script.until(lambda: steps)
    assert [(s.start, s.num_tokens) for (s,) in steps] == [(0, 6), (6, 1)]
    assert script.finish(client) == ["length"]
    assert len(steps) == 10, "no step goes past max_tokens"


def test_a_row_that_is_planned_ahead_does_not_preempt():
    """The first request asks early for a block that the second is about to give back."""
    script = Script(worker("decode-0", num_blocks=6, **OVERLAP))
    engine, grown = script.engine("decode-0"), []

    def extend(request, length, extend=engine.cache.extend):
        grown.append((capacity := extend(request, length)) == length)
        return capacity

    engine.cache.extend = extend
    clients = [script.send(prompt(6), 14), script.send(prompt(6, 1), 5)]
    assert script.finish(*clients) == ["length", "length"]
    assert not all(grown), "the pool must run out"
    assert engine.counters.preemptions == 0


@pytest.mark.parametrize("lengths", [(6, 5), (5, 6)])
@pytest.mark.parametrize("overlap", [{}, OVERLAP])
def test_drafts_leave_each_request_its_next_block(lengths, overlap):
    script = Script(worker("decode-0", num_blocks=6, max_drafts=4, acceptance_rate=0, **overlap))
    (steps, _), (num_in, num_out) = watch(script), lengths
    clients = [script.send(prompt(num_in), 14), script.send(prompt(num_in, 1), num_out)]
    assert script.finish(*clients) == ["length", "length"]
    assert any(s.num_drafts for slices in steps for s in slices)
    assert script.engine("decode-0").counters.preemptions == 0


def test_lookahead_and_drafts_take_no_block_beyond_max_tokens():
    script = Script(worker("decode-0", num_blocks=6, max_drafts=4, acceptance_rate=0, **OVERLAP))
    clients = [script.send(prompt(5, stem), 7) for stem in (0, 1)]
    assert script.finish(*clients) == ["length", "length"]
    assert script.engine("decode-0").counters.preemptions == 0


def test_drafts_that_hit_save_steps():
    script = Script(worker("decode-0", max_drafts=4, acceptance_rate=1, **OVERLAP))
    script.finish(script.send(prompt(6), 101))
    assert script.engine("decode-0").counters.steps < 25


def test_drafts_back_off_while_they_miss_and_come_back():
    script = Script(worker("decode-0", max_drafts=4, acceptance_rate=0, **OVERLAP, **ROOMY))
    counts, client = script.engine("decode-0").counters, script.send(prompt(6), 900)
    script.until(lambda: script.engine("decode-0").counters.steps == 300)
    assert 10 < counts.drafts_run < 90, "of 1,200 that there was room for"
    script["decode-0"].device.acceptance_rate = 1
    script.finish(client)
    assert counts.drafts_accepted > 400


def test_drafts_never_take_a_prompts_rows():
    script = Script(worker("decode-0", max_drafts=4, acceptance_rate=1))
    steps, _ = watch(script)
    script.finish(script.send(prompt(2), 60), script.send(prompt(70, 1), 1))
    beside_prompt = [step for step in steps if len(step) == 2][:-1]
    assert {(a.num_drafts, b.num_tokens) for a, b in beside_prompt[1:]} == {(0, 7)}


@pytest.mark.parametrize(
    ("target_s", "longest_s"), [(None, (0.04, 0.075)), (0.02, (0.015, 0.03)), (10, (0.1, 1))]
)
def test_a_stream_keeps_its_pace_beside_a_long_prompt(target_s, longest_s):
    spec = worker("decode-0", step_s=0.005, row_s=0.001, target_step_s=target_s, **OVERLAP, **ROOMY)
    script = Script(spec)
    stream = script.send(prompt(20), 100)
    script.until(lambda: script.engine("decode-0").counters.steps == 10)
    _, ends = watch(script)
    script.finish(stream, script.send(prompt(600, 1), 1))
    gaps = [b - a for (a, _), (b, _) in pairwise(ends)]
    assert longest_s[0] < max(gaps) < longest_s[1]


def test_under_a_target_steps_grow_only_as_fast_as_their_cost_is_known():
    script = Script(worker("decode-0", step_s=0.005, row_s=1e-6, target_step_s=0.1, **ROOMY))
    stream = script.send(prompt(2), 100)
    script.until(lambda: script.engine("decode-0").counters.steps == 10)
    steps, _ = watch(script)
    script.finish(stream, script.send(prompt(600, 1), 1))
    sizes = [sum(s.num_tokens for s in slices) for slices in steps if len(slices) == 2]
    assert sizes[:5] == [18, 38, 78, 158, 256]


def test_by_default_a_stream_keeps_its_pace_beside_prompts_too_short_to_hand_off():
    speed = {"step_s": 0.02, "row_s": 0.007, "max_num_seqs": 16, "min_remote_tokens": 64}
    script = Script(worker("decode-0", **speed, **OVERLAP, **ROOMY), worker("prefill-0"))
    stream = script.send(prompt(20), 150)
    script.until(lambda: len(stream.output) == 10)
    _, ends = watch(script)
    script.finish(stream, *[script.send(prompt(60, stem), 1) for stem in range(1, 11)])
    assert max(duration_s for _, duration_s in ends) < 0.2, "a step of 256 rows takes 1.8 s"


@pytest.mark.parametrize("target_s", [None, 0.05])
def test_without_a_stream_steps_are_not_paced(target_s):
    script = Script(worker("decode-0", row_s=0.001, target_step_s=target_s, **OVERLAP, **ROOMY))
    script.finish(script.send(prompt(100, 1), 1))
    steps, _ = watch(script)
    script.finish(script.send(prompt(256), 1), script.send(prompt(256, 2), 1))
    assert [sum(s.num_tokens for s in slices) for slices in steps] == [256, 256]


def test_prompts_advance_under_a_target_that_cannot_be_met():
    script = Script(worker("decode-0", step_s=0.04, row_s=0.001, target_step_s=0.001, **ROOMY))
    stream = script.send(prompt(30), 300)
    script.until(lambda: script.engine("decode-0").counters.steps == 5)
    long = script.send(prompt(200, 1), 1)
    script.until(lambda: long.outcome)
    assert stream.outcome is None


def prompt_burst(target_s, count):
    speed = {"step_s": 0.002, "row_s": 0.001, "max_inflight_loads": 8, "max_num_seqs": 8, **ROOMY}
    script = Script(
        worker("decode-0", target_step_s=target_s, **speed), worker("prefill-0", **speed)
    )
    began_at = script.world.now
    clients = [script.send(prompt(180, stem), 8) for stem in range(count)]
    script.finish(*clients)
    return max(c.ended_at for c in clients) - began_at, script.engine("decode-0").counters.handoffs


def test_decode_spends_its_slack_on_prompts_when_prefill_is_behind():
    (plain_s, plain), (shared_s, shared) = prompt_burst(None, 8), prompt_burst(0.1, 8)
    assert plain["reclaimed"] == 0
    assert shared["reclaimed"] in (3, 4)
    assert shared["failed"] == 0
    assert shared_s < 0.7 * plain_s


def test_a_prefill_worker_that_keeps_up_keeps_its_prompt():
    assert prompt_burst(0.1, 1)[1]["completed"] == 1


def test_costs_are_learned_from_noisy_steps_and_follow_a_slowdown():
    rng, costs, true = random.Random(0), StepCosts(), Terms(1e-3, 2e-7, 1e-6, 3e-4, 0, 8e-3)

    def draw():
        streams, chunk, start = (
            rng.randint(1, 30),
            rng.choice([0, 0, 64, 500]),
            rng.randint(0, 4000),
        )
        context = streams * rng.randint(100, 2000)
        terms = Terms(streams + chunk, context + chunk * start, context + start, streams)
        return terms, sum(rate * count for rate, count in zip(true, terms, strict=True))

    for slowdown, num_steps in ((1, 300), (2, 20)):
        for terms, duration_s in (draw() for _ in range(num_steps)):
            costs.observe(terms, duration_s * slowdown * rng.uniform(0.9, 1.1))
            costs.predict(terms)
        for terms, duration_s in (draw() for _ in range(20)):
            assert costs.predict(terms) == pytest.approx(duration_s * slowdown, rel=0.15)
    assert min(costs.rates) >= 0
