"""Turns a batch into lists of work, packed into one array so that one copy uploads them.

Whatever varies between steps reaches a kernel through these lists or as the size of its grid.
No argument varies, so Triton has nothing to specialise on and never compiles for a request.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from baton.kernels.cuda.device_info import DeviceInfo
from baton.kernels.cuda.language import ceil_div
from baton.kernels.steps import Batch, Cache, Ints, Plan

_Rows = tuple[int, int, int, int]  # first row, rows, first position, start in `tables`

# A sequence with up to this many rows in a step counts as a decode, which may include draft tokens.
# A sequence with more rows counts as a prefill chunk.
DECODE_ROWS = 16
TILE_ROWS = 128  # A chunk is cut into tiles of this many rows.
PART_ROWS = 4  # A decode is cut into groups of this many rows, which read the cache together.
# As in Flash-Decoding, a group's context is split into parts whose results are merged afterwards.
MAX_PARTS = 64
_MIN_PART_TOKENS = 64

WORK_FIELDS = 6
"""The integers that describe a tile or a part: `_Rows`, the part's index, the number of parts."""

MERGE_FIELDS = 3
"""The integers that describe a merge: the row, its first partial result, the number of its parts.

Each part writes up to `PART_ROWS` partial results, one for each of its rows.
"""

ALIGNMENT = 4  # Triton compiles a second kernel for a pointer that is not a multiple of 16 bytes.


class Lists(NamedTuple):
    """A step's work. In each list a zero means nothing to do, so zeros can pad it."""

    tokens: Ints
    positions: Ints
    slot_mapping: Ints  # the cache slot for each row's KV, plus one so that zero means padding
    logit_rows: Ints
    tiles: Ints
    parts: Ints
    merges: Ints
    tables: Ints  # The block tables come last, because no kernel's grid depends on their size.


class Sizes(NamedTuple):
    """The length of each of the `Lists` but `tables`. A CUDA graph's bucket is one of these."""

    tokens: int
    positions: int
    slot_mapping: int
    logit_rows: int
    tiles: int
    parts: int
    merges: int


@dataclass(frozen=True)
class CudaPlan(Plan):
    """The lists on the device."""

    slot_mapping: Tensor
    tiles: Tensor
    parts: Tensor
    merges: Tensor
    tables: Tensor


def list_work(batch: Batch, cache: Cache, device_info: DeviceInfo) -> Lists:
    positions = batch.positions()
    chunks: list[_Rows] = []
    decodes: list[_Rows] = []
    row_starts, width = batch.row_starts.tolist(), batch.block_tables.shape[2]
    for i, length in enumerate(batch.lengths.tolist()):
        row, num_rows = row_starts[i], row_starts[i + 1] - row_starts[i]
        rows = (row, num_rows, length - num_rows, i * width)
        (decodes if num_rows <= DECODE_ROWS else chunks).append(rows)
    parts, merges = _cut_contexts(_cut_rows(decodes, PART_ROWS), _num_spare(cache, device_info))
    return Lists(
        tokens=batch.tokens,
        positions=positions,
        slot_mapping=_map_slots(batch, positions, cache),
        logit_rows=batch.logit_rows,
        tiles=_cut_chunks(chunks),
        parts=parts,
        merges=merges,
        tables=batch.block_tables[cache.table],
    )


def move_work(lists: Lists, batch: Batch, cache: Cache) -> Lists:
    """The same work on another cache."""
    slot_mapping = _map_slots(batch, lists.positions, cache)
    return lists._replace(slot_mapping=slot_mapping, tables=batch.block_tables[cache.table])


def exact_sizes(lists: Lists) -> Sizes:
    return Sizes(*(array.size for array in lists[:-1]))


def bucket_for(
    num_rows: int, num_sampled: int, num_chunks: int, cache: Cache, device_info: DeviceInfo
) -> Sizes:
    """Sizes that fit any step within these counts, however long its contexts are.

    `num_sampled` bounds both the rows that want logits and the rows of decodes.
    """
    num_sampled, num_spare = min(num_sampled, num_rows), _num_spare(cache, device_info)
    num_tiles = num_chunks + num_rows // TILE_ROWS if num_chunks else 0
    return Sizes(
        tokens=num_rows,
        positions=num_rows,
        slot_mapping=num_rows,
        logit_rows=num_sampled,
        tiles=num_tiles * WORK_FIELDS,
        parts=min(num_sampled + num_spare, num_sampled * MAX_PARTS) * WORK_FIELDS,
        merges=min(num_sampled, num_spare // 2 * PART_ROWS) * MERGE_FIELDS,
    )


def starts(sizes: Sizes) -> list[int]:
    """Where each list begins in the packed array."""
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + ceil_div(size, ALIGNMENT) * ALIGNMENT)
    return offsets


def pack(lists: Lists, sizes: Sizes) -> Ints:
    offsets = starts(sizes)
    packed = np.zeros(offsets[-1] + lists.tables.size, np.int32)
    for array, start in zip(lists, offsets, strict=True):
        packed[start : start + array.size] = array.ravel()
    return packed


def unpack(packed: Tensor, sizes: Sizes, cache: Cache) -> CudaPlan:
    *offsets, tables_start = starts(sizes)
    lists = {
        name: packed[start : start + size]
        for name, start, size in zip(Sizes._fields, offsets, sizes, strict=True)
    }
    return CudaPlan(cache=cache, tables=packed[tables_start:], **lists)


def _map_slots(batch: Batch, positions: Ints, cache: Cache) -> Ints:
    sequences = np.arange(len(batch.lengths)).repeat(batch.row_starts[1:] - batch.row_starts[:-1])
    block_size = cache.keys.shape[2]
    blocks: Ints = batch.block_tables[cache.table, sequences, positions // block_size]
    return blocks * block_size + positions % block_size + 1


def _num_spare(cache: Cache, device_info: DeviceInfo) -> int:
    """How many parts fill the GPU, given that each KV head of a part is a program."""
    return ceil_div(device_info.num_decode_programs, cache.keys.shape[3])


def _cut_rows(sequences: list[_Rows], most: int) -> list[_Rows]:
    return [
        (row + done, min(most, num_rows - done), position + done, table)
        for row, num_rows, position, table in sequences
        for done in range(0, num_rows, most)
    ]


def _cut_chunks(chunks: list[_Rows]) -> Ints:
    tiles = [(*rows, 0, 1) for rows in _cut_rows(chunks, TILE_ROWS)]
    # Tiles at late positions read the most KV. They start first, so that short ones fill the gaps.
    return np.array(sorted(tiles, key=lambda tile: -tile[2]), np.int32)


def _cut_contexts(groups: list[_Rows], num_spare: int) -> tuple[Ints, Ints]:
    """Cut contexts into parts of like length, so that a long one does not hold up the step.

    Each number of parts is rounded down, so the split contexts have at most `num_spare` in all.
    """
    num_tokens = sum(position for _, _, position, _ in groups)
    part_tokens = max(_MIN_PART_TOKENS, ceil_div(num_tokens, num_spare))
    parts: list[int] = []
    merges: list[int] = []
    for row, num_rows, position, table in groups:
        if position < 2 * part_tokens:
            parts += (row, num_rows, position, table, 0, 1)
            continue
        num_parts = min(position // part_tokens, MAX_PARTS)
        for offset in range(num_rows):
            merges += (row + offset, len(parts) // WORK_FIELDS * PART_ROWS + offset, num_parts)
        for part in range(num_parts):
            parts += (row, num_rows, position, table, part, num_parts)
    return np.array(parts, np.int32), np.array(merges, np.int32)
