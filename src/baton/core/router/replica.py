"""A router's copy of the cluster's state. `core/protocol/facts.py` says how copies agree."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from baton.core.protocol.context import Context
from baton.core.protocol.events import RouterEffect
from baton.core.protocol.facts import ClusterState, Entry, Fact, Stamp
from baton.core.protocol.messages import Share
from baton.core.router.placement import Worker


class Replica:
    """A gateway that has just started or thawed may write before it has heard of earlier writes.

    Its write would then lose to one of those. So a write is *unconfirmed* until a worker sends it
    back, and if an unconfirmed write loses, it is made once more with a higher stamp.
    """

    def __init__(
        self,
        context: Context[RouterEffect],
        boot_id: str,
        find_workers: Callable[[], list[Worker]],
        on_change: Callable[[Fact], None],
    ) -> None:
        self.state = ClusterState()
        self.boot_id = boot_id
        self._context = context
        self._find_workers = find_workers
        self._on_change = on_change
        self._unconfirmed: dict[str, Entry] = {}  # by key

    def is_from_elsewhere(self, fact: Fact) -> bool:
        """Whether another process has made the last write under this fact's key."""
        return self.state.stamp_of(fact).writer not in ("", self.boot_id)

    def write(self, fact: Fact) -> None:
        self._unconfirmed[fact.key] = entry = self._stamp(fact)
        self._adopt([entry])

    def amend(self, fact: Fact) -> None:
        stamp = self.state.stamp_of(fact)
        stamp = replace(stamp, num_amendments=stamp.num_amendments + 1, amender=self.boot_id)
        self._adopt([Entry(stamp, fact)])

    def receive(self, share: Share) -> None:
        entries = list(share.entries)
        for index, theirs in enumerate(entries):
            ours = self._unconfirmed.get(theirs.fact.key)
            if ours and theirs.stamp >= ours.stamp:
                del self._unconfirmed[theirs.fact.key]
                if theirs.stamp.writer != self.boot_id:
                    entries[index] = self._stamp(ours.fact, above=theirs.stamp.count)
        self._adopt(entries)

    def greet(self, worker: Worker) -> None:
        """Sends our facts to a worker, which has sent its own before its first heartbeat."""
        if self.state.entries:
            self._context.send(worker.url, Share(tuple(self.state.entries.values())))

    def stop_insisting(self) -> None:
        """Stops repeating unconfirmed writes once a link is lost.

        They may have spread over that link, and an operator may have overwritten them on purpose
        since.
        """
        self._unconfirmed.clear()

    def _stamp(self, fact: Fact, above: int = 0) -> Entry:
        counts = (entry.stamp.count for entry in self.state.entries.values())
        return Entry(Stamp(max([above, *counts]) + 1, self.boot_id), fact)

    def _adopt(self, entries: Iterable[Entry]) -> None:
        if not (changed := self.state.merge(entries)):
            return
        for worker in self._find_workers():
            if worker.link.is_up:
                self._context.send(worker.url, Share(tuple(changed)))
        for entry in changed:
            self._on_change(entry.fact)
