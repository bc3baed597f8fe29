"""Where packed matrices live: in private memory, or end to end in a file that workers share.

The file has no index. A model always packs the same matrices in the same order, so a second load
finds each matrix where the first load wrote it.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from baton.kernels.cpu import _native
from baton.kernels.cpu.memory import CACHE_LINE, Arena

Allocate = Callable[[int], NDArray[np.uint8]]
MakeMatrix = Callable[[Allocate], "_native.Matrix"]


class Placement(Protocol):
    def place(self, pack: MakeMatrix, adopt: MakeMatrix) -> "_native.Matrix":
        """`pack` fills the memory that it is given, and `adopt` takes it as already filled."""


class Private:
    def __init__(self) -> None:
        self._arena = Arena()

    def place(self, pack: MakeMatrix, adopt: MakeMatrix) -> "_native.Matrix":
        return pack(self._arena.allocate)


class Recorded:
    """Hands each packed matrix to `write`. They all share one buffer, so none can be used."""

    def __init__(self, write: Callable[[memoryview], None]) -> None:
        self._write = write
        self._buffer = self._used = np.empty(0, np.uint8)

    def place(self, pack: MakeMatrix, adopt: MakeMatrix) -> "_native.Matrix":
        matrix = pack(self._allocate)
        self._write(self._used.data)
        return matrix

    def _allocate(self, num_bytes: int) -> NDArray[np.uint8]:
        if len(self._buffer) < _pad(num_bytes):
            self._buffer = np.empty(_pad(num_bytes), np.uint8)
        self._used = self._buffer[: _pad(num_bytes)]
        self._used.fill(0)
        return self._used[:num_bytes]


class Mapped:
    """Takes each matrix from what `Recorded` wrote."""

    def __init__(self, content: memoryview) -> None:
        self._rest = np.frombuffer(content, np.uint8)

    def place(self, pack: MakeMatrix, adopt: MakeMatrix) -> "_native.Matrix":
        return adopt(self._take)

    def _take(self, num_bytes: int) -> NDArray[np.uint8]:
        memory, self._rest = self._rest[:num_bytes], self._rest[_pad(num_bytes) :]
        return memory


def _pad(num_bytes: int) -> int:
    return num_bytes + -num_bytes % CACHE_LINE
