"""Data-parallel workers that share their experts, and so keep step."""

import pytest

from baton.core.protocol.events import AddWorker, Drain, Exit, Launch, RemoveWorker
from baton.core.protocol.messages import Pause, SetRole
from tests.scripted import Script, group, prompt, worker

NAMES = ["decode-0", "decode-1", "decode-2"]


def start(*others, **options):
    script = Script(*group("decode", 3), *others, **options)
    script.until(script.cluster.is_settled)
    return script


def begin(script, max_tokens=100):
    client = script.send(prompt(20), max_tokens)
    script.until(lambda: client.output)
    return client


def test_idle_members_join_each_step_and_an_idle_group_sleeps():
    script = start()
    launches = [script.record(name, Launch) for name in NAMES]
    assert script.finish(begin(script, 10)) == ["length"]
    script.world.run(60)
    assert [sum(bool(launch.step.slices) for launch in own) for own in launches] == [12, 0, 0]
    assert [len(own) for own in launches] == [12, 12, 12]


def test_a_paused_member_serves_the_experts_of_the_others():
    script = start()
    client = begin(script)
    script.operate(Pause("in_place"), "decode-1")
    script.until(lambda: client.outcome)
    assert client.outcome.reason == "length" and script.engine("decode-1").is_paused


@pytest.mark.parametrize("culprit", NAMES)
@pytest.mark.parametrize("fault", ["crash", "stick"])
def test_every_member_names_the_culprit_and_a_stream_is_charged_one_loss(culprit, fault):
    script = start(faulty=fault, step_s=2)
    exits = [script.record(name, Exit) for name in NAMES if name != culprit]
    client = begin(script)
    (stream,) = script.gateway.machine.streams.by_id.values()
    if fault == "crash":
        script[culprit].kill()
    else:
        script[culprit].is_stuck = True
    assert script.finish(client) == ["length"]
    assert stream.num_losses == 1
    assert all(culprit in own[0].problem for own in exits), exits


def test_a_member_that_drains_takes_the_group_with_it_once_all_streams_have_ended():
    script = start(faulty=True)
    exits = [script.record(name, Exit) for name in NAMES]
    client = begin(script)
    script["decode-2"].feed(Drain(1000))
    script.until(lambda: all(exits) and client.outcome)
    assert (len(client.output), script.gateway.machine.streams.num_resumes) == (100, 0)
    assert [own[0].problem for own in exits] == [None] * 3


def test_a_group_changes_its_role_and_leaves_as_a_whole():
    script = start(worker("decode-3"), faulty=True)
    router = script.gateway.machine
    script.operate(SetRole("prefill"), "decode-1")
    script.until(lambda: {router.workers[name].role for name in NAMES} == {"prefill"})
    script.gateway.feed(RemoveWorker("decode-2"))
    script.until(lambda: list(router.workers) == ["decode-3"])


def test_removing_a_member_that_still_loads_removes_its_group():
    script = start()
    router = script.cluster.gateways[0].machine
    for name in ("a", "b"):
        router.handle(AddWorker(name, "decode", name, supervised=True, group="a"), 1e9)
    router.handle(RemoveWorker("a"), 1e9)
    assert sorted(router.workers) == NAMES
