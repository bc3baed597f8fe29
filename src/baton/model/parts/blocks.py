"""A block is a part with the norms around it. A model's blocks all add to one residual stream."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from baton.model import part_specs as specs
from baton.model.parts.attention import Attention
from baton.model.parts.compressed import CompressedAttention
from baton.model.parts.experts import Experts
from baton.model.parts.forward import Forward
from baton.model.parts.latent import LatentAttention
from baton.model.parts.layer_inputs import LayerInput
from baton.model.parts.loader import Loader
from baton.model.parts.mlp import Mlp
from baton.model.parts.recurrent import GatedConvolution, LinearAttention
from baton.model.parts.residual import Residual
from baton.model.parts.streams import Streams

Part = Callable[[Tensor, Forward], Tensor]


class Block:
    def __init__(self, spec: specs.BlockSpec, load: Loader) -> None:
        self._kernels, self._part = load.kernels, _PARTS[type(spec.part)](spec.part, load)
        self._norm, self._post_norm = load.any_norm(spec.norm), load.any_norm(spec.post_norm)
        self._scalar = load.take(spec.scalar, 1).item() if spec.scalar else 1
        self._streams = spec.streams and Streams(spec.streams, load)

    def add_to(self, x: Residual, forward: Forward) -> None:
        if self._streams:
            x.total().copy_(self._streams.run(x.total(), lambda read: self(read, forward)))
            return
        x.add(self._finish(x.normed(self._norm) if self._norm else x.total(), forward))
        if self._scalar != 1:
            x.total().mul_(self._scalar)

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        return self._finish(self._kernels.normalize(x, self._norm) if self._norm else x, forward)

    def _finish(self, normed: Tensor, forward: Forward) -> Tensor:
        y = self._part(normed, forward)
        return self._kernels.normalize(y, self._post_norm) if self._post_norm else y


class Sum:
    def __init__(self, spec: specs.SumSpec, load: Loader) -> None:
        self._first, *self._others = (Block(block, load) for block in spec.blocks)

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        total = self._first(x, forward).clone()
        for block in self._others:
            total += block(x, forward)
        return total


_PARTS: dict[type, Callable[[Any, Loader], Part]] = {
    specs.AttentionSpec: Attention,
    specs.LatentSpec: LatentAttention,
    specs.CompressedSpec: CompressedAttention,
    specs.GatedConvolutionSpec: GatedConvolution,
    specs.LinearAttentionSpec: LinearAttention,
    specs.MlpSpec: Mlp,
    specs.ExpertsSpec: Experts,
    specs.LayerInputSpec: LayerInput,
    specs.SumSpec: Sum,
}
