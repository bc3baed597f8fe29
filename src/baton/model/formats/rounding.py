"""Quantizes a dense matrix as it is loaded, for `--quantization`.

Every step works on single elements or takes a maximum. Those give the same bits on any machine, so
workers that pair up always hold the same weights.
"""

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.weight import Coding, Factor, Weight

BYTES_PER_ELEMENT = {"int8": 8.25 / 8, "int4": 4.625 / 8}

_INT8_GROUP, _INT4_GROUP, _INT4_BLOCK = 64, 32, 256
_ELEMENTS_AT_ONCE = 1 << 18  # Their float32 copies stay in the processor's cache.


def quantize(matrix: Tensor, kind: str) -> Weight:
    rows = matrix.split(max(1, _ELEMENTS_AT_ONCE // matrix.shape[1]))
    return Weight.join([{"int8": _int8, "int4": _int4}[kind](some.float()) for some in rows])


def _int8(matrix: Tensor) -> Weight:
    """The levels of a group are symmetric around zero."""
    groups = _into_groups(matrix, _INT8_GROUP)
    scale = (groups.abs().amax(-1) / 127).bfloat16()
    codes = _round(groups, scale, -127, 127).add_(128)
    scales = (Factor(scale, _INT8_GROUP),)
    return Weight(_to_bytes(codes, matrix), matrix.shape[1], Coding.UINT8, 128, scales)


def _int4(matrix: Tensor) -> Weight:
    """The 16 levels of a group reach from its smallest weight to its largest."""
    groups = _into_groups(matrix, _INT4_GROUP)
    offsets, offset = _in_two_levels(groups.amin(-1))
    scales, scale = _in_two_levels((groups.amax(-1) - offset) / 15)
    codes = _to_bytes(_round(groups - offset[..., None], scale, 0, 15), matrix)
    return Weight(codes, matrix.shape[1], Coding.UINT4, 0, scales, offsets)


def _in_two_levels(values: Tensor) -> tuple[tuple[Factor, Factor], Tensor]:
    """Each group's value as a byte times a float for its block, and what that product comes to."""
    blocks = _into_groups(values, _INT4_BLOCK // _INT4_GROUP)
    coarse = (blocks.abs().amax(-1) / 127).bfloat16()
    fine = _round(blocks, coarse, -127, 127)
    count = values.shape[1]
    product, fine = (t.flatten(1)[:, :count] for t in (fine * coarse[..., None], fine))
    return (Factor(fine.to(torch.int8), _INT4_GROUP), Factor(coarse, _INT4_BLOCK)), product


def _into_groups(rows: Tensor, size: int) -> Tensor:
    return functional.pad(rows, (0, -rows.shape[1] % size)).reshape(len(rows), -1, size)


def _round(groups: Tensor, scale: Tensor, lowest: int, highest: int) -> Tensor:
    return (groups / scale.float()[..., None]).nan_to_num_().round_().clamp_(lowest, highest)


def _to_bytes(codes: Tensor, matrix: Tensor) -> Tensor:
    return codes.to(torch.uint8).flatten(1)[:, : matrix.shape[1]]
