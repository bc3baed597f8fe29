"""New weights roll through the workers. The simulator checks each token against its version."""

import dataclasses
from itertools import count

import pytest
from msgspec.structs import replace

from baton.core.protocol.events import Discovered, RemoveWorker, UpdateEnded
from baton.core.protocol.messages import Continue, Labels, Pause
from baton.sim import cluster
from baton.sim.disks import DEADLY, UNLOADABLE
from tests.scripted import Script, group, prompt, worker

LAYOUTS = {
    "alone": [worker("decode-0")],
    "pair": [worker("decode-0"), worker("prefill-0")],
    "four": [worker(f"{role}-{index}") for role in ("decode", "prefill") for index in range(2)],
    "group": [*group("decode"), worker("prefill-0")],
}


def start(layout="pair", faulty="roll", **options):
    return Script(*LAYOUTS[layout], gateways=2, faulty=faulty, **{"supervised": False} | options)


def update(script, weights, gateway=0):
    endings = script.record(f"gateway-{gateway}", UpdateEnded)
    script.troubles.update_weights(script.cluster.gateways[gateway], weights)
    return endings


def versions(script):
    return {name: own.spec.weights for name, own in script.cluster.workers.items()}


def lose_copies(script):
    script.cluster.disks._keeps_copies = False
    script.cluster.disks._copies.clear()
    return script.cluster.disks


def keep_asking(script, until):
    clients, stems = [], count()
    while not until():
        clients.append(script.send(prompt(12, next(stems)), 6))
        script.world.run(0.1)
        assert script.world.now < 60
    return clients


@pytest.mark.parametrize("supervised", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_roll_fails_no_request(layout, supervised):
    script = start(layout, supervised=supervised)
    long = script.send(prompt(4), 150)
    endings = update(script, 2)
    clients = keep_asking(script, lambda: endings)
    last = script.send(prompt(4))
    assert set(script.finish(long, *clients, last)) == {"length"}
    assert (long.version, last.version, endings[0].version.name) == ("fp_0", "fp_2", "fp_2")
    assert set(versions(script).values()) == {2}
    assert [worker.num_restarts for worker in script.gateway.machine.workers.values()] == [0] * len(
        LAYOUTS[layout]
    )


def test_a_prefill_worker_stands_in_while_the_only_decode_worker_drains():
    script = start()
    long = script.send(prompt(4), 190)
    update(script, 2)
    script.until(lambda: script.gateway.machine.workers["decode-0"].next_version)
    short = script.send(prompt(30, 1), 2)
    script.until(lambda: short.outcome)
    assert (short.version, long.outcome, script.gateway.machine.problem) == ("fp_2", None, None)


def test_a_stream_that_outlasts_the_limit_says_that_its_weights_are_gone():
    script = start(update_s=0.1)
    long = script.send(prompt(4), 190)
    script.until(lambda: long.output)
    script.cluster.scenario.faults.add("crash")  # This request is meant to fail.
    update(script, 2)
    assert script.finish(long) == ["unavailable"]
    assert "decode-0 is changing to the weights fp_2" in long.outcome.message
    assert script.gateway.machine.streams.num_orphans == 1


def test_all_prompts_of_a_request_get_one_version():
    script = Script(worker("decode-0"), worker("decode-1", weights=1), faulty=True)
    first = script.send(prompt(30))
    other = replace(first.generation, labels=Labels("other"), prompt=prompt(30, 1))
    second = script.clients.open(script.gateway, other, first.stream)
    assert script.finish(first, second) == ["length"] * 2
    assert script.engine("decode-1").counters.steps == 0
    assert "fp_0 on decode-0; fp_1 on decode-1" in script.gateway.machine.rollout.problem


def test_a_bad_checkpoint_changes_nothing():
    script = start()
    before = dict(script.cluster.workers)
    endings = update(script, None)
    script.world.run(10)
    assert "cannot take these weights" in endings[0].problem
    assert script.cluster.workers == before
    assert script.gateway.machine.rollout.target.version.name == "fp_0"


@pytest.mark.parametrize("supervised", [False, True])
@pytest.mark.parametrize("weights", [UNLOADABLE, DEADLY])
def test_weights_that_a_worker_cannot_load_are_rolled_back(supervised, weights):
    script = start("four", supervised=supervised)
    endings = update(script, weights)
    clients = keep_asking(script, lambda: endings)
    assert set(script.finish(*clients)) == {"length"}
    assert "cannot load the new weights" in endings[0].problem
    assert endings[0].problem.endswith("The workers have gone back to fp_0.")
    assert set(versions(script).values()) == {0}


def test_another_gateway_finishes_the_roll():
    script = start("four", faulty="behead")
    update(script, 2, gateway=1)
    script.until(lambda: 2 in versions(script).values())
    script.cluster.gateways[1].kill()
    script.until(lambda: not script.gateway.machine.rollout.is_rolling)
    assert set(versions(script).values()) == {2}


def test_a_later_update_takes_the_place_of_one_that_is_rolling():
    script = start("four")
    script.cluster.scenario.faults.add("crash")  # Two rolls need not take turns.
    first = update(script, 2)
    script.until(lambda: 2 in versions(script).values())
    second = update(script, 0, gateway=1)
    script.until(lambda: first and second)
    assert first[0].problem == "Other weights have become the cluster's meanwhile."
    assert set(versions(script).values()) == {0}


@pytest.mark.parametrize("supervised", [False, True])
def test_a_worker_that_restarts_on_changed_files_serves_only_the_clusters_weights(supervised):
    script = start(faulty="overwrite", supervised=supervised)
    script.cluster.disks.folders["model-0"] = 5
    script["decode-0"].kill()
    script.until(
        lambda: (
            script["decode-0"].is_alive and script.gateway.machine.workers["decode-0"].link.is_up
        )
    )
    client = script.send(prompt(20))
    assert script.finish(client) == ["length"]
    assert (client.version, set(versions(script).values())) == ("fp_0", {0})


def test_a_worker_without_a_copy_is_used_only_when_no_other_is_left():
    script = start("four", faulty="overwrite")
    lose_copies(script)
    script.cluster.disks.folders["model-0"] = 5
    script["decode-0"].kill()
    router = script.gateway.machine
    script.until(lambda: router.workers["decode-0"].load_problem)
    assert "fp_5 on decode-0" in router.rollout.problem
    clients = [script.send(prompt(20, stem)) for stem in range(8)]
    script.finish(*clients)
    assert {client.version for client in clients} == {"fp_0"}
    script["decode-1"].kill()
    script.until(lambda: not router.workers["decode-1"].link.is_up)
    last = script.send(prompt(3))
    script.until(lambda: last.outcome)
    assert last.version == "fp_5"


def test_a_replay_ends_at_once_if_its_weights_are_gone():
    script = start(faulty="behead")
    script.cluster.scenario.faults.add("roll")
    generation = script.send(prompt(4)).generation
    client = script.clients.open(
        script.gateway, replace(generation, labels=Labels("b")), version="fp_7"
    )
    assert "decode-0 has the weights fp_0, not fp_7" in client.outcome.message
    assert client.outcome.would_recur


def alive(script):
    return [name for name, own in script.cluster.workers.items() if own.is_alive]


@pytest.mark.parametrize("loading", ["prefill-0", "decode-0"])
def test_a_gateway_that_starts_during_a_roll_awaits_the_worker_that_loads(loading, monkeypatch):
    monkeypatch.setattr(cluster, "_RESTART_S", 20)
    script = start()
    endings = update(script, 2)
    script.until(lambda: not script[loading].is_alive)
    script.world.run(0.1)
    script.cluster.gateways[1].kill()
    script.cluster.replace_gateway(1)
    script.gateway = script.cluster.gateways[1]
    script.world.run(0.5)
    client = script.send(prompt(5))
    script.world.run(0.5)
    assert (len(alive(script)), endings, client.outcome.reason) == (1, [], "length")


def test_a_worker_that_does_not_come_back_stops_the_roll(monkeypatch):
    script = start("four", faulty="crash", update_s=1, load_s=2)
    monkeypatch.setattr(script.cluster, "_restart", lambda dead: None)
    endings = update(script, 2)
    script.until(lambda: endings)
    assert "prefill-0 has not come back with the new weights in 3 s" in endings[0].problem
    assert len(alive(script)) == 3


def test_a_roll_awaits_a_loading_worker_that_dns_has_dropped(monkeypatch):
    monkeypatch.setattr(cluster, "_RESTART_S", 50)
    script = Script(*LAYOUTS["four"], faulty="roll", supervised=False)
    for name in script.cluster.workers:
        script.gateway.feed(RemoveWorker(name, has_moved=True))
    for _ in range(5):
        script.gateway.feed(Discovered({n: script.engine(n).role for n in alive(script)}))
        script.world.run(0.5)
        if not script.gateway.machine.rollout.is_rolling:
            update(script, 2)
    assert alive(script) == ["decode-0", "decode-1", "prefill-1"]


def test_files_that_change_after_their_check_are_not_served():
    script = start("four", faulty="overwrite")
    disks = lose_copies(script)
    endings = update(script, 2)
    script.until(lambda: len(alive(script)) == 3)
    disks.folders["update-1"] = 5
    script.until(lambda: endings)
    assert endings[0].version is None and set(versions(script).values()) == {0}


def test_a_roll_back_passes_over_a_group_that_cannot_go_back():
    script = Script(
        *group("prefill"),
        worker("decode-0"),
        worker("decode-1"),
        faulty="overwrite",
        supervised=False,
    )
    disks, load = script.cluster.disks, script.cluster.disks.load
    disks.load = lambda name, wanted: None if name == "decode-1" else load(name, wanted)
    endings = update(script, 2)
    script.until(lambda: versions(script)["prefill-0"] == versions(script)["prefill-1"] == 2)
    disks._copies["prefill-1"].clear()
    disks.folders["model-0"] = 2
    script.until(lambda: endings)
    assert "could not go back to fp_0: prefill-0, prefill-1." in endings[0].problem
    assert versions(script)["decode-0"] == 0


def test_a_roll_in_a_pause_finishes_begun_streams_and_keeps_the_others_for_the_new_weights():
    script = start()
    begun = script.send(prompt(4), 50)
    script.until(lambda: begun.output)
    script.operate(Pause("in_place"))
    waiting, endings = script.send(prompt(4, 1)), update(script, 2)
    script.until(lambda: endings)
    script.world.run(1)
    assert (begun.outcome.reason, begun.version, waiting.output) == ("length", "fp_0", [])
    script.operate(Continue())
    assert (script.finish(waiting), waiting.version) == (["length"], "fp_2")


def test_workers_whose_model_now_names_the_new_weights_keep_them_too():
    script = start("four", faulty="overwrite")
    endings = update(script, 2)
    script.until(lambda: endings)
    script.cluster.next_specs["decode-0"] = dataclasses.replace(worker("decode-0"), weights=2)
    script["decode-0"].kill()
    script.world.run(5)
    script.cluster.disks.folders["model-2"] = 5
    script["decode-0"].kill()
    script.world.run(10)
    assert set(versions(script).values()) == {2}


def test_a_stream_that_outgrows_its_stand_in_does_not_count_its_own_work_as_cached():
    script = Script(worker("decode-0"), worker("prefill-0", num_blocks=8), faulty="roll")
    update(script, 2)
    script.until(lambda: script.gateway.machine.workers["decode-0"].next_version)
    client = script.send(prompt(20), 40)
    assert (script.finish(client), len(client.output), client.num_cached) == (["length"], 40, 0)
