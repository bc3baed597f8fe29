"""DeepSeek-V4's attention: over a short window of tokens, and over older tokens in pooled form.

Each entry is one vector, which serves all heads as their key and their value. Its last elements are
rotated by its position, so the output is rotated back by the query's position.
"""

from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from baton.kernels.steps import Entries
from baton.model.part_specs import CompressedSpec, CompressorSpec
from baton.model.parts.exact import add_up, rotate, softmax
from baton.model.parts.forward import Forward
from baton.model.parts.indexer import Indexer
from baton.model.parts.linear import Linear
from baton.model.parts.loader import Loader
from baton.model.parts.norms import normalize_each
from baton.model.parts.rotary import Rotary


class CompressedAttention:
    def __init__(self, spec: CompressedSpec, load: Loader) -> None:
        assert spec.rope is not None
        self._spec, self._kernels, self._rotary = spec, load.kernels, load.rotary(spec.rope)
        self._input, self._query = Linear(spec.input, load), Linear(spec.query, load)
        self._query_norm, self._key_norm = load.norm(spec.query_norm), load.norm(spec.key_norm)
        self._head_norm = load.norm(spec.head_norm)
        self._sinks = load.own_vector(spec.sinks, spec.num_heads)
        self._recent = load.entries("recent", spec.head_dim)
        self._compressor = spec.compressor and Compressor(spec.compressor, self._rotary, load)
        self._indexer = None
        if spec.indexer and spec.indexer.compressor:
            self._indexer = Indexer(spec.indexer, load)
            self._index_keys = Compressor(spec.indexer.compressor, self._rotary, load)
        count, width = spec.num_groups, spec.output.num_inputs // spec.num_groups
        shape = count * width, spec.num_heads * spec.head_dim // count
        read = cache(load.weight(f"{spec.grouped_output}.weight", *shape))

        def pack(group: int) -> object:
            return load.kernels.pack(
                read().select_outputs(slice(group * width, (group + 1) * width))
            )

        own = range(count)[load.shard.part_of(count)]
        self._groups = [load.kernels.keep(partial(pack, group)) for group in own]
        self._output = Linear(spec.output, load)

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        spec, kernels, rotation = self._spec, self._kernels, self._rotary(forward)
        x = x.clone()  # The next norm may reuse its buffer.
        low_query, key = self._input(x, forward).split([spec.query_norm.width, spec.head_dim], 1)
        recent, turn = self._recent(forward), partial(_turn, rotation=rotation)
        key = turn(normalize_each(kernels, key, self._key_norm)[:, None])
        recent.write(torch.arange(len(x), device=x.device), key[:, 0])
        low_query = normalize_each(kernels, low_query, self._query_norm).clone()
        sources = [(recent, recent.newest(spec.window or 0))]
        if self._compressor:
            pooled = self._compressor.write(x, forward)
            if self._indexer:
                keys = self._index_keys.write(x, forward)
                sources.append((pooled, self._indexer.choose(x, low_query, keys, turn, forward)))
            else:
                sources.append((pooled, pooled.newest(pooled.most_complete)))
        queries = normalize_each(kernels, self._query(low_query, forward), self._head_norm)
        queries = turn(queries.view(len(x), -1, spec.head_dim))
        mixed = kernels.attend_chosen(queries, sources, spec.head_dim**-0.5, self._sinks)
        cos, sin = rotation.chunk(2, dim=1)
        by_group = _turn(mixed, torch.cat([cos, -sin], 1)).flatten(1).chunk(len(self._groups), 1)
        pairs = zip(by_group, self._groups, strict=True)
        narrowed = [kernels.linear(heads.contiguous(), matrix).clone() for heads, matrix in pairs]
        return self._output(torch.cat(narrowed, dim=1), forward)


class Compressor:
    """Pools each group of tokens into an entry, once the group's last token is there.

    Each token's values and gates wait in a plane with a short window. A group is always pooled from
    that plane, so its entry does not depend on the chunks in which its tokens came.
    """

    def __init__(self, spec: CompressorSpec, rotary: Rotary, load: Loader) -> None:
        self._spec, self._kernels, self._rotary = spec, load.kernels, rotary
        self._input, self._norm = Linear(spec.input, load), load.norm(spec.norm)
        bias = load.take(spec.bias, spec.ratio, spec.num_parts * spec.norm.width)
        self._bias = bias.to(load.kernels.device, torch.float32).repeat(spec.num_parts, 1)
        self._pending = load.entries(f"{spec.plane} inputs", 2 * self._bias.shape[1])
        self._entries = load.entries(spec.plane, spec.norm.width, spec.ratio)

    def write(self, x: Tensor, forward: Forward) -> Entries:
        pending, entries, ratio = self._pending(forward), self._entries(forward), self._spec.ratio
        pending.write(torch.arange(len(x), device=x.device), self._input(x, forward))
        last_rows = np.flatnonzero(pending.plan.batch.positions() % ratio == ratio - 1)
        if len(last_rows):
            rows = self._kernels.upload(last_rows)
            pooled = self._kernels.normalize(self._pool(pending, rows).to(x.dtype), self._norm)
            rotation = self._rotary(forward, offset=1 - ratio)[rows]  # that of its first token
            entries.write(rows, _turn(pooled[:, None], rotation)[:, 0])
        return entries

    def _pool(self, pending: Entries, rows: Tensor) -> Tensor:
        """For each element, the tokens' values weighted by the softmax of their gates."""
        ids = pending.newest(len(self._bias))[rows]
        values, gates = pending.read(rows, ids).float().chunk(2, dim=2)
        gates = (gates + self._bias).where(ids[:, :, None] >= 0, -torch.inf)
        if self._spec.overlaps:
            values, gates = (_take_halves(both, self._spec.ratio) for both in (values, gates))
        return add_up(values * softmax(self._kernels, gates, 1), 1)[:, 0]


def _take_halves(x: Tensor, ratio: int) -> Tensor:
    """The previous group contributes the first half of each vector, and this group the second."""
    first, second = x.chunk(2, dim=2)
    return torch.cat([first[:, :ratio], second[:, ratio:]], dim=1)


def _turn(x: Tensor, rotation: Tensor) -> Tensor:
    plain, rotary = x.split([x.shape[2] - rotation.shape[1], rotation.shape[1]], dim=2)
    return torch.cat([plain, rotate(rotary, rotation, pairs_neighbours=True)], dim=2)
