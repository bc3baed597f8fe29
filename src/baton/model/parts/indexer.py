"""The indexer of sparse attention: a small attention that chooses what the real one reads."""

from collections.abc import Callable

import torch
from torch import Tensor

from baton.kernels.steps import Entries
from baton.model.part_specs import IndexerSpec
from baton.model.parts.exact import add_up
from baton.model.parts.forward import Forward
from baton.model.parts.linear import Linear
from baton.model.parts.loader import Loader

Turn = Callable[[Tensor], Tensor]
"""Gives [row, head, element] its rotary positions."""


class Indexer:
    """Every tensor shard has all of it, and so makes the same choice."""

    def __init__(self, spec: IndexerSpec, load: Loader) -> None:
        self._spec, self._kernels = spec, load.kernels
        self._query, self._weights = Linear(spec.query, load), Linear(spec.weights, load)

    def choose(
        self, x: Tensor, low_query: Tensor, keys: Entries, turn: Turn, forward: Forward
    ) -> Tensor:
        """The ids of each row's entries. Constant factors, which keep the order, are left out."""
        queries = turn(self._query(low_query, forward).view(len(x), -1, self._spec.head_dim))
        weights = self._weights(x, forward).float()
        top_k = min(self._spec.top_k, keys.most_complete)
        return self._kernels.choose_entries(queries, weights, keys, keys.num_complete, top_k)


class TokenKeys:
    """The indexer's keys in DeepSeek-V3.2: one for each token, through a layer norm."""

    def __init__(self, spec: IndexerSpec, load: Loader) -> None:
        assert spec.key is not None and spec.key_norm is not None
        self._kernels, self._key = load.kernels, Linear(spec.key, load)
        self._norm = load.norm(spec.key_norm)
        self._bias = load.vector(f"{spec.key_norm.name}.bias", spec.head_dim)
        self._entries = load.entries("index", spec.head_dim)

    def write(self, x: Tensor, turn: Turn, forward: Forward) -> Entries:
        keys, entries = self._key(x, forward), self._entries(forward)
        centred = keys - add_up(keys, 1) / keys.shape[1]
        keys = self._kernels.normalize(centred, self._norm) + self._bias
        entries.write(torch.arange(len(x), device=x.device), turn(keys[:, None])[:, 0])
        return entries
