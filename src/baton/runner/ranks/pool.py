"""The KV of all ranks as one pool, so that the other end of a handoff may be sharded otherwise."""

import numpy as np
from numpy.typing import NDArray

from baton.runner.pool import KVPool
from baton.runner.ranks.group import Group
from baton.runner.ranks.messages import CopyKV


class ShardedPool:
    """Every byte passes through rank 0."""

    def __init__(self, own: KVPool, group: Group) -> None:
        self.bytes_per_token = own.bytes_per_token * group.shard.num_ranks
        self._own = own
        self._group = group

    def read(self, blocks: tuple[int, ...], start: int, end: int) -> memoryview:
        replies = self._group.call_all(CopyKV(blocks, start, end))
        with self._group.copy_clock.running():
            own = self._own.read(blocks, start, end)
        pieces = [own, *(memoryview(reply.kv) for reply in replies)]
        whole = np.empty((end - start) * self.bytes_per_token, np.uint8)
        for share, piece in zip(self._shares(whole, end - start), pieces, strict=True):
            share[:] = np.frombuffer(piece, np.uint8).reshape(share.shape)
        return whole.data

    def write(self, blocks: tuple[int, ...], start: int, end: int, payload: memoryview) -> None:
        shares = self._shares(np.frombuffer(payload, np.uint8), end - start)
        own, *others = (bytearray(share.tobytes()) for share in shares)
        with self._group.copy_clock.running():
            self._own.write(blocks, start, end, memoryview(own))
        self._group.call_each([CopyKV(blocks, start, end, kv) for kv in others])

    def _shares(self, whole: NDArray[np.uint8], num_tokens: int) -> list[NDArray[np.uint8]]:
        """Each rank's layers and heads in the bytes of a range."""
        stages, shards = self._group.shard.num_stages, self._group.shard.tensor_size
        parts = whole.reshape(2, stages, len(self._own.cache.keys), num_tokens, shards, -1)
        return [parts[:, stage, :, :, index] for stage in range(stages) for index in range(shards)]
