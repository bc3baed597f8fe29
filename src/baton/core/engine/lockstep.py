"""Keeps the data-parallel workers that share their experts in step.

Each member of such a group is an ordinary worker, with its own requests, seats and pool. It holds
only some of the experts, so no member can finish a step unless all the others run one too. The
members therefore number their steps, and step k of each runs together with step k of the others.

A member launches steps for its own requests as any worker does, and tells the others its count. A
member that is behind the highest count, and has no step in flight, launches an empty step. That is
the only rule, and it holds whatever the member's requests are doing. An abort, a pause, a full pool
or a failed grammar changes what is in a step, but never the count. For example:

    decode-0                              decode-1
    a request comes; launches step 1      hears of 1, and launches an empty step 1
    launches step 2 ahead                 hears of 2
    step 1 ends                           step 1 ends; a request has come, so step 2 is its own
    its request ends in step 2            launches step 3
    hears of 3, and launches an empty 3   its request ends in step 3
    Nobody launches step 4, so the group sleeps.

Forming. Each member dials those of lower rank. Once it has a link to all the others, its shell
connects the collectives, and only then does the member serve.

Ending. A group does not recover. A member that loses a link to another tells the rest why and
exits, and they do the same, so all name the same culprit. When a step is overdue, it is overdue on
every member. The one that is computing exits at once, and those that only wait give it a peer
timeout to do so. A member that drains makes the others drain, and they exit together.
"""

from collections.abc import Callable

from msgspec.structs import replace

from baton.core.engine.in_flight import InFlight
from baton.core.protocol.context import Context
from baton.core.protocol.events import ConnectGroup, EngineEffect, Exit, JoinGroup, Log
from baton.core.protocol.limits import Limits, Timeouts
from baton.core.protocol.links import Link, Links
from baton.core.protocol.messages import GroupEnded, Member, MemberState

_REPORT_WAIT_S = 30.0


class Lockstep:
    """A worker that shares no experts is a group of one, which is formed from the start."""

    def __init__(
        self,
        context: Context[EngineEffect],
        limits: Limits,
        timeouts: Timeouts,
        in_flight: InFlight,
        links: Links,
        follow_drain: Callable[[MemberState], None],
    ) -> None:
        self.is_formed = limits.num_members == 1
        self.members: dict[str, Member] = {}  # the others, by link
        self._context = context
        self._timeouts = timeouts
        self._in_flight = in_flight
        self._links = links
        self._follow_drain = follow_drain
        self._num_others = limits.num_members - 1
        self._own = Member(id="", rank=0, layout="")
        self._dialed: tuple[str, ...] = ()
        self._states: dict[str, MemberState] = {}  # by link
        self._told = MemberState()
        self._num_steps = 0  # the most that any member is known to have launched
        self._has_ended = False

    @property
    def others_stream(self) -> bool:
        return any(state.has_streams for state in self._states.values())

    @property
    def others_are_drained(self) -> bool:
        num_drained = sum(state.is_drained for state in self._states.values())
        return not self.is_formed or num_drained == self._num_others

    def join(self, event: JoinGroup) -> None:
        self._own, self._dialed = event.member, event.urls[: event.member.rank]
        for url in self._dialed:
            self._links.want(url).is_starting = True
        self._context.after(_REPORT_WAIT_S, ("group", None), self._report_wait)

    def greet(self, link: Link) -> None:
        if link.name in self._dialed:
            self._context.send(link.name, self._own)

    def receive(self, link: str, message: Member | MemberState | GroupEnded) -> None:
        if isinstance(message, Member):
            self._admit(link, message)
        elif link not in self.members:
            return
        elif isinstance(message, GroupEnded):
            self._end(message.problem)
        else:
            self._states[link] = message
            self._num_steps = max(self._num_steps, message.num_steps)
            if message.is_draining and not self._told.is_draining:
                self._follow_drain(message)

    def finish_forming(self) -> None:
        self.is_formed = True
        self._context.deadlines.clear(("group", None))
        self._links.beat()

    def keep_step(self) -> None:
        """Every event ends here, after the scheduler has launched what it can."""
        in_flight = self._in_flight
        if self.is_formed and not in_flight.steps and in_flight.num_launched < self._num_steps:
            in_flight.launch_step({}, core_weight=1.0)

    def announce(self, state: MemberState) -> None:
        """Adds the count of steps to `state`, unless another member has announced it already."""
        num_launched = self._in_flight.num_launched
        num_steps = num_launched if num_launched > self._num_steps else self._told.num_steps
        self._num_steps = max(self._num_steps, num_launched)
        if (state := replace(state, num_steps=num_steps)) != self._told:
            self._told = state
            for link in self.members:
                self._context.send(link, state)

    def lose(self, link: Link) -> None:
        if member := self.members.pop(link.name, None):
            self._end(f"Its group has lost {member.id}: {link.problem}.")

    def judge_stall(self, id: int | None, *, is_waiting: bool) -> None:
        """A step cannot end. If this member only waits, the culprit gets time to name itself."""
        if id is not None and all(step.id != id for step, _ in self._in_flight.steps):
            return  # The step has ended after all, and the next one has its own deadline.
        if not is_waiting:
            timeout = f"{self._timeouts.step_s:g} s (--step-timeout)"
            self._end(f"{self._own.id} is stuck: its step has not ended in {timeout}.", True)
        elif self._in_flight.steps:
            problem = "Its group cannot end a step: every member answers and waits for another."
            self._context.watch(self._timeouts.peer_s, ("step", None), lambda: self._end(problem))

    def _admit(self, link: str, member: Member) -> None:
        if not self._num_others:
            # The empty layout tells the caller that this worker has no group.
            self._context.send(link, self._own)
            return
        is_taken = member.rank in (self._own.rank, *(m.rank for m in self.members.values()))
        if is_taken and member.layout == self._own.layout:
            self._end(f"{member.id} has restarted, or two members have its rank.")
            return
        self.members[link] = member
        if link not in self._dialed:
            self._context.send(link, self._own)
        self._context.send(link, self._told)
        if member.layout != self._own.layout:
            theirs = f"{member.id or link} has {member.layout or 'no group'}"
            self._end(
                f"The group cannot form: {theirs}, and {self._own.id} has {self._own.layout}."
            )
        elif len(self.members) == self._num_others:
            (store,) = (m.store for m in (self._own, *self.members.values()) if m.store)
            self._context.emit(ConnectGroup(store))
            timeout_s = self._timeouts.step_s + self._timeouts.peer_s
            problem = f"Its group has not connected its collectives in {timeout_s:g} s."
            self._context.watch(timeout_s, ("group", None), lambda: self._end(problem))

    def _report_wait(self) -> None:
        links = (self._links.by_name[url] for url in self._dialed if url not in self.members)
        causes = "".join(f" {link.title}: {link.problem}." for link in links if link.problem)
        count = self._num_others - len(self.members)
        self._context.emit(Log(f"Waiting for {count} more of the group's members.{causes}"))
        self._context.after(_REPORT_WAIT_S, ("group", None), self._report_wait)

    def _end(self, problem: str, is_stuck: bool = False) -> None:
        if not self._has_ended:
            self._has_ended = True
            for link in self.members:
                self._context.send(link, GroupEnded(problem))
            self._context.emit(Exit(None if self._told.is_drained else problem, is_stuck))
