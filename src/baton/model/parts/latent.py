"""Multi-head latent attention, which caches one vector for each token.

The latent is never expanded to keys and values. Each query is multiplied with its head's key
expansion instead, and so can be scored against the latent itself. The weighted sum of latents is
then multiplied with the head's value expansion. Prompts take this way too, because another way for
long chunks would change the output's bits.
"""

from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.interface import HEAD_ALIGNMENT, Heads
from baton.model.part_specs import LatentSpec
from baton.model.parts.exact import rotate
from baton.model.parts.forward import Forward
from baton.model.parts.indexer import Indexer, TokenKeys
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
        self._sparse = _SparseReader(spec, load) if spec.is_sparse else None

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        spec, kernels, num_heads = self._spec, self._kernels, self._heads.num_heads
        x = x.clone() if self._sparse else x  # The next norm may reuse its buffer.
        rank, compressed = spec.latent_norm.width, self._compression(x, forward).clone()
        sizes = [compressed.shape[1] - rank - spec.rotary_dim, rank, spec.rotary_dim]
        low_query, latent, rotary_key = compressed.split(sizes, dim=1)
        low_query = (
            normalize_each(kernels, low_query, self._query_norm).clone() if self._query_norm else x
        )
        if self._sparse:
            self._sparse.choose(x, low_query, forward)
        queries = self._query(low_query, forward).view(len(x), num_heads, -1)
        plain, rotary = queries.split([spec.plain_dim, spec.rotary_dim], dim=2)
        absorbed = kernels.linear_by_head(plain.contiguous(), self._key_expansion)[..., :rank]
        latent = normalize_each(kernels, latent, self._latent_norm)
        rotary = torch.cat([rotary, rotary_key[:, None]], dim=1)
        if spec.pairs_neighbours:
            rotary = torch.cat([rotary[..., 0::2], rotary[..., 1::2]], dim=2)
        heads = torch.cat([rotary, torch.cat([absorbed, latent[:, None]], dim=1)], dim=2)
        if self._sparse:
            mixed = self._sparse.attend(heads, forward)
        else:
            plan, rotation = forward.plans[self._group], self._rotary(forward)
            mixed = kernels.attend(heads.flatten(1), self._heads, rotation, plan, self._layer)
        values = kernels.linear_by_head(mixed.view(len(x), num_heads, -1), self._value_expansion)
        return self._output(values[..., : spec.value_dim].contiguous().flatten(1), forward)


class _SparseReader:
    """Attends only to the tokens that this layer's indexer has chosen, or else an earlier one's."""

    def __init__(self, spec: LatentSpec, load: Loader) -> None:
        assert spec.rope is not None
        self._spec, self._kernels, self._rotary = spec, load.kernels, load.rotary(spec.rope)
        self._latents = load.entries("sparse latent", spec.rotary_dim + spec.latent_norm.width)
        if spec.indexer:
            self._indexer, self._keys = Indexer(spec.indexer, load), TokenKeys(spec.indexer, load)

    def choose(self, x: Tensor, low_query: Tensor, forward: Forward) -> None:
        if spec := self._spec.indexer:
            turn = partial(self._turn, forward=forward, pairs_neighbours=spec.pairs_neighbours)
            keys = self._keys.write(x, turn, forward)
            forward.shared[Indexer] = self._indexer.choose(x, low_query, keys, turn, forward)

    def attend(self, heads: Tensor, forward: Forward) -> Tensor:
        """The last of each row's heads is its key."""
        heads, latents = self._turn(heads, forward, pairs_neighbours=False), self._latents(forward)
        latents.write(torch.arange(len(heads), device=heads.device), heads[:, -1])
        queries, chosen = heads[:, :-1].contiguous(), [(latents, forward.shared[Indexer])]
        return self._kernels.attend_chosen(queries, chosen, self._spec.scale, None)

    def _turn(self, x: Tensor, forward: Forward, *, pairs_neighbours: bool) -> Tensor:
        rotation, width = self._rotary(forward), self._spec.rotary_dim
        turned = rotate(x[..., :width], rotation, pairs_neighbours=pairs_neighbours)
        return torch.cat([turned, x[..., width:]], dim=2)
