"""Two prefill and two decode workers under load, one of them killed or frozen every 20 seconds.

    python -m benchmarks.soak [--minutes 10]

Every output must equal the undisturbed one. This also measures how soon a loss is noticed, and how
long an abort takes. Exits with 1 if a promise is broken.
"""

import argparse
import asyncio
import os
import random
import signal
import sys
import tempfile
import time
from collections import defaultdict
from itertools import count, cycle
from pathlib import Path
from statistics import median

import psutil

from tests.client import Client, completion, eventually, token_prompt
from tests.commands import serve
from tests.tiny import write_checkpoint

NUM_CLIENTS = 12
FAULT_INTERVAL_S = 20
PEER_TIMEOUT_S = 5
POLL_SLACK_S = 0.1  # We learn what the gateway knows by asking it.
BOUNDS_S = {
    "kill noticed": 1,
    "freeze noticed": PEER_TIMEOUT_S + POLL_SLACK_S,
    "abort answered": 0.1,
}
MAX_GROWTH = {"MiB": 16, "descriptors": 4}


class Soak:
    def __init__(self, gateway: Client, gateway_pid: int) -> None:
        self.problems: list[str] = []
        self.num_requests = 0
        self.times: dict[str, list[float]] = defaultdict(list)
        self.usage: dict[tuple[str, str], list[float]] = defaultdict(list)
        self._gateway = gateway
        self._gateway_pid = gateway_pid
        self._random = random.Random(0)

    async def run(self, minutes: float) -> None:
        bodies = [
            completion(token_prompt(self._random.choice([20, 300, 1500]), i), 400, logprobs=0)
            for i in range(48)
        ]
        expected = [(await self._gateway.stream(body).finished()).choices for body in bodies]
        cases, end = list(zip(bodies, expected, strict=True)), time.monotonic() + 60 * minutes
        clients = [self._ask_until(end, cases) for _ in range(NUM_CLIENTS)]
        await asyncio.gather(self._disturb_until(end), *clients)
        await self._gateway.idle()

    async def _ask_until(self, end: float, cases: list[tuple[dict, list]]) -> None:
        while time.monotonic() < end:
            body, expected = self._random.choice(cases)
            stream = await self._gateway.stream(body).finished()
            self.num_requests += 1
            if stream.choices != expected:
                self.problems.append(f"an output differs, and ends with {stream.events[-1]}")

    async def _disturb_until(self, end: float) -> None:
        victims = cycle(["decode-0", "prefill-0", "decode-1", "prefill-1"])
        for index in count():
            if (began := time.monotonic()) + FAULT_INTERVAL_S > end:
                return
            workers = await self._gateway.until(bool)
            self._sample(
                {id: w["pid"] for id, w in workers.items()} | {"gateway": self._gateway_pid}
            )
            await self._abort(f"doomed-{index}")
            await self._harm(workers[next(victims)], freeze=(index + index // 4) % 2 == 1)
            await asyncio.sleep(began + FAULT_INTERVAL_S - time.monotonic())

    async def _harm(self, victim: dict, *, freeze: bool) -> None:
        async def is_noticed() -> bool:
            _, listed = await self._gateway.call("GET", "/workers")
            return any(w["id"] == victim["id"] and not w["healthy"] for w in listed["workers"])

        began = time.monotonic()
        os.kill(victim["pid"], signal.SIGSTOP if freeze else signal.SIGKILL)
        await eventually(is_noticed)
        self.times["freeze noticed" if freeze else "kill noticed"].append(time.monotonic() - began)

    async def _abort(self, id: str) -> None:
        stream = self._gateway.stream(completion([5], 4000), headers={"X-Request-Id": id})
        await stream.started()
        began = time.monotonic()
        await self._gateway.post("/abort_request", {"rid": id})
        self.times["abort answered"].append(time.monotonic() - began)
        if (await stream.finished()).ending != "abort":
            self.problems.append(f"an aborted stream ended with {stream.ending}")

    def _sample(self, pids: dict[str, int]) -> None:
        for name, pid in pids.items():
            process = psutil.Process(pid)
            self.usage[name, "MiB"].append(process.memory_info().rss / 2**20)
            self.usage[name, "descriptors"].append(process.num_fds())

    def report(self) -> None:
        print(f"{self.num_requests} requests")
        for name, times in self.times.items():
            print(
                f"{name}: {len(times)} times, median {median(times):.3f} s, most {max(times):.3f} s"
            )
            if max(times) > BOUNDS_S[name]:
                self.problems.append(f"{name} after more than {BOUNDS_S[name]} s")
        for (name, unit), samples in self.usage.items():
            third = max(1, len(samples) // 3)
            early, late = max(samples[: third + 1]), max(samples[-third:])
            print(f"{name}: at most {early:.0f} {unit} in the first third, {late:.0f} in the last")
            if late - early > MAX_GROWTH[unit]:
                self.problems.append(f"{name} grew by {late - early:.0f} {unit}")
        print(*self.problems or ["No error, no changed output, and nothing held."], sep="\n")


async def soak(model: Path, minutes: float) -> list[str]:
    flags = ["--num-prefill", 2, "--num-decode", 2, "--device", "cpu", "--num-kv-blocks", 1024]
    async with serve(model, *flags, "--peer-timeout", PEER_TIMEOUT_S) as (command, gateway):
        run = Soak(gateway, command.process.pid)
        await run.run(minutes)
        print(f"{(await gateway.state())['gateway']['resumes']} streams were resumed")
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
