"""Measures the pressure on a worker, for `--auto-balance`.

Busy time would be a poor measure, because one stream keeps a decode worker busy. A step has a fixed
cost, that of reading the weights, and more requests could share it. So the gauge counts the rest of
a step's time in full, and the fixed part only as far as the worker is full. For example, a step of
streams takes 10 ms, of which 6 ms are fixed, and the streams hold a quarter of the KV pool. They
take (4 + 6 / 4) / 10 = 55% of the worker: at 1 / 0.55 times their rate, the pool would be full.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from baton.core.engine.costs import Terms, expect_terms
from baton.core.engine.request import Request
from baton.core.protocol.events import EngineEvent
from baton.core.protocol.pressure import Demand, Pressure
from baton.core.protocol.state import Phase
from baton.core.protocol.step import Slice

if TYPE_CHECKING:
    from baton.core.engine.engine import Engine

_LASTING_WINDOWS = 8
_SAMPLES_PER_WINDOW = 16
_LONE_ROW = Terms(1, 1, 1, 1)


def window_for(peer_timeout_s: float) -> float:
    """A window spans two heartbeats."""
    return peer_timeout_s / 2


class Gauge:
    def __init__(self, engine: "Engine") -> None:
        self.window_s = window_for(engine.timeouts.peer_s)
        self._engine = engine
        self._recent = self._lasting = Demand()
        self._num_waiting = 0.0
        self._sampled_at: float | None = None
        self._role = engine.role
        self._switched_at: float | None = None

    def note(self, event: EngineEvent) -> None:
        """Samples the engine before it handles `event`, in the state that the last event left."""
        now, interval_s = self._engine.context.now, self.window_s / _SAMPLES_PER_WINDOW
        if self._sampled_at is None:
            self._sampled_at = now
        elif (num_due := (now - self._sampled_at) // interval_s) > 0:
            # Samples keep to a grid. Timed from events, they would miss the ends of busy spells.
            self._sampled_at += num_due * interval_s
            self._sample(num_due / _SAMPLES_PER_WINDOW)

    def read(self) -> Pressure:
        """A worker sends a heartbeat as soon as its role changes, so the change is seen here."""
        now, role = self._engine.context.now, self._engine.role
        if role != self._role:
            self._role, self._switched_at = role, now
        return Pressure(
            window_s=self.window_s,
            recent=self._recent,
            lasting=self._lasting,
            num_waiting=min(self._num_waiting, self._count_waiting()),
            role_age_s=None if self._switched_at is None else now - self._switched_at,
        )

    def _sample(self, windows: float) -> None:
        demand, weight = self._measure(), -math.expm1(-windows)
        self._recent = _blend(self._recent, demand, weight)
        self._lasting = _blend(self._lasting, demand, -math.expm1(-windows / _LASTING_WINDOWS))
        self._num_waiting += weight * (self._count_waiting() - self._num_waiting)

    def _count_waiting(self) -> int:
        """No other split would help the requests that wait for the end of a pause."""
        in_phase, is_paused = self._engine.table.in_phase, self._engine.is_paused
        return 0 if is_paused else len(in_phase[Phase.WAITING]) + len(in_phase[Phase.READY])

    def _measure(self) -> Demand:
        """The share of this worker's capacity that the running step uses."""
        engine = self._engine
        if not engine.in_flight.steps or not engine.costs.is_known:
            return Demand()
        step, parts = engine.in_flight.steps[0]
        limits, own, prompt_tokens = engine.limits, [], 0
        for s, work in zip(step.slices, parts, strict=True):
            if self._is_prefill_work(work.request, s):
                prompt_tokens += len(work.allocation.held) * limits.block_size
            else:
                own.append(s)
        fixed_s, whole_s = engine.costs.predict(_LONE_ROW), self._predict(step.slices)
        if not step.slices or whole_s <= 0:
            return Demand()
        if not own:
            fill = max(
                sum(s.num_tokens for s in step.slices) / limits.max_num_batched_tokens,
                len(engine.table.loads) / limits.max_inflight_loads,
            )
            return Demand(_discount(whole_s, fixed_s, fill) / whole_s, 0.0, prompt_tokens)
        own_s = whole_s if len(own) == len(step.slices) else self._predict(own)
        used_s = _discount(own_s, fixed_s, self._fill_of_streams(own_s, fixed_s))
        prefill = 1 - own_s / whole_s
        return Demand(prefill, used_s / whole_s, prefill * prompt_tokens)

    def _is_prefill_work(self, request: Request, s: Slice) -> bool:
        if request.is_fetch:
            return True
        num_uncached = request.num_prompt_tokens - request.num_cached
        is_prompt = s.start < request.num_prompt_tokens - 1
        return is_prompt and num_uncached > self._engine.limits.min_remote_tokens

    def _fill_of_streams(self, step_s: float, fixed_s: float) -> float:
        """How close the streams are to the first limit that they will meet."""
        engine, limits = self._engine, self._engine.limits
        # Blocks that wait for a prompt's KV are a sign of too few prefill workers, if anything.
        loading = sum(len(r.allocation.held) for r in engine.table.loads if r.allocation)
        fill = max(
            (len(engine.cache.pool.held) - loading) / limits.num_blocks,
            len(engine.table.in_phase[Phase.RUNNING]) / limits.max_running,
        )
        if limits.target_step_s and limits.target_step_s > fixed_s:
            return max(fill, (step_s - fixed_s) / (limits.target_step_s - fixed_s))
        return fill

    def _predict(self, slices: Sequence[Slice]) -> float:
        """Drafts are left out, since they take only time that is to spare."""
        return self._engine.costs.predict(expect_terms(slices, with_drafts=False))


def _discount(step_s: float, fixed_s: float, fill: float) -> float:
    """A step's time, less the part of its fixed cost that more requests could have shared."""
    return max(0.0, step_s - fixed_s * (1 - min(fill, 1)))


def _blend(old: Demand, new: Demand, weight: float) -> Demand:
    return Demand(
        old.prefill + weight * (new.prefill - old.prefill),
        old.decode + weight * (new.decode - old.decode),
        old.prompt_tokens + weight * (new.prompt_tokens - old.prompt_tokens),
    )
