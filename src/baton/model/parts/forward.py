"""What the parts share during one forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from baton.kernels.interface import Plan


@dataclass(frozen=True)
class Forward:
    plans: Sequence[Plan]  # one for each group of the rank's cache
    adapter_rows: Sequence[tuple[int, Tensor]] = ()  # each adapter slot in use, with its rows
    long_rows: Tensor | None = None  # the rows of sequences beyond the model's `short_context`
    sum_shards: Callable[[Tensor], Tensor] = lambda term: term  # over the tensor shards
    is_abandoned: Callable[[], bool] = lambda: False  # Then the remaining layers are skipped.
    by_position: dict[object, Tensor] = field(default_factory=dict)  # rotations, for all layers
