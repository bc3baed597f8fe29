"""The mixers with recurrent state: a gated convolution, the gated delta rule, and Mamba 2."""

from dataclasses import replace

import torch
from torch import Tensor

from baton.kernels.interface import Convolution, Recurrence
from baton.kernels.steps import StatePlan
from baton.model.part_specs import GatedConvolutionSpec, LinearAttentionSpec, RecurrentSpec
from baton.model.parts.forward import Advance, Forward
from baton.model.parts.linear import Linear, find_outputs, load_bias
from baton.model.parts.loader import Loader
from baton.model.parts.norms import ShardedNorms, normalize_each


class GatedConvolution:
    def __init__(self, spec: GatedConvolutionSpec, load: Loader) -> None:
        self._kernels = load.kernels
        self._input, self._output = Linear(spec.input, load), Linear(spec.output, load)
        self._convolution = _load_convolution(spec, load, has_silu=False)

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        return self._output(_run(self._advance, self._input(x, forward), forward), forward)

    def _advance(self, inputs: Tensor, plan: StatePlan) -> Tensor:
        before, after, x = inputs.chunk(3, dim=1)
        return self._kernels.convolve(before * x, self._convolution, plan).mul_(after)


class LinearAttention:
    def __init__(self, spec: LinearAttentionSpec, load: Loader) -> None:
        self._kernels, num_shards = load.kernels, load.shard.tensor_size
        self._input, self._output = Linear(spec.input, load), Linear(spec.output, load)
        self._convolution = convolution = _load_convolution(spec, load, has_silu=True)

        def for_each_head(name: str) -> Tensor:
            return load.own_vector(spec.prefix + name, spec.num_heads)

        self._recurrence = Recurrence(
            num_heads=spec.num_heads // num_shards,
            num_key_heads=max(1, spec.num_key_heads // num_shards),
            key_dim=spec.key_dim,
            value_dim=spec.value_dim,
            rate=for_each_head("A_log").double().exp().float(),
            step_bias=for_each_head("dt_bias"),
            step_limits=spec.step_limits,
            skip=None if spec.is_delta else for_each_head("D"),
            norm=load.norm(spec.norm) if spec.is_delta else None,
            offset=convolution.offset + convolution.weight[1:].nbytes,
        )
        self._norm = None if spec.is_delta else _GroupNorm(spec, load)

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        y = _run(self._advance, self._input(x, forward), forward)
        return self._output(self._norm(y, forward) if self._norm else y, forward)

    def _advance(self, inputs: Tensor, plan: StatePlan) -> Tensor:
        qkv = self._kernels.convolve(inputs, self._convolution, plan)
        return self._kernels.scan(qkv, inputs, self._recurrence, plan)


class _GroupNorm:
    """Mamba's norm over the outputs of each key head. A single one spans all tensor shards."""

    def __init__(self, spec: LinearAttentionSpec, load: Loader) -> None:
        self._kernels, self._across_shards = load.kernels, None
        if spec.num_key_heads < load.shard.tensor_size:
            self._across_shards = ShardedNorms([spec.norm], load)
        else:
            self._gain = load.shard.cut(load.norm(spec.norm).weight, 0)
            width = spec.norm.width // spec.num_key_heads
            self._norm = load.norm(replace(spec.norm, name=None, width=width))

    def __call__(self, y: Tensor, forward: Forward) -> Tensor:
        if self._across_shards:
            self._across_shards.apply(y, forward)
            return y
        return torch.mul(normalize_each(self._kernels, y, self._norm), self._gain, out=y)


def _run(advance: Advance, inputs: Tensor, forward: Forward) -> Tensor:
    assert forward.state is not None
    if drafts := forward.draft_rows:
        drafts.inputs[advance] = inputs[drafts.rows]
    return advance(inputs, forward.state)


def _load_convolution(spec: RecurrentSpec, load: Loader, *, has_silu: bool) -> Convolution:
    ((name, (num_channels, num_taps)),) = spec.convolution.shapes.items()
    whole = load.take(f"{name}.weight", num_channels, 1, num_taps)[:, 0]
    weight = torch.cat([whole[own] for _, own in find_outputs(spec.convolution, load.shard)])
    bias = load_bias(spec.convolution, load) if spec.convolution.has_bias else weight[:, 0] * 0
    weight, bias = (t.to(load.kernels.device, torch.float32).contiguous() for t in (weight.T, bias))
    return Convolution(weight, bias, has_silu, load.cache.locate_state(load.layer))
