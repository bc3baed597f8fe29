"""The tensors of a part as plain data: their names, their sizes, and how shards divide them.

Names are relative to their layer, and are those that Llama uses wherever Llama has such a tensor.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto


class Split(Enum):
    """What the tensor shards divide."""

    OUTPUTS = auto()
    INPUTS = auto()
    NOTHING = auto()


@dataclass(frozen=True)
class NormSpec:
    """An RMS norm, whose gain is `factor` * (its weight + `offset`)."""

    name: str | None  # Without one, the gain is 1.
    width: int
    eps: float
    offset: float = 0.0
    factor: float = 1.0


@dataclass(frozen=True)
class Projection:
    """One weight in a checkpoint. It may stack sections, such as queries, keys and values."""

    name: str
    sections: tuple[int, ...]  # the number of outputs of each
    num_rounds: int = 1  # The sections repeat this often, such as once for each head.
    replicated: tuple[int, ...] = ()  # Every tensor shard has all of these sections.


@dataclass(frozen=True)
class LinearSpec:
    """Projections of one input, which run as one matrix."""

    projections: tuple[Projection, ...]
    num_inputs: int
    has_bias: bool
    split: Split
    order: tuple[int, ...] | None = None  # of all the sections in the output, if not as they come

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        return {p.name: (sum(p.sections), self.num_inputs) for p in self.projections}

    def sections(self) -> Iterator[tuple[Projection, int, bool]]:
        """For each section of the output: its projection, its index there, and if it is sharded."""
        listed = [(p, index) for p in self.projections for index in range(len(p.sections))]
        for projection, index in (listed[i] for i in self.order or range(len(listed))):
            yield (
                projection,
                index,
                self.split is Split.OUTPUTS and index not in projection.replicated,
            )
