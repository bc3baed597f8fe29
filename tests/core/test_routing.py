"""Where streams go, and how they go on when a worker does not."""

import pytest

from baton.core.protocol.events import Drain, RemoveWorker
from baton.core.protocol.messages import SetRole
from baton.core.router.streams import MAX_STRIKES
from baton.sim.scenario import POISON
from tests.scripted import Script, prompt, worker

TWO_AND_TWO = [worker(name) for name in ("decode-0", "decode-1", "prefill-0", "prefill-1")]


def place_of(script, client):
    return script.gateway.machine.streams.by_id[client.stream].attempt.worker.url


def test_work_spreads_over_the_workers_of_each_role():
    script = Script(*TWO_AND_TWO)
    script.finish(*[script.send(prompt(40, stem)) for stem in range(8)])
    for name in script.cluster.workers:
        assert script.engine(name).counters.handoffs["completed"] == 4


def test_a_request_follows_its_cached_prefix():
    script = Script(*TWO_AND_TWO)
    firsts = [script.send(prompt(70, stem)) for stem in (1, 2)]
    homes = [place_of(script, client) for client in firsts]
    script.finish(*firsts)
    for stem, home in zip((2, 1), reversed(homes), strict=True):
        client = script.send([*prompt(70, stem), 0, 0])
        assert place_of(script, client) == home
        script.finish(client)
        assert client.num_cached == 68


def test_load_is_the_work_that_remains():
    script = Script(worker("decode-0"), worker("decode-1"), peer_s=0.1)
    nearly_done = script.send(prompt(150), 20)
    script.until(lambda: len(nearly_done.output) > 10)
    assert script.request("decode-0", nearly_done).work <= 10
    assert place_of(script, script.send(prompt(5, 1), 60)) == "decode-1"
    assert place_of(script, script.send(prompt(5, 2))) == "decode-0"


@pytest.mark.parametrize(
    "harm",
    [
        lambda p: p.kill(),
        lambda p: p.kill(silently=True),
        lambda p: p.freeze(),
        lambda p: p.feed(Drain(0.01)),
    ],
    ids=["killed", "vanished", "frozen", "terminated"],
)
@pytest.mark.parametrize("others", [[], [worker("decode-1")]], ids=["restarted", "another"])
@pytest.mark.parametrize("phase", ["waiting", "receiving", "ready", "running"])
def test_streams_outlive_their_decode_worker(harm, others, phase):
    script = Script(worker("decode-0", max_num_seqs=1), *others, worker("prefill-0"), faulty=True)
    clients = [script.send(prompt(30, stem), 20) for stem in range(8)]
    script.until(lambda: script.engine("decode-0").table.in_phase[phase])
    harm(script["decode-0"])
    assert script.finish(*clients) == ["length"] * 8
    assert script.gateway.machine.streams.num_resumes >= 1


def test_a_retry_is_right_while_the_first_attempt_still_sends():
    script = Script(worker("decode-0"), worker("decode-1"), worker("prefill-0"), faulty=True)
    client = script.send(prompt(30), 150)
    script.until(lambda: client.output)
    script.cluster.network.partition("decode-0", "gateway-0")
    script.until(lambda: script.request("decode-1", client))
    script.cluster.network.heal("decode-0", "gateway-0")
    assert script.finish(client) == ["length"]


def test_a_poisonous_request_ends_after_a_few_tries_and_its_neighbours_do_not():
    script = Script(worker("decode-0"), worker("decode-1"), faulty="poison")
    others = [script.send(prompt(3, stem), 60) for stem in range(4)]
    poison = script.send([1, POISON])
    assert script.finish(poison, *others) == ["error"] + ["length"] * 4
    assert script.clients.num_poison_deaths == MAX_STRIKES


def test_a_stream_resumes_only_on_a_worker_with_the_same_fingerprint():
    script = Script(worker("decode-0"), worker("decode-1", weights=1), faulty=True)
    client = script.send(prompt(3), 30)
    script.until(lambda: client.output)
    script["decode-0"].kill()
    assert script.finish(client) == ["length"]
    assert script.engine("decode-1").counters.steps == 0


def test_without_a_decode_worker_requests_wait_for_a_restart_or_else_are_refused():
    for supervised, ending in ((True, "length"), (False, "unavailable")):
        script = Script(faulty=True, supervised=supervised)
        script["decode-0"].kill()
        script.until(lambda s=script: s.gateway.machine.problem, 0.01)
        assert script.finish(script.send(prompt(20))) == [ending]


def test_a_gateway_that_was_frozen_does_not_blame_workers_that_still_wait_for_it():
    script = Script(faulty=True, seed=1)
    for process in script.cluster.processes:
        process.freeze()  # as when a laptop sleeps
    script.world.run(60)
    for process in script.cluster.processes:
        process.thaw()
    script.world.run(10)
    assert script.logs == []


def test_a_removed_worker_finishes_its_streams_first():
    script = Script(*TWO_AND_TWO)
    clients = [script.send(prompt(30, stem), 20) for stem in range(4)]
    for name in ("decode-1", "prefill-1"):
        script.gateway.feed(RemoveWorker(name))
    late = script.send(prompt(30, 9))
    assert place_of(script, late) == "decode-0"
    assert script.finish(*clients, late) == ["length"] * 5
    assert list(script.gateway.machine.workers) == ["decode-0", "prefill-0"]
    assert script.gateway.machine.streams.num_resumes == 0


def test_streams_that_outlast_a_removal_move_on():
    script = Script(worker("decode-0"), worker("decode-1"), faulty=True, shutdown_s=0.1)
    clients = [script.send(prompt(3, stem), 100) for stem in range(2)]
    script.gateway.feed(RemoveWorker("decode-1"))
    assert script.finish(*clients) == ["length"] * 2
    assert script.gateway.machine.streams.num_resumes == 1


def test_two_workers_swap_roles_under_load():
    script = Script()
    before = [script.send(prompt(40, stem), 20) for stem in range(6)]
    script.world.run(0.15)
    script.operate(SetRole("decode"), "prefill-0")
    script.operate(SetRole("prefill"), "decode-0")
    script.world.run(0.01)
    after = script.send(prompt(40, 9))
    assert place_of(script, after) == "prefill-0"
    assert script.finish(*before, after) == ["length"] * 7


def test_two_switches_at_once_leave_a_decode_worker():
    script = Script(worker("decode-0"), worker("decode-1"))
    for name in script.cluster.workers:
        script.operate(SetRole("prefill"), name)
    script.world.run(1)
    assert [w.engine.role for w in script.cluster.workers.values()] == ["prefill", "decode"]
    assert script.finish(script.send(prompt(40))) == ["length"]
