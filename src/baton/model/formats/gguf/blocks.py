"""Decodes the rows of GGUF's quantized types, each of which is a run of blocks of a fixed size."""

from collections.abc import Callable

import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from baton.kernels.weight import Coding, Factor, Weight
from baton.model.formats.stored import powers_of_two, unpack_bits

_BLOCK, _SUPER_BLOCK = 32, 256


def decode(kind: Type, rows: Tensor) -> Weight:
    """`rows` are the bytes of each output."""
    return _DECODERS[kind](rows.unflatten(1, (-1, GGML_QUANT_SIZES[kind][1])))


def _q8_0(blocks: Tensor) -> Weight:
    scale, codes = blocks.split([2, 32], -1)
    return _weight(codes ^ 0x80, Coding.UINT8, 128, (_halves(scale, _BLOCK),))


def _q4_or_q5(bits: int, *, has_offset: bool) -> Callable[[Tensor], Weight]:
    def decode(blocks: Tensor) -> Weight:
        scale, offset, fifth, nibbles = blocks.split([2, 2 * has_offset, 4 * (bits - 4), 16], -1)
        codes = _planes(nibbles, 4, 16)
        if bits == 5:
            codes |= unpack_bits(fifth, 1, -1).flatten(2) << 4
        coding, scales = Coding(f"uint{bits}"), (_halves(scale, _BLOCK),)
        if has_offset:
            return _weight(codes, coding, 0, scales, (_halves(offset, _BLOCK),))
        return _weight(codes, coding, 1 << bits - 1, scales)

    return decode


def _q4_k_or_q5_k(bits: int) -> Callable[[Tensor], Weight]:
    def decode(blocks: Tensor) -> Weight:
        scale, minimum, a, b, c, fifth, nibbles = blocks.split(
            [2, 2, 4, 4, 4, 32 * (bits - 4), 128], -1
        )
        codes = _planes(nibbles, 4, 32)
        if bits == 5:
            codes |= _planes(fifth, 1, 32) << 4
        # Eight scales and eight minima have 6 bits each. The first four are the low bits of a and
        # of b. The last four have a nibble of c, below the two bits that a and b have left.
        scales = torch.cat([a & 63, a >> 6 << 4 | c & 15], -1).view(torch.int8).flatten(1)
        minima = torch.cat([b & 63, b >> 6 << 4 | c >> 4], -1).view(torch.int8).flatten(1)
        return _weight(
            codes,
            Coding(f"uint{bits}"),
            0,
            (Factor(scales, _BLOCK), _halves(scale, _SUPER_BLOCK)),
            (Factor(-minima, _BLOCK), _halves(minimum, _SUPER_BLOCK)),
        )

    return decode


def _q6_k(blocks: Tensor) -> Weight:
    nibbles, upper, scales, scale = blocks.split([128, 64, 16, 2], -1)
    codes = _planes(nibbles, 4, 64) | _planes(upper, 2, 32) << 4
    fine = Factor(scales.flatten(1).view(torch.int8), 16)
    return _weight(codes, Coding.UINT6, 32, (fine, _halves(scale, _SUPER_BLOCK)))


def _mxfp4(blocks: Tensor) -> Weight:
    exponent, nibbles = blocks.split([1, 16], -1)
    scale = Factor(powers_of_two(exponent.flatten(1)), _BLOCK)
    return _weight(_planes(nibbles, 4, 16), Coding.E2M1, 0, (scale,))


def _planes(packed: Tensor, width: int, run: int) -> Tensor:
    """Each run of bytes has consecutive codes in its lowest bits, then in its next, and so on."""
    return unpack_bits(packed.unflatten(2, (-1, run)), width, -2).flatten(2)


def _halves(pairs: Tensor, group: int) -> Factor:
    return Factor(pairs.contiguous().view(torch.float16).flatten(1), group)


def _weight(
    codes: Tensor,
    coding: Coding,
    zero: int,
    scales: tuple[Factor, ...],
    offsets: tuple[Factor, ...] = (),
) -> Weight:
    return Weight(codes.flatten(1), codes[0].numel(), coding, zero, scales, offsets)


_DECODERS: dict[Type, Callable[[Tensor], Weight]] = {
    Type.Q8_0: _q8_0,
    Type.Q4_0: _q4_or_q5(4, has_offset=False),
    Type.Q4_1: _q4_or_q5(4, has_offset=True),
    Type.Q5_0: _q4_or_q5(5, has_offset=False),
    Type.Q5_1: _q4_or_q5(5, has_offset=True),
    Type.Q4_K: _q4_k_or_q5_k(4),
    Type.Q5_K: _q4_k_or_q5_k(5),
    Type.Q6_K: _q6_k,
    Type.MXFP4: _mxfp4,
}
TYPES = frozenset(_DECODERS)
