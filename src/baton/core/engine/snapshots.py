"""Decides where a sequence's recurrent state is copied, and how long it holds each copy.

Recurrent state is overwritten with every token, so a prefix can be reused only from a snapshot. A
sequence gets one at these block boundaries, if the pool has blocks to spare:

- at each multiple of the snapshot interval;
- at the end of its prompt, for the same prompt again and for a chat's next turn;
  after a handoff, at the first boundary behind it;
- at the end of its system prompt, and where its prompt leaves the cached KV.

A snapshot that is written goes to the prefix cache, and is evicted like any other block. While the
pool is more than half full, a sequence also holds its newest one, to go on after a preemption.
"""

from baton.core.engine.blocks import Allocation, BlockPool
from baton.core.engine.matching import snapshot_keys
from baton.core.engine.request import Request
from baton.core.protocol.limits import Limits
from baton.core.protocol.step import Snapshot


class Snapshots:
    def __init__(self, limits: Limits, pool: BlockPool) -> None:
        self._limits = limits
        self._pool = pool

    def positions(self, request: Request, start: int, end: int) -> list[int]:
        """Where the request wants snapshots, after `start` tokens and up to `end`."""
        interval, block_size = self._limits.snapshot_interval, self._limits.block_size
        prompt_end = request.num_prompt_tokens - (not request.is_fetch)
        system_end = request.system_length - self._limits.has_drafter
        ends = (prompt_end, system_end, request.branch_point)
        special = (position - position % block_size for position in ends)
        regular = range(start - start % interval + interval, end + 1, interval)
        return sorted({*regular, *(position for position in special if start < position <= end)})

    def plan(self, request: Request, num_rows: int) -> tuple[Snapshot, ...]:
        """The snapshots that a slice with the request's next rows may read or write."""
        assert request.allocation is not None
        start, held = request.num_scheduled, request.allocation.snapshots
        for position in self.positions(request, start, start + num_rows):
            if position not in held:  # It is held already if rejected drafts fell short of it.
                self.add(request.allocation, position)
        return tuple([Snapshot(at, held[at]) for at in held if at >= request.num_computed])

    def add(self, allocation: Allocation, position: int) -> tuple[int, ...]:
        """Takes blocks for a new snapshot, but only if every sequence can still grow."""
        limits, pool = self._limits, self._pool
        num_spare = len(pool.allocations) * len(limits.windows)
        if position % limits.block_size or pool.num_available < limits.state_blocks + num_spare:
            return ()
        allocation.snapshots[position] = pool.take(limits.state_blocks)
        return allocation.snapshots[position]

    def publish(self, allocation: Allocation, hashes: list[bytes], rows: range) -> None:
        """Offer the prefix cache the snapshots at the ends of these blocks, which are written."""
        for position, blocks in allocation.snapshots.items():
            if (row := position // self._limits.block_size - 1) in rows:
                for block, key in zip(
                    blocks, snapshot_keys(self._limits, hashes[row]), strict=True
                ):
                    self._pool.publish(block, key)

    def drop_passed(self, allocation: Allocation, num_computed: int) -> None:
        """The snapshot at `num_computed` stays, since the next step starts from it."""
        written = sorted(position for position in allocation.snapshots if position <= num_computed)
        is_tight = 2 * len(self._pool.held) > self._pool.num_blocks
        if written and (is_tight or written[-1] == num_computed):
            written.pop()
        for position in written:
            self._pool.unpin(allocation.snapshots.pop(position))

    def find(self, request: Request, position: int) -> tuple[int, ...]:
        """The blocks with the request's state at a computed position; none if it is not kept."""
        limits, allocation = self._limits, request.allocation
        assert allocation is not None
        if position == len(request.tokens):  # No step is left that could change it.
            return allocation.snapshots.get(position, allocation.blocks.state)
        keys = snapshot_keys(limits, request.hashes[position // limits.block_size - 1])
        blocks = [self._pool.block_of[key] for key in keys if key in self._pool.block_of]
        return tuple(blocks) if len(blocks) == len(keys) else ()
