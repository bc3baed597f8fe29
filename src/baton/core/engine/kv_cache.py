"""A request's KV memory, counted in tokens. Blocks, hashes and the host tier stay behind it.

A request's memory passes through five calls:

    match      finds the prefix that need not be computed, in the pool and in the host tier
    reserve    takes a seat and the blocks for the known tokens, all or nothing
    extend     adds blocks as the output grows
    commit     records that KV is written, and offers the full blocks to the prefix cache
    release    drops the request's hold; the memory returns when no step or copy holds it either

All blocks of the pool have one size, whatever they hold. A request has a block table for each group
of layers, and blocks for its recurrent state. A windowed table slides along the sequence: it
reaches only `window_lead` beyond the computed tokens, and `commit` frees what has left the window.
"""

from functools import partial

from msgspec import Struct

from baton.core.engine.blocks import OWNER, Allocation, BlockPool
from baton.core.engine.in_flight import CopyKind, InFlight
from baton.core.engine.matching import FirstRows, count_common, count_resumable, keys_of
from baton.core.engine.offload import HostTier
from baton.core.engine.request import Request
from baton.core.engine.snapshots import Snapshots
from baton.core.protocol.context import Context
from baton.core.protocol.events import EngineEffect, RestoreKV, StoreKV
from baton.core.protocol.limits import Limits
from baton.core.protocol.prefixes import cache_key, extend_hashes
from baton.core.protocol.state import Counters, Wait
from baton.core.protocol.step import NO_BLOCK, Blocks

UNCACHEABLE = b""
"""The hash of a prefix that is never in the cache."""


class Prefix(Struct, frozen=True):
    """The leading tokens of a request whose KV this worker has."""

    length: int  # in tokens
    resumes_at: int  # After a handoff, the request goes on from a later token than `length`.
    branch_point: int  # how many of the tokens are cached in the tables of full attention
    firsts: list[int]  # for each column of the cache, the first row that the request needs
    blocks: list[list[int | None]]  # for each column, from that row on; None if in the host tier
    host_slots: list[int]  # the slots of the blocks in the host tier, in the same order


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
        self.snapshots = Snapshots(limits, pool)
        self._context = context
        self._limits = limits
        self._block_size = limits.block_size
        self._in_flight = in_flight
        self._counters = counters

    def match(self, request: Request, handoff_end: int | None = None) -> Prefix:
        """A handoff brings the last windows and the state, so its prefix needs less of those."""
        hashes, size = self._reusable_hashes(request), self._block_size
        if handoff_end:  # The state comes with the last token, so a handoff needs at least one.
            hashes = hashes[: (handoff_end - 1) // size]
        in_pool, in_host = self.pool.block_of, self.host.slot_of
        first_rows = partial(self._first_rows, request, handoff_end)
        count, num_common = self._count_cached(hashes, first_rows)
        if in_host:
            # A request that is RECEIVING goes on to run, so one token must remain to be computed.
            most = (len(request.tokens) - 1) // size
            with_host = self._count_cached(hashes[:most], first_rows, with_host=True)
            count, num_common = max((count, num_common), with_host)
        firsts = first_rows(count)
        keys = [keys_of(hashes[first:count], column) for column, first in enumerate(firsts)]
        blocks = [list(map(in_pool.get, column)) for column in keys]
        slots = [in_host[k] for column in keys if in_host for k in column if k not in in_pool]
        length = count * size
        return Prefix(length, handoff_end or length, num_common * size, firsts, blocks, slots)

    def reserve(self, request: Request, prefix: Prefix, num_growing: int) -> Wait | None:
        """Returns what is short, if anything. The prefix's blocks in the host tier begin to load.

        The request gets memory for one token more than it has. A block for each table stays spare
        for the `num_growing` requests that generate, so that an admission causes no preemption.
        """
        limits, length = self._limits, min(len(request.tokens) + 1, request.max_length)
        reach = min(length, prefix.resumes_at + limits.window_lead)
        num_more = [
            limits.blocks_for(reach if window else length) - first - len(found)
            for window, first, found in zip(
                limits.windows, prefix.firsts, prefix.blocks, strict=False
            )
        ]
        shared = [block for column in prefix.blocks for block in column if block is not None]
        num_new = sum(num_more) + len(prefix.host_slots) + limits.state_blocks
        digest = request.adapter.digest if request.adapter else None
        allocation = self.pool.allocate(shared, num_new + num_growing * len(num_more), digest)
        if isinstance(allocation, Wait):
            return allocation
        restored = self._fill(allocation, prefix, num_more)
        request.allocation, request.branch_point = allocation, prefix.branch_point
        if prefix.resumes_at > prefix.length:  # A handoff leaves no snapshot, so one follows it.
            request.branch_point = limits.blocks_for(prefix.resumes_at + 1) * self._block_size
        request.num_scheduled = request.num_computed = allocation.num_published * self._block_size
        if restored:
            id = self._in_flight.begin_copy(CopyKind.RESTORE, request, prefix.length, restored)
            self._context.emit(RestoreKV(id, restored, tuple(prefix.host_slots)))
            self._counters.blocks_restored += len(restored)
        return None

    def extend(self, request: Request, length: int, num_spare: int = 0) -> int:
        """Add blocks for up to `length` tokens, leaving `num_spare`. Returns how many now fit."""
        allocation, length = request.allocation, self._within_reach(request, length)
        assert allocation is not None
        while (capacity := self.capacity(request)) < length:
            tables, shortest = allocation.blocks.tables, capacity // self._block_size
            if self.pool.num_available < num_spare + sum(len(t) == shortest for t in tables):
                return capacity
            tables = tuple([t + self.pool.take(len(t) == shortest) for t in tables])
            allocation.blocks = Blocks(tables, allocation.blocks.state)
        return length

    def commit(self, request: Request, end: int) -> None:
        allocation = request.allocation
        assert allocation is not None
        request.num_computed = end
        if (num_full := end // self._block_size) > allocation.num_published:
            self._publish(request, range(allocation.num_published, num_full))
            allocation.num_published = num_full
            if self._limits.windows[-1]:
                self._slide_windows(request)
        if allocation.snapshots:
            self.snapshots.drop_passed(allocation, end)

    def release(self, request: Request, *, offload: bool) -> None:
        """With `offload`, the blocks that the host tier lacks are first copied there."""
        allocation = request.allocation
        assert allocation is not None
        # A duplicate that kept one of these blocks out of the cache may have been evicted since.
        self._publish(request, range(allocation.num_published))
        keys = self._keys_to_resume(request)
        blocks = [self.pool.block_of[key] for key in keys]
        if offload and (placed := self.host.place(keys)):
            new = tuple(blocks[index] for index in placed)
            id = self._in_flight.begin_copy(CopyKind.STORE, request, request.num_computed, new)
            self._context.emit(StoreKV(id, new, tuple(placed.values())))
        # Snapshots and windows that the request let go of earlier stay cached as long as the rest.
        self.pool.pin(blocks)
        request.allocation = None
        self.pool.drop_hold(allocation, OWNER)
        self.pool.unpin(blocks)
        self._in_flight.abandon_steps_of(allocation)
        request.num_scheduled = request.num_computed = 0

    def flush(self) -> int:
        """Empty both tiers of the prefix cache. Returns how many blocks of the pool that frees."""
        self.host.flush()
        return self.pool.flush()

    def capacity(self, request: Request) -> int:
        """How many tokens fit into the request's blocks."""
        assert request.allocation is not None
        return min(map(len, request.allocation.blocks.tables)) * self._block_size

    def blocks_of(
        self, request: Request, starts: tuple[int, ...], end: int, state: tuple[int, ...]
    ) -> Blocks:
        """The blocks of each table from its token in `starts` to `end`, for a handoff."""
        assert request.allocation is not None
        pairs = zip(request.allocation.blocks.tables, starts, strict=True)
        return Blocks(tuple([t[self._limits.block_range(start, end)] for t, start in pairs]), state)

    def can_extend(self, lengths: dict[Request, int]) -> bool:
        """Whether there are blocks to extend all these requests to these lengths."""
        if any(self._within_reach(request, length) < length for request, length in lengths.items()):
            return False
        missing = (max(0, length - self.capacity(request)) for request, length in lengths.items())
        num_blocks = sum(map(self._limits.blocks_for, missing)) * len(self._limits.windows)
        return num_blocks <= self.pool.num_available

    def count_coming(self, request: Request, prefix: Prefix, other: Request) -> int:
        """How many of the request's tokens `other` will put into the cache; 0 if none are new."""
        index = prefix.length // self._block_size
        stride = self._limits.snapshot_interval or self._block_size
        if other.num_computed >= (prefix.length // stride + 1) * stride:
            return 0
        if other.hashes[index : index + 1] != request.hashes[index : index + 1]:
            return 0
        pairs = zip(self._reusable_hashes(request), other.hashes, strict=False)
        end = sum(ours == theirs for ours, theirs in pairs) * self._block_size
        if self._limits.state_blocks:
            end = max(self.snapshots.positions(other, 0, end), default=0)
        return end if end > max(prefix.length, other.num_computed) else 0

    def hash_of_prefix(self, request: Request, length: int) -> bytes:
        """The hash that `has` finds once at least `length` of the request's tokens are cached."""
        hashes, num_blocks = self._reusable_hashes(request), self._limits.blocks_for(length)
        return hashes[num_blocks - 1] if num_blocks <= len(hashes) else UNCACHEABLE

    def has(self, prefix_hash: bytes) -> bool:
        return prefix_hash in self.pool.block_of

    def _first_rows(self, request: Request, handoff_end: int | None, count: int) -> list[int]:
        """The first row of each column that the request needs, if it has `count` blocks."""
        limits = self._limits
        starts = limits.window_starts(handoff_end or count * self._block_size)
        if request.wanted_from:  # A fetch also keeps what its owner has asked for.
            starts = list(map(min, starts, request.wanted_from))
        snapshot = [count - 1] * limits.state_blocks if count and not handoff_end else []
        return [start // self._block_size for start in starts] + snapshot

    def _count_cached(
        self, hashes: list[bytes], first_rows: FirstRows, *, with_host: bool = False
    ) -> tuple[int, int]:
        """The blocks after which the sequence can resume, and those cached for full attention."""
        in_pool, in_host = self.pool.block_of, self.host.slot_of
        has = (lambda key: key in in_pool or key in in_host) if with_host else in_pool.__contains__
        num_common = count_common(self._limits, hashes, has)
        return count_resumable(self._limits, hashes[:num_common], has, first_rows), num_common

    def _keys_to_resume(self, request: Request) -> list[bytes]:
        """The cached keys needed to resume at the end of the request, or at the end of its prompt.

        The keys of the earliest tokens come first.
        """
        first_rows = partial(self._first_rows, request, None)
        rows: dict[bytes, int] = {}
        for length in (min(request.num_prompt_tokens, request.num_computed), request.num_computed):
            hashes = request.hashes[: length // self._block_size]
            count, _ = self._count_cached(hashes, first_rows)
            for column, first in enumerate(first_rows(count)):
                keys = keys_of(hashes[first:count], column)
                rows |= dict(zip(keys, range(first, count), strict=True))
        return sorted(rows, key=rows.__getitem__)

    def _fill(self, allocation: Allocation, prefix: Prefix, num_more: list[int]) -> tuple[int, ...]:
        """Give the allocation its blocks. Returns those that the host tier must fill."""
        restored = self.pool.take(len(prefix.host_slots))
        spare = iter(restored)
        columns = [[next(spare) if b is None else b for b in found] for found in prefix.blocks]
        tables = [
            (*[NO_BLOCK] * first, *column, *self.pool.take(count))
            for first, column, count in zip(prefix.firsts, columns, num_more, strict=False)
        ]
        allocation.blocks = Blocks(tuple(tables), self.pool.take(self._limits.state_blocks))
        if snapshot := tuple([block for (block,) in columns[len(tables) :]]):
            allocation.snapshots[prefix.length] = snapshot
        pairs = zip(prefix.firsts, prefix.blocks, strict=True)
        gaps = (first + found.index(None) for first, found in pairs if None in found)
        allocation.num_published = min(gaps, default=prefix.length // self._block_size)
        return restored

    def _within_reach(self, request: Request, length: int) -> int:
        if self._limits.windows[-1] is None:
            return length
        return min(length, request.num_computed + self._limits.window_lead)

    def _publish(self, request: Request, rows: range) -> None:
        assert request.allocation is not None
        hashes = self._hashes(request)
        for column, table in enumerate(request.allocation.blocks.tables):
            keys = keys_of(hashes[rows.start : rows.stop], column)
            for block, key in zip(table[rows.start : rows.stop], keys, strict=True):
                if block != NO_BLOCK:
                    self.pool.publish(block, key)
        self.snapshots.publish(request.allocation, hashes, rows)

    def _slide_windows(self, request: Request) -> None:
        """Frees the blocks that have left their windows.

        Steps in flight start after the computed tokens, so none reads these.
        """
        allocation = request.allocation
        assert allocation is not None
        firsts, tables = self._first_rows(request, None, allocation.num_published), []
        for table, first in zip(allocation.blocks.tables, firsts, strict=False):
            if first > (num_gone := table.count(NO_BLOCK)):
                self.pool.unpin(table[num_gone:first])
                table = (NO_BLOCK,) * first + table[first:]
            tables.append(table)
        allocation.blocks = Blocks(tuple(tables), allocation.blocks.state)
        if request.num_computed + 1 < len(request.tokens):
            # Take blocks for the rest of the prompt before an admission can.
            self.extend(request, len(request.tokens))

    def _reusable_hashes(self, request: Request) -> list[bytes]:
        """The hashes of the blocks that the cache may supply.

        A row whose logits are needed must be computed: the last row, or every row for prompt
        logprobs.
        """
        length = len(request.tokens) - (not request.is_fetch)
        num_blocks = length // self._block_size if request.prompt_logprobs is None else 0
        return self._hashes(request)[:num_blocks]

    def _hashes(self, request: Request) -> list[bytes]:
        key = cache_key(request.salt, request.adapter)
        key = f"long {key}" if request.is_long else key
        tokens, has_drafter = request.tokens, self._limits.has_drafter
        if has_drafter and len(tokens) == request.max_length:
            tokens = [*tokens, request.next_token]
        extend_hashes(request.hashes, tokens, self._block_size, key, num_beyond=has_drafter)
        return request.hashes
