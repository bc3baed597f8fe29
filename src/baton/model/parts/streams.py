"""Hyper-connections: several residual streams, which each token mixes in its own way."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from baton.model.part_specs import StreamsSpec
from baton.model.parts.exact import add_up, softmax
from baton.model.parts.loader import Loader


class Streams:
    """One projection of all streams gives the weights for reading, writing and exchanging them."""

    def __init__(self, spec: StreamsSpec, load: Loader) -> None:
        self._spec, self._kernels, count = spec, load.kernels, spec.count
        self._sizes = [count, count, count * count] if spec.num_iterations else [count]
        self._norm = load.norm(spec.norm)
        matrix = load.take(f"{spec.prefix}fn", sum(self._sizes), spec.norm.width)
        self._matrix = load.kernels.keep(partial(load.kernels.pack, matrix))
        self._base = load.vector(f"{spec.prefix}base", sum(self._sizes))
        scales = load.vector(f"{spec.prefix}scale", len(self._sizes))
        self._scales = scales.repeat_interleave(torch.tensor(self._sizes, device=scales.device))

    def collapse(self, x: Tensor) -> Tensor:
        """Mix the streams into the one vector that the head reads."""
        return self._read(x, self._project(x)[0])

    def run(self, x: Tensor, block: Callable[[Tensor], Tensor]) -> Tensor:
        """The streams after a block has read them and added its output."""
        reading, writing, exchanging = self._project(x)
        output, count = block(self._read(x, reading)), self._spec.count
        shares = self._balance(exchanging.unflatten(1, (count, count)))  # [row, from, to]
        exchanged = add_up(shares[..., None] * x.view(len(x), count, 1, -1), 1)[:, 0]
        written = 2 * self._kernels.sigmoid(writing)[:, :, None] * output[:, None]
        return (exchanged + written).flatten(1).to(x.dtype)

    def _project(self, x: Tensor) -> tuple[Tensor, ...]:
        logits = self._kernels.logits(self._kernels.normalize(x, self._norm), self._matrix)
        return tuple((logits * self._scales + self._base).split(self._sizes, dim=1))

    def _read(self, x: Tensor, logits: Tensor) -> Tensor:
        weights = self._kernels.sigmoid(logits) + self._spec.eps
        return add_up(weights[:, :, None] * x.unflatten(1, (self._spec.count, -1)), 1)[:, 0].to(
            x.dtype
        )

    def _balance(self, logits: Tensor) -> Tensor:
        """Sinkhorn's iteration, towards a matrix whose rows and columns each add up to one."""
        eps = self._spec.eps
        shares = softmax(self._kernels, logits, 2) + eps
        for dim in [1, *[2, 1] * (self._spec.num_iterations - 1)]:
            shares = shares / (add_up(shares, dim) + eps)
        return shares
