"""/v1/responses through OpenAI's client. Every event is validated against that client's types."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.dictation import dictate

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"type": "function", "name": "weather", "parameters": PARAMETERS, "strict": False}
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
ASK = {"model": "tiny", "input": "Is it warm?"}


@pytest.fixture
async def gateway(servers):
    return await servers.cluster()


@pytest.fixture
async def client(gateway):
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="none") as client:
        yield client


async def stream(client, **body):
    events = [e async for e in await client.responses.create(**ASK | body, stream=True)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return [EVENT.validate_python(event.to_dict()) for event in events]


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]


async def test_a_streamed_tool_round_trip(client, monkeypatch):
    first = f"<think>Ask.</think>Wait. {CALL}"
    prompts = dictate(monkeypatch, lambda prompt: "It is." if "sunny" in prompt else first)
    ask = {"tools": [TOOL], "instructions": "Be brief."}
    events = await stream(client, **ask)
    response = events[-1].response
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    thought, message, call = response.output
    assert [e.item for e in events if e.type == "response.output_item.done"] == response.output
    assert (thought.content[0].text, response.output_text) == ("Ask.", "Wait.")
    pieces = [e.delta for e in events if e.type == "response.function_call_arguments.delta"]
    assert "".join(pieces) == call.arguments == '{"city": "Oslo"}' and len(pieces) > 4
    assert {item.status for item in response.output} == {"completed"}
    assert response.usage.output_tokens_details.reasoning_tokens == len(">Ask.</think>")

    whole = Response.model_validate((await client.responses.create(**ASK | ask)).to_dict())
    assert without_ids(whole) == without_ids(response)
    assert whole.usage.input_tokens - 16 <= whole.usage.input_tokens_details.cached_tokens

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
    history = [{"role": "user", "content": "Is it warm?"}, thought, message, call, result]
    async with client.responses.stream(**ASK | ask | {"input": history}) as second:
        assert (await second.get_final_response()).output_text == "It is."
    assert prompts[-1].startswith(f"{prompts[0]}Wait.\n<tool_call>\n{CALL[11:-12]}")


async def test_codex_s_namespaces_and_custom_tools(client, monkeypatch):
    calls = CALL.replace("weather", "mcp__sky__weather")
    calls += '<tool_call>{"name": "patch", "arguments": {"input": "+a\\n"}}</tool_call>'
    prompts = dictate(monkeypatch, lambda prompt: calls)
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: HUNK"}
    tools = [
        {"type": "namespace", "name": "mcp__sky__", "description": "Sky.", "tools": [TOOL]},
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "web_search"},
    ]
    ask = {"tools": tools, "store": False, "include": ["reasoning.encrypted_content"]}
    inner, custom = (await stream(client, **ask, prompt_cache_key="a"))[-1].response.output
    assert (inner.namespace, inner.name) == ("mcp__sky__", "weather")
    assert (custom.type, custom.input) == ("custom_tool_call", "+a\n")
    result = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Patched."}
    await stream(
        client, **ask, input=[inner, custom, result, {"role": "developer", "content": "So."}]
    )
    for text in ("start: HUNK", '"mcp__sky__weather", "arguments"', '"+a\\n"', "Patched.", "So."):
        assert text in prompts[-1]


async def test_a_call_that_is_cut_is_incomplete(client, monkeypatch):
    dictate(monkeypatch, lambda prompt: CALL)
    last = (await stream(client, tools=[TOOL], max_output_tokens=CALL.index("lo")))[-1]
    (call,) = last.response.output
    assert last.type == "response.incomplete"
    assert last.response.incomplete_details.reason == "max_output_tokens"
    assert (call.status, call.arguments) == ("incomplete", '{"city": "Os')


class Verdict(pydantic.BaseModel):
    is_warm: bool


async def test_structured_output_and_a_required_call(client):
    response = await client.responses.parse(**ASK, text_format=Verdict)
    assert isinstance(response.output_parsed, Verdict)
    Response.model_validate(response.to_dict(warnings=False))
    tool = TOOL | {"parameters": Verdict.model_json_schema(), "strict": True}
    choice = {"type": "function", "name": "weather"}
    (call,) = (await stream(client, tools=[tool], tool_choice=choice))[-1].response.output
    assert json.loads(call.arguments).keys() == {"is_warm"}


@pytest.mark.parametrize(
    "fields",
    [
        {"previous_response_id": "resp_1"},
        {"conversation": "conv_1"},
        {"background": True},
        {"input": [{"type": "item_reference", "id": "msg_1"}]},
    ],
    ids=str,
)
async def test_what_needs_stored_state_is_refused(client, fields):
    with pytest.raises(openai.BadRequestError, match="needs stored state") as raised:
        await client.responses.create(**ASK | fields)
    assert raised.value.param.startswith(*fields)


@pytest.mark.parametrize("length", [17_000, 300_000])
async def test_an_overflow_fails_a_stream_as_codex_expects(client, length):
    ask = ASK | {"input": "a" * length}
    *_, last = [event async for event in await client.responses.create(**ask, stream=True)]
    assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")
    with pytest.raises(openai.BadRequestError, match="maximum context length is 16384 tokens"):
        await client.responses.create(**ask)


async def test_an_abort_fails_the_stream(gateway, client):
    events = await client.responses.create(**ASK, stream=True, extra_body={"ignore_eos": True})
    await gateway.post("/abort_request", {"rid": (await anext(events)).response.id})
    *_, last = [EVENT.validate_python(event.to_dict()) async for event in events]
    assert last.type == "response.failed" and "aborted" in last.response.error.message
    await gateway.idle()
