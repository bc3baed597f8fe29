"""Paged attention, with the online softmax of FlashAttention.

One kernel serves the tiles of chunks and the parts of decodes, with a tiling for each. A *query*
is one head of one row. The queries of a program share a KV head, so they read its cache once.
A latent cache has a single KV head, whose keys are also its values.

In deterministic mode, decodes run as tiles too, and the keys are taken in groups that begin at
fixed positions. A group that a query does not see leaves its sums exactly as they were, so its
result does not depend on the rows that share its tile.
"""

# Triton has no type information.
# mypy: disable-error-code="import-untyped, untyped-decorator"

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.device_info import DeviceInfo
from baton.kernels.cuda.language import await_inputs, ceil_div, dot, padded, span, split_width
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
_MERGE_DIM = 128
LOG2_E = tl.constexpr(math.log2(math.e))
NO_SCORE = tl.constexpr(-1e30)  # Finite, so that a query that has seen no key yet gives no NaN.


def attend(
    qkv: Tensor, heads: Heads, layer: int, plan: CudaPlan, device_info: DeviceInfo
) -> Tensor:
    """Attend with the rotated queries in `qkv` to the cache, which holds this step's KV too."""
    num_heads, head_dim = heads.num_heads, heads.head_dim
    keys, values, key_scales, value_scales = plan.planes(layer)
    out = qkv.new_empty((len(qkv), num_heads * head_dim))
    (tile_dim, tail_dim), overlap = split_width(head_dim), device_info.overlaps_launches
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
            key_scales,
            value_scales,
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
            table_stride=plan.tables.stride(0),
            window=heads.window,
            soft_cap=heads.soft_cap and heads.soft_cap / heads.scale,
            scale=math.log2(math.e) * heads.scale,  # The kernel uses exp2 in place of exp.
            num_shares=num_shares,
            tile_queries=tiling.queries,
            tile_keys=tiling.keys,
            tile_dim=tile_dim,
            tail_dim=tail_dim,
            is_deterministic=device_info.is_deterministic,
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
        _merge[(len(plan.merges) // MERGE_FIELDS, num_heads, ceil_div(head_dim, _MERGE_DIM))](
            plan.merges,
            partials,
            log_totals,
            out,
            num_heads,
            head_dim,
            min(padded(head_dim), _MERGE_DIM),
            overlap,
            launch_pdl=overlap,
        )
    return out


@triton.jit(do_not_specialize_on_alignment=["tables"])
def _attend(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor | None,
    key_scales: tl.tensor | None,
    value_scales: tl.tensor | None,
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
    table_stride: tl.constexpr,
    window: tl.constexpr,
    soft_cap: tl.constexpr,  # of the scores before they are scaled
    scale: tl.constexpr,
    num_shares: tl.constexpr,
    tile_queries: tl.constexpr,
    tile_keys: tl.constexpr,
    tile_dim: tl.constexpr,
    tail_dim: tl.constexpr,
    is_deterministic: tl.constexpr,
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
    table = tables + tl.load(item + 3) * table_stride
    part, num_parts = tl.load(item + 4), tl.load(item + 5)
    if first_query >= num_rows * group:
        return

    query = first_query + tl.arange(0, tile_queries)
    offset = tl.minimum(query // group, num_rows - 1)
    row, position = (first_row + offset).to(tl.int64), first_position + offset
    head = kv_head * group + query % group
    is_real = query < num_rows * group
    dim = tl.arange(0, tile_dim)[None, :]
    inside = is_real[:, None] & (dim < head_dim)
    num_all_heads: tl.constexpr = num_heads + num_kv_heads * (1 if values is None else 2)
    source = qkv + ((row * num_all_heads + head) * head_dim)[:, None]
    q = tl.load(source + dim, inside, 0.0)
    if tail_dim:
        tail = tile_dim + tl.arange(0, tail_dim)[None, :]
        in_tail = is_real[:, None] & (tail < head_dim)
        q_tail = tl.load(source + tail, in_tail, 0.0)
        mixed_tail = tl.zeros([tile_queries, tail_dim], tl.float32)

    # Taken together, this program's queries see the positions from `start` to `end`.
    earliest = first_position + first_query // group
    end = first_position + tl.minimum((first_query + tile_queries - 1) // group + 1, num_rows)
    start = 0 if window is None else tl.maximum(earliest + 1 - window, 0)
    if partials is not None:
        part_tokens = tl.cdiv(tl.cdiv(end - start, num_parts), tile_keys) * tile_keys
        start += part * part_tokens
        end = tl.minimum(end, start + part_tokens)
        bounds = (start, start, start, end)
    elif is_deterministic:
        bounds = (start, start, start // tile_keys * tile_keys, end)
    else:
        # Every query of a chunk sees the keys of the middle stretch, so those need no mask.
        middle = start
        if window is not None:
            middle += tl.cdiv(tl.maximum(end - window - start, 0), tile_keys) * tile_keys
            middle = tl.minimum(middle, end)
        num_unmasked = tl.maximum(earliest + 1 - middle, 0) // tile_keys * tile_keys
        bounds = (start, middle, middle + num_unmasked, end)

    mixed = tl.zeros([tile_queries, tile_dim], tl.float32)
    peak = tl.full([tile_queries], NO_SCORE, tl.float32)
    total = tl.zeros([tile_queries], tl.float32)
    if sinks is not None:  # The first part counts the sink, as a key whose value is zero.
        peak = tl.where(part == 0, tl.load(sinks + head) * LOG2_E, peak)
        total = tl.where(part == 0, total + 1, total)
    is_all_masked: tl.constexpr = partials is not None or is_deterministic
    first_stretch: tl.constexpr = 2 if is_all_masked else 1 if window is None else 0
    for stretch in tl.static_range(first_stretch, 3):
        for first in span(bounds[stretch], bounds[stretch + 1], tile_keys):
            seen = first + tl.arange(0, tile_keys)
            exists = tl.full([tile_keys], True, tl.int1)
            if stretch != 1:
                exists = seen < bounds[stretch + 1]
            if is_deterministic:
                exists &= seen >= start  # Blocks before the window may hold anything.
            unsigned = seen.to(tl.uint32)  # Signed division takes more instructions.
            block = tl.load(table + unsigned // block_size * table_stride, exists, 0).to(tl.int64)
            slot = (unsigned % block_size).to(tl.int64) * num_kv_heads + kv_head
            place = (block[:, None], slot[:, None], exists[:, None])
            k = _read(keys, key_scales, place, dim, head_dim, block_stride).to(q.dtype)
            v = k
            if values is not None:
                v = _read(values, value_scales, place, dim, head_dim, block_stride).to(q.dtype)
            scores = dot(q, tl.trans(k))
            if tail_dim:
                k_tail = _read(keys, key_scales, place, tail, head_dim, block_stride).to(q.dtype)
                scores = dot(q_tail, tl.trans(k_tail), scores)
            if soft_cap is not None:  # tanh(z) equals 2 * sigmoid(2z) - 1.
                scores = soft_cap * (2 * tl.sigmoid(scores * (2 / soft_cap)) - 1)
            if stretch != 1:
                distance = position[:, None] - seen[None, :]
                visible = exists[None, :] & (distance >= 0)
                if window is not None:
                    visible &= distance < window
                scores = tl.where(visible, scores, -float("inf"))
            weights, decay, peak, total = online_softmax(peak, total, scores, scale)
            mixed = dot(weights.to(q.dtype), v, mixed * decay)
            if tail_dim:
                v_tail = k_tail
                if values is not None:
                    v_tail = _read(values, value_scales, place, tail, head_dim, block_stride)
                mixed_tail = dot(weights.to(q.dtype), v_tail.to(q.dtype), mixed_tail * decay)

    total = tl.maximum(total, 1e-30)  # A part may hold no key that a query sees.
    mixed /= total[:, None]
    target = out + ((row * num_heads + head) * head_dim)[:, None]
    tl.store(target + dim, mixed, inside & (num_parts == 1))
    if tail_dim:
        mixed_tail /= total[:, None]
        tl.store(target + tail, mixed_tail, in_tail & (num_parts == 1))
    if partials is not None:
        own = (index.to(tl.int64) * _PART_ROWS + offset) * num_heads + head
        tl.store(log_totals + own, peak + tl.log2(total), is_real)
        tl.store(partials + own[:, None] * head_dim + dim, mixed, inside & (num_parts > 1))
        if tail_dim:
            tl.store(
                partials + own[:, None] * head_dim + tail, mixed_tail, in_tail & (num_parts > 1)
            )


@triton.jit
def _read(
    plane: tl.tensor,
    scales: tl.tensor | None,
    place: tl.tuple,
    dim: tl.tensor,
    head_dim: tl.constexpr,
    block_stride: tl.constexpr,
) -> tl.tensor:
    """These elements of some tokens' keys or values. An int8 cache has a scale for each."""
    block, slot, exists = place
    vectors = tl.load(
        plane + block * block_stride + slot * head_dim + dim, exists & (dim < head_dim), 0
    )
    if scales is not None:  # A block has four bytes of codes for each float32.
        vectors = vectors.to(tl.float32) * tl.load(
            scales + block * (block_stride // 4) + slot, exists, 0.0
        )
    return vectors


@triton.jit
def online_softmax(
    peak: tl.tensor, total: tl.tensor, scores: tl.tensor, scale: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Add keys to a running softmax, whose sums are kept relative to the highest score so far.

    Returns the keys' weights, the factor for all earlier sums, and the new peak and total.
    """
    new_peak = tl.maximum(peak, tl.max(scores, axis=1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    return weights, decay[:, None], new_peak, total * decay + tl.sum(weights, axis=1)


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
    part, dim = tl.arange(0, _MAX_PARTS), tl.program_id(2) * tile_dim + tl.arange(0, tile_dim)
    source = (first + part * _PART_ROWS).to(tl.int64) * num_heads + head
    log_total = tl.load(log_totals + source, part < num_parts, NO_SCORE)
    inside = (part < num_parts)[:, None] & (dim < head_dim)[None, :]
    mixed = tl.load(partials + source[:, None] * head_dim + dim[None, :], inside, 0.0)
    weights = tl.exp2(log_total - tl.max(log_total))
    merged = tl.sum(mixed * weights[:, None], axis=0) / tl.sum(weights)
    tl.store(out + (row.to(tl.int64) * num_heads + head) * head_dim + dim, merged, dim < head_dim)
