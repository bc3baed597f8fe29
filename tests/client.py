"""A small client for a running gateway or worker."""

import asyncio
import json
import random
import time
from dataclasses import dataclass, field

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from tests.vocabulary import VOCAB_SIZE


def token_prompt(length, seed=0):
    return random.Random(seed).choices(range(3, VOCAB_SIZE), k=length)


def completion(prompt, max_tokens=8, **fields):
    """A body whose output depends on nothing but the model."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "seed": 1, "ignore_eos": True}
    return body | {"return_token_ids": True} | fields


async def eventually(probe, within_s=60):
    """The first true value of an async function. The limit only turns a hang into a failure."""
    give_up_at = time.monotonic() + within_s
    while not (value := await probe()):
        assert time.monotonic() < give_up_at, f"{probe} did not come true in {within_s} s"
        await asyncio.sleep(0.01)
    return value


@dataclass
class Streamed:
    """A stream that is read in the background."""

    status: int | None = None
    events: list = field(default_factory=list)
    task: asyncio.Task = None

    @property
    def choices(self):
        return [choice for event in self.events for choice in event.get("choices", [])]

    @property
    def token_ids(self):
        return [id for choice in self.choices for id in choice.get("token_ids", [])]

    @property
    def ending(self):
        """A finish reason, or an error's code."""
        if "error" in self.events[-1]:
            return self.events[-1]["error"]["code"]
        return self.choices[-1]["finish_reason"]

    async def started(self, within_s=60):
        async def has_begun():
            return self.events or self.task.done()

        await eventually(has_begun, within_s)
        return self

    async def finished(self):
        await self.task
        return self

    async def leave(self):
        self.task.cancel()
        await asyncio.wait([self.task])


class Client:
    def __init__(self, url, key=None):
        self.url = url
        self.http = aiohttp.ClientSession(
            url,
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None),
            headers={"Authorization": f"Bearer {key}"} if key else {},
        )

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exception):
        await self.http.close()

    async def call(self, method, path, body=None, **options):
        async with self.http.request(method, path, json=body, **options) as response:
            # sglang-router drops the content type of a reply with logprobs.
            return response.status, await response.json(content_type=None)

    async def post(self, path, body=None, **options):
        status, answer = await self.call("POST", path, body, **options)
        assert status == 200, answer
        return answer

    async def generate(self, *arguments, **fields):
        """The first choice of a whole completion."""
        return (await self.post("/v1/completions", completion(*arguments, **fields)))["choices"][0]

    def stream(self, body, path="/v1/completions", **options):
        async def read():
            async with self.http.post(path, json=body | {"stream": True}, **options) as response:
                streamed.status = response.status
                if response.status != 200:
                    streamed.events.append(await response.json())
                    return
                async for line in response.content:
                    if line == b"data: [DONE]\n":
                        return
                    if line.strip() and not line.startswith((b":", b"id: ")):
                        streamed.events.append(json.loads(line.removeprefix(b"data: ")))
                raise AssertionError("the stream ended without [DONE]")

        streamed = Streamed()
        streamed.task = asyncio.create_task(read())
        return streamed

    async def metrics(self):
        """A function that sums the samples with a name and some labels."""
        async with self.http.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        samples = [sample for family in families for sample in family.samples]

        def total(name, **labels):
            found = [s for s in samples if s.name == name and labels.items() <= s.labels.items()]
            assert found, f"there is no {name} with {labels}"
            return sum(sample.value for sample in found)

        return total

    async def state(self, detail=False):
        status, state = await self.call("GET", "/state" + "?detail=1" * detail)
        assert status == 200, state
        assert not state["gateway"]["violations"]
        for worker in state["workers"]:
            assert not worker.get("violations"), worker
        return state

    async def workers(self, detail=False):
        return {worker["id"]: worker for worker in (await self.state(detail))["workers"]}

    async def until(self, condition, detail=False):
        """The workers by id, once all are healthy and the condition holds."""

        async def probe():
            workers = await self.workers(detail)
            return all(w["healthy"] for w in workers.values()) and condition(workers) and workers

        return await eventually(probe)

    async def idle(self):
        """The workers, once nothing is held anywhere."""
        return await self.until(lambda workers: not any(map(holds_something, workers.values())))

    async def is_healthy(self):
        try:
            return (await self.call("GET", "/health"))[0] == 200
        except aiohttp.ClientConnectionError:
            return False


def holds_something(worker):
    blocks = worker["blocks"]
    assert blocks["free"] + blocks["cached"] + blocks["held"] == blocks["total"]
    slots = worker["seats"]["held"] + worker["adapter_slots"]["held"]
    return blocks["held"] or slots or any(worker["requests"].values())
