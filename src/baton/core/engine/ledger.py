"""A worker's requests and memory, and the steps and copies in flight that hold that memory."""

from collections import Counter, deque

from msgspec import Struct

from baton.core.engine.blocks import Allocation, BlockPool
from baton.core.engine.costs import StepCosts
from baton.core.engine.offload import HostTier
from baton.core.engine.request import Request, RequestTable
from baton.core.protocol.context import Context
from baton.core.protocol.events import Exit, Launch, RestoreKV, StoreKV, Stranded
from baton.core.protocol.limits import Limits, Timeouts
from baton.core.protocol.prefixes import cache_key, extend_hashes
from baton.core.protocol.step import Slice, Step

Blocks = tuple[int, ...]


class Work(Struct, frozen=True):
    """One request's part in a step or a copy, which covers its tokens up to `end`."""

    request: Request
    allocation: Allocation
    end: int

    @property
    def is_current(self) -> bool:
        """False if the request has ended or been preempted since. The result is then dropped."""
        return self.request.allocation is self.allocation


def _hold(request: Request, end: int, name: str) -> Work:
    assert request.allocation is not None
    request.allocation.holds.add(name)
    return Work(request, request.allocation, end)


class Ledger:
    def __init__(
        self, context: Context, limits: Limits, timeouts: Timeouts, costs: StepCosts
    ) -> None:
        self.context = context
        self.limits = limits
        self.timeouts = timeouts
        self.table = RequestTable(context)
        self.pool = BlockPool(limits)
        self.host = HostTier(limits.num_host_blocks)
        self.steps: deque[tuple[Step, list[Work]]] = deque()
        self.writes: dict[int, Work] = {}  # by copy id
        self.sends: dict[int, Work] = {}
        self.stores: dict[int, Work] = {}
        self.stranded = Stranded(0, 0)
        self.num_steps = 0
        self.costs = costs
        self.counts: Counter[str] = Counter()
        self._step_began_s = 0.0  # on the context's awake clock

    @property
    def step_age_s(self) -> float:
        """How long the oldest step in flight has been running."""
        return self.context.awake_s - self._step_began_s if self.steps else 0.0

    @property
    def copies(self) -> dict[int, Work]:
        return self.writes | self.sends | self.stores

    def launch_step(self, requests: list[Request], slices: list[Slice]) -> None:
        step = Step(self.context.mint_id(), slices)
        name = f"step {step.id}"
        parts = [_hold(request, request.num_scheduled, name) for request in requests]
        self.steps.append((step, parts))
        self.context.emit(Launch(step))
        if len(self.steps) == 1:
            self._step_began_s = self.context.awake_s
            self._watch("step", 1)

    def end_step(self) -> tuple[Step, list[Work]]:
        step, parts = self.steps.popleft()
        name = f"step {step.id}"
        for work in parts:
            self.pool.drop_hold(work.allocation, name)
        self.num_steps += 1
        self._step_began_s = self.context.awake_s
        self._watch("step", len(self.steps))
        return step, parts

    def begin_copy(self, request: Request, end: int, kind: dict[int, Work]) -> tuple[int, Blocks]:
        """`kind` is `writes`, `sends` or `stores`. Returns the copy's id and the blocks held."""
        id = self.context.mint_id()
        work = kind[id] = _hold(request, end, f"copy {id}")
        if len(self.copies) == 1:
            self._watch("copy", 1)
        return id, work.allocation.blocks

    def end_copy(self, id: int) -> None:
        work = self.writes.pop(id, None) or self.sends.pop(id, None) or self.stores.pop(id)
        self.pool.drop_hold(work.allocation, f"copy {id}")
        self._watch("copy", len(self.copies))

    def store(self, request: Request) -> None:
        """Before a request lets go of its blocks, copy those that the host tier lacks."""
        if not self.host.num_slots:
            return
        num_full = request.num_computed // self.limits.block_size
        if placed := self.host.place(self.hashes_of(request)[:num_full]):
            id, blocks = self.begin_copy(request, request.num_computed, self.stores)
            new = tuple(blocks[index] for index in placed)
            self.context.emit(StoreKV(id, new, tuple(placed.values())))

    def restore(self, request: Request, slots: list[int]) -> None:
        """Fill the request's next blocks from the host tier."""
        first = request.num_scheduled // self.limits.block_size
        request.num_scheduled += len(slots) * self.limits.block_size
        id, blocks = self.begin_copy(request, request.num_scheduled, self.writes)
        self.context.emit(RestoreKV(id, blocks[first : first + len(slots)], tuple(slots)))
        self.counts["blocks restored"] += len(slots)

    def mark_computed(self, request: Request, end: int) -> None:
        """Its KV is written up to `end`, so the prefix cache may have the blocks that are full."""
        assert request.allocation is not None
        request.num_computed = end
        num_full = end // self.limits.block_size
        if num_full > request.allocation.num_published:
            self.pool.publish(request.allocation, self.hashes_of(request), num_full)

    def lacks_block(self, request: Request) -> bool:
        assert request.allocation is not None
        return len(request.tokens) > len(request.allocation.blocks) * self.limits.block_size

    def hashes_of(self, request: Request) -> list[bytes]:
        key = cache_key(request.salt, request.adapter)
        key = f"long {key}" if request.is_long else key
        extend_hashes(request.hashes, request.tokens, self.limits.block_size, key)
        return request.hashes

    def _watch(self, kind: str, num_in_flight: int) -> None:
        """Restart the clock on steps or on copies. Those behind the first are queued, not stuck.

        A timeout does not prove that a writer has stopped, so only exiting frees its blocks.
        """
        self.context.deadlines.clear((kind, None))
        if not num_in_flight:
            return
        timeout_s = self.timeouts.step_s
        if kind == "copy":
            timeout_s += self.timeouts.peer_s  # A silent receiver loses its link first.
        stuck = Exit(f"A {kind} has not ended in {timeout_s:g} s (--step-timeout).", is_stuck=True)
        self.context.watch(timeout_s, (kind, None), lambda: self.context.emit(stuck))
