"""Gemma 4's per-layer embeddings: each token has an input of its own for each layer."""

import math

import torch
from torch import Tensor

from baton.model.part_specs import LayerInputSpec
from baton.model.parts.forward import Forward
from baton.model.parts.linear import Linear
from baton.model.parts.loader import Loader
from baton.model.parts.norms import normalize_each
from baton.model.spec import LayerInputsSpec


class LayerInputs:
    """Computes the inputs of all layers, before the first. Every tensor shard has all of them."""

    def __init__(self, spec: LayerInputsSpec, load: Loader) -> None:
        self._kernels, self._norm = load.kernels, load.norm(spec.norm)
        ((num_outputs, _),) = spec.projection.shapes.values()
        self._table, self._projection = (
            load.table(spec.table, num_outputs),
            Linear(spec.projection, load),
        )

    def prepare(self, embedded: Tensor, forward: Forward) -> Tensor:
        """Returns the embeddings, in a tensor that this lookup has not overwritten."""
        kernels, x, width = self._kernels, embedded.clone(), len(self._norm.weight)
        projected = self._projection(x, forward).mul_(x.shape[1] ** -0.5)
        looked_up = kernels.embed(self._table, forward.rows.tokens).mul_(math.sqrt(width))
        inputs = (normalize_each(kernels, projected, self._norm) + looked_up) * math.sqrt(0.5)
        forward.shared[LayerInputs] = inputs.view(len(x), -1, width)
        return x


class LayerInput:
    def __init__(self, spec: LayerInputSpec, load: Loader) -> None:
        self._kernels, self._activation, self._layer = load.kernels, spec.activation, load.layer
        self._gate, self._down = Linear(spec.gate, load), Linear(spec.down, load)

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        gate_up = torch.cat(
            [self._gate(x, forward), forward.shared[LayerInputs][:, self._layer]], 1
        )
        return self._down(self._kernels.activate(gate_up, self._activation), forward)
