"""The kernels between the matrix products: the RMS norm and the gated activation."""

# Triton has no type information.
# mypy: disable-error-code="import-untyped, untyped-decorator"

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.device_info import DeviceInfo
from baton.kernels.cuda.language import await_inputs, ceil_div, padded
from baton.kernels.interface import Norm
from baton.kernels.options import Activation

_GATE_TILE = 1024


def normalize(x: Tensor, addend: Tensor | None, norm: Norm, device_info: DeviceInfo) -> Tensor:
    """An addend is first added to `x` in place."""
    num_rows, width = x.shape
    out = torch.empty_like(x)
    tile, overlap = padded(width), device_info.overlaps_launches
    _normalize[(num_rows,)](
        x,
        addend,
        norm.weight,
        out,
        norm.eps,
        width,
        tile,
        overlap,
        num_warps=max(1, min(16, tile // 512)),
        launch_pdl=overlap,
    )
    return out


def gate(gate_up: Tensor, activation: Activation, device_info: DeviceInfo) -> Tensor:
    """Combines the two halves of each row."""
    num_rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty((num_rows, width))
    overlap = device_info.overlaps_launches
    grid = (num_rows * ceil_div(width, _GATE_TILE),)
    limit = activation.limit if activation.limit < math.inf else None
    terms = activation.alpha, activation.beta, activation.offset, limit
    _gate[grid](gate_up, out, *terms, width, _GATE_TILE, overlap, launch_pdl=overlap)
    return out


@triton.jit
def _normalize(
    x: tl.tensor,
    addend: tl.tensor | None,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    await_inputs(overlap)
    start = tl.program_id(0).to(tl.int64) * width
    column = tl.arange(0, tile)
    inside = column < width
    row = tl.load(x + start + column, inside, 0.0).to(tl.float32)
    if addend is not None:
        row += tl.load(addend + start + column, inside, 0.0).to(tl.float32)
        # The norm takes the rounded sum, as it does when a pipeline stage has ended in between.
        row = row.to(x.dtype.element_ty).to(tl.float32)
        tl.store(x + start + column, row, inside)
    gain = tl.load(weight + column, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row) / width + eps)
    tl.store(out + start + column, row * scale * gain, inside)


@triton.jit
def _gate(
    gate_up: tl.tensor,
    out: tl.tensor,
    alpha: tl.constexpr,
    beta: tl.constexpr,
    offset: tl.constexpr,
    limit: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    await_inputs(overlap)
    num_tiles: tl.constexpr = (width + tile - 1) // tile
    start = (tl.program_id(0) // num_tiles).to(tl.int64) * width
    column = tl.program_id(0) % num_tiles * tile + tl.arange(0, tile)
    inside = column < width
    a = tl.load(gate_up + 2 * start + column, inside, 0.0).to(tl.float32)
    b = tl.load(gate_up + 2 * start + width + column, inside, 0.0).to(tl.float32)
    if limit is not None:
        a, b = tl.minimum(a, limit), tl.maximum(tl.minimum(b, limit), -limit)
    opening = tl.sigmoid(a * (alpha + beta * a * a))
    tl.store(out + start + column, a * opening * (b + offset), inside)
