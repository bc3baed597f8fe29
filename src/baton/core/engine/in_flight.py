"""The steps and copies that have begun and not ended. Each holds the memory that it touches."""

from collections import deque
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from baton.core.engine.blocks import Allocation, BlockPool
from baton.core.engine.request import Request
from baton.core.protocol.context import Context
from baton.core.protocol.events import AbandonStep, CheckStep, EngineEffect, Exit, Launch
from baton.core.protocol.limits import Limits, Timeouts
from baton.core.protocol.step import NO_TOKEN, NewSeat, Result, Slice, Step


class CopyKind(Enum):
    OFFER = auto()  # A decode worker may be reading the blocks.
    READ = auto()  # from a prefill worker into the blocks
    STORE = auto()  # from the blocks to the host tier
    RESTORE = auto()  # from the host tier into the blocks


_LOCAL_COPIES = (CopyKind.STORE, CopyKind.RESTORE)  # The others have their handoff's deadlines.


class Work(Struct, frozen=True):
    """One request's part in a step or a copy."""

    request: Request
    allocation: Allocation

    @property
    def is_current(self) -> bool:
        """False if the request has ended or been preempted since. The result is then dropped."""
        return self.request.allocation is self.allocation


class CopyWork(Work, frozen=True):
    kind: CopyKind
    end: int  # The copy covers the request's tokens up to this one.
    blocks: tuple[int, ...]  # The copy pins these, since the allocation may drop or lack some.


class InFlight:
    def __init__(
        self, context: Context[EngineEffect], limits: Limits, timeouts: Timeouts, pool: BlockPool
    ) -> None:
        self.num_launched = 0
        self.steps: deque[tuple[Step, list[Work]]] = deque()
        self.copies: dict[int, CopyWork] = {}  # by id
        self._context = context
        self._is_in_group = limits.num_members > 1
        self._timeouts = timeouts
        self._pool = pool
        self._occupants: dict[int, Allocation] = {}  # by seat, as the runner last heard
        self._step_began_s = 0.0  # on the context's awake clock

    @property
    def step_age_s(self) -> float:
        """How long the oldest step in flight has been running."""
        return self._context.awake_s - self._step_began_s if self.steps else 0.0

    def copies_of(self, kind: CopyKind, request: Request) -> dict[int, CopyWork]:
        return {id: c for id, c in self.copies.items() if c.request is request and c.kind is kind}

    def launch_step(self, slices: dict[Request, Slice], core_weight: float) -> None:
        """The slices' rows count as scheduled from now on."""
        id = self._context.mint_id()
        released = tuple([seat for seat, held in self._occupants.items() if not held.holds])
        for seat in released:
            del self._occupants[seat]
        parts, admitted, name = [], [], f"step {id}"
        for request, s in slices.items():
            allocation = _hold(request, name)
            parts.append(Work(request, allocation))
            request.num_scheduled += s.max_rows
            if s.seat not in self._occupants:
                self._occupants[s.seat] = allocation
                admitted.append(_introduce(request, allocation))
        step = Step(
            id=id,
            released=released,
            admitted=(*admitted,),
            slices=(*slices.values(),),
            core_weight=core_weight,
        )
        self.steps.append((step, parts))
        self.num_launched += 1
        self._context.emit(Launch(step))
        if len(self.steps) == 1:
            self._step_began_s = self._context.awake_s
            self._watch("step", 1)

    def abandon_steps_of(self, allocation: Allocation) -> None:
        """Abandon the steps that only the request that has released `allocation` still needed."""
        for step, parts in self.steps:
            if f"step {step.id}" in allocation.holds and not any(w.is_current for w in parts):
                self._context.emit(AbandonStep(step.id))

    def repeat_step(self, num_repeats: int) -> None:
        """Let the oldest step give each request more tokens, like drafts that are all accepted."""
        step, parts = self.steps[0]
        slices = tuple([replace(s, num_drafts=s.num_drafts + num_repeats) for s in step.slices])
        self.steps[0] = replace(step, slices=slices), parts
        for work in parts:
            work.request.num_scheduled += num_repeats

    def end_step(self, results: list[Result]) -> tuple[Step, list[Work]]:
        """Rows that were granted for a token and gave none no longer count as scheduled."""
        step, parts = self.steps.popleft()
        name = f"step {step.id}"
        for s, work, result in zip(step.slices, parts, results, strict=True):
            self._pool.drop_hold(work.allocation, name)
            if s.samples and work.is_current:
                work.request.num_scheduled -= 1 + s.num_drafts - len(result.tokens)
        self._step_began_s = self._context.awake_s
        self._watch("step", len(self.steps))
        return step, parts

    def begin_copy(
        self, kind: CopyKind, request: Request, end: int, blocks: tuple[int, ...]
    ) -> int:
        """Returns the copy's id."""
        id = self._context.mint_id()
        self.copies[id] = CopyWork(request, _hold(request, f"copy {id}"), kind, end, blocks)
        self._pool.pin(blocks)
        if kind in (CopyKind.READ, CopyKind.RESTORE):
            request.num_scheduled = end
        if kind in _LOCAL_COPIES and self._count_local_copies() == 1:
            self._watch("copy", 1)
        return id

    def end_copy(self, id: int) -> CopyWork:
        copy = self.copies.pop(id)
        self._pool.unpin(copy.blocks)
        self._pool.drop_hold(copy.allocation, f"copy {id}")
        if copy.kind in _LOCAL_COPIES:
            self._watch("copy", self._count_local_copies())
        return copy

    def withdraw_offers(self, request: Request) -> None:
        """Release the offered blocks without waiting for the reader.

        Later reads are not confirmed.
        """
        for id in self.copies_of(CopyKind.OFFER, request):
            self.end_copy(id)

    def _count_local_copies(self) -> int:
        return sum(copy.kind in _LOCAL_COPIES for copy in self.copies.values())

    def _watch(self, kind: str, num_in_flight: int) -> None:
        """Restart the watchdog for steps or for local copies. It times only the oldest of them.

        Work that is overdue may still write to its blocks, so they cannot be given to another
        request. The worker exits instead. In a group, it first finds out whose fault that is.
        """
        context = self._context
        context.deadlines.clear((kind, None))
        if not num_in_flight:
            return
        timeout_s = self._timeouts.step_s
        stuck = Exit(f"A {kind} has not ended in {timeout_s:g} s (--step-timeout).", is_stuck=True)
        effect = CheckStep(self.steps[0][0].id) if kind == "step" and self._is_in_group else stuck
        context.watch(timeout_s, (kind, None), lambda: context.emit(effect))


def _hold(request: Request, name: str) -> Allocation:
    assert request.allocation is not None
    request.allocation.holds.add(name)
    return request.allocation


def _introduce(request: Request, allocation: Allocation) -> NewSeat:
    return NewSeat(
        seat=allocation.seat,
        tokens=request.tokens + [request.next_token] * (request.next_token != NO_TOKEN),
        num_prompt_tokens=request.num_prompt_tokens,
        sampling=request.sampling,
        stop_ids=request.stop_ids,
        adapter_slot=allocation.adapter_slot,
        is_long=request.is_long,
    )
