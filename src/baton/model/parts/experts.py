"""The feed-forward part of a mixture of experts.

Every tensor shard has the whole router, and its share of the width of every expert.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import repeat
from operator import call
from typing import Any

import torch
from torch import Tensor

from baton.kernels.weight import Weight
from baton.model.parts.forward import Forward
from baton.model.parts.loader import Loader, ReadWeight
from baton.model.parts.mlp import Mlp
from baton.model.spec import ExpertsSpec

_ROUTER, _EXPERTS = "mlp.gate", "mlp.experts"

_ReadGateUp = Callable[[], Iterable[Weight]]


class Experts:
    def __init__(self, spec: ExpertsSpec, load: Loader) -> None:
        self._spec = spec
        self._kernels = kernels = load.kernels
        count = spec.num_experts
        # The router keeps the checkpoint's dtype, since rounding it would change its choices.
        router = load.take(f"{_ROUTER}.weight", count, spec.hidden_size)
        bias = load.take(f"{_ROUTER}.bias", count) if spec.has_biases else None
        self._router = kernels.keep(partial(kernels.pack, router, bias))
        self._choice_bias = load.vector(spec.choice_bias, count) if spec.choice_bias else None
        self._experts = kernels.pack_experts(list(_pack_each(spec, load)))
        self._shared = Mlp(spec.shared, load) if spec.shared else None
        self.linears = self._shared.linears if self._shared else ()

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        kernels, spec = self._kernels, self._spec
        ids, weights = kernels.route(
            kernels.logits(x, self._router), spec.routing, self._choice_bias
        )
        y = forward.sum_shards(kernels.mix_experts(x, self._experts, spec.activation, ids, weights))
        return y.add_(self._shared(x, forward)) if self._shared else y


def _pack_each(spec: ExpertsSpec, load: Loader) -> Iterator[tuple[Any, Any]]:
    """This shard's gate-and-up matrix and down matrix of each expert."""
    kernels, own = load.kernels, load.shard.part_of(spec.width)

    def pack_gated(read: _ReadGateUp, bias: Tensor | None) -> Any:
        gate, up = read()
        return kernels.pack_gated(gate.select_outputs(own), up.select_outputs(own), bias)

    def pack_down(read: ReadWeight, bias: Tensor | None) -> Any:
        return kernels.pack(load.shard.cut_inputs(read()), bias)

    biases = _read_biases(spec, load) if spec.has_biases else repeat((None, None))
    for (gate_up, down), (gate_up_bias, down_bias) in zip(_find(spec, load), biases, strict=False):
        yield (
            kernels.keep(partial(pack_gated, gate_up, gate_up_bias)),
            kernels.keep(partial(pack_down, down, down_bias)),
        )


def _find(spec: ExpertsSpec, load: Loader) -> Iterator[tuple[_ReadGateUp, ReadWeight]]:
    """A checkpoint has either two tensors that stack all the experts, or three for each expert."""
    count, hidden, width = spec.num_experts, spec.hidden_size, spec.width
    if spec.is_input_major or load.has(f"{_EXPERTS}.gate_up_proj"):
        take = partial(load.weight, is_transposed=spec.is_input_major)
        gate_up = take(f"{_EXPERTS}.gate_up_proj", count, 2 * width, hidden)
        down = take(f"{_EXPERTS}.down_proj", count, hidden, width)
        interleaved = slice(0, None, 2), slice(1, None, 2)
        halves = interleaved if spec.is_input_major else (slice(width), slice(width, None))
        for index in range(count):
            yield partial(_split, partial(gate_up, index), halves), partial(down, index)
    else:
        for index in range(count):
            gate = load.weight(f"{_EXPERTS}.{index}.gate_proj.weight", width, hidden)
            up = load.weight(f"{_EXPERTS}.{index}.up_proj.weight", width, hidden)
            down = load.weight(f"{_EXPERTS}.{index}.down_proj.weight", hidden, width)
            yield partial(map, call, (gate, up)), down


def _split(read: ReadWeight, halves: Iterable[slice]) -> Iterable[Weight]:
    return map(read().select_outputs, halves)


def _read_biases(spec: ExpertsSpec, load: Loader) -> Iterator[tuple[Tensor, Tensor | None]]:
    """This shard's biases of each expert: the gate's and up's together, and the down's."""
    gate_up = load.take(f"{_EXPERTS}.gate_up_proj_bias", spec.num_experts, 2 * spec.width)
    down = load.take(f"{_EXPERTS}.down_proj_bias", spec.num_experts, spec.hidden_size)
    halves = (gate_up[:, 0::2], gate_up[:, 1::2]) if spec.is_input_major else gate_up.chunk(2, 1)
    gate_up = torch.cat([load.shard.cut(half, 1) for half in halves], 1)
    # The sum over the shards must have the down bias only once.
    return zip(gate_up, repeat(None) if load.shard.tensor_index else down, strict=False)
