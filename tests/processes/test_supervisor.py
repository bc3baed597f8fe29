"""When a supervisor restarts its worker, and when it gives up on a start."""

import asyncio
import signal
from types import SimpleNamespace

import psutil
import pytest

from baton.core.protocol.links import Link
from baton.core.protocol.messages import Hello
from baton.core.router.placement import Worker
from baton.launch import restarts
from baton.launch.fork_server import ForkServer
from baton.launch.local import LocalSupervisor
from baton.launch.supervisor import WorkerSpec
from baton.settings import Settings


@pytest.fixture
def forks():
    forks = ForkServer(preloads=False)
    yield forks
    forks.stop()


@pytest.fixture
def supervisor(forks, tiny_model):
    spec = WorkerSpec("decode-0", "decode", Settings(model=str(tiny_model)), 0)
    supervisor = LocalSupervisor(spec, forks)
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

    monkeypatch.setattr(restarts, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))
    monkeypatch.setattr(restarts, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(supervisor, "spawn", lambda member_urls: None)
    monkeypatch.setattr(supervisor, "watch", live)
    await restarts.keep_alive([supervisor], [asyncio.create_task(live())], [worker], move=None)
    assert waits == [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 30, 0.1]


@pytest.mark.parametrize("has_greeted", [False, True])
async def test_a_restart_that_never_comes_up_is_killed(supervisor, worker, has_greeted):
    supervisor.spawn()
    await supervisor._forking
    started = psutil.Process(supervisor.pid)
    started.suspend()
    if has_greeted:
        hello = Hello(id="", boot_id="", pid=started.pid, fingerprint={}, peer_timeout_s=1)
        worker.link.hello = hello
    problem = await asyncio.wait_for(supervisor.watch(worker, load_timeout_s=0.01), 60)
    assert problem == "decode-0 was killed because it did not respond."
    assert not started.is_running()


@pytest.mark.parametrize(
    ("signum", "problem"),
    [
        (signal.SIGSTOP, "decode-0 was killed because it did not respond."),
        (signal.SIGKILL, "The process that starts decode-0 was ended by signal 9 (Killed)."),
    ],
)
async def test_a_fork_server_that_hangs_or_dies_is_replaced(
    supervisor, worker, forks, signum, problem
):
    forks._process.send_signal(signal.SIGSTOP)
    supervisor.spawn()
    await asyncio.sleep(0)
    forks._process.send_signal(signum)
    load_timeout_s = 0.01 if signum == signal.SIGSTOP else 60
    assert await asyncio.wait_for(supervisor.watch(worker, load_timeout_s), 60) == problem
    supervisor.spawn()
    await supervisor._forking
    started = psutil.Process(supervisor.pid)
    forks.stop()
    assert started.parent() == psutil.Process(), "a worker does not depend on the fork server"
    supervisor.terminate()
    assert await supervisor.wait() == "decode-0 was ended by signal 15 (Terminated)."
