"""The mixer of a transformer layer: attention over a paged cache of keys and values."""

import math

import torch
from torch import Tensor

from baton.kernels.interface import Heads
from baton.model.parts.forward import Forward
from baton.model.parts.linear import Linear
from baton.model.parts.loader import Loader
from baton.model.spec import AttentionSpec, NormSpec


class Attention:
    def __init__(self, spec: AttentionSpec, load: Loader) -> None:
        self._kernels = load.kernels
        self._group, self._layer = load.cache_place
        self._qkv, self._output = Linear(spec.qkv, load), Linear(spec.output, load)
        self.linears = (self._qkv, self._output)
        q_norm, k_norm = map(load.norm, spec.head_norms) if spec.head_norms else (None, None)
        sinks = load.vector(spec.sinks, spec.num_heads) if spec.sinks else None
        self._heads = Heads(
            num_heads=spec.num_heads // load.shard.tensor_size,
            num_kv_heads=spec.num_kv_heads // load.shard.tensor_size,
            head_dim=spec.head_dim,
            scale=spec.scale,
            window=spec.window,
            q_norm=q_norm,
            k_norm=k_norm,
            sinks=None if sinks is None else load.shard.cut(sinks, 0).clone(),
        )
        self._rotary = load.rotary(spec.rope) if spec.rope else None
        self._row_norms = _RowNorms(spec.row_norms, load) if spec.row_norms else None
        self._growth = _QueryGrowth(*spec.query_growth, load) if spec.query_growth else None

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        heads, qkv = self._heads, self._qkv(x, forward)
        if self._row_norms:
            self._row_norms.apply(qkv, forward)
        if self._growth:
            qkv[:, : heads.num_heads * heads.head_dim] *= self._growth.factors(forward)
        rotation = self._rotary(forward) if self._rotary else None
        mixed = self._kernels.attend(qkv, heads, rotation, forward.plans[self._group], self._layer)
        return self._output(mixed, forward)


class _RowNorms:
    """One RMS norm across all query heads and one across all key heads, summed over the shards."""

    def __init__(self, specs: tuple[NormSpec, NormSpec], load: Loader) -> None:
        self._kernels, self._specs = load.kernels, specs
        self._gains = [load.shard.cut(load.norm(spec).weight, 0) for spec in specs]
        self._widths = [len(gain) for gain in self._gains]
        # Multiplying by ones sums each row in the kernels' fixed order, which torch's sum lacks.
        self._summer = self._kernels.pack(torch.block_diag(*map(torch.ones, self._widths)))

    def apply(self, qkv: Tensor, forward: Forward) -> None:
        both = qkv[:, : sum(self._widths)]
        sums = forward.sum_shards(self._kernels.logits(both * both, self._summer))
        parts = both.split(self._widths, dim=1), sums.split(1, dim=1), self._gains, self._specs
        for heads, squares, gain, spec in zip(*parts, strict=True):
            heads.div_((squares / spec.width + spec.eps).sqrt()).mul_(gain)


class _QueryGrowth:
    def __init__(self, beta: float, period: int, load: Loader) -> None:
        self._period = period
        factors = [1 + beta * math.log1p(n) for n in range(load.max_positions // period + 1)]
        self._table = torch.tensor(factors, device=load.kernels.device)

    def factors(self, forward: Forward) -> Tensor:
        return self._table[forward.plans[0].positions // self._period, None]
