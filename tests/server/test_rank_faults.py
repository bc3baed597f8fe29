"""A rank that raises or sticks ends its group, and is named. Rank 0 is in this process."""

import asyncio
import os
import re
import socket
import threading
from unittest.mock import Mock

import psutil
import pytest

from baton.launch.rank_threads import Rank
from baton.runner.ranks import group, joining
from tests import forks
from tests.client import completion, token_prompt
from tests.commands import is_running
from tests.forked import Command

STEP, COPY = "baton.model.decoder.Decoder.run_layers", "baton.runner.pool.KVPool.copy"
SITECUSTOMIZE = """
import pkgutil, sys, threading

def fault(*arguments):
    if {sticks}:
        threading.Event().wait()
    raise ValueError("planted")

owner, _, name = {target!r}.rpartition(".")
if "baton.launch.rank" in sys.orig_argv:
    setattr(pkgutil.resolve_name(owner), name, fault)
"""


@pytest.fixture
def plant(monkeypatch, tmp_path):
    released = threading.Event()

    def plant(rank, target, sticks):
        def fault(*arguments):
            if sticks:
                released.wait()
            raise ValueError("planted")

        if rank == 0:
            monkeypatch.setattr(target, fault)
        else:
            code = SITECUSTOMIZE.format(target=target, sticks=sticks)
            (tmp_path / "sitecustomize.py").write_text(code)
            monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    yield plant
    released.set()


@pytest.mark.parametrize(
    ("split", "rank", "target", "sticks", "words"),
    [
        ("tensor", 1, STEP, False, r"rank 1 \(stage 0, tensor shard 1\) failed: .*planted"),
        ("pipeline", 0, STEP, False, r"error in rank 0 .*planted"),
        ("pipeline", 1, STEP, True, r"A step .* rank 1 \(stage 1, tensor shard 0\) is stuck"),
        ("tensor", 0, STEP, True, r"A step .* rank 0 .* is stuck"),
        ("tensor", 1, COPY, True, r"A copy .* rank 1 .* is stuck"),
    ],
    ids=["1 raises", "0 raises", "1 sticks", "0 sticks", "1 sticks in a copy"],
)
async def test_a_faulty_rank_ends_its_group_and_is_named(
    servers, plant, split, rank, target, sticks, words
):
    plant(rank, target, sticks)
    settings = {f"{split}_parallel_size": 2, "kv_offload_memory": "1MiB"}
    deadlines = {"step_timeout": 3, "peer_timeout": 3} if sticks else {}
    forks.start_template()
    before = set(psutil.Process().children())
    client = await servers.worker("decode", **settings, **deadlines)
    (follower,) = set(psutil.Process().children()) - before
    await client.idle()
    stream = client.stream(completion(token_prompt(40)))
    problem = await asyncio.wait_for(servers.drivers[0].exited, 60)
    assert re.search(words, problem), problem
    await stream.leave()
    await servers.close()
    assert not is_running(follower)


async def test_a_rank_that_fails_while_the_others_connect_ends_the_start(tiny_model, plant):
    plant(1, "baton.runner.ranks.collectives.new_group", sticks=False)
    flags = ["--role", "decode", "--device", "cpu", "--tensor-parallel-size", 2]
    with Command("worker", tiny_model, *flags) as command:
        await command.says("ValueError: planted")
        assert await command.exit_status() == 1
        assert re.search(r"baton: The rank 1 .* failed: .*planted", command.output)


async def test_a_silent_caller_does_not_keep_the_ranks_from_joining(servers, monkeypatch):
    monkeypatch.setattr(joining, "_GREETING_S", 1)
    ranks = []
    with socket.socket() as silent:

        def start(args):
            silent.connect((args.host, args.port))
            threading.Thread(target=lambda: ranks.append(Rank(args)), daemon=True).start()
            return Mock(ending=lambda: None)

        joined = group.Group("decode-0", Mock(address="127.0.0.1", start=start))
        settings = servers.settings(tensor_parallel_size=2)
        await asyncio.wait_for(asyncio.to_thread(joined.start, settings), 30)
        joined.close()
