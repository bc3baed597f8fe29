"""Pipes that are unread or closed, and SIGTERM where it has no default action."""

import asyncio
import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from baton.system import die_with_parent
from baton.transport.listener import bind, url_of
from tests.client import Client, completion, eventually
from tests.commands import BATON, is_running

HANG_S = 60  # It only turns a hang into a failure.
COMMANDS = [["serve", "--num-prefill", 0], ["worker", "--role", "decode"], ["gateway"]]


@contextmanager
def running(*command, **options):
    options = {"preexec_fn": die_with_parent} | options
    with psutil.Popen(list(map(str, command)), start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in [*process.children(), process]:
                    each.kill()


@contextmanager
def server(command, model, **options):
    with bind("127.0.0.1", 0) as reserved:  # Both sockets can bind, since this one never listens.
        port = reserved.getsockname()[1]
        with running(*BATON, *command, model, "--port", port, **options) as process:
            yield process, url_of(reserved)


async def until_it_answers(client):
    async def probe():
        with suppress(OSError):
            _, answer = await asyncio.wait_for(client.call("GET", "/health"), HANG_S)
            return "starting" not in str(answer)

    await eventually(probe, 2 * HANG_S)


@pytest.fixture
def full_pipe():
    reading, writing = os.pipe()
    os.write(writing, b"\n" * fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ))
    yield writing
    os.close(reading)
    os.close(writing)


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
async def test_a_server_whose_log_nobody_reads_serves_and_stops(tiny_model, full_pipe, command):
    with server(command, tiny_model, stdout=full_pipe, stderr=full_pipe) as (process, url):
        async with Client(url) as client:
            await until_it_answers(client)
            for _ in range(20):
                asking = client.call("POST", "/v1/completions", completion([5]))
                status, _ = await asyncio.wait_for(asking, HANG_S)
                assert status == (503 if command == ["gateway"] else 200)
        children = process.children()
        process.terminate()
        assert await asyncio.to_thread(process.wait, HANG_S) == 0
        assert not any(map(is_running, children))


CHATTY = """
import logging, os, sys, warnings
from baton.errors import SetupError
from baton.launch.logs import start_logging
from baton.launch.process import run_process

async def main():
    for index in range(30_000):
        logger = logging.getLogger(["baton.test", "aiohttp.server", "asyncio"][index % 3])
        logger.error(f"line {index} " + "x" * 100)
    os.write(1, b"done")
    raise SetupError("The last words.")

start_logging("test")
from baton.launch import output
output._PATIENCE_S = output._MAX_FLUSH_S = 600  # However late this test begins to read.
run_process(main())
"""


async def test_dropped_lines_are_counted_and_the_last_ones_are_kept():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with running(sys.executable, "-c", CHATTY, **pipes) as process:
        assert await asyncio.wait_for(asyncio.to_thread(process.stdout.read, 4), HANG_S) == b"done"
        log = (await asyncio.to_thread(process.stderr.read)).decode()
    dropped = re.findall(
        r"^[\d-]{10} [\d:]{8} WARNING test +([\d,]+) lines were dropped", log, re.MULTILINE
    )
    kept = list(map(int, re.findall(r"line (\d+) x{100}\n", log)))
    assert dropped and len(kept) + sum(int(n.replace(",", "")) for n in dropped) == 30_000
    assert kept == sorted(kept) and kept[-1] == 29_999
    assert log.endswith("baton: The last words.\n")


@pytest.fixture(params=["closed", "without a reader"])
def lost_stdout(request):
    """Popen's options for a stdout that takes nothing."""
    reading, writing = os.pipe()
    os.close(reading)
    closing = {"preexec_fn": lambda: (die_with_parent(), os.close(1))}
    yield closing if request.param == "closed" else {"stdout": writing}
    os.close(writing)


async def test_a_server_without_stdout_serves_and_exits_cleanly(tiny_model, lost_stdout):
    with server(["gateway"], tiny_model, stderr=subprocess.PIPE, **lost_stdout) as (process, url):
        async with Client(url) as client:
            await until_it_answers(client)
        process.terminate()
        _, log = await asyncio.to_thread(process.communicate, timeout=HANG_S)
    assert (process.returncode, log) == (0, b"")


async def test_a_server_without_stderr_serves_and_exits_cleanly(tiny_model):
    options = {"stdout": subprocess.PIPE, "preexec_fn": lambda: (die_with_parent(), os.close(2))}
    with server(["gateway"], tiny_model, **options) as (process, url):
        async with Client(url) as client:
            await until_it_answers(client)
            body = completion([5], structured_outputs={"regex": "a"})
            _, answer = await client.call("POST", "/v1/completions", body)
            assert "No decode worker" in answer["error"]["message"]
        process.terminate()
        await asyncio.to_thread(process.communicate, timeout=HANG_S)
    assert process.returncode == 0


def test_another_command_without_stdout_prints_no_error(lost_stdout):
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    command = [*BATON, "simulate", "--seeds", 1, "--jobs", 1]
    with running(*command, stderr=subprocess.PIPE, env=buffered, **lost_stdout) as process:
        assert process.communicate(timeout=HANG_S)[1] == b""


def as_pid_1():
    """A prefix for a command. Where namespaces are not allowed, an ignored SIGTERM acts alike."""
    unshare = ["unshare", "--user", "--map-root-user", "--pid", "--kill-child"]
    if shutil.which("unshare") and subprocess.run([*unshare, "true"]).returncode == 0:
        return unshare
    return ["sh", "-c", 'trap "" TERM; "$@" & wait $!', "sh"]


# It stops at an import as a slow machine would, and says so.
STALLING = """
import os, runpy, sys, time

class Stall:
    def find_spec(self, name, *others):
        while name == {module!r}:
            os.write(1, b".")
            time.sleep(0.1)

sys.meta_path.insert(0, Stall())
runpy.run_module("baton", run_name="__main__")
"""


@pytest.mark.parametrize("module", ["typer", "baton.server.front_end"])
@pytest.mark.parametrize("command", COMMANDS[1:], ids=lambda command: command[0])
async def test_pid_1_obeys_a_sigterm_while_it_starts(tiny_model, command, module):
    python = [*as_pid_1(), sys.executable, "-c", STALLING.format(module=module)]
    with running(*python, *command, tiny_model, "--port", 0, stdout=subprocess.PIPE) as wrapper:
        assert await asyncio.to_thread(wrapper.stdout.read, 1) == b"."
        (process,) = wrapper.children()
        process.terminate()
        assert await asyncio.to_thread(wrapper.wait, HANG_S) == 128 + signal.SIGTERM
