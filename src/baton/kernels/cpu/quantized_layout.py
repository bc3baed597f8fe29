"""Lays a quantized weight out for the C kernels.

A panel has two halves of `lanes` outputs each, and its columns are cut into groups of 16 or 32. The
groups are dealt to streams as ops.h describes, and each is [16 columns][vector][lane][4 columns].
So each lane holds a *quad* of columns, as the processors' dot product instructions want them, and
16 columns take as many vectors as a code has bits:

    8 bits        vector 2 * quad + half
    4 to 6 bits   vector `quad` has the first half in its low nibbles, the second in its high ones
    5 and 6 bits  one or two more vectors have the upper bits, in the order of 2 * quad + half

e4m3 codes are multiplied as floats, so their group is [column][half][lane]. Each factor follows as
[panel][its groups][half][lane].
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.cpu import _native
from baton.kernels.weight import SMALLEST_GROUP, Coding, Factor, Weight

DTYPES = {
    torch.bfloat16: _native.BFLOAT16,
    torch.float16: _native.FLOAT16,
    torch.float32: _native.FLOAT32,
    torch.int8: _native.INT8,
    torch.float8_e4m3fn: _native.FLOAT8,
}

_LARGE_GROUP = 32
_QUAD = 4


class Quantization(NamedTuple):
    """What the C kernels need to know of a quantized matrix, beside its shape."""

    coding: int
    zero: int
    group_size: int
    num_groups: int
    has_order: bool
    factors: tuple[tuple[int, int], ...]  # the dtype and period of two scales and two offsets


def lay_out(
    weight: Weight, bias: Tensor | None, lanes: int, *, is_gated: bool, streams_apart: bool
) -> tuple[Quantization, list[Tensor]]:
    """The sections of a matrix's memory. The outputs of a gated one are the gate's and the up's."""
    weight = weight.select_inputs(0, weight.num_inputs)
    num_columns = weight.codes.shape[1]
    changing = [factor.group for factor in weight.factors if factor.group < num_columns]
    is_small = weight.coding is Coding.E4M3 or any(group % _LARGE_GROUP for group in changing)
    group_size = SMALLEST_GROUP if is_small else _LARGE_GROUP
    num_groups = -(-num_columns // group_size)

    def into_panels(rows: Tensor) -> Tensor:
        """[outputs, n] as [panel, half, lane, n], with zeros for the missing outputs."""
        halves = rows.unflatten(0, (2 if is_gated else 1, -1))
        if missing := -halves.shape[1] % (lanes if is_gated else 2 * lanes):
            halves = torch.cat([halves, halves.new_zeros(len(halves), missing, rows.shape[1])], 1)
        if is_gated:
            return torch.unflatten(halves, 1, (-1, lanes)).transpose(0, 1)
        return torch.unflatten(halves[0], 0, (-1, 2, lanes))

    def describe(factors: tuple[Factor, ...]) -> list[tuple[int, int]]:
        described = [(DTYPES[f.values.dtype], -(-f.group // group_size)) for f in factors]
        return described + [(0, 0)] * (2 - len(factors))

    codes = weight.codes
    if missing := -num_columns % (group_size * _native.STREAMS):
        codes = functional.pad(codes, (0, missing))
    biases = torch.zeros(weight.num_outputs) if bias is None else bias.float()
    codes = _arrange(into_panels(codes.contiguous()), weight.coding, group_size)
    sections = [
        codes.movedim(2, 0) if streams_apart else codes,
        into_panels(biases[:, None]),
        *(into_panels(factor.values).permute(0, 3, 1, 2) for factor in weight.factors),
    ]
    if weight.order is not None:
        missing = num_groups * group_size - num_columns
        sections.append(functional.pad(weight.order, (0, missing), value=-1).int())
    factors = (*describe(weight.scales), *describe(weight.offsets))
    coding, has_order = getattr(_native, weight.coding.name), weight.order is not None
    return Quantization(coding, weight.zero, group_size, num_groups, has_order, factors), sections


def _arrange(panels: Tensor, coding: Coding, group_size: int) -> Tensor:
    """From [panel, half, lane, column] to [panel, round, stream, the group]."""
    if coding is Coding.E4M3:
        groups = torch.unflatten(panels, 3, (-1, _native.STREAMS, group_size))
        return groups.permute(0, 3, 4, 5, 1, 2)
    # As one int32, the four codes of a quad move and shift together.
    shape = (-1, _native.STREAMS, group_size // SMALLEST_GROUP, SMALLEST_GROUP // _QUAD)
    quads = torch.unflatten(panels.view(torch.int32), 3, shape)
    quads = quads.permute(0, 3, 4, 5, 6, 1, 2).contiguous()
    if coding.bits == 8:
        return quads
    first, second = (quads & 0x0F0F0F0F).unbind(-2)
    vectors = [first | second << 4]
    if num_upper := coding.bits - 4:
        upper = (quads >> 4 & 0x03030303).flatten(-3, -2).unflatten(-2, (num_upper, -1))
        shifts = torch.arange(0, 8, num_upper, dtype=torch.int32)[:, None]
        vectors.append((upper << shifts).sum(-2, dtype=torch.int32))
    return torch.cat(vectors, -2)
