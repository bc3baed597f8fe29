"""Divides the memory of a Ray cluster's nodes among the workers that Ray puts on them.

Each node is measured once, before the first of these workers loads there. Offload memory is set
aside, and a CPU rank gets the part of the rest that it has of the node's cores. Ray never hands
out more cores than a node has, so memory is left for a worker that moves in later.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from baton.launch.memory import count_reserved, grant, subtract_reserved
from baton.settings import Settings

log = logging.getLogger(__name__)


class Node(NamedTuple):
    id: str
    num_cores: int
    total_bytes: int
    available_bytes: int


class ClusterMemory:
    def __init__(self) -> None:
        self._nodes: dict[str, Node] = {}
        self._requested: dict[str, Settings] = {}  # by worker, less any offload memory it lost
        self._places: dict[str, tuple[Node, ...]] = {}  # by worker, with a node for each rank
        self._first: dict[str, int] = {}  # by worker: its first grant, without offload memory
        self._grants: dict[tuple[str, tuple[Node, ...]], Settings] = {}

    def place(self, id: str, settings: Settings, nodes: list[Node]) -> None:
        """Note where a worker's ranks will run. Only the first measurement of a node counts."""
        place = self._places[id] = tuple(self._nodes.setdefault(node.id, node) for node in nodes)
        granted = self._grants.get((id, place), settings)
        offload = {"kv_offload_memory": granted.kv_offload_memory}
        self._requested[id] = settings.model_copy(update=offload)

    def settings_for(self, id: str) -> Settings:
        """The worker's settings with its `worker_memory`. Every worker must have a place."""
        key = id, self._places[id]
        if key not in self._grants:
            num_bytes = self._plan_move(id) if id in self._first else self._plan_start(id)
            self._grants[key] = grant(self._requested[id], num_bytes)
        return self._grants[key]

    def _plan_start(self, id: str) -> int:
        for node in self._places[id]:
            subtract_reserved(node.available_bytes, self._residents(node), f"a node of {id}")
        self._first[id] = max(0, self._share(id, lambda node: node.available_bytes))
        return self._first[id]

    def _plan_move(self, id: str) -> int:
        """A worker keeps its first memory wherever the nodes are large enough for it."""
        first, settings = self._first[id], self._requested[id]
        if settings.worker_memory or self._share(id, lambda node: node.total_bytes) >= first:
            return first
        without = ", and without its offload memory" if settings.kv_offload_memory else ""
        log.warning(f"{id} has moved to a smaller node. It starts with what fits there{without}.")
        self._requested[id] = settings.model_copy(update={"kv_offload_memory": None})
        return min(first, max(0, self._share(id, lambda node: node.available_bytes)))

    def _share(self, id: str, memory_of: Callable[[Node], int]) -> int:
        """A worker's bytes, not counting offload memory. Negative if a node is overbooked.

        All ranks of a worker have equal pools, so the node with the least for a rank decides.
        """
        settings, per_rank = self._requested[id], []
        for node, num_ranks in Counter(self._places[id]).items():
            spare = memory_of(node) - count_reserved(self._residents(node))
            if settings.device == "cpu":
                by_cores = spare * (settings.threads or 1) // self._count_usable_cores(node)
                per_rank.append(min(by_cores, spare // (settings.workers_per_device * num_ranks)))
            else:
                per_rank.append(min(0, spare))
        return settings.num_ranks * min(per_rank)

    def _residents(self, node: Node) -> list[Settings]:
        """The workers whose rank 0, which holds the offload memory, is on this node."""
        return [self._requested[id] for id, place in self._places.items() if place[0] == node]

    def _count_usable_cores(self, node: Node) -> int:
        """The most cores that the CPU workers could ever reserve together on this node."""
        on_cpu = [settings for settings in self._requested.values() if settings.device == "cpu"]
        threads = [settings.threads or 1 for settings in on_cpu for _ in range(settings.num_ranks)]
        return min(sum(threads), node.num_cores - node.num_cores % math.gcd(*threads))
