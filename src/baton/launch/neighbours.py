"""Finds the workers of `baton serve` that lend each other cores, or map the same weights."""

from baton.host import Neighbours, SharedCores, count_cores
from baton.settings import Settings
from baton.system import create_memory_file


def find_neighbours(workers: list[Settings], *, shares_cores: bool = True) -> list[Neighbours]:
    """Each worker must have its device already."""
    cores = _plan_cores(workers) if shares_cores else {}
    folders = [w.weight_cache_dir for w in workers if _maps_weights(w)]
    return [
        Neighbours(cores.get(i), folders.count(w.weight_cache_dir) if _maps_weights(w) else 1)
        for i, w in enumerate(workers)
    ]


def lends_cores(worker: Settings) -> bool:
    return _is_whole_on_cpu(worker) and worker.threads is None


def _plan_cores(workers: list[Settings]) -> dict[int, SharedCores]:
    members = [i for i, w in enumerate(workers) if lends_cores(w)]
    if len(members) < 2:
        return {}
    # The other workers on this machine, ours or not, keep their shares.
    num_shares = max(workers[index].workers_per_device for index in members)
    num_cores = max(1, count_cores() * len(members) // num_shares)
    board_fd = create_memory_file("baton-cores")
    return {
        index: SharedCores(num_cores, len(members), place, board_fd)
        for place, index in enumerate(members)
    }


def _maps_weights(worker: Settings) -> bool:
    return _is_whole_on_cpu(worker) and worker.weight_cache_size > 0


def _is_whole_on_cpu(worker: Settings) -> bool:
    """Ranks and members wait for each other, so each needs its cores all the time."""
    is_whole = worker.num_ranks == worker.num_members == 1
    return worker.device == "cpu" and worker.kernels in ("auto", "cpu") and is_whole
