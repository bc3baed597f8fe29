"""A simulated worker whose steps compute nothing, and take as long as its profile says."""

import math
import sys
from bisect import bisect_left
from collections import deque
from itertools import accumulate
from typing import Any

from baton.core.engine.costs import StepCosts, Terms, terms_of
from baton.core.engine.engine import Engine
from baton.core.protocol.events import (
    AbandonStep,
    CopyDone,
    Effect,
    Launch,
    SendKV,
    StepDone,
    WriteKV,
)
from baton.core.protocol.limits import Timeouts
from baton.core.protocol.messages import Hello, Role
from baton.core.protocol.step import Result, Step, Token
from baton.plan.profile import Costs
from baton.sim.network import Network
from baton.sim.process import Process
from baton.sim.world import World

MAX_REPEATS = 64
"""A gateway hears of repeated steps late, so this bounds the error in its view of the load."""


class TimedToken(Token, frozen=True, array_like=True):
    at_s: float = 0.0


_SAMPLED, _UNSAMPLED = Result((Token(0),)), Result()


class _KnownCosts(StepCosts):
    """A plan is for a warm server, whose workers have already learned what the profile says."""

    def __init__(self, costs: Costs) -> None:
        super().__init__()
        self.most_rows = sys.maxsize
        self._costs = costs

    def predict(self, terms: Terms) -> float:
        if terms.steps:
            return self._costs.predict(terms)
        # The batcher asks what more rows add to a step. They cost what those of a large step do.
        num_rows = max((beyond for beyond, _ in self._costs.row_s), default=0)
        larger = terms._replace(rows=num_rows + terms.rows)
        return self._costs.predict(larger) - self._costs.predict(Terms(num_rows))

    def largest_step_within(self, seconds: float) -> Terms:
        return Terms(math.inf, math.inf, math.inf)

    def observe(self, terms: Terms, duration_s: float) -> None:
        pass


class TimedWorker(Process):
    """Most steps hold no decision: the same streams get a token each, until one ends or a
    message comes. Those are played as repeats of one step, whose tokens the engine gets together.
    """

    def __init__(
        self,
        role: Role,
        hello: Hello,
        timeouts: Timeouts,
        costs: Costs,
        send_s: float,  # for the KV of one token
        world: World,
        network: Network,
    ) -> None:
        assert hello.limits is not None
        # At a byte for each token, the KV of a step goes as one chunk.
        self.engine = Engine(role, hello.limits, timeouts, 1, _KnownCosts(costs))
        super().__init__(self.engine, hello, world, network)
        self._steps: deque[Step] = deque()
        self._costs = costs
        self._send_s = send_s
        self._sends_end_at = 0.0
        self._ends: list[float] = []  # of the step that runs, and of its repeats
        self._step_s = 0.0
        self._is_repeating = False  # The engine's counts do not include those repeats yet.
        self._num_moved = 0  # positions by which repeats have moved the step behind them

    def feed(self, event: Any, not_before: float = -1e18) -> None:
        if self._is_repeating:
            self._stop_repeating()
        super().feed(event, not_before)
        if self._steps and not self._ends:
            self._begin_step()

    def _carry_out(self, effect: Effect) -> None:
        world = self._world
        match effect:
            case Launch():
                self._steps.append(effect.step)  # It begins when those before it have ended.
            case AbandonStep():
                pass  # Simulated clients never leave, so at most a step of one row could be saved.
            case SendKV(chunk=chunk):
                start = max(self._sends_end_at, world.now)
                self._sends_end_at = start + (chunk.end - chunk.start) * self._send_s
                world.at(self._sends_end_at, lambda: self._send_kv(effect))
            case WriteKV():
                world.after(0, lambda: self.feed(CopyDone(effect.id)))
            case _:
                super()._carry_out(effect)

    def _send_kv(self, effect: SendKV) -> None:
        if end := self.ends.get(effect.link):
            payload = range(effect.chunk.end - effect.chunk.start)
            self._network.send(end, effect.chunk, payload)
        self.feed(CopyDone(effect.id))

    def _begin_step(self) -> None:
        slices, costs = self._steps[0].slices, self._costs
        terms = terms_of(slices, [_SAMPLED if s.samples else _UNSAMPLED for s in slices])
        position_s = costs.pair_s + costs.context_s
        self._step_s = costs.predict(terms) + self._num_moved * position_s
        num_repeats = self.engine.scheduler.count_repeats(MAX_REPEATS)
        self._is_repeating = num_repeats > 0
        growth_s = len(slices) * position_s
        durations = (self._step_s + i * growth_s for i in range(num_repeats + 1))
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
        sampled = Result(tuple([TimedToken(0, None, (), at_s) for at_s in ends]))
        self.feed(StepDone([sampled if s.samples else _UNSAMPLED for s in slices], self._step_s))
