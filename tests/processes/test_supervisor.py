"""When a supervisor restarts its worker, and when it gives up on a start."""

import asyncio
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from baton.core.protocol.links import Link
from baton.core.protocol.messages import Hello
from baton.core.router.placement import Worker
from baton.launch import supervisor as module
from baton.launch.local import LocalSupervisor
from baton.settings import Settings


@pytest.fixture
def supervisor():
    supervisor = LocalSupervisor("decode-0", "decode", Settings(model="m"), 0)
    with supervisor._sock:
        yield supervisor


@pytest.fixture
def worker(supervisor):
    return Worker(Link(supervisor.url, None), "decode", "decode-0", supervised=True)


async def test_back_off_doubles_to_a_cap_and_starts_over_after_a_good_run(
    supervisor, worker, monkeypatch
):
    lifetimes, waits, clock = [1] * 10 + [1000, 1], [], SimpleNamespace(now=0.0)

    async def sleep(seconds):
        waits.append(seconds)
        clock.now += seconds

    async def live(*arguments):
        clock.now += lifetimes.pop(0)
        worker.is_leaving = not lifetimes
        return "It died."

    monkeypatch.setattr(module, "asyncio", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(supervisor, "spawn", lambda: None)
    monkeypatch.setattr(supervisor, "_watch", live)
    await supervisor.keep_alive(live(), worker, move=None)
    assert waits == [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 30, 0.1]


@pytest.mark.parametrize("has_greeted", [False, True])
async def test_a_restart_that_never_comes_up_is_killed(
    supervisor, worker, monkeypatch, has_greeted
):
    popen, started = subprocess.Popen, []

    def start_stuck(command, **options):
        started.append(popen([sys.executable, "-c", "import sys; sys.stdin.read()"], **options))
        if has_greeted:
            hello = Hello(id="", boot_id="", pid=started[0].pid, fingerprint={}, peer_timeout_s=1)
            worker.link.hello = hello
        return started[0]

    monkeypatch.setattr(subprocess, "Popen", start_stuck)
    supervisor.spawn()
    problem = await asyncio.wait_for(supervisor._watch(worker, load_timeout_s=0.01), 60)
    assert problem == "decode-0 was killed because it did not respond."
    assert started[0].returncode == -signal.SIGKILL
