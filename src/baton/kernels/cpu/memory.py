"""Memory for weights, KV and activations."""

import contextlib
import mmap
import weakref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_ARENA_BYTES = 64 << 20

_reused_ids: set[int] = set()
_arrays_by_id: dict[int, NDArray[np.float32]] = {}


def as_array(tensor: Tensor) -> NDArray[np.float32]:
    """`tensor.numpy()`, cached while the tensor lives, because a step needs hundreds of these."""
    array = _arrays_by_id.get(id(tensor))
    if array is None:
        # The tensor is detached, so that the array keeps the memory alive but not the tensor.
        array = _arrays_by_id[id(tensor)] = tensor.detach().numpy()
        weakref.finalize(tensor, _arrays_by_id.pop, id(tensor))
    return array


def is_reused(tensor: Tensor) -> bool:
    """Whether the tensor is a `Result`'s, which the next step of this size will get again."""
    return id(tensor) in _reused_ids


def reserve(num_bytes: int) -> NDArray[np.uint8]:
    """Memory that is committed only when it is written, in huge pages where there are any."""
    pages = mmap.mmap(-1, num_bytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    # A step streams through far more small pages than the TLB holds.
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(pages, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE
    return memory[start : start + num_bytes]


class Arena:
    """Lays weights end to end, because many are smaller than a huge page."""

    def __init__(self) -> None:
        self._free: NDArray[np.uint8] = np.empty(0, np.uint8)

    def allocate(self, num_bytes: int) -> NDArray[np.uint8]:
        if num_bytes > len(self._free):
            self._free = reserve(max(num_bytes, _ARENA_BYTES))
        memory = self._free[:num_bytes]
        self._free = self._free[num_bytes + -num_bytes % CACHE_LINE :]
        return memory


class Result:
    """The buffer of one method's output. It grows to the largest size asked for."""

    def __init__(self) -> None:
        self._memory = self.tensor = torch.empty(0, dtype=torch.float32)
        self._num_rows = 0
        self._views: dict[int, tuple[Tensor, NDArray[np.float32]]] = {}  # by width

    def resize(self, num_rows: int, width: int) -> NDArray[np.float32]:
        """Give `tensor` this shape, and return its memory."""
        if num_rows != self._num_rows or width not in self._views:
            self._add_view(num_rows, width)  # Only a step's first layer takes this slow path.
        self.tensor, array = self._views[width]
        return array

    def _add_view(self, num_rows: int, width: int) -> None:
        size = num_rows * width
        if num_rows != self._num_rows or size > len(self._memory):
            self._num_rows, self._views = num_rows, {}
        if size > len(self._memory):
            self._memory = torch.empty(size, dtype=torch.float32)
        view = self._memory[:size].view(num_rows, width)
        _reused_ids.add(id(view))
        weakref.finalize(view, _reused_ids.discard, id(view))
        self._views[width] = view, as_array(view)
