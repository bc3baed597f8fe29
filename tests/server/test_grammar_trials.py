"""Slow grammars and frozen trial processes cost only the requests that brought them."""

import asyncio
import signal
from contextlib import suppress

import psutil
import pytest

from baton.api import grammar_trials
from tests.client import completion, eventually
from tests.commands import is_running

HANG_S = 60  # It only turns a hang into a failure.

# Real regexes take a second or two, so the machine's speed would decide these tests.
PROGRAM = """
import sys
from baton.api import trial_process

def compile_slowly(vocabulary, grammar, compile=trial_process._compile):
    while "slow" in grammar:
        pass
    return compile(vocabulary, grammar)

trial_process._compile = compile_slowly
trial_process._serve(float(sys.argv[1]))
"""


def ask(client, regex):
    body = completion([5], 2, structured_outputs={"regex": regex})
    return asyncio.create_task(client.call("POST", "/v1/completions", body))


async def status_of(asking):
    return (await asyncio.wait_for(asking, HANG_S))[0]


class Trials:
    """The trial processes that have started during a test, and the grammars sent to them."""

    def __init__(self):
        self.sent = []
        self._earlier = set(psutil.Process().children())

    @property
    def processes(self):
        return [p for p in psutil.Process().children() if p not in self._earlier and is_running(p)]

    async def freeze_long_trial(self):
        """Stops the fork that compiles under the full limit."""

        async def find():
            limit = str(grammar_trials.MAX_COMPILE_S)
            return [
                fork for p in self.processes if p.cmdline()[-1:] == [limit] for fork in p.children()
            ]

        (fork,) = await eventually(find)
        fork.suspend()

    async def have_received(self, text):
        async def search():
            return any(text in grammar for grammar in self.sent)

        await eventually(search)


@pytest.fixture
def trials(monkeypatch, tmp_path):
    (program := tmp_path / "trials.py").write_text(PROGRAM)
    monkeypatch.setattr(grammar_trials, "_PROGRAM", program)
    trials, line = Trials(), grammar_trials._line
    monkeypatch.setattr(grammar_trials, "_line", lambda v: trials.sent.append(str(v)) or line(v))
    monkeypatch.setattr(grammar_trials, "MAX_COMPILE_S", 600)
    monkeypatch.setattr(grammar_trials, "FROZEN_AFTER_S", 600)
    yield trials
    monkeypatch.undo()  # A process that replaces a killed one must not compile for ever.
    for process in trials.processes:
        with suppress(psutil.NoSuchProcess):
            for each in [*process.children(), process]:
                each.kill()


@pytest.mark.parametrize("front", ["gateway", "worker"])
async def test_slow_grammars_hold_no_plain_request_and_no_quick_grammar(servers, trials, front):
    client = await servers.worker("decode")
    client = await servers.gateway(client) if front == "gateway" else client
    waiting = [ask(client, f"slow{index}") for index in range(6)]
    await trials.freeze_long_trial()
    await asyncio.wait_for(client.generate([5]), HANG_S)
    assert await status_of(ask(client, "quick")) == 200
    assert not any(asking.done() for asking in waiting)
    for asking in waiting:
        asking.cancel()


async def test_a_known_grammar_waits_for_no_trial(servers, trials):
    worker = await servers.worker("decode")
    assert await status_of(ask(worker, "known")) == 200
    trials.processes[0].suspend()
    waiting = [ask(worker, f"new{index}") for index in range(6)]
    await trials.have_received("new")
    assert await status_of(ask(worker, "known")) == 200
    for asking in waiting:
        asking.cancel()


@pytest.mark.parametrize("ending", ["leaves", "times out"])
async def test_a_request_that_has_ended_gives_up_its_place_in_the_queue(servers, trials, ending):
    gateway = await servers.gateway(request_timeout=1 if ending == "times out" else 3600)

    async def is_checked(regex):
        async def probe():  # Without workers, a grammar that passes leads to a 503.
            return await status_of(ask(gateway, regex)) == 503

        await eventually(probe)

    await is_checked("first")
    (process,) = trials.processes
    process.suspend()
    held = ask(gateway, "held")
    await trials.have_received("held")
    gone = ask(gateway, "gone")
    if ending == "leaves":
        await is_checked("first")  # By now, the server has the request that leaves.
        gone.cancel()
        await is_checked("first")
    else:
        status, answer = await asyncio.wait_for(gone, HANG_S)
        assert (status, "request timeout (1 s)" in answer["error"]["message"]) == (504, True)
        assert (await gateway.metrics())("baton:request_failures_total", reason="deadline")
    process.resume()
    await status_of(held)
    await is_checked("last")
    assert not any("gone" in grammar for grammar in trials.sent)


@pytest.mark.parametrize("signum", [signal.SIGSTOP, signal.SIGKILL])
async def test_a_frozen_or_dead_trial_process_is_replaced(servers, trials, monkeypatch, signum):
    worker = await servers.worker("decode")
    assert await status_of(ask(worker, "first")) == 200
    (process,) = trials.processes
    process.send_signal(signum)
    monkeypatch.setattr(grammar_trials, "FROZEN_AFTER_S", 5)
    assert await status_of(ask(worker, "second")) == 200
    assert not is_running(process)


@pytest.mark.parametrize("signum", [signal.SIGSTOP, signal.SIGKILL])
async def test_a_grammar_is_not_blamed_for_frozen_or_killed_forks(
    servers, trials, monkeypatch, signum
):
    monkeypatch.setattr(grammar_trials, "FROZEN_AFTER_S", 5)
    worker = await servers.worker("decode")
    asking, forks = ask(worker, "slow"), set()

    async def strike_until_answered():
        for process in trials.processes:
            with suppress(psutil.NoSuchProcess):
                for fork in process.children() if process.cmdline()[-1:] == ["600"] else []:
                    fork.send_signal(signum)
                    forks.add(fork)
        return asking.done()

    await eventually(strike_until_answered)
    status, answer = asking.result()
    assert (status, "could not be checked" in answer["error"]["message"]) == (503, True)

    async def forks_have_ended():
        return not any(map(is_running, forks))

    await eventually(forks_have_ended)
    assert await status_of(ask(worker, "quick")) == 200
