"""The feed-forward part of a mixture of experts.

Every tensor shard has the whole router, and its share of the width of every expert. With expert
parallelism it holds only some of the experts, and the other members of its group run the rest.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import repeat
from operator import call
from typing import Any

import torch
from torch import Tensor

from baton.errors import SetupError
from baton.kernels.weight import Weight
from baton.model.part_specs import ExpertsSpec
from baton.model.parts.forward import Forward
from baton.model.parts.linear import Linear
from baton.model.parts.loader import Loader, ReadWeight
from baton.model.parts.mlp import Mlp

_ROUTER, _EXPERTS = "mlp.gate", "mlp.experts"

_ReadGateUp = Callable[[], Iterable[Weight]]


class ExpertShare:
    """The experts of one layer that this rank holds."""

    def __init__(self, spec: ExpertsSpec, load: Loader) -> None:
        self.layer, self.num_experts = load.layer, spec.num_experts
        self.width = spec.widening.num_inputs if spec.widening else spec.hidden_size  # of a row
        self._kernels, self._activation = load.kernels, spec.activation
        self._num_members = load.shard.num_members
        matrices = list(_pack_own(spec, load, self.width))
        self._count, self._experts = len(matrices), load.kernels.pack_experts(matrices)

    def mix(self, x: Tensor, ids: Tensor, weights: Tensor, forward: Forward) -> Tensor:
        """For each row, the weighted sum of its experts' outputs, wherever those experts are."""
        if self._num_members == 1:
            return self._kernels.mix_experts(x, self._experts, self._activation, ids, weights)
        outputs = (forward.exchange or ExpertShare._rehearse)(self, x, ids)
        total = torch.zeros_like(x, dtype=torch.float32)
        for terms in (outputs * weights[:, :, None]).unbind(1):  # in the kernels' own order
            total += terms
        return total.to(x.dtype)

    def run(self, x: Tensor, ids: Tensor) -> Tensor:
        """Run each row through one expert. The ids count from this share's first expert."""
        ids, ones = ids.int()[:, None], torch.ones(len(x), 1, device=x.device)
        return self._kernels.mix_experts(x, self._experts, self._activation, ids, ones)

    def _rehearse(self, x: Tensor, ids: Tensor) -> Tensor:
        """Take the memory of the largest exchange, in a warm-up before the group has formed."""
        rows = x.repeat(ids.shape[1] * self._num_members, 1)
        outputs = self.run(rows, ids.flatten().repeat(self._num_members) % self._count)
        return outputs[: ids.numel()].view(*ids.shape, -1)


class Experts:
    def __init__(self, spec: ExpertsSpec, load: Loader) -> None:
        self._spec = spec
        self._kernels = kernels = load.kernels
        count = spec.num_experts
        # The router does not follow --dtype on the CPU, since rounding would change its choices.
        router = load.take(f"{_ROUTER}.weight", count, spec.hidden_size)
        bias = load.take(f"{_ROUTER}.bias", count) if spec.has_biases else None
        self._router = kernels.keep(partial(kernels.pack, router, bias))
        self._choice_bias = load.vector(spec.choice_bias, count) if spec.choice_bias else None
        self._choice_table = _read_choices(spec, load)
        self._share = load.expert_shares[load.layer] = ExpertShare(spec, load)
        self._shared = Mlp(spec.shared, load) if spec.shared else None
        self._scales = load.vector(spec.scales, count) if spec.scales else None
        self._router_norm, self._norm = map(load.any_norm, (spec.router_norm, spec.expert_norm))
        self._narrowing, self._widening, self._shared_gate = (
            Linear(own, load) if own else None
            for own in (spec.narrowing, spec.widening, spec.shared_gate)
        )

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        kernels, spec = self._kernels, self._spec
        routed = kernels.normalize(x, self._router_norm) if self._router_norm else x
        logits = kernels.logits(routed, self._router)
        if self._choice_table is None:
            ids, weights = kernels.route(logits, spec.routing, self._choice_bias)
        else:
            named = self._choice_table[forward.rows.tokens]
            order, weights = kernels.route(logits.gather(1, named), spec.routing, None)
            ids = named.gather(1, order.long()).to(order.dtype)
        if self._scales is not None:
            weights *= self._scales[ids]
        y = kernels.normalize(x, self._norm) if self._norm else x
        y = self._narrowing(y, forward) if self._narrowing else y
        y = forward.sum_shards(self._share.mix(y, ids, weights, forward))
        y = self._widening(y, forward).clone() if self._widening else y
        return y.add_(self._run_shared(self._shared, x, forward)) if self._shared else y

    def _run_shared(self, shared: Mlp, x: Tensor, forward: Forward) -> Tensor:
        if self._shared_gate is None:
            return shared(x, forward)
        gate = self._kernels.sigmoid(self._shared_gate(x, forward))
        return shared(x, forward).mul_(gate)


def _read_choices(spec: ExpertsSpec, load: Loader) -> Tensor | None:
    if spec.choice_table is None:
        return None
    table = load.take(spec.choice_table, load.vocab_size, spec.routing.top_k)
    if table.min() < 0 or table.max() >= spec.num_experts:
        raise SetupError(f"{load.prefix}{spec.choice_table} names experts that do not exist.")
    return table.to(load.kernels.device, torch.int64, copy=True)


def _pack_own(spec: ExpertsSpec, load: Loader, hidden: int) -> Iterator[tuple[Any, Any]]:
    """This shard's gate-and-up matrix and down matrix of each expert that its worker holds.

    The tensors of the other experts are taken too, so that all members have one fingerprint.
    """
    kernels, own = load.kernels, load.shard.part_of(spec.width)

    def pack_gated(read: _ReadGateUp, bias: Tensor | None) -> Any:
        *gate, up = (weight.select_outputs(own) for weight in read())
        return kernels.pack_gated(gate[0], up, bias) if gate else kernels.pack(up, bias)

    def pack_down(read: ReadWeight, bias: Tensor | None) -> Any:
        return kernels.pack(load.shard.cut_inputs(read()), bias)

    biases = _read_biases(spec, load) if spec.has_biases else repeat((None, None))
    held = range(spec.num_experts)[load.shard.experts_of(load.shard.member, spec.num_experts)]
    each = zip(_find(spec, load, hidden), biases, strict=False)
    for index, ((gate_up, down), (gate_up_bias, down_bias)) in enumerate(each):
        if index in held:
            yield (
                kernels.keep(partial(pack_gated, gate_up, gate_up_bias)),
                kernels.keep(partial(pack_down, down, down_bias)),
            )


def _find(spec: ExpertsSpec, load: Loader, hidden: int) -> Iterator[tuple[_ReadGateUp, ReadWeight]]:
    """A checkpoint has either two tensors that stack all the experts, or some for each expert."""
    count, width = spec.num_experts, spec.width
    names = ("gate", "up") if spec.activation.is_gated else ("up",)
    stack = f"{_EXPERTS}.{'_'.join(names)}_proj"
    if load.has(stack):
        take = partial(load.weight, is_transposed=spec.is_input_major)
        gate_up = take(stack, count, len(names) * width, hidden)
        down = take(f"{_EXPERTS}.down_proj", count, hidden, width)
        interleaved = slice(0, None, 2), slice(1, None, 2)
        halves = interleaved if spec.is_input_major else (slice(width), slice(width, None))
        for index in range(count):
            yield (
                partial(_split, partial(gate_up, index), halves[: len(names)]),
                partial(down, index),
            )
    else:
        for prefix in (f"{_EXPERTS}.{index}." for index in range(count)):
            reads = [load.weight(f"{prefix}{name}_proj.weight", width, hidden) for name in names]
            yield partial(map, call, reads), load.weight(f"{prefix}down_proj.weight", hidden, width)


def _split(read: ReadWeight, halves: Iterable[slice]) -> Iterable[Weight]:
    return map(read().select_outputs, halves)


def _read_biases(spec: ExpertsSpec, load: Loader) -> Iterator[tuple[Tensor, Tensor | None]]:
    """This shard's biases of each expert: the gate's and up's together, and the down's."""
    count, width, hidden = spec.num_experts, spec.width, spec.hidden_size
    if load.has(name := f"{_EXPERTS}.gate_up_proj_bias"):
        both, down = (
            load.take(name, count, 2 * width),
            load.take(f"{_EXPERTS}.down_proj_bias", count, hidden),
        )
        halves = [both[:, 0::2], both[:, 1::2]] if spec.is_input_major else [*both.chunk(2, 1)]
    else:
        *halves, down = (
            torch.stack([load.take(f"{_EXPERTS}.{i}.{kind}_proj.bias", size) for i in range(count)])
            for kind, size in (("gate", width), ("up", width), ("down", hidden))
        )
    gate_up = torch.cat([load.shard.cut(half, 1) for half in halves], 1)
    # The sum over the shards must have the down bias only once.
    return zip(gate_up, repeat(None) if load.shard.tensor_index else down, strict=False)
