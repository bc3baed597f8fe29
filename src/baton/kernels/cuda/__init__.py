"""The back end for NVIDIA GPUs: torch multiplies the matrices, Triton kernels do the rest."""

from baton.kernels.cuda.backend import CudaKernels
from baton.kernels.cuda.device_info import INTERPRETED

__all__ = ["INTERPRETED", "CudaKernels"]
