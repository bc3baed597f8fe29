"""Paged attention, with the online softmax of FlashAttention.

One kernel serves the tiles of chunks and the parts of decodes, with a tiling for each. A *query*
is one head of one row. The queries of a program share a KV head, so they read its cache once.
"""

# Triton has no type information.
# mypy: disable-error-code="import-untyped, untyped-decorator"

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.device_info import DeviceInfo
from baton.kernels.cuda.language import await_inputs, ceil_div, dot, padded, span
from baton.kernels.cuda.plan import (
    MAX_PARTS,
    MERGE_FIELDS,
    PART_ROWS,
    TILE_ROWS,
    WORK_FIELDS,
    CudaPlan,
)
from baton.kernels.interface import Heads

_WORK_FIELDS = tl.constexpr(WORK_FIELDS)
_MERGE_FIELDS = tl.constexpr(MERGE_FIELDS)
_MAX_PARTS = tl.constexpr(MAX_PARTS)
_PART_ROWS = tl.constexpr(PART_ROWS)
_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_SCORE = tl.constexpr(-1e30)  # Finite, so that a query that has seen no key yet gives no NaN.


def attend(
    qkv: Tensor, heads: Heads, layer: int, plan: CudaPlan, device_info: DeviceInfo
) -> Tensor:
    """Attend with the rotated queries in `qkv` to the cache, which holds this step's KV too."""
    num_heads, head_dim = heads.num_heads, heads.head_dim
    keys, values = plan.cache.keys[layer], plan.cache.values[layer]
    out = qkv.new_empty((len(qkv), num_heads * head_dim))
    tile_dim, overlap = padded(head_dim), device_info.overlaps_launches
    itemsize = max(qkv.element_size(), keys.element_size())

    def launch(work: Tensor, partials: Tensor | None, log_totals: Tensor | None) -> None:
        if partials is None:
            tiling, max_rows = device_info.chunk_tiling(tile_dim, itemsize), TILE_ROWS
        else:
            tiling, max_rows = device_info.decode_tiling(tile_dim, itemsize), PART_ROWS
        num_shares = ceil_div(max_rows * num_heads // heads.num_kv_heads, tiling.queries)
        _attend[(len(work) // WORK_FIELDS * num_shares * heads.num_kv_heads,)](
            qkv,
            keys,
            values,
            work,
            plan.tables,
            heads.sinks,
            out,
            partials,
            log_totals,
            num_heads=num_heads,
            num_kv_heads=heads.num_kv_heads,
            head_dim=head_dim,
            block_size=keys.shape[1],
            block_stride=keys.stride(0),
            window=heads.window,
            scale=math.log2(math.e) * heads.scale,  # The kernel uses exp2 in place of exp.
            num_shares=num_shares,
            tile_queries=tiling.queries,
            tile_keys=tiling.keys,
            tile_dim=tile_dim,
            overlap=overlap,
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
            launch_pdl=overlap,
        )

    if len(plan.tiles):
        launch(plan.tiles, None, None)
    if num_parts := len(plan.parts) // WORK_FIELDS:
        log_totals = qkv.new_empty((num_parts * PART_ROWS, num_heads), dtype=torch.float32)
        partials = log_totals.new_empty((*log_totals.shape, head_dim))
        launch(plan.parts, partials, log_totals)
        # An empty grid launches nothing, but it does compile the kernel.
        _merge[(len(plan.merges) // MERGE_FIELDS, num_heads)](
            plan.merges,
            partials,
            log_totals,
            out,
            num_heads,
            head_dim,
            tile_dim,
            overlap,
            launch_pdl=overlap,
        )
    return out


@triton.jit
def _attend(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    work: tl.tensor,
    tables: tl.tensor,
    sinks: tl.tensor | None,
    out: tl.tensor,
    partials: tl.tensor | None,
    log_totals: tl.tensor | None,
    num_heads: tl.constexpr,
    num_kv_heads: tl.constexpr,
    head_dim: tl.constexpr,
    block_size: tl.constexpr,
    block_stride: tl.constexpr,
    window: tl.constexpr,
    scale: tl.constexpr,
    num_shares: tl.constexpr,
    tile_queries: tl.constexpr,
    tile_keys: tl.constexpr,
    tile_dim: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """Each program takes up to `tile_queries` queries of one tile or part, for one KV head."""
    await_inputs(overlap)
    group: tl.constexpr = num_heads // num_kv_heads
    kv_head = tl.program_id(0) % num_kv_heads
    first_query = tl.program_id(0) // num_kv_heads % num_shares * tile_queries
    index = tl.program_id(0) // (num_kv_heads * num_shares)
    item = work + index * _WORK_FIELDS
    first_row, num_rows, first_position = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    table, part, num_parts = tables + tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
    if first_query >= num_rows * group:
        return

    query = first_query + tl.arange(0, tile_queries)
    offset = tl.minimum(query // group, num_rows - 1)
    row, position = (first_row + offset).to(tl.int64), first_position + offset
    head = kv_head * group + query % group
    is_real = query < num_rows * group
    dim = tl.arange(0, tile_dim)[None, :]
    inside = is_real[:, None] & (dim < head_dim)
    source = (row * (num_heads + 2 * num_kv_heads) + head) * head_dim
    q = tl.load(qkv + source[:, None] + dim, inside, 0.0)

    # Taken together, this program's queries see the positions from `start` to `end`.
    earliest = first_position + first_query // group
    end = first_position + tl.minimum((first_query + tile_queries - 1) // group + 1, num_rows)
    start = 0 if window is None else tl.maximum(earliest + 1 - window, 0)
    if partials is not None:
        part_tokens = tl.cdiv(tl.cdiv(end - start, num_parts), tile_keys) * tile_keys
        start += part * part_tokens
        end = tl.minimum(end, start + part_tokens)
        bounds = (start, start, start, end)
    else:
        # Every query of a chunk sees the keys of the middle stretch, so those need no mask.
        middle = start
        if window is not None:
            middle += tl.cdiv(tl.maximum(end - window - start, 0), tile_keys) * tile_keys
            middle = tl.minimum(middle, end)
        num_unmasked = tl.maximum(earliest + 1 - middle, 0) // tile_keys * tile_keys
        bounds = (start, middle, middle + num_unmasked, end)

    mixed = tl.zeros([tile_queries, tile_dim], tl.float32)
    peak = tl.full([tile_queries], _NO_SCORE, tl.float32)
    total = tl.zeros([tile_queries], tl.float32)
    if sinks is not None:  # The first part counts the sink, as a key whose value is zero.
        peak = tl.where(part == 0, tl.load(sinks + head) * _LOG2_E, peak)
        total = tl.where(part == 0, total + 1, total)
    first_stretch: tl.constexpr = 2 if partials is not None else 1 if window is None else 0
    for stretch in tl.static_range(first_stretch, 3):
        for first in span(bounds[stretch], bounds[stretch + 1], tile_keys):
            seen = first + tl.arange(0, tile_keys)
            exists = tl.full([tile_keys], True, tl.int1)
            if stretch != 1:
                exists = seen < bounds[stretch + 1]
            unsigned = seen.to(tl.uint32)  # Signed division takes more instructions.
            block = tl.load(table + unsigned // block_size, exists, 0).to(tl.int64)
            slot = (unsigned % block_size).to(tl.int64)
            place = block * block_stride + (slot * num_kv_heads + kv_head) * head_dim
            address = place[:, None] + dim
            readable = exists[:, None] & (dim < head_dim)
            k = tl.load(keys + address, readable, 0.0).to(q.dtype)
            v = tl.load(values + address, readable, 0.0).to(q.dtype)
            scores = dot(q, tl.trans(k))
            if stretch != 1:
                distance = position[:, None] - seen[None, :]
                visible = exists[None, :] & (distance >= 0)
                if window is not None:
                    visible &= distance < window
                scores = tl.where(visible, scores, -float("inf"))
            mixed, peak, total = _online_softmax(mixed, peak, total, scores, v, scale)

    total = tl.maximum(total, 1e-30)  # A part may hold no key that a query sees.
    mixed /= total[:, None]
    target = (row * num_heads + head) * head_dim
    tl.store(out + target[:, None] + dim, mixed, inside & (num_parts == 1))
    if partials is not None:
        target = (index.to(tl.int64) * _PART_ROWS + offset) * num_heads + head
        tl.store(partials + target[:, None] * head_dim + dim, mixed, inside & (num_parts > 1))
        tl.store(log_totals + target, peak + tl.log2(total), is_real)


@triton.jit
def _online_softmax(
    mixed: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    scores: tl.tensor,
    v: tl.tensor,
    scale: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add keys to a running softmax, whose sums are kept relative to the highest score so far."""
    new_peak = tl.maximum(peak, tl.max(scores, axis=1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    mixed = dot(weights.to(v.dtype), v, mixed * decay[:, None])
    return mixed, new_peak, total * decay + tl.sum(weights, axis=1)


@triton.jit
def _merge(
    merges: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    num_heads: tl.constexpr,
    head_dim: tl.constexpr,
    tile_dim: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """Each program averages the parts of one query, weighted by their softmax totals."""
    await_inputs(overlap)
    item, head = merges + tl.program_id(0) * _MERGE_FIELDS, tl.program_id(1)
    row, first, num_parts = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    if num_parts == 0:
        return
    part, dim = tl.arange(0, _MAX_PARTS), tl.arange(0, tile_dim)
    source = (first + part * _PART_ROWS).to(tl.int64) * num_heads + head
    log_total = tl.load(log_totals + source, part < num_parts, _NO_SCORE)
    inside = (part < num_parts)[:, None] & (dim < head_dim)[None, :]
    mixed = tl.load(partials + source[:, None] * head_dim + dim[None, :], inside, 0.0)
    weights = tl.exp2(log_total - tl.max(log_total))
    merged = tl.sum(mixed * weights[:, None], axis=0) / tl.sum(weights)
    tl.store(out + (row.to(tl.int64) * num_heads + head) * head_dim + dim, merged, dim < head_dim)
