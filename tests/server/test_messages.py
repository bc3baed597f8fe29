"""/v1/messages through Anthropic's client. Every event is validated against that client's types."""

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.dictation import dictate

EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
TOOL = {"name": "weather", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
USER = {"role": "user", "content": "Is it warm?"}
ASK = {"model": "tiny", "messages": [USER], "max_tokens": 200}


@pytest.fixture
async def gateway(servers):
    return await servers.cluster(api_key="key")


@pytest.fixture
async def client(gateway):
    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key="key") as client:
        yield client


async def test_a_streamed_tool_round_trip(client, monkeypatch):
    first = f"<think>Ask.</think>Wait. {CALL}"
    prompts = dictate(monkeypatch, lambda prompt: "It is." if "sunny" in prompt else first)
    shown = {"tools": [TOOL], "system": [{"type": "text", "text": "Be brief."}]}
    ask = ASK | shown | {"thinking": {"type": "adaptive"}}
    raw = await client.messages.create(**ask, stream=True)
    events = [EVENT.validate_python(event.to_dict()) async for event in raw]
    assert (events[0].type, events[-1].type) == ("message_start", "message_stop")
    assert sum(getattr(getattr(e, "delta", 0), "type", 0) == "input_json_delta" for e in events) > 4

    async with client.messages.stream(**ask) as stream:
        message = await stream.get_final_message()
    whole = Message.model_validate((await client.messages.create(**ask)).to_dict())
    for reply in (message, whole):
        thought, text, call = reply.content
        assert (thought.thinking, text.text, call.input) == ("Ask.", "Wait.", {"city": "Oslo"})
        assert (reply.stop_reason, reply.usage.output_tokens) == ("tool_use", len(first) + 1)
    counted = await client.messages.count_tokens(model="tiny", messages=[USER], **shown)
    assert counted.input_tokens == whole.usage.input_tokens + whole.usage.cache_read_input_tokens
    assert message.usage.input_tokens == whole.usage.input_tokens <= 16

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "sunny"}
    turns = [("assistant", whole.content), ("user", [result, {"type": "text", "text": "And?"}])]
    history = [USER, *({"role": role, "content": content} for role, content in turns)]
    answer = await client.beta.messages.create(**ask | {"messages": history}, betas=["unknown"])
    assert (answer.content[0].text, answer.stop_reason) == ("It is.", "end_turn")
    assert prompts[-1].startswith(f"{prompts[0]}Wait.\n<tool_call>\n{CALL[11:-12]}")
    assert prompts[-1].endswith("sunny</s><turn>user\nAnd?</s><turn>assistant\n")


async def test_stop_sequences_prefills_and_cut_calls(client, monkeypatch):
    prompts = dictate(monkeypatch, lambda prompt: f"One; {CALL}")
    begun = [USER, {"role": "assistant", "content": "Well,"}]
    stopped = await client.messages.create(**ASK | {"messages": begun}, stop_sequences=[";"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", ";")
    assert prompts[-1].endswith("assistant\nWell,")
    cut = await client.messages.create(**ASK | {"max_tokens": CALL.index("lo") + 5}, tools=[TOOL])
    assert (cut.stop_reason, cut.content[-1].input) == ("max_tokens", {"_raw": '{"city": "Os'})


class Verdict(pydantic.BaseModel):
    is_warm: bool


async def test_structured_output_and_a_required_call(client):
    parsed = await client.messages.parse(**ASK, output_format=Verdict)
    assert isinstance(parsed.parsed_output, Verdict)
    choice = {"type": "tool", "name": "weather"}
    (call,) = (await client.messages.create(**ASK, tools=[TOOL], tool_choice=choice)).content
    assert call.input == {"city": "Oslo"}
    chosen = await client.messages.create(**ASK, extra_body={"guided_choice": ["yes"]})
    assert chosen.content[0].text == "yes"


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    ("fields", "status", "kind", "words"),
    [
        ({"model": "other"}, 404, "not_found_error", "does not exist"),
        ({"messages": [USER | {"content": [IMAGE]}]}, 400, "invalid_request_error", "no images"),
        (
            {"messages": [USER | {"content": "a" * 17_000}]},
            400,
            "invalid_request_error",
            "too long",
        ),
        ({"extra_body": {"bad_words": ["a"]}}, 400, "invalid_request_error", "not supported"),
        ({}, 401, "authentication_error", "API key"),
    ],
    ids=["model", "image", "overflow", "unsupported", "key"],
)
async def test_errors_have_this_api_s_shape(client, fields, status, kind, words):
    client.api_key = "wrong" if status == 401 else "key"
    with pytest.raises(anthropic.APIStatusError, match=words) as raised:
        await client.messages.create(**ASK | fields, stream=True)
    error = raised.value
    assert (error.status_code, error.body["type"], error.body["error"]["type"]) == (
        status,
        "error",
        kind,
    )


async def test_an_abort_ends_the_stream_with_an_error(gateway, client):
    ask = ASK | {"max_tokens": 10_000, "extra_body": {"ignore_eos": True}}
    events = await client.messages.create(**ask, stream=True)
    await gateway.post("/abort_request", {"rid": (await anext(events)).message.id})
    with pytest.raises(anthropic.APIStatusError, match="aborted"):
        async for _ in events:
            pass
    await gateway.idle()
