"""A worker that is slow, or was stopped for a while, is not a stuck one."""

import pytest

from baton.core.protocol.events import AbandonStep, Exit, StepDone, Unresponsive
from tests.scripted import Script, prompt, worker

LARGE = {"max_model_len": 2000, "num_blocks": 1000, "max_num_batched_tokens": 512}
OVERLAP = {"steps_in_flight": 2, "lookahead": True}


def step_durations(script, name):
    durations = []
    script[name].observers.append(
        lambda _, event, effects: isinstance(event, StepDone) and durations.append(event.duration_s)
    )
    return durations


@pytest.mark.parametrize("role", ["decode", "prefill"])
@pytest.mark.parametrize("overlap", [{}, OVERLAP])
def test_steps_are_sized_to_end_well_within_the_step_timeout(role, overlap):
    names = {"decode-0", f"{role}-0"}
    workers = [worker(name, row_s=0.01, **LARGE, **overlap) for name in sorted(names)]
    script = Script(*workers, step_s=1)
    durations, client = step_durations(script, f"{role}-0"), script.send(prompt(1500))
    script.until(lambda: client.outcome, 60)
    assert client.outcome.reason == "length"
    assert 0.25 < max(durations) < 0.5, "512 rows would take 5 s"


def test_steps_shrink_when_the_machine_slows_down_and_grow_when_it_recovers():
    script = Script(worker("decode-0", row_s=0.002, **LARGE), step_s=1)
    process, durations = script["decode-0"], step_durations(script, "decode-0")
    client = script.send(prompt(1900))
    for row_s in (0.005, 0.012, 0.03, 0.001):
        count = len(durations) + 3
        script.until(lambda count=count: len(durations) == count)
        process.spec = worker("decode-0", row_s=row_s, **LARGE)
    count = len(durations)
    assert script.finish(client) == ["length"]
    assert len(durations) < count + 15


def test_streams_take_turns_when_one_row_for_each_would_outlast_the_step_timeout():
    script = Script(worker("decode-0", row_s=0.05, max_num_seqs=30, **LARGE), step_s=1)
    clients = [script.send(prompt(2, stem), 12) for stem in range(30)]
    script.until(lambda: any(client.outcome for client in clients), 60)
    assert min(len(client.output) for client in clients) >= 9
    assert script.finish(*clients) == ["length"] * 30


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("stopped", [["decode-0"], ["prefill-0"], ["gateway-0"], None])
def test_time_in_which_a_process_was_stopped_does_not_count(stopped, seed):
    workers = [worker(name, step_s=0.3, copy_s=0.1) for name in ("decode-0", "prefill-0")]
    script = Script(*workers, faulty="freeze", seed=seed, step_s=1, peer_s=8)
    client = script.send(prompt(3), 60)
    other = script.send(prompt(150, 1))
    script.until(lambda: client.output)
    processes = [p for p in script.cluster.processes if stopped is None or p.name in stopped]
    for _ in range(3):
        for process in processes:
            process.freeze()
        script.world.run(60 if stopped is None else 3)
        for process in processes:
            process.thaw()
        script.world.run(0.2)
    assert script.finish(client, other) == ["length"] * 2
    assert script.logs == []
    assert script.gateway.machine.streams.num_resumes == 0


def test_a_stuck_step_is_still_found_after_a_stop():
    script = Script(worker("decode-0"), faulty=True, step_s=1, peer_s=8)
    process, exits = script["decode-0"], script.record("decode-0", Exit)
    process.is_stuck = True
    client = script.send(prompt(3))
    script.world.run(0.5)
    process.freeze()
    script.world.run(3)
    process.thaw()
    script.world.run(0.3)
    assert not exits
    script.world.run(0.25)
    assert [exit.is_stuck for exit in exits] == [True]
    assert script.finish(client) == ["length"]


def test_a_gateway_that_was_stopped_gives_a_worker_its_time_to_come_back():
    script = Script(worker("decode-0"), faulty=True)
    gateway, verdicts = script.gateway, script.record("gateway-0", Unresponsive)
    script.cluster.network.reset(gateway.ends["decode-0"])
    script.until(lambda: gateway.machine.problem)
    gateway.freeze()
    script.world.run(60)
    gateway.thaw()
    script.world.run(10)
    assert verdicts == []
    assert gateway.machine.problem is None


@pytest.mark.parametrize("role", ["decode", "prefill"])
def test_the_memory_of_a_request_that_leaves_does_not_wait_for_its_long_steps(role):
    names = sorted({"decode-0", f"{role}-0"})
    script = Script(*[worker(name, row_s=0.004, **LARGE, **OVERLAP) for name in names])
    engine, client = script.engine(f"{role}-0"), script.send(prompt(1900))
    steps = engine.in_flight.steps
    script.until(lambda: [step.slices[0].num_tokens for step, _ in steps] == [512, 512])
    num_observed = len(engine.costs.recent)
    script.clients.leave(client)
    script.until(lambda: not engine.cache.pool.held, 0.02)
    assert len(engine.costs.recent) == num_observed, "an abandoned step shows no costs"


def test_a_step_that_another_request_needs_is_not_abandoned():
    script = Script(worker("decode-0", **OVERLAP))
    abandoned = script.record("decode-0", AbandonStep)
    leaver, stayer = script.send(prompt(3), 50), script.send(prompt(3, 1), 50)
    script.until(lambda: len(stayer.output) == 5)
    script.clients.leave(leaver)
    assert script.finish(stayer) == ["length"]
    assert abandoned == []
