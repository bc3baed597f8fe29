"""Sends an operator's command to workers, and gathers their replies."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from baton.core.protocol.context import Context
from baton.core.protocol.events import RouterEffect
from baton.core.protocol.messages import Call, Command, Reply
from baton.core.router.placement import Worker

Replies = dict[str, Reply | None]
"""Each worker's reply by its URL, or None if it did not reply in time."""


@dataclass(slots=True)
class OpenCall:
    command: Command
    replies: Replies
    then: Callable[[Replies], None]
    awaited: set[str] = field(default_factory=set)


class Calls:
    def __init__(self, context: Context[RouterEffect]) -> None:
        self.open: dict[int, OpenCall] = {}
        self._context = context

    def make(
        self,
        command: Command,
        workers: Iterable[Worker],
        timeout_s: float,
        then: Callable[[Replies], None],
        *,
        is_for_cluster: bool = False,
    ) -> None:
        """`then` is called exactly once: when all live workers have replied, or at the timeout."""
        id = self._context.mint_id()
        call = self.open[id] = OpenCall(command, {}, then)
        for worker in workers:
            call.replies[worker.url] = None
            if worker.link.is_up:
                call.awaited.add(worker.url)
                self._context.send(worker.url, Call(id, command, is_for_cluster))
        self._context.after(timeout_s, ("reply", id), lambda: self._end(id))
        if not call.awaited:
            self._end(id)

    def receive(self, worker: Worker, reply: Reply) -> None:
        if call := self.open.get(reply.id):
            call.replies[worker.url] = reply
            self._stop_awaiting(reply.id, worker)

    def give_up_on(self, worker: Worker) -> None:
        for id in list(self.open):
            self._stop_awaiting(id, worker)

    def _stop_awaiting(self, id: int, worker: Worker) -> None:
        self.open[id].awaited.discard(worker.url)
        if not self.open[id].awaited:
            self._end(id)

    def _end(self, id: int) -> None:
        call = self.open.pop(id)
        self._context.deadlines.clear(("reply", id))
        call.then(call.replies)
