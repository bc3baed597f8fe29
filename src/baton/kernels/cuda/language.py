"""The few things that the kernels need beyond Triton's language."""

# Triton has no type information.
# mypy: disable-error-code="import-untyped, untyped-decorator"

from collections.abc import Iterator

import triton
import triton.language as tl
from triton.language.extra import cuda

from baton.kernels.cuda.device_info import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)


def padded(size: int) -> int:
    """The side of a tile that holds `size` elements: a power of two that `dot` accepts."""
    return max(16, 1 << (size - 1).bit_length())


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _count(start: tl.tensor, end: tl.tensor, step: int) -> Iterator[tl.tensor]:
    while start < end:
        yield start
        start = start + step


span = _count if INTERPRETED else tl.range
"""`range` with run-time bounds. `tl.range` fails in Triton 3.6's interpreter since NumPy 2.4."""


@triton.jit
def await_inputs(overlap: tl.constexpr) -> None:
    """Let the next kernel launch, and wait for the previous one. Call it before touching memory.

    This is CUDA's programmatic dependent launch. It pays because a decode step has hundreds of
    kernels, most of which run no longer than their launch takes.
    """
    if overlap:
        cuda.gdc_launch_dependents()
        cuda.gdc_wait()


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor | None = None) -> tl.tensor:
    """total + a @ b in float32. Triton's default would round float32 operands to 19 bits."""
    if _INTERPRETED:  # The interpreter would multiply bfloat16's bits as integers.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")
