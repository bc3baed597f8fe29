"""The memory of one rank's blocks: the pool on its device, and its share of the host tier."""

import torch

from baton.cache_spec import CacheSpec
from baton.core.protocol.events import RestoreKV, StoreKV
from baton.core.protocol.limits import Limits
from baton.kernels.copies import CopyStream
from baton.kernels.interface import Backend


class KVPool:
    def __init__(self, kernels: Backend, spec: CacheSpec, limits: Limits, num_blocks: int) -> None:
        block_bytes = spec.block_bytes(limits.block_size, limits.state_blocks)
        self.spec = spec
        self.memory = kernels.new_memory(num_blocks, block_bytes)
        self.stream = CopyStream(self.memory.device)
        self.caches = []  # of `spec.paged`
        for group in spec.paged:
            first, size = (n * limits.block_size for n in (spec.offset_of(group), group.num_bytes))
            pages = torch.unflatten(self.memory.narrow(1, first, size), 1, (len(group.layers), -1))
            self.caches.append(kernels.view_cache(group, pages.transpose(0, 1)))
        # The system provides this memory as slots are first used.
        self._host = torch.empty(limits.num_host_blocks, block_bytes, dtype=torch.uint8)

    def copy(self, effect: StoreKV | RestoreKV) -> None:
        """Copy whole blocks to or from the host tier, whatever they hold."""
        for block, slot in zip(effect.blocks, effect.slots, strict=True):
            pair = self.memory[block], self._host[slot]
            self.stream.copy([pair if isinstance(effect, RestoreKV) else pair[::-1]])
