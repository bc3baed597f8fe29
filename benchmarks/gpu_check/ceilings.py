"""What the card can do at best: by its data sheet, and as measured with torch."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Ceilings:
    bytes_per_s: float
    flops_per_s: float  # dense, in bfloat16

    def __str__(self) -> str:
        return f"{self.bytes_per_s / 1e9:,.0f} GB/s and {self.flops_per_s / 1e12:,.0f} TFLOP/s"


DATA_SHEETS = {
    "NVIDIA A100-SXM4-80GB": Ceilings(2039e9, 312e12),
    "NVIDIA H100 80GB HBM3": Ceilings(3350e9, 989e12),
    "NVIDIA H200": Ceilings(4800e9, 989e12),
}


def measure_ceilings(device: torch.device, side: int) -> Ceilings:
    """A large copy, counting the bytes read and those written, and a large matrix product."""
    matrices = torch.randn(16, side, side, dtype=torch.bfloat16, device=device)
    copy_s = median_seconds(lambda: matrices.clone()[0, 0, 0].item(), 10)
    product_s = median_seconds(lambda: (matrices[:4] @ matrices[4])[0, 0, 0].item(), 10)
    return Ceilings(2 * matrices.nbytes / copy_s, 4 * 2 * side**3 / product_s)


def median_seconds(action: Callable[[], object], repeats: int) -> float:
    """By the wall clock, after one run that does not count. `action` must wait for its result."""
    times = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])
