"""Counts the GPUs that torch can use, and explains why it cannot use those that are there."""

import logging
import warnings
from pathlib import Path

import torch

from baton.errors import SetupError

log = logging.getLogger(__name__)

_DEVICE_FILES = Path("/dev")


def count_gpus(*, required: bool) -> int:
    """A GPU that torch cannot use is an error if one is `required`, and a warning otherwise."""
    # torch counts GPUs without starting CUDA, so it counts them even if the driver is too old.
    # Without the driver's libraries it counts none, and only the device files show them.
    with warnings.catch_warnings(action="ignore"):  # The message below has the cause.
        num_listed = torch.cuda.device_count()
        if num_listed and torch.cuda.is_available():
            return num_listed
        if not num_listed and not any(_DEVICE_FILES.glob("nvidia[0-9]*")):
            return 0
        try:
            torch.cuda.init()
        except (RuntimeError, AssertionError) as error:  # A build without CUDA raises the latter.
            cause = str(error).strip().partition("\n")[0].partition(". ")[0].removesuffix(".")
        else:
            return torch.cuda.device_count()
    problem = (
        f"torch {torch.__version__} cannot use this machine's GPU: {cause}. Install a driver and "
        "a build of torch that match, with libcuda.so.1 on the library path, or use --device cpu."
    )
    if required:
        raise SetupError(problem)
    log.warning(f"RUNNING ON THE CPU, because {problem}")
    return 0
