"""Copies token ranges between the paged KV cache and the bytes of a handoff."""

from dataclasses import dataclass

import torch
from torch import Tensor

from baton.kernels.interface import Cache


@dataclass(frozen=True)
class KVPool:
    """A range's bytes are [keys | values, layer, token, head, element], whatever the block size.

    Copies run on their own thread, beside the steps. When one returns, it has ended: the engine
    drops its hold on the blocks.
    """

    cache: Cache

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.cache.keys[:, 0, 0].numel() * self.cache.keys.element_size()

    def read(self, blocks: tuple[int, ...], start: int, end: int) -> memoryview:
        slots = self._slots(blocks, start, end)
        kv = torch.stack([self.cache.keys[slots], self.cache.values[slots]])
        return kv.cpu().flatten().view(torch.uint8).numpy().data

    def write(self, blocks: tuple[int, ...], start: int, end: int, payload: memoryview) -> None:
        keys, values = self.cache.keys, self.cache.values
        kv = torch.frombuffer(payload, dtype=keys.dtype).to(keys.device)
        slots = self._slots(blocks, start, end)
        keys[slots], values[slots] = kv.view(2, len(keys), end - start, *keys.shape[3:])

    def _slots(self, blocks: tuple[int, ...], start: int, end: int) -> tuple[slice, Tensor, Tensor]:
        block_size = self.cache.keys.shape[2]
        first = start // block_size
        table = torch.tensor(blocks[first : (end - 1) // block_size + 1])
        positions = torch.arange(start, end)
        return slice(None), table[positions // block_size - first], positions % block_size
