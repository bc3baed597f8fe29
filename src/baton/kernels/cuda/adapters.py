"""LoRA adapters in two launches for each matrix, however many adapters a step has.

The kernels find an adapter's factors through a table of addresses on the device. A CUDA graph
records only the table's address, so it also runs adapters that are loaded later.
"""

# Triton has no type information.
# mypy: disable-error-code="import-untyped, untyped-decorator"

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from baton.kernels.cuda.device_info import DeviceInfo
from baton.kernels.cuda.language import await_inputs, ceil_div, dot, span
from baton.kernels.cuda.plan import ADAPTER_ROWS, AdapterPlan
from baton.kernels.interface import AdapterSlots, Backend
from baton.kernels.options import Activation

_MAX_SLOTS = 1024  # the most that --max-loras allows
_ROWS = tl.constexpr(ADAPTER_ROWS)
_RANKS = tl.constexpr(16)  # in one turn of a loop; ranks are padded to a multiple of this
_COLUMNS = tl.constexpr(128)
_MAX_SPLITS = 8  # A decode has few rows, so the inputs are split between programs.


class CudaAdapterSlots(AdapterSlots):
    def __init__(self, kernels: Backend, device_info: DeviceInfo) -> None:
        super().__init__(kernels)
        self._device_info = device_info
        # For each slot: the address of A, that of B's transpose, and the rank.
        self._table = torch.zeros(_MAX_SLOTS, 3, dtype=torch.int64, device=kernels.device)

    def rank_of(self, slot: int) -> int:
        factors = self._factors.get(slot)
        return len(factors[0]) if factors else 0

    def clear(self, slot: int) -> None:
        self._table[slot].zero_()
        super().clear(slot)

    def put(self, slot: int, a: Tensor, b: Tensor) -> None:
        """No copy blocks, or each would wait for the steps that are ahead of it in the stream."""
        upload, padding = self._kernels.upload, (0, 0, 0, -len(a) % _RANKS.value)
        a, b = (functional.pad(factor.float(), padding).contiguous() for factor in (a, b.T))
        a, b = (upload(factor.numpy()).to(self._kernels.dtype) for factor in (a, b))
        self._factors[slot] = a, b
        self._table[slot].copy_(upload(np.array([a.data_ptr(), b.data_ptr(), len(a)], np.int64)))

    def linear(
        self, x: Tensor, matrix: Any, activation: Activation | None, plan: AdapterPlan
    ) -> Tensor:
        y, overlap = self._kernels.linear(x, matrix), self._device_info.overlaps_launches
        (_, num_inputs), (_, num_outputs), num_tiles = x.shape, y.shape, len(plan.adapter_slots)
        num_splits = min(_MAX_SPLITS, ceil_div(num_inputs, _COLUMNS.value))
        shape = num_tiles, plan.max_rank, num_splits, ADAPTER_ROWS
        inner = x.new_empty(shape, dtype=torch.float32)
        shared = inner, self._table, plan.adapter_rows, plan.adapter_slots, plan.max_rank
        _shrink[(num_tiles, num_splits)](
            x, *shared, num_inputs, num_splits, overlap, launch_pdl=overlap
        )
        _expand[(num_tiles, ceil_div(num_outputs, _COLUMNS.value))](
            y, *shared, num_outputs, num_splits, overlap, launch_pdl=overlap
        )
        return self._kernels.apply(y, activation)


@triton.jit(do_not_specialize=["max_rank"])
def _shrink(
    x: tl.tensor,
    inner: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    max_rank: int,
    width: tl.constexpr,
    num_splits: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """Each program multiplies A with one tile of rows, over its share of the inputs."""
    await_inputs(overlap)
    a, rank, row = _find_tile(table, rows, slots, 0, x.dtype)
    split = tl.program_id(1)
    for first_rank in span(0, rank, _RANKS):
        own = first_rank + tl.arange(0, _RANKS)
        total = tl.zeros([_ROWS, _RANKS], tl.float32)
        for first in range(0, width, num_splits * _COLUMNS):
            column = first + split * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
            inputs = tl.load(x + row * width + column, (row >= 0) & (column < width), 0.0)
            factor = tl.load(a + own[:, None] * width + column, column < width, 0.0)
            total = dot(inputs, tl.trans(factor), total)
        tl.store(_locate(inner, max_rank, own, split, num_splits), total)


@triton.jit(do_not_specialize=["max_rank"])
def _expand(
    y: tl.tensor,
    inner: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    max_rank: int,
    width: tl.constexpr,
    num_splits: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    """Each program adds the product with B to some outputs of one tile of rows."""
    await_inputs(overlap)
    b, rank, row = _find_tile(table, rows, slots, 1, y.dtype)
    if rank == 0:
        return
    column = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    inside = (row >= 0) & (column < width)
    total = tl.load(y + row * width + column, inside, 0.0).to(tl.float32)
    for first_rank in span(0, rank, _RANKS):
        own = first_rank + tl.arange(0, _RANKS)
        shrunk = tl.zeros([_ROWS, _RANKS], tl.float32)
        for split in tl.static_range(num_splits):
            shrunk += tl.load(_locate(inner, max_rank, own, split, num_splits))
        factor = tl.load(b + own[:, None] * width + column, column < width, 0.0)
        total = dot(shrunk.to(factor.dtype), factor, total)
    tl.store(y + row * width + column, total, inside)


@triton.jit
def _find_tile(
    table: tl.tensor, rows: tl.tensor, slots: tl.tensor, which: tl.constexpr, kind: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One factor of this program's adapter, its rank, and the rows. Padding has rank 0."""
    tile = tl.program_id(0)
    slot = tl.load(slots + tile) - 1
    factor = tl.multiple_of(tl.load(table + 3 * slot + which, slot >= 0, 0).to(kind), 16)
    rank = tl.load(table + 3 * slot + 2, slot >= 0, 0).to(tl.int32)
    row = tl.load(rows + tile * _ROWS + tl.arange(0, _ROWS)).to(tl.int64) - 1
    return factor, rank, row[:, None]


@triton.jit
def _locate(
    inner: tl.tensor, max_rank: int, own: tl.tensor, split: tl.tensor, num_splits: tl.constexpr
) -> tl.tensor:
    """Where this program's tile has the partial sums for these ranks, as [row, rank]."""
    line = (tl.program_id(0).to(tl.int64) * max_rank + own[None, :]) * num_splits + split
    return inner + line * _ROWS + tl.arange(0, _ROWS)[:, None]
