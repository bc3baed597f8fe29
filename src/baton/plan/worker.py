"""A simulated worker whose steps compute nothing, and take as long as its profile says."""

import math
import sys
from bisect import bisect_left
from collections import deque
from itertools import accumulate
from typing import Any

from baton.core.engine.costs import StepCosts, Terms, expect_terms
from baton.core.engine.engine import Engine
from baton.core.protocol.events import (
    AbandonStep,
    Effect,
    Launch,
    ReadDone,
    ReadKV,
    StepDone,
)
from baton.core.protocol.limits import Timeouts
from baton.core.protocol.messages import Hello, Role
from baton.core.protocol.step import Result, Step, Token
from baton.plan.cores import SimulatedCores
from baton.plan.profile import Costs
from baton.sim.network import Network
from baton.sim.process import Process
from baton.sim.world import World

MAX_REPEATS = 64
"""A gateway hears of repeated steps late, so this bounds the error in its view of the load."""


class TimedToken(Token, frozen=True, array_like=True):
    at_s: float = 0.0


_UNSAMPLED = Result()


class _KnownCosts(StepCosts):
    """A plan is for a warm server, whose workers have already learned what the profile says."""

    def __init__(self, costs: Costs, speedup: float) -> None:
        """An engine counts in seconds on all the cores that it shares, which give `speedup`."""
        super().__init__()
        self.most_rows = sys.maxsize
        self._costs = costs
        self._speedup = speedup

    @property
    def is_known(self) -> bool:
        return True

    def predict(self, terms: Terms) -> float:
        if terms.steps:
            return self._costs.predict(terms) / self._speedup
        # The batcher asks what more rows add to a step. They cost what those of a large step do.
        num_rows = max((beyond for beyond, _ in self._costs.row_s), default=0)
        larger = terms._replace(rows=num_rows + terms.rows)
        return (self._costs.predict(larger) - self._costs.predict(Terms(num_rows))) / self._speedup

    def largest_step_within(self, seconds: float) -> Terms:
        return Terms(math.inf, math.inf, math.inf)

    def observe(self, terms: Terms, duration_s: float, core_share: float = 1.0) -> None:
        pass


class TimedWorker(Process):
    """Most steps need no decision: the same streams get a token each, until one ends or a
    message comes. Those are played as repeats of one step, whose tokens the engine gets together.
    """

    def __init__(
        self,
        role: Role,
        hello: Hello,
        timeouts: Timeouts,
        costs: Costs,
        send_s: float,  # for the KV of one token
        cores: SimulatedCores | None,
        world: World,
        network: Network,
    ) -> None:
        assert hello.limits is not None
        # The engine is told of one byte of KV for each token, so a step's KV goes as one chunk.
        known = _KnownCosts(costs, cores.capacity if cores else 1.0)
        self.engine = Engine(role, hello.limits, timeouts, 1, known)
        super().__init__(self.engine, hello, world, network)
        self._steps: deque[Step] = deque()
        self._costs = costs
        self._send_s = send_s
        self._cores = cores
        self._weight = 0.0  # of its claim to those cores
        self._speed = 1.0
        self._sends_end_at = 0.0
        self._ends: list[float] = []  # of the step that runs, and of its repeats
        self._step_s = 0.0
        self._is_repeating = False  # The engine's counts do not include those repeats yet.
        self._num_moved = 0  # positions by which repeats have moved the step behind them

    def feed(self, event: Any, not_before: float = -1e18) -> None:
        if self._is_repeating:
            self._stop_repeating()
        super().feed(event, not_before)
        if not self._ends:
            self._claim_cores(self._steps[0].core_weight if self._steps else 0.0)
            if self._steps:
                self._begin_step()

    def send_kv(self, num_tokens: float) -> float:
        """Queue a peer's read behind the earlier ones, and return when it will end."""
        self._sends_end_at = max(self._sends_end_at, self._world.now) + num_tokens * self._send_s
        return self._sends_end_at

    def _carry_out(self, effect: Effect) -> None:
        world = self._world
        match effect:
            case Launch():
                self._steps.append(effect.step)  # It begins when those before it have ended.
            case AbandonStep():
                pass  # Simulated clients never leave, so at most a step of one row could be saved.
            case ReadKV():
                sender = self._network.hosts[effect.link]
                assert isinstance(sender, TimedWorker)
                ends_at = sender.send_kv(self._count_sent(effect))
                world.at(ends_at, lambda: self.feed(ReadDone(effect.id)))
            case _:
                super()._carry_out(effect)

    def _count_sent(self, read: ReadKV) -> float:
        """The size of a read, in tokens of all layers."""
        limits = self.engine.limits
        num_slots = sum(max(0, read.offer.end - start) for start in read.starts)
        return (num_slots + len(read.blocks.state) * limits.block_size) / len(limits.windows)

    def _claim_cores(self, weight: float) -> None:
        if self._cores and (weight or self._weight):
            self._weight = weight
            self._cores.claim(weight, self._change_speed)
            self._speed = self._cores.speed_of(weight) if weight else 1.0

    def _change_speed(self) -> None:
        """Another worker has taken cores or left them, so the running step ends at another time."""
        assert self._cores is not None
        now, speed = self._world.now, self._cores.speed_of(self._weight)
        if speed != self._speed and self._ends:
            stretch, self._speed = self._speed / speed, speed
            self._ends = [min(end, now) + max(0, end - now) * stretch for end in self._ends]
            self._await_end()

    def _begin_step(self) -> None:
        slices, costs = self._steps[0].slices, self._costs
        terms = expect_terms(slices, with_drafts=False)
        position_s = costs.pair_s + costs.context_s
        self._step_s = costs.predict(terms) + self._num_moved * position_s
        num_repeats = self.engine.scheduler.count_repeats(MAX_REPEATS)
        self._is_repeating = num_repeats > 0
        growth_s = len(slices) * position_s
        durations = ((self._step_s + i * growth_s) / self._speed for i in range(num_repeats + 1))
        self._ends = list(accumulate(durations, initial=self._world.now))[1:]
        self._await_end()

    def _stop_repeating(self) -> None:
        """Keep the repeats that have begun, and book them as the engine would have."""
        num_begun = bisect_left(self._ends, self._world.now) + 1
        if num_begun < len(self._ends):
            self._ends = self._ends[:num_begun]
            self._await_end()
        self.engine.scheduler.fast_forward(len(self._ends) - 1)
        self._is_repeating = False

    def _await_end(self) -> None:
        ends = self._ends
        self._world.at(ends[-1], lambda: self._end_step() if self._ends is ends else None)

    def _end_step(self) -> None:
        if self._is_repeating:
            self._stop_repeating()
        slices, ends, self._ends = self._steps.popleft().slices, self._ends, []
        self._num_moved = (len(ends) - 1) * len(slices)
        sampled = Result(tuple([TimedToken(0, at_s=at_s) for at_s in ends]))
        self.feed(StepDone([sampled if s.samples else _UNSAMPLED for s in slices], self._step_s))
