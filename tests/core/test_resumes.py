"""Streams whose worker is gone, when the workers that are left differ from it."""

import pytest

from baton.core.protocol.events import AddWorker, Drain, RemoveWorker, StreamEnded
from tests.scripted import Script, prompt, worker


def begin(script, max_tokens, num_out=1):
    client = script.send(prompt(20), max_tokens)
    script.until(lambda: len(client.output) >= num_out)
    return client


def restart(script, spec):
    script.cluster.next_specs[spec.name] = spec
    script[spec.name].kill()


def test_a_reply_without_max_tokens_fills_the_smaller_pool_that_it_resumes_on():
    script = Script(worker("decode-0", num_blocks=30), faulty=True)
    client = begin(script, None)
    restart(script, worker("decode-0", num_blocks=29))
    assert script.finish(client) == ["length"]
    assert len(client.output) == 29 * 4 - 20


def test_a_reply_without_max_tokens_that_has_outgrown_the_new_pool_is_complete():
    script = Script(worker("decode-0", num_blocks=30), faulty=True)
    client = begin(script, None, num_out=70)
    restart(script, worker("decode-0", num_blocks=20))
    script.until(lambda: client.outcome, 3)
    assert client.outcome.reason == "length"


def test_a_reply_that_stops_in_time_does_not_need_room_for_all_of_max_tokens():
    whole = Script(worker("decode-0"))
    whole.finish(expected := whole.send(prompt(20), 100))
    stop_id = next(id for id in expected.output[10:] if id not in expected.output[:10])
    script = Script(worker("decode-0", num_blocks=30), faulty=True)
    client = script.send(prompt(20), 100, stop_ids=frozenset({stop_id}))
    script.until(lambda: client.output)
    restart(script, worker("decode-0", num_blocks=20))
    assert script.finish(client) == ["stop"]


def test_a_reply_that_cannot_reach_its_max_tokens_says_why():
    script = Script(worker("decode-0", num_blocks=30), faulty=True)
    client = begin(script, 100)
    restart(script, worker("decode-0", num_blocks=20))
    assert script.finish(client) == ["unavailable"]
    assert len(client.output) == 60
    assert "decode-0 holds only 80 tokens" in client.outcome.message


def test_a_resume_prefers_a_worker_with_room_for_the_whole_reply():
    script = Script(*(worker(f"decode-{index}") for index in range(3)), faulty=True)
    client = begin(script, 170)
    script.cluster.next_specs["decode-1"] = worker("decode-1", num_blocks=45)
    script["decode-1"].kill()
    script.until(script.cluster.is_settled)
    script["decode-0"].kill()
    assert script.finish(client) == ["length"]
    assert script.engine("decode-1").counters.steps == 0


@pytest.mark.parametrize(
    "harm",
    [
        lambda script: script["decode-0"].kill(),
        lambda script: script["decode-0"].feed(Drain(0.01)),
        lambda script: script.gateway.feed(RemoveWorker("decode-0")),
    ],
    ids=["killed", "terminated", "drained"],
)
def test_a_stream_ends_at_once_if_only_other_weights_are_left(harm):
    workers = worker("decode-0"), worker("decode-1", weights=1)
    script = Script(*workers, faulty=True, supervised=False, shutdown_s=0.01)
    client = begin(script, 100)
    harm(script)
    script.until(lambda: client.outcome, 0.1)
    assert client.outcome.reason == "unavailable"
    assert "decode-1 has the weights fp_1, not fp_0" in client.outcome.message


def test_a_stream_ends_as_soon_as_its_worker_is_back_with_other_weights():
    script = Script(worker("decode-0"), faulty=True)
    client = begin(script, 100)
    restart(script, worker("decode-0", weights=1))
    script.until(script.cluster.is_settled)
    assert "the weights fp_1, not fp_0" in client.outcome.message


def test_a_stream_survives_a_cut_connection_beside_other_weights():
    script = Script(
        worker("decode-0"), worker("decode-1", weights=1), faulty=True, supervised=False
    )
    client = begin(script, 100)
    script.cluster.network.reset(script.gateway.ends["decode-0"])
    assert script.finish(client) == ["length"]


def test_streams_stop_waiting_for_a_restart_that_is_called_off():
    script = Script(worker("decode-0"), faulty=True, supervised=True)
    client = begin(script, 100)
    script["decode-0"].kill()
    script.until(lambda: script.gateway.machine.streams.unplaced)
    script.gateway.observers.remove(script.clients.observe)  # It takes every restart for granted.
    endings = script.record("gateway-0", StreamEnded)
    script.gateway.feed(RemoveWorker("decode-0"))
    script.until(lambda: endings, 4.1)
    assert endings[0].stream == client.stream
    assert endings[0].outcome.message == "No decode worker is available."


def test_only_prefill_workers_that_can_pair_with_the_decode_worker_are_suggested():
    others = [worker(f"prefill-{index}", weights=1) for index in range(2)]
    script = Script(worker("decode-0"), *others, worker("prefill-2"), faulty=True)
    assert script.finish(script.send(prompt(40))) == ["length"]
    assert script.engine("prefill-2").counters.handoffs["completed"] == 1
    assert script.engine("decode-0").counters.handoffs["failed"] == 0


def test_a_worker_that_starts_at_a_new_address_leaves_the_gateway_healthy():
    script = Script()
    router = script.gateway.machine
    router.handle(
        AddWorker("elsewhere", "prefill", "prefill-0", supervised=True), router.context.now
    )
    assert router.workers["elsewhere"].link.is_starting
    assert router.problem is None
