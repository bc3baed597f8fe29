"""Runs a state machine of the core on the event loop: gives it a clock, a timer and links."""

import asyncio
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable, Mapping
from itertools import count
from typing import Generic, Never, Protocol, TypeVar

from baton.core.protocol.context import Context
from baton.core.protocol.events import (
    Close,
    Dial,
    EngineEffect,
    EngineEvent,
    Exit,
    Log,
    RouterEffect,
    RouterEvent,
    Send,
    SharedEffect,
    SharedEvent,
    Tick,
)
from baton.core.protocol.limits import Limits
from baton.core.protocol.messages import Hello
from baton.settings import Settings
from baton.transport.link import MemoryLink, TcpLink

log = logging.getLogger(__name__)

_TIMER_RESOLUTION_S = 0.001

_Event = TypeVar("_Event", contravariant=True)
_Effect = TypeVar("_Effect")

AcceptInProcess = Callable[[MemoryLink, Hello], None]


class Machine(Protocol[_Event, _Effect]):
    """An `Engine` or a `Router`, with the events and effects that are its own."""

    @property
    def context(self) -> Context[Never]: ...

    def handle(self, event: SharedEvent | _Event, now: float) -> list[SharedEffect | _Effect]: ...

    def audit(self) -> list[str]: ...


def make_hello(
    id: str,
    settings: Settings,
    fingerprint: dict[str, str],
    limits: Limits | None = None,
    kernels: str | None = None,
) -> Hello:
    return Hello(
        id=id,
        boot_id=secrets.token_hex(8),
        pid=os.getpid(),
        fingerprint=fingerprint,
        peer_timeout_s=settings.peer_timeout,
        limits=limits,
        kernels=kernels,
    )


class Driver(Generic[_Event, _Effect]):
    """Carries out the effects that both machines share, and passes the others to `perform`.

    `perform` must not call `feed` in turn. A name in `in_process` is dialed without a socket.
    When the machine exits because it is stuck, `explain_stall` can add a sentence on the cause.
    """

    def __init__(
        self,
        machine: Machine[_Event, _Effect],
        hello: Hello,
        settings: Settings,
        perform: Callable[[_Effect], None],
        *,
        in_process: Mapping[str, AcceptInProcess] | None = None,
        explain_stall: Callable[[], str] | None = None,
        on_log: Callable[[int, str], None] = log.log,
    ) -> None:
        self.links: dict[str, TcpLink | MemoryLink] = {}
        self._loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[str | None] = self._loop.create_future()  # None, or the problem
        self._machine = machine
        self._hello = hello
        self._secret = settings.cluster_secret or ""
        self._check_invariants = settings.check_invariants
        self._perform = perform
        self._in_process = in_process or {}
        self._explain_stall = explain_stall
        self._on_log = on_log
        self._timer: asyncio.Handle | None = None
        self._timer_due = 0.0
        self._callers = count(1)

    def feed(self, event: SharedEvent | _Event) -> None:
        try:
            effects = self._machine.handle(event, time.monotonic())
            if self._check_invariants and (violations := self._machine.audit()):
                raise AssertionError("; ".join(violations))
            self._carry_out(effects)
        except Exception as error:
            self.crash(error)
        self._arm_timer()

    def stop(self, problem: str | None) -> None:
        if not self.exited.done():
            self.exited.set_result(problem)

    def crash(self, error: BaseException, where: str = "") -> None:
        """Stop the process after a bug. Its requests are safer on another worker."""
        if not self.exited.done():
            log.error("Internal error", exc_info=error)
            self.stop(f"Stopped by an internal error{where}: {error!r}")

    async def accept(self, sock: socket.socket) -> None:
        name = f"caller {next(self._callers)}"
        link = self.links[name] = TcpLink(name, self._hello, self._secret, self.feed)
        try:
            await asyncio.wait([link.accept(sock)])
        finally:
            self.links.pop(name, None)

    def accept_in_process(self, caller: MemoryLink, caller_hello: Hello) -> None:
        name = f"caller {next(self._callers)}"
        link = self.links[name] = MemoryLink(name, self.feed)
        caller.join(link, caller_hello, self._hello)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        for link in self.links.values():
            link.close()

    def _carry_out(self, effects: list[SharedEffect | _Effect]) -> None:
        unflushed, own = set[str](), list[_Effect]()
        for effect in effects:
            match effect:
                case Send():
                    if link := self.links.get(effect.link):
                        link.send(effect.message)
                        unflushed.add(effect.link)
                case Dial():
                    self._dial(effect.link)
                case Close():
                    if link := self.links.pop(effect.link, None):
                        link.flush()  # The last message may tell other gateways of the removal.
                        link.close()
                case Log() if self.exited.done():
                    pass  # Every link closes during an exit, which is not worth logging.
                case Log():
                    self._on_log(logging.WARNING if effect.warning else logging.INFO, effect.text)
                case Exit() if effect.is_stuck and self._explain_stall:
                    self.stop(f"{effect.problem} {self._explain_stall()}")
                case Exit():
                    self.stop(effect.problem)
                case _:
                    own.append(effect)
        for name in unflushed & self.links.keys():
            self.links[name].flush()
        # Sends go first, so that the gateway knows which requests ran if a step crashes the worker.
        for own_effect in own:
            self._perform(own_effect)

    def _dial(self, name: str) -> None:
        if accept := self._in_process.get(name):
            ours = self.links[name] = MemoryLink(name, self.feed)
            accept(ours, self._hello)
        else:
            link = self.links[name] = TcpLink(name, self._hello, self._secret, self.feed)
            link.dial()

    def _arm_timer(self) -> None:
        due = self._machine.context.deadlines.next
        if due is None or (self._timer and self._timer_due <= due):
            return  # The timer that is set may then fire early, which does no harm.
        if self._timer:
            self._timer.cancel()
        delay_s = due - time.monotonic() + _TIMER_RESOLUTION_S
        self._timer, self._timer_due = self._loop.call_later(max(0, delay_s), self._tick), due

    def _tick(self) -> None:
        self._timer = None
        self.feed(Tick())


EngineDriver = Driver[EngineEvent, EngineEffect]
RouterDriver = Driver[RouterEvent, RouterEffect]
