"""Turns the sequences of a step into the arrays that the kernels read."""

from dataclasses import replace
from itertools import accumulate, chain

import numpy as np
from msgspec import Struct

from baton.core.protocol.limits import Limits
from baton.core.protocol.step import NO_BLOCK, Snapshot
from baton.kernels.steps import Batch, Ints
from baton.runner.rollback import Drafted
from baton.runner.stage import Pass


class Variant(Struct, frozen=True):
    """The variant of the model that a sequence runs on."""

    adapter_slot: int | None = None
    is_long: bool = False  # The sequence is beyond the model's `short_context`.


BASE = Variant()


class StateUse(Struct, frozen=True):
    """What a pass does with one sequence's recurrent state."""

    source: tuple[int, ...]
    num_accepted: int  # The source lacks this many tokens, which were drafts in the last pass.
    num_drafts: int
    saves: list[Snapshot]  # in the order of their positions


class Span(Struct, frozen=True):
    """One sequence's rows in a forward pass."""

    seat: int
    start: int
    tokens: list[int]
    logit_rows: range  # counted from its first
    variant: Variant = BASE
    state: StateUse | None = None


class BlockTables:
    """Each seat's block tables. A draft model shares them.

    An entry that has left its window keeps naming some block, which the kernels never read.
    """

    def __init__(self, limits: Limits) -> None:
        shape = (len(limits.windows), limits.num_seats, limits.max_blocks_per_seat)
        self._limits = limits
        self._blocks = np.zeros(shape, np.int32)
        self._lengths = [[0] * len(limits.windows) for _ in range(limits.num_seats)]

    @property
    def seat_buffers(self) -> dict[str, int]:
        return {"block tables": self._blocks.shape[1], "block counts": len(self._lengths)}

    def update(self, seat: int, tables: tuple[tuple[int, ...], ...]) -> None:
        lengths = self._lengths[seat]
        for index, table in enumerate(tables):
            if (known := lengths[index]) < len(table):
                new = [0 if block == NO_BLOCK else block for block in table[known:]]
                self._blocks[index, seat, known : len(table)] = new
                lengths[index] = len(table)

    def clear(self, seat: int) -> None:
        self._lengths[seat] = [0] * len(self._blocks)

    def gather(self, seats: list[int], length: int) -> Ints:
        return np.ascontiguousarray(self._blocks[:, seats, : self._limits.blocks_for(length)])


def make_pass(spans: list[Span], tables: BlockTables) -> Pass:
    lengths = [s.start + len(s.tokens) for s in spans]
    starts = [0, *accumulate(len(s.tokens) for s in spans)]
    rows = [at + row for s, at in zip(spans, starts, strict=False) for row in s.logit_rows]
    batch = Batch(
        tokens=np.fromiter(chain.from_iterable(s.tokens for s in spans), np.int32),
        row_starts=np.array(starts, np.int32),
        lengths=np.array(lengths, np.int32),
        block_tables=tables.gather([s.seat for s in spans], max(lengths)),
        logit_rows=np.array(rows, np.int32),
    )
    if any(span.variant != BASE for span in spans):
        batch = _add_variants(batch, [span.variant for span in spans])
    return _add_states(batch, spans) if spans[0].state else Pass(batch)


def _add_variants(batch: Batch, variants: list[Variant]) -> Batch:
    def unless_zero(values: list[int]) -> Ints:
        return np.array(values if any(values) else [], np.int32)

    adapters = [0 if v.adapter_slot is None else v.adapter_slot + 1 for v in variants]
    are_long = [int(variant.is_long) for variant in variants]
    return replace(batch, adapters=unless_zero(adapters), are_long=unless_zero(are_long))


def _add_states(batch: Batch, spans: list[Span]) -> Pass:
    sources, rows, targets, drafted = [], [], [], []
    for index, (span, first_row) in enumerate(zip(spans, batch.row_starts, strict=False)):
        assert span.state is not None
        sources.append(span.state.source)
        rows += [first_row + save.position - 1 - span.start for save in span.state.saves]
        targets += [save.blocks for save in span.state.saves]
        if span.state.num_accepted or span.state.num_drafts:
            drafted.append(
                Drafted(index, span.seat, span.state.num_accepted, span.state.num_drafts)
            )
    batch = replace(
        batch,
        state_sources=np.array(sources, np.int32),
        state_rows=np.array(rows, np.int32),
        state_targets=np.array(targets, np.int32).reshape(-1, len(sources[0])),
    )
    return Pass(batch, drafted)
