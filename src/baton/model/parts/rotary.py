"""The cosines and sines by which attention turns the queries and keys of a step."""

import torch
from torch import Tensor

from baton.kernels.interface import Backend
from baton.model.parts.forward import Forward
from baton.model.rope import Rope


class Rotary:
    def __init__(self, rope: Rope, kernels: Backend) -> None:
        self._kernels = kernels
        self._magnitude = rope.magnitude
        self._frequencies = _frequencies(rope, rope.divisors).to(kernels.device)
        long = rope.long_divisors
        self._long = _frequencies(rope, long).to(kernels.device) if long else None

    def __call__(self, forward: Forward, offset: int = 0) -> Tensor:
        """For each row's position plus `offset`, each pair's cosine, and then the sines."""
        if (key := (self, offset)) not in forward.shared:
            positions, frequencies = forward.rows.positions[:, None], self._frequencies
            if self._long is not None and forward.is_long is not None:
                frequencies = self._long.where(forward.is_long[:, None] > 0, frequencies)
            angles = (positions + offset if offset else positions) * frequencies
            rotation = self._kernels.cos_sin(angles)
            forward.shared[key] = rotation if self._magnitude == 1 else rotation * self._magnitude
        return forward.shared[key]


def _frequencies(rope: Rope, divisors: tuple[float, ...] | None) -> Tensor:
    """Computed in float32, because the models were trained with float32's rounding."""
    exponents = torch.arange(rope.num_pairs, dtype=torch.float32) / rope.num_pairs
    frequencies: Tensor = 1.0 / rope.theta**exponents
    return frequencies / torch.tensor(divisors) if divisors else frequencies
