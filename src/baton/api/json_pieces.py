"""Encodes JSON a piece at a time, so that the event loop can run between the pieces."""

from collections.abc import Iterator
from typing import Any

import msgspec

LazyArray = Iterator[list[Any] | bytes]
"""Stands for an array, and yields its elements in batches that are not empty.

A batch is a list, which may hold lazy arrays in turn, or the result of `encode_elements`.
"""

_GAP = b"\0"  # JSON escapes this byte, so it can mark where a lazy array goes.


def encode(value: Any) -> Iterator[bytes]:
    """The JSON of a value that may hold lazy arrays. A piece is built only when it is asked for."""
    return _fill_gaps(*_encode_with_gaps(value))


def encode_elements(elements: list[Any]) -> bytes:
    """Encodes a batch ahead of time, so that several lazy arrays can share it."""
    return msgspec.json.encode(elements)[1:-1]


def _encode_with_gaps(value: Any) -> tuple[bytes, list[LazyArray]]:
    arrays: list[LazyArray] = []

    def leave_gap(array: LazyArray) -> msgspec.Raw:
        arrays.append(array)
        return msgspec.Raw(b"[%b]" % _GAP)

    return msgspec.json.encode(value, enc_hook=leave_gap), arrays


def _fill_gaps(text: bytes, arrays: list[LazyArray]) -> Iterator[bytes]:
    first, *others = text.split(_GAP)
    yield first
    for array, following in zip(arrays, others, strict=True):
        for index, batch in enumerate(array):
            if index:
                yield b","
            if isinstance(batch, bytes):
                yield batch
            else:
                bracketed, inner = _encode_with_gaps(batch)
                yield from _fill_gaps(bracketed[1:-1], inner)
        yield following
