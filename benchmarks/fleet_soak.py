"""Two gateways and four workers as separate processes, while they are killed and weights roll.

    python -m benchmarks.fleet_soak [--minutes 10]

Every 20 seconds a gateway or a worker is killed, and is started again as Kubernetes would. The
weights roll twice. Clients reconnect to either gateway with Last-Event-ID, and each reply must
equal the undisturbed one for the version that it names. One gateway and one worker of each role are
never killed, so that a leak has time to show. Exits with 1 if a promise is broken.
"""

import argparse
import asyncio
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress
from itertools import cycle
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp

from benchmarks.soak import FAULT_INTERVAL_S, RESTART_S, Usage
from tests.client import Client, completion, eventually, token_prompt
from tests.commands import Command, serve
from tests.events import Event, fetch_events, read_events
from tests.tiny import write_checkpoint

NUM_CLIENTS = 8
PATH = "/v1/completions"
WORKERS = ("prefill-0", "prefill-1", "decode-0", "decode-1")
VICTIMS = ("gateway-0", "decode-0", "gateway-0", "prefill-0")
SPARED = ("gateway-1", "prefill-1", "decode-1")
FLAGS = ("--device", "cpu", "--threads", 1, "--kv-cache-memory", "16MiB")
BODIES = [
    completion(token_prompt(length, index), 300, logprobs=0, stream=True)
    for index, length in enumerate([20, 300, 1500] * 8)
]


def choices_of(events: list[Event]) -> list:
    return [choice for event in events for choice in event.data["choices"]]


async def record(model: Path) -> tuple[str, list[list]]:
    """The version's name, and its undisturbed reply to each body."""
    async with serve(model, *FLAGS, "--num-prefill", 0) as (_, client):
        replies = await asyncio.gather(*(fetch_events(client, PATH, body) for body in BODIES))
    return replies[0][1][0].data["system_fingerprint"], [choices_of(own) for _, own in replies]


class Cluster:
    """The clients see only the gateways in `ready`, as they would behind a load balancer."""

    def __init__(self, stack: AsyncExitStack, model: Path) -> None:
        self.commands: dict[str, Command] = {}
        self.ready: dict[str, Client] = {}
        self._urls: dict[str, str] = {}
        self._stack = stack
        self._model = model

    async def start(self, name: str) -> None:
        role, url = name.partition("-")[0], self._urls.get(name)
        words = ["worker", self._model, "--role", role, *FLAGS]
        if role == "gateway":
            named = (f"--{own.partition('-')[0]}={self._urls[own]}" for own in WORKERS)
            words = ["gateway", self._model, *named]
        command = Command(*words, port=urlsplit(url).port if url else 0)
        self.commands[name] = self._stack.enter_context(command)
        self._urls[name] = await command.url()
        if role == "gateway":
            client = await self._stack.enter_async_context(Client(self._urls[name]))
            await eventually(client.is_healthy, RESTART_S)
            self.ready[name] = client

    def kill(self, name: str) -> None:
        self.ready.pop(name, None)
        self.commands[name].process.kill()
        self.commands[name].process.wait()


class FleetSoak:
    def __init__(self, cluster: Cluster, expected: dict[str, list[list]]) -> None:
        self.problems: list[str] = []
        self.counts = Counter[str]()
        self._cluster = cluster
        self._expected = expected  # by version
        self._spared = cluster.ready["gateway-1"]
        self._usage = Usage({name: cluster.commands[name].process for name in SPARED})
        self._random = random.Random(0)

    async def run(self, minutes: float, models: list[Path]) -> None:
        end = time.monotonic() + 60 * minutes
        clients = [self._ask_until(end) for _ in range(NUM_CLIENTS)]
        await asyncio.gather(self._kill_until(end), self._roll(models, 60 * minutes), *clients)
        newest = list(self._expected)[-1]
        await self._spared.until(lambda ws: {w["version"] for w in ws.values()} == {newest})
        await self._spared.idle()
        needed = ["reconnections", *(f"replies from {version}" for version in self._expected)]
        self.problems += [f"there were no {what}" for what in needed if not self.counts[what]]

    async def _ask_until(self, end: float) -> None:
        while time.monotonic() < end:
            index, events = self._random.randrange(len(BODIES)), list[Event]()
            while (ending := await self._read_more(BODIES[index], events)) == "cut":
                self.counts["reconnections"] += bool(events)
            await self._judge(index, events, ending)

    async def _read_more(self, body: dict, events: list[Event]) -> str:
        """Returns "done", "cut", or an error's message."""
        gateway = self._random.choice(list(self._cluster.ready.values()))
        headers = {"Last-Event-ID": events[-1].id} if events else {}
        with suppress(aiohttp.ClientError):
            async with gateway.http.post(PATH, json=body, headers=headers) as response:
                if response.status != 200:
                    return (await response.json())["error"]["message"]
                async for event in read_events(response):
                    if "error" in event.data:
                        return event.data["error"]["message"]
                    events.append(event)
                return "done"
        return "cut"

    async def _judge(self, index: int, events: list[Event], ending: str) -> None:
        names = {(event.data["id"], event.data["system_fingerprint"]) for event in events}
        if len(names) != 1:
            self.problems.append(f"a reply has the ids and versions {names}, and ends: {ending}")
            return
        ((_, version),), got = names, choices_of(events)
        expected = self._expected[version][index]
        if got != (expected if ending == "done" else expected[: len(got)]):
            self.problems.append(f"a reply differs from that of {version}")
        elif ending == "done":
            self.counts[f"replies from {version}"] += 1
        elif "none can continue it" in ending and await self._is_gone(version):
            self.counts["replies that ended because their version was gone"] += 1
        else:
            self.problems.append(f"a reply from {version} has failed: {ending}")

    async def _is_gone(self, version: str) -> bool:
        workers = (await self._spared.workers()).values()
        serving = (w for w in workers if (w["role"], w["status"]) == ("decode", "serving"))
        return all(worker["version"] != version for worker in serving)

    async def _kill_until(self, end: float) -> None:
        due = time.monotonic()
        for victim in cycle(VICTIMS):
            await asyncio.sleep((due := due + FAULT_INTERVAL_S) - time.monotonic())
            if time.monotonic() >= end:
                return
            if not (await self._spared.state())["gateway"]["weights"]["is_rolling"]:
                self._usage.sample()  # A worker that is loading would seem to have shrunk.
            self._cluster.kill(victim)
            self.counts[f"kills of {victim}"] += 1
            await self._cluster.start(victim)

    async def _roll(self, models: list[Path], duration_s: float) -> None:
        """The first roll begins on the gateway that will be killed."""
        began_at = time.monotonic()
        for index, model in enumerate(models):
            await asyncio.sleep(began_at + duration_s * (index + 1) / 3.5 - time.monotonic())
            gateway = self._cluster.ready.get(f"gateway-{index}", self._spared)
            version, asked_at = list(self._expected)[index + 1], time.monotonic()

            async def has_rolled(version: str = version) -> bool:
                await asyncio.sleep(0.5)
                weights = (await self._spared.state())["gateway"]["weights"]
                return weights["version"] == version and not weights["is_rolling"]

            with suppress(aiohttp.ClientError):
                await gateway.post("/update_weights_from_disk", {"model_path": str(model)})
            await eventually(has_rolled, RESTART_S)
            print(f"The roll to {version} took {time.monotonic() - asked_at:.0f} s.")

    def report(self) -> None:
        for what, count in sorted(self.counts.items()):
            print(f"{count:>7,} {what}")
        self.problems += self._usage.report()
        print(*self.problems or ["No error, no changed output, and nothing held."], sep="\n")


async def soak(models: list[Path], minutes: float) -> list[str]:
    expected = dict([await record(model) for model in models])
    async with AsyncExitStack() as stack:
        cluster = Cluster(stack, models[0])
        for name in (*WORKERS, "gateway-0", "gateway-1"):
            await cluster.start(name)
        run = FleetSoak(cluster, expected)
        await run.run(minutes, models[1:])
        run.report()
    return run.problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    minutes = parser.parse_args().minutes
    with tempfile.TemporaryDirectory() as folder:
        options = {"max_position_embeddings": 8192}
        models = [write_checkpoint(Path(folder, str(n)), seed=n, **options) for n in range(3)]
        os.environ["BATON_WEIGHT_CACHE_DIR"] = str(Path(folder, "cache"))
        sys.exit(bool(asyncio.run(soak(models, minutes))))


if __name__ == "__main__":
    main()
