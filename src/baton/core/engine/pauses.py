"""Says whether a worker is paused: by the cluster's state, or by a command for it alone."""

from baton.core.protocol.facts import ClusterState, Paused, Stamp


class Pauses:
    """The two are kept apart, so that hearing the cluster's state again undoes neither."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._has_own = False
        self._lifted: Stamp | None = None  # of the cluster's pause that this worker was let off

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
