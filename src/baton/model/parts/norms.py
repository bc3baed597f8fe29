"""RMS norms over a part of each row."""

from collections.abc import Sequence

import torch
from torch import Tensor

from baton.kernels.interface import Backend, Norm
from baton.model.parts.forward import Forward
from baton.model.parts.loader import Loader
from baton.model.tensor_specs import NormSpec


def normalize_each(kernels: Backend, x: Tensor, norm: Norm) -> Tensor:
    """Normalize each stretch of a row that is as wide as the norm. `x` need not be contiguous."""
    return kernels.normalize(x.contiguous().view(-1, len(norm.weight)), norm).view(x.shape)


class ShardedNorms:
    """Norms side by side on a row's leading columns, each of which spans all tensor shards."""

    def __init__(self, specs: Sequence[NormSpec], load: Loader) -> None:
        self._kernels, self._specs = load.kernels, specs
        self._gains = [load.shard.cut(load.norm(spec).weight, 0) for spec in specs]
        self._widths = [len(gain) for gain in self._gains]
        # Multiplying by ones sums each row in the kernels' fixed order, which torch's sum lacks.
        self._summer = self._kernels.pack(torch.block_diag(*map(torch.ones, self._widths)))

    def apply(self, x: Tensor, forward: Forward) -> None:
        normed = x[:, : sum(self._widths)]
        sums = forward.sum_shards(self._kernels.logits(normed * normed, self._summer))
        parts = normed.split(self._widths, dim=1), sums.split(1, dim=1), self._gains, self._specs
        for columns, squares, gain, spec in zip(*parts, strict=True):
            columns.div_((squares / spec.width + spec.eps).sqrt()).mul_(gain)
