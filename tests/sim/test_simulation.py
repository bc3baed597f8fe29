import os
import subprocess
import sys
from collections import Counter

import pytest

from baton.core.protocol.messages import Abort, Continue, Flush, Pause
from baton.sim.simulation import simulate
from tests.scripted import Script, prompt, worker


def test_400_seeds_keep_every_promise_and_reach_every_ending():
    counts = Counter()
    for seed in range(400):
        result = simulate(seed)
        assert result.violation is None, f"baton simulate --seed {seed}: {result.violation}"
        counts += result.counts
    endings = [
        "stop",
        "length",
        "abort",
        "cancelled",
        "invalid",
        "overloaded",
        "unavailable",
        "deadline",
        "error",
    ]
    happenings = ["preemptions", "handoffs completed", "handoffs reclaimed", "drafts accepted"]
    happenings += ["blocks restored", "changes of weights", "replays", "role switches"]
    for name in [*(f"ended with {e}" for e in endings), *happenings]:
        assert counts[name] >= 10, name


def test_a_seed_replays_exactly_in_another_process():
    def replay(hash_seed):
        command = [sys.executable, "-m", "baton", "simulate", "--seed", "823"]
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)

    trace = replay("1").stdout
    assert trace == replay("2").stdout
    assert "launch step" in trace
    assert trace.endswith("Seed 823: no violation.\n")


SHORT_SCENARIOS = {
    "handoff": [worker("decode-0"), worker("prefill-0")],
    "pipelined": [worker("decode-0", steps_in_flight=4), worker("prefill-0", steps_in_flight=4)],
    "preempting": [
        worker("decode-0", num_blocks=7, copy_s=0.03),
        worker("prefill-0", num_blocks=4),
    ],
    "local": [worker("decode-0", num_blocks=7, steps_in_flight=2)],
    "speculating": [
        worker(
            "decode-0",
            num_blocks=7,
            steps_in_flight=3,
            lookahead=True,
            max_drafts=2,
            acceptance_rate=0.4,
        )
    ],
    "offloading": [
        worker("decode-0", num_blocks=7, num_host_blocks=20, copy_s=0.03),
        worker("prefill-0", num_blocks=4, num_host_blocks=20),
    ],
    "paced": [
        worker("decode-0", steps_in_flight=2, lookahead=True, target_step_s=0.1),
        worker("prefill-0"),
    ],
}


def leave(script, client):
    if client.outcome is None:
        script.clients.leave(client)


def abort_on_the_workers(script, client):
    script.operate(Abort(rid=client.name), gateway=1)


def retract_and_flush(script, client):
    for command in (Pause("retract"), Flush(), Continue()):
        script.operate(command)


def kill_the_last_worker(script, client):
    list(script.cluster.workers.values())[-1].kill()


@pytest.mark.parametrize(
    "interrupt", [leave, abort_on_the_workers, retract_and_flush, kill_the_last_worker]
)
@pytest.mark.parametrize("scenario", SHORT_SCENARIOS)
def test_an_interruption_after_every_single_event(scenario, interrupt):
    endings = Counter()
    for num_events in range(1000):
        is_fault = interrupt is kill_the_last_worker
        script = Script(*SHORT_SCENARIOS[scenario], gateways=2, faulty=is_fault)
        first, second = script.send(prompt(11), 9), script.send(prompt(8) + prompt(3, 1), 9)
        goal = script.world.num_events + num_events
        script.until(lambda s=script, n=goal: s.world.num_events >= n or not s.clients.num_open)
        if not script.clients.num_open:
            break
        interrupt(script, first)
        ending, other = script.finish(first, second)
        assert other == "length"
        endings[ending] += 1
    assert 25 < num_events < 999
    expected = {leave: "cancelled", abort_on_the_workers: "abort"}.get(interrupt, "length")
    assert endings[expected] > 10
    assert set(endings) <= {expected, "length"}


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(19995, id="tokens before the last window are no cache hits"),
        pytest.param(29427, id="a member with new weights does not wait for mates without them"),
        pytest.param(74637, id="new weights mend a group whose old files are gone"),
        pytest.param(78313, id="new weights mend a group of which one member dies on loading"),
        pytest.param(90309, id="a worker exits when a request needs the blocks of an endless read"),
        pytest.param(48570, id="a last retry is not lost to a group that is already dying"),
        pytest.param(29808, id="a step that ends while it is checked gets nobody blamed"),
        pytest.param(93816, id="requests wait for a group between two tries to load"),
        pytest.param(64564, id="a reply does not outgrow a stand-in that has the old weights"),
    ],
)
def test_a_seed_that_once_failed(seed):
    assert simulate(seed).violation is None
