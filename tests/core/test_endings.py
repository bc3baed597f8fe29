"""Abort, retract, flush and deadlines, in every phase."""

import pytest

from baton.core.protocol.context import Deadlines
from baton.core.protocol.events import Answered, Drain, StreamEnded
from baton.core.protocol.messages import Abort, Continue, Flush, Pause
from baton.sim.model import expected_output
from baton.sim.scenario import make_generation
from tests.scripted import Script, prompt, worker

PHASES = [
    ("decode-0", "waiting"),
    ("decode-0", "receiving"),
    ("decode-0", "ready"),
    ("decode-0", "running"),
    ("prefill-0", "waiting"),
    ("prefill-0", "running"),
    ("prefill-0", "sending"),
]


def crowd_in_phase(name, phase, **options):
    script = Script(
        worker("decode-0", max_num_seqs=1, max_inflight_loads=3, steps_in_flight=2),
        worker("prefill-0", max_num_seqs=1, steps_in_flight=3, copy_s=0.02),
        gateways=2,
        **options,
    )
    clients = [script.send(prompt(30, stem), 20) for stem in range(5)]
    script.until(lambda: any(script.phase(name, c) == phase for c in clients))
    return script, clients, next(c for c in clients if script.phase(name, c) == phase)


@pytest.mark.parametrize("how", ["client leaves", "gateway", "worker"])
@pytest.mark.parametrize(("name", "phase"), PHASES)
def test_abort_in_each_phase_ends_that_request_alone_on_both_sides(name, phase, how):
    script, clients, victim = crowd_in_phase(name, phase)
    if how == "client leaves":
        script.clients.leave(victim)
    else:
        script.operate(Abort(rid=victim.name), *([name, 1] if how == "worker" else []))
    script.until(lambda: victim.outcome, 0.01)
    script.until(lambda: not any(script.request(w, victim) for w in script.cluster.workers), 0.01)
    ending = "cancelled" if how == "client leaves" else "abort"
    assert script.finish(*clients) == [ending if c is victim else "length" for c in clients]


@pytest.mark.parametrize("mode", ["retract", "in_place"])
@pytest.mark.parametrize(("name", "phase"), PHASES)
def test_pause_in_each_phase_loses_no_request(name, phase, mode):
    script, clients, _ = crowd_in_phase(name, phase)
    script.operate(Pause(mode))
    script.world.run(0.5)
    lengths = [len(client.output) for client in clients]
    if mode == "retract":
        assert not any(script.engine(w).cache.pool.held for w in script.cluster.workers)
    script.world.run(5)
    assert [len(client.output) for client in clients] == lengths
    script.operate(Continue())
    assert script.finish(*clients) == ["length"] * 5


@pytest.mark.parametrize(("name", "phase"), PHASES)
def test_pause_with_abort_in_each_phase_ends_everything(name, phase):
    script, clients, _ = crowd_in_phase(name, phase)
    script.operate(Pause("abort"))
    later = script.send(prompt(9))
    script.operate(Continue())
    assert script.finish(*clients, later) == ["abort"] * 5 + ["length"]


@pytest.mark.parametrize(("name", "phase"), PHASES)
def test_flush_in_each_phase_spares_what_requests_hold(name, phase):
    script, clients, _ = crowd_in_phase(name, phase)
    script.operate(Flush())
    assert script.finish(*clients) == ["length"] * 5


def test_flush_right_after_an_abort_leaves_no_stale_entry():
    script = Script(worker("decode-0", step_s=1))
    client = script.send(prompt(40))
    script.until(lambda: (r := script.request("decode-0", client)) and r.num_computed >= 16)
    script.clients.leave(client)
    script.operate(Flush())  # A step still holds the blocks.
    script.drain()
    assert not script.engine("decode-0").cache.pool.block_of


def test_a_worker_that_restarts_during_a_pause_stays_paused():
    script = Script(worker("decode-0"), faulty=True)
    script.operate(Pause("in_place"))
    client = script.send(prompt(3))
    script["decode-0"].kill()
    script.world.run(10)
    assert (client.output, client.outcome) == ([], None)
    script.operate(Continue())
    assert script.finish(client) == ["length"]


def test_blocks_under_a_late_write_are_not_given_to_another_request():
    script = Script(worker("decode-0", num_blocks=6, copy_s=1), worker("prefill-0"))
    doomed = script.send(prompt(20, 1))
    script.until(lambda: script.engine("decode-0").in_flight.copies)
    script.clients.leave(doomed)
    heir = script.send(prompt(4, 2), 20)
    script.world.run(0.01)
    assert script.phase("decode-0", heir) == "waiting"
    assert script.finish(heir) == ["length"]


def test_an_abort_crossed_by_a_step_that_returns_eos_ends_once():
    script = Script(worker("decode-0", step_s=1))
    (eos,) = expected_output(make_generation("", prompt(3), 1), 1)
    client = script.send(prompt(3), 5, stop_ids=frozenset([eos]))
    script.until(lambda: script.engine("decode-0").in_flight.steps)
    script.operate(Abort(rid=client.name))
    assert script.finish(client) == ["abort"]
    assert client.output == []


def test_an_abort_that_crosses_the_completion_changes_nothing():
    script = Script(worker("decode-0"))
    client = script.send(prompt(3), 1)
    script.until(lambda: script.engine("decode-0").counters.steps)
    script.operate(Abort(rid=client.name))  # The worker has finished, and the gateway not heard.
    assert script.finish(client) == ["abort"]
    done = script.send(prompt(3), 1)
    script.finish(done)
    script.operate(Abort(rid=done.name))
    assert script.finish(done) == ["length"]


def test_a_prefix_aborted_before_its_first_step_is_not_cached():
    script = Script(worker("decode-0", step_s=1, max_num_batched_tokens=64))
    doomed = script.send(prompt(20))
    script.until(lambda: script.engine("decode-0").in_flight.steps)
    script.clients.leave(doomed)
    heir = script.send(prompt(20))
    assert script.finish(heir) == ["length"]
    assert heir.num_cached == 0


def test_an_id_aborts_all_requests_that_share_it_and_no_longer_id():
    script = Script()
    answers = []
    script.gateway.observers.append(
        lambda _, event, effects: answers.extend(e for e in effects if isinstance(e, Answered))
    )
    ids = ["job_1", "job_10", "job_1", "other"]
    clients = [script.send(prompt(20, i), 50, client_id=id) for i, id in enumerate(ids)]
    script.world.run(0.1)
    script.operate(Abort(rid="job_1"))
    script.world.run(0.1)
    assert [bool(client.outcome) for client in clients] == [True, False, True, False]
    script.operate(Abort(prefix="job_"))
    assert script.finish(*clients) == ["abort", "abort", "abort", "length"]
    assert [len(answer.aborted) for answer in answers] == [2, 1]


def test_an_abort_is_answered_within_100_ms_although_a_worker_is_frozen():
    script = Script(faulty=True)
    script["prefill-0"].freeze()
    script.operate(Abort(prefix=""))
    assert script.gateway.machine.calls.open
    script.until(lambda: not script.gateway.machine.calls.open, 0.099)


def test_the_queue_timeout_spares_a_request_that_is_mid_prefill_or_preempted():
    script = Script(worker("decode-0", max_num_seqs=1, step_s=0.5), faulty=True, queue_s=1)
    slow, queued = script.send(prompt(100)), script.send(prompt(3, 1))
    script.world.run(0.5)
    script.operate(Pause("retract"))
    script.world.run(5)
    script.operate(Continue())
    assert script.finish(slow, queued) == ["length", "deadline"]
    assert queued.ended_at - queued.opened_at == pytest.approx(1, abs=0.01)


def test_deadlines_fire_on_a_worker_that_runs_no_steps():
    script = Script(faulty=True, request_s=3)
    client = script.send(prompt(3), 150)
    script.until(lambda: client.output)
    script.operate(Pause("in_place"))
    script.gateway.freeze()
    script.until(lambda: not script.engine("decode-0").cache.pool.held, 3)
    script.troubles.mended_at = script.world.now  # A frozen gateway cannot end anything.
    script.gateway.thaw()
    script.operate(Continue())
    assert script.finish(client) == ["deadline"]


def test_deadlines_fire_on_a_full_pool_during_a_long_step():
    script = Script(worker("decode-0", num_blocks=4, step_s=50), faulty=True, queue_s=1)
    script.send(prompt(12))
    queued = script.send(prompt(12, 1))
    script.until(lambda: queued.outcome, 1.01)
    assert queued.outcome.reason == "deadline"


def test_a_stuck_step_ends_the_worker_within_the_step_timeout():
    script = Script(worker("decode-0"), faulty=True, step_s=2)
    stuck = script["decode-0"]
    stuck.is_stuck = True
    client = script.send(prompt(3))
    script.until(lambda: not stuck.is_alive, 2.01)
    assert script.finish(client) == ["length"]


def test_a_draining_gateway_finishes_its_streams_and_takes_no_more():
    script = Script(faulty=True, supervised=False)
    client = script.send(prompt(20), 20)
    script.gateway.feed(Drain(30))
    assert script.send(prompt(3)).outcome.reason == "unavailable"
    script.until(lambda: not script.gateway.is_alive)
    assert client.outcome.reason == "length"


def test_expiry_visits_only_what_expires_and_clearing_leaves_nothing():
    comparisons, fired = [], []

    class Now(float):
        def __ge__(self, other):
            comparisons.append(other)
            return float(self) >= other

    deadlines = Deadlines()
    for index in range(10_000):
        deadlines.set(("queue", index), float(index), lambda index=index: fired.append(index))
    deadlines.expire(Now(2))
    assert (fired, len(comparisons)) == ([0, 1, 2], 4)
    for index in range(10_000):
        deadlines.clear(("queue", index))
    assert (len(deadlines), deadlines.next) == (0, None)


@pytest.mark.parametrize("is_aborted", [False, True])
def test_a_request_that_ends_during_its_handoff_counts_that_time_as_handoff(is_aborted):
    script = Script(worker("decode-0"), worker("prefill-0", step_s=1), gateways=2)
    endings = script.record("gateway-0", StreamEnded)
    client = script.send(prompt(150))
    script.world.run(2)
    if is_aborted:
        script.operate(Abort(rid=client.name), gateway=1)
    else:
        script.clients.leave(client)
    script.finish(client)
    assert endings[0].timing.handoff_s == pytest.approx(2, abs=0.02)
    assert endings[0].timing.queue_s < 0.02
