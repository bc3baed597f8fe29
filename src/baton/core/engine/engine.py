"""A worker's state machine. There is one engine; its role only says whether it takes fetches."""

from collections.abc import Iterable
from typing import assert_never

from baton.core.engine.arrivals import read_fetch, read_submit
from baton.core.engine.audit import audit
from baton.core.engine.batching import Batcher
from baton.core.engine.blocks import BlockPool
from baton.core.engine.costs import StepCosts
from baton.core.engine.gauge import Gauge
from baton.core.engine.in_flight import CopyKind, InFlight
from baton.core.engine.kv_cache import KVCache
from baton.core.engine.lockstep import Lockstep
from baton.core.engine.pauses import Pauses
from baton.core.engine.preparation import Preparation
from baton.core.engine.reads import Reads
from baton.core.engine.receiver import Receiver
from baton.core.engine.report import report
from baton.core.engine.request import Request, RequestTable
from baton.core.engine.scheduler import Scheduler
from baton.core.engine.sender import Sender
from baton.core.engine.updates import Updates
from baton.core.protocol import outcomes
from baton.core.protocol.context import Context
from baton.core.protocol.events import (
    AdapterLoaded,
    CopyDone,
    Drain,
    EngineEffect,
    EngineEvent,
    Exit,
    GrammarCompiled,
    GroupConnected,
    JoinGroup,
    LinkDown,
    LinkUp,
    OpenReader,
    ReadDone,
    Received,
    SharedEffect,
    StepDone,
    StepStalled,
    Tick,
    WeightsChecked,
)
from baton.core.protocol.facts import ClusterState, Entry
from baton.core.protocol.limits import Limits, Timeouts
from baton.core.protocol.links import Link, Links
from baton.core.protocol.messages import (
    Abort,
    Call,
    Cancel,
    Check,
    Confirmed,
    Continue,
    Fetch,
    Finished,
    Flush,
    GroupEnded,
    Heartbeat,
    Hello,
    Inspect,
    Member,
    MemberState,
    Message,
    Offer,
    Outcome,
    Pause,
    PoolInfo,
    Reason,
    Reload,
    Reply,
    Role,
    SetRole,
    Share,
    Status,
    Submit,
    Taken,
    Update,
)
from baton.core.protocol.state import Counters, Phase

_OWNER_LEFT = Outcome(Reason.CANCELLED)


class Engine:
    def __init__(
        self,
        role: Role,
        limits: Limits,
        timeouts: Timeouts,
        kv_bytes_per_token: int,
        costs: StepCosts | None = None,
        pool_description: bytes = b"",
        hello: Hello | None = None,
        failed_update: Update | None = None,
    ) -> None:
        self.role = role
        self.limits = limits
        self.timeouts = timeouts
        self.is_paused = False
        self.kv_bytes_per_token = kv_bytes_per_token
        self.context = context = Context[EngineEffect]()
        self.counters = counters = Counters()
        self.costs = costs or StepCosts()
        self.table = table = RequestTable(context)
        pool = BlockPool(limits)
        self.in_flight = in_flight = InFlight(context, limits, timeouts, pool)
        self.cache = cache = KVCache(context, limits, pool, in_flight, counters)
        self.links = Links(
            context,
            timeouts,
            self._heartbeat,
            self._receive,
            self._link_lost,
            self._link_up,
            self._connected,
        )
        self.lockstep = Lockstep(
            context, limits, timeouts, in_flight, self.links, self._follow_drain
        )
        self.cluster = ClusterState()
        self.updates = Updates(context, timeouts, hello, failed_update, self.links.beat)
        self._pauses = Pauses(self.cluster)
        self.sender = Sender(context, limits, table, cache, in_flight, kv_bytes_per_token)
        self.reads = reads = Reads(context, limits, timeouts, pool, in_flight, self.links)
        self.receiver = receiver = Receiver(
            context, limits, timeouts, table, cache, reads, self.links, counters, self._requeue
        )
        self.preparation = preparation = Preparation(context, limits, table, pool.adapters)
        self._batcher = batcher = Batcher(
            context, limits, timeouts, table, cache, self.costs, self.lockstep
        )
        self.scheduler = Scheduler(
            context, limits, table, cache, in_flight, batcher, receiver, preparation, counters
        )
        self.gauge = Gauge(self)
        self._pool_info = PoolInfo(pool_description)
        self._draining = self._has_given_up = False
        self._newest_ids: dict[str, int] = {}  # by link

    @property
    def status(self) -> Status:
        if self._draining:
            return "draining"
        if not self.lockstep.is_formed:
            return "starting"
        return "paused" if self.is_paused else "serving"

    def handle(self, event: EngineEvent, now: float) -> list[SharedEffect | EngineEffect]:
        self.context.set_time(now)
        self.gauge.note(event)
        was_idle = not self.table
        match event:
            case Received() | LinkUp() | LinkDown():
                self.links.handle(event)
            case StepDone():
                self.scheduler.end_step(event)
            case CopyDone():
                self._end_copy(event.id)
            case ReadDone():
                self.receiver.end_read(event.id, event.problem)
            case GrammarCompiled():
                self.preparation.end_compile(event.grammar)
            case AdapterLoaded():
                for request in self.preparation.end_load(event.slot, has_failed=event.has_failed):
                    self.scheduler.finish(request, outcomes.ADAPTER_FAILED)
            case WeightsChecked():
                self.updates.end_check(event)
            case JoinGroup():
                self.lockstep.join(event)
            case GroupConnected():
                self.lockstep.finish_forming()
            case StepStalled():
                self.lockstep.judge_stall(event.id, is_waiting=event.is_waiting)
            case Tick():
                self.context.deadlines.expire(now)
            case Drain():
                self.updates.cancel_reload()
                self._drain(event.timeout_s)
            case _:
                assert_never(event)
        if self.lockstep.is_formed and not self.is_paused:
            self.scheduler.advance()
        if self.limits.num_members > 1:
            self.lockstep.keep_step()
            state = MemberState(
                has_streams=self._batcher.has_streams and not self.is_paused,
                is_draining=self._draining,
                is_drained=self._draining and not self.table,
                is_reloading=self.updates.is_reloading,
            )
            self.lockstep.announce(state)
        self.preparation.start_compiles()  # This reads the queue, so it comes after admission.
        self.sender.offer_computed()
        waiting = self.table.in_phase[Phase.WAITING]
        self.reads.watch_starvation(waiting[0] if waiting and not self.is_paused else None)
        if not self.table:
            if not was_idle:
                self.links.beat()  # Gateways would otherwise route by a load that is gone.
            if self._draining and (self._has_given_up or self.lockstep.others_are_drained):
                self.context.emit(Exit())
        return self.context.take_effects()

    def audit(self) -> list[str]:
        return audit(self)

    def _receive(self, link: str, message: Message) -> None:
        match message:
            case Submit():
                self._submit(link, message)
            case Fetch():
                self._fetch(link, message)
            case Cancel() if request := self.table.find(link, message.id):
                self.scheduler.finish(request, _OWNER_LEFT)
            case Taken() if request := self.table.find(link, message.id):
                self.sender.confirm(request, message.end)
                if message.end == len(request.tokens):
                    self.scheduler.finish(request, Outcome(Reason.STOP))
            case PoolInfo():
                self.context.emit(OpenReader(link, message.description))
            case Offer() if handoff := self.receiver.find(link, message.id):
                self.receiver.read(handoff, message)
            case Confirmed() if handoff := self.receiver.find(link, message.id):
                self.receiver.commit(handoff, message.end)
            case Finished() if handoff := self.receiver.find(link, message.id):
                if message.outcome.reason is Reason.ABORT:
                    self.scheduler.finish(handoff.request, message.outcome)
                else:
                    self.receiver.fail(handoff, message.outcome.message or "it ended early")
            case Heartbeat():
                self.receiver.check_known(link, message)
            case Member() | MemberState() | GroupEnded():
                self.lockstep.receive(link, message)
            case Share():
                self._merge(message.entries)
            case Reload() if self.updates.is_ready_for(message.digest) and not self._draining:
                self._reload()
            case Call() if reply := self._answer(link, message):
                self.context.send(link, reply)

    def _end_copy(self, id: int) -> None:
        copy = self.in_flight.end_copy(id)
        if copy.kind is CopyKind.RESTORE and copy.is_current:
            self.cache.commit(copy.request, copy.end)
            self.receiver.settle(copy.request)

    def _requeue(self, request: Request) -> None:
        self.scheduler.requeue(request)

    # Arrivals

    def _submit(self, link: str, submit: Submit) -> None:
        generation, limits = submit.generation, self.limits
        request = read_submit(link, submit, limits, self.context)
        sizes = len(generation.prompt), generation.max_tokens or 0, limits.pool_tokens
        refusal = self._refuse(*sizes, submit.queue_s)
        self._enter(request, refusal, submit.queue_s)

    def _fetch(self, link: str, fetch: Fetch) -> None:
        limits, length = self.limits, len(fetch.tokens)
        request = read_fetch(link, fetch, limits, self.context)
        if link not in self._newest_ids:
            self.context.send(link, self._pool_info)
        self._newest_ids[link] = fetch.id
        queue_s = self.timeouts.queue_s
        # The owner's windows start up to one of its blocks earlier than ours.
        pool_tokens = limits.longest_sequence(max(limits.window_lead, fetch.block_size))
        refusal = self._refuse_fetches() or self._refuse(length, 0, pool_tokens, queue_s)
        self._enter(request, refusal, queue_s)

    def _refuse(
        self, num_tokens: int, max_tokens: int, pool_tokens: int, queue_s: float | None
    ) -> Outcome | None:
        limits = self.limits
        # A worker that drains for new weights may be the last that can continue a begun reply.
        # Members of a group cannot offer that, since the others may have agreed to exit.
        takes_more = self.updates.is_reloading and limits.num_members == 1
        if self._draining and not takes_more:
            return outcomes.SHUTTING_DOWN
        if refusal := outcomes.refuse_oversize(
            num_tokens, max_tokens, limits.max_model_len, pool_tokens
        ):
            return refusal
        # A resumed stream was accepted long ago, and has been admitted elsewhere.
        is_new = queue_s is not None
        if is_new and self.table.num_queued >= limits.max_queued_requests:
            return outcomes.queue_full(limits.max_queued_requests)
        return None

    def _refuse_fetches(self) -> Outcome | None:
        if self.role != "prefill":
            return Outcome(Reason.UNAVAILABLE, "It is not a prefill worker.")
        if self.status != "serving":
            return Outcome(Reason.UNAVAILABLE, f"It is {self.status}.")
        return None

    def _enter(self, request: Request, refusal: Outcome | None, queue_s: float | None) -> None:
        timeouts, finish = self.timeouts, self.scheduler.finish
        self.table.add(request)
        self.preparation.note_arrival(request)
        if refusal:
            finish(request, refusal)
            return
        self.scheduler.admission.note_queued(request)
        self.context.deadlines.set(
            ("request", request),
            request.born_at + timeouts.request_s,
            lambda: finish(request, outcomes.request_timeout(timeouts.request_s)),
        )
        if queue_s is not None:
            wait_s = min(queue_s, timeouts.queue_s)
            outcome = outcomes.queue_timeout(round(self.context.now + wait_s - request.born_at, 1))
            self.context.after(wait_s, ("queue", request), lambda: finish(request, outcome))

    # Peers

    def _heartbeat(self, link: str) -> Heartbeat:
        owned = self.table.on_link(link) if link in self._newest_ids else []
        fetches, load = [request for request in owned if request.is_fetch], self.table.work
        # A member of a group may wait a peer timeout longer, and is not judged by the others.
        grace_s = self.timeouts.peer_s * (self.limits.num_members > 1)
        return Heartbeat(
            role=self.role,
            status=self.status,
            load=load,
            load_of_others=load - sum(fetch.work for fetch in fetches),
            update=self.updates.state,
            pressure=self.gauge.read(),
            step_age_s=0 if link in self.lockstep.members else self.in_flight.step_age_s,
            step_timeout_s=self.timeouts.step_s + grace_s,
            handoffs=tuple(fetch.id for fetch in fetches),
            newest_id=self._newest_ids.get(link, 0),
        )

    def _connected(self, link: Link) -> None:
        self._share(link, self.cluster.entries.values())

    def _share(self, link: Link, entries: Iterable[Entry]) -> None:
        """Sends facts only to routers, which are the peers whose hello has no limits."""
        if link.hello and link.hello.limits is None and (entries := tuple(entries)):
            self.context.send(link.name, Share(entries))

    def _merge(self, entries: Iterable[Entry]) -> None:
        changed = self.cluster.merge(entries)
        for link in self.links.by_name.values():
            self._share(link, changed)
        if self._settle_pause():
            self._announce()
        if (target := self.cluster.target) and not self._draining:
            self.updates.follow(target)

    def _link_up(self, link: Link) -> None:
        self.lockstep.greet(link)

    def _link_lost(self, link: Link) -> None:
        self.lockstep.lose(link)
        self._newest_ids.pop(link.name, None)
        for request in self.table.on_link(link.name):
            self.scheduler.finish(request, _OWNER_LEFT)
        if link.wanted_until is not None:  # We dialed it, so it is a prefill worker.
            self.receiver.lose_peer(link.name, link.problem or "")

    # Operators

    def _answer(self, link: str, call: Call) -> Reply | None:
        """Carries out an operator's command. Returns its reply, or None if that comes later."""
        match command := call.command:
            case Check():
                self.updates.check_for_operator(command.path, link, call.id)
                return None
            case Inspect():
                return Reply(call.id, state=report(self, command))
            case Abort():
                doomed = [request for request in self.table if command.matches(request.labels)]
                return Reply(call.id, aborted=self._abort(doomed))
            case Flush():
                return Reply(call.id, num_flushed=self.cache.flush())
            case Pause():
                self._pauses.pause(is_for_cluster=call.is_for_cluster)
            case Continue():
                self._pauses.resume(is_for_cluster=call.is_for_cluster)
            case SetRole():
                self.role = command.role
            case _:
                assert_never(command)
        self._settle_pause()
        self._announce()
        if command == Pause("abort"):
            return Reply(call.id, aborted=self._abort(list(self.table)))
        if command == Pause("retract"):
            for request in list(self.table.holders):
                self.scheduler.preempt(request)
        return Reply(call.id)

    def _abort(self, requests: list[Request]) -> tuple[str, ...]:
        for request in requests:
            self.scheduler.finish(request, outcomes.ABORTED)
        return tuple(request.labels.response_id for request in requests)

    def _settle_pause(self) -> bool:
        """Updates `is_paused`, and returns whether it changed.

        A worker that drains for new weights ignores a pause, since it must finish its requests.
        """
        was_paused = self.is_paused
        self.is_paused = self._pauses.is_paused and not self.updates.is_reloading
        return self.is_paused != was_paused

    def _reload(self) -> None:
        """After the exit, the shell finds the weights to start with in `updates.state`."""
        self.updates.begin_reload()
        self._drain(self.timeouts.update_s)

    def _follow_drain(self, member: MemberState) -> None:
        if member.is_reloading:
            self._reload()
        else:
            self._drain(self.timeouts.shutdown_s)

    def _drain(self, timeout_s: float) -> None:
        def give_up() -> None:
            self._has_given_up = True
            for request in self.table:
                self.scheduler.finish(request, outcomes.SHUTTING_DOWN)

        self._draining = True
        self._settle_pause()
        self._announce()
        self.context.after(timeout_s, ("drain", None), give_up)

    def _announce(self) -> None:
        """Tell peers of a new role or status, and hand back the fetches that it rules out."""
        self.links.beat()
        if refusal := self._refuse_fetches():
            for request in self.table:
                if request.is_fetch:
                    self.scheduler.finish(request, refusal)
