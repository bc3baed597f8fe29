"""KV over TCP and NIXL: the same output as without a handoff, whatever becomes of the source."""

import asyncio
import os
import signal
import sys
import threading

import pytest

from baton.core.protocol import outcomes
from baton.transport.kv import endpoint, nixl, pieces, tcp
from tests.client import Client, eventually, token_prompt
from tests.forked import Command

SOURCES = {"tcp": tcp._Source, "nixl": nixl._Source}

both = pytest.mark.parametrize("transport", SOURCES)


async def ask(client, seed=0):
    return await client.generate(token_prompt(700, seed), logprobs=2)


@pytest.fixture
async def expected(servers):
    return await ask(await servers.cluster(prefill=False))


@pytest.fixture
def before(monkeypatch):
    """Run an action before each call of a method."""

    def before(owner, name, action):
        method = getattr(owner, name)

        def wrapped(*arguments):
            action()
            return method(*arguments)

        monkeypatch.setattr(owner, name, wrapped)

    return before


@pytest.fixture
async def source(tiny_model, servers, transport):
    """A prefill worker in a process of its own."""
    secret = servers.settings().cluster_secret
    flags = ["--kv-transport", transport, "--threads", 1, "--cluster-secret", secret]
    with Command("worker", tiny_model, "--role", "prefill", *flags) as command:
        async with Client(await command.url()) as client:
            yield command.process, client


@both
@pytest.mark.parametrize("block_size", [16, 24], ids=["equal blocks", "unequal blocks"])
async def test_pages_go_from_pool_to_pool_and_never_on_the_event_loop(
    servers, expected, before, transport, block_size
):
    threads, conversions = [], []
    before(SOURCES[transport], "read", lambda: threads.append(threading.current_thread()))
    before(pieces.Piece, "convert", lambda: conversions.append(1))
    prefill = {"block_size": block_size, "max_num_batched_tokens": 250}
    client = await servers.cluster(prefill, kv_transport=transport)
    answers = await asyncio.gather(*(ask(client, seed) for seed in range(4)))
    assert answers[0] == expected
    handoffs = (await client.idle())["decode-1"]["handoffs"]
    assert (handoffs["completed"], handoffs["failed"]) == (4, 0)
    assert len(threads) > 4 and threading.current_thread() not in threads
    assert len(conversions) == (0 if block_size == 16 else len(threads))


@both
async def test_ranks_read_their_own_shards_from_each_other(servers, transport):
    """Rank 0 of both workers is in this process, and so is counted."""
    sharded = {"tensor_parallel_size": 2, "kv_transport": transport}
    expected = await ask(await servers.cluster(prefill=False, **sharded))
    client, num_bytes, read = await servers.cluster(**sharded), [], SOURCES[transport].read

    def count(source, pool, spans, memory):
        num_bytes.append(spans.lengths.sum())
        read(source, pool, spans, memory)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SOURCES[transport], "read", count)
        assert await ask(client) == expected
    (decode,) = (w for w in (await client.idle()).values() if w["role"] == "decode")
    assert decode["handoffs"]["completed"] == 1
    assert sum(num_bytes) == 704 * decode["kv_bytes_per_token"] / 2


@both
async def test_kv_that_changed_after_its_offer_was_withdrawn_is_not_used(
    servers, expected, monkeypatch, transport
):
    """Decode is kept from hearing that the fetch has ended until its read has succeeded."""
    prefill = await servers.worker("prefill", kv_transport=transport)
    engine = servers.drivers[-2]
    decode = await servers.worker("decode", [prefill], kv_transport=transport, peer_timeout=2)
    loop, read, reads = asyncio.get_running_loop(), endpoint.Endpoint._read, []

    async def reuse_the_blocks():
        for link in engine.links.values():
            link.send = lambda message: None
        for request in engine._machine.table:
            engine._machine.scheduler.finish(request, outcomes.SHUTTING_DOWN)
        engine._perform.__self__._transfers._endpoint._memory.fill_(7)

    def torn(*arguments):
        asyncio.run_coroutine_threadsafe(reuse_the_blocks(), loop).result()
        reads.append(read(*arguments))

    monkeypatch.setattr(endpoint.Endpoint, "_read", torn)
    assert await ask(decode) == expected
    assert reads


@both
@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
async def test_a_source_that_is_lost_mid_transfer(
    servers, expected, source, before, transport, signum
):
    process, prefill = source
    decode = await servers.worker("decode", [prefill], peer_timeout=2, kv_transport=transport)
    await ask(decode, seed=1)

    async def decode_state():
        return (await decode.workers())["decode-1"]

    def harm_the_source():
        os.kill(process.pid, signum)
        if signum == signal.SIGSTOP:  # Until all its threads have stopped, one may serve the read.
            os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    assert (await decode_state())["handoffs"]["completed"] == 1
    before(SOURCES[transport], "read", harm_the_source)
    assert await ask(decode) == expected
    state = await decode_state()
    assert (state["handoffs"]["failed"], state["handoffs"]["open"]) == (1, 0)
    if (transport, signum) == ("nixl", signal.SIGSTOP):

        async def holds_only_what_is_stranded():
            state = await decode_state()
            return state if state["stranded"]["transfers"] and not state["seats"]["held"] else None

        state = await eventually(holds_only_what_is_stranded)
        block_bytes = 16 * state["kv_bytes_per_token"]
        assert state["stranded"] == {"transfers": 1, "bytes": state["blocks"]["held"] * block_bytes}
        assert (await decode.metrics())("baton:stranded_transfers") == 1
        os.kill(process.pid, signal.SIGKILL)

    async def has_let_go():
        state = await decode_state()
        return not (state["stranded"]["transfers"] or state["blocks"]["held"])

    await eventually(has_let_go)


async def test_without_nixl_the_flag_says_what_to_install(servers, monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl", None)
    with pytest.raises(Exception, match=r"pip install 'baton-serve\[nixl\]'"):
        await servers.worker("decode", kv_transport="nixl")
