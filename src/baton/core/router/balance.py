"""Moves workers between the roles, for `--auto-balance`.

Theory of operation

Heartbeats say how much of each worker goes to prefill work and to decode work (`engine/gauge.py`).
A role's *utilization* is the sum of its kind of work over all workers, divided by the number of
workers in that role. The balancer evens out the two, which leaves the most room for more load.

A worker moves only if the role that loses it would still be clearly less utilized than the other
role is now. So the same load never calls for the opposite move. For example, prompts take 3.8
workers and streams take 2.0:

    prefill + decode    utilization     with one decode worker fewer
    4 + 4               95%, 50%        67% is clearly less than 95%, so one moves
    5 + 3               76%, 67%        100% is not, so the split stays

While requests queue, the averages of the last few seconds decide alone. Without a queue, the role
must be busy and its work not ebbing. Then either the lasting averages must agree, or its work must
surge while the other role has far more room.

Gateways do not talk to each other. They agree because they read the same heartbeats, take workers
in the order of their ids, and wait after any change of role, whoever made it. Two gateways that act
at the same moment therefore switch the same worker, and the second command changes nothing.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean

from baton.core.protocol.context import Context
from baton.core.protocol.events import (
    Discovered,
    LinkDown,
    OpenStream,
    Operate,
    Received,
    RemoveWorker,
    RouterEffect,
    RouterEvent,
    Tick,
)
from baton.core.protocol.limits import Limits
from baton.core.protocol.messages import Heartbeat, Role, SetRole
from baton.core.protocol.pressure import Demand, Pressure
from baton.core.router.placement import Worker

_MARGIN = 0.85  # "Clearly less" is at most this share,
_WIDE_MARGIN = 0.5  # and "far less" at most this.
_EBBING = 0.95  # Work ebbs if its recent average is below this share of its lasting one,
_SURGE = 1.0  # and surges if it is this many workers above it, which one request never is.
_BUSY = 0.5  # Without a queue, a role that is less utilized gets no worker.
_NOTICEABLE = 0.05  # Work below this share of one worker never causes a switch.
_HANDOFFS_PER_PREFILL = 2  # A busy prefill worker computes one prompt, and has the next at hand.

# These are in windows.
_LOOK_EVERY = 0.25
_WAIT_TO_GO_ON = 0.5  # By then, each worker has sent a new heartbeat.
_WAIT_TO_REVERSE = 4
_WAIT_TO_REPEAT = 2  # before a command that a worker has not followed is sent again

_OTHER: dict[Role, Role] = {"prefill": "decode", "decode": "prefill"}


@dataclass(frozen=True)
class _Needs:
    """The workers that a role's work takes, and those that the other role's work takes."""

    own: float
    other: float

    def favours(self, num_own: int, num_left: int, margin: float = _MARGIN) -> bool:
        """Whether a role of `num_own` workers should grow, if the other then has `num_left`."""
        utilization = self.own / num_own if num_own else 1.0
        return self.own > _NOTICEABLE and self.other / num_left < margin * utilization


@dataclass(frozen=True)
class _Evidence:
    recent: _Needs
    lasting: _Needs
    num_waiting: float

    def calls_for_more(self, num_own: int, num_left: int) -> bool:
        recent, lasting = self.recent, self.lasting
        if not recent.favours(num_own, num_left):
            return False
        if self.num_waiting >= max(num_own, 1):
            return True
        # Streams outlive the prompts of a burst. That is no reason to give decode more workers.
        if recent.own <= _BUSY * num_own or recent.own < _EBBING * lasting.own:
            return False
        if lasting.own > _BUSY * num_own and lasting.favours(num_own, num_left):
            return True
        is_surging = recent.own > lasting.own + _SURGE
        return is_surging and recent.favours(num_own, num_left, _WIDE_MARGIN)


class Balancer:
    def __init__(
        self,
        context: Context[RouterEffect],
        workers: dict[str, Worker],
        switch: Callable[[Worker, Role, str], None],
    ) -> None:
        """`switch` gives a worker and its group a role, and logs the reason that it is given."""
        self._context = context
        self._workers = workers
        self._switch = switch
        self._given_at = dict.fromkeys(_OTHER, -math.inf)  # when a worker last got each role
        self._next_look_at = -math.inf
        self._has_seen_decoder = False
        self._told: dict[str, tuple[Role, float]] = {}  # by URL: a role not yet confirmed, and when

    def check(self, event: RouterEvent) -> None:
        """Considers a switch of roles, after the router has handled `event`."""
        match event:
            case Received(message=Heartbeat(role=role, pressure=pressure)):
                if role and pressure and pressure.role_age_s is not None:
                    self._note_switch(role, pressure.role_age_s)
                self._ensure_decoder()
                self._balance()
            case OpenStream():
                self._balance()  # Heartbeats may come in waves, and a look may miss most of one.
            case Operate(command=SetRole(role=role), url=url):
                self._expect([w for w in self._workers.values() if url in (None, w.url)], role)
            case LinkDown() | RemoveWorker() | Discovered() | Tick():
                self._ensure_decoder()

    def _note_switch(self, role: Role, age_s: float = 0.0) -> None:
        self._given_at[role] = max(self._given_at[role], self._context.now - age_s)

    def _expect(self, workers: list[Worker], role: Role) -> None:
        self._note_switch(role)
        self._told |= {worker.url: (role, self._context.now) for worker in workers}

    def _find_expected(self) -> set[Role]:
        """The roles that workers were told to take, and that their heartbeats have yet to show."""
        self._told = {
            url: (role, told_at)
            for url, (role, told_at) in self._told.items()
            if (worker := self._workers.get(url))
            and _is_serving(worker)
            and worker.role != role
            and self._context.now - told_at < _WAIT_TO_REPEAT * _pressure(worker).window_s
        }
        return {role for role, _ in self._told.values()}

    def _give(self, group: list[Worker], role: Role, reason: str) -> None:
        self._expect(group, role)
        self._switch(group[0], role, reason)

    def _ensure_decoder(self) -> None:
        """If no decode worker takes work, a prefill worker becomes one."""
        workers, expected = self._workers.values(), self._find_expected()
        if any(worker.role == "decode" and worker.takes_work for worker in workers):
            self._has_seen_decoder = True
            return
        if "decode" in expected or (not self._has_seen_decoder and any(map(_is_coming, workers))):
            return
        if group := next(self._find_movable("decode"), None):
            self._give(group, "decode", "no decode worker is available")

    def _balance(self) -> None:
        workers, now = self._workers.values(), self._context.now
        if now < self._next_look_at or self._find_expected():
            return
        serving = [worker for worker in workers if _is_serving(worker)]
        if all(worker.role != "decode" for worker in serving) or any(
            worker.link.is_untried for worker in workers
        ):
            return
        window_s = max(_pressure(worker).window_s for worker in serving)
        self._next_look_at = now + _LOOK_EVERY * window_s
        for role, other in _OTHER.items():
            if (
                now - self._given_at[role] >= _WAIT_TO_GO_ON * window_s
                and now - self._given_at[other] >= _WAIT_TO_REVERSE * window_s
            ):
                self._grow(role, serving)

    def _grow(self, role: Role, serving: list[Worker]) -> None:
        """Give the role as many workers as the pressure calls for, up to half of the others."""
        pressures = [_pressure(worker) for worker in serving]
        decoders = [w.limits for w in serving if w.role == "decode" and w.limits]
        recent = _add_up([p.recent for p in pressures], role, decoders)
        lasting = _add_up([p.lasting for p in pressures], role, decoders)
        num_waiting = sum(p.num_waiting for p in pressures)
        num_own = sum(worker.role == role for worker in serving)
        num_other = len(serving) - num_own
        reason = (
            f"{role} work takes {recent.own:.1f} of {num_own} workers, "
            f"{_OTHER[role]} work takes {recent.other:.1f} of {num_other}, "
            f"and {num_waiting:.0f} requests wait"
        )
        evidence, num_moved = _Evidence(recent, lasting, num_waiting), 0
        for group in self._find_movable(role):
            size, num_left = num_own + num_moved, num_other - num_moved - len(group)
            if num_left < 1 or (num_moved and 2 * num_left < num_other):
                return
            if not evidence.calls_for_more(size, num_left):
                return
            num_moved += len(group)
            self._give(group, role, reason)

    def _find_movable(self, role: Role) -> Iterator[list[Worker]]:
        """The workers that could take the role, by groups, in an order that all gateways share.

        The order ignores the load, because gateways see that at different moments. Decode gets the
        lowest ids and prefill the highest, so workers return to the roles that name them.
        """
        workers, seen = self._workers.values(), set[Worker]()
        others = [worker for worker in workers if worker.role != role and _is_serving(worker)]
        for worker in sorted(others, key=_rank, reverse=role == "prefill"):
            if worker not in seen:
                seen.update(group := worker.find_group(workers))
                if all(map(_is_serving, group)):
                    yield [member for member in group if member.role != role]


def _add_up(demands: list[Demand], role: Role, decoders: list[Limits]) -> _Needs:
    """Decode also needs memory for the prompts under way, and load slots to keep prefill busy."""
    pool_tokens = fmean(limits.num_blocks * limits.block_size for limits in decoders)
    num_slots = fmean(limits.max_inflight_loads for limits in decoders)
    prefill = sum(demand.prefill for demand in demands)
    decode = sum(demand.decode + demand.prompt_tokens / pool_tokens for demand in demands)
    decode = max(decode, prefill * _HANDOFFS_PER_PREFILL / num_slots)
    return _Needs(prefill, decode) if role == "prefill" else _Needs(decode, prefill)


def _is_serving(worker: Worker) -> bool:
    beat = worker.link.heartbeat
    return worker.status == "serving" and beat is not None and beat.pressure is not None


def _pressure(worker: Worker) -> Pressure:
    assert worker.link.heartbeat and worker.link.heartbeat.pressure
    return worker.link.heartbeat.pressure


def _is_coming(worker: Worker) -> bool:
    is_starting = worker.link.is_starting or worker.status == "starting"
    return worker.link.is_untried or (is_starting and worker.role == "decode")


def _rank(worker: Worker) -> tuple[str, str]:
    """Gateways may know a worker by different URLs, but its own id is the same for all."""
    assert worker.link.hello is not None
    return worker.link.hello.id, worker.boot_id
