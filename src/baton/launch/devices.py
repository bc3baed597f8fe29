"""Assigns this machine's GPUs to its workers."""

from collections import Counter
from contextlib import suppress
from itertools import chain
from pathlib import Path

from baton.errors import SetupError

_GPU_FILES = ("nvidia*", "dxg", "kfd")  # in /dev: NVIDIA's, WSL's and AMD's


def may_use_gpus(requested: list[str]) -> bool:
    """False if all these devices are sure to mean the CPU. Unlike torch, this answers at once."""
    has_gpu_files = any(any(Path("/dev").glob(pattern)) for pattern in _GPU_FILES)
    return any(d.startswith("cuda") or (d == "auto" and has_gpu_files) for d in requested)


def means_gpu(device: str) -> bool:
    """Whether a worker on this machine with this `--device` will run on a GPU."""
    if device == "auto" and may_use_gpus([device]):
        from baton.runner.gpus import count_gpus

        with suppress(SetupError):  # `share_devices` warns of a GPU that torch cannot use.
            return count_gpus(required=True) > 0
    return device.startswith("cuda")


def share_devices(
    requested: list[str], num_gpus: int | None = None, sizes: list[int] | None = None
) -> list[str]:
    """Each worker's first device. `auto` and `cuda` get the least used run of adjacent GPUs."""
    if num_gpus is None and any(device in ("auto", "cuda") for device in requested):
        from baton.runner.gpus import count_gpus  # It imports torch, which is slow.

        num_gpus = count_gpus(required=any(device.startswith("cuda") for device in requested))
    devices, sizes = list(requested), sizes or [1] * len(requested)
    for index, (device, size) in enumerate(zip(requested, sizes, strict=True)):
        if device in ("auto", "cuda") and num_gpus:
            if size > num_gpus:
                raise SetupError(
                    f"A worker or group of {size} ranks needs {size} GPUs; torch sees {num_gpus}."
                )
            users = _count_users(devices, sizes)
            firsts = [f"cuda:{first}" for first in range(num_gpus - size + 1)]
            loads = [sum(users[gpu] for gpu in _span(first, size)) for first in firsts]
            devices[index] = firsts[loads.index(min(loads))]
        elif device == "auto":
            devices[index] = "cpu"
    return devices


def count_sharers(devices: list[str], sizes: list[int]) -> list[int]:
    """For each worker, the number of workers that share the most crowded of its devices."""
    users = _count_users(devices, sizes)
    return [max(users[device] for device in span) for span in map(_span, devices, sizes)]


def _count_users(devices: list[str], sizes: list[int]) -> Counter[str]:
    """How many workers have a rank on each device."""
    return Counter(chain.from_iterable(map(_span, devices, sizes)))


def _span(device: str, num_ranks: int) -> list[str]:
    """The devices of a worker's ranks."""
    return list(dict.fromkeys(shift_device(device, rank) for rank in range(num_ranks)))


def shift_device(device: str, count: int) -> str:
    """The GPU whose index is `count` higher. The CPU stays as it is."""
    kind, _, first = device.partition(":")
    return f"{kind}:{int(first) + count}" if first else device
