"""The slots in which a runner keeps LoRA adapters."""

from collections import OrderedDict
from collections.abc import Container


class AdapterSlots:
    """Only a slot that no allocation uses gets a new adapter, the least recently used first."""

    def __init__(self, num_slots: int) -> None:
        self.digests: OrderedDict[int, str | None] = OrderedDict.fromkeys(range(num_slots))
        self.num_users = [0] * num_slots

    def find(self, digest: str, kept: Container[str | None] = ()) -> int | None:
        """The slot that has the adapter, or else an idle one whose adapter is not in `kept`."""
        slots = self.digests.items()
        own = (slot for slot, held in slots if held == digest)
        idle = (slot for slot, held in slots if not (self.num_users[slot] or held in kept))
        return next(own, next(idle, None))

    def take(self, slot: int, digest: str) -> None:
        self.digests[slot] = digest
        self.num_users[slot] += 1

    def give_back(self, slot: int) -> None:
        self.num_users[slot] -= 1
        self.digests.move_to_end(slot)

    def clear(self, slot: int) -> None:
        self.digests[slot] = None
        self.digests.move_to_end(slot, last=False)
