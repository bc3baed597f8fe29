"""Lets HTTP handlers wait on a router: for a stream's tokens, and for workers' replies."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Mapping
from itertools import count
from typing import Any, Protocol, assert_never

from baton.api.adapters import Adapters
from baton.core.protocol.events import (
    AdapterChanged,
    Answered,
    CloseStream,
    Deliver,
    DeliverPromptLogprobs,
    OpenStream,
    Operate,
    RouterEffect,
    StreamEnded,
    Unresponsive,
    UpdateEnded,
    UpdateWeights,
    WorkerRemoved,
)
from baton.core.protocol.messages import Command, Generation, Hello, Inspect, Outcome, Reason, Role
from baton.core.router.policy import ClusterPolicy, PlacementPolicy
from baton.core.router.router import Router
from baton.server.driver import AcceptInProcess, RouterDriver
from baton.settings import Settings

log = logging.getLogger(__name__)

MAX_UNREAD = 1024
"""A stream is cancelled when its client leaves this many updates unread, for each choice."""

_CLIENT_STALLED = Outcome(Reason.CANCELLED, "The client stopped reading its stream.")

_NUM_EVENTS_KEPT = 50


class Launcher(Protocol):
    """Runs the workers' processes, under `baton serve`."""

    @property
    def stopped(self) -> dict[str, Role]:
        """The workers that were drained, by id."""

    def has_stopped(self, name: str) -> bool:
        """`name` is an id or a URL."""

    def start_one(self, name: str | None, role: Role | None) -> asyncio.Task[str]:
        """Starts a stopped worker again, or a new one. The result is its URL, once it is up."""

    def end_process(self, verdict: Unresponsive | WorkerRemoved) -> None: ...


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
        adapters: Adapters,
        *,
        launcher: Launcher | None = None,
        in_process: Mapping[str, AcceptInProcess] | None = None,
    ) -> None:
        self.router = Router(
            settings.timeouts,
            settings.max_queued_requests,
            policy,
            settings.max_model_len,
            boot_id=hello.boot_id,
            auto_balance=settings.auto_balance and isinstance(policy, ClusterPolicy),
        )
        self.driver = RouterDriver(
            self.router, hello, settings, self._perform, in_process=in_process, on_log=self.note
        )
        self.launcher = launcher
        self.events: deque[dict[str, Any]] = deque(maxlen=_NUM_EVENTS_KEPT)  # the newest first
        self.num_updates = Counter[bool]()  # of the weights, by whether they succeeded
        self._adapters = adapters
        self._updates: dict[int, asyncio.Future[UpdateEnded]] = {}
        self._ids = count(1)
        self._inboxes: dict[int, Inbox] = {}  # by stream
        self._answers: dict[int, asyncio.Future[Answered]] = {}

    def note(self, level: int, text: str) -> None:
        """Logs an event, and keeps it for the dashboard."""
        log.log(level, text)
        name = logging.getLevelName(level).lower()
        self.events.appendleft({"time": round(time.time(), 3), "level": name, "text": text})

    def describe_stopped(self) -> list[dict[str, str]]:
        stopped = self.launcher.stopped if self.launcher else {}
        return [{"id": id, "role": role} for id, role in stopped.items()]

    def open(self, generations: list[Generation], age_s: float, version: str | None) -> Inbox:
        inbox = Inbox([next(self._ids) for _ in generations])
        for stream, generation in zip(inbox.streams, generations, strict=True):
            self._inboxes[stream] = inbox
            first = stream - generation.sampling.choice
            sibling = first if first != stream else None
            self.driver.feed(
                OpenStream(stream, generation, sibling, age_s, inbox.streams[0], version)
            )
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

    async def spread(self) -> None:
        """Waits until the workers have passed this gateway's last change on to the others."""
        await self.operate(Inspect())

    async def update_weights(self, path: str) -> UpdateEnded:
        id = next(self._ids)
        ended: asyncio.Future[UpdateEnded] = asyncio.get_running_loop().create_future()
        self._updates[id] = ended
        self.driver.feed(UpdateWeights(id, path))
        return await asyncio.shield(ended)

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
            case UpdateEnded():
                self.num_updates[effect.version is not None] += 1
                self._updates.pop(effect.id).set_result(effect)
            case AdapterChanged():
                self._adapters.follow(effect.named)
            case Unresponsive() | WorkerRemoved():
                if self.launcher:
                    self.launcher.end_process(effect)
            case _:
                assert_never(effect)
