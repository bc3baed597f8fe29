"""Seats, KV blocks and the prefix cache. Memory returns when its last hold ends."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest

from baton.core.engine.adapters import AdapterSlots
from baton.core.protocol.limits import Limits
from baton.core.protocol.state import Wait
from baton.core.protocol.step import NO_BLOCK, Blocks

OWNER = "request"
"""The hold of the request itself. The others are named for a step or a copy in flight."""


@dataclass(eq=False, slots=True)
class Allocation:
    seat: int
    holds: set[str]
    adapter_slot: int | None
    blocks: Blocks = field(default_factory=lambda: Blocks(()))
    snapshots: dict[int, tuple[int, ...]] = field(default_factory=dict)  # by position
    num_published: int = 0  # leading blocks of each table that the prefix cache has been offered

    @property
    def held(self) -> list[int]:
        """All its blocks, those of the earliest tokens first."""
        rows = zip_longest(*self.blocks.tables, fillvalue=NO_BLOCK)
        parts = chain(*rows, *self.snapshots.values(), self.blocks.state)
        return [block for block in parts if block != NO_BLOCK]


class BlockPool:
    """A block is free, cached (written, and held by nobody) or held."""

    def __init__(self, limits: Limits) -> None:
        self.num_blocks = limits.num_blocks
        self.free_seats = list(reversed(range(limits.num_seats)))
        self.allocations: dict[int, Allocation] = {}  # by seat
        self.adapters = AdapterSlots(limits.max_loras)
        self.num_touched = 0  # Blocks from this one on are free and have never been used.
        self.free: list[int] = []
        self.cached: OrderedDict[int, None] = OrderedDict()  # in the order of eviction
        self.held: dict[int, int] = {}  # by how many allocations, copies and stranded reads
        self.block_of: dict[bytes, int] = {}  # by the keys of `matching.py`
        self.hash_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self.free) + self.num_blocks - self.num_touched

    @property
    def num_available(self) -> int:
        return self.num_free + len(self.cached)

    @property
    def has_returning(self) -> bool:
        """Whether some memory waits only for a step or a copy to end."""
        return any(OWNER not in allocation.holds for allocation in self.allocations.values())

    def allocate(self, shared: list[int], num_new: int, adapter: str | None) -> Allocation | Wait:
        """Take a seat and the adapter's slot, and pin `shared`, if `num_new` blocks then remain.

        If anything is short, that is returned instead. The caller gives the allocation its blocks.
        """
        if not self.free_seats:
            return Wait.SEAT
        if num_new + sum(block in self.cached for block in shared) > self.num_available:
            return Wait.KV_BLOCKS
        slot = None
        if adapter is not None:
            slot = self.adapters.find(adapter)
            assert slot is not None, "an adapter is loaded before its request is admitted"
            self.adapters.take(slot, adapter)
        self.pin(shared)
        allocation = Allocation(self.free_seats.pop(), {OWNER}, slot)
        self.allocations[allocation.seat] = allocation
        return allocation

    def take(self, count: int) -> tuple[int, ...]:
        """Hold `count` available blocks. Cached ones are evicted if too few are free."""
        return tuple([self._take_one() for _ in range(count)])

    def publish(self, block: int, key: bytes) -> None:
        """Let other requests find a written block. It replaces a duplicate that nobody holds."""
        if (duplicate := self.block_of.get(key)) is not None:
            if duplicate in self.held:
                return
            del self.cached[duplicate], self.hash_of[duplicate]
            self.free.append(duplicate)
        self.block_of[key], self.hash_of[block] = block, key

    def drop_hold(self, allocation: Allocation, name: str) -> None:
        allocation.holds.remove(name)
        if not allocation.holds:
            self._release(allocation)

    def pin(self, blocks: Sequence[int]) -> None:
        """Keep these cached or held blocks as they are, until `unpin`."""
        for block in blocks:
            self.cached.pop(block, None)
            self.held[block] = self.held.get(block, 0) + 1

    def unpin(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # The last block is evicted first.
            self.held[block] -= 1
            if self.held[block]:
                continue
            del self.held[block]
            if block in self.hash_of:
                self.cached[block] = None
            else:
                self.free.append(block)

    def flush(self) -> int:
        """Forget every written block that no request holds. Returns how many."""
        kept = {b for a in self.allocations.values() if OWNER in a.holds for b in a.held}
        dropped = [block for block in self.hash_of if block not in kept]
        for block in dropped:
            del self.block_of[self.hash_of.pop(block)]
        self.free.extend(self.cached)
        self.cached.clear()
        return len(dropped)

    def _take_one(self) -> int:
        if self.free:
            block = self.free.pop()
        elif self.num_touched < self.num_blocks:
            block = self.num_touched
            self.num_touched += 1
        else:
            block, _ = self.cached.popitem(last=False)
            del self.block_of[self.hash_of.pop(block)]
        self.held[block] = 1
        return block

    def _release(self, allocation: Allocation) -> None:
        del self.allocations[allocation.seat]
        self.free_seats.append(allocation.seat)
        if allocation.adapter_slot is not None:
            self.adapters.give_back(allocation.adapter_slot)
        self.unpin(allocation.held)
