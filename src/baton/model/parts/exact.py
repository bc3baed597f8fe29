"""Arithmetic on any back end whose bits for one row do not depend on the other rows.

torch's own sums and exponentials take different paths for different shapes. These use only
operations that are rounded exactly, and the kernels.
"""

import torch
from torch import Tensor

from baton.kernels.interface import Backend


def add_up(x: Tensor, dim: int) -> Tensor:
    """The sum along `dim`, which stays as a dimension of size one."""
    while (count := x.shape[dim]) > 1:
        first, second, *rest = x.split(count // 2, dim)
        x = torch.cat([first + second, *rest], dim) if rest else first + second
    return x


def softmax(kernels: Backend, x: Tensor, dim: int) -> Tensor:
    odds = kernels.sigmoid(x - x.amax(dim, keepdim=True))
    powers = odds / (1 - odds)  # sigmoid(z) / (1 - sigmoid(z)) equals e^z.
    return powers / add_up(powers, dim)


def rotate(x: Tensor, rotation: Tensor, *, pairs_neighbours: bool) -> Tensor:
    """Turn all elements of [row, head, element] by each row's cosines and sines."""
    cos, sin = rotation[:, None].chunk(2, dim=2)
    a, b = (x[..., 0::2], x[..., 1::2]) if pairs_neighbours else x.chunk(2, dim=2)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=3 if pairs_neighbours else 2)
    return turned.flatten(2).to(x.dtype)
