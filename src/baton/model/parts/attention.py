"""The mixer of a transformer layer: attention over a paged cache of keys and values."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.interface import Heads
from baton.model.part_specs import AttentionSpec
from baton.model.parts.forward import Forward
from baton.model.parts.linear import Linear
from baton.model.parts.loader import Loader
from baton.model.parts.norms import ShardedNorms, normalize_each


class Attention:
    def __init__(self, spec: AttentionSpec, load: Loader) -> None:
        self._spec, self._kernels = spec, load.kernels
        kv_layer = load.layer if spec.kv_layer is None else spec.kv_layer
        self._group, self._layer = load.cache.locate(kv_layer)
        self._qkv, self._output = Linear(spec.qkv, load), Linear(spec.output, load)
        q_norm, k_norm = map(load.norm, spec.head_norms) if spec.head_norms else (None, None)
        self._heads = Heads(
            num_heads=spec.num_heads // load.shard.tensor_size,
            num_kv_heads=spec.num_kv_heads // load.shard.tensor_size,
            head_dim=spec.head_dim,
            scale=spec.scale,
            window=spec.window,
            q_norm=q_norm,
            k_norm=k_norm,
            sinks=load.own_vector(spec.sinks, spec.num_heads) if spec.sinks else None,
            writes=spec.kv_layer is None,
            soft_cap=spec.soft_cap,
        )
        self._rotary = load.rotary(spec.rope) if spec.rope else None
        self._value_norm = load.any_norm(spec.value_norm)
        self._is_plain = spec.has_values and not (
            spec.is_gated or spec.value_norm or spec.kv_layer is not None
        )
        self._row_norms = ShardedNorms(spec.row_norms, load) if spec.row_norms else None
        self._growth = _QueryGrowth(*spec.query_growth, load) if spec.query_growth else None

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        heads, projected = self._heads, self._qkv(x, forward)
        qkv = projected if self._is_plain else self._arrange(projected)
        if self._row_norms:
            self._row_norms.apply(qkv, forward)
        if self._growth:
            qkv[:, : heads.num_heads * heads.head_dim] *= self._growth.factors(forward)
        rotation = self._rotary(forward) if self._rotary else None
        mixed = self._kernels.attend(qkv, heads, rotation, forward.plans[self._group], self._layer)
        if self._spec.is_gated:
            mixed.mul_(self._kernels.sigmoid(projected[:, -mixed.shape[1] :]))
        return self._output(mixed, forward)

    def _arrange(self, projected: Tensor) -> Tensor:
        """The queries, keys and values of each row, as the kernels take them."""
        heads = self._heads
        first, width = heads.num_heads * heads.head_dim, heads.num_kv_heads * heads.head_dim
        if not heads.writes:
            return functional.pad(projected, (0, 2 * width))
        values = projected.narrow(1, first + width * self._spec.has_values, width)
        if self._value_norm:
            values = normalize_each(self._kernels, values, self._value_norm)
        return torch.cat([projected[:, : first + width], values], dim=1)


class _QueryGrowth:
    def __init__(self, beta: float, period: int, load: Loader) -> None:
        self._period = period
        factors = [1 + beta * math.log1p(n) for n in range(load.max_positions // period + 1)]
        self._table = torch.tensor(factors, device=load.kernels.device)

    def factors(self, forward: Forward) -> Tensor:
        return self._table[forward.rows.positions // self._period, None]
