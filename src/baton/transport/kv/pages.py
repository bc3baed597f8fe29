"""A rank's KV pool as raw memory.

A *page* is one block of one layer. A *region* is an array of pages, as [layer, block]. The C
kernels keep keys and values in one page, and so have one region for each cache group. The other
back ends have a region for each plane. Both follow from the planes' strides, so a back end need not
describe its layout.
"""

from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor

from baton.cache_spec import CacheSpec, Plane

Indices = NDArray[np.int64]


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


class PageFormat(Struct, frozen=True):
    """A page can be copied as it is between two regions with equal formats."""

    num_bytes: int
    block_size: int
    planes: tuple[PlaneFormat, ...]


class Region(Struct, frozen=True):
    format: PageFormat
    layers: tuple[int, ...]
    num_blocks: int
    address: int
    gpu: int | None  # the device's index; None for host memory

    def locate(self, layers: tuple[int, ...], blocks: tuple[int, ...]) -> Indices:
        """The indices of these pages, layer by layer."""
        if not 0 <= min(blocks) <= max(blocks) < self.num_blocks:
            raise ValueError(f"a pool of {self.num_blocks} blocks has no block {max(blocks)}")
        rows = np.array([self.layers.index(layer) for layer in layers])
        return np.ravel(rows[:, None] * self.num_blocks + np.array(blocks))


@dataclass(frozen=True)
class OwnRegion:
    region: Region
    memory: Tensor  # [layer, block, byte]

    @property
    def pages(self) -> Tensor:
        return self.memory.flatten(0, 1)


def find_regions(spec: CacheSpec, planes: list[Tensor], tensor_index: int) -> list[OwnRegion]:
    """`planes` are the tensors of `spec.planes`, on the rank that has this tensor shard."""
    pairs = zip(spec.planes, planes, strict=True)
    regions = []
    for _, found in groupby(pairs, lambda pair: pair[1].untyped_storage().data_ptr()):
        keys, tensors = zip(*found, strict=True)
        first = min(tensors, key=Tensor.data_ptr)
        formats = tuple(
            _describe(plane, tensor, first.data_ptr(), tensor_index)
            for (_, plane), tensor in zip(keys, tensors, strict=True)
        )
        regions.append(_make_region(keys[0][0].layers, first, formats))
    return regions


def find_runs(*indices: Indices) -> tuple[Indices, Indices]:
    """Where the stretches begin in which all these arrays count up by one, and their lengths."""
    is_break = np.any([np.diff(array) != 1 for array in indices], axis=0)
    starts = np.flatnonzero(np.append(True, is_break))
    return starts, np.diff(starts, append=len(indices[0]))


def _describe(plane: Plane, tensor: Tensor, address: int, tensor_index: int) -> PlaneFormat:
    first_head = tensor_index * plane.shape[0] if plane.is_sharded else 0
    return PlaneFormat(
        plane.name,
        plane.dtype,
        heads=(first_head, first_head + plane.shape[0]),
        shape=tuple(tensor.shape[2:]),
        strides=tensor.stride()[2:],
        offset=(tensor.data_ptr() - address) // tensor.itemsize,
    )


def _make_region(
    layers: tuple[int, ...], first: Tensor, planes: tuple[PlaneFormat, ...]
) -> OwnRegion:
    _, num_blocks, block_size = first.shape[:3]
    page_bytes = first.stride(1) * first.itemsize
    memory = torch.empty(0, dtype=torch.uint8, device=first.device).set_(
        first.untyped_storage(),
        first.storage_offset() * first.itemsize,
        (len(layers), num_blocks, page_bytes),
        (num_blocks * page_bytes, page_bytes, 1),
    )
    format = PageFormat(page_bytes, block_size, planes)
    return OwnRegion(
        Region(format, layers, num_blocks, first.data_ptr(), first.device.index), memory
    )
