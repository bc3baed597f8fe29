"""Reserves a placement group for each worker, with a bundle for each rank."""

import asyncio
import logging
import os

import ray
from ray.util.placement_group import placement_group

from baton.errors import SetupError
from baton.launch.ray.memory import ClusterMemory
from baton.launch.ray.supervisor import RaySupervisor
from baton.launch.supervisor import WorkerSpec

log = logging.getLogger(__name__)

_QUIET_WAIT_S = 5.0


class RayPlacement:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._memory = ClusterMemory()
        self._default_threads = 0  # Workers that are added later get the same number.

    async def place(self, specs: list[WorkerSpec], running: list[str]) -> list[RaySupervisor]:
        for settings in (spec.settings for spec in specs):
            if ":" in settings.device:
                raise SetupError(f"Ray chooses the GPUs: use --device cuda, not {settings.device}.")
        if not self._default_threads:
            _connect()
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        cores = [int(node["CPU"]) for node in nodes if node.get("CPU")]
        has_gpus = any(node.get("GPU") for node in nodes)
        num_ranks = sum(spec.settings.num_ranks for spec in specs)
        self._default_threads = self._default_threads or share_cores(cores, num_ranks)
        supervisors = [self._reserve(spec, has_gpus=has_gpus) for spec in specs]
        try:
            await _await_places(supervisors, self._timeout_s)
        except SetupError:
            for supervisor in supervisors:
                supervisor.terminate()
            raise
        return supervisors

    def _reserve(self, spec: WorkerSpec, *, has_gpus: bool) -> RaySupervisor:
        settings = spec.settings
        on_gpu = settings.device.startswith("cuda") or (settings.device == "auto" and has_gpus)
        threads = settings.threads or (1 if on_gpu else self._default_threads)
        own = {"device": "cuda" if on_gpu else "cpu", "threads": threads}
        bundle = {"CPU": float(threads)}
        if on_gpu:  # Given fractions, Ray could put two ranks on one card, which NCCL refuses.
            is_whole = settings.num_ranks == settings.num_members == 1
            bundle["GPU"] = 1 / settings.workers_per_device if is_whole else 1
        place = placement_group([bundle] * settings.num_ranks, "PACK")
        placed = spec._replace(settings=settings.model_copy(update=own))
        return RaySupervisor(placed, place, self._memory)


async def _await_places(supervisors: list[RaySupervisor], timeout_s: float) -> None:
    places = [supervisor.place for supervisor in supervisors]
    ready = [asyncio.ensure_future(place.ready()) for place in places]
    for wait_s in (min(_QUIET_WAIT_S, timeout_s), max(timeout_s - _QUIET_WAIT_S, 0)):
        await asyncio.wait(ready, timeout=wait_s)
        unplaced = [
            f"{supervisor.id} ({place.bundle_count} x {place.bundle_specs[0]})"
            for supervisor, place, task in zip(supervisors, places, ready, strict=True)
            if not task.done()
        ]
        if not unplaced:
            await _start_actors(supervisors, timeout_s)
            return
        log.warning(f"Waiting for Ray to find room for {', '.join(unplaced)}.")
    raise SetupError(
        f"Ray found no room for {', '.join(unplaced)} in {timeout_s:g} s (--queue-timeout). "
        "Add nodes, or ask for fewer workers, ranks or --threads."
    )


async def _start_actors(supervisors: list[RaySupervisor], timeout_s: float) -> None:
    try:
        async with asyncio.timeout(timeout_s):
            await asyncio.gather(*(supervisor.find_place() for supervisor in supervisors))
    except TimeoutError as error:
        raise SetupError(
            f"Ray has not started the workers in {timeout_s:g} s (--queue-timeout). "
            "Is Baton installed on every node?"
        ) from error


def share_cores(cores: list[int], num_ranks: int) -> int:
    """The most threads a rank can have such that all ranks still fit without the largest node."""
    left = sorted(cores)[:-1] or cores
    fitting = (
        n for n in range(1, max(left, default=0) + 1) if sum(c // n for c in left) >= num_ranks
    )
    return max(fitting, default=1)


def _connect() -> None:
    """Join a cluster that is running already. Baton never starts one."""
    address = os.environ.get("RAY_ADDRESS") or "auto"
    try:
        ray.init(address=address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        raise SetupError(
            f"There is no Ray cluster at {address!r}. Start one with `ray start --head`, or set "
            "RAY_ADDRESS."
        ) from error
