"""An operator's jobs on real processes: new weights, more workers, and a gateway that dies."""

import asyncio
import json
import os
import shutil
import signal
from contextlib import ExitStack, asynccontextmanager

import psutil
import pytest

from tests.client import Client, completion, token_prompt
from tests.events import fetch_events, read_events
from tests.forked import Command, run, serve
from tests.tiny import write_checkpoint

SMALL = ("--device", "cpu", "--kv-cache-memory", "32MiB", "--check-invariants")
ROUTE, BODY = "/update_weights_from_disk", completion(token_prompt(100), 20)


@pytest.fixture
def checkpoints(tmp_path):
    return [
        write_checkpoint(tmp_path / str(seed), seed=seed, max_position_embeddings=4096)
        for seed in range(3)
    ]


async def ask(client):
    answer = await client.post("/v1/completions", BODY)
    return answer["system_fingerprint"], tuple(answer["choices"][0]["token_ids"])


@asynccontextmanager
async def under_load(client):
    """Yields a set of the different replies. A failed request fails the test."""
    replies, is_over = set(), False

    async def keep_asking():
        while not is_over:
            replies.add(await ask(client))
            await asyncio.sleep(0.05)

    asking = asyncio.create_task(keep_asking())
    try:
        yield replies
    finally:
        is_over = True
        await asking


async def test_serve_rolls_weights_and_a_restart_keeps_them(checkpoints):
    first, second, third = checkpoints
    async with serve(first, *SMALL, "--log-format", "json") as (command, client):
        old = await ask(client)
        long = await client.stream(completion([5], 2000)).started()
        async with under_load(client) as replies:
            answer = await client.post(ROUTE, {"model_path": str(second)})
        new = await ask(client)
        assert answer["system_fingerprint"] == new[0] != old[0] and new[1] != old[1]
        assert replies <= {old, new}
        assert (await long.finished()).ending == "length"
        assert {event["system_fingerprint"] for event in long.events} == {old[0]}

        shutil.copyfile(third / "model.safetensors", second / "model.safetensors")
        shutil.rmtree(first)
        before = await client.idle()
        for worker in before.values():
            os.kill(worker["pid"], 9)
        await client.until(lambda now: all(now[id]["pid"] != before[id]["pid"] for id in now))
        assert await ask(client) == new
        assert (await client.metrics())("baton:worker_restarts_total") == 2
        status = await asyncio.to_thread(run, "status", client.url)
        assert status.returncode == 0 and f"Weights {new[0]}: prefill-0, decode-0" in status.stdout
    lines = [json.loads(line) for line in command.last_output.splitlines() if line.startswith("{")]
    assert {line["process"] for line in lines} >= {"gateway"}
    assert any(line.get("outcome") == "length" and line["weights"] == new[0] for line in lines)
    assert any(ROUTE in line["message"] and line["level"] == "info" for line in lines)
    assert (
        sum("Restarting" in line["message"] and line["level"] == "warning" for line in lines) == 2
    )


async def test_serve_adds_workers_undoes_a_drain_and_brings_a_drained_worker_back(tiny_model):
    async with serve(tiny_model, *SMALL, "--num-prefill", 0) as (_, client):
        expected, pid = await ask(client), (await client.workers())["decode-0"]["pid"]
        stream = await client.stream(completion([5], 16000)).started()
        assert (await client.call("DELETE", "/workers/decode-0"))[1]["status"] == "draining"
        undone = await client.post("/workers", {"id": "decode-0"})
        assert (undone["status"], undone["pid"]) == ("serving", pid)
        await stream.leave()
        await client.idle()

        await client.call("DELETE", "/workers/decode-0")
        listed = (await client.call("GET", "/workers"))[1]
        assert listed == {"workers": [], "stopped": [{"id": "decode-0", "role": "decode"}]}
        assert (await client.post("/workers", {"id": "decode-0"}))["pid"] != pid
        assert not psutil.pid_exists(pid)
        added = await asyncio.gather(
            *(client.post("/workers", {"role": r}) for r in ("prefill", "decode"))
        )
        assert [(w["id"], w["status"]) for w in added] == [
            ("prefill-0", "serving"),
            ("decode-1", "serving"),
        ]
        assert await ask(client) == expected
        workers = await client.idle()
        assert workers["prefill-0"]["handoffs"]["open"] == 0 < workers["prefill-0"]["steps"]
        os.kill(workers["decode-1"]["pid"], 9)
        await client.until(lambda now: now["decode-1"]["restarts"] == 1)
        assert (await client.call("POST", "/workers", {"id": "nobody"}))[0] == 404


async def test_separate_processes_roll_and_a_stream_outlives_its_gateway(checkpoints):
    first, second, _ = checkpoints
    with ExitStack() as stack:
        worker = stack.enter_context(Command("worker", first, "--role", "decode", *SMALL))
        url = await worker.url()
        commands = [
            stack.enter_context(Command("gateway", first, "--decode", url)) for _ in range(2)
        ]
        async with (
            Client(await commands[0].url()) as doomed,
            Client(await commands[1].url()) as heir,
        ):
            await doomed.idle()
            await heir.idle()
            old, body = await ask(heir), completion(token_prompt(50), 1000, stream=True)
            _, whole = await fetch_events(heir, "/v1/completions", body)
            async with doomed.http.post("/v1/completions", json=body) as response:
                events = read_events(response)
                begun = [await anext(events) for _ in range(10)]
                commands[0].process.kill()
            _, rest = await fetch_events(heir, "/v1/completions", body, begun[-1].id)
            assert [e.data["choices"] for e in begun + rest] == [e.data["choices"] for e in whole]
            assert {e.data["id"] for e in begun + rest} == {begun[0].data["id"]}

            async with under_load(heir) as replies:
                await heir.post(ROUTE, {"model_path": str(second)})
            new = await ask(heir)
            assert new != old and replies <= {old, new}
            assert worker.process.poll() is None, "it stays the process that its supervisor knows"


async def test_sigterm_at_the_end_of_a_drain_for_new_weights_stops_the_worker(checkpoints):
    first, second, _ = checkpoints
    with Command("worker", first, "--role", "decode", *SMALL) as worker:
        url = await worker.url()
        with Command("gateway", first, "--decode", url) as gateway:
            async with Client(await gateway.url()) as client:
                await client.idle()
                # An upload that never ends keeps the worker's HTTP server closing for a second.
                _, upload = await asyncio.open_connection(*url.removeprefix("http://").split(":"))
                upload.write(b"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n")
                update = asyncio.create_task(client.post(ROUTE, {"model_path": str(second)}))
                await gateway.says("drains, and then loads")
                worker.process.terminate()
                assert await worker.exit_status() in (0, -signal.SIGTERM)
                update.cancel()
                upload.close()
