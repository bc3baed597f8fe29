from itertools import pairwise

import pytest
from msgspec.structs import replace

from baton.core.engine.audit import check_seats
from baton.core.protocol.events import Launch
from baton.core.protocol.limits import Limits
from baton.core.protocol.messages import Continue, Pause
from tests.scripted import LIMITS, Script, prompt, worker


def record_steps(script, name):
    steps = []
    script[name].observers.append(
        lambda _, event, effects: steps.extend(e.step for e in effects if isinstance(e, Launch))
    )
    return steps


def test_a_burst_never_exceeds_the_caps_on_running_requests_or_loads():
    script = Script(worker("decode-0", max_num_seqs=2, max_inflight_loads=3), worker("prefill-0"))
    table, peaks = script.engine("decode-0").table, set()
    script["decode-0"].observers.append(
        lambda *_: peaks.add((len(table.in_phase["running"]), len(table.loads)))
    )
    clients = [script.send(prompt(12, stem), 30) for stem in range(20)]
    assert set(script.finish(*clients)) == {"length"}
    assert max(running for running, _ in peaks) == 2
    assert max(loads for _, loads in peaks) == 3
    assert script.engine("decode-0").counters.handoffs["completed"] == 20


def test_backpressure_is_logged_at_most_every_two_seconds():
    script = Script(worker("decode-0", max_num_seqs=1))
    script.finish(*[script.send(prompt(3, stem), 100) for stem in range(10)])
    times = [when for when, text in script.logs if text.startswith("Backpressure")]
    assert len(times) >= 3
    assert min(b - a for a, b in pairwise(times)) >= 2


def test_a_full_queue_refuses_and_the_rest_are_served():
    script = Script(worker("decode-0", max_num_seqs=1, max_queued_requests=2))
    clients = [script.send(prompt(3, stem), 10) for stem in range(5)]
    assert script.finish(*clients) == ["length"] * 3 + ["overloaded"] * 2


def test_overload_is_not_taken_for_a_dead_worker():
    script = Script(worker("decode-0", max_num_seqs=1, max_queued_requests=1))
    script.finish(*[script.send(prompt(3, stem), 10) for stem in range(50)])
    assert script.gateway.machine.streams.num_resumes == 0
    assert script.finish(script.send(prompt(3))) == ["length"]


def test_the_smallest_context_limit_is_enforced_at_the_door():
    script = Script(worker("decode-0", max_model_len=10**6), worker("prefill-0", max_model_len=40))
    client = script.send(prompt(37), 4)
    assert client.outcome.reason == "invalid"
    assert client.outcome.message == (
        "This model's maximum context length is 40 tokens, so the prompt is too long. "
        "The prompt (37 tokens) plus max_tokens (4) exceeds max_model_len (40)."
    )
    assert script.finish(script.send(prompt(36), 4)) == ["length"]


def test_a_request_within_the_context_but_larger_than_the_pool_is_refused():
    script = Script(worker("decode-0", num_blocks=5))
    assert "KV pool's size (20)" in script.send(prompt(18), 3).outcome.message
    assert script.finish(script.send(prompt(17), 3)) == ["length"]


def test_without_max_tokens_a_request_fills_the_smallest_context():
    script = Script(worker("decode-0"), worker("prefill-0", max_model_len=30))
    client = script.send(prompt(10), None)
    assert script.finish(client) == ["length"]
    assert len(client.output) == 20


def test_start_up_names_both_numbers_when_a_buffer_has_too_few_seats():
    limits = replace(LIMITS, steps_in_flight=2)
    assert limits.num_seats == 10
    assert check_seats(limits, {"grammars": 10}) is None
    assert check_seats(limits, {"grammars": 4}) == (
        "There are 10 seats, but the grammars have room for 4."
    )


def test_start_up_names_both_numbers_when_admission_outgrows_the_seats(monkeypatch):
    monkeypatch.setattr(Limits, "num_seats", 3)
    assert check_seats(LIMITS, {}) == "Admission allows 6 requests, but there are 3 seats."


def test_two_loads_that_fill_the_pool_and_each_need_one_more_block_both_finish():
    script = Script(worker("decode-0", num_blocks=7), worker("prefill-0"))
    clients = [script.send(prompt(15, 1), 8), script.send(prompt(11, 2), 8)]
    assert script.finish(*clients) == ["length", "length"]


def test_a_request_whose_kv_has_come_runs_although_the_head_of_the_queue_does_not_fit():
    script = Script(worker("decode-0", num_blocks=10), worker("prefill-0"))
    loaded = script.send(prompt(20, 1))
    script.until(lambda: script.phase("decode-0", loaded) == "receiving")
    head = script.send(prompt(30, 2), priority=-1)
    assert script.finish(loaded, head) == ["length", "length"]
    assert loaded.ended_at < head.ended_at


def test_opposite_arrival_orders_on_the_two_sides_cannot_deadlock():
    script = Script(worker("decode-0", num_blocks=16), worker("prefill-0", num_blocks=6))
    blocker = script.send(prompt(20, 3))
    script.until(lambda: script.phase("prefill-0", blocker))
    first = script.send(prompt(12, 1))
    script.until(lambda: script.phase("prefill-0", first))
    urgent = script.send(prompt(20, 2), priority=-1)
    assert script.finish(blocker, first, urgent) == ["length"] * 3
    assert script.engine("decode-0").counters.handoffs["completed"] == 3


def test_a_short_prompt_passes_long_ones_that_wait_for_a_load_slot():
    script = Script(worker("decode-0", max_inflight_loads=1), worker("prefill-0"))
    long = [script.send(prompt(60, stem), 1) for stem in range(3)]
    short = script.send(prompt(3), 1)
    script.finish(short, *long)
    assert short.ended_at < long[0].ended_at


def test_lower_priority_values_go_first():
    script = Script(worker("decode-0", max_num_seqs=1))
    script.operate(Pause("in_place"))
    clients = [script.send(prompt(3, p + 5), priority=p) for p in (1, 0, -1, 0)]
    script.operate(Continue())
    script.finish(*clients)
    assert sorted(range(4), key=lambda index: clients[index].ended_at) == [2, 1, 3, 0]


def test_several_requests_may_be_mid_prefill():
    script = Script(worker("decode-0"))
    slow = script.send(prompt(60, 1))
    script.until(lambda: (r := script.request("decode-0", slow)) and r.num_computed)
    urgent = script.send(prompt(60, 2), priority=-1)

    def both_are_part_done():
        requests = [script.request("decode-0", client) for client in (slow, urgent)]
        return all(r and 0 < r.num_computed < 60 for r in requests)

    script.until(both_are_part_done)
    assert script.finish(slow, urgent) == ["length", "length"]


def test_a_stream_gets_a_token_in_every_step_while_a_long_prompt_is_computed():
    script = Script(worker("decode-0"))
    steps = record_steps(script, "decode-0")
    stream = script.send(prompt(2), 40)
    script.until(lambda: stream.output)
    script.finish(script.send(prompt(100, 1), 1, priority=-1))
    chunked = [step for step in steps if any(s.num_tokens > 2 for s in step.slices)]
    assert len(chunked) >= 14
    assert all(len(step.slices) == 2 for step in chunked)


@pytest.mark.parametrize("steps_in_flight", [1, 4])
def test_one_shortage_preempts_one_victim(steps_in_flight):
    decode = worker(
        "decode-0", num_blocks=12, max_num_batched_tokens=64, steps_in_flight=steps_in_flight
    )
    script = Script(decode)
    engine, jumps = script.engine("decode-0"), [0]
    script["decode-0"].observers.append(lambda *_: jumps.append(engine.counters.preemptions))
    clients = [script.send(prompt(5 + stem, stem), 30) for stem in range(3)]
    assert set(script.finish(*clients)) == {"length"}
    assert max(b - a for a, b in pairwise(jumps)) == 1


def test_the_oldest_request_finishes_by_preempting_the_rest():
    script = Script(worker("decode-0", num_blocks=8))
    clients = [script.send(prompt(2, stem), 30) for stem in range(4)]
    assert set(script.finish(*clients)) == {"length"}
    assert script.engine("decode-0").counters.preemptions >= 3
    assert clients[0].ended_at == min(client.ended_at for client in clients)


def behind_long_prompts():
    """A decode worker whose load slots stay taken for seconds."""
    roomy = {"max_model_len": 1000, "num_blocks": 1000}
    script = Script(worker("decode-0", **roomy), worker("prefill-0", step_s=0.1, **roomy))
    return script, lambda: [script.send(prompt(200, stem)) for stem in range(1, 9)]


def test_a_prompt_that_decode_has_cached_does_not_wait_for_a_load_slot():
    script, send_long_prompts = behind_long_prompts()
    script.finish(script.send(prompt(400)))
    long = send_long_prompts()
    cached = script.send(prompt(403))
    script.until(lambda: cached.outcome, 0.2)
    assert cached.num_cached == 400
    assert script.finish(*long) == ["length"] * 8


def test_a_prompt_stops_waiting_for_a_load_slot_once_decode_has_cached_it():
    script, send_long_prompts = behind_long_prompts()
    first, long = script.send(prompt(100)), send_long_prompts()
    second = script.send(prompt(102))
    script.until(lambda: first.outcome)
    script.until(lambda: second.outcome, 0.2)
    assert sum(client.outcome is None for client in long) >= 6
