"""What a request is said to wait for."""

import pytest

from baton.core.engine.report import report
from baton.core.protocol.events import StreamEnded
from baton.core.protocol.messages import Continue, Inspect, Pause
from baton.core.protocol.state import Phase, Wait
from baton.core.protocol.step import Adapter
from baton.server.state_json import WAITS, render_waiter, render_worker
from tests.scripted import Script, prompt, worker


def inspect(script, name, **fields):
    return render_worker(report(script.engine(name), Inspect(**fields)))


def waits(script, name="decode-0"):
    return {r["id"]: r["waits_for"] for r in inspect(script, name, num_requests=None)["detail"]}


@pytest.mark.parametrize(
    ("limits", "length", "cause"),
    [
        ({"max_num_seqs": 1}, 4, "a place among the running (--max-num-seqs)"),
        ({"num_blocks": 16, "max_num_batched_tokens": 64}, 40, "KV blocks (--kv-cache-memory)"),
        ({}, 100, "the prompts before it (--max-num-batched-tokens)"),
        ({"max_loras": 1}, 4, "an adapter slot (--max-loras)"),
    ],
)
def test_the_head_of_the_queue_names_the_limit_that_holds_it(limits, length, cause):
    script = Script(worker("decode-0", **limits))
    adapters = [Adapter("a", "", str(n)) if "max_loras" in limits else None for n in (1, 2, 3)]
    clients = [script.send(prompt(length, n), 20, adapter=a) for n, a in enumerate(adapters)]
    script.until(lambda: len(script.engine("decode-0").table) == 3)
    script.until(lambda: script.engine("decode-0").in_flight.steps)
    assert list(waits(script).values()) == ["its step to end", cause, "its turn"]
    script.finish(*clients)


def test_handoffs_name_their_peer_their_load_slot_and_their_leader():
    script = Script(worker("decode-0", max_inflight_loads=2), worker("prefill-0"))
    clients = [script.send(prompt(100, stem)) for stem in (0, 0, 1, 2)]
    script.until(lambda: len(script.engine("decode-0").table) == 4)
    assert list(waits(script).values()) == [
        "KV from prefill-0",
        "the prefix of req-0",
        "KV from prefill-0",
        "a load slot (--max-inflight-loads)",
    ]
    oldest = inspect(script, "decode-0", num_requests=2)["detail"]
    assert [request["id"] for request in oldest] == ["req-0", "req-1"]
    script.finish(*clients)


def test_the_gateway_speaks_for_streams_whose_worker_is_silent_or_gone():
    script = Script(worker("decode-0"), faulty=True)
    script.send(prompt(4), 100)
    streams = script.gateway.machine.streams
    assert not list(streams.describe_unseen({"decode-0"}))
    (silent,) = map(render_waiter, streams.describe_unseen(set()))
    assert silent["waits_for"] == "decode-0 to answer" and silent["next_deadline"]["in_s"] <= 4
    script["decode-0"].kill()
    script.until(lambda: streams.unplaced)
    assert [s.waits_for for s in streams.describe_unseen(set())] == [Wait.ANY_WORKER]


def test_a_timeline_stays_short_however_often_its_request_is_preempted():
    script = Script(worker("decode-0"))
    client = script.send(prompt(4), 150)
    for _ in range(30):
        script.until(lambda: script.phase("decode-0", client) is Phase.RUNNING)
        script.operate(Pause("retract"))
        script.until(lambda: script.phase("decode-0", client) is Phase.WAITING)
        script.operate(Continue())
    script.until(lambda: script.phase("decode-0", client) is Phase.RUNNING)
    script.operate(Pause("retract"))
    script.until(lambda: script["decode-0"].engine.status == "paused")
    (timeline,) = inspect(script, "decode-0", timelines_of=client.name)["timelines"]
    assert len(timeline["spans"]) == 32 and timeline["spans"][-1]["phase"] == "waiting"
    assert waits(script) == {client.name: "the pause to end"}


def test_every_wait_has_words():
    assert WAITS.keys() == set(Wait)


def test_a_gateway_remembers_a_handoff_whose_prefill_worker_has_died():
    script = Script(faulty=True)
    endings, client = script.record("gateway-0", StreamEnded), script.send(prompt(60))
    script.until(lambda: script.phase("prefill-0", client))
    script["prefill-0"].kill()
    script.finish(client)
    attempts = [(own.worker, own.is_handoff, own.is_lost) for own in endings[0].attempts]
    assert attempts == [("prefill-0", True, True), ("decode-0", False, False)]
