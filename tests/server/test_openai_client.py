import json
import shutil
from typing import Literal

import openai
import pydantic
import pytest

from tests.client import completion, token_prompt
from tests.dictation import dictate

MESSAGES = [{"role": "user", "content": "Who carries the baton on the last leg?"}]


@pytest.fixture
async def gateway(servers):
    return await servers.cluster()


@pytest.fixture
async def client(gateway):
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="none") as client:
        yield client


async def test_streamed_and_whole_chats_agree_and_leave_nothing_held(gateway, client):
    ask = {"model": "tiny", "messages": MESSAGES, "seed": 3, "max_tokens": 40}
    ask |= {"logprobs": True, "top_logprobs": 2, "extra_body": {"ignore_eos": True}}
    whole = await client.chat.completions.create(**ask)
    stream = await client.chat.completions.create(
        **ask, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = [chunk async for chunk in stream]
    (choice,), deltas = whole.choices, [chunk.choices[0] for chunk in chunks]
    assert deltas[0].delta.role == choice.message.role == "assistant"
    assert "".join(delta.delta.content for delta in deltas) == choice.message.content != ""
    assert [e for d in deltas[1:] for e in d.logprobs.content] == choice.logprobs.content
    assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [2] * 40
    assert [d.finish_reason for d in deltas] == [None] * 40 + ["length"]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (57, 40)
    assert whole.usage.prompt_tokens_details.cached_tokens == 0
    assert (last.usage.total_tokens, last.usage.prompt_tokens_details.cached_tokens) == (97, 48)
    for worker in (await gateway.idle()).values():
        assert (worker["handoffs"]["completed"], worker["handoffs"]["open"]) == (1, 0)
        assert worker["kernels"].startswith("cpu-")


class Runner(pydantic.BaseModel):
    name: Literal["Ada", "Bo"]
    leg: int = pydantic.Field(ge=1, le=4)


class Team(pydantic.BaseModel):
    runners: list[Runner] = pydantic.Field(min_length=2, max_length=3)
    won: bool | None


TOOLS = [openai.pydantic_function_tool(Runner), openai.pydantic_function_tool(Team)]


async def test_parse_gives_a_pydantic_model(client):
    answer = await client.chat.completions.parse(
        model="tiny", messages=MESSAGES, response_format=Team, n=3, seed=1
    )
    assert [type(choice.message.parsed) for choice in answer.choices] == [Team] * 3
    assert {choice.finish_reason for choice in answer.choices} == {"stop"}


async def test_a_tool_round_trip(gateway, client):
    ask = {"model": "tiny", "tools": TOOLS, "seed": 1}
    named = {"type": "function", "function": {"name": "Runner"}}
    (choice,) = (
        await client.chat.completions.parse(**ask, messages=MESSAGES, tool_choice=named)
    ).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert isinstance(call.function.parsed_arguments, Runner)

    result = {"role": "tool", "tool_call_id": call.id, "content": "She ran 9.9 s."}
    history = [*MESSAGES, choice.message.model_dump(), result]
    answer = await client.chat.completions.create(**ask, messages=history, max_tokens=4)
    tokens = (await gateway.post("/tokenize", {"messages": history, "tools": TOOLS}))["tokens"]
    prompt = (await gateway.post("/detokenize", {"tokens": tokens}))["prompt"]
    assert answer.usage.prompt_tokens == len(tokens)
    assert prompt.index(call.function.arguments) < prompt.index(result["content"])


@pytest.mark.parametrize("parallel", [False, True])
async def test_required_calls_stream_as_they_come_whole(client, parallel):
    ask = {"model": "tiny", "messages": MESSAGES, "tools": TOOLS[:1], "tool_choice": "required"}
    ask |= {"n": 4, "seed": 1, "parallel_tool_calls": parallel}
    whole = await client.chat.completions.parse(**ask)
    async with client.chat.completions.stream(**ask) as stream:
        streamed = await stream.get_final_completion()

    def calls(answer):
        return [[c.function.parsed_arguments for c in x.message.tool_calls] for x in answer.choices]

    assert calls(streamed) == calls(whole)
    assert {type(call) for some in calls(whole) for call in some} == {Runner}
    assert (max(map(len, calls(whole))) > 1) == parallel


async def test_the_models_own_thought_and_call_reach_the_client(client, monkeypatch):
    text = '<think>Ask.</think>Wait. <tool_call>{"name": "Runner", "arguments": {"name": "A\\k"}}'
    dictate(monkeypatch, lambda prompt: text + "</tool_call>")
    ask = {"model": "tiny", "messages": MESSAGES, "tools": TOOLS}
    (whole,) = (await client.chat.completions.create(**ask)).choices
    chunks = [c.choices[0] async for c in await client.chat.completions.create(**ask, stream=True)]
    for parts in ([whole.message], [chunk.delta for chunk in chunks]):
        assert "".join(getattr(part, "reasoning_content", "") for part in parts) == "Ask."
        assert "".join(part.content or "" for part in parts) == "Wait."
        (call,) = [call.function for part in parts for call in part.tool_calls or []]
        assert (call.name, json.loads(call.arguments)) == ("Runner", {"name": "A\\k"})
    assert whole.finish_reason == chunks[-1].finish_reason == "tool_calls"


async def test_three_streamed_choices_share_one_prefill(gateway, client):
    ask = {"model": "tiny", "messages": MESSAGES, "seed": 3, "max_tokens": 20}
    ask["extra_body"] = {"ignore_eos": True}
    options = {"n": 3, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = [c async for c in await client.chat.completions.create(**ask, **options)]
    texts, endings = [""] * 3, []
    for (choice,) in (chunk.choices for chunk in chunks):
        texts[choice.index] += choice.delta.content
        endings += [(choice.index, choice.finish_reason)] * bool(choice.finish_reason)
    assert sorted(endings) == [(index, "length") for index in range(3)]
    assert len(set(texts)) == 3
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (57, 60)
    assert last.usage.prompt_tokens_details.cached_tokens == 0
    for worker in (await gateway.idle()).values():
        assert (worker["handoffs"]["completed"], worker["handoffs"]["cancelled"]) == (1, 0)
    whole = await client.chat.completions.create(**ask, n=3)
    assert [choice.message.content for choice in whole.choices] == texts


async def test_text_and_token_prompts_give_the_same_completion(client):
    ask = {"model": "tiny", "temperature": 0, "logprobs": 1}
    text = await client.completions.create(prompt="AB", **ask)
    tokens = await client.completions.create(prompt=[0, 35, 36], **ask)
    assert text.choices == tokens.choices
    assert text.usage.completion_tokens == len(text.choices[0].logprobs.tokens) == 16


async def test_models_lists_the_served_name_and_another_name_is_not_found(client):
    assert [(m.id, m.max_model_len) async for m in client.models.list()] == [("tiny", 16384)]
    with pytest.raises(openai.NotFoundError, match="this server has 'tiny'"):
        await client.completions.create(model="other", prompt="A")


async def test_a_stop_string_ends_the_text_and_the_request(gateway):
    full = (await gateway.generate(token_prompt(30), 60))["text"]
    stop = full[20:23]
    body = completion(token_prompt(30), 10_000, stop=["never", stop])
    whole = await gateway.post("/v1/completions", body)
    streamed = await gateway.stream(body).finished()
    assert whole["choices"][0]["text"] == full[: full.index(stop)]
    assert "".join(choice["text"] for choice in streamed.choices) == whole["choices"][0]["text"]
    assert whole["choices"][0]["finish_reason"] == streamed.ending == "stop"
    assert whole["usage"]["completion_tokens"] == len(streamed.token_ids) < 60
    assert (await gateway.idle())["decode-0"]["steps"] < 5000


async def test_a_stop_string_as_the_first_token_gives_no_text(gateway):
    first = (await gateway.generate(token_prompt(30), 1))["text"]
    choice = await gateway.generate(token_prompt(30), 1, stop=first)
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")


async def test_zero_tokens_are_zero_tokens(gateway):
    answer = await gateway.post("/v1/completions", completion([5, 6], 0))
    assert answer["usage"]["completion_tokens"] == 0
    assert answer["choices"][0]["finish_reason"] == "length"


async def test_generation_config_gives_the_eos_ids_and_the_sampling_defaults(
    servers, tiny_model, tmp_path
):
    greedy = await (await servers.worker("decode")).generate([5, 6], 30, temperature=0)
    ids = greedy["token_ids"]
    model = shutil.copytree(tiny_model, tmp_path / "model")
    defaults = {"eos_token_id": [1, ids[3]], "temperature": 0}
    (model / "generation_config.json").write_text(json.dumps(defaults))
    client = await servers.worker("decode", model=str(model))
    stopped = await client.generate([5, 6], 30, ignore_eos=False)
    assert (stopped["token_ids"], stopped["finish_reason"]) == (
        ids[: ids.index(ids[3]) + 1],
        "stop",
    )
    assert (await client.generate([5, 6], 30))["token_ids"] == ids


async def test_a_chat_without_max_tokens_fills_the_context(servers):
    gateway = await servers.cluster(prefill={"max_model_len": 100})
    answer = await gateway.post("/v1/chat/completions", {"messages": MESSAGES, "ignore_eos": True})
    assert answer["usage"]["total_tokens"] == 100


@pytest.mark.parametrize("stream", [False, True])
async def test_what_can_never_fit_is_a_400_that_gives_the_numbers(servers, stream):
    gateway = await servers.cluster(prefill={"max_model_len": 9217})
    body = completion(token_prompt(9300), 64, stream=stream)
    assert await gateway.call("POST", "/v1/completions", body) == (
        400,
        {
            "error": {
                "message": "This model's maximum context length is 9217 tokens, so the prompt is "
                "too long. The prompt (9,300 tokens) plus max_tokens (64) exceeds max_model_len "
                "(9,217).",
                "type": "invalid_request_error",
                "param": None,
                "code": "context_length_exceeded",
            }
        },
    )


async def test_a_worker_serves_the_api_itself_and_hands_off_to_the_peers_it_was_given(servers):
    prefill = await servers.worker("prefill")
    decode = await servers.worker("decode", prefill=[prefill])
    expected = await prefill.generate(token_prompt(40))
    assert await decode.generate(token_prompt(40)) == expected
    assert (await decode.idle())["decode-0"]["handoffs"]["completed"] == 1
