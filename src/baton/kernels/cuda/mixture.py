"""A mixture of experts, with launches that do not depend on what the router chooses.

A *pair* is a row and one of its experts. The pairs are sorted by expert on the device, two grouped
products run all experts, and each row adds up its pairs in the router's order. Nothing waits for
the host, so a CUDA graph can record it all.
"""

# Triton has no type information.
# mypy: disable-error-code="import-untyped, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.device_info import DeviceInfo
from baton.kernels.cuda.language import await_inputs, ceil_div, padded, softplus, span
from baton.kernels.cuda.products import Groups
from baton.kernels.options import Routing

_TILE = 1024
_INFINITY = tl.constexpr(float("inf"))
_NONE = tl.constexpr(1 << 30)


def route(
    logits: Tensor, routing: Routing, bias: Tensor | None, device_info: DeviceInfo
) -> tuple[Tensor, Tensor]:
    (num_rows, num_experts), overlap = logits.shape, device_info.overlaps_launches
    ids = logits.new_empty((num_rows, routing.top_k), dtype=torch.int32)
    weights = logits.new_empty(ids.shape)
    num_groups = routing.num_groups if routing.top_groups < routing.num_groups else 1
    _route[(num_rows,)](
        logits,
        bias,
        ids,
        weights,
        scoring=routing.scoring.name,
        top_k=routing.top_k,
        renormalize=routing.renormalize,
        scale=routing.scale,
        num_groups=num_groups,
        top_groups=routing.top_groups,
        group_size=num_experts // num_groups,
        tile_k=padded(routing.top_k),
        tile_groups=triton.next_power_of_2(num_groups),
        tile_size=padded(num_experts // num_groups),
        overlap=overlap,
        num_warps=1,
        launch_pdl=overlap,
    )
    return ids, weights


def sort_pairs(ids: Tensor, num_experts: int, device_info: DeviceInfo) -> tuple[Groups, Tensor]:
    """The pairs by expert, and the place that each pair has got."""
    ends, sources, places = (ids.new_empty(n) for n in (num_experts, ids.numel(), ids.numel()))
    overlap = device_info.overlaps_launches
    _sort_pairs[(num_experts,)](
        ids, ends, sources, places, ids.numel(), ids.shape[1], _TILE, overlap, launch_pdl=overlap
    )
    return Groups(ends, sources), places


def add_pairs(outputs: Tensor, places: Tensor, weights: Tensor, device_info: DeviceInfo) -> Tensor:
    (num_rows, top_k), width = weights.shape, outputs.shape[1]
    out, overlap = outputs.new_empty((num_rows, width)), device_info.overlaps_launches
    _add_pairs[(num_rows, ceil_div(width, _TILE))](
        outputs,
        places,
        weights,
        out,
        top_k,
        width,
        min(_TILE, padded(width)),
        overlap,
        enable_fp_fusion=False,  # Expert parallelism adds in torch, and must get the same bits.
        launch_pdl=overlap,
    )
    return out


@triton.jit
def _route(
    logits: tl.tensor,
    bias: tl.tensor | None,
    ids: tl.tensor,
    weights: tl.tensor,
    scoring: tl.constexpr,
    top_k: tl.constexpr,
    renormalize: tl.constexpr,
    scale: tl.constexpr,
    num_groups: tl.constexpr,
    top_groups: tl.constexpr,
    group_size: tl.constexpr,
    tile_k: tl.constexpr,
    tile_groups: tl.constexpr,
    tile_size: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """Each program routes one row. It holds the experts as [group, member]."""
    await_inputs(overlap)
    row = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, tile_groups)[:, None], tl.arange(0, tile_size)[None, :]
    expert, is_open = group * group_size + member, (group < num_groups) & (member < group_size)
    logit = tl.load(logits + row * (num_groups * group_size) + expert, is_open, -_INFINITY)
    if scoring == "softmax":
        scores = tl.exp(logit - tl.max(logit))
        scores /= tl.sum(scores)
    elif scoring == "sigmoid":
        scores = tl.sigmoid(logit)
    else:
        scores = tl.sqrt(softplus(logit))
    merits = scores if bias is None else scores + tl.load(bias + expert, is_open, 0.0)
    merits = tl.where(is_open & (merits == merits), merits, -_INFINITY)

    if num_groups > 1:
        best, at = tl.max(merits, axis=1, return_indices=True, keep_dims=True)
        sums = best + tl.max(tl.where(member == at, -_INFINITY, merits), axis=1, keep_dims=True)
        sums, is_left = tl.where(sums == sums, sums, -_INFINITY), group < num_groups
        for _ in range(top_groups):
            is_left &= group != _find_best(sums, group, is_left)
        merits = tl.where(is_left, -_INFINITY, merits)

    rank = tl.arange(0, tile_k)
    chosen, shares = tl.zeros([tile_k], tl.int32), tl.zeros([tile_k], tl.float32)
    for nth in range(top_k):
        winner = _find_best(merits, expert, is_open)
        is_winner = is_open & (expert == winner)
        chosen = tl.where(rank == nth, winner, chosen)
        shares = tl.where(rank == nth, tl.sum(tl.where(is_winner, scores, 0.0)), shares)
        is_open &= expert != winner
    if renormalize:
        shares /= tl.maximum(tl.sum(shares), 1e-20)
    tl.store(ids + row * top_k + rank, chosen, rank < top_k)
    tl.store(weights + row * top_k + rank, shares * scale, rank < top_k)


@triton.jit
def _find_best(merits: tl.tensor, ids: tl.tensor, is_open: tl.tensor) -> tl.tensor:
    """Of the open ids, the lowest one with the highest merit."""
    best = tl.max(tl.where(is_open, merits, -_INFINITY))
    return tl.min(tl.where(is_open & (merits == best), ids, _NONE))


@triton.jit(do_not_specialize=["num_pairs"])
def _sort_pairs(
    ids: tl.tensor,
    ends: tl.tensor,
    sources: tl.tensor,
    places: tl.tensor,
    num_pairs: int,
    top_k: tl.constexpr,
    tile: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """Each program counts the pairs of lower experts, and lists its own expert's behind those."""
    await_inputs(overlap)
    expert, lower = tl.program_id(0), tl.zeros([tile], tl.int32)
    for first in span(0, num_pairs, tile):
        pair = first + tl.arange(0, tile)
        lower += (tl.load(ids + pair, pair < num_pairs, _NONE) < expert).to(tl.int32)
    end = tl.sum(lower)
    for first in span(0, num_pairs, tile):
        pair = first + tl.arange(0, tile)
        is_own = tl.load(ids + pair, pair < num_pairs, _NONE) == expert
        place = end + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(sources + place, pair // top_k, is_own)
        tl.store(places + pair, place, is_own)
        end += tl.sum(is_own.to(tl.int32))
    tl.store(ends + expert, end)


@triton.jit
def _add_pairs(
    outputs: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    top_k: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    await_inputs(overlap)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * tile + tl.arange(0, tile)
    total = tl.zeros([tile], tl.float32)
    for nth in tl.static_range(top_k):
        place = tl.load(places + row * top_k + nth).to(tl.int64)
        output = tl.load(outputs + place * width + column, column < width, 0.0).to(tl.float32)
        total += tl.load(weights + row * top_k + nth) * output
    tl.store(out + row * width + column, total, column < width)
