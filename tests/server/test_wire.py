"""What proxies, browsers and scripts for other servers need."""

import asyncio
import json
import re

import pytest

from baton.core.protocol.events import Drain
from baton.errors import SetupError
from tests.client import completion, token_prompt
from tests.dictation import dictate

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 80}
STREAMS = {
    "/v1/completions": ({"prompt": "Hi"}, b"[DONE]"),
    "/v1/chat/completions": (CHAT, b"[DONE]"),
    "/v1/responses": ({"input": "Hi", "max_output_tokens": 4}, b"response.created"),
    "/v1/messages": (CHAT, b"message_stop"),
}


@pytest.mark.parametrize("path", STREAMS)
@pytest.mark.parametrize("is_aborted", [False, True])
async def test_a_waiting_stream_gets_its_headers_and_comments(servers, path, is_aborted):
    gateway, (body, sign) = await servers.cluster(sse_keepalive_interval=0.01), STREAMS[path]
    await gateway.post("/pause_generation", {"mode": "in_place"})
    async with gateway.http.post(path, json=body | {"stream": True}) as response:
        assert (response.status, response.content_type) == (200, "text/event-stream")
        assert await response.content.readexactly(28) == b": keep-alive\n\n" * 2
        await gateway.post(*("/abort_request", {"abort_all": True}) if is_aborted else ("/resume",))
        rest = await response.read()
    assert (b"An operator aborted" in rest) == is_aborted and (is_aborted or sign in rest)
    await gateway.idle()


@pytest.mark.parametrize("interval", [0, 15])
async def test_a_refusal_before_the_first_comment_is_a_status(servers, interval):
    gateway = await servers.cluster(queue_timeout=0.2, sse_keepalive_interval=interval)
    await gateway.post("/pause?mode=keep")
    assert (await gateway.call("POST", "/v1/chat/completions", CHAT | {"stream": True}))[0] == 504


async def test_a_stream_gets_comments_while_it_waits_to_resume_and_then_the_same_call(servers):
    first, second = await servers.worker("decode"), await servers.worker("decode")
    gateway = await servers.gateway(first, second, sse_keepalive_interval=0.05)
    schema = {"properties": {"a": {"type": "string", "minLength": 1500, "maxLength": 1500}}}
    tools = [{"name": "f", "input_schema": schema | {"required": ["a"]}}]
    body = CHAT | {
        "max_tokens": 9000,
        "seed": 1,
        "tools": tools,
        "tool_choice": {"type": "tool", "name": "f"},
    }
    (expected,) = (await second.post("/v1/messages", body))["content"]
    await second.post("/pause_generation", {"mode": "in_place"})
    async with gateway.http.post("/v1/messages", json=body | {"stream": True}) as response:
        text = await response.content.readuntil(b"input_json_delta")
        servers.drivers.pop(0).feed(Drain(0))
        text += await response.content.readuntil(b": keep-alive")
        await gateway.until(lambda workers: workers["decode-1"]["requests"]["waiting"])
        await second.post("/continue_generation")
        text += await response.read()
    events = [json.loads(line[6:]) for line in text.split(b"\n") if line.startswith(b"data: ")]
    pieces = [event["delta"].get("partial_json", "") for event in events if "delta" in event]
    assert json.loads("".join(pieces)) == expected["input"]
    assert (await gateway.metrics())("baton:resumes_total") == 1


async def test_listed_origins_may_call_all_but_operator_routes(servers):
    page = "https://app.example"
    gateway = await servers.cluster(allowed_origins=page, api_key="key")

    async def allowed(method, path, origin=page, **options):
        headers = {"Origin": origin}
        if method == "OPTIONS":
            headers["Access-Control-Request-Method"] = "POST"
            headers |= {"Access-Control-Request-Headers": "x-api-key", "Authorization": ""}
        async with gateway.http.request(method, path, headers=headers, **options) as response:
            return response.status, response.headers.get("Access-Control-Allow-Origin")

    assert await allowed("OPTIONS", "/v1/messages") == (200, page)
    assert await allowed("POST", "/v1/messages", json=CHAT | {"stream": True}) == (200, page)
    assert await allowed("POST", "/v1/chat/completions", json={}) == (400, page)
    assert await allowed("GET", "/v1/models") == (200, page)
    assert await allowed("GET", "/v1/models", "https://other.example") == (200, None)
    assert await allowed("OPTIONS", "/v1/messages", "https://other.example") == (403, None)
    assert await allowed("OPTIONS", "/flush_cache") == (405, None)
    assert await allowed("POST", "/flush_cache") == (200, None)
    gateway = await servers.worker("decode")
    assert await allowed("GET", "/v1/models") == (200, None)


@pytest.mark.parametrize(
    ("head", "status"),
    [
        (b"GET /v1/models HTTP/1.1\r\nCookie: " + b"a" * 9000, 200),
        (b"GET /v1/models HTTP/1.1\r\nCookie: " + b"a" * (64 << 10), 431),
        (b"GET /v1/models HTTP/1.1\r\nNo colon", 400),
        (b"POST /v1/completions HTTP/1.1\r\nExpect: much", 417),
        (b"GET /v1/responses/resp_1 HTTP/1.1", 404),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_a_large_cookie_works_and_every_error_is_json(servers, head, status):
    gateway = await servers.cluster(prefill=False)
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.url.rpartition(":")[2])
    writer.write(head + b"\r\nHost: a\r\nConnection: close\r\n\r\n")
    assert int((await reader.readuntil(b"\r\n\r\n")).split()[1]) == status
    assert ("error" in json.loads(await reader.read(4096))) == (status != 200)
    writer.close()


async def test_chat_arguments_stream_in_pieces_by_a_setting(servers, monkeypatch):
    dictate(monkeypatch, lambda _: '<tool_call>{"name": "f", "arguments": {"a": "bc"}}</tool_call>')
    body = CHAT | {"tools": [{"function": {"name": "f"}}], "stream": True}
    for in_pieces in (False, True):
        client = await servers.worker("decode", stream_tool_arguments=in_pieces)
        async with client.http.post("/v1/chat/completions", json=body) as response:
            events = re.findall(r"^data: ({.*)", await response.text(), re.MULTILINE)
        deltas = (json.loads(event)["choices"][0]["delta"] for event in events)
        first, *others = calls = [call for delta in deltas for call in delta.get("tool_calls", [])]
        assert (first["function"]["name"], bool(others)) == ("f", in_pieces)
        assert "".join(call["function"]["arguments"] for call in calls) == '{"a": "bc"}'
        assert [call for call in others if call.keys() != {"index", "function"}] == []


async def test_prompt_logprobs_and_ids_are_vllm_s(servers):
    gateway, prompt = await servers.cluster(), token_prompt(40)
    echoed = (await gateway.generate(prompt, 0, echo=True, logprobs=20))["logprobs"]
    answer = await gateway.post("/v1/completions", completion(prompt, 2, prompt_logprobs=1, n=2))
    for choice in answer["choices"]:
        first, *scores = choice["prompt_logprobs"]
        assert (first, choice["logprobs"], choice["prompt_token_ids"]) == (None, None, prompt)
        own = [score[str(id)] for score, id in zip(scores, prompt[1:], strict=True)]
        assert [entry["logprob"] for entry in own] == echoed["token_logprobs"][1:]
        assert [e["rank"] > 20 for e in own] == [len(t) > 20 for t in echoed["top_logprobs"][1:]]
        assert {min(entry["rank"] for entry in score.values()) for score in scores} == {1}
    fields = {"prompt_logprobs": 3, "top_logprobs": 1, "return_token_ids": True}
    chat = await gateway.post("/v1/chat/completions", CHAT | fields)
    assert len(chat["prompt_logprobs"]) == len(chat["prompt_token_ids"]) == 21
    assert len(chat["choices"][0]["logprobs"]["content"][0]["top_logprobs"]) == 1


async def test_allowed_ids_truncation_and_llama_cpp_s_names(servers):
    gateway, prompt = await servers.cluster(max_model_len=100), token_prompt(200)
    choice = await gateway.generate(prompt, 30, truncate_prompt_tokens=40, allowed_token_ids=[7, 9])
    assert (set(choice["token_ids"]), choice["prompt_token_ids"]) == ({7, 9}, prompt[-40:])
    cut = await gateway.generate("ab" * 10**6, 30, truncate_prompt_tokens=-1, echo=True)
    assert len(cut["prompt_token_ids"]) == 70 and cut["text"].startswith("ab" * 35)
    usual = await gateway.generate([5], 20, repetition_penalty=50, temperature=0)
    assert (
        await gateway.generate([5], None, n_predict=20, repeat_penalty=50, temperature=0) == usual
    )
    assert len((await gateway.generate([5], None, n_predict=-1))["token_ids"]) == 99


async def test_several_names_and_vllm_s_small_routes(servers):
    gateway = await servers.cluster(served_model_name="a\nb")
    assert [card["id"] for card in (await gateway.call("GET", "/v1/models"))[1]["data"]] == [
        "a",
        "b",
    ]
    assert (await gateway.post("/v1/chat/completions", CHAT | {"model": "b"}))["model"] == "a"
    assert (await gateway.call("GET", "/version"))[1].keys() == {"version"}
    assert (await gateway.call("GET", "/ping"))[0] == 200
    assert (await gateway.post("/reset_prefix_cache"))["flushed_blocks"] > 0


async def test_generation_config_names_the_sampling_defaults(servers, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"temperature": 0}', encoding="utf-16")
    client = await servers.worker("decode", generation_config=str(tmp_path))
    assert await client.generate([5], 20, seed=1) == await client.generate([5], 20, temperature=0)
    (tmp_path / "generation_config.json").write_text('{"top_p": 2}')
    with pytest.raises(SetupError, match=r"(?s)--generation-config .*top_p"):
        await servers.worker("decode", generation_config=str(tmp_path))
