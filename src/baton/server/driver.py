"""Runs a state machine of the core on the event loop: gives it a clock, a timer and links."""

import asyncio
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable
from itertools import count
from typing import Any

from baton.core.engine.engine import Engine
from baton.core.protocol.events import Close, Dial, Effect, Exit, Log, Send, Tick
from baton.core.protocol.limits import Limits
from baton.core.protocol.messages import Hello
from baton.core.router.router import Router
from baton.settings import Settings
from baton.transport.link import MemoryLink, OnEvent, TcpLink

log = logging.getLogger(__name__)

_TIMER_RESOLUTION_S = 0.001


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


class Driver:
    """Effects that are not about links go to `perform`, which must not call `feed` in turn."""

    def __init__(
        self,
        machine: Engine | Router,
        hello: Hello,
        settings: Settings,
        perform: Callable[[Effect], None],
    ) -> None:
        self.links: dict[str, TcpLink | MemoryLink] = {}
        self.neighbours: dict[str, Driver] = {}  # those in this process, by the name to dial
        self.new_link: Callable[[str, Hello, str, OnEvent], TcpLink] = TcpLink
        self._loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[str | None] = self._loop.create_future()  # with its problem
        self._machine = machine
        self._hello = hello
        self._secret = settings.cluster_secret or ""
        self._check_invariants = settings.check_invariants
        self._perform = perform
        self._timer: asyncio.Handle | None = None
        self._timer_due = 0.0
        self._callers = count(1)

    def feed(self, event: Any) -> None:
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
        """A broken invariant stops the process: its requests are safer on another."""
        if not self.exited.done():
            log.error("Internal error", exc_info=error)
            self.stop(f"Stopped by an internal error{where}: {error!r}")

    async def accept(self, sock: socket.socket) -> None:
        name = f"caller {next(self._callers)}"
        link = self.links[name] = self.new_link(name, self._hello, self._secret, self.feed)
        try:
            await asyncio.wait([link.accept(sock)])
        finally:
            self.links.pop(name, None)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        for link in self.links.values():
            link.close()

    def _carry_out(self, effects: list[Effect]) -> None:
        unflushed, others = set(), []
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
                        link.close()
                case Log() if self.exited.done():
                    pass  # On the way out, every link closes.
                case Log():
                    log.log(logging.WARNING if effect.warning else logging.INFO, effect.text)
                case Exit() if not effect.is_stuck:  # Else the shell may know what sticks.
                    self.stop(effect.problem)
                case _:
                    others.append(effect)
        for name in unflushed & self.links.keys():
            self.links[name].flush()
        for effect in others:  # Last, so that peers have heard of a step before it can crash us.
            self._perform(effect)

    def _dial(self, name: str) -> None:
        if neighbour := self.neighbours.get(name):
            caller = f"caller {next(neighbour._callers)}"
            ours = self.links[name] = MemoryLink(name, self.feed)
            theirs = neighbour.links[caller] = MemoryLink(caller, neighbour.feed)
            ours.join(theirs, self._hello, neighbour._hello)
        else:
            link = self.links[name] = self.new_link(name, self._hello, self._secret, self.feed)
            link.dial()

    def _arm_timer(self) -> None:
        due = self._machine.context.deadlines.next
        if due is None or (self._timer and self._timer_due <= due):
            return  # A tick that comes early does no harm.
        if self._timer:
            self._timer.cancel()
        delay_s = due - time.monotonic() + _TIMER_RESOLUTION_S
        self._timer, self._timer_due = self._loop.call_later(max(0, delay_s), self._tick), due

    def _tick(self) -> None:
        self._timer = None
        self.feed(Tick())
