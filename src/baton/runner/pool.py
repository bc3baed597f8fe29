"""Copies token ranges between the paged KV cache and the bytes of a handoff."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from baton.cache_spec import CacheSpec
from baton.kernels.interface import Cache


class Pool(Protocol):
    """`spec` describes the bytes of a range of tokens."""

    spec: CacheSpec

    def read(self, blocks: tuple[int, ...], start: int, end: int) -> memoryview: ...

    def write(self, blocks: tuple[int, ...], start: int, end: int, payload: memoryview) -> None: ...


class KVPool:
    """The pool of one rank: a cache for each group of its spec.

    Copies run on their own thread, beside the steps. When one returns, it has ended: the engine
    drops its hold on the blocks. On a GPU they pass through pinned memory on a stream of their
    own. That stream need not wait for the steps', since a step too has ended when it returns.
    """

    def __init__(self, spec: CacheSpec, caches: list[Cache]) -> None:
        self.spec = spec
        self.caches = caches
        self.planes = [plane for cache in caches for plane in cache.planes.values()]
        self._device, self._block_size = self.planes[0].device, self.planes[0].shape[2]
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None

    def read(self, blocks: tuple[int, ...], start: int, end: int) -> memoryview:
        """The view owns its memory, which is reused only once the view is gone."""
        with self._copying():
            slots = self._slots(blocks, start, end)
            kv = torch.cat([plane[slots].flatten().view(torch.uint8) for plane in self.planes])
            kv = kv.to("cpu", non_blocking=True)  # From a GPU, this lands in pinned memory.
        return kv.numpy().data

    def write(self, blocks: tuple[int, ...], start: int, end: int, payload: memoryview) -> None:
        with self._copying():
            kv = self._upload(torch.frombuffer(payload, dtype=torch.uint8))
            slots = self._slots(blocks, start, end)
            for plane, data in zip(self.planes, self.spec.split(kv), strict=True):
                plane[slots] = data.view(plane.dtype).unflatten(2, plane.shape[3:])

    @contextmanager
    def _copying(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        torch.cuda.set_device(self._device)  # A new thread would open a context on GPU 0.
        ended = torch.cuda.Event(blocking=True)  # Sleep, rather than spin beside the step thread.
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:  # A copy that failed halfway may still be writing.
            ended.record(self._stream)
            ended.synchronize()

    def _upload(self, tensor: Tensor) -> Tensor:
        if self._stream is None:
            return tensor
        return tensor.pin_memory().to(self._device, non_blocking=True)

    def _slots(self, blocks: tuple[int, ...], start: int, end: int) -> tuple[slice, Tensor, Tensor]:
        block_size = self._block_size
        first = start // block_size
        table = np.array(blocks[first : (end - 1) // block_size + 1])
        places, offsets = np.divmod(np.arange(start, end), block_size)
        slots = self._upload(torch.from_numpy(np.stack([table[places - first], offsets])))
        return slice(None), slots[0], slots[1]
