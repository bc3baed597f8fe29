"""Two prefill and two decode workers under load, one of them killed or frozen every 20 seconds.

    python -m benchmarks.soak [--minutes 10]

The workers size their own memory. Every output must equal the undisturbed one, and every restarted
worker must have the KV pool that it first had. One worker of each role is spared, so that a leak
has the whole run in which to show. Exits with 1 if a promise is broken.
"""

import argparse
import asyncio
import random
import signal
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from itertools import cycle, product
from pathlib import Path
from statistics import median

import psutil

from benchmarks.reaction_times import harm
from tests.client import Client, completion, eventually, token_prompt
from tests.commands import serve
from tests.tiny import write_checkpoint

NUM_CLIENTS = 12
NUM_TOKENS = 400
FAULT_INTERVAL_S = 20
FLUSH_INTERVAL_S = 1
RESTART_S = 300  # This only turns a hang into a failure.
FAULTS = list(product([signal.SIGKILL, signal.SIGSTOP], ["decode-0", "prefill-0"]))
MAX_GROWTH = {"MiB": 16, "descriptors": 4}


class Usage:
    """The memory and the descriptors of some processes, over time."""

    def __init__(self, processes: dict[str, psutil.Process]) -> None:
        self._processes = processes
        self._samples: dict[tuple[str, str], list[float]] = defaultdict(list)

    def sample(self) -> None:
        for name, process in self._processes.items():
            self._samples[name, "MiB"].append(process.memory_info().rss / 2**20)
            self._samples[name, "descriptors"].append(process.num_fds())

    def report(self) -> list[str]:
        """Prints the figures, and returns a sentence for each one that has grown."""
        problems = []
        for (name, unit), samples in self._samples.items():
            third = max(1, len(samples) // 3)
            early, late = max(samples[: third + 1]), max(samples[-third:])
            print(f"{name}: at most {early:.0f} {unit} in the first third, {late:.0f} in the last")
            if late - early > MAX_GROWTH[unit]:
                problems.append(f"{name} grew by {late - early:.0f} {unit}")
        return problems


class Soak:
    def __init__(self, gateway: Client, spared: dict[str, psutil.Process]) -> None:
        self.problems: list[str] = []
        self.num_requests = self.num_resumes = self.num_handoffs = 0
        self.times: dict[str, list[float]] = defaultdict(list)
        self._first: dict[str, dict] = {}  # each worker's state before the faults
        self._restarted: dict[int, dict] = {}  # by pid
        self._gateway = gateway
        self._usage = Usage(spared)
        self._random = random.Random(0)

    async def run(self, minutes: float) -> None:
        self._first = await self._gateway.workers()
        prompts = [token_prompt(length, i) for i, length in enumerate([20, 300, 1500] * 16)]
        bodies = [completion(prompt, NUM_TOKENS, logprobs=0) for prompt in prompts]
        expected = [(await s.finished()).choices for s in list(map(self._gateway.stream, bodies))]
        if any(len(choices) != NUM_TOKENS for choices in expected):
            self.problems.append("an undisturbed request failed")
        cases, end = list(zip(bodies, expected, strict=True)), time.monotonic() + 60 * minutes
        clients = [self._ask_until(end, cases) for _ in range(NUM_CLIENTS)]
        await asyncio.gather(self._disturb_until(end), self._flush_until(end), *clients)
        for _, victim in FAULTS:
            await eventually(partial(self._find_if_up, victim), RESTART_S)
        self.num_handoffs = (await self._gateway.idle())["decode-1"]["handoffs"]["completed"]
        self.num_resumes = (await self._gateway.state())["gateway"]["resumes"]
        if not (self.num_resumes and self.num_handoffs):
            self.problems.append("the load was too light for the faults to touch it")

    async def _ask_until(self, end: float, cases: list[tuple[dict, list]]) -> None:
        while time.monotonic() < end:
            body, expected = self._random.choice(cases)
            stream = await self._gateway.stream(body).finished()
            self.num_requests += 1
            if stream.choices != expected:
                self.problems.append(f"an output differs, and ends with {stream.events[-1]}")

    async def _flush_until(self, end: float) -> None:
        """A default pool would cache every prompt, and the prefill workers would have no work."""
        while time.monotonic() < end:
            await self._gateway.call("POST", "/flush_cache")  # A harmed worker may not answer.
            await asyncio.sleep(FLUSH_INTERVAL_S)

    async def _disturb_until(self, end: float) -> None:
        due = time.monotonic() + 1  # The clients start first.
        await asyncio.sleep(1)
        for signum, victim in cycle(FAULTS):
            self._usage.sample()
            if time.monotonic() >= end:
                return
            worker = await eventually(partial(self._find_if_up, victim), RESTART_S)
            noticed_s = await harm(self._gateway, worker, signum)
            self.times[f"{signum.name} noticed"].append(noticed_s)
            due += FAULT_INTERVAL_S
            await asyncio.sleep(due - time.monotonic())

    async def _find_if_up(self, id: str) -> dict | None:
        await asyncio.sleep(0.1)
        worker = (await self._gateway.workers())[id]
        if not worker["healthy"]:
            return None
        if worker["pid"] != self._first[id]["pid"]:
            self._restarted[worker["pid"]] = worker
        return worker

    def report(self) -> None:
        print(f"{self.num_requests} requests, {self.num_resumes} resumed")
        print(f"{self.num_handoffs} handoffs to the spared decode worker")
        print(f"{len(self._restarted)} restarted workers had their pools checked")
        for worker in self._restarted.values():
            first, now = (w["blocks"]["total"] for w in (self._first[worker["id"]], worker))
            if now != first:
                self.problems.append(f"{worker['id']} came back with {now} blocks, not {first}")
        for name, times in self.times.items():
            print(
                f"{name}: {len(times)} times, median {median(times):.3f} s, most {max(times):.3f} s"
            )
        self.problems += self._usage.report()
        print(*self.problems or ["No error, no changed output, and nothing held."], sep="\n")


async def soak(model: Path, minutes: float) -> list[str]:
    flags = ["--num-prefill", 2, "--num-decode", 2, "--device", "cpu"]
    async with serve(model, *flags) as (command, gateway):
        workers = await gateway.workers()
        spared = {id: psutil.Process(workers[id]["pid"]) for id in ("prefill-1", "decode-1")}
        run = Soak(gateway, spared | {"gateway": command.process})
        await run.run(minutes)
    run.report()
    return run.problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    minutes = parser.parse_args().minutes
    with tempfile.TemporaryDirectory() as folder:
        model = write_checkpoint(Path(folder), max_position_embeddings=8192)
        sys.exit(bool(asyncio.run(soak(model, minutes))))


if __name__ == "__main__":
    main()
