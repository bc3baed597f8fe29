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
        self._long = _frequencies(rope, rope.long_divisors or rope.divisors).to(kernels.device)

    def __call__(self, forward: Forward, offset: int = 0) -> Tensor:
        """For each row's position plus `offset`, each pair's cosine, and then the sines."""
        if (key := (self, offset)) not in forward.shared:
            positions, long_rows = forward.rows.positions[:, None], forward.long_rows
            positions = positions + offset if offset else positions
            angles = positions * self._frequencies
            if long_rows is not None:
                angles[long_rows] = positions[long_rows] * self._long
            rotation = self._kernels.cos_sin(angles)
            forward.shared[key] = rotation if self._magnitude == 1 else rotation * self._magnitude
        return forward.shared[key]


def _frequencies(rope: Rope, divisors: tuple[float, ...] | None) -> Tensor:
    """In float32 throughout, because models were trained with its rounding."""
    exponents = torch.arange(rope.num_pairs, dtype=torch.float32) / rope.num_pairs
    frequencies: Tensor = 1.0 / rope.theta**exponents
    return frequencies / torch.tensor(divisors) if divisors else frequencies
