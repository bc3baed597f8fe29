"""Lets HTTP handlers wait on a router: for a stream's tokens, and for workers' replies."""

import asyncio
from collections.abc import Callable, Mapping
from itertools import count
from typing import assert_never

from baton.core.protocol.events import (
    Answered,
    CloseStream,
    Deliver,
    DeliverPromptLogprobs,
    OpenStream,
    Operate,
    RouterEffect,
    StreamEnded,
    Unresponsive,
    WorkerRemoved,
)
from baton.core.protocol.messages import Command, Generation, Hello, Outcome, Reason
from baton.core.router.policy import ClusterPolicy, PlacementPolicy
from baton.core.router.router import Router
from baton.server.driver import AcceptInProcess, RouterDriver
from baton.settings import Settings

MAX_UNREAD = 1024
"""A stream is cancelled when its client leaves this many updates unread, for each choice."""

_CLIENT_STALLED = Outcome(Reason.CANCELLED, "The client stopped reading its stream.")

Supervise = Callable[[Unresponsive | WorkerRemoved], None]
"""Ends the process of a worker that the router has given up on, or has removed."""


class Inbox:
    """The router's updates for all choices of one request, until its handler reads them."""

    def __init__(self, streams: list[int]) -> None:
        self.streams = streams
        self.updates: asyncio.Queue[DeliverPromptLogprobs | Deliver | StreamEnded] = asyncio.Queue()
        self.endings: dict[int, StreamEnded] = {}  # by stream, even before the handler reads them


class RouterShell:
    def __init__(
        self,
        hello: Hello,
        settings: Settings,
        policy: PlacementPolicy,
        *,
        supervise: Supervise | None = None,
        in_process: Mapping[str, AcceptInProcess] | None = None,
    ) -> None:
        self.router = Router(
            settings.timeouts,
            settings.max_queued_requests,
            policy,
            settings.max_model_len,
            auto_balance=settings.auto_balance and isinstance(policy, ClusterPolicy),
        )
        self.driver = RouterDriver(
            self.router, hello, settings, self._perform, in_process=in_process
        )
        self._supervise = supervise
        self._ids = count(1)
        self._inboxes: dict[int, Inbox] = {}  # by stream
        self._answers: dict[int, asyncio.Future[Answered]] = {}

    def open(self, generations: list[Generation], age_s: float) -> Inbox:
        inbox = Inbox([next(self._ids) for _ in generations])
        for stream, generation in zip(inbox.streams, generations, strict=True):
            self._inboxes[stream] = inbox
            first = stream - generation.sampling.choice
            sibling = first if first != stream else None
            self.driver.feed(OpenStream(stream, generation, sibling, age_s))
        return inbox

    def close(self, stream: int, outcome: Outcome) -> None:
        if stream in self._inboxes:
            self.driver.feed(CloseStream(stream, outcome))

    async def operate(self, command: Command, url: str | None = None) -> Answered:
        id = next(self._ids)
        answer: asyncio.Future[Answered] = asyncio.get_running_loop().create_future()
        self._answers[id] = answer
        self.driver.feed(Operate(id, command, url))
        return await asyncio.shield(answer)

    def _perform(self, effect: RouterEffect) -> None:
        match effect:
            case DeliverPromptLogprobs() | Deliver():
                inbox = self._inboxes[effect.stream]
                inbox.updates.put_nowait(effect)
                if inbox.updates.qsize() > MAX_UNREAD * len(inbox.streams):
                    asyncio.get_running_loop().call_soon(self.close, effect.stream, _CLIENT_STALLED)
            case StreamEnded():
                inbox = self._inboxes.pop(effect.stream)
                inbox.updates.put_nowait(effect)
                inbox.endings[effect.stream] = effect
            case Answered():
                self._answers.pop(effect.id).set_result(effect)
            case Unresponsive() | WorkerRemoved():
                if self._supervise:
                    self._supervise(effect)
            case _:
                assert_never(effect)
