"""A matrix product, with its LoRA adapters and its sum over the tensor shards."""

from typing import Any

import torch
from torch import Tensor

from baton.kernels.options import Activation
from baton.kernels.weight import Weight
from baton.model.adapters import Factors
from baton.model.parts.forward import Forward
from baton.model.parts.loader import Loader, ReadWeight
from baton.model.shards import WHOLE, Shard
from baton.model.tensor_specs import LinearSpec, Split


class Linear:
    """With an activation, the outputs are an up projection and any gate, which it combines."""

    def __init__(
        self, spec: LinearSpec, load: Loader, activation: Activation | None = None
    ) -> None:
        self._spec = spec
        self._activation = activation
        self._kernels, self._shard, self._prefix = load.kernels, load.shard, load.prefix
        self._is_partial_sum = spec.split is Split.INPUTS and load.shard.tensor_size > 1
        self._adapters = load.kernels.new_adapter_slots()
        self._outputs = find_outputs(spec, load.shard)
        reads = {name: load.weight(f"{name}.weight", *shape) for name, shape in spec.shapes.items()}
        bias = load_bias(spec, load) if spec.has_bias else None
        if self._is_partial_sum and load.shard.tensor_index:
            bias = None  # A sum over the shards must have the bias only once.
        load.linears.append(self)
        self._matrix = self._kernels.keep(lambda: self._pack(reads, bias))

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        if forward.adapters is None:
            y = self._kernels.linear(x, self._matrix, self._activation)
        else:
            y = self._adapters.linear(x, self._matrix, self._activation, forward.adapters)
        return forward.sum_shards(y) if self._is_partial_sum else y

    def put_adapter(self, slot: int, factors: Factors) -> None:
        """Fuse the projections' factors: stack the A matrices, and make B block-diagonal."""
        self._adapters.clear(slot)  # Free the old adapter before the new one takes memory.
        shapes = self._spec.shapes
        if not any(self._prefix + name in factors for name in shapes):
            return
        a_parts, b_parts = [], []
        for name, (num_outputs, num_inputs) in shapes.items():
            of_rank_zero = torch.empty(0, num_inputs), torch.empty(num_outputs, 0)
            a, b = factors.get(self._prefix + name, of_rank_zero)
            a_parts.append(self._own_inputs(Weight.of(a)).codes)
            b_parts.append(b)
        rows = torch.block_diag(*b_parts).split([len(b) for b in b_parts])
        by_name = dict(zip(shapes, rows, strict=True))
        b = torch.cat([by_name[name][outputs] for name, outputs in self._outputs])
        self._adapters.put(slot, torch.cat(a_parts), b)

    def _pack(self, reads: dict[str, ReadWeight], bias: Tensor | None) -> Any:
        wholes = {name: self._own_inputs(read()) for name, read in reads.items()}
        weights = [wholes[name].select_outputs(outputs) for name, outputs in self._outputs]
        if self._activation and self._activation.is_gated:
            return self._kernels.pack_gated(weights[0], weights[1], bias)
        return self._kernels.pack_stacked(weights, bias)

    def _own_inputs(self, weight: Weight) -> Weight:
        return self._shard.cut_inputs(weight) if self._is_partial_sum else weight


def find_outputs(spec: LinearSpec, shard: Shard) -> list[tuple[str, slice | Tensor]]:
    """This shard's part of each section, as the name of its projection and its rows there."""
    found: list[tuple[str, slice | Tensor]] = []
    for projection, index, is_sharded in spec.sections():
        sizes, own = projection.sections, shard if is_sharded else WHOLE
        if (num_rounds := projection.num_rounds) == 1:
            found.append((projection.name, own.part_of(sizes[index], sum(sizes[:index]))))
        else:
            rounds = torch.arange(sum(sizes)).view(num_rounds, -1)
            rows = rounds.split([size // num_rounds for size in sizes], dim=1)[index]
            found.append((projection.name, own.cut(rows.flatten(), 0)))
    return found


def load_bias(spec: LinearSpec, load: Loader) -> Tensor:
    wholes = {name: load.take(f"{name}.bias", shape[0]) for name, shape in spec.shapes.items()}
    return torch.cat([wholes[name][outputs] for name, outputs in find_outputs(spec, load.shard)])
