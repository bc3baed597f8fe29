"""Moves workers between the roles, for `--auto-balance`."""

from collections.abc import Callable

from baton.core.protocol.context import Context
from baton.core.protocol.events import RouterEffect, RouterEvent
from baton.core.protocol.messages import Role
from baton.core.router.placement import Worker
from baton.core.router.streams import Streams


class Balancer:
    def __init__(
        self,
        context: Context[RouterEffect],
        workers: dict[str, Worker],
        streams: Streams,
        switch: Callable[[Worker, Role, str], None],
    ) -> None:
        """`switch` gives a worker and its group a role, and logs the reason that it is given."""

    def check(self, event: RouterEvent) -> None:
        """The router has handled this event."""
