"""What the kernels know of a step: its rows, and where its sequences have their caches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int32]


@dataclass(frozen=True)
class Batch:
    """The rows of one step, in host memory. A sequence's rows are its newest tokens, in order."""

    tokens: Ints  # [rows]
    row_starts: Ints  # [sequences + 1]
    lengths: Ints  # [sequences], the tokens in each, this step's included
    # [tables, sequences, width]. An entry beyond a length or before a window names any block.
    block_tables: Ints
    logit_rows: Ints  # the rows whose logits are wanted; may be empty
    # A sequence's recurrent state starts from its source's blocks, or from zero at position 0.
    state_sources: Ints = field(default_factory=lambda: np.empty((0, 0), np.int32))
    # The state after each of these rows is saved in its target's blocks. The rows are sorted.
    state_rows: Ints = field(default_factory=lambda: np.empty(0, np.int32))
    state_targets: Ints = field(default_factory=lambda: np.empty((0, 0), np.int32))
    # These two have an entry for each sequence, or are empty if all entries would be zero.
    adapters: Ints = field(default_factory=lambda: np.empty(0, np.int32))  # its slot plus one
    are_long: Ints = field(default_factory=lambda: np.empty(0, np.int32))  # see `PassPlan.is_long`

    def for_each_row(self, of_sequences: Ints) -> Ints:
        """Repeat each sequence's value for all its rows. An empty array stays empty."""
        return of_sequences.repeat(np.diff(self.row_starts)) if len(of_sequences) else of_sequences

    def save_starts(self) -> Ints:
        """For each sequence, where its part of `state_rows` begins; and then the end of all."""
        return np.searchsorted(self.state_rows, self.row_starts).astype(np.int32)

    def positions(self) -> Ints:
        if len(self.tokens) == len(self.lengths):  # Most steps have one row for each sequence.
            return self.lengths - np.int32(1)
        offsets = np.repeat(self.lengths - self.row_starts[1:], np.diff(self.row_starts))
        return (np.arange(len(self.tokens)) + offsets).astype(np.int32)


@dataclass(frozen=True)
class StepShape:
    """The largest step there can be, for back ends that set buffers aside."""

    num_rows: int
    num_sequences: int
    num_tables: int
    table_width: int
    state_blocks: int  # in one sequence's recurrent state
    num_adapters: int


@dataclass(frozen=True)
class Cache:
    """The paged memory of one `CacheGroup`. Each plane is [layers, blocks, block_size, *shape].

    The strides are the back end's choice. A slot that was never written may hold anything, NaN
    included, as may a block that has left the window.
    """

    planes: dict[str, Tensor]
    table: int = 0  # which of a batch's block tables it uses

    @property
    def is_latent(self) -> bool:
        return "latent" in self.planes

    @property
    def has_entries(self) -> bool:
        """Whether it is one plane for sparse attention, which `attend` does not read."""
        return not self.is_latent and "keys" not in self.planes

    @property
    def keys(self) -> Tensor:
        return next(iter(self.planes.values()))

    @property
    def values(self) -> Tensor:
        return self.planes["latent" if self.is_latent else "values"]


@dataclass(frozen=True)
class Rows:
    """A batch on the device."""

    tokens: Tensor
    positions: Tensor
    logit_rows: Tensor


@dataclass(frozen=True)
class Plan(Rows):
    """A batch for one cache. A back end adds what it derives once for all layers."""

    cache: Cache


@dataclass(frozen=True)
class StatePlan(Rows):
    """A batch for the layers with recurrent state. `Batch` explains the fields."""

    memory: Tensor  # the whole pool, as [block, byte]
    row_starts: Tensor
    lengths: Tensor
    state_sources: Tensor
    save_starts: Tensor
    state_rows: Tensor
    state_targets: Tensor


@dataclass(frozen=True)
class PassPlan:
    """All that the layers of one rank need to know of a batch."""

    plans: Sequence[Plan]  # one for each paged group of the rank's cache
    state: StatePlan | None = None  # if the rank has recurrent layers
    adapters: Any = None  # what the back end's `AdapterSlots` need, if any row has an adapter
    # For each row, whether its sequence is beyond the model's `short_context`. None if none is.
    is_long: Tensor | None = None

    @property
    def rows(self) -> Rows:
        return self.state or self.plans[0]


class Outputs(NamedTuple):
    """The results of a forward pass on one rank."""

    logits: Tensor | None = None  # for the logit rows
    hidden: Tensor | None = None  # for all rows; the next pipeline stage or a drafter takes them


class Graph(NamedTuple):
    """A recorded pass, whose plan holds the present batch and some rows of padding."""

    plan: PassPlan
    replay: Callable[[], Outputs]  # The outputs have no padding. They last until the next replay.


@dataclass(frozen=True)
class EntryPlan(Plan):
    """A batch for a cache that has entries. It is the same on all back ends."""

    batch: Batch
    tables: Tensor  # [sequences, width]
    sequences: Tensor  # the sequence of each row

    @classmethod
    def of(cls, batch: Batch, cache: Cache, upload: Callable[[Ints], Tensor]) -> "EntryPlan":
        sequences = batch.for_each_row(np.arange(len(batch.lengths), dtype=np.int32))
        tokens, positions, logit_rows = map(
            upload, (batch.tokens, batch.positions(), batch.logit_rows)
        )
        tables = upload(np.ascontiguousarray(batch.block_tables[cache.table]))
        return cls(tokens, positions, logit_rows, cache, batch, tables, upload(sequences))


class Entries:
    """One layer's vectors in a cache. Entry i stands for the `ratio` tokens from i * ratio on.

    It lies in those tokens' slots, and is written with the last of them. The block size must be a
    multiple of `ratio`, so that a full block has only whole entries.
    """

    def __init__(self, plan: EntryPlan, layer: int, width: int, ratio: int = 1) -> None:
        self.plan, self._ratio = plan, ratio
        slots = plan.cache.keys[layer]
        self.stride = ratio * slots.shape[3]  # the elements from one entry to the next
        self.pages = slots.view(len(slots), slots.shape[1] // ratio, -1)[..., :width]

    @property
    def num_complete(self) -> Tensor:
        """For each row, the entries that are complete with its token."""
        return (self.plan.positions + 1) // self._ratio

    @property
    def most_complete(self) -> int:
        return int(self.plan.batch.lengths.max()) // self._ratio

    def newest(self, count: int) -> Tensor:
        """The ids of each row's newest entries, rising. They are negative where there is none."""
        ends = self.num_complete
        return ends[:, None] + torch.arange(-count, 0, dtype=ends.dtype, device=ends.device)

    def write(self, rows: Tensor, vectors: Tensor) -> None:
        """Write the newest entry of each of these rows. Too large a value saturates."""
        limit = min(torch.finfo(self.pages.dtype).max, torch.finfo(vectors.dtype).max)
        places = self._locate(rows, self.num_complete[rows, None] - 1)
        self.pages[places] = vectors.clamp(-limit, limit).to(self.pages.dtype)[:, None]

    def read(self, rows: Tensor | slice, ids: Tensor) -> Tensor:
        """[row, id, element], with zeros for a negative id."""
        return self.pages[self._locate(rows, ids.clamp(min=0))].where(ids[:, :, None] >= 0, 0)

    def _locate(self, rows: Tensor | slice, ids: Tensor) -> tuple[Tensor, Tensor]:
        per_block = self.pages.shape[1]
        return self.plan.tables[self.plan.sequences[rows, None], ids // per_block], ids % per_block
