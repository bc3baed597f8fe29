"""Chooses a back end."""

import logging

import torch

from baton.errors import SetupError
from baton.host import SharedCores
from baton.kernels.interface import Backend
from baton.kernels.reference import ReferenceKernels

log = logging.getLogger(__name__)


def select_kernels(
    name: str,
    device: torch.device,
    weight_dtype: torch.dtype,
    num_threads: int,
    cores: SharedCores | None = None,
    deterministic: bool = False,
) -> Backend:
    """The back end called `name`; for "auto", the fastest one that runs on `device`.

    With `cores`, the C kernels use those in place of a fixed number of threads.
    """
    if name == "cpu" and device.type != "cpu":
        raise SetupError(f"--kernels cpu cannot run on --device {device}.")
    if name == "reference" and deterministic:
        raise SetupError("--kernels reference cannot be --deterministic. Leave one of them out.")
    if name != "reference":
        native = device.type if name == "auto" else name
        try:
            return _native_kernels(native, device, weight_dtype, num_threads, cores, deterministic)
        except ImportError as error:
            if name != "auto" or deterministic:
                raise SetupError(f"The {native} kernels are not available: {error}.") from error
            remedy = (
                "Install a C compiler and reinstall Baton"
                if device.type == "cpu"
                else "Install Baton's cuda extra"
            )
            log.warning(
                f"RUNNING ON THE SLOW REFERENCE KERNELS, whose output can vary with batching: the "
                f"{device.type} kernels are not available ({error}). {remedy}."
            )
    torch.set_num_threads(num_threads)
    return ReferenceKernels(device, torch.float32 if device.type == "cpu" else weight_dtype)


def _native_kernels(
    name: str,
    device: torch.device,
    weight_dtype: torch.dtype,
    num_threads: int,
    cores: SharedCores | None,
    deterministic: bool,
) -> Backend:
    torch.set_num_threads(1)  # Torch's idle threads spin, on the cores that the kernels need.
    if name == "cpu":
        from baton.kernels.cpu import CpuKernels

        return CpuKernels.sharing(cores) if cores else CpuKernels(num_threads)
    from baton.kernels.cuda import INTERPRETED, CudaKernels

    if device.type == "cpu" and not INTERPRETED:
        raise SetupError("--kernels cuda runs on --device cpu only with TRITON_INTERPRET=1.")
    if device.type == "cuda" and INTERPRETED:
        raise SetupError(f"Unset TRITON_INTERPRET to run on {device}, or use --device cpu.")
    return CudaKernels(device, weight_dtype, deterministic)
