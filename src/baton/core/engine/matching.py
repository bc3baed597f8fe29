"""Finds the longest prefix of a sequence from which the cached blocks let it go on.

The cache is a grid. Row i belongs to the tokens of block i. There is a column for each block table,
and one for each block of a snapshot of the recurrent state. To go on after n blocks, a sequence
needs these rows of each column:

    full attention      all n
    a window            those that the window covers
    a snapshot          row n - 1, which is the state after those n blocks

For example, with x for a cached block and a window of two blocks, the sequence goes on after 4:

    row          0 1 2 3 4 5 6
    full         x x x x x x .
    window       . . x x x x .
    snapshot     . x . x . . .
"""

from collections.abc import Callable, Iterable
from itertools import takewhile

from baton.core.protocol.limits import Limits

FirstRows = Callable[[int], list[int]]
"""For a prefix of so many blocks, the first row that is needed of each column."""


def key_of(prefix_hash: bytes, column: int) -> bytes:
    return prefix_hash + column.to_bytes(4) if column else prefix_hash


def keys_of(hashes: list[bytes], column: int) -> list[bytes]:
    return [key_of(prefix_hash, column) for prefix_hash in hashes] if column else hashes


def snapshot_keys(limits: Limits, prefix_hash: bytes) -> list[bytes]:
    first = len(limits.windows)
    return [key_of(prefix_hash, first + index) for index in range(limits.state_blocks)]


def count_common(limits: Limits, hashes: list[bytes], has: Callable[[bytes], bool]) -> int:
    """How many leading blocks are cached in all tables of full attention."""
    for column in range(limits.windows.count(None)):
        hashes = hashes[: _count_leading(hashes, column, has)]
    return len(hashes)


def count_resumable(
    limits: Limits, hashes: list[bytes], has: Callable[[bytes], bool], first_rows: FirstRows
) -> int:
    """After how many blocks the sequence can go on, if full attention has all of `hashes`."""
    count, column = len(hashes), (first_column := limits.windows.count(None))
    firsts = first_rows(count)
    while count and column < len(firsts):
        missing = firsts[column] + _count_leading(hashes[firsts[column] : count], column, has)
        if missing < count:  # Every prefix that is longer than this needs the missing block.
            count, column, firsts = missing, first_column, first_rows(missing)
        else:
            column += 1
    return count


def _count_leading(hashes: Iterable[bytes], column: int, has: Callable[[bytes], bool]) -> int:
    keys = (key_of(prefix_hash, column) for prefix_hash in hashes) if column else hashes
    return len(list(takewhile(has, keys)))
