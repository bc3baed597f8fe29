"""Matrix products: in torch where it has a kernel for the case, and otherwise in Triton.

torch multiplies dense matrices, FP8 with a scale for each output, and dense experts that have many
rows. One Triton kernel does the rest. It decodes a quantized weight in registers, so the weight is
read at its packed size. It also runs all experts of a layer in one launch, in which each program
finds its expert from the row counts on the device. Deterministic mode uses only that kernel,
because torch chooses its algorithm by the number of rows.
"""

# Triton has no type information.
# mypy: disable-error-code="import-untyped, untyped-decorator"

import math
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from baton.kernels.cuda.device_info import MANY_ROWS, DeviceInfo
from baton.kernels.cuda.language import (
    await_inputs,
    ceil_div,
    dot,
    dot_e4m3,
    from_e4m3,
    padded,
    to_e4m3,
)
from baton.kernels.cuda.matrices import FP8_GROUP, CudaMatrix, Packed
from baton.kernels.weight import Factor

_FP8_MAX = tl.constexpr(448.0)
_ROW_TILES_TOGETHER = tl.constexpr(8)  # They run side by side, and share a weight in the L2 cache.
_GROUPS_PER_PROGRAM = 16


@dataclass(frozen=True)
class Groups:
    """The rows of a product with a stack of matrices. They are sorted by their matrix."""

    ends: Tensor  # for each matrix, where its rows end
    sources: Tensor | None = None  # for each row, the row of the input; by default the same


def multiply(
    x: Tensor,
    matrix: CudaMatrix,
    device_info: DeviceInfo,
    groups: Groups | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """With an `out_dtype`, `x` is never rounded to FP8 and the sums are rounded only to that."""
    sources = groups.sources if groups else None
    num_rows = len(x if sources is None else sources)
    if not num_rows:
        return x.new_empty((0, matrix.num_outputs), dtype=out_dtype)
    tiling = device_info.product_tiling(ceil_div(num_rows, matrix.count), x.element_size())
    in_fp8 = device_info.multiplies_fp8 and x.element_size() == 2 and out_dtype is None
    if not device_info.is_deterministic:
        y = None
        if groups is None:
            y = _in_fp8(x, matrix, device_info) if in_fp8 else None
            y = _dense(x, matrix, out_dtype) if y is None else y
        elif tiling is MANY_ROWS and device_info.has_grouped_mm:
            y = _grouped(x, matrix, groups)
        if y is not None:
            return y

    out, first_output = x.new_empty((num_rows, matrix.num_outputs), dtype=out_dtype), 0
    # Each matrix may leave one tile partly empty.
    num_tiles = ceil_div(num_rows, tiling.rows) + min(matrix.count, num_rows) - 1
    for part in matrix.parts:
        rows, row_scales, own, num_outputs = x, None, tiling, len(part.codes) // matrix.count
        if in_fp8 and part.is_plain_fp8:
            rows, row_scales = _quantize(x, FP8_GROUP, device_info)
            own = replace(tiling, columns=FP8_GROUP)
        _multiply[(num_tiles * ceil_div(num_outputs, own.outputs),)](
            rows,
            row_scales,
            sources,
            groups.ends if groups else None,
            part.codes,
            tuple(_describe(factor, part, own.columns) for factor in part.scales),
            tuple(_describe(factor, part, own.columns) for factor in part.offsets),
            part.order,
            matrix.bias,
            out,
            num_rows,
            coding=part.coding.value,
            zero=part.zero,
            num_inputs=x.shape[1],
            num_columns=part.num_columns,
            row_stride=part.codes.shape[1],
            num_outputs=num_outputs,
            first_output=first_output,
            all_outputs=matrix.num_outputs,
            num_matrices=matrix.count,
            tile_matrices=padded(matrix.count),
            tile_rows=own.rows,
            tile_outputs=own.outputs,
            tile_columns=own.columns,
            overlap=device_info.overlaps_launches,
            num_warps=own.num_warps,
            num_stages=own.num_stages,
            launch_pdl=device_info.overlaps_launches,
        )
        first_output += num_outputs
    return out


def _dense(x: Tensor, matrix: CudaMatrix, out_dtype: torch.dtype | None) -> Tensor | None:
    if (weight := matrix.dense) is None:
        return None
    if out_dtype in (None, x.dtype):
        return functional.linear(x, weight, matrix.bias)
    if x.is_cuda and matrix.bias is None:  # torch has this form for GPUs only.
        return torch.mm(x, weight.T, out_dtype=out_dtype)
    return None


def _in_fp8(x: Tensor, matrix: CudaMatrix, device_info: DeviceInfo) -> Tensor | None:
    part, *others = matrix.parts
    if others or not part.is_plain_fp8 or x.dtype != torch.bfloat16:
        return None
    (scale, *finer), is_aligned = part.scales, not (part.num_inputs % 16 or len(part.codes) % 16)
    if finer or scale.values.shape[1] > 1 or not is_aligned:
        return None
    rows, row_scales = _quantize(x, x.shape[1], device_info)
    return functional.scaled_mm(
        rows.view(torch.float8_e4m3fn),
        part.codes.view(torch.float8_e4m3fn).T,
        row_scales,
        functional.ScalingType.RowWise,
        scale.values.float().view(1, -1),
        functional.ScalingType.RowWise,
        bias=matrix.bias,
    )


def _grouped(x: Tensor, matrix: CudaMatrix, groups: Groups) -> Tensor | None:
    weight, is_aligned = matrix.dense, not (x.shape[1] % 8 or matrix.num_outputs % 8)
    if weight is None or weight.dtype != torch.bfloat16 or matrix.bias is not None:
        return None
    if not is_aligned:
        return None
    rows = x if groups.sources is None else x.index_select(0, groups.sources)
    return functional.grouped_mm(rows, weight.unflatten(0, (matrix.count, -1)).mT, offs=groups.ends)


def _describe(factor: Factor, part: Packed, tile_columns: int) -> tuple[object, ...]:
    """The values, their number in a row, their group, and the columns that surely share one."""
    values = factor.values
    values = values.view(torch.uint8) if values.dtype == torch.float8_e4m3fn else values
    step = (
        tile_columns if factor.group >= part.num_columns else math.gcd(factor.group, tile_columns)
    )
    return values, *map(tl.constexpr, (values.shape[1], factor.group, step))


def _quantize(x: Tensor, group: int, device_info: DeviceInfo) -> tuple[Tensor, Tensor]:
    """Bytes of FP8, and a scale for each group of columns in each row."""
    num_rows, width = x.shape
    num_groups, overlap = ceil_div(width, group), device_info.overlaps_launches
    codes = torch.empty_like(x, dtype=torch.uint8)
    scales = x.new_empty((num_rows, num_groups), dtype=torch.float32)
    tile_groups, tile = 1 if num_groups == 1 else _GROUPS_PER_PROGRAM, padded(group)
    _round_to_fp8[(num_rows, ceil_div(num_groups, tile_groups))](
        x,
        codes,
        scales,
        width,
        group,
        tile_groups,
        tile,
        overlap,
        num_warps=max(4, min(16, tile // 512)),
        launch_pdl=overlap,
    )
    return codes, scales


@triton.jit
def _round_to_fp8(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    width: tl.constexpr,
    group: tl.constexpr,
    tile_groups: tl.constexpr,
    tile: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    await_inputs(overlap)
    num_groups: tl.constexpr = (width + group - 1) // group
    row = tl.program_id(0).to(tl.int64)
    index = tl.program_id(1) * tile_groups + tl.arange(0, tile_groups)[:, None]
    column = index * group + tl.arange(0, tile)[None, :]
    values = tl.load(x + row * width + column, column < width, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), axis=1, keep_dims=True), 1e-20) / _FP8_MAX
    tl.store(codes + row * width + column, to_e4m3(values / scale), column < width)
    tl.store(scales + row * num_groups + index, scale, index < num_groups)


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    x: tl.tensor,
    x_scales: tl.tensor | None,  # if `x` is in FP8
    sources: tl.tensor | None,
    ends: tl.tensor | None,
    codes: tl.tensor,
    scales: tl.tuple,
    offsets: tl.tuple,
    order: tl.tensor | None,
    bias: tl.tensor | None,
    out: tl.tensor,
    num_rows: int,
    coding: tl.constexpr,
    zero: tl.constexpr,
    num_inputs: tl.constexpr,
    num_columns: tl.constexpr,
    row_stride: tl.constexpr,
    num_outputs: tl.constexpr,
    first_output: tl.constexpr,
    all_outputs: tl.constexpr,
    num_matrices: tl.constexpr,
    tile_matrices: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_columns: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """Each program computes some outputs of one part, for a tile of rows that share a matrix."""
    await_inputs(overlap)
    num_across: tl.constexpr = (num_outputs + tile_outputs - 1) // tile_outputs
    tile, across = tl.swizzle2d(
        tl.program_id(0) // num_across,
        tl.program_id(0) % num_across,
        tl.num_programs(0) // num_across,
        num_across,
        _ROW_TILES_TOGETHER,
    )
    if ends is None:
        matrix, first_row, end_row = 0, tile * tile_rows, num_rows
    else:
        matrix, first_row, end_row = _find_rows(ends, tile, num_matrices, tile_matrices, tile_rows)
    if first_row >= end_row:
        return

    # Rows and outputs beyond the last repeat it, so that only the store needs a mask for them.
    row = first_row + tl.arange(0, tile_rows)[:, None]
    output = across * tile_outputs + tl.arange(0, tile_outputs)
    source = tl.minimum(row, end_row - 1).to(tl.int64)
    if sources is not None:
        source = tl.load(sources + source).to(tl.int64)
    own = (matrix * num_outputs + tl.minimum(output, num_outputs - 1)).to(tl.int64)[:, None]
    total = tl.zeros([tile_rows, tile_outputs], tl.float32)
    for first in range(0, num_columns, tile_columns):
        column = first + tl.arange(0, tile_columns)[None, :]
        if order is None:
            inputs = tl.load(x + source * num_inputs + column, column < num_columns, 0)
        else:
            at = tl.load(order + matrix * num_columns + column, column < num_columns, -1)
            inputs = tl.load(x + source * num_inputs + at, at >= 0, 0)
        if coding == "uint4" or coding == "e2m1":
            byte = first // 2 + tl.arange(0, tile_columns // 2)[None, :]
            pairs = tl.load(codes + own * row_stride + byte, byte < row_stride, 0)
            weights = tl.interleave(pairs & 15, pairs >> 4)
        else:
            weights = tl.load(codes + own * row_stride + column, column < row_stride, 0)
        if x_scales is not None:
            num_groups: tl.constexpr = (num_inputs + tile_columns - 1) // tile_columns
            scale = tl.load(x_scales + source * num_groups + first // tile_columns)
            scale *= tl.trans(_multiply_factors(scales, own, first, tile_columns))
            total += dot_e4m3(inputs, tl.trans(weights)) * scale
        else:
            if coding != "dense":
                weights = _decode(weights, coding, zero)
                weights *= _multiply_factors(scales, own, first, tile_columns)
                if len(offsets) > 0:
                    weights += _multiply_factors(offsets, own, first, tile_columns)
            total = dot(inputs, tl.trans(weights.to(inputs.dtype)), total)
    exists, at = output[None, :] < num_outputs, first_output + output[None, :]
    if bias is not None:
        total += tl.load(bias + matrix * all_outputs + at, exists, 0.0).to(tl.float32)
    tl.store(out + row.to(tl.int64) * all_outputs + at, total, (row < end_row) & exists)


@triton.jit
def _find_rows(
    ends: tl.tensor,
    tile: tl.tensor,
    num_matrices: tl.constexpr,
    tile_matrices: tl.constexpr,
    tile_rows: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's matrix, its first row, and the end of the matrix's rows. A spare tile has none."""
    index = tl.arange(0, tile_matrices)
    end = tl.load(ends + index, index < num_matrices, 0)
    start = tl.load(ends + index - 1, (index > 0) & (index < num_matrices), 0)
    num_tiles = tl.cdiv(end - start, tile_rows)
    nth = tile - (tl.cumsum(num_tiles, 0) - num_tiles)
    is_own = ((nth >= 0) & (nth < num_tiles)).to(tl.int32)
    return tl.sum(index * is_own), tl.sum((start + nth * tile_rows) * is_own), tl.sum(end * is_own)


@triton.jit
def _decode(codes: tl.tensor, coding: tl.constexpr, zero: tl.constexpr) -> tl.tensor:
    if coding == "e4m3":
        values = from_e4m3(codes)
    elif coding == "e2m1":  # Its bits are moved to their places in FP8, whose bias is larger by 6.
        values = from_e4m3((codes & 7) << 2 | (codes & 8) << 4) * 2.0**6
    else:
        values = codes.to(tl.float32) - zero
    return values


@triton.jit
def _multiply_factors(
    factors: tl.tuple, own: tl.tensor, first: tl.tensor, tile_columns: tl.constexpr
) -> tl.tensor:
    """Their product for a tile, as [output, column]; with one column if it is the same in all."""
    product = _load_factor(*factors[0], own, first, tile_columns)
    if len(factors) > 1:
        product = product * _load_factor(*factors[1], own, first, tile_columns)
    return product


@triton.jit
def _load_factor(
    values: tl.tensor,
    width: tl.constexpr,
    group: tl.constexpr,
    step: tl.constexpr,
    own: tl.tensor,
    first: tl.tensor,
    tile_columns: tl.constexpr,
) -> tl.tensor:
    count: tl.constexpr = tile_columns // step
    index = (first + tl.arange(0, count)[None, :] * step) // group
    factor = tl.load(values + own * width + tl.minimum(index, width - 1))
    factor = from_e4m3(factor) if values.dtype.element_ty == tl.uint8 else factor.to(tl.float32)
    if count > 1:
        factor = tl.broadcast_to(factor[:, :, None], [own.shape[0], count, step])
        factor = tl.reshape(factor, [own.shape[0], tile_columns])
    return factor
