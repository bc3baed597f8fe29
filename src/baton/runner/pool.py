"""Copies token ranges between the paged KV cache and host memory, for the host tier."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from baton.cache_spec import CacheSpec
from baton.kernels.copies import CopyStream
from baton.kernels.interface import Cache


class Pool(Protocol):
    """`spec` describes the bytes of a range of tokens."""

    spec: CacheSpec

    def read(self, blocks: tuple[int, ...], start: int, end: int) -> memoryview: ...

    def write(self, blocks: tuple[int, ...], start: int, end: int, payload: memoryview) -> None: ...


class KVPool:
    """The pool of one rank: a cache for each group of its spec."""

    def __init__(self, spec: CacheSpec, caches: list[Cache]) -> None:
        self.spec = spec
        self.caches = caches
        self.planes = [plane for cache in caches for plane in cache.planes.values()]
        self.stream = CopyStream(self.planes[0].device)
        self._block_size = self.planes[0].shape[2]

    def read(self, blocks: tuple[int, ...], start: int, end: int) -> memoryview:
        """The view owns its memory, which is reused only once the view is gone."""
        with self.stream.copying():
            slots = self._slots(blocks, start, end)
            kv = torch.cat([plane[slots].flatten().view(torch.uint8) for plane in self.planes])
            kv = kv.to("cpu", non_blocking=True)  # From a GPU, this lands in pinned memory.
        return kv.numpy().data

    def write(self, blocks: tuple[int, ...], start: int, end: int, payload: memoryview) -> None:
        with self.stream.copying():
            kv = self.stream.upload(torch.frombuffer(payload, dtype=torch.uint8))
            slots = self._slots(blocks, start, end)
            for plane, data in zip(self.planes, self.spec.split(kv), strict=True):
                plane[slots] = data.view(plane.dtype).unflatten(2, plane.shape[3:])

    def _slots(self, blocks: tuple[int, ...], start: int, end: int) -> tuple[slice, Tensor, Tensor]:
        block_size = self._block_size
        first = start // block_size
        table = np.array(blocks[first : (end - 1) // block_size + 1])
        places, offsets = np.divmod(np.arange(start, end), block_size)
        slots = self.stream.upload(torch.from_numpy(np.stack([table[places - first], offsets])))
        return slice(None), slots[0], slots[1]
