"""Which workers a router places streams on, and which ones its operator commands reach.

A `Router` runs in every gateway, and also behind every worker's own HTTP port. The two differ only
in the policy that they are given.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from baton.core.router.placement import Worker


@dataclass(frozen=True)
class ClusterPolicy:
    """A gateway's policy: any decode worker may generate, and commands go to all workers."""

    resumes_elsewhere: ClassVar[bool] = True
    """Whether a stream moves on when its worker ends it as unavailable, as a draining one does."""

    def decoders(self, workers: Mapping[str, Worker]) -> list[Worker]:
        return [worker for worker in workers.values() if worker.role == "decode"]

    def operated(self, workers: Mapping[str, Worker]) -> list[Worker]:
        return list(workers.values())


@dataclass(frozen=True)
class LocalPolicy:
    """The policy of a worker's own front end: that worker generates, whatever its role.

    The router knows other workers only in order to suggest them for prefill.
    """

    url: str
    resumes_elsewhere: ClassVar[bool] = False

    def decoders(self, workers: Mapping[str, Worker]) -> list[Worker]:
        return [workers[self.url]]

    def operated(self, workers: Mapping[str, Worker]) -> list[Worker]:
        return [workers[self.url]]


PlacementPolicy = ClusterPolicy | LocalPolicy
