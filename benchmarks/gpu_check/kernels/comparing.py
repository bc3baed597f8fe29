"""What the checks of single kernels share."""

from collections.abc import Callable

import torch
from torch import Tensor

from baton.kernels.interface import Norm

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32

# Of a row's norm. A 16-bit result has been rounded a few times, each by up to its epsilon.
TOLERANCES = {BF16: 3 * torch.finfo(BF16).eps, F16: 3 * torch.finfo(F16).eps, F32: 1e-5}

Check = Callable[[torch.device], str]


def random_norm(width: int, dtype: torch.dtype, device: torch.device) -> Norm:
    # The epsilon is large enough for a kernel that dropped it to fail.
    return Norm((1 + 0.3 * torch.randn(width, device=device)).to(dtype).float(), 1e-2)


def compare(actual: Tensor, expected: Tensor, tolerance: float) -> str:
    assert actual.shape == expected.shape
    errors = (actual.double() - expected.double()).norm(dim=-1) / expected.double().norm(dim=-1)
    error = errors.max().item()
    assert error < tolerance, f"error {error:.1e} in row {errors.argmax()}, over {tolerance:.1e}"
    return f"error {error:.7f}"
