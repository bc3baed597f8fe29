"""A large reply is built in small pieces, between which the event loop serves others."""

import asyncio
import json
import re

import msgspec
import pytest

from baton.model.tokenizer import Tokenizer
from tests.client import completion, token_prompt


class Spellings:
    """Counts the tokens that logprobs spell: in all, and the most in one turn of the event loop."""

    def __init__(self):
        self.total = self.most_in_a_turn = 0

    async def watch(self):
        while True:
            before = self.total
            await asyncio.sleep(0)
            self.most_in_a_turn = max(self.most_in_a_turn, self.total - before)


@pytest.fixture
async def spellings(monkeypatch):
    spellings, spell = Spellings(), Tokenizer.spell

    def count(tokenizer, id):
        spellings.total += 1
        return spell(tokenizer, id)

    monkeypatch.setattr(Tokenizer, "spell", count)
    watching = asyncio.create_task(spellings.watch())
    yield spellings
    watching.cancel()


async def choices_of(client, body):
    async with client.http.post("/v1/completions", json=body) as response:
        raw = await response.read()
    events = re.findall(rb"^data: ({.*)", raw, re.MULTILINE) if body["stream"] else [raw]
    choices = [choice for event in events for choice in json.loads(event)["choices"]]
    return sorted(choices, key=lambda choice: choice["index"])


@pytest.mark.parametrize("stream", [False, True])
async def test_a_prompts_logprobs_are_built_once_and_in_pieces(servers, spellings, stream):
    worker = await servers.worker("decode")
    prompts, n = [token_prompt(500, seed) for seed in range(2)], 8
    fields = {"echo": True, "logprobs": 20, "temperature": 0, "stream": stream}
    choices = await choices_of(worker, completion(prompts, 1, n=n, **fields))
    assert spellings.total <= 22 * 2 * (500 + n)
    assert spellings.most_in_a_turn < 8000
    for index, prompt in enumerate(prompts):
        (alone,) = await choices_of(worker, completion(prompt, 1, **fields))
        assert [len(array) for array in alone["logprobs"].values()] == [501] * 4
        for choice in choices[index * n : (index + 1) * n]:
            assert choice | {"index": 0} == alone


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
@pytest.mark.parametrize(("n", "max_tokens"), [(1, 700), (64, 20)])
async def test_a_whole_reply_is_sent_while_it_is_built(servers, monkeypatch, path, n, max_tokens):
    """One encoding of the whole would hold the GIL throughout, on whatever thread."""
    sizes, encode = [], msgspec.json.encode

    def measure(*arguments, **options):
        sizes.append(len(encoded := encode(*arguments, **options)))
        return encoded

    worker = await servers.worker("decode")
    body = completion([5], max_tokens, n=n, logprobs=20)
    if "chat" in path:
        body |= {
            "messages": [{"role": "user", "content": "\0"}],
            "logprobs": True,
            "top_logprobs": 20,
        }
    monkeypatch.setattr(msgspec.json, "encode", measure)
    whole = await worker.post(path, body)
    assert max(sizes) < 64 << 10 < sum(sizes) / 4
    streamed = await worker.stream(body, path).finished()
    for choice in whole["choices"]:
        parts = [
            c["logprobs"]
            for c in streamed.choices
            if c["index"] == choice["index"] and c.get("logprobs")
        ]
        for name, array in choice["logprobs"].items():
            assert array == [element for part in parts for element in part[name]]
