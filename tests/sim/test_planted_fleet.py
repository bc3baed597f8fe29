"""The simulator catches the faults that several gateways and new weights are known for."""

from baton.core.engine.engine import Engine
from baton.core.engine.pauses import Pauses
from baton.core.protocol.messages import Call, Continue
from baton.core.router import reloads
from baton.core.router.placement import Binding, Worker
from baton.core.router.replica import Replica
from baton.core.router.rollout import Rollout
from tests.sim.seeds import assert_caught


def has(*kinds):
    return lambda scenario: {kind for _, kind in scenario.troubles} >= set(kinds)


def only_rolls(scenario):
    return scenario.faults == {"roll"}


def test_repeating_a_command_at_each_new_link_is_caught(plant):
    @plant(Replica, "greet")
    def _(greet, replica, worker):
        greet(replica, worker)
        replica._context.send(worker.url, Call(0, Continue()))

    assert_caught("repeats Continue")


def test_a_cluster_state_that_undoes_a_workers_own_pause_is_caught(plant):
    @plant(Engine, "_merge")
    def _(merge, engine, entries):
        engine._pauses = Pauses(engine.cluster)
        merge(engine, entries)

    assert_caught("has lost its own pause", where=has("pause", "adapt"))


def test_a_gateway_that_does_not_tell_a_restarted_worker_is_caught(plant):
    plant(Replica, "greet")(lambda *arguments: None)
    assert_caught("in vain|differ", where=has("crash"))


def test_choices_from_two_versions_are_caught(plant):
    @plant(Binding, "attach")
    def _(attach, binding, worker):
        attach(binding, worker)
        if not binding.is_firm:
            binding.version = binding.fingerprint = None

    assert_caught("no version|wrong tokens", where=only_rolls)


def test_reloading_all_workers_at_once_is_caught(plant):
    @plant(Rollout, "_roll")
    def _(roll, rollout, target, outdated):
        for worker in outdated:
            rollout._reloads.order(worker, target)
        roll(rollout, target, outdated)

    assert_caught("reloads while", where=only_rolls, hint=801)


def test_failing_requests_while_the_decode_worker_reloads_is_caught(monkeypatch):
    monkeypatch.setattr(Worker, "is_expected", property(lambda worker: worker.supervised))
    assert_caught("UNAVAILABLE.*which is not so", where=only_rolls, hint=1896)


def test_a_roll_that_never_ends_is_caught(plant):
    plant(Rollout, "_amend")(lambda *arguments: None)
    assert_caught(
        "still has 1 entries in Rollout._awaited|a roll of weights has not ended", where=only_rolls
    )


def test_reloading_a_worker_that_dies_of_it_for_ever_is_caught(monkeypatch):
    monkeypatch.setattr(reloads, "MAX_LOAD_TRIES", 10**6)
    assert_caught("in vain|has not ended|_awaited", where=only_rolls, hint=1013)
