"""Seats, KV blocks and the prefix cache. Memory returns when its last hold ends."""

from collections import OrderedDict
from dataclasses import dataclass

from baton.core.engine.adapters import AdapterSlots
from baton.core.protocol.limits import Limits
from baton.core.protocol.state import Wait

OWNER = "request"
"""The hold of the request itself. The others are named for a step or a copy in flight."""


@dataclass(eq=False, slots=True)
class Allocation:
    seat: int
    blocks: tuple[int, ...]
    num_published: int  # leading blocks that the prefix cache has been offered
    holds: set[str]
    adapter_slot: int | None = None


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
        self.held: dict[int, int] = {}  # by how many allocations and stranded reads
        self.block_of: dict[bytes, int] = {}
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

    def match(self, hashes: list[bytes]) -> list[int]:
        """The blocks of the longest prefix that is written."""
        blocks = []
        for digest in hashes:
            if (block := self.block_of.get(digest)) is None:
                break
            blocks.append(block)
        return blocks

    def allocate(
        self, prefix: list[int], num_blocks: int, num_spare: int, adapter: str | None
    ) -> Allocation | Wait:
        """Take a seat, the adapter's slot, and `num_blocks` blocks that begin with `prefix`.

        `num_spare` more blocks must remain. If anything is short, that is returned instead.
        """
        num_new = num_blocks - len(prefix)
        num_revived = sum(block in self.cached for block in prefix)
        if not self.free_seats:
            return Wait.SEAT
        if num_new + num_revived + num_spare > self.num_available:
            return Wait.KV_BLOCKS
        slot = None
        if adapter is not None:
            slot = self.adapters.find(adapter)
            assert slot is not None, "an adapter is loaded before its request is admitted"
            self.adapters.take(slot, adapter)
        for block in prefix:
            self.cached.pop(block, None)
            self.held[block] = self.held.get(block, 0) + 1
        blocks = (*prefix, *(self._take() for _ in range(num_new)))
        allocation = Allocation(self.free_seats.pop(), blocks, len(prefix), {OWNER}, slot)
        self.allocations[allocation.seat] = allocation
        return allocation

    def grow(self, allocation: Allocation) -> None:
        allocation.blocks = (*allocation.blocks, self._take())

    def publish(self, allocation: Allocation, hashes: list[bytes], num_written: int) -> None:
        """Let other requests find the first `num_written` blocks."""
        for index in range(allocation.num_published, num_written):
            block, digest = allocation.blocks[index], hashes[index]
            if self.block_of.setdefault(digest, block) == block:
                self.hash_of[block] = digest
        allocation.num_published = num_written

    def drop_hold(self, allocation: Allocation, name: str) -> None:
        allocation.holds.remove(name)
        if not allocation.holds:
            self._release(allocation)

    def pin(self, blocks: tuple[int, ...]) -> None:
        """Keep these held blocks out of use, even after their allocation is released."""
        for block in blocks:
            self.held[block] += 1

    def unpin(self, blocks: tuple[int, ...]) -> None:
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
        kept = {b for a in self.allocations.values() if OWNER in a.holds for b in a.blocks}
        dropped = [block for block in self.hash_of if block not in kept]
        for block in dropped:
            del self.block_of[self.hash_of.pop(block)]
        self.free.extend(self.cached)
        self.cached.clear()
        return len(dropped)

    def _take(self) -> int:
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
        self.unpin(allocation.blocks)
