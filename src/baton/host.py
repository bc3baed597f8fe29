"""Measures the cores and the memory that this machine offers to Baton's processes."""

import contextlib
import math
import os
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import psutil

from baton import cgroups

PROCESS_BYTES = 256 << 20
"""What a gateway, a worker or a rank holds before it loads a model: Python, torch and the rest."""

_WORKER_COMMANDS = {("baton", "worker"), ("-m", "baton.launch.child"), ("-m", "baton.launch.rank")}


class SharedCores(NamedTuple):
    """One worker's place among those that lend each other their idle cores."""

    num_cores: int  # of all these workers together
    num_workers: int
    place: int
    board_fd: int  # the shared memory in which they post their claims to cores

    @property
    def num_places(self) -> int:
        """The board has room for some workers that are added later."""
        return self.num_workers + 8


class Neighbours(NamedTuple):
    """What a worker shares with others: a machine's cores and weights, or a model's experts."""

    cores: SharedCores | None = None
    num_sharing_weights: int = 1  # the workers that map the same packed weights, itself included
    member: int = 0  # its rank in a group that shares experts
    member_urls: tuple[str, ...] = ()  # of all members, by rank


ALONE = Neighbours()


def count_cores() -> int:
    """The physical cores that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    counts = [cores, psutil.cpu_count(logical=False), *map(math.ceil, cgroups.read_cpu_quotas())]
    return min(filter(None, counts), default=1)


def total_memory() -> int:
    """The machine's memory, or the smallest cgroup limit on this process."""
    limits = [limit.limit_bytes for limit in cgroups.read_memory_limits()]
    return min([psutil.virtual_memory().total, *limits])


def available_memory(share: float = 1) -> int:
    """The bytes that this process and its children may use, including what they hold already.

    A `share` below 1 leaves the rest to other Baton workers. What those workers hold is part of
    their own shares, so it is added back before the division. The result is then the same whether
    they start before or after this process.
    """
    this = psutil.Process()
    own = {this, *this.children(recursive=True)}
    available = _available_without(own)
    if share < 1:
        return min(available, int(share * _available_without(own | _find_workers())))
    return available


def _available_without(processes: Iterable[psutil.Process]) -> int:
    """The memory that would be available if these processes ended."""
    held = {process.pid: _held_by(process) for process in processes}
    folders = {pid: cgroups.find_folders("memory", pid) for pid in held}
    amounts: list[int] = [psutil.virtual_memory().available + sum(held.values())]
    for folder, limit_bytes, used_bytes in cgroups.read_memory_limits():
        held_inside = sum(held[pid] for pid in held if folder in folders[pid])
        amounts.append(limit_bytes - max(0, used_bytes - held_inside))
    return max(0, min(amounts))


def _held_by(process: psutil.Process) -> int:
    """Mapped files are left out, because the page cache counts as available already."""
    with contextlib.suppress(psutil.Error):
        memory = process.memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))
    return 0


def _find_workers() -> set[psutil.Process]:
    """The Baton workers and ranks that are visible from here, by their command lines."""
    return {
        process
        for process in psutil.process_iter(["cmdline"])
        if _WORKER_COMMANDS & set(pairwise(map(os.path.basename, process.info["cmdline"] or [])))
    }
