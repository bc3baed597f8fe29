"""Multi-head latent attention, which caches one vector for each token.

The latent is never expanded to keys and values. Each query is multiplied with its head's key
expansion instead, and so can be scored against the latent itself. The weighted sum of latents is
then multiplied with the head's value expansion. Prompts take this way too, because another way for
long chunks would change the output's bits.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.interface import HEAD_ALIGNMENT, Heads
from baton.model.part_specs import LatentSpec
from baton.model.parts.forward import Forward
from baton.model.parts.linear import Linear
from baton.model.parts.loader import Loader
from baton.model.parts.norms import normalize_each


class LatentAttention:
    """The kernels get queries and keys that are the rotary part, and then the latent."""

    def __init__(self, spec: LatentSpec, load: Loader) -> None:
        assert spec.rope is not None
        self._spec, self._kernels, self._rotary = spec, load.kernels, load.rotary(spec.rope)
        self._group, self._layer = load.cache.locate(load.layer)
        self._compression, self._query = Linear(spec.compression, load), Linear(spec.query, load)
        self._latent_norm = load.norm(spec.latent_norm)
        self._query_norm = load.any_norm(spec.query_norm)
        rank, sizes = spec.latent_norm.width, [spec.plain_dim, spec.value_dim]
        num_heads = spec.num_heads // load.shard.tensor_size
        self._heads = Heads(num_heads, 1, spec.rotary_dim + rank, spec.scale)
        read = load.weight(f"{spec.expansion}.weight", spec.num_heads * sum(sizes), rank)

        @cache
        def expansions() -> tuple[Tensor, Tensor]:
            by_head = load.shard.cut(
                read().dequantize(load.dtype).reshape(spec.num_heads, -1, rank), 0
            )
            of_keys, of_values = by_head.split(sizes, dim=1)
            return of_keys.mT, functional.pad(of_values, (spec.rotary_dim, 0))

        def pack(by_head: Tensor) -> object:
            padded = functional.pad(by_head, (0, 0, 0, -by_head.shape[1] % HEAD_ALIGNMENT))
            return load.kernels.pack(padded.flatten(0, 1))

        self._key_expansion = load.kernels.keep(lambda: pack(expansions()[0]))
        self._value_expansion = load.kernels.keep(lambda: pack(expansions()[1]))
        self._output = Linear(spec.output, load)

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        spec, kernels, num_heads = self._spec, self._kernels, self._heads.num_heads
        rank, compressed = spec.latent_norm.width, self._compression(x, forward).clone()
        sizes = [compressed.shape[1] - rank - spec.rotary_dim, rank, spec.rotary_dim]
        low_query, latent, rotary_key = compressed.split(sizes, dim=1)
        if self._query_norm:
            x = normalize_each(kernels, low_query, self._query_norm)
        queries = self._query(x, forward).view(len(x), num_heads, -1)
        plain, rotary = queries.split([spec.plain_dim, spec.rotary_dim], dim=2)
        absorbed = kernels.linear_by_head(plain.contiguous(), self._key_expansion)[..., :rank]
        latent = normalize_each(kernels, latent, self._latent_norm)
        rotary = torch.cat([rotary, rotary_key[:, None]], dim=1)
        if spec.pairs_neighbours:
            rotary = torch.cat([rotary[..., 0::2], rotary[..., 1::2]], dim=2)
        heads = torch.cat([rotary, torch.cat([absorbed, latent[:, None]], dim=1)], dim=2).flatten(1)
        plan = forward.plans[self._group]
        mixed = kernels.attend(heads, self._heads, self._rotary(forward), plan, self._layer)
        values = kernels.linear_by_head(mixed.view(len(x), num_heads, -1), self._value_expansion)
        return self._output(values[..., : spec.value_dim].contiguous().flatten(1), forward)
