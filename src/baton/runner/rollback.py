"""Keeps rejected drafts out of the recurrent state.

A pass saves a sequence's state as it is before the drafts, and keeps what each recurrent layer got
for the draft rows. The sequence's next pass first takes the state through those of the rows that
were accepted. That repeats no matrix product, and needs no copy of the state for each draft.
A rank keeps the draft rows of one whole pass at most, and those of one sequence for each seat.
"""

from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from baton.kernels.interface import Backend
from baton.kernels.steps import Batch
from baton.model.parts.forward import Advance, DraftRows


class Drafted(Struct, frozen=True, array_like=True):
    """A sequence of a batch that has drafts, or whose last drafts were partly accepted."""

    index: int
    seat: int
    num_accepted: int  # of the drafts of its last pass
    num_drafts: int  # Its last rows in this pass are drafts.


class Rollback:
    def __init__(self, kernels: Backend, memory: Tensor) -> None:
        self._kernels = kernels
        self._memory = memory
        self._newest: dict[int, tuple[DraftRows, slice]] = {}  # by seat, with its rows there
        self._older: dict[int, dict[Advance, Tensor]] = {}  # by seat

    def prepare(self, batch: Batch, drafted: list[Drafted]) -> DraftRows | None:
        """Bring the states up to the batch's first rows. Returns the rows for the pass to keep."""
        if behind := [sequence for sequence in drafted if sequence.num_accepted]:
            self._replay(batch, behind)
        for sequence in drafted:
            self._newest.pop(sequence.seat, None)
            self._older.pop(sequence.seat, None)
        for seat in self._newest:  # A view would keep all other sequences' rows in memory.
            self._older[seat] = {key: rows.clone() for key, rows in self._inputs_of(seat).items()}
        ends = batch.row_starts[1:]
        rows = [row for s in drafted for row in range(ends[s.index] - s.num_drafts, ends[s.index])]
        kept = DraftRows(self._kernels.upload(np.array(rows, np.int64)))
        spans = pairwise(accumulate((sequence.num_drafts for sequence in drafted), initial=0))
        self._newest = {
            s.seat: (kept, slice(*span)) for s, span in zip(drafted, spans, strict=True)
        }
        return kept if rows else None

    def _replay(self, batch: Batch, behind: list[Drafted]) -> None:
        indices = [sequence.index for sequence in behind]
        starts = np.array([0, *accumulate(s.num_accepted for s in behind)], np.int32)
        replay = replace(
            batch,
            tokens=np.zeros(starts[-1], np.int32),
            row_starts=starts,
            lengths=(batch.lengths - np.diff(batch.row_starts))[indices],
            state_sources=batch.state_sources[indices],
            state_rows=starts[1:] - 1,
            state_targets=batch.state_sources[indices],
        )
        plan = self._kernels.plan_state(replay, self._memory)
        kept = [(self._inputs_of(sequence.seat), sequence.num_accepted) for sequence in behind]
        for advance in kept[0][0]:
            advance(torch.cat([inputs[advance][:count] for inputs, count in kept]), plan)

    def _inputs_of(self, seat: int) -> dict[Advance, Tensor]:
        if seat not in self._newest:
            return self._older[seat]
        kept, own = self._newest[seat]
        return {advance: rows[own] for advance, rows in kept.inputs.items()}
