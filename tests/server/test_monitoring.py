"""Metrics, the log line, keys, and the errors of HTTP itself."""

import asyncio
import io
import logging
import re
import threading
from pathlib import Path

import pytest

from baton.api.dialects.chat import ChatBody
from baton.api.dialects.completions import CompletionBody
from baton.api.params import _UNSUPPORTED
from baton.api.template import ChatTemplate
from baton.server.model_routes import TokenizeBody
from tests.client import completion, token_prompt

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


async def test_metrics_count_requests_under_vllms_names(servers):
    gateway = await servers.cluster()
    for _ in range(2):
        await gateway.post("/v1/completions", completion(token_prompt(40), 5))
    await gateway.call("POST", "/v1/completions", completion([], 5))
    await gateway.idle()
    total = await gateway.metrics()
    expected = {
        "vllm:prompt_tokens_total": 80,
        "vllm:generation_tokens_total": 10,
        "vllm:prefix_cache_queries_total": 80,
        "vllm:prefix_cache_hits_total": 32,
        "vllm:num_preemptions_total": 0,
        "vllm:request_prompt_tokens_sum": 80,
        "vllm:request_generation_tokens_sum": 10,
        "vllm:request_max_num_generation_tokens_sum": 10,
        "vllm:request_params_max_tokens_sum": 10,
        "vllm:request_params_n_sum": 2,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:inter_token_latency_seconds_count": 8,
        "vllm:e2e_request_latency_seconds_count": 2,
        **{f"vllm:request_{p}_time_seconds_count": 2 for p in ("queue", "prefill", "decode")},
    }
    assert {name: total(name, model_name="tiny") for name in expected} == expected
    assert total("vllm:request_success_total", finished_reason="length") == 2
    assert total("baton:request_failures_total", reason="invalid") == 1
    assert total("baton:handoffs_total", engine="decode-0", result="completed") == 1


async def test_a_workers_gauges_show_its_load_and_counters_tell_the_endings_apart(servers):
    worker = await servers.worker("decode")
    running = await worker.stream(completion([5], 16_000)).started()
    await worker.post("/pause_generation", {"mode": "in_place"})
    leaving = [worker.stream(completion([id])) for id in (6, 7)]
    await worker.until(lambda workers: workers["decode-0"]["requests"]["waiting"] == 2)
    total = await worker.metrics()
    assert (total("vllm:num_requests_running"), total("vllm:num_requests_waiting")) == (1, 2)
    assert 0 < total("vllm:kv_cache_usage_perc") < 1
    assert total("vllm:cache_config_info", block_size="16", num_gpu_blocks="1100") == 1
    await asyncio.gather(*(stream.leave() for stream in leaving))
    await worker.until(lambda workers: workers["decode-0"]["requests"]["waiting"] == 0)
    await worker.post("/abort_request", {"abort_all": True})
    await running.finished()
    await worker.idle()
    total = await worker.metrics()
    assert [total("baton:aborts_total", by=by) for by in ("client", "operator")] == [2, 1]
    assert (total("baton:deadlines_total"), total("vllm:kv_cache_usage_perc")) == (0, 0)


async def test_a_stop_string_in_the_last_token_is_counted_and_logged_as_a_stop(servers, caplog):
    worker = await servers.worker("decode")
    caplog.set_level(logging.INFO, "baton")
    choice = await worker.generate([5], 1, logit_bias={"35": 100}, stop="A")
    await worker.idle()
    assert choice["finish_reason"] == "stop" and "outcome=stop" in caplog.text
    assert (await worker.metrics())("vllm:request_success_total", finished_reason="stop") == 1


async def test_a_missed_deadline_is_counted(servers):
    worker = await servers.worker("decode", queue_timeout=0.05)
    await worker.post("/pause_generation", {"mode": "in_place"})
    assert (await worker.stream(completion([5])).finished()).status == 504
    assert (await worker.metrics())("baton:deadlines_total") == 1


async def test_the_docs_name_every_metric_and_parameter(servers):
    docs = (Path(__file__).parents[2] / "docs/api.md").read_text()
    async with (await servers.worker("decode")).http.get("/metrics") as response:
        metrics = re.findall(r"# TYPE (\S+)", await response.text())
    bodies = (ChatBody, CompletionBody, TokenizeBody)
    names = {*metrics, *_UNSUPPORTED, *(name for body in bodies for name in body.model_fields)}
    assert names - {*re.findall(r"`([\w:]+)", docs)} == set()


async def test_each_request_logs_one_line_and_no_text(servers, caplog):
    gateway = await servers.cluster()
    caplog.set_level(logging.DEBUG, "baton")
    body = completion("The password is swordfish.", 4, n=2)
    answer = await gateway.post("/v1/completions", body, headers={"X-Request-Id": "job 1"})
    await gateway.call(
        "POST", "/v1/completions", body | {"structured_outputs": {"regex": "(swordfish"}}
    )
    await gateway.idle()
    served, refused = [message for message in caplog.messages if "outcome=" in message]
    phases = " ".join(rf"{p}=\d+\.\d+s" for p in ("queue", "handoff", "prefill", "decode"))
    counts = "outcome=length prompt=27 cached=0 output=8"
    weights = f"weights={answer['system_fingerprint']}"
    assert re.fullmatch(f'{answer["id"]} client_id="job 1" {counts} {phases} {weights}', served)
    assert refused == (
        "refused outcome=invalid status=400 route=/v1/completions field=structured_outputs "
        'cause="structured_outputs: this cannot be enforced."'
    )
    assert "swordfish" not in caplog.text


async def test_the_clients_id_comes_back_with_errors_too(servers):
    worker, headers = await servers.worker("decode"), {"X-Request-Id": "job 1"}
    for status, fields in [(200, {}), (400, {"n": 0}), (400, {"max_tokens": 10**6})]:
        body = completion([5], 1) | fields
        async with worker.http.post("/v1/completions", json=body, headers=headers) as response:
            assert (response.status, response.headers["X-Request-Id"]) == (status, "job 1")


async def test_a_slow_template_holds_up_nobody_else(servers, monkeypatch):
    worker, entered, released = await servers.worker("decode"), threading.Event(), threading.Event()

    def render(*arguments):
        entered.set()
        assert released.wait(60)
        return "Hi"

    monkeypatch.setattr(ChatTemplate, "render", render)
    slow = asyncio.create_task(worker.post("/v1/chat/completions", CHAT))
    await asyncio.to_thread(entered.wait, 60)
    assert (await worker.generate("Hello"))["finish_reason"] == "length"
    released.set()
    await slow


@pytest.mark.parametrize("kind", ["worker", "gateway"])
async def test_only_health_and_metrics_are_open_without_the_key(servers, kind):
    client = await servers.worker("decode", api_key="key")
    if kind == "gateway":
        client = await servers.gateway(client, api_key="key")

    async def statuses(authorization, method, *paths):
        found = set()
        for path in paths:
            headers, body = {"Authorization": authorization}, CHAT if method == "POST" else None
            async with client.http.request(method, path, json=body, headers=headers) as response:
                found.add(response.status)
        return found

    posts = ["/v1/chat/completions", "/tokenize", "/flush_cache"]
    for wrong in ("", "key", "Bearer", "Bearer ke", "Bearer kéy", "Basic key"):
        assert await statuses(wrong, "GET", "/health", "/metrics") == {200}
        assert await statuses(wrong, "GET", "/state", "/v1/models", "/v1/models/tiny") == {401}
        assert await statuses(wrong, "POST", *posts, "/v1/completions", "/detokenize") == {401}
    assert await statuses("bearer key", "POST", *posts) == {200}


async def test_errors_of_http_itself_have_openais_shape(servers):
    worker = await servers.worker("decode")
    large = io.BytesIO(b" " * ((32 << 20) + 1))
    for expected, method, path, options in [
        (404, "GET", "/v1/embeddings", {}),
        (405, "GET", "/v1/completions", {}),
        (413, "POST", "/v1/completions", {"data": large}),
        (400, "POST", "/v1/completions", {"headers": {"X-Request-Id": "a" * 257}}),
    ]:
        status, answer = await worker.call(method, path, **options)
        assert (status, {*answer["error"]}) == (expected, {"message", "type", "param", "code"})
