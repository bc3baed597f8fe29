"""Divides this machine's memory among the workers of `baton serve`, once, before they start.

Each worker gets its part as the setting `worker_memory`. A worker that restarts has the same
settings, and so builds the same KV pool, whatever the other workers hold by then.
"""

from collections.abc import Iterable

from pydantic import ByteSize

from baton.errors import SetupError
from baton.host import PROCESS_BYTES, available_memory
from baton.settings import Settings
from baton.system import describe_size


def plan_memory(workers: list[Settings]) -> list[Settings]:
    """The settings with `worker_memory` filled in. Each worker must have its device already."""
    num_on_cpu = sum(worker.device == "cpu" for worker in workers)
    num_dividing = sum(map(_divides, workers))
    # With a `workers_per_device` above our own count, the rest is for someone else's workers.
    num_sharing = max((w.workers_per_device for w in workers if w.device == "cpu"), default=0)
    share = num_on_cpu / num_sharing if num_sharing else 1
    spare = subtract_reserved(available_memory(share) - PROCESS_BYTES, workers, "this machine")
    return [grant(w, spare // num_dividing if _divides(w) else 0) for w in workers]


def count_reserved(workers: Iterable[Settings]) -> int:
    """The bytes that the settings reserve explicitly. Only the rest is divided."""
    return sum(worker.worker_memory or worker.kv_offload_memory or 0 for worker in workers)


def subtract_reserved(available: int, workers: list[Settings], where: str) -> int:
    """The bytes that are left to divide among the CPU workers of a machine."""
    reserved = count_reserved(workers)
    if reserved > max(0, available) and any(map(_needs_spare_memory, workers)):
        raise SetupError(
            "Too little memory: the workers' --kv-offload-memory and --worker-memory add up to "
            f"{describe_size(reserved)}, and {where} has {describe_size(max(0, available))} "
            "available. Lower them, or run fewer workers."
        )
    return max(0, available - reserved)


def grant(worker: Settings, num_bytes: int) -> Settings:
    """Give a worker `num_bytes` beside its offload memory, unless the operator set its memory."""
    total = worker.worker_memory or max(1, num_bytes + (worker.kv_offload_memory or 0))
    return worker.model_copy(update={"worker_memory": ByteSize(total)})


def _divides(worker: Settings) -> bool:
    return worker.device == "cpu" and not worker.worker_memory


def _needs_spare_memory(worker: Settings) -> bool:
    """A worker whose `worker_memory` is set takes that much, whatever is available."""
    return not worker.worker_memory and bool(worker.device == "cpu" or worker.kv_offload_memory)
