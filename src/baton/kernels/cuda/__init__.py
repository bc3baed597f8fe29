"""The back end for NVIDIA GPUs: torch's matrix products where they serve, and Triton kernels."""

from baton.kernels.cuda.backend import CudaKernels
from baton.kernels.cuda.device_info import INTERPRETED

__all__ = ["INTERPRETED", "CudaKernels"]
