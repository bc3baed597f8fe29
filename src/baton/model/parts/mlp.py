"""The gated feed-forward part."""

from torch import Tensor

from baton.model.parts.forward import Forward
from baton.model.parts.linear import Linear
from baton.model.parts.loader import Loader
from baton.model.spec import MlpSpec


class Mlp:
    def __init__(self, spec: MlpSpec, load: Loader) -> None:
        self._gate_up = Linear(spec.gate_up, load, spec.activation)
        self._down = Linear(spec.down, load)
        self.linears: tuple[Linear, ...] = (self._gate_up, self._down)

    def __call__(self, x: Tensor, forward: Forward) -> Tensor:
        return self._down(self._gate_up(x, forward), forward)
