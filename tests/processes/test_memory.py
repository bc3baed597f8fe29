"""Workers with default memory sizing start and restart beside others that hold memory."""

import os
import signal
import subprocess
import sys

import pytest

from tests.client import Client
from tests.commands import Command, serve
from tests.machine import MIB, Machine

SIBLING = "import sys; held = b'x' * (600 << 20); print(flush=True); sys.stdin.read()"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path, 2048 * MIB)
    for name, value in machine.environ.items():
        monkeypatch.setenv(name, value)
    return machine


@pytest.fixture
def loaded_sibling():
    """A process that holds 600 MiB, with the command line of a worker."""
    words = [sys.executable, "-c", SIBLING, "baton", "worker"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as sibling:
        sibling.stdout.readline()
        yield


@pytest.mark.parametrize(
    ("flags", "available"),
    [
        ((), 1980 * MIB),
        (("--kv-offload-memory", "200MiB", "--set", "decode.tensor_parallel_size=2"), 1 * MIB),
    ],
    ids=["a little less is free", "nothing is free"],
)
async def test_a_restarted_worker_has_its_first_pool(tiny_model, machine, flags, available):
    async with serve(tiny_model, "--device", "cpu", *flags) as (command, gateway):
        before = (await gateway.idle())["decode-0"]
        machine.set_available(available)
        os.kill(before["pid"], signal.SIGKILL)
        after = (await gateway.until(lambda ws: ws["decode-0"]["pid"] != before["pid"]))["decode-0"]
        assert after["limits"] == before["limits"]
        assert "Too little memory" not in command.output


async def test_the_offload_memory_of_all_workers_must_fit_together(tiny_model, machine):
    with Command(
        "serve", tiny_model, "--device", "cpu", "--kv-offload-memory", "1.5GiB"
    ) as command:
        await command.says(r"--kv-offload-memory .* add up to 3.0 GiB, and this machine has")
        assert await command.exit_status() == 1


async def test_a_separate_worker_does_not_count_its_siblings_memory_twice(
    tiny_model, machine, loaded_sibling
):
    """The pool of 350 MiB fits into half of the machine, but not into half of what is left."""
    flags = ["--role", "decode", "--device", "cpu", "--workers-per-device", 2]
    machine.set_available(600 * MIB)
    with Command("worker", tiny_model, *flags, "--kv-cache-memory", "350MiB") as command:
        async with Client(await command.url()) as client:
            await client.generate([5, 6, 7])
