"""Says whether a worker is paused: by the cluster's state, or by a command for it alone."""

from baton.core.protocol.facts import ClusterState, Paused, Stamp


class Pauses:
    """A worker's own pause and the cluster's are kept apart, so a repeated fact undoes neither."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._has_own = False
        # The cluster's pause that an operator lifted for this worker.
        self._lifted: Stamp | None = None

    @property
    def is_paused(self) -> bool:
        return self._has_own or (self._cluster.is_paused and self._stamp != self._lifted)

    def pause(self, *, is_for_cluster: bool) -> None:
        self._has_own |= not is_for_cluster

    def resume(self, *, is_for_cluster: bool) -> None:
        self._has_own = False
        if not is_for_cluster:
            self._lifted = self._stamp

    @property
    def _stamp(self) -> Stamp:
        return self._cluster.stamp_of(Paused(True))
