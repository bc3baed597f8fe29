"""The checkpoints that simulated workers find, and the copies that they keep of them."""

from collections import defaultdict

from baton.core.protocol.facts import Version

UNLOADABLE = 9
"""These weights pass every check, but half of the workers fail to load them."""
DEADLY = 8
"""These weights kill the same half of the workers while they load."""


class Disks:
    """A version's digest is the number of its weights. All workers see the same folders."""

    def __init__(self, *, keeps_copies: bool) -> None:
        self.folders: dict[str, int | None] = {}  # by path; None holds a bad checkpoint
        self._keeps_copies = keeps_copies
        self._copies: defaultdict[str, set[str]] = defaultdict(set)  # digests, by worker

    def read(self, worker: str, path: str, digest: str | None = None) -> Version | None:
        """The version in the worker's copy, or else whatever the folder holds now."""
        if digest is not None and digest in self._copies[worker]:
            return Version(digest, path)
        if (weights := self.folders[path]) is None:
            return None
        if self._keeps_copies and digest in (None, str(weights)):
            self._copies[worker].add(str(weights))
        return Version(str(weights), path)

    def load(self, worker: str, wanted: Version) -> Version | None:
        found = self.read(worker, wanted.path, wanted.digest)
        is_right = found and found.digest == wanted.digest
        return found if is_right and not _trips(worker, wanted, UNLOADABLE) else None

    def kills(self, worker: str, wanted: Version) -> bool:
        return _trips(worker, wanted, DEADLY)


def _trips(worker: str, version: Version, weights: int) -> bool:
    return version.digest == str(weights) and sum(worker.encode()) % 2 == 1
