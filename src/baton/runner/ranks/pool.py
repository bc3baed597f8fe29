"""The pools of a group's ranks, as one pool with the same bytes for a range as an unsharded one."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from baton.cache_spec import CacheSpec
from baton.model.shards import Shard
from baton.model.spec import ModelSpec
from baton.runner.pool import KVPool
from baton.runner.ranks.group import Group
from baton.runner.ranks.messages import CopyKV

_Bytes = NDArray[np.uint8]


class ShardedPool:
    """The host tier is on rank 0, which gathers each read and splits each write."""

    def __init__(self, own: KVPool, group: Group, model: ModelSpec, kv_dtype: str) -> None:
        self.spec: CacheSpec = model.cache(kv_dtype)
        self._own = own
        self._group = group
        self._shares = {shard: shard.cache(model, kv_dtype) for shard in group.shard.all_ranks}

    def read(self, blocks: tuple[int, ...], start: int, end: int) -> memoryview:
        replies = self._group.call_all(CopyKV(blocks, start, end))
        with self._group.copy_clock.running():
            own = self._own.read(blocks, start, end)
        pieces = [own, *(memoryview(reply.kv) for reply in replies)]
        whole = np.empty((end - start) * self.spec.bytes_per_token, np.uint8)
        for shard, piece in zip(self._shares, pieces, strict=True):
            for of_whole, of_piece in self._match(whole, np.frombuffer(piece, np.uint8), shard):
                of_whole[:] = of_piece
        return whole.data

    def write(self, blocks: tuple[int, ...], start: int, end: int, payload: memoryview) -> None:
        whole = np.frombuffer(payload, np.uint8)
        pieces = [bytearray((end - start) * s.bytes_per_token) for s in self._shares.values()]
        for shard, piece in zip(self._shares, pieces, strict=True):
            for of_whole, of_piece in self._match(whole, np.frombuffer(piece, np.uint8), shard):
                of_piece[:] = of_whole
        with self._group.copy_clock.running():
            self._own.write(blocks, start, end, memoryview(pieces[0]))
        self._group.call_each([CopyKV(blocks, start, end, kv) for kv in pieces[1:]])

    def _match(self, whole: _Bytes, piece: _Bytes, shard: Shard) -> Iterator[tuple[_Bytes, _Bytes]]:
        """Pairs each plane in a rank's piece of a range with its place in the whole range."""
        share = self._shares[shard]
        planes = dict(zip(self.spec.planes, self.spec.split(whole), strict=True))
        for (own, plane), of_piece in zip(share.planes, share.split(piece), strict=True):
            index, first = self.spec.locate(own.layers[0])
            group = self.spec.groups[index]
            of_whole = planes[group, group.planes[own.planes.index(plane)]]
            offset = shard.tensor_index * plane.num_bytes if plane.is_sharded else 0
            layers = slice(first, first + len(own.layers))
            yield of_whole[layers, :, offset : offset + plane.num_bytes], of_piece
