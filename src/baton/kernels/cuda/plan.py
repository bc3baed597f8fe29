"""Turns a batch into lists of work, packed into one array so that one copy uploads them.

Whatever varies between steps reaches a kernel through these lists, as the size of its grid, or as
an argument on which Triton is told not to specialise. So Triton never compiles for a request.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import accumulate
from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from baton.kernels.cuda.device_info import DeviceInfo
from baton.kernels.cuda.language import ceil_div
from baton.kernels.steps import Batch, Cache, Ints, PassPlan, Plan, StatePlan

_Plan = TypeVar("_Plan", "CudaPlan", StatePlan, "AdapterPlan")
_STATE_LISTS = ("row_starts", "lengths", "state_sources", "state_rows", "state_targets")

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


ADAPTER_ROWS = 16  # The rows of each adapter are gathered into tiles of this many.

Lists = dict[str, Ints]
"""A step's work, by the names of the plans' fields. In each list a zero means nothing to do.

The block tables come last, because no kernel's grid depends on their size. They are interleaved, as
[sequence, block, table], so that each table's first entry has a fixed address.
"""


@dataclass(frozen=True)
class CudaPlan(Plan):
    table_starts: Tensor  # for each row, where its sequence begins in `tables`, plus one
    tiles: Tensor
    parts: Tensor
    merges: Tensor
    tables: Tensor

    def planes(self, layer: int) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """The keys, and any values, key scales and value scales."""
        own = {name: plane[layer] for name, plane in self.cache.planes.items()}
        scales = own.get("key scales"), own.get("value scales")
        return self.cache.keys[layer], own.get("values"), *scales


@dataclass(frozen=True)
class AdapterPlan:
    adapter_rows: Tensor  # for each tile, its rows plus one
    adapter_slots: Tensor  # for each tile, its slot plus one
    max_rank: int


class Bucket(NamedTuple):
    """The most that a step may have of each thing, if it is to fit a CUDA graph.

    Neither the card nor the contexts' lengths matter, so all tensor shards choose the same bucket.
    """

    num_rows: int
    num_adapters: int
    num_chunks: int
    num_sampled: int  # bounds both the rows that want logits and the rows of decodes
    num_saves: int  # of recurrent state

    @classmethod
    def of(cls, batch: Batch) -> "Bucket":
        counts = np.diff(batch.row_starts)
        decodes = counts[counts <= DECODE_ROWS]
        return cls(
            num_rows=len(batch.tokens),
            num_adapters=len(set(batch.adapters.tolist()) - {0}),
            num_chunks=len(counts) - len(decodes),
            num_sampled=max(len(batch.logit_rows), int(decodes.sum())),
            num_saves=len(batch.state_rows),
        )


class Planner:
    """Plans passes over these caches. `state_memory` is the pool, if there are recurrent layers."""

    def __init__(
        self, caches: Sequence[Cache], state_memory: Tensor | None, device_info: DeviceInfo
    ) -> None:
        self._caches, self._state_memory = caches, state_memory
        self._splits = not device_info.is_deterministic
        # This many parts fill the GPU, since each KV head of a part is a program.
        num_kv_heads = caches[0].keys.shape[3] if caches else 1
        self._num_spare = ceil_div(device_info.num_decode_programs, num_kv_heads)

    def list_work(self, batch: Batch) -> Lists:
        chunks: list[_Rows] = []
        decodes: list[_Rows] = []
        row_starts, width = batch.row_starts.tolist(), batch.block_tables.shape[2]
        for i, length in enumerate(batch.lengths.tolist()):
            row, num_rows = row_starts[i], row_starts[i + 1] - row_starts[i]
            rows = (row, num_rows, length - num_rows, i * width)
            (decodes if self._splits and num_rows <= DECODE_ROWS else chunks).append(rows)
        parts, merges = _cut_contexts(_cut_rows(decodes, PART_ROWS), self._num_spare)
        table_starts = np.arange(len(batch.lengths), dtype=np.int32) * width + 1
        lists = {
            "tokens": batch.tokens,
            "positions": batch.positions(),
            "logit_rows": batch.logit_rows,
            "is_long": batch.for_each_row(batch.are_long),
            "table_starts": batch.for_each_row(table_starts),
            "tiles": _cut_chunks(chunks),
            "parts": parts,
            "merges": merges,
            **_gather_adapters(batch),
        }
        if self._state_memory is not None:
            lists |= {name: getattr(batch, name) for name in _STATE_LISTS}
            lists["save_starts"] = batch.save_starts()
        return lists | {"tables": batch.block_tables.transpose(1, 2, 0)}

    def size_lists(self, bucket: Bucket, state_blocks: int) -> dict[str, int]:
        """The length of each list but the tables, such that any step of the bucket fits."""
        num_rows, num_adapters, num_chunks, num_sampled, num_saves = bucket
        num_tiles = num_chunks + num_rows // TILE_ROWS if num_chunks else 0
        num_parts = min(num_sampled + self._num_spare, num_sampled * MAX_PARTS)
        num_merges = min(num_sampled, self._num_spare // 2 * PART_ROWS)
        if not self._splits:
            num_tiles, num_parts, num_merges = num_tiles + num_sampled, 0, 0
        num_gathered = min(num_rows, num_adapters + num_rows // ADAPTER_ROWS) if num_adapters else 0
        num_sequences = num_chunks + num_sampled
        return dict.fromkeys(("tokens", "positions", "is_long", "table_starts"), num_rows) | {
            "logit_rows": num_sampled,
            "tiles": num_tiles * WORK_FIELDS,
            "parts": num_parts * WORK_FIELDS,
            "merges": num_merges * MERGE_FIELDS,
            "adapter_rows": num_gathered * ADAPTER_ROWS,
            "adapter_slots": num_gathered,
            "row_starts": num_sequences + 1,
            "save_starts": num_sequences + 1,
            "lengths": num_sequences,
            "state_sources": num_sequences * state_blocks,
            "state_rows": num_saves,
            "state_targets": num_saves * state_blocks,
        }

    def unpack(
        self, packed: Tensor, sizes: dict[str, int], num_tables: int, max_rank: int
    ) -> PassPlan:
        """The plans, as views of the packed lists. `max_rank` bounds the adapters' ranks."""
        starts = find_starts(sizes)
        lists = {name: packed[starts[name] : starts[name] + size] for name, size in sizes.items()}

        def build(kind: type[_Plan], **others: object) -> _Plan:
            own = {f.name: lists[f.name] for f in fields(kind) if f.name not in others}
            return kind(**own, **others)  # type: ignore[arg-type]

        tables, state = packed[starts["tables"] :], None
        plans = [
            build(CudaPlan, cache=cache, tables=tables[cache.table :: num_tables])
            for cache in self._caches
        ]
        if (memory := self._state_memory) is not None:
            sources = lists["state_sources"].view(sizes["lengths"], -1)
            state = build(StatePlan, memory=memory, state_sources=sources)
        adapters = build(AdapterPlan, max_rank=max_rank) if sizes["adapter_slots"] else None
        return PassPlan(plans, state, adapters, lists["is_long"] if sizes["is_long"] else None)


def exact_sizes(lists: Lists) -> dict[str, int]:
    return {name: array.size for name, array in lists.items() if name != "tables"}


def find_starts(sizes: dict[str, int]) -> dict[str, int]:
    """Where each list begins in the packed array."""
    aligned = (size + -size % ALIGNMENT for size in sizes.values())
    return dict(zip([*sizes, "tables"], accumulate(aligned, initial=0), strict=True))


def pack(lists: Lists, sizes: dict[str, int]) -> Ints:
    starts = find_starts(sizes)
    packed = np.zeros(starts["tables"] + lists["tables"].size, np.int32)
    for name, array in lists.items():
        packed[starts[name] : starts[name] + array.size] = array.ravel()
    return packed


def _gather_adapters(batch: Batch) -> Lists:
    of_rows, rows, slots = batch.for_each_row(batch.adapters), list[int](), list[int]()
    for slot in set(batch.adapters.tolist()) - {0}:
        rows += (np.flatnonzero(of_rows == slot) + 1).tolist()
        rows += [0] * (-len(rows) % ADAPTER_ROWS)
        slots += [slot] * (len(rows) // ADAPTER_ROWS - len(slots))
    return {"adapter_rows": np.array(rows, np.int32), "adapter_slots": np.array(slots, np.int32)}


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
