"""The processes that Ray runs. Each does its work on its main thread, in one call that lasts."""

import asyncio
import os
import socket
import threading
from typing import Any

import msgspec
import ray
import uvloop
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from baton.core.protocol.messages import Role
from baton.errors import SetupError
from baton.host import Neighbours, available_memory, total_memory
from baton.launch.light_imports import importing_quickly
from baton.launch.logs import start_logging
from baton.launch.rank import follow
from baton.launch.ray.memory import Node
from baton.server.restart import Start
from baton.settings import Settings
from baton.system import raise_file_limit
from baton.transport.listener import bind_or_any, url_of

_LAST_WORDS_S = 0.5  # for Ray to send a call's result before the process exits
# By default Ray hides all cards but a rank's own, and NCCL then cannot use NVLink to the others.
_SHOW_ALL_GPUS = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}


def start_actor(kind: type, place: PlacementGroup, rank: int, **options: Any) -> Any:
    bundle = place.bundle_specs[rank]
    actor: Any = ray.remote(kind)
    return actor.options(
        num_cpus=bundle["CPU"],
        num_gpus=bundle.get("GPU", 0),
        runtime_env={"env_vars": _SHOW_ALL_GPUS} if "GPU" in bundle else None,
        scheduling_strategy=PlacementGroupSchedulingStrategy(place, rank),
        **options,
    ).remote()


def with_own_gpu(settings: dict[str, Any]) -> dict[str, Any]:
    """An actor's settings, with the card that Ray has given it as their device."""
    if not (ids := ray.get_gpu_ids()):
        return settings
    # If the node limits the visible cards, Ray names a card by its entry in that list.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    index = visible.split(",").index(str(ids[0])) if visible else ids[0]
    return settings | {"device": f"cuda:{index}"}


async def measure_nodes(place: PlacementGroup) -> list[Node]:
    """The node of each rank. This waits while Ray looks for a node to replace a lost one."""
    task: Any = ray.remote(_measure_node)
    strategies = (PlacementGroupSchedulingStrategy(place, i) for i in range(place.bundle_count))
    calls = (task.options(num_cpus=0, max_retries=-1, scheduling_strategy=s) for s in strategies)
    return list(await asyncio.gather(*(call.remote() for call in calls)))


def _measure_node() -> Node:
    id = ray.get_runtime_context().get_node_id()
    (resources,) = (node["Resources"] for node in ray.nodes() if node["NodeID"] == id)
    return Node(id, int(resources["CPU"]), total_memory(), available_memory())


class WorkerActor:
    """The actor serves once and then exits, so that Ray restarts it as a fresh process."""

    def __init__(self) -> None:
        self._sock: socket.socket | None = None
        self._is_spent = False

    def bind(self, preferred_port: int) -> tuple[str, int]:
        """Bind a port, and return the worker's URL and process id."""
        if self._is_spent:
            os._exit(1)  # Ray repeats the call on the successor.
        if self._sock is None:
            self._sock = bind_or_any(ray.util.get_node_ip_address(), preferred_port)
        return url_of(self._sock), os.getpid()

    def serve(
        self,
        id: str,
        role: Role,
        values: dict[str, Any],
        place: PlacementGroup,
        neighbours: Neighbours,
        start: Start,
    ) -> str:
        """Run the worker, and return a sentence that says why it ended."""
        if self._sock is None:
            return f"{id} was restarted before it began."
        self._is_spent = True
        start_logging(id, values["log_level"], values["log_format"])
        raise_file_limit()
        try:
            settings = Settings(**with_own_gpu(values))
            work = _work(id, role, settings, self._sock, place, neighbours, start)
            uvloop.new_event_loop().run_until_complete(work)
        except SetupError as error:
            return str(error)
        finally:
            threading.Timer(_LAST_WORDS_S, os._exit, [1]).start()
        return f"{id} has stopped."


class RankActor:
    def follow(self, fields: dict[str, Any]) -> None:
        follow(fields | {"settings": with_own_gpu(fields["settings"])})


class RayRank:
    def __init__(self, args: Any, place: PlacementGroup) -> None:
        self._actor = start_actor(RankActor, place, args.rank)
        self._ended = self._actor.follow.remote(msgspec.to_builtins(args))

    def ending(self) -> str | None:
        return "has died" if ray.wait([self._ended], timeout=0)[0] else None

    def kill(self) -> None:
        ray.kill(self._actor)


class RayRanks(msgspec.Struct):
    """The `RankHost` on Ray. Rank 0 owns the other ranks' actors, so Ray ends them when it dies."""

    address: str
    place: PlacementGroup

    def start(self, args: Any) -> RayRank:
        return RayRank(args, self.place)


async def _work(
    id: str,
    role: Role,
    settings: Settings,
    sock: socket.socket,
    place: PlacementGroup,
    neighbours: Neighbours,
    start: Start,
) -> None:
    with importing_quickly():
        from baton.server.front_end import run_until_stopped
        from baton.server.worker import open_worker

    ranks = RayRanks(sock.getsockname()[0], place)
    opening = open_worker(
        id, role, settings, sock, [], lambda fraction: None, ranks, neighbours, start=start
    )
    async with opening as drivers:
        await run_until_stopped(drivers, settings)
