"""The memory of the host tier."""

from collections.abc import Iterator

import numpy as np

from baton.core.limits import Limits
from baton.core.sender import CHUNK_BYTES
from baton.runner.pool import Pool


class HostMemory:
    """Copies in pieces as large as a handoff's, for which a GPU has memory set aside."""

    def __init__(self, pool: Pool, limits: Limits, num_layers: int) -> None:
        self._pool = pool
        self._block_size = limits.block_size
        block_bytes = pool.bytes_per_token * limits.block_size
        self._piece_size = max(1, CHUNK_BYTES // block_bytes)
        shape = (2 * num_layers, limits.num_host_blocks, block_bytes // (2 * num_layers))
        self._memory = np.empty(shape, np.uint8)  # Pages are taken as slots are first used.

    def store(self, blocks: tuple[int, ...], slots: tuple[int, ...]) -> None:
        for own, where in self._pieces(blocks, slots):
            kv = np.frombuffer(self._pool.read(own, 0, len(own) * self._block_size), np.uint8)
            self._memory[:, where] = kv.reshape(len(self._memory), len(own), -1)

    def restore(self, blocks: tuple[int, ...], slots: tuple[int, ...]) -> None:
        for own, where in self._pieces(blocks, slots):
            kv = self._memory.take(where, axis=1).reshape(-1)
            self._pool.write(own, 0, len(own) * self._block_size, kv.data)

    def _pieces(
        self, blocks: tuple[int, ...], slots: tuple[int, ...]
    ) -> Iterator[tuple[tuple[int, ...], list[int]]]:
        for at in range(0, len(blocks), self._piece_size):
            yield blocks[at : at + self._piece_size], list(slots[at : at + self._piece_size])
