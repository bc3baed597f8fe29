"""The real vllm-router and sglang-router, in their prefill/decode modes, in front of workers."""

import asyncio
import json
import socket
import sys
from contextlib import AsyncExitStack
from urllib.parse import urlsplit

import aiohttp
import numpy as np
import pytest

from tests.client import Client, completion, eventually, token_prompt

ROUTERS = {
    "vllm": ["vllm_router.launch_router", "--vllm-pd-disaggregation"],
    "sglang": ["sglang_router.launch_router", "--pd-disaggregation"],
}
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
COMMON = {"model": "tiny", "seed": 5, "max_tokens": 12, "ignore_eos": True}


def text(seed, length=100):
    return "".join(chr(ord("a") + id % 26) for id in token_prompt(length - 1, seed))


def chat(seed, **fields):
    return COMMON | {"messages": [{"role": "user", "content": text(seed)}]} | fields


def in_float32(value):
    """Logprobs are float32. sglang-router parses them, and may change a double's last digit."""
    return json.loads(json.dumps(value), parse_float=np.float32)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return str(sock.getsockname()[1])


@pytest.fixture(params=ROUTERS)
async def routed(request, servers, tmp_path):
    """Starts a prefill worker, a decode worker and the router; gives a client for each."""

    async def start(**prefill_settings):
        prefill = await servers.worker("prefill", **prefill_settings)
        decode, port = await servers.worker("decode", prefill=[prefill]), free_port()
        command = [sys.executable, "-m", *ROUTERS[request.param], "--policy", "round_robin"]
        command += ["--log-level", "error"]
        command += ["--prefill", prefill.url, "--decode", decode.url]
        command += ["--host", "127.0.0.1", "--port", port, "--worker-startup-check-interval", "1"]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        process = await asyncio.create_subprocess_exec(*command, cwd=tmp_path)
        stack.push_async_callback(process.wait)
        stack.callback(process.kill)
        router = await stack.enter_async_context(Client(f"http://127.0.0.1:{port}"))

        async def serves():
            assert process.returncode is None
            try:
                async with router.http.post(TEXT, json=COMMON | {"prompt": "a"}) as response:
                    return response.status == 200
            except aiohttp.ClientConnectionError:
                return False

        await eventually(serves, within_s=180)
        return router, prefill, decode

    async with AsyncExitStack() as stack:
        yield start


async def idle(client):
    (worker,) = (await client.idle()).values()
    assert (await client.state())["gateway"]["streams"] == 0
    return worker


async def test_answers_equal_the_gateways_and_each_prompt_is_computed_once(servers, routed):
    router, prefill, decode = await routed(max_num_batched_tokens=10)
    gateway = await servers.cluster()
    schema = {"name": "it", "schema": {"enum": ["yes", "no"]}}
    cases = [
        (CHAT, chat(1), 1),
        (CHAT, chat(1), 0),
        (CHAT, chat(2, n=3, logprobs=True, top_logprobs=2, frequency_penalty=1), 1),
        (CHAT, chat(3, response_format={"type": "json_schema", "json_schema": schema}), 1),
        (CHAT, chat(4, max_tokens=1), 1),
        (TEXT, COMMON | {"prompt": text(5), "logprobs": 1}, 1),
        (TEXT, COMMON | {"prompt": text(5) + text(6)}, 1),
        (TEXT, COMMON | {"prompt": [text(7), text(8)]}, 2),
        (TEXT, COMMON | {"prompt": text(9), "echo": True, "logprobs": 1}, 0),
    ]
    cached = []
    for path, body, num_handoffs in cases:
        before = await idle(prefill), await idle(decode)
        answer, expected = await router.post(path, body), await gateway.post(path, body)
        assert in_float32(answer["choices"]) == in_float32(expected["choices"])
        assert answer["usage"] == expected["usage"]
        after = await idle(prefill), await idle(decode)
        moved = after[1]["handoffs"]["completed"] - before[1]["handoffs"]["completed"]
        assert moved == num_handoffs
        if num_handoffs:  # Ten tokens a step; only a prompt's last, partial block is done again.
            limit = answer["usage"]["prompt_tokens"] / 10 + 4 * num_handoffs
            assert 0 < after[0]["steps"] - before[0]["steps"] <= limit
        cached.append(answer["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert cached == [0, 112, 0, 0, 0, 0, 96, 0, 0]

    body = chat(10, n=2, stream_options={"include_usage": True})
    streams = [await client.stream(body, CHAT).finished() for client in (router, gateway)]
    through, direct = (sorted(s.choices, key=lambda choice: choice["index"]) for s in streams)
    assert through == direct
    assert streams[0].events[-1]["usage"] == streams[1].events[-1]["usage"]


async def test_a_refusal_or_a_leaving_client_leaves_nothing_held_or_waiting(routed):
    router, prefill, decode = await routed(max_model_len=9217, max_num_batched_tokens=1)

    async def ask(body):
        async with router.http.post(TEXT, json=COMMON | body) as response:
            return response.status, await response.text()

    def has(phase):
        return lambda workers: any(worker["requests"][phase] for worker in workers.values())

    for stream in (False, True):
        # Decode alone would take either. The prefill leg, with its one token, takes the second.
        for body in ({"prompt": text(1, 9300)}, {"prompt": text(2), "max_tokens": 9200}):
            status, answer = await ask(body | {"stream": stream})
            assert status == 400 and "max_model_len (9,217)" in answer
            await idle(prefill), await idle(decode)

        long_prompt, long_output = {"prompt": text(3, 9000)}, {"prompt": "a", "max_tokens": 9000}
        for worker, body in ((prefill, long_prompt), (decode, long_output)):
            num_steps = (await idle(worker))["steps"]
            asking = asyncio.create_task(ask(body | {"stream": stream}))
            await worker.until(has("running"))
            asking.cancel()
            await idle(decode), await idle(prefill)
            assert (await idle(worker))["steps"] - num_steps < 4500
    assert (await ask({"prompt": text(4)}))[0] == 200


async def prefill_leg(prefill, prompt):
    body = completion(prompt, 1, kv_transfer_params={"do_remote_decode": True})
    return (await prefill.post("/v1/completions", body))["kv_transfer_params"]


async def test_a_signed_ticket_names_a_peer_and_pins_nothing(servers):
    prefill, decode = await servers.worker("prefill"), await servers.worker("decode")
    params = await prefill_leg(prefill, token_prompt(50))
    await idle(prefill)  # If the client left between the legs, prefill would not be told.
    await decode.generate(token_prompt(50), kv_transfer_params=params)
    assert (await idle(decode))["handoffs"]["completed"] == 1


async def test_the_bootstrap_port_picks_among_prefill_workers_on_one_host(servers):
    prefills = [await servers.worker("prefill") for _ in range(2)]
    decode = await servers.worker("decode", prefill=prefills)
    for seed in range(3):
        named = {"bootstrap_host": "127.0.0.1", "bootstrap_port": urlsplit(prefills[1].url).port}
        await decode.generate(token_prompt(50, seed), **named, bootstrap_room=seed)
    assert [(await idle(prefill))["handoffs"]["completed"] for prefill in prefills] == [0, 3]


async def test_a_ticket_cannot_claim_more_cached_tokens_than_were_found(servers):
    prefill, decode = await servers.worker("prefill"), await servers.worker("decode")
    for _ in ("cold", "cached"):
        params = await prefill_leg(prefill, token_prompt(50))
    await prefill.post("/flush_cache")
    answer = await decode.post(TEXT, completion(token_prompt(50), kv_transfer_params=params))
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


@pytest.mark.parametrize("secret", ["secret", None])
async def test_a_body_cannot_make_a_worker_dial_an_address(servers, secret):
    prefill = await servers.worker("prefill", cluster_secret=secret)
    stranger = await servers.worker("prefill", cluster_secret=secret and "another")
    decode = await servers.worker("decode", cluster_secret=secret)
    with socket.create_server(("127.0.0.1", 0)) as trap:
        trap.setblocking(False)
        host, port = trap.getsockname()
        ticket = (await prefill_leg(prefill, [5]))["baton_ticket"]
        forged = ticket.replace(prefill.url, f"http://{host}:{port}")
        remote = {"do_remote_prefill": True, "remote_host": host, "remote_port": port}
        for seed, fields in enumerate(
            [
                {"kv_transfer_params": remote},
                {"kv_transfer_params": {"baton_ticket": forged}},
                {"kv_transfer_params": await prefill_leg(stranger, [5])},
                {"bootstrap_host": host, "bootstrap_port": port, "bootstrap_room": 1},
            ]
        ):
            assert (await decode.generate(token_prompt(50, seed), **fields))["token_ids"]
        assert (await idle(decode))["peers"] == {}
        with pytest.raises(BlockingIOError):
            trap.accept()
