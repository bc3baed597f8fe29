"""A gateway's state machine: it tracks the workers, and passes operators' commands on to them.

`streams.py` does the work for clients' requests. Like the engine, the router does no I/O: `handle`
takes an event and the time, and returns the effects that its shell must carry out.
"""

from dataclasses import dataclass
from typing import assert_never

from baton.core.protocol import outcomes
from baton.core.protocol.context import Context
from baton.core.protocol.events import (
    AddWorker,
    Answered,
    CloseStream,
    Drain,
    Exit,
    LinkDown,
    LinkUp,
    Log,
    OpenStream,
    Operate,
    Received,
    RemoveWorker,
    RouterEffect,
    RouterEvent,
    SharedEffect,
    Tick,
    Unresponsive,
    WorkerRemoved,
)
from baton.core.protocol.limits import Timeouts
from baton.core.protocol.links import Link, Links
from baton.core.protocol.messages import (
    Abort,
    Call,
    Continue,
    Fetching,
    Finished,
    Flush,
    Heartbeat,
    Message,
    Output,
    Pause,
    PromptLogprobs,
    Reply,
    Role,
    SetRole,
    Started,
    find_mismatch,
)
from baton.core.router.balance import Balancer
from baton.core.router.placement import Worker
from baton.core.router.policy import PlacementPolicy
from baton.core.router.streams import Streams

REPLY_TIMEOUT_S = 1.0
ABORT_REPLY_TIMEOUT_S = 0.075
"""An abort waits only briefly, because the workers' replies just add to the count it reports."""


@dataclass(slots=True)
class OpenCall:
    """An operator's command that has gone to workers, and is waiting for their replies."""

    operation: Operate
    aborted: set[str]
    replies: dict[str, Reply | None]
    awaited: set[str]


class Router:
    def __init__(
        self,
        timeouts: Timeouts,
        max_queued: int,
        policy: PlacementPolicy,
        max_model_len: int | None = None,
        *,
        auto_balance: bool = False,
    ) -> None:
        self.context = Context[RouterEffect]()
        self.workers: dict[str, Worker] = {}  # by URL
        self.links = Links(
            self.context, timeouts, _heartbeat, self._receive, self._link_lost, self._link_up
        )
        self.streams = Streams(
            self.context, timeouts, max_queued, self.workers, policy, max_model_len
        )
        self.balancer = (
            Balancer(self.context, self.workers, self.streams, self._switch)
            if auto_balance
            else None
        )
        self.calls: dict[int, OpenCall] = {}
        self._timeouts = timeouts
        self.policy = policy
        self._draining = False
        self._has_started = False  # whether all workers have been up; later starts are restarts
        self._pause: Pause | Continue | None = None  # repeated to workers that connect later

    @property
    def operated(self) -> list[Worker]:
        """The workers that operators' commands, /state and /metrics cover."""
        return self.policy.operated(self.workers)

    @property
    def starting(self) -> list[str]:
        """The ids of the supervised workers that load, or wait for the rest of their group."""
        workers = (worker for worker in self.workers.values() if worker.supervised)
        return [w.id for w in workers if w.link.is_starting or w.status == "starting"]

    @property
    def problem(self) -> str | None:
        """Why a request could not be served now; None when healthy."""
        if self._draining:
            return "The server is shutting down."
        if self.starting and not self._has_started:
            return f"Still starting: {', '.join(self.starting)}."
        statuses = [worker.status for worker in self.streams.decoders]
        if "serving" in statuses:
            return None
        return "Generation is paused." if "paused" in statuses else "No decode worker is available."

    def handle(self, event: RouterEvent, now: float) -> list[SharedEffect | RouterEffect]:
        self.context.set_time(now)
        match event:
            case Received() | LinkUp() | LinkDown():
                self.links.handle(event)
            case OpenStream():
                refusal = outcomes.SHUTTING_DOWN if self._draining else None
                self.streams.open(event, refusal)
            case CloseStream():
                if stream := self.streams.by_id.get(event.stream):
                    self.streams.end(stream, event.outcome)
            case Tick():
                self.context.deadlines.expire(now)
            case Operate():
                self._operate(event)
            case AddWorker():
                self._add(event)
            case RemoveWorker():
                if worker := self.workers.get(event.url):
                    for member in self._group_of(worker) if event.with_group else [worker]:
                        self._begin_removal(member)
            case Drain():
                self._draining = True
                self.context.after(event.timeout_s, ("drain", None), self._give_up)
            case _:
                assert_never(event)
        for worker in [w for w in self.workers.values() if w.is_leaving]:
            leaving = (member for member in self._group_of(worker) if member.is_leaving)
            if not any(member.attempts or member.prefills for member in leaving):
                self._remove(worker)
        self.streams.place_waiting()
        if self.balancer and not self._draining:
            self.balancer.check(event)
        if self.workers and not self._has_started:
            self._has_started = not self.starting
        if self._draining and not self.streams.by_id:
            self.context.emit(Exit())
        return self.context.take_effects()

    def audit(self) -> list[str]:
        deadlines, streams = self.context.deadlines, self.streams
        violations = []
        for stream in streams.by_id.values():
            name, is_unplaced = stream.generation.labels.response_id, stream.id in streams.unplaced
            if (stream.attempt is None) != is_unplaced:
                violations.append(f"stream {name} is both placed and waiting, or neither")
            if any(
                deadlines.when((kind, stream)) is None
                for kind in (("request", "queue") if is_unplaced else ("request",))
            ):
                violations.append(f"stream {name} waits without a deadline")
        placed = {stream.attempt for stream in streams.by_id.values() if stream.attempt}
        if placed != {
            a for w in self.workers.values() if w.link.is_up for a in w.attempts.values()
        }:
            violations.append("the streams' attempts are not those of the workers that are up")
        return violations

    def _receive(self, link: str, message: Message) -> None:
        worker = self.workers[link]
        match message:
            case Output() | Fetching() | Started() | PromptLogprobs() | Finished():
                self.streams.receive(worker, message)
            case Reply() if call := self.calls.get(message.id):
                call.replies[worker.url] = message
                call.aborted.update(message.aborted)
                self._stop_awaiting(message.id, worker)

    def _give_up(self) -> None:
        for stream in list(self.streams.by_id.values()):
            self.streams.end(stream, outcomes.SHUTTING_DOWN)

    # Workers

    def _group_of(self, worker: Worker) -> list[Worker]:
        return worker.find_group(self.workers.values())

    def _add(self, event: AddWorker) -> None:
        if worker := self.workers.get(event.url):
            for member in self._group_of(worker):
                member.is_leaving = False
                self.context.deadlines.clear(("removal", member))
            return
        link = self.links.want(event.url)
        link.is_starting = event.supervised
        self.workers[event.url] = Worker(link, event.role, event.id, event.supervised, event.group)

    def _begin_removal(self, worker: Worker) -> None:
        if not worker.is_leaving:
            worker.is_leaving = True
            timeout_s = self._timeouts.shutdown_s
            self.context.after(timeout_s, ("removal", worker), lambda: self._remove(worker))

    def _remove(self, worker: Worker) -> None:
        del self.workers[worker.url]
        self.streams.move_off(worker, blame=False)
        self.links.forget(worker.link)
        self.context.deadlines.clear(("removal", worker))
        self.context.deadlines.clear(("return", worker))
        for id in list(self.calls):
            self._stop_awaiting(id, worker)
        self.context.emit(WorkerRemoved(worker.url))

    def _link_up(self, link: Link) -> None:
        worker = self.workers[link.name]
        self.context.deadlines.clear(("return", worker))
        worker.prefixes.clear()
        if self._pause and worker in self.operated:
            self.context.send(worker.url, Call(0, self._pause))
        for other in self.workers.values():
            if other.link.is_up and (found := find_mismatch(other.fingerprint, worker.fingerprint)):
                self.context.warn(f"{other.id} cannot work with {worker.id}: {found}.")

    def _link_lost(self, link: Link) -> None:
        worker = self.workers[link.name]
        self.streams.move_off(worker, blame=True)
        for id in list(self.calls):
            self._stop_awaiting(id, worker)
        if link.was_just_up and link.hello and worker.supervised:
            # Unless the worker reconnects in time, its supervisor is told to kill it.
            verdict = Unresponsive(worker.url, link.hello.pid)
            timeout_s = self._timeouts.peer_s
            self.context.watch(timeout_s, ("return", worker), lambda: self.context.emit(verdict))

    # Operators

    def _operate(self, event: Operate) -> None:
        command, workers = event.command, self._find_targets(event)
        staying = self._staying_decoders()
        if command == SetRole("prefill") and staying and set(staying) <= set(workers):
            refusal = "It is the only decode worker. Add another first."
            self.context.emit(Answered(event.id, frozenset(), {}, refusal))
            return
        call = OpenCall(event, set(), dict.fromkeys(w.url for w in workers), set())
        match None if event.url else command:  # A command for all workers applies here too.
            case Abort() as abort:
                call.aborted = self._abort(abort)
            case Pause(mode):
                self._pause = Pause("in_place")
                if mode == "abort":
                    call.aborted = self._abort(Abort(prefix=""))
            case Continue():
                self._pause = Continue()
            case Flush():
                for worker in workers:
                    worker.prefixes.clear()
        id = self.context.mint_id()
        self.calls[id] = call
        for worker in workers:
            if worker.link.is_up:
                call.awaited.add(worker.url)
                self.context.send(worker.url, Call(id, command))
        timeout_s = ABORT_REPLY_TIMEOUT_S if isinstance(command, Abort) else REPLY_TIMEOUT_S
        self.context.after(timeout_s, ("reply", id), lambda: self._answer(id))
        if not call.awaited:
            self._answer(id)

    def _switch(self, worker: Worker, role: Role, reason: str) -> None:
        for member in self._group_of(worker):
            self.context.emit(Log(f"Auto-balance makes {member.id} a {role} worker: {reason}."))
            self.context.send(member.url, Call(0, SetRole(role)))

    def _find_targets(self, event: Operate) -> list[Worker]:
        """A group changes its role as a whole."""
        workers = [worker for worker in self.operated if event.url in (None, worker.url)]
        if event.url and workers and isinstance(event.command, SetRole):
            return workers[0].find_group(self.operated)
        return workers

    def _staying_decoders(self) -> list[Worker]:
        """The decode workers that are not about to become prefill workers.

        A role switch counts from when it is sent. Otherwise two at once could leave no decoder.
        """
        calls = (c for c in self.calls.values() if c.operation.command == SetRole("prefill"))
        switching = {url for call in calls for url in call.replies}
        return [
            worker
            for worker in self.streams.decoders
            if (worker.takes_work or worker.is_expected) and worker.url not in switching
        ]

    def _abort(self, abort: Abort) -> set[str]:
        doomed = [s for s in self.streams.by_id.values() if abort.matches(s.generation.labels)]
        for stream in doomed:
            self.streams.end(stream, outcomes.ABORTED)
        return {stream.generation.labels.response_id for stream in doomed}

    def _stop_awaiting(self, id: int, worker: Worker) -> None:
        self.calls[id].awaited.discard(worker.url)
        if not self.calls[id].awaited:
            self._answer(id)

    def _answer(self, id: int) -> None:
        call = self.calls.pop(id)
        self.context.deadlines.clear(("reply", id))
        self.context.emit(Answered(call.operation.id, frozenset(call.aborted), call.replies))


def _heartbeat(link: str) -> Heartbeat:
    return Heartbeat()
