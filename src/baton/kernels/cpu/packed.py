"""Packs weights for the C kernels, into private memory or into a file that workers share.

The file has no index. A model always keeps the same matrices in the same order, so a second load
finds each where the first one wrote it: a header with its layout, and then its sections.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec import msgpack
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels.cpu import _native
from baton.kernels.cpu.memory import CACHE_LINE, Arena, reserve
from baton.kernels.cpu.quantized_layout import DTYPES, Quantization, lay_out
from baton.kernels.weight import Weight

Bytes = NDArray[np.uint8]

Call = tuple[Any, Any, tuple[Any, ...], Tensor]
"""Two inputs of a method's last call, the C function's arguments for them, and the result."""

NO_CALL: Call = (None, None, (), torch.empty(0))

_LENGTH_BYTES = 8


class Layout(NamedTuple):
    streams_apart: bool  # See ops.h.
    dtype: int  # of a dense matrix
    num_outputs: int  # of a gated matrix: the gate's alone
    num_inputs: int
    is_gated: bool
    quantization: Quantization | None


@dataclass(slots=True)
class CpuMatrix:
    """Projections in different formats stay apart, as parts whose outputs follow each other."""

    parts: tuple["_native.Matrix", ...]
    layouts: tuple[Layout, ...]
    last_call: Call = NO_CALL

    @property
    def num_outputs(self) -> int:
        return sum(layout.num_outputs * (1 + layout.is_gated) for layout in self.layouts)

    @property
    def num_inputs(self) -> int:
        return self.layouts[0].num_inputs


class Packer:
    """Packs into private memory."""

    def __init__(self, context: "_native.Context") -> None:
        self._context = context
        self._arena = Arena()
        self._apart = _native.likes_streams_apart()

    def keep(self, pack: Callable[[], CpuMatrix]) -> CpuMatrix:
        return pack()

    def pack(self, weight: Weight, up: Weight | None, bias: Tensor | None) -> CpuMatrix:
        """With `up`, the weight is its gate."""
        is_gated, shape = up is not None, (weight.num_outputs, weight.num_inputs)
        if weight.is_dense and (up is None or up.is_dense):
            return self._pack_dense(weight.codes, up.codes if up else None, bias)
        if (whole := Weight.join([weight, up] if up else [weight])).is_dense:
            gate, rest = whole.codes.chunk(2)
            return self._pack_dense(gate, rest, bias)
        lanes = _native.count_lanes(self._context)
        quantization, sections = lay_out(
            whole, bias, lanes, is_gated=is_gated, streams_apart=self._apart
        )
        remaining = iter(sections)

        def fill(num_bytes: int) -> Bytes:
            section, memory = next(remaining), self._allocate(num_bytes)
            torch.from_numpy(memory).view(section.dtype).view(section.shape).copy_(section)
            return memory

        return self._adopt([Layout(self._apart, 0, *shape, is_gated, quantization)], fill)

    def _pack_dense(self, weight: Tensor, up: Tensor | None, bias: Tensor | None) -> CpuMatrix:
        if not weight.is_floating_point() or weight.itemsize not in (2, 4):
            raise ValueError(
                f"The cpu kernels take bfloat16, float16 and float32, not {weight.dtype}."
            )
        if up is not None and up.dtype != weight.dtype:
            raise ValueError(f"The gate is {weight.dtype}, but the up projection is {up.dtype}.")
        dtype, up_bits = DTYPES[weight.dtype], None if up is None else _bits(up)
        floats = None if bias is None else bias.float().contiguous().numpy(force=True)
        part = _native.pack(
            self._context, self._allocate, self._apart, dtype, _bits(weight), up_bits, floats
        )
        layout = Layout(self._apart, dtype, len(weight), weight.shape[1], up is not None, None)
        return CpuMatrix((part,), (layout,))

    def _adopt(self, layouts: Iterable[Layout], find: Callable[[int], Bytes]) -> CpuMatrix:
        layouts = tuple(layouts)
        parts = tuple(_native.adopt(self._context, find, *layout) for layout in layouts)
        return CpuMatrix(parts, layouts)

    def _allocate(self, num_bytes: int) -> Bytes:
        return self._arena.allocate(num_bytes)


class Recorder(Packer):
    """Hands each matrix that is kept to `write`, and gives a blank one in its place."""

    def __init__(self, context: "_native.Context", write: Callable[[memoryview], None]) -> None:
        super().__init__(context)
        self._write = write
        self._sections: list[Bytes] = []
        self._blank: Bytes = np.empty(0, np.uint8)

    def keep(self, pack: Callable[[], CpuMatrix]) -> CpuMatrix:
        self._sections.clear()
        layouts = pack().layouts
        header = msgpack.encode(layouts)
        length = len(header).to_bytes(_LENGTH_BYTES, "little")
        for section in (memoryview(length + header), *(own.data for own in self._sections)):
            self._write(section)
            self._write(memoryview(bytes(-len(section) % CACHE_LINE)))
        return self._adopt(layouts, self._find_blank)

    def _allocate(self, num_bytes: int) -> Bytes:
        self._sections.append(np.zeros(num_bytes, np.uint8))
        return self._sections[-1]

    def _find_blank(self, num_bytes: int) -> Bytes:
        if len(self._blank) < num_bytes:
            self._blank = reserve(num_bytes)  # It is never written, so it takes no memory.
        return self._blank[:num_bytes]


class Mapper(Packer):
    """Takes each matrix that is kept from what a `Recorder` wrote, without packing it again."""

    def __init__(self, context: "_native.Context", content: memoryview) -> None:
        super().__init__(context)
        self._rest = np.frombuffer(content, np.uint8)

    def keep(self, pack: Callable[[], CpuMatrix]) -> CpuMatrix:
        length = int.from_bytes(self._rest[:_LENGTH_BYTES], "little")
        header = self._take(_LENGTH_BYTES + length)[_LENGTH_BYTES:]
        return self._adopt(msgpack.decode(header.data, type=list[Layout]), self._take)

    def _take(self, num_bytes: int) -> Bytes:
        memory = self._rest[:num_bytes]
        self._rest = self._rest[num_bytes + -num_bytes % CACHE_LINE :]
        return memory


def _bits(weight: Tensor) -> NDArray[np.int16 | np.float32]:
    """NumPy has no bfloat16, so 16-bit floats cross as integers."""
    weight = weight.detach().contiguous()
    return (weight.view(torch.int16) if weight.itemsize == 2 else weight).numpy()
