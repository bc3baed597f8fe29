"""What the parts share during one forward pass."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from baton.kernels.steps import PassPlan, StatePlan

Advance = Callable[[Tensor, StatePlan], Tensor]
"""Takes a recurrent layer's state through rows of its projected inputs."""


@dataclass(frozen=True)
class DraftRows:
    """Each recurrent layer leaves its inputs for these rows here. See `runner/rollback.py`."""

    rows: Tensor
    inputs: dict[Advance, Tensor] = field(default_factory=dict)


def never() -> bool:
    return False


@dataclass(frozen=True)
class Forward(PassPlan):
    draft_rows: DraftRows | None = None
    sum_shards: Callable[[Tensor], Tensor] = lambda term: term  # over the tensor shards
    # With expert parallelism, this gets the outputs of each row's experts. See `ExpertExchange`.
    exchange: Callable[[Any, Tensor, Tensor], Tensor] | None = None
    is_abandoned: Callable[[], bool] = never  # Then the remaining layers are skipped.
    # What several layers need of each row, such as its rotation, by whatever computes it.
    shared: dict[object, Tensor] = field(default_factory=dict)
    taps: dict[int, Tensor] = field(default_factory=dict)  # for a drafter: some layers' inputs
