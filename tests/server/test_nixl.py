"""KV over NIXL: the same output as over TCP, whatever becomes of the source."""

import asyncio
import os
import signal
import sys

import pytest

from baton.transport.nixl_agent import NixlAgent
from baton.transport.nixl_link import NixlLink
from tests.client import Client, eventually, token_prompt
from tests.commands import Command

NIXL = {"kv_transport": "nixl"}


async def ask(client, seed=0):
    return await client.generate(token_prompt(700, seed), logprobs=2)


@pytest.fixture
async def expected(servers):
    return await ask(await servers.cluster())


@pytest.fixture
def before_each_read(monkeypatch):
    """Register what is to happen between an offer and its read."""
    actions, read = [], NixlAgent.read

    async def delayed(agent, *arguments):
        for action in actions:
            action()
        return await read(agent, *arguments)

    monkeypatch.setattr(NixlAgent, "read", delayed)
    return actions.append


@pytest.fixture
async def source(tiny_model, servers):
    """A prefill worker in a process of its own."""
    secret = servers.settings().cluster_secret
    flags = ["--kv-transport", "nixl", "--threads", 1, *["--cluster-secret", secret] * bool(secret)]
    with Command("worker", tiny_model, "--role", "prefill", *flags) as command:
        async with Client(await command.url()) as client:
            yield command.process, client


async def test_kv_really_goes_through_nixl(servers, expected, before_each_read):
    reads = []
    before_each_read(lambda: reads.append(1))
    client = await servers.cluster(max_num_batched_tokens=256, **NIXL)
    answers = await asyncio.gather(*(ask(client, seed) for seed in range(4)))
    assert answers[0] == expected
    handoffs = (await client.idle())["decode-1"]["handoffs"]
    assert (handoffs["completed"], handoffs["failed"]) == (4, 0)
    assert len(reads) >= 4


async def test_kv_that_changed_after_its_offer_is_not_used(servers, expected, monkeypatch):
    write = NixlLink._write

    def write_and_reuse(link, message, *payload):
        write(link, message, *payload)
        link._agent._memory[:, :64] = 0

    monkeypatch.setattr(NixlLink, "_write", write_and_reuse)
    client = await servers.cluster(**NIXL)
    assert await ask(client) == expected
    assert (await client.idle())["decode-1"]["handoffs"]["failed"] == 1


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
async def test_a_source_that_is_lost_mid_transfer(
    servers, expected, source, before_each_read, signum
):
    process, prefill = source
    decode = await servers.worker("decode", [prefill], peer_timeout=2, **NIXL)
    await ask(decode, seed=1)

    async def decode_state():
        return (await decode.workers())["decode-1"]

    assert (await decode_state())["handoffs"]["completed"] == 1
    before_each_read(lambda: os.kill(process.pid, signum))
    assert await ask(decode) == expected
    state = await decode_state()
    assert (state["handoffs"]["failed"], state["handoffs"]["open"]) == (1, 0)
    if signum == signal.SIGSTOP:
        assert state["stranded"]["transfers"] == 1
        assert state["stranded"]["bytes"] > 0
        assert (await decode.metrics())("baton:stranded_transfers") == 1
        os.kill(process.pid, signal.SIGKILL)

    async def has_let_go():
        return not (await decode_state())["stranded"]["transfers"]

    await eventually(has_let_go)


async def test_without_nixl_the_flag_says_what_to_install(servers, monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl", None)
    with pytest.raises(Exception, match=r"pip install 'baton-serve\[nixl\]'"):
        await servers.worker("decode", **NIXL)
