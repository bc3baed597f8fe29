"""Sparse attention: the indexer's choice of entries, and attention to the chosen ones."""

# Triton has no type information.
# mypy: disable-error-code="import-untyped, untyped-decorator"

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.attention import LOG2_E, NO_SCORE, online_softmax
from baton.kernels.cuda.language import ceil_div, dot, padded, span, split_width
from baton.kernels.steps import Entries

_MAX_SCORES = 1 << 24  # at a time, which bounds the memory that a long prompt takes
_KEYS = tl.constexpr(64)  # that one program scores
_HEADS = tl.constexpr(16)  # that one program attends with
_IDS = tl.constexpr(16)  # in one turn of its loop
_LAST_ID = 2**31 - 1


def choose_entries(
    queries: Tensor, weights: Tensor, keys: Entries, counts: Tensor, top_k: int
) -> Tensor:
    """Each score is packed with its id into one integer, so that torch's top-k meets no tie."""
    num_rows, num_heads, width = queries.shape
    ids, num_keys = counts.new_empty((num_rows, top_k)), max(keys.most_complete, top_k, 1)
    arguments = queries.contiguous(), weights.contiguous(), counts, keys.plan.sequences
    for first in range(0, num_rows, step := max(1, _MAX_SCORES // num_keys)):
        rows = slice(first, min(first + step, num_rows))
        ranked = counts.new_empty((rows.stop - first, num_keys), dtype=torch.int64)
        _score_keys[(len(ranked), ceil_div(num_keys, _KEYS.value))](
            *arguments,
            _describe(keys),
            ranked,
            first,
            num_keys,
            keys.plan.tables.shape[1],
            num_heads,
            width,
            padded(num_heads),
            padded(width),
        )
        best = (_LAST_ID - (ranked.topk(top_k, sorted=False).values & _LAST_ID)).sort().values
        ids[rows] = best.where(best < counts[rows, None], -1)
    return ids


def attend_chosen(
    queries: Tensor, sources: Sequence[tuple[Entries, Tensor]], scale: float, sinks: Tensor | None
) -> Tensor:
    num_rows, num_heads, width = queries.shape
    out, plan = queries.new_empty(queries.shape), sources[0][0].plan
    _attend_chosen[(num_rows, ceil_div(num_heads, _HEADS.value))](
        queries.contiguous(),
        plan.sequences,
        tuple(_describe(entries) for entries, _ in sources),
        tuple(ids.contiguous() for _, ids in sources),
        sinks,
        out,
        sources[0][1].shape[1],
        sources[-1][1].shape[1],
        plan.tables.shape[1],
        math.log2(math.e) * scale,
        num_heads,
        width,
        *split_width(width),
        num_stages=2,
    )
    return out


def _describe(entries: Entries) -> tuple[object, ...]:
    pages = entries.pages
    sizes = pages.shape[1], pages.stride(0), entries.stride
    return pages, entries.plan.tables, *map(tl.constexpr, sizes)


@triton.jit(do_not_specialize=["first_row", "num_keys", "table_width"])
def _score_keys(
    queries: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    sequences: tl.tensor,
    keys: tl.tuple,
    ranked: tl.tensor,
    first_row: int,
    num_keys: int,
    table_width: int,
    num_heads: tl.constexpr,
    width: tl.constexpr,
    tile_heads: tl.constexpr,
    tile_dim: tl.constexpr,
) -> None:
    row = first_row + tl.program_id(0).to(tl.int64)
    id, count = tl.program_id(1) * _KEYS + tl.arange(0, _KEYS), tl.load(counts + row)
    scores = tl.full([_KEYS], -float("inf"), tl.float32)
    if tl.program_id(1) * _KEYS < count:
        head, dim = tl.arange(0, tile_heads)[:, None], tl.arange(0, tile_dim)[None, :]
        at = row * num_heads + head
        q = tl.load(queries + at * width + dim, (head < num_heads) & (dim < width), 0.0)
        entry = _locate(*keys, tl.load(sequences + row) * table_width, id, id < count)
        k = tl.load(entry + dim, (id < count)[:, None] & (dim < width), 0.0).to(q.dtype)
        by_head = tl.maximum(dot(q, tl.trans(k)), 0.0) * tl.load(
            weights + at, head < num_heads, 0.0
        )
        scores = tl.where(id < count, tl.sum(by_head, axis=0), scores)
    bits = scores.to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # These compare as the floats do.
    own = ranked + tl.program_id(0).to(tl.int64) * num_keys + id
    tl.store(own, ordered.to(tl.int64) << 32 | (0x7FFFFFFF - id).to(tl.int64), id < num_keys)


@triton.jit(do_not_specialize=["num_first", "num_second", "table_width"])
def _attend_chosen(
    queries: tl.tensor,
    sequences: tl.tensor,
    sources: tl.tuple,
    ids: tl.tuple,
    sinks: tl.tensor | None,
    out: tl.tensor,
    num_first: int,  # the ids that each row has for the first source
    num_second: int,
    table_width: int,
    scale: tl.constexpr,
    num_heads: tl.constexpr,
    width: tl.constexpr,
    tile_dim: tl.constexpr,
    tail_dim: tl.constexpr,
) -> None:
    """Each program takes some heads of one row."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * _HEADS + tl.arange(0, _HEADS)
    table_start, is_real = tl.load(sequences + row) * table_width, head[:, None] < num_heads
    at, dim = (row * num_heads + head[:, None]) * width, tl.arange(0, tile_dim)[None, :]
    q = tl.load(queries + at + dim, is_real & (dim < width), 0.0)
    mixed = tl.zeros([_HEADS, tile_dim], tl.float32)
    if tail_dim:
        tail = tile_dim + tl.arange(0, tail_dim)[None, :]
        q_tail = tl.load(queries + at + tail, is_real & (tail < width), 0.0)
        mixed_tail = tl.zeros([_HEADS, tail_dim], tl.float32)
    peak, total = tl.full([_HEADS], NO_SCORE, tl.float32), tl.zeros([_HEADS], tl.float32)
    if sinks is not None:
        peak, total = tl.load(sinks + head, head < num_heads, 0.0) * LOG2_E, total + 1

    for index in tl.static_range(len(sources)):
        count = num_first if index == 0 else num_second
        for first in span(0, count, _IDS):
            nth = first + tl.arange(0, _IDS)
            id = tl.load(ids[index] + row * count + nth, nth < count, -1)
            entry = _locate(*sources[index], table_start, id, id >= 0)
            k = tl.load(entry + dim, (id >= 0)[:, None] & (dim < width), 0.0).to(q.dtype)
            scores = dot(q, tl.trans(k))
            if tail_dim:
                k_tail = tl.load(entry + tail, (id >= 0)[:, None] & (tail < width), 0.0).to(q.dtype)
                scores = dot(q_tail, tl.trans(k_tail), scores)
            scores = tl.where((id >= 0)[None, :], scores, -float("inf"))
            weights, decay, peak, total = online_softmax(peak, total, scores, scale)
            mixed = dot(weights.to(q.dtype), k, mixed * decay)
            if tail_dim:
                mixed_tail = dot(weights.to(q.dtype), k_tail, mixed_tail * decay)
    tl.store(out + at + dim, mixed / total[:, None], is_real & (dim < width))
    if tail_dim:
        tl.store(out + at + tail, mixed_tail / total[:, None], is_real & (tail < width))


@triton.jit
def _locate(
    pages: tl.tensor,
    tables: tl.tensor,
    per_block: tl.constexpr,
    block_stride: tl.constexpr,
    entry_stride: tl.constexpr,
    table_start: tl.tensor,
    id: tl.tensor,
    exists: tl.tensor,
) -> tl.tensor:
    """The address of each of a sequence's entries, as a column."""
    block = tl.load(tables + table_start + id // per_block, exists, 0).to(tl.int64)
    return (pages + block * block_stride + id % per_block * entry_stride)[:, None]
