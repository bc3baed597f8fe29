"""Drafts change no token and no logprob."""

import asyncio
import json

import pytest

from baton.core.engine import batching
from baton.errors import SetupError
from tests.client import completion, token_prompt
from tests.tiny import MODEL_TYPES, REAL_MODEL, write_checkpoint

PROMPT = token_prompt(12) * 4
FEW_TOKENS = {str(id): 30 for id in (50, 51, 52)}  # so that the output repeats itself
REQUESTS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9, "logprobs": 2},
    {"logit_bias": FEW_TOKENS, "logprobs": 1},
    {"logit_bias": {"50": 33, "51": 30}, "presence_penalty": 1, "logprobs": 0},
    {"logit_bias": FEW_TOKENS, "frequency_penalty": 0.3, "repetition_penalty": 1.02, "min_p": 0.01},
    {"logit_bias": FEW_TOKENS, "stop_token_ids": [52], "min_tokens": 17},
    {"structured_outputs": {"regex": "(abcd){3}x(abc[de]){4}y"}, "ignore_eos": False},
    {"echo": True, "logprobs": 1},
]


@pytest.fixture(autouse=True)
def never_back_off(monkeypatch):
    """How many drafts run would otherwise depend on how long the steps took."""
    monkeypatch.setattr(batching, "_LEAST_DRAFT_ODDS", 0)
    monkeypatch.setattr(batching, "_SURE_DRAFT_ODDS", 0)


async def ask_all(client):
    return await asyncio.gather(*(client.generate(PROMPT, 48, **fields) for fields in REQUESTS))


@pytest.mark.parametrize("drafter", ["n-grams", "itself", "another"])
async def test_drafts_change_nothing(servers, tiny_model, tmp_path, drafter):
    expected = await ask_all(await servers.worker("decode"))
    settings = {"speculative_tokens": 3}
    if drafter == "itself":
        settings["speculative_model"] = str(tiny_model)
    if drafter == "another":
        settings["speculative_model"] = str(write_checkpoint(tmp_path, "qwen3", vocab_size=272))

    gateway = await servers.cluster(**settings)
    assert await ask_all(gateway) == expected, "after a handoff"
    drafts = (await gateway.idle())["decode-1"]["drafts"]
    assert drafts["run"] > drafts["accepted"]
    assert drafts["accepted"] > 20 or drafter == "another"

    cramped = await servers.worker("decode", block_size=3, num_kv_blocks=50, **settings)
    assert await ask_all(cramped) == expected, "with preemptions"
    state = (await cramped.idle())["decode-2"]
    assert state["preemptions"] > 0
    assert state["drafts"]["run"] > 0


def streamed_logprobs(stream):
    """With drafts, one event may bring several tokens."""
    parts = (choice["logprobs"] for choice in stream.choices if choice["logprobs"])
    return [logprob for part in parts for logprob in part["token_logprobs"]]


@pytest.mark.parametrize("family", MODEL_TYPES)
async def test_each_family_keeps_its_bits_when_it_resumes_on_a_worker_that_drafts(
    servers, tmp_path, family
):
    model = str(write_checkpoint(tmp_path, family))
    first = await servers.worker("decode", model=model)
    second = await servers.worker("decode", model=model, speculative_model=model)
    gateway = await servers.gateway(first, model=model, shutdown_timeout=0.001)
    # The drafter knows nothing of the penalty, so some of its drafts miss.
    body = completion(PROMPT, 150, logprobs=1, frequency_penalty=0.5)
    expected = await first.stream(body).finished()
    stream = await gateway.stream(body).started()
    await first.post("/pause_generation", {"mode": "in_place"})
    await gateway.post("/workers", {"url": second.url})
    await gateway.call("DELETE", "/workers/decode-0")
    assert (await stream.finished()).token_ids == expected.token_ids
    assert streamed_logprobs(stream) == streamed_logprobs(expected)
    assert (await gateway.state())["gateway"]["resumes"] == 1
    drafts = (await second.idle())["decode-1"]["drafts"]
    assert drafts["run"] > drafts["accepted"] > 0


async def test_a_model_that_drafts_for_itself_never_misses_even_when_sampling(servers, tiny_model):
    client = await servers.worker("decode", speculative_model=str(tiny_model))
    await client.generate(token_prompt(150), 60, temperature=1.0)
    drafts = (await client.idle())["decode-0"]["drafts"]
    assert drafts["run"] == drafts["accepted"] > 20


async def test_a_stop_string_inside_accepted_drafts_cuts_the_text(servers):
    text = "one two three four five six seven eight. " * 3 + "one two"
    fields = {"temperature": 0, "stop": " seven"}
    client = await servers.worker("decode", model=REAL_MODEL, speculative_tokens=8)
    choice = await client.generate(text, 30, **fields)
    assert (choice["text"], choice["finish_reason"]) == (" three four five six", "stop")
    assert (await client.idle())["decode-0"]["drafts"]["accepted"] >= 4


async def test_a_draft_model_with_another_vocabulary_is_refused(servers, tmp_path):
    file = write_checkpoint(tmp_path) / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(SetupError, match="vocabularies differ"):
        await servers.worker("decode", speculative_model=str(tmp_path))
