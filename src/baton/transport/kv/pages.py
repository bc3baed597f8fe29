"""Describes a rank's KV pool as raw memory, so that a peer can locate each page in it.

A *page* is one block of one layer, and a *region* is the pages of one cache group. For recurrent
state, a page is the whole state of one layer. Where a plane lies in a page follows from its
strides, so a back end need not describe its layout.
"""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor

from baton.cache_spec import CacheGroup, CacheSpec, Plane
from baton.kernels.copies import Runs
from baton.kernels.steps import Cache

Indices = NDArray[np.int64]


class Spans(NamedTuple):
    """Runs of bytes to copy: where each begins in a peer's memory and in ours, and its length."""

    theirs: Indices
    ours: Indices
    lengths: Indices

    @property
    def their_runs(self) -> Runs:
        return list(zip(self.theirs.tolist(), self.lengths.tolist(), strict=True))

    @property
    def our_runs(self) -> Runs:
        return list(zip(self.ours.tolist(), self.lengths.tolist(), strict=True))

    def merged(self) -> "Spans":
        """Runs that follow each other on both sides become one."""
        gaps = (np.diff(starts) != self.lengths[:-1] for starts in (self.theirs, self.ours))
        firsts = np.flatnonzero(np.append(True, np.logical_or(*gaps)))
        return Spans(self.theirs[firsts], self.ours[firsts], np.add.reduceat(self.lengths, firsts))

    def packed(self) -> "Spans":
        """The same runs, copied to a buffer one after the other."""
        return self._replace(ours=self.lengths.cumsum() - self.lengths)


class PlaneFormat(Struct, frozen=True):
    """Where a plane lies in a page. The offset and the strides count elements."""

    name: str
    dtype: str
    heads: tuple[int, int]  # which of the whole model's heads this rank has: the first and the end
    shape: tuple[int, ...]  # in one page: tokens, heads, and the rest
    strides: tuple[int, ...]
    offset: int

    def view(self, pages: Tensor) -> Tensor:
        """This plane of [layer, block, byte], as [layer, block, token, head, ...]."""
        typed = pages.view(getattr(torch, self.dtype))
        shape, strides = (*typed.shape[:2], *self.shape), (*typed.stride()[:2], *self.strides)
        return typed.as_strided(shape, strides, int(typed.storage_offset()) + self.offset)

    def find_head(self, head: int) -> int:
        """The byte of a page at which this head of the whole model begins."""
        element = self.offset + (head - self.heads[0]) * self.strides[1]
        return element * int(getattr(torch, self.dtype).itemsize)


class PageFormat(Struct, frozen=True):
    """A page can be copied as it is between two regions with equal formats."""

    num_bytes: int
    block_size: int
    planes: tuple[PlaneFormat, ...]


class Region(Struct, frozen=True):
    format: PageFormat
    layers: tuple[int, ...]
    table: int | None  # None for recurrent state
    offset: int  # of its first page, in each block or in the state

    def find_page(self, layer: int) -> int:
        return self.offset + self.layers.index(layer) * self.format.num_bytes


class Layout(Struct, frozen=True):
    regions: list[Region]
    num_blocks: int
    block_bytes: int
    address: int
    gpu: int | None  # the device's index; None for host memory

    def locate(self, blocks: tuple[int, ...]) -> Indices:
        """The byte at which each of these blocks begins."""
        if not 0 <= min(blocks) <= max(blocks) < self.num_blocks:
            raise ValueError(f"a pool of {self.num_blocks} blocks has no block {max(blocks)}")
        return np.array(blocks, np.int64) * np.int64(self.block_bytes)

    def locate_state(self, blocks: tuple[int, ...], offsets: Indices) -> Indices:
        """Where these bytes of a recurrent state are in the pool."""
        places, rests = np.divmod(offsets, self.block_bytes)
        starts: Indices = self.locate(blocks)[places] + rests
        return starts


def describe_pool(
    spec: CacheSpec, memory: Tensor, caches: list[Cache], tensor_index: int
) -> Layout:
    """`caches` are those of `spec.paged`, on the rank that has this tensor shard."""
    regions = []
    for group, cache in zip(spec.paged, caches, strict=True):
        block_size = cache.keys.shape[2]
        offset = spec.offset_of(group) * block_size
        planes = tuple(
            _describe(
                plane, tensor[0, 0], tensor.data_ptr() - memory.data_ptr() - offset, tensor_index
            )
            for plane, tensor in zip(group.planes, cache.planes.values(), strict=True)
        )
        format = PageFormat(group.layer_bytes * block_size, block_size, planes)
        regions.append(Region(format, group.layers, group.table, offset))
    for group in spec.groups[len(caches) :]:
        format = _describe_state(group, tensor_index)
        regions.append(Region(format, group.layers, None, spec.offset_of(group)))
    num_blocks, block_bytes = memory.shape
    return Layout(regions, num_blocks, block_bytes, memory.data_ptr(), memory.device.index)


def _describe_state(group: CacheGroup, tensor_index: int) -> PageFormat:
    planes, offsets = [], accumulate((plane.num_bytes for plane in group.planes), initial=0)
    for plane, offset in zip(group.planes, offsets, strict=False):
        page = torch.empty(1, *plane.shape, dtype=getattr(torch, plane.dtype), device="meta")
        planes.append(_describe(plane, page, offset, tensor_index))
    return PageFormat(group.layer_bytes, 1, tuple(planes))


def _describe(plane: Plane, page: Tensor, first_byte: int, tensor_index: int) -> PlaneFormat:
    first_head = tensor_index * plane.shape[0] if plane.is_sharded else 0
    heads, offset = (first_head, first_head + plane.shape[0]), first_byte // page.itemsize
    return PlaneFormat(plane.name, plane.dtype, heads, tuple(page.shape), page.stride(), offset)
