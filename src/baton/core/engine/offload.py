"""The second tier of the prefix cache, in host memory."""

from collections import OrderedDict


class HostTier:
    """Which slot has which block. Stores and restores run in order, so a slot needs no hold.

    A block is stored when its request lets go of it, not when it is evicted: by then, another
    request would be waiting for its place.
    """

    def __init__(self, num_slots: int) -> None:
        self.num_slots = num_slots
        self.slot_of: OrderedDict[bytes, int] = OrderedDict()  # in the order of eviction

    def place(self, hashes: list[bytes]) -> dict[int, int]:
        """Make room for a prefix. Returns the slot for each index that was not here already."""
        hashes, slot_of, placed = hashes[: self.num_slots], self.slot_of, {}
        for digest in filter(slot_of.__contains__, hashes):
            slot_of.move_to_end(digest)
        for index, digest in enumerate(hashes):
            if digest not in slot_of:
                is_full = len(slot_of) == self.num_slots
                placed[index] = slot_of.popitem(last=False)[1] if is_full else len(slot_of)
                slot_of[digest] = placed[index]
        for digest in reversed(hashes):  # The last block is evicted first.
            slot_of.move_to_end(digest)
        return placed

    def flush(self) -> None:
        self.slot_of.clear()
