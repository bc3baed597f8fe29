"""Leaving clients, operators, overload and bad peers, over real sockets."""

import asyncio
import json
import operator
import socket
import threading
from urllib.parse import urlsplit

import pytest
import safetensors.torch

from baton.core.engine.in_flight import InFlight
from baton.runner.runner import Runner
from baton.server import router_shell
from tests.client import completion, eventually, token_prompt
from tests.commands import run
from tests.tiny import write_checkpoint

ENDLESS = 16_000


def in_phase(name, phase, count=1):
    return lambda workers: workers[name]["requests"][phase] == count


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["waiting", "receiving", "running"])
async def test_a_client_that_leaves_aborts_its_request_on_both_workers(servers, phase, stream):
    gateway = await servers.cluster(prefill={"max_num_batched_tokens": 1})
    if phase == "waiting":
        await gateway.post("/pause_generation", {"mode": "in_place"})
    sizes = (ENDLESS, 1) if phase == "receiving" else (40, ENDLESS)
    body = completion(token_prompt(sizes[0]), sizes[1], stream=stream)

    async def ask():
        async with gateway.http.post("/v1/completions", json=body) as response:
            await response.read()

    asking = asyncio.create_task(ask())
    await gateway.until(in_phase("decode-0", phase))
    asking.cancel()
    workers = await gateway.idle()
    assert all(worker["steps"] < ENDLESS / 2 for worker in workers.values())
    assert workers["prefill-0"]["handoffs"]["cancelled"] == (phase == "receiving")


async def test_a_client_that_stops_reading_is_cut_off_and_holds_nobody_up(servers, monkeypatch):
    monkeypatch.setattr(router_shell, "MAX_UNREAD", 16)
    gateway = await servers.cluster(prefill=False)
    body = json.dumps(completion([5], ENDLESS, stream=True, logprobs=20)).encode()
    loop = asyncio.get_running_loop()
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        sock.setblocking(False)
        await loop.sock_connect(sock, ("127.0.0.1", urlsplit(gateway.url).port))
        head = b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n" % len(body)
        await loop.sock_sendall(sock, head + body)
        await gateway.until(in_phase("decode-0", "running"))
        assert (await gateway.generate([6]))["finish_reason"] == "length"
        assert (await gateway.idle())["decode-0"]["steps"] < ENDLESS
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        received = bytearray()
        while data := await loop.sock_recv(sock, 1 << 20):
            received += data
    assert b"The client stopped reading" in received[-300:]
    assert b'"finish_reason":"' not in received


async def test_an_aborted_request_is_a_499_and_an_aborted_stream_says_so(servers):
    gateway = await servers.cluster()
    body = completion(token_prompt(40), ENDLESS // 4)
    streams = [gateway.stream(body, headers={"X-Request-Id": id}) for id in ("job_1", "job_10")]
    whole = asyncio.create_task(
        gateway.call("POST", "/v1/completions", body, headers={"X-Request-Id": "job_1"})
    )
    await gateway.until(in_phase("decode-0", "running", 3))
    await asyncio.gather(*(stream.started() for stream in streams))
    assert await gateway.post("/abort_request", {"rid": "job_1"}) == {"aborted": 2}
    assert (await whole)[0] == 499
    assert (await streams[0].finished()).ending == "abort"
    (left,) = (await gateway.workers(detail=True))["decode-0"]["detail"]
    assert (left["client_id"], left["phase"]) == ("job_10", "running")
    assert (left["next_deadline"]["kind"], left["holds"][0]) == ("request", "request")
    assert await gateway.post("/abort_request", {"rid": left["id"]}) == {"aborted": 1}
    assert await gateway.post("/abort_request", {"abort_all": True}) == {"aborted": 0}
    assert (await streams[1].finished()).ending == "abort"
    await gateway.idle()


async def test_an_abort_on_the_prefill_worker_reaches_the_client(servers):
    decode = await servers.worker("decode")
    prefill = await servers.worker("prefill", max_num_batched_tokens=1)
    gateway = await servers.gateway(decode, prefill)
    stream = gateway.stream(completion(token_prompt(ENDLESS)), headers={"X-Request-Id": "job_7"})
    await gateway.until(in_phase("prefill-0", "running"))
    assert await prefill.post("/abort_request", {"prefix": "job_"}) == {"aborted": 1}
    assert (await stream.finished()).status == 499
    await gateway.idle()


@pytest.mark.parametrize("body", [{}, {"rid": "a", "abort_all": True}, {"prefix": ""}, {"rid": 1}])
async def test_an_abort_must_name_exactly_one_target(servers, body):
    worker = await servers.worker("decode")
    assert (await worker.call("POST", "/abort_request", body))[0] == 400


async def test_retract_and_flush_empty_the_pools_and_the_stream_goes_on_unchanged(servers):
    gateway = await servers.cluster()
    expected = await gateway.generate(token_prompt(40), 1500)
    stream = await gateway.stream(completion(token_prompt(40), 1500)).started()
    await gateway.post("/pause_generation", {"mode": "retract"})
    await gateway.until(lambda workers: not workers["decode-0"]["blocks"]["held"])
    assert not await gateway.is_healthy()
    assert (await gateway.post("/flush_cache"))["flushed_blocks"] > 0
    for worker in (await gateway.workers()).values():
        assert worker["blocks"]["free"] == worker["blocks"]["total"]
    assert not stream.task.done()
    await gateway.post("/continue_generation")
    assert (await stream.finished()).token_ids == expected["token_ids"]


async def test_a_full_queue_is_a_429_with_retry_after_and_delays_no_400(servers):
    gateway = await servers.cluster(max_queued_requests=1)
    await gateway.post("/pause_generation", {"mode": "in_place"})
    queued = gateway.stream(completion([5]))
    await gateway.until(in_phase("decode-0", "waiting"))
    async with gateway.http.post("/v1/completions", json=completion([6], stream=True)) as response:
        assert (response.status, response.headers["Retry-After"]) == (429, "1")
    assert (await gateway.call("POST", "/v1/completions", completion([6], 2 * ENDLESS)))[0] == 400
    await gateway.post("/continue_generation")
    assert (await queued.finished()).ending == "length"


async def test_a_deadline_is_a_504_before_the_first_token_and_an_error_event_after(servers):
    gateway = await servers.cluster(queue_timeout=0.5, request_timeout=1.5)
    running = await gateway.stream(completion([5], ENDLESS)).started()
    await gateway.post("/pause_generation", {"mode": "in_place"})
    queued = await gateway.stream(completion([6])).finished()
    assert (queued.status, queued.ending) == (504, "deadline_exceeded")
    assert "queue timeout (0.5 s)" in queued.events[0]["error"]["message"]
    assert ((await running.finished()).status, running.ending) == (200, "deadline_exceeded")
    assert not any(choice["finish_reason"] for choice in running.choices)
    await gateway.idle()


async def test_workers_are_added_switched_and_removed_under_load(servers):
    first, second = await servers.worker("decode"), await servers.worker("decode")
    gateway = await servers.gateway()
    assert (await gateway.call("POST", "/v1/completions", completion([5])))[0] == 503
    await gateway.post("/workers", {"url": first.url})
    await eventually(gateway.is_healthy)
    assert (await gateway.call("POST", "/workers/decode-0/role", {"role": "prefill"}))[0] == 400
    expected = await gateway.generate(token_prompt(40), 1500)
    stream = await gateway.stream(completion(token_prompt(40), 1500)).started()

    await gateway.post("/workers", {"url": second.url, "role": "decode"})
    await gateway.until(lambda workers: len(workers) == 2)
    assert (await gateway.post("/workers/decode-0/role", {"role": "prefill"}))["role"] == "prefill"
    await gateway.generate(token_prompt(40, 1))
    assert (await gateway.workers())["decode-1"]["handoffs"]["completed"] == 1

    assert (await gateway.call("DELETE", "/workers", {"url": first.url}))[0] == 200
    assert (await stream.finished()).token_ids == expected["token_ids"]
    await gateway.until(lambda workers: list(workers) == ["decode-1"])
    assert (await gateway.call("DELETE", "/workers/decode-0"))[0] == 404


async def test_a_gateway_enforces_a_smaller_context_limit_of_its_own(servers):
    gateway = await servers.gateway(await servers.worker("decode"), max_model_len=50)
    assert len((await gateway.generate(token_prompt(40), 10))["token_ids"]) == 10
    status, answer = await gateway.call("POST", "/v1/completions", completion(token_prompt(40), 11))
    assert (status, "max_model_len (50)" in answer["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": 2, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "n": 2},
        {"ignore_eos": False, "min_tokens": 280, "logit_bias": {"1": 100}},
        {"ignore_eos": False, "structured_outputs": {"regex": "([a-f]{9}[0-9]){28}"}},
    ],
    ids=["logprobs and penalties", "min_tokens", "grammar"],
)
async def test_sampling_state_survives_a_handoff_and_a_resume(servers, fields):
    first, second = await servers.worker("decode"), await servers.worker("decode")
    gateway = await servers.gateway(first, await servers.worker("prefill"), shutdown_timeout=0.001)
    body = completion(token_prompt(40), 300, **fields)
    expected = await first.stream(body).finished()
    await first.post("/flush_cache")
    stream = await gateway.stream(body).started()
    await first.post("/pause_generation", {"mode": "in_place"})
    await gateway.post("/workers", {"url": second.url})
    await gateway.call("DELETE", "/workers/decode-0")
    await stream.finished()
    assert len(stream.token_ids) >= 280
    by_choice = operator.itemgetter("index")
    assert sorted(stream.choices, key=by_choice) == sorted(expected.choices, key=by_choice)
    assert (await gateway.state())["gateway"]["resumes"] == fields.get("n", 1)
    assert (await gateway.idle())["prefill-0"]["handoffs"]["completed"] >= 2


async def test_a_stuck_step_behind_a_live_http_server_is_unhealthy(servers, monkeypatch):
    monkeypatch.setattr(InFlight, "_watch", lambda *arguments: None)  # It fails to notice itself.
    worker = await servers.worker("decode", step_timeout=0.2)
    gateway = await servers.gateway(worker, peer_timeout=2)
    run, unstuck = Runner.begin, threading.Event()
    monkeypatch.setattr(Runner, "begin", lambda *arguments: unstuck.wait() and run(*arguments))

    async def names_the_step():
        return "no step has ended" in ((await gateway.workers())["decode-0"]["problem"] or "")

    try:
        stream = gateway.stream(completion([5]))
        await eventually(names_the_step)
        assert not await gateway.is_healthy()
        assert len(servers.drivers[0]._machine.cache.pool.held) == 1  # by the step
        assert (await stream.finished()).status == 503
    finally:
        unstuck.set()
    await gateway.idle()


async def test_two_switches_at_once_leave_a_decode_worker(servers):
    gateway = await servers.gateway(await servers.worker("decode"), await servers.worker("decode"))
    await gateway.post("/workers", {"url": gateway.url})  # It never comes up, and does not count.
    paths = [f"/workers/decode-{index}/role" for index in range(2)]
    answers = await asyncio.gather(*(gateway.call("POST", p, {"role": "prefill"}) for p in paths))
    assert sorted(status for status, _ in answers) == [200, 400]
    assert await gateway.is_healthy()


async def test_a_worker_is_removed_by_the_address_with_which_it_was_added(servers):
    address = urlsplit((await servers.worker("decode")).url).netloc
    gateway = await servers.gateway()
    await gateway.post("/workers", {"url": address})
    status, answer = await gateway.call("DELETE", "/workers", {"url": address})
    assert (status, answer["status"]) == (200, "removed")
    status = await asyncio.to_thread(run, "status", gateway.url)
    assert (status.returncode, "There are no workers" in status.stdout) == (1, True)


async def test_keys_guard_the_routes_that_they_should(servers):
    gateway = await servers.cluster(api_key="user", admin_key="admin")

    async def statuses(key):
        headers = {"Authorization": f"Bearer {key}"}
        routes = [("GET", "/health"), ("GET", "/v1/models"), ("POST", "/flush_cache")]
        return [(await gateway.call(*route, headers=headers))[0] for route in routes]

    assert await statuses("wrong") == [200, 401, 401]
    assert await statuses("user") == [200, 200, 401]
    assert await statuses("admin") == [200, 200, 200]


@pytest.mark.parametrize("difference", ["weights", "KV dtype", "positions"])
async def test_a_prefill_worker_of_another_kind_is_refused_by_name(servers, tmp_path, difference):
    options = {"max_position_embeddings": 16384}
    if difference == "weights":
        options["seed"] = 1
    if difference == "positions":
        options["rope_parameters"] = {"rope_type": "default", "rope_theta": 77.0}
    other = {"model": str(write_checkpoint(tmp_path, **options))}
    if difference == "KV dtype":
        other["kv_cache_dtype"] = "float32"
    alone = await (await servers.worker("decode")).generate(token_prompt(40))
    gateway = await servers.cluster(prefill=other)
    assert await gateway.generate(token_prompt(40)) == alone
    decode = (await gateway.idle())["decode-1"]
    (problem,) = decode["peers"].values()
    assert problem.startswith(f"{difference} is ")
    assert difference != "KV dtype" or problem == "KV dtype is float16 here and float32 there"
    assert decode["handoffs"]["completed"] == 0


async def test_a_wrong_secret_gets_no_link(servers):
    worker = await servers.worker("decode", cluster_secret="another")
    gateway = await servers.gateway(worker)
    (entry,) = (await gateway.workers()).values()
    assert (entry["healthy"], entry["problem"]) == (False, "the cluster secrets differ")
    assert entry["pid"] is None
    assert (await gateway.call("POST", "/v1/completions", completion([5])))[0] == 503


async def test_logits_that_are_not_finite_fail_the_request_and_not_the_worker(servers, tmp_path):
    file = write_checkpoint(tmp_path) / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    tensors["model.embed_tokens.weight"][9] = float("nan")
    safetensors.torch.save_file(tensors, file)
    worker = await servers.worker("decode", model=str(tmp_path), num_kv_blocks=2)
    expected = await worker.generate([5, 6, 7], 1)
    status, answer = await worker.call("POST", "/v1/completions", completion([9] * 20, 1))
    assert (status, answer["error"]["code"]) == (500, "generation_failed")
    assert await worker.generate([5, 6, 7], 1) == expected  # on blocks that are full of NaN
