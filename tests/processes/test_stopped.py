"""Time in which a process was stopped does not count against the processes that it watches."""

import asyncio
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.client import Client
from tests.forked import Command

TIMEOUT_S = 3

PRELUDE = f"""
import asyncio, os, signal
from unittest.mock import Mock
from baton.settings import Settings

TIMEOUT_S = {TIMEOUT_S}

def stop():
    os.kill(os.getpid(), signal.SIGSTOP)
"""

BLAME = """
from baton.runner.ranks import group
from baton.runner.sizing import shard_of

ranks = group.Group("decode-0", Mock())
ranks.shard, ranks._timeout_s = shard_of(Settings(model="m")), TIMEOUT_S
with ranks.step_clock.running():
    stop()
    print(ranks.blame())
"""

KEEPER = """
from baton.launch.local import LocalSupervisor
from baton.launch.supervisor import WorkerSpec

async def main():
    spec = WorkerSpec("decode-0", "decode", Settings(model="m", shutdown_timeout=1), 0)
    supervisor = LocalSupervisor(spec, Mock())
    supervisor._process, supervisor.kill, ended = Mock(pid=1), Mock(), asyncio.Event()
    supervisor.wait = ended.wait
    {start}
    await asyncio.sleep(0.01)
    stop()
    await asyncio.sleep(0.01)
    print("killed" if supervisor.kill.called else "spared")
    while not supervisor.kill.called:
        await asyncio.sleep(0.01)
    print("and killed once its time is up")

asyncio.run(main())
"""


def run_with_a_stop(code):
    """The output of code that stops itself once, and is continued after the timeout."""
    command = [sys.executable, "-c", PRELUDE + code]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
            time.sleep(TIMEOUT_S + 0.5)
            process.send_signal(signal.SIGCONT)
            return process.communicate(timeout=120)[0]
        finally:
            process.kill()


async def test_a_sharded_worker_outlives_a_stop_of_all_its_ranks(tiny_model):
    flags = ["--role", "decode", "--device", "cpu", "--tensor-parallel-size", 2]
    timeout_s = 10  # The two calls while only rank 0 runs must fit in, also on a slow machine.
    deadlines = ["--step-timeout", timeout_s, "--peer-timeout", 600]
    with Command("worker", tiny_model, *flags, *deadlines) as command:
        async with Client(await command.url()) as client:
            leader, (follower,) = command.process, command.process.children()
            follower.suspend()
            await client.idle()  # By now, rank 0 has read the last that the follower sent.
            leader.suspend()
            await asyncio.sleep(timeout_s + 0.5)
            leader.resume()  # Rank 0 runs first, and finds no news from the follower.
            assert await client.is_healthy()
            follower.resume()
            await client.generate([5, 6, 7])


def test_a_rank_is_not_blamed_for_the_time_in_which_it_was_stopped():
    assert run_with_a_stop(BLAME) == "Every rank answers and waits for another.\n"


@pytest.mark.parametrize(
    "start",
    ["watching = asyncio.create_task(supervisor.watch(Mock(), TIMEOUT_S))", "supervisor.retire()"],
    ids=["loading", "retiring"],
)
def test_a_supervisor_that_was_stopped_gives_its_worker_the_rest_of_its_time(start):
    output = run_with_a_stop(KEEPER.format(start=start))
    assert output == "spared\nand killed once its time is up\n"
