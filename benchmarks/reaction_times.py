"""How soon a server starts, answers an abort, frees memory and notices a lost worker.

    python -m benchmarks.reaction_times [--model MODEL] [--aborts 5] [--faults 1]

One prefill and one decode worker serve a real model, whose steps are long enough to show what waits
for them. Run it on a quiet machine. Exits with 1 if a bound is missed.
"""

import argparse
import asyncio
import os
import signal
import sys
import time
from collections import defaultdict
from itertools import count, product
from statistics import median

import psutil

from tests.client import Client, completion, eventually, token_prompt
from tests.commands import serve
from tests.tiny import REAL_MODEL

PEER_TIMEOUT_S = 5
POLL_SLACK_S = 0.05  # We learn what a process knows by asking it.
IDLE_S = 10
BOUNDS = {
    "start to healthy, s": 15,
    "idle, % of a core": 1,
    "abort answered, s": 0.1,
    "steps from abort to free memory": 2,  # those in flight: one runs, and one is launched ahead
    "SIGKILL noticed, s": 1,
    "SIGSTOP noticed, s": PEER_TIMEOUT_S + POLL_SLACK_S,
}


async def harm(gateway: Client, victim: dict, signum: signal.Signals) -> float:
    """The seconds until the gateway has noticed."""

    async def is_noticed() -> bool:
        _, listed = await gateway.call("GET", "/workers")
        (now,) = (worker for worker in listed["workers"] if worker["id"] == victim["id"])
        # On a busy machine, the whole restart can fall between two looks.
        return not now["healthy"] or now["pid"] != victim["pid"]

    began = time.monotonic()
    os.kill(victim["pid"], signum)
    await eventually(is_noticed)
    return time.monotonic() - began


async def falls_back(decode: dict) -> float:
    """The seconds until a decode worker gives up on its handoff."""
    began, num_failed = time.monotonic(), decode["handoffs"]["failed"]
    async with Client(decode["url"]) as direct:
        await direct.until(lambda ws: ws[decode["id"]]["handoffs"]["failed"] > num_failed)
    return time.monotonic() - began


class Probe:
    def __init__(self, gateway: Client) -> None:
        self.figures: dict[tuple[str, str], list[float]] = defaultdict(list)  # by what, and whose
        self._gateway = gateway
        self._seeds = count()

    async def idle(self, processes: list[psutil.Process]) -> None:
        def used_s() -> float:
            return sum(sum(process.cpu_times()[:2]) for process in processes)

        before = used_s()
        await asyncio.sleep(IDLE_S)
        self.figures["idle, % of a core", "all processes"].append(
            100 * (used_s() - before) / IDLE_S
        )

    async def abort(self, phase: str) -> None:
        stream = await self._reach(phase, 1500)
        began = time.monotonic()
        answer = await self._gateway.post("/abort_request", {"abort_all": True})
        self.figures["abort answered, s", phase].append(time.monotonic() - began)
        assert answer == {"aborted": 1}, answer
        at_abort = await self._gateway.workers()
        freed = await self._gateway.idle()
        self.figures["memory free, s", phase].append(time.monotonic() - began)
        self.figures["steps from abort to free memory", phase].append(
            max(freed[id]["steps"] - at_abort[id]["steps"] for id in freed)
        )
        await stream.finished()

    async def fault(self, signum: signal.Signals, victim: str) -> None:
        """A handoff is open, so that the loss of prefill is news to decode as well."""
        stream = await self._reach("receiving", 600, max_tokens=4)
        workers, began = await self._gateway.workers(), time.monotonic()
        watchers = {"the gateway": harm(self._gateway, workers[victim], signum)}
        if victim == "prefill-0":
            watchers["decode-0"] = falls_back(workers["decode-0"])
        for name, seconds in zip(watchers, await asyncio.gather(*watchers.values()), strict=True):
            self.figures[f"{signum.name} noticed, s", f"{victim} by {name}"].append(seconds)
        await self._gateway.until(bool)
        self.figures[f"{signum.name} to restarted, s", victim].append(time.monotonic() - began)
        assert (await stream.finished()).ending == "length"

    async def _reach(self, phase: str, num_remote_tokens: int, max_tokens: int = 1000):
        """A new request, once decode has it in this phase."""
        await self._gateway.until(lambda ws: set(ws["decode-0"]["peers"].values()) <= {"up"})
        length = num_remote_tokens if phase == "receiving" else 8
        prompt = token_prompt(length, next(self._seeds))
        stream = self._gateway.stream(completion(prompt, max_tokens))
        if phase == "receiving":
            await self._gateway.until(lambda ws: ws["prefill-0"]["requests"]["running"])
        else:
            await stream.started()
        return stream


async def measure(model: str, num_aborts: int, num_faults: int) -> dict[tuple[str, str], list]:
    began = time.monotonic()
    async with serve(model, "--peer-timeout", PEER_TIMEOUT_S) as (command, gateway):
        await eventually(gateway.is_healthy)
        probe = Probe(gateway)
        probe.figures["start to healthy, s", "all processes"].append(time.monotonic() - began)
        await gateway.generate(token_prompt(100, -1))
        await probe.idle([command.process, *command.process.children()])
        for phase in ["receiving", "running"] * num_aborts:
            await probe.abort(phase)
        faults = list(product([signal.SIGKILL, signal.SIGSTOP], ["prefill-0", "decode-0"]))
        for signum, victim in faults * num_faults:
            await probe.fault(signum, victim)
        await gateway.idle()
    return probe.figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--aborts", type=int, default=5, help="in each of two phases")
    parser.add_argument("--faults", type=int, default=1, help="of each of four kinds")
    arguments = parser.parse_args()
    figures = asyncio.run(measure(arguments.model, arguments.aborts, arguments.faults))
    num_missed = 0
    for (name, whose), values in sorted(figures.items()):
        is_missed = name in BOUNDS and max(values) > BOUNDS[name]
        num_missed += is_missed
        verdict = f"  MISSED {BOUNDS[name]}" if is_missed else ""
        print(
            f"{name:<32}{whose:<26} median {median(values):7.3f}  most {max(values):7.3f}{verdict}"
        )
    sys.exit(bool(num_missed))


if __name__ == "__main__":
    main()
