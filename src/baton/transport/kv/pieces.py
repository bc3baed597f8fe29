"""Finds which of a peer's pages hold this rank's KV, and copies between unequal page formats."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from baton.core.protocol.events import ReadKV
from baton.kernels.copies import CopyStream
from baton.transport.frames import LinkError
from baton.transport.kv.pages import OwnRegion, PlaneFormat, Region


@dataclass(frozen=True)
class Piece:
    """What one region of one of the peer's ranks holds of this rank's KV."""

    rank: int
    index: int  # of the region, within that rank
    source: Region
    layers: tuple[int, ...]
    planes: list[tuple[PlaneFormat, OwnRegion, PlaneFormat]]  # each of theirs, and ours for it

    @property
    def twin(self) -> OwnRegion | None:
        """Our region with the same page format, if there is one."""
        target = self.planes[0][1]
        return target if target.region.format == self.source.format else None

    @property
    def num_heads(self) -> int:
        """The heads that it fills, counted over all its layers and planes."""
        ranges = (range(own.shape[1])[_shared_heads(own, theirs)] for theirs, _, own in self.planes)
        return len(self.layers) * sum(map(len, ranges))

    def convert(self, pages: Tensor, read: ReadKV, stream: CopyStream) -> None:
        """Copy the offered tokens from the peer's pages, [layer, block, byte], into our pool."""
        positions = np.arange(read.offer.start, read.offer.end)

        def find_slots(blocks: tuple[int, ...], block_size: int) -> Tensor:
            places, offsets = np.divmod(positions, block_size)
            slots = np.stack([np.array(blocks)[places - places[0]], offsets])
            return stream.upload(torch.from_numpy(slots))

        with stream.copying():
            pages = stream.upload(pages)
            theirs = find_slots(tuple(range(pages.shape[1])), self.source.format.block_size)
            ours = find_slots(read.blocks, self.planes[0][1].region.format.block_size)
            for plane, target, own_plane in self.planes:
                first = target.region.layers.index(self.layers[0])
                layers = target.memory[first : first + len(self.layers)]
                kv = plane.view(pages)[:, theirs[0], theirs[1], _shared_heads(plane, own_plane)]
                own_plane.view(layers)[:, ours[0], ours[1], _shared_heads(own_plane, plane)] = kv


def match_pools(ours: list[OwnRegion], ranks: list[list[Region]]) -> list[Piece]:
    """A plane that every tensor shard of the peer has is read from the first of them only."""
    pieces, seen = [], set()
    for rank, regions in enumerate(ranks):
        for index, source in enumerate(regions):
            targets = [t for t in ours if set(t.region.layers) & set(source.layers)]
            planes = [
                (plane, target, own)
                for plane in source.format.planes
                for target in targets
                for own in target.region.format.planes
                if _overlap(plane, own) and (source.layers, plane.name, plane.heads) not in seen
            ]
            seen |= {(source.layers, plane.name, plane.heads) for plane in source.format.planes}
            if planes:
                layers = tuple(n for n in source.layers if n in planes[0][1].region.layers)
                pieces.append(Piece(rank, index, source, layers, planes))
    needed = sum(len(t.region.layers) * p.shape[1] for t in ours for p in t.region.format.planes)
    if sum(piece.num_heads for piece in pieces) != needed:
        raise LinkError("it does not hold each layer and head of this rank exactly once")
    return pieces


def _overlap(a: PlaneFormat, b: PlaneFormat) -> bool:
    return a.name == b.name and max(a.heads[0], b.heads[0]) < min(a.heads[1], b.heads[1])


def _shared_heads(plane: PlaneFormat, other: PlaneFormat) -> slice:
    first = plane.heads[0]
    return slice(max(0, other.heads[0] - first), other.heads[1] - first)
