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


def split_width(size: int) -> tuple[int, int]:
    """The sides of two tiles that hold `size` elements together. The second is usually 0.

    A latent has 512 + 64 elements, and padding those to 1,024 would nearly double the work.
    """
    first = padded(size) // 2
    return (first, padded(size - first)) if 64 <= first >= 4 * (size - first) else (padded(size), 0)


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


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    power = tl.exp(-tl.abs(x))
    series = power * (1 - power * (0.5 - power / 3))  # Triton has no log1p.
    return tl.maximum(x, 0.0) + tl.where(power < 0.02, series, tl.log(1 + power))


@triton.jit
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    """Bytes of FP8 as float32. Cards before sm_89 have no instruction for this."""
    bits = codes.to(tl.uint16)
    halves = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.uint16)
    return halves.to(tl.float16, bitcast=True).to(tl.float32) * 2.0**8


@triton.jit
def to_e4m3(x: tl.tensor) -> tl.tensor:
    """Floats between -448 and 448 as bytes of FP8."""
    if _INTERPRETED:  # The interpreter's own conversion loses the carry when it rounds up.
        bits = (x * 2.0**-8).to(tl.float16).to(tl.uint16, bitcast=True)
        codes = (((bits & 0x7FFF) + 0x3F + (bits >> 7 & 1)) >> 7 | bits >> 8 & 0x80).to(tl.uint8)
    else:
        codes = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    return codes


@triton.jit
def dot_e4m3(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a @ b on the tensor cores' FP8 path. Both are bytes."""
    if _INTERPRETED:
        product = tl.dot(from_e4m3(a), from_e4m3(b))
    else:
        product = tl.dot(a.to(tl.float8e4nv, bitcast=True), b.to(tl.float8e4nv, bitcast=True))
    return product
