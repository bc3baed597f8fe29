"""Finds which of a peer's bytes hold this rank's KV, and copies between unequal page formats."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from baton.core.protocol.events import ReadKV
from baton.kernels.copies import CopyStream
from baton.transport.frames import LinkError
from baton.transport.kv.pages import Layout, PlaneFormat, Region, Spans


@dataclass(frozen=True)
class Piece:
    """The overlap between a region of one of the peer's ranks and a region of this rank."""

    rank: int
    their_pool: Layout
    our_pool: Layout
    theirs: Region
    ours: Region
    layers: tuple[int, ...]  # These layers are consecutive in both regions.
    planes: list[tuple[PlaneFormat, PlaneFormat]]  # each of theirs, and ours for it

    @property
    def num_heads(self) -> int:
        """The heads that this piece fills, counted over all its layers and planes."""
        return len(self.layers) * sum(len(_shared_heads(*pair)) for pair in self.planes)

    def is_wanted(self, read: ReadKV) -> bool:
        table = self.ours.table
        return bool(read.blocks.state if table is None else read.blocks.tables[table])

    def is_direct(self, read: ReadKV) -> bool:
        """Whether the bytes can be copied as they are. Otherwise they need `convert`."""
        if self.ours.table is None:
            return True
        # A page that begins before the offer has confirmed KV in it, which must not be touched.
        is_aligned = read.starts[self.ours.table] % self.ours.format.block_size == 0
        return is_aligned and self.theirs.format == self.ours.format

    def find_spans(self, read: ReadKV) -> Spans:
        """The bytes to copy.

        If the piece is not direct, their target is a buffer and not our pool.
        """
        if (table := self.ours.table) is None:
            return self._find_state(read.offer.blocks.state, read.blocks.state)
        offered, size = read.offer.blocks.tables[table], self.theirs.format.block_size
        if len(offered) != (read.offer.end - 1) // size - read.starts[table] // size + 1:
            raise LinkError(f"its offer has {len(offered)} blocks for those tokens")
        theirs = self.their_pool.locate(offered) + self.theirs.find_page(self.layers[0])
        lengths = np.full(len(offered), len(self.layers) * self.theirs.format.num_bytes)
        if not self.is_direct(read):
            return Spans(theirs, theirs, lengths).packed().merged()
        ours = self.our_pool.locate(read.blocks.tables[table]) + self.ours.find_page(self.layers[0])
        return Spans(theirs, ours, lengths).merged()

    def convert(self, buffer: Tensor, read: ReadKV, memory: Tensor, stream: CopyStream) -> None:
        """Copy the offered tokens from the peer's pages to our pool, which is [block, byte]."""
        table = self.ours.table
        assert table is not None
        positions, count = np.arange(read.starts[table], read.offer.end), len(self.layers)

        def find_slots(blocks: tuple[int, ...], region: Region) -> Tensor:
            places, offsets = np.divmod(positions, region.format.block_size)
            slots = np.stack([np.array(blocks)[places - places[0]], offsets])
            return stream.upload(torch.from_numpy(slots))

        with stream.copying():
            pages = stream.upload(buffer).view(-1, count, self.theirs.format.num_bytes)
            first, num_bytes = self.ours.find_page(self.layers[0]), self.ours.format.num_bytes
            own_pages = torch.unflatten(memory.narrow(1, first, count * num_bytes), 1, (count, -1))
            theirs = find_slots(tuple(range(len(pages))), self.theirs)
            ours = find_slots(read.blocks.tables[table], self.ours)
            for plane, own in self.planes:
                heads = _shared_heads(plane, own)
                source, target = (
                    plane.view(pages.transpose(0, 1)),
                    own.view(own_pages.transpose(0, 1)),
                )
                kv = source[:, theirs[0], theirs[1], _index(heads, plane)]
                target[:, ours[0], ours[1], _index(heads, own)] = kv

    def _find_state(self, offered: tuple[int, ...], blocks: tuple[int, ...]) -> Spans:
        """The spans of the recurrent state.

        A plane's heads are contiguous, so the heads that two shardings share form one run.
        """
        runs = [
            (
                self.theirs.find_page(layer) + plane.find_head(heads.start),
                self.ours.find_page(layer) + own.find_head(heads.start),
                own.find_head(heads.stop) - own.find_head(heads.start),
            )
            for layer in self.layers
            for plane, own in self.planes
            for heads in [_shared_heads(plane, own)]
        ]
        parts, sizes = [], (self.their_pool.block_bytes, self.our_pool.block_bytes)
        for *starts, length in zip(*Spans(*np.array(runs).T).merged(), strict=True):
            # A run is cut wherever a block ends on either side.
            edges = (
                np.arange(-at % size, length, size) for at, size in zip(starts, sizes, strict=True)
            )
            cuts = np.unique(np.concatenate([[0], *edges]))
            parts.append((starts[0] + cuts, starts[1] + cuts, np.diff(cuts, append=length)))
        theirs, ours, lengths = map(np.concatenate, zip(*parts, strict=True))
        if theirs.max() >= len(offered) * sizes[0]:
            raise LinkError(f"its offer has {len(offered)} blocks for the recurrent state")
        theirs = self.their_pool.locate_state(offered, theirs)
        return Spans(theirs, self.our_pool.locate_state(blocks, ours), lengths).merged()


def match_pools(our_pool: Layout, ranks: list[Layout]) -> list[Piece]:
    """A plane that every tensor shard of the peer has is read from the first of them only."""
    pieces, seen = [], set()
    for rank, their_pool in enumerate(ranks):
        for theirs in their_pool.regions:
            new = [p for p in theirs.format.planes if (theirs.layers, p.name, p.heads) not in seen]
            seen |= {(theirs.layers, plane.name, plane.heads) for plane in new}
            for ours in our_pool.regions:
                layers = tuple(layer for layer in theirs.layers if layer in ours.layers)
                planes = [(p, own) for p in new for own in ours.format.planes if _overlap(p, own)]
                if layers and planes and theirs.table == ours.table:
                    pieces.append(Piece(rank, their_pool, our_pool, theirs, ours, layers, planes))
    needed = sum(len(r.layers) * p.shape[1] for r in our_pool.regions for p in r.format.planes)
    if sum(piece.num_heads for piece in pieces) != needed:
        raise LinkError("it does not hold each layer and head of this rank exactly once")
    return pieces


def _overlap(a: PlaneFormat, b: PlaneFormat) -> bool:
    return a.name == b.name and bool(_shared_heads(a, b))


def _shared_heads(a: PlaneFormat, b: PlaneFormat) -> range:
    return range(max(a.heads[0], b.heads[0]), min(a.heads[1], b.heads[1]))


def _index(heads: range, plane: PlaneFormat) -> slice:
    return slice(heads.start - plane.heads[0], heads.stop - plane.heads[0])
