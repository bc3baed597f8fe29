import dataclasses

import pytest

from baton.core.protocol.events import Drain
from baton.core.protocol.messages import Continue, Fetch, Flush, Offer, Pause, SetRole
from baton.sim.model import expected_output
from baton.sim.scenario import make_generation
from tests.scripted import Script, prompt, worker

B = 4


def handoffs(script, name="decode-0"):
    counts = script.engine(name).counters.handoffs
    return counts["completed"], counts["failed"]


def start_receiving(script, length=80):
    client = script.send(prompt(length))
    script.until(lambda: (r := script.request("decode-0", client)) and r.num_computed >= 16)
    assert script.phase("decode-0", client) == "receiving"
    return client


def test_decode_asks_only_for_what_it_lacks_and_prefill_stops_one_token_short():
    script = Script()
    fetches = script.record("decode-0", Fetch)
    script.finish(script.send(prompt(17)))
    script.finish(script.send(prompt(16) + prompt(14, 3)))
    assert [(f.start, len(f.tokens)) for f in fetches] == [(0, 16), (16, 29)]


def test_chunks_leave_while_prefill_still_computes():
    script = Script()
    client = start_receiving(script)
    assert script.request("prefill-0", client).num_computed < 79
    assert script.finish(client) == ["length"]


def test_a_short_prompt_and_a_full_cache_hit_never_leave_decode():
    script = Script()
    script.finish(script.send(prompt(40)))
    fetches = script.record("decode-0", Fetch)
    script.finish(script.send(prompt(4, 9)), script.send(prompt(40)))
    assert fetches == []


def test_transferred_kv_is_not_a_cache_hit():
    script = Script()
    first = script.send(prompt(40))
    script.finish(first)
    again = script.send(prompt(40))
    script.finish(again)
    script.operate(Flush(), "decode-0")
    from_prefill = script.send(prompt(40))
    script.finish(from_prefill)
    assert [c.num_cached for c in (first, again, from_prefill)] == [0, 36, 36]


def test_what_prefill_had_to_recompute_is_not_a_cache_hit():
    script = Script()
    script.finish(script.send(prompt(20)))
    script.operate(Flush(), "prefill-0")
    client = script.send(prompt(40))
    script.finish(client)
    assert client.num_cached == 0


def test_requests_with_different_salts_share_no_blocks():
    script = Script()
    script.finish(script.send(prompt(40), salt="a"))
    other = script.send(prompt(40), salt="b")
    script.finish(other)
    assert other.num_cached == 0


@pytest.mark.parametrize("prefill_block_size", [B, 3])
@pytest.mark.parametrize("cached", [0, 1, B - 1, B, B + 1, 2 * B])
@pytest.mark.parametrize("extra", [1, B - 1, B, B + 1, 2 * B])
def test_lengths_around_a_block_edge(cached, extra, prefill_block_size):
    script = Script(
        worker("decode-0", min_remote_tokens=1), worker("prefill-0", block_size=prefill_block_size)
    )
    if cached:
        script.finish(script.send(prompt(cached), 1))
    assert script.finish(script.send(prompt(cached + extra))) == ["length"]
    assert handoffs(script)[1] == 0


def test_eos_as_the_first_token_and_a_single_token_end_cleanly_after_a_handoff():
    script = Script()
    (first,) = expected_output(make_generation("", prompt(30), 1), 1)
    stopped = script.send(prompt(30), 9, stop_ids=frozenset([first]))
    single = script.send(prompt(30, 1), 1)
    assert script.finish(stopped, single) == ["stop", "length"]
    assert stopped.output == [first]
    assert handoffs(script) == (2, 0)


def test_preemption_after_a_handoff_keeps_the_output():
    script = Script(worker("decode-0", num_blocks=12), worker("prefill-0"))
    clients = [script.send(prompt(14, stem), 30) for stem in range(2)]
    assert script.finish(*clients) == ["length", "length"]
    assert script.engine("decode-0").counters.preemptions >= 1


def test_a_refusal_reaches_decode_at_once():
    script = Script(worker("decode-0"), worker("prefill-0", num_blocks=2))
    client = script.send(prompt(30))
    assert script.finish(client) == ["length"]
    assert handoffs(script) == (0, 1)
    assert any("exceeds the KV pool's size (8)" in text for _, text in script.logs)


@pytest.mark.parametrize("command", [Pause("in_place"), Pause("abort"), SetRole("decode")])
def test_a_prefill_worker_that_pauses_or_changes_role_hands_back_its_handoffs(command):
    script = Script()
    client = start_receiving(script)
    script.operate(command, "prefill-0")
    script.until(lambda: client.outcome)
    script.operate(Continue())
    assert script.finish(client) == ["length"]
    assert handoffs(script) == (0, 1)


@pytest.mark.parametrize(
    ("harm", "noticed_within_s"),
    [
        (lambda p: p.kill(), 0.01),
        (lambda p: p.feed(Drain(30)), 0.01),
        (lambda p: p.kill(silently=True), 4.01),
        (lambda p: p.freeze(), 4.01),
        (lambda p: setattr(p, "is_stuck", True), 6.1),
    ],
    ids=["killed", "terminated", "vanished", "frozen", "stuck"],
)
def test_decode_keeps_what_has_come_and_computes_the_rest(harm, noticed_within_s):
    script = Script(faulty=True, step_s=6)
    client = start_receiving(script)
    harm(script["prefill-0"])
    script.until(lambda: handoffs(script) == (0, 1), noticed_within_s)
    assert script.request("decode-0", client).num_computed >= 16
    assert script.finish(client) == ["length"]


def test_decode_falls_back_when_prefill_stops_stepping_and_fails_to_notice():
    script = Script(faulty=True, step_s=6)
    client = start_receiving(script)
    prefill = script["prefill-0"]
    prefill.is_stuck = True
    prefill.engine.context.deadlines.clear(("step", None))
    script.until(lambda: client.outcome, 10)
    assert client.outcome.reason == "length"
    assert any("no step has ended for 6 s" in text for _, text in script.logs)


def test_a_worker_with_a_longer_step_timeout_is_judged_by_its_own():
    slow = dataclasses.replace(worker("prefill-0", row_s=1), step_timeout_s=20)
    script = Script(worker("decode-0"), slow, step_s=2)
    assert script.finish(script.send(prompt(9))) == ["length"]
    assert script.engine("decode-0").counters.handoffs["completed"] == 1


def test_decode_falls_back_when_no_kv_comes_within_the_queue_timeout():
    script = Script(worker("decode-0"), worker("prefill-0", step_s=50), faulty=True, queue_s=2)
    client = script.send(prompt(30))
    script.until(lambda: client.outcome, 2.5)
    assert client.outcome.reason == "length"


def test_the_next_prefill_worker_is_asked_only_for_the_rest():
    script = Script(worker("decode-0"), worker("prefill-0"), worker("prefill-1"), faulty=True)
    offers = script.record("prefill-1", Offer)
    client = start_receiving(script)
    script["prefill-0"].kill()
    assert script.finish(client) == ["length"]
    assert handoffs(script) == (1, 1)
    assert offers[0].start >= 16


def test_a_slow_prefill_worker_is_not_a_dead_one():
    script = Script(worker("decode-0"), worker("prefill-0", step_s=20))
    client = script.send(prompt(30))
    script.until(lambda: client.outcome, 200)
    assert handoffs(script) == (1, 0)


def test_a_long_line_of_reads_is_not_a_stuck_one():
    script = Script(worker("decode-0", copy_s=2), worker("prefill-0"), step_s=2)
    client = script.send(prompt(100))
    script.until(lambda: client.outcome, 200)
    assert client.outcome.reason == "length"


@pytest.mark.parametrize("silently", [False, True])
def test_prefill_lets_go_when_decode_dies(silently):
    script = Script(faulty=True)
    client = start_receiving(script, 190)
    script["decode-0"].kill(silently=silently)
    pool = script.engine("prefill-0").cache.pool
    script.until(lambda: not pool.held, 4.1 if silently else 0.05)
    assert script.finish(client) == ["length"]


def test_any_number_of_handoffs_share_one_connection():
    script = Script()
    script.finish(*[script.send(prompt(20, stem)) for stem in range(40)])
    assert handoffs(script) == (40, 0)
    assert len(script["prefill-0"].ends) == 2  # the gateway's and decode's
