"""Runs copies of KV beside the steps."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

Runs = list[tuple[int, int]]
"""Runs of bytes, each as its first byte and its length."""


class CopyStream:
    """On a GPU, copies pass through pinned memory on a stream of their own, one at a time.

    That stream need not wait for the steps' stream: the engine copies only blocks whose steps have
    been reported as done, and a step is done once the device has run it.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._lock = threading.Lock()  # It bounds the GPU memory that copies take.

    @contextmanager
    def copying(self) -> Iterator[None]:
        """On exit, the copies have ended, so the engine may drop its hold on their blocks."""
        if self._stream is None:
            yield
            return
        torch.cuda.set_device(self.device)  # A new thread would open a context on GPU 0.
        ended = torch.cuda.Event(blocking=True)  # Sleep, rather than spin beside the step thread.
        with self._lock:
            try:
                with torch.cuda.stream(self._stream):
                    yield
            finally:  # A copy that failed halfway may still be writing.
                ended.record(self._stream)
                ended.synchronize()

    def upload(self, tensor: Tensor) -> Tensor:
        if self._stream is None:
            return tensor
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def new_buffer(self, *shape: int) -> Tensor:
        """Bytes in host memory, from which `upload` is fastest."""
        if self._stream is not None:
            torch.cuda.set_device(self.device)
        return torch.empty(shape, dtype=torch.uint8, pin_memory=self._stream is not None)

    def gather(self, memory: Tensor, runs: Runs) -> Tensor:
        """These runs of the device's flat memory, one after the other in host memory."""
        buffer = self.new_buffer(sum(length for _, length in runs))
        self.copy(zip(_split(buffer, runs), _select(memory, runs), strict=True))
        return buffer

    def scatter(self, memory: Tensor, runs: Runs, buffer: Tensor) -> None:
        """The reverse of `gather`."""
        self.copy(zip(_select(memory, runs), _split(buffer, runs), strict=True))

    def copy(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Copy the second tensor of each pair to the first."""
        with self.copying():
            for target, source in pairs:
                target.copy_(source, non_blocking=True)


def _select(memory: Tensor, runs: Runs) -> Iterator[Tensor]:
    return (memory[start : start + length] for start, length in runs)


def _split(buffer: Tensor, runs: Runs) -> Iterable[Tensor]:
    return torch.split(buffer, [length for _, length in runs])
