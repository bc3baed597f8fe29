"""A matrix product, with its LoRA adapters and its sum over the tensor shards."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from baton.kernels.options import Activation
from baton.kernels.weight import Weight
from baton.model.adapters import Factors
from baton.model.parts.forward import Forward
from baton.model.parts.loader import Loader, ReadWeight
from baton.model.shards import WHOLE
from baton.model.spec import LinearSpec, Projection, Split


@dataclass(frozen=True)
class _LowRank:
    """An adapter adds b(a(x)) to the product."""

    a: Any
    b: Any


class Linear:
    """With an activation, the outputs are a gate and an up projection, which it combines."""

    def __init__(
        self, spec: LinearSpec, load: Loader, activation: Activation | None = None
    ) -> None:
        self._spec = spec
        self._activation = activation
        self._kernels, self._shard, self._prefix = load.kernels, load.shard, load.prefix
        self._is_partial_sum = spec.split is Split.INPUTS and load.shard.tensor_size > 1
        self._adapters: dict[int, _LowRank] = {}  # by slot
        reads, biases = [], []
        for projection in spec.projections:
            name, shape = projection.name, spec.shapes[projection.name]
            reads.append(load.weight(f"{name}.weight", *shape))
            if spec.has_bias:
                whole = load.take(f"{name}.bias", shape[0])
                biases += [whole[outputs] for outputs in self._own_outputs(projection)]
        # A sum over the shards must have the bias only once.
        has_bias = biases and not (self._is_partial_sum and load.shard.tensor_index)
        bias = torch.cat(biases) if has_bias else None
        self._matrix = self._kernels.keep(lambda: self._pack(reads, bias))

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        if forward.adapter_rows:
            y = self._multiply_with_adapters(x, forward)
        else:
            y = self._kernels.linear(x, self._matrix, self._activation)
        return forward.sum_shards(y) if self._is_partial_sum else y

    def put_adapter(self, slot: int, factors: Factors) -> None:
        """Fuse the projections' factors: stack the A matrices, and make B block-diagonal."""
        self._adapters.pop(slot, None)  # Free the old adapter before the new one takes memory.
        shapes = self._spec.shapes
        if not any(self._prefix + name in factors for name in shapes):
            return
        a_parts, b_parts = [], []
        for projection in self._spec.projections:
            num_outputs, num_inputs = shapes[projection.name]
            of_rank_zero = torch.empty(0, num_inputs), torch.empty(num_outputs, 0)
            a, b = factors.get(self._prefix + projection.name, of_rank_zero)
            a_parts.append(self._own_inputs(Weight.of(a)).codes)
            b_parts.append(torch.cat([b[outputs] for outputs in self._own_outputs(projection)]))
        pack = self._kernels.pack
        self._adapters[slot] = _LowRank(pack(torch.cat(a_parts)), pack(torch.block_diag(*b_parts)))

    def _pack(self, reads: list[ReadWeight], bias: Tensor | None) -> Any:
        weights: list[Weight] = []
        for projection, read in zip(self._spec.projections, reads, strict=True):
            weights += map(self._own_inputs(read()).select_outputs, self._own_outputs(projection))
        if self._activation is None:
            return self._kernels.pack_stacked(weights, bias)
        return self._kernels.pack_gated(weights[0], weights[1], bias)

    def _multiply_with_adapters(self, x: Tensor, forward: Forward) -> Tensor:
        linear, updates = self._kernels.linear, []
        for slot, rows in forward.adapter_rows:
            if adapter := self._adapters.get(slot):
                inner = linear(x[rows], adapter.a).clone()  # The next call may reuse its buffer.
                updates.append((rows, linear(inner, adapter.b).clone()))
        if not updates:
            return linear(x, self._matrix, self._activation)
        y = linear(x, self._matrix)
        for rows, update in updates:
            y[rows] += update
        return y if self._activation is None else self._kernels.activate(y, self._activation)

    def _own_inputs(self, weight: Weight) -> Weight:
        return self._shard.cut_inputs(weight) if self._is_partial_sum else weight

    def _own_outputs(self, projection: Projection) -> list[slice]:
        """This shard's part of each section."""
        shard = WHOLE if self._spec.split is Split.INPUTS else self._shard
        starts = accumulate(projection.sections, initial=0)
        return list(map(shard.part_of, projection.sections, starts))
