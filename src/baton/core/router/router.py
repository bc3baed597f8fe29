"""A gateway's state machine. It does no I/O: `handle` takes an event and the time, and returns the
effects that its shell must carry out.

`streams.py` does the work for clients' requests, `roster.py` keeps the list of workers,
`rollout.py` changes their weights and `balance.py` their roles. This file joins those parts, and
carries out the operators' commands that are left.
"""

from collections import Counter
from typing import assert_never

from baton.core.protocol import outcomes
from baton.core.protocol.context import Context
from baton.core.protocol.events import (
    AdapterChanged,
    AddWorker,
    Answered,
    CloseStream,
    Discovered,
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
    SetAdapter,
    SharedEffect,
    Tick,
    Unresponsive,
    UpdateWeights,
)
from baton.core.protocol.facts import Fact, Listing, NamedAdapter, Paused, Target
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
    Share,
    Started,
    find_mismatch,
)
from baton.core.router.balance import Balancer
from baton.core.router.calls import Calls, Replies
from baton.core.router.placement import Worker
from baton.core.router.policy import ClusterPolicy, PlacementPolicy
from baton.core.router.reloads import Reloads
from baton.core.router.replica import Replica
from baton.core.router.rollout import Rollout
from baton.core.router.roster import Roster
from baton.core.router.streams import Streams

REPLY_TIMEOUT_S = 1.0
ABORT_REPLY_TIMEOUT_S = 0.075
"""An abort waits only briefly, because the workers' replies just add to the count it reports."""

_ABOUT_STREAMS = (Output, Fetching, Started, PromptLogprobs, Finished)


class Router:
    def __init__(
        self,
        timeouts: Timeouts,
        max_queued: int,
        policy: PlacementPolicy,
        max_model_len: int | None = None,
        *,
        boot_id: str = "router",
        auto_balance: bool = False,
    ) -> None:
        self.context = context = Context[RouterEffect]()
        self.workers: dict[str, Worker] = {}  # by URL
        self.policy = policy
        self.counts = Counter[str]()  # of pauses and role switches
        self.links = Links(
            context, timeouts, _heartbeat, self._receive, self._link_lost, self._link_up
        )
        self.streams = streams = Streams(
            context, timeouts, max_queued, self.workers, policy, max_model_len
        )
        self.calls = Calls(context)
        self.replica = replica = Replica(context, boot_id, lambda: self.operated, self._follow)
        self.roster = Roster(
            context, timeouts, self.workers, self.links, streams, replica, self._forget
        )
        self._reloads = Reloads(context, timeouts, self.workers, self._note_reload)
        self.rollout = Rollout(context, timeouts, self.workers, replica, self.calls, self._reloads)
        self.balancer = Balancer(context, self.workers, self._switch) if auto_balance else None
        self._timeouts = timeouts
        self._is_gateway = isinstance(policy, ClusterPolicy)
        self._draining = False
        self._has_started = False  # whether all workers have been up; later starts are restarts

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
        statuses = [worker.status for worker in (*self.streams.decoders, *self.streams.stand_ins)]
        if "serving" in statuses:
            return None
        if "paused" in statuses:
            return "Generation is paused."
        is_changing = any(worker.is_changing for worker in self.streams.decoders)
        return "New weights are being loaded." if is_changing else "No decode worker is available."

    @property
    def is_ready(self) -> bool:
        """Whether a request would be served, or would wait only for a pause or for new weights."""
        waits = any(w.status == "paused" or w.is_changing for w in self.streams.decoders)
        return self.problem is None or (waits and not self._draining)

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
            case SetAdapter():
                self.replica.write(event.named)
            case UpdateWeights():
                self.rollout.begin(event)
            case AddWorker():
                self.roster.add(event)
            case RemoveWorker():
                self.roster.remove(event)
            case Discovered():
                self.roster.discover(event, obeys_drains=self._is_gateway)
            case Drain():
                self._draining = True
                self.context.after(event.timeout_s, ("drain", None), self._give_up)
            case _:
                assert_never(event)
        self.roster.release_idle()
        is_routine = isinstance(event, Received) and isinstance(event.message, _ABOUT_STREAMS)
        if self._is_gateway and not is_routine:
            self.rollout.advance()
        self.streams.place_waiting()
        if self.balancer and not (self._draining or is_routine or self.rollout.is_rolling):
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
            case Heartbeat():
                self._hear(worker)
            case Reply():
                self.calls.receive(worker, message)
            case Share() if worker in self.operated:
                self.replica.receive(message)

    def _give_up(self) -> None:
        for stream in list(self.streams.by_id.values()):
            self.streams.end(stream, outcomes.SHUTTING_DOWN)

    def _follow(self, fact: Fact) -> None:
        """The cluster's state has changed, through this router or another."""
        match fact:
            case NamedAdapter():
                verb = "loaded" if fact.adapter else "unloaded"
                self.context.emit(Log(f"The adapter {fact.name!r} is {verb}."))
                self.context.emit(AdapterChanged(fact))
            case _ if not self._is_gateway:
                pass
            case Paused():
                self.counts["pauses"] += fact.is_paused
                self.context.emit(
                    Log(f"Generation {'is paused' if fact.is_paused else 'goes on'}.")
                )
            case Listing():
                self.roster.follow(fact)
            case Target():
                self.rollout.follow(fact)

    # Workers

    def _hear(self, worker: Worker) -> None:
        if worker.role != worker.last_role and worker.last_role:
            self.counts["role switches"] += 1
            self.context.emit(Log(f"{worker.id} is a {worker.role} worker now."))
        worker.last_role = worker.role
        if self._is_gateway:
            self._reloads.hear(worker, self.rollout.target)

    def _note_reload(self, worker: Worker) -> None:
        """A reloading worker ignores a pause, so streams that have not begun are taken back."""
        if self.replica.state.is_paused:
            self.streams.hand_back(worker)

    def _link_up(self, link: Link) -> None:
        worker = self.workers[link.name]
        self.context.deadlines.clear(("return", worker))
        worker.prefixes.clear()
        if worker.last_boot_id not in ("", worker.boot_id):
            worker.num_restarts += worker.next_version is None
            self.context.emit(Log(f"{worker.id} has restarted, with the weights {worker.version}."))
        worker.last_boot_id = worker.boot_id
        if worker in self.operated:
            self.replica.greet(worker)
        if self._is_gateway:
            self.roster.check_boot(worker)
        for other in () if self.rollout.is_rolling else self.workers.values():
            if other.link.is_up and (found := find_mismatch(other.fingerprint, worker.fingerprint)):
                self.context.warn(f"{other.id} cannot work with {worker.id}: {found}.")

    def _link_lost(self, link: Link) -> None:
        worker = self.workers[link.name]
        # A worker that drains for new weights may exit while a request is on its way there.
        has_run = any(attempt.has_started for attempt in worker.attempts.values())
        self.streams.move_off(worker, blame=has_run or worker.next_version is None)
        self.calls.give_up_on(worker)
        if not link.was_just_up:
            return
        self.replica.stop_insisting()
        if link.hello and worker.supervised:
            # Unless the worker reconnects in time, its supervisor is told to kill it.
            verdict = Unresponsive(worker.url, link.hello.pid)
            timeout_s = self._timeouts.peer_s
            self.context.watch(timeout_s, ("return", worker), lambda: self.context.emit(verdict))

    def _forget(self, worker: Worker) -> None:
        self.context.deadlines.clear(("return", worker))
        self.context.deadlines.clear(("reload", worker))
        self.calls.give_up_on(worker)
        if worker.link.is_up:
            self.replica.stop_insisting()

    def _switch(self, worker: Worker, role: Role, reason: str) -> None:
        for member in worker.find_group(self.workers.values()):
            self.context.emit(Log(f"Auto-balance makes {member.id} a {role} worker: {reason}."))
            self.context.send(member.url, Call(0, SetRole(role)))

    # Operators

    def _operate(self, event: Operate) -> None:
        command, workers = event.command, self._find_targets(event)
        staying = self._staying_decoders()
        if command == SetRole("prefill") and staying and set(staying) <= set(workers):
            refusal = "It is the only decode worker. Add another first."
            self.context.emit(Answered(event.id, frozenset(), {}, refusal))
            return
        is_for_cluster = self._is_gateway and not event.url
        if is_for_cluster and isinstance(command, Pause | Continue):
            self.replica.write(Paused(isinstance(command, Pause)))
        self.counts["pauses"] += isinstance(command, Pause) and not is_for_cluster
        aborted = set[str]()
        match None if event.url else command:  # A command for all workers applies here too.
            case Abort() as abort:
                aborted = self._abort(abort)
            case Pause("abort"):
                aborted = self._abort(Abort(prefix=""))
            case Flush():
                for worker in workers:
                    worker.prefixes.clear()

        def answer(replies: Replies) -> None:
            ids = aborted.union(*(reply.aborted for reply in replies.values() if reply))
            self.context.emit(Answered(event.id, frozenset(ids), replies))

        timeout_s = ABORT_REPLY_TIMEOUT_S if isinstance(command, Abort) else REPLY_TIMEOUT_S
        self.calls.make(command, workers, timeout_s, answer, is_for_cluster=is_for_cluster)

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
        calls = (call for call in self.calls.open.values() if call.command == SetRole("prefill"))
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


def _heartbeat(link: str) -> Heartbeat:
    return Heartbeat()
