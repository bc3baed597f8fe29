"""What the kernels know of a step: its rows, and where its sequences have their caches."""

from dataclasses import dataclass, field

import numpy as np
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
    # The state after each of these rows, which never fall, is saved in the blocks of its target.
    state_rows: Ints = field(default_factory=lambda: np.empty(0, np.int32))
    state_targets: Ints = field(default_factory=lambda: np.empty((0, 0), np.int32))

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
    table_width: int
    vocab_size: int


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
    def keys(self) -> Tensor:
        return self.planes["latent" if self.is_latent else "keys"]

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
    """A batch for the layers with recurrent state."""

    batch: Batch
    memory: Tensor  # the whole pool, as [block, byte]
