"""The feed-forward part."""

from torch import Tensor

from baton.model.part_specs import MlpSpec
from baton.model.parts.forward import Forward
from baton.model.parts.linear import Linear
from baton.model.parts.loader import Loader


class Mlp:
    def __init__(self, spec: MlpSpec, load: Loader) -> None:
        self._gate_up = Linear(spec.gate_up, load, spec.activation)
        self._down = Linear(spec.down, load)

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        return self._down(self._gate_up(x, forward), forward)
