"""The residual stream, which each part reads through a norm and then adds to."""

from torch import Tensor

from baton.kernels.interface import Backend, Norm


class Residual:
    """An addition is put off until the next read, so that one kernel can add and normalize."""

    def __init__(self, kernels: Backend, x: Tensor, scale: float) -> None:
        self._kernels = kernels
        self._x = x
        self._scale = scale
        self._addend: Tensor | None = None

    def normed(self, norm: Norm) -> Tensor:
        addend, self._addend = self._addend, None
        if addend is None:
            return self._kernels.normalize(self._x, norm)
        return self._kernels.add_normalize(self._x, addend, norm)

    def add(self, output: Tensor) -> None:
        assert self._addend is None, "a part reads the stream before it adds to it"
        self._addend = output if self._scale == 1 else output.mul_(self._scale)

    def total(self) -> Tensor:
        addend, self._addend = self._addend, None
        return self._x if addend is None else self._x.add_(addend)
