"""The memory of the host tier."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from baton.core.engine.sender import CHUNK_BYTES
from baton.core.protocol.limits import Limits
from baton.runner.pool import Pool


class HostMemory:
    """Copies in pieces as large as a handoff's, for which a GPU has memory set aside."""

    def __init__(self, pool: Pool, limits: Limits) -> None:
        self._pool = pool
        self._block_size = limits.block_size
        self._block_bytes = pool.spec.bytes_per_token * limits.block_size
        self._piece_size = max(1, CHUNK_BYTES // self._block_bytes)
        # The system provides the pages as slots are first used.
        self._planes = self._by_block(
            np.empty(limits.num_host_blocks * self._block_bytes, np.uint8)
        )

    def store(self, blocks: tuple[int, ...], slots: tuple[int, ...]) -> None:
        for own, where in self._pieces(blocks, slots):
            kv = np.frombuffer(self._pool.read(own, 0, len(own) * self._block_size), np.uint8)
            for stored, plane in zip(self._planes, self._by_block(kv), strict=True):
                stored[:, where] = plane

    def restore(self, blocks: tuple[int, ...], slots: tuple[int, ...]) -> None:
        for own, where in self._pieces(blocks, slots):
            kv = np.empty(len(own) * self._block_bytes, np.uint8)
            for stored, plane in zip(self._planes, self._by_block(kv), strict=True):
                plane[:] = stored[:, where]
            self._pool.write(own, 0, len(own) * self._block_size, kv.data)

    def _by_block(self, kv: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        """A view of each plane, as [layer, block, token, byte]."""
        shape = len(kv) // self._block_bytes, self._block_size
        return [
            plane.reshape(len(plane), *shape, plane.shape[2]) for plane in self._pool.spec.split(kv)
        ]

    def _pieces(
        self, blocks: tuple[int, ...], slots: tuple[int, ...]
    ) -> Iterator[tuple[tuple[int, ...], list[int]]]:
        for at in range(0, len(blocks), self._piece_size):
            yield blocks[at : at + self._piece_size], list(slots[at : at + self._piece_size])
