"""A tensor in a checkpoint's files, before it is read."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.kernels.weight import Weight

DENSE_FORMATS = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}
DENSE_FORMATS |= {torch.int64: "I64", torch.int32: "I32"}
_ID_TABLES = ("d2t", "tid2eid")

Parts = dict[str, Tensor]
"""The arrays that a tensor is saved as, such as its codes and its scales."""


class Inconsistent(Exception):
    """A tensor's parts do not fit together. The message follows the tensor's name."""


@dataclass(frozen=True, kw_only=True)
class Stored:
    name: str  # in its file
    format: str  # as users know it, such as BF16, Q4_K or AWQ
    dtype: torch.dtype | None  # None if it stays quantized
    shape: tuple[int, ...] | None  # None if only `decode` can check it
    num_elements: int  # an upper bound
    num_bytes: int  # in its file
    read: Callable[[], Parts]  # The parts are memory-mapped, so this is quick.
    decode: Callable[[Parts, tuple[int, ...]], Weight | Tensor]  # It gets the expected shape.

    @classmethod
    def dense(
        cls, name: str, dtype: torch.dtype, shape: tuple[int, ...], read: Callable[[], Parts]
    ) -> "Stored":
        return cls(
            name=name,
            format=DENSE_FORMATS[dtype],
            dtype=dtype,
            shape=shape,
            num_elements=math.prod(shape),
            num_bytes=math.prod(shape) * dtype.itemsize,
            read=read,
            decode=lambda parts, shape: parts["weight"],
        )


def is_dense(name: str, dtype: torch.dtype) -> bool:
    """Integers are codes of a quantized weight, except in a few tables of ids."""
    is_ids = name.endswith(_ID_TABLES)
    return dtype in DENSE_FORMATS and dtype.is_floating_point != is_ids


def unpack_bits(packed: Tensor, width: int, dim: int) -> Tensor:
    """The fields of each byte, from the lowest bits up, along a new dimension `dim`."""
    mask = (1 << width) - 1
    return torch.stack([packed >> shift & mask for shift in range(0, 8, width)], dim)


def powers_of_two(exponents: Tensor) -> Tensor:
    """Bytes in e8m0, as bfloat16. The smallest one, 2 ** -127, becomes zero."""
    return (exponents.view(torch.uint8).to(torch.int16) << 7).view(torch.bfloat16)
