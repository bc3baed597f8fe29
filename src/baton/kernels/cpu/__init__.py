"""The kernels in C. Importing this raises ImportError where the extension was not built."""

from baton.kernels.cpu._native import instruction_sets
from baton.kernels.cpu.kernels import CpuKernels

__all__ = ["CpuKernels", "instruction_sets"]
