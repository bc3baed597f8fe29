"""Real processes under SIGKILL, SIGSTOP, disconnect storms and garbage."""

import asyncio
import os
import random
import signal
from urllib.parse import urlsplit

import psutil
import pytest
import pytest_asyncio

from baton.transport.frames import MAGIC, encode_frame
from benchmarks import reported_case
from tests.client import Client, completion, eventually, token_prompt
from tests.forked import serve

pytestmark = pytest.mark.asyncio(loop_scope="module")

PEER_TIMEOUT_S = 3
# With one request running and a prefill worker that takes one token a step, these four stay for
# a while in these phases.
PHASES = ["running", "ready", "receiving", "waiting"]
CROWD = [
    completion(token_prompt(10), 3000),
    completion(token_prompt(70, 1)),
    completion(token_prompt(2500, 2)),
    completion(token_prompt(70, 3)),
]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def server(tiny_model):
    flags = ["--device", "cpu", "--check-invariants"]
    flags += ["--max-num-seqs", 1, "--max-inflight-loads", 2, "--peer-timeout", PEER_TIMEOUT_S]
    async with serve(tiny_model, *flags, "--set", "prefill.max_num_batched_tokens=1") as server:
        yield server


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def undisturbed(server):
    answers = [await server[1].post("/v1/completions", body) for body in CROWD]
    return [answer["choices"][0]["token_ids"] for answer in answers]


async def fill_every_phase(gateway):
    async def can_hand_off():
        """A decode worker finds a restarted prefill worker a little later than the gateway."""
        return set((await gateway.idle())["decode-0"]["peers"].values()) <= {"up"}

    await eventually(can_hand_off)
    await gateway.post("/flush_cache")
    streams = []
    for body, phase in zip(CROWD, PHASES, strict=True):
        streams.append(gateway.stream(body))
        workers = await gateway.until(lambda ws, phase=phase: ws["decode-0"]["requests"][phase])
    assert [workers["decode-0"]["requests"][phase] for phase in PHASES] == [1, 1, 1, 1]
    assert workers["prefill-0"]["requests"]["running"] == 1
    return streams, workers


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize("victim", ["prefill-0", "decode-0"])
async def test_requests_in_every_phase_outlive_a_worker(server, undisturbed, victim, signum):
    command, gateway = server
    streams, before = await fill_every_phase(gateway)
    os.kill(before[victim]["pid"], signum)
    for stream, expected in zip(streams, undisturbed, strict=True):
        assert (await stream.finished()).token_ids == expected
        assert stream.ending == "length"
    after = await gateway.idle()
    assert {id for id in after if after[id]["pid"] != before[id]["pid"]} == {victim}
    assert after[victim]["limits"] == before[victim]["limits"]
    assert not psutil.pid_exists(before[victim]["pid"])
    cause = "was ended by signal 9" if signum == signal.SIGKILL else "was killed because it did not"
    assert f"{victim} {cause}" in command.output


async def test_workers_let_go_of_a_frozen_gateway_which_then_resumes(server, undisturbed):
    command, gateway = server
    streams, before = await fill_every_phase(gateway)
    await gateway.post("/pause_generation", {"mode": "in_place"})
    command.process.suspend()
    try:
        for worker in before.values():
            async with Client(worker["url"]) as direct:
                await direct.idle()
    finally:
        command.process.resume()
    await gateway.post("/continue_generation")
    assert [(await stream.finished()).token_ids for stream in streams] == undisturbed
    assert [w["pid"] for w in (await gateway.idle()).values()] == [
        w["pid"] for w in before.values()
    ]


async def test_a_disconnect_storm_leaves_nothing_behind(server):
    command, gateway = server
    await gateway.generate(token_prompt(70, 9))
    processes = [command.process, *command.process.children()]
    before, rng = [process.num_fds() for process in processes], random.Random(0)

    async def come_and_go(index):
        body = completion(token_prompt(rng.choice([5, 70, 900]), index), 5000, stream=index % 2 > 0)
        await asyncio.sleep(rng.uniform(0, 1.5))
        request = asyncio.create_task(gateway.call("POST", "/v1/completions", body))
        await asyncio.sleep(rng.choice([0, 0.001, 0.01, 0.1]))
        request.cancel()
        await asyncio.gather(request, return_exceptions=True)

    await asyncio.gather(*map(come_and_go, range(400)))
    await gateway.idle()

    async def sockets_are_back():
        return all(p.num_fds() <= n + 1 for p, n in zip(processes, before, strict=True))

    await eventually(sockets_are_back, within_s=10)
    assert "Traceback" not in command.output


async def test_garbage_on_the_peer_ports_disturbs_no_request(server, undisturbed):
    command, gateway = server
    streams, before = await fill_every_phase(gateway)
    rng = random.Random(0)
    for worker in before.values():
        for _ in range(25):
            junk = rng.randbytes(rng.choice([1, 30, 5000]))
            frame = encode_frame(junk)
            address = urlsplit(worker["url"])
            _, writer = await asyncio.open_connection(address.hostname, address.port)
            writer.write(rng.choice([b"", MAGIC + junk, frame, frame[:-1], frame[:9]]))
            writer.close()
    assert [(await stream.finished()).token_ids for stream in streams] == undisturbed
    for id, worker in (await gateway.idle()).items():
        assert worker["pid"] == before[id]["pid"]
        assert worker["handoffs"]["failed"] == before[id]["handoffs"]["failed"]
    assert "Traceback" not in command.output


@pytest.mark.parametrize("family", reported_case.FAMILIES)
async def test_the_reported_case_at_a_small_size(tmp_path, monkeypatch, family):
    monkeypatch.setattr(reported_case, "serve", serve)
    figures = await reported_case.run(tmp_path, family, reported_case.SMALL)
    assert bool(figures.num_drafts) == (family == "deepseek_v3")
    assert figures.problems == []
    assert (figures.num_completed, figures.num_refused, figures.num_handoffs) == (97, 3, 97)
