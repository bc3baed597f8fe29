"""A request's KV memory, counted in tokens. Blocks, hashes and the host tier stay behind it.

A request's memory passes through five calls:

    match      finds the prefix that need not be computed, in the pool and in the host tier
    reserve    takes a seat and the blocks for the known tokens, all or nothing
    extend     adds blocks as the output grows
    commit     records that KV is written, and offers the full blocks to the prefix cache
    release    drops the request's hold; the memory returns when no step or copy holds it either
"""

from msgspec import Struct

from baton.core.engine.blocks import OWNER, BlockPool
from baton.core.engine.in_flight import CopyKind, InFlight
from baton.core.engine.offload import HostTier
from baton.core.engine.request import Request
from baton.core.protocol.context import Context
from baton.core.protocol.events import EngineEffect, RestoreKV, StoreKV
from baton.core.protocol.limits import Limits
from baton.core.protocol.prefixes import cache_key, extend_hashes
from baton.core.protocol.state import Counters, Wait

UNCACHEABLE = b""
"""The hash of a prefix that is never in the cache."""


class Prefix(Struct, frozen=True):
    """The leading tokens of a request whose KV this worker has."""

    blocks: list[int]  # in the pool
    host_slots: list[int]  # of the blocks after those, in the host tier
    length: int  # in tokens, of both together


class KVCache:
    def __init__(
        self,
        context: Context[EngineEffect],
        limits: Limits,
        pool: BlockPool,
        in_flight: InFlight,
        counters: Counters,
    ) -> None:
        self.pool = pool
        self.host = HostTier(limits.num_host_blocks)
        self._context = context
        self._limits = limits
        self._block_size = limits.block_size
        self._in_flight = in_flight
        self._counters = counters

    def match(self, request: Request) -> Prefix:
        hashes = self._reusable_hashes(request)
        blocks = self.pool.match(hashes)
        # A request that is RECEIVING goes on to run, so one token must remain to be computed.
        slots = self.host.match(hashes[len(blocks) : (len(request.tokens) - 1) // self._block_size])
        return Prefix(blocks, slots, (len(blocks) + len(slots)) * self._block_size)

    def reserve(self, request: Request, prefix: Prefix, num_growing: int) -> Wait | None:
        """Returns what is short, if anything. The prefix's blocks in the host tier begin to load.

        The request gets memory for one token more than it has. One block stays spare for each of
        the `num_growing` requests that generate, so that an admission causes no preemption.
        """
        num_blocks = self._limits.blocks_for(min(len(request.tokens) + 1, request.max_length))
        digest = request.adapter.digest if request.adapter else None
        allocation = self.pool.allocate(prefix.blocks, num_blocks, num_growing, digest)
        if isinstance(allocation, Wait):
            return allocation
        request.allocation, first = allocation, len(prefix.blocks)
        request.num_scheduled = request.num_computed = first * self._block_size
        if slots := tuple(prefix.host_slots):
            id, blocks = self._in_flight.begin_copy(CopyKind.RESTORE, request, prefix.length)
            self._context.emit(RestoreKV(id, blocks[first : first + len(slots)], slots))
            self._counters.blocks_restored += len(slots)
        return None

    def extend(self, request: Request, length: int, num_spare: int = 0) -> int:
        """Add blocks for up to `length` tokens, leaving `num_spare`. Returns how many now fit."""
        allocation = request.allocation
        assert allocation is not None
        while (capacity := len(allocation.blocks) * self._block_size) < length:
            if self.pool.num_available <= num_spare:
                return capacity
            self.pool.grow(allocation)
        return length

    def commit(self, request: Request, end: int) -> None:
        assert request.allocation is not None
        request.num_computed = end
        num_full = end // self._block_size
        if num_full > request.allocation.num_published:
            self.pool.publish(request.allocation, self._hashes(request), num_full)

    def release(self, request: Request, *, offload: bool) -> None:
        """With `offload`, the full blocks that the host tier lacks are first copied there."""
        assert request.allocation is not None
        if offload and self.host.num_slots:
            self._store(request)
        allocation, request.allocation = request.allocation, None
        self.pool.drop_hold(allocation, OWNER)
        self._in_flight.abandon_steps_of(allocation)
        request.num_scheduled = request.num_computed = 0

    def flush(self) -> int:
        """Empty both tiers of the prefix cache. Returns how many blocks of the pool that frees."""
        self.host.flush()
        return self.pool.flush()

    def capacity(self, request: Request) -> int:
        """How many tokens fit into the request's blocks."""
        assert request.allocation is not None
        return len(request.allocation.blocks) * self._block_size

    def can_extend(self, lengths: dict[Request, int]) -> bool:
        """Whether there are blocks to extend all these requests to these lengths."""
        missing = (max(0, length - self.capacity(request)) for request, length in lengths.items())
        return sum(map(self._limits.blocks_for, missing)) <= self.pool.num_available

    def count_coming(self, request: Request, prefix: Prefix, other: Request) -> int:
        """How many of the request's tokens `other` will put into the cache; 0 if none are new."""
        index = len(prefix.blocks)
        if other.num_computed >= (index + 1) * self._block_size:
            return 0
        if other.hashes[index : index + 1] != request.hashes[index : index + 1]:
            return 0
        pairs = zip(self._reusable_hashes(request), other.hashes, strict=False)
        num_shared = sum(ours == theirs for ours, theirs in pairs)
        return num_shared * self._block_size if num_shared > index else 0

    def hash_of_prefix(self, request: Request, length: int) -> bytes:
        """The hash that `has` finds once at least `length` of the request's tokens are cached."""
        hashes, num_blocks = self._reusable_hashes(request), self._limits.blocks_for(length)
        return hashes[num_blocks - 1] if num_blocks <= len(hashes) else UNCACHEABLE

    def has(self, prefix_hash: bytes) -> bool:
        return prefix_hash in self.pool.block_of

    def _store(self, request: Request) -> None:
        num_full = request.num_computed // self._block_size
        if placed := self.host.place(self._hashes(request)[:num_full]):
            id, blocks = self._in_flight.begin_copy(CopyKind.STORE, request, request.num_computed)
            new = tuple(blocks[index] for index in placed)
            self._context.emit(StoreKV(id, new, tuple(placed.values())))

    def _reusable_hashes(self, request: Request) -> list[bytes]:
        """Logits come only from rows that are computed: the last, or all for prompt logprobs."""
        length = len(request.tokens) - (not request.is_fetch)
        num_blocks = length // self._block_size if request.prompt_logprobs is None else 0
        return self._hashes(request)[:num_blocks]

    def _hashes(self, request: Request) -> list[bytes]:
        key = cache_key(request.salt, request.adapter)
        key = f"long {key}" if request.is_long else key
        extend_hashes(request.hashes, request.tokens, self._block_size, key)
        return request.hashes
