"""Plays a workload against a server."""

import asyncio
import time

from baton.bench.client import Client, Json
from baton.bench.results import Sample
from baton.bench.traces import Shape
from baton.bench.workloads import Lane, Request, Workload


class Load:
    """`samples` grows as requests end, so it shows progress and outlasts a cancellation."""

    def __init__(self, client: Client, fields: Json, vocab_size: int, salt: str) -> None:
        self.samples: list[Sample] = []
        self.num_sent = 0
        self._client = client
        self._fields = fields
        self._vocabulary = range(vocab_size // 30, vocab_size)  # Special tokens have the low ids.
        self._salt = salt
        self._start = time.perf_counter()

    @property
    def elapsed_s(self) -> float:
        return time.perf_counter() - self._start

    async def play(self, workload: Workload) -> None:
        self._start = time.perf_counter()
        async with asyncio.TaskGroup() as tasks:
            for index, lane in enumerate(workload.lanes):
                tasks.create_task(self._play_lane(lane, index, tasks))

    async def _play_lane(self, lane: Lane, lane_index: int, tasks: asyncio.TaskGroup) -> None:
        clients = asyncio.Semaphore(lane.num_clients or len(lane.requests))
        has_schedule = lane.requests[0].at_s != lane.requests[-1].at_s

        async def send(request: Request, body: Json) -> None:
            sent_s = self.elapsed_s
            sample = Sample(
                sent_s=round(sent_s, 6),
                late_s=round(max(0, sent_s - request.at_s), 6) if has_schedule else 0.0,
                is_measured=lane.is_measured,
                max_tokens=request.output_len,
                prompt_tokens=request.prompt.length if isinstance(request.prompt, Shape) else None,
            )
            self.num_sent += 1
            await self._client.send(body, sample)
            if body.get("ignore_eos") and not sample.error and sample.has_usage:
                sample.ended_early = sample.output_tokens < request.output_len
            self.samples.append(sample)
            clients.release()

        for index, request in enumerate(lane.requests):
            body = self._body(request, f"{lane_index} {index}")
            # Even with no time to wait, this lets streams be read between two long prompts.
            await asyncio.sleep(max(0, request.at_s - self.elapsed_s))
            await clients.acquire()
            tasks.create_task(send(request, body))

    def _body(self, request: Request, name: str) -> Json:
        prompt = request.prompt
        body: Json = {
            "max_tokens": request.output_len,
            "ignore_eos": request.ignore_eos or None,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if isinstance(prompt, Shape):
            body["prompt"] = prompt.tokens(self._vocabulary, self._salt, name)
        else:
            body["prompt" if isinstance(prompt, str) else "messages"] = prompt
        return {name: value for name, value in (body | self._fields).items() if value is not None}
