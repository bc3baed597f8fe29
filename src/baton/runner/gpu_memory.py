"""Finds out how much of a GPU a worker needs beside its KV pool."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from baton.core.protocol.limits import Limits
from baton.errors import SetupError
from baton.model.decoder import Decoder
from baton.runner.ranks.group import Group
from baton.runner.runner import Runner

DRIVER_BYTES = 1 << 30
"""Memory that torch does not count: the CUDA context, loaded kernels and instantiated graphs.

The card's free memory cannot measure this, because another worker may be starting beside this one.
"""

_COPY_BYTES = 128 << 20  # Handoffs stage KV in buffers that belong to the copy stream.
_FRAGMENTATION = 1.25  # Real steps fragment torch's allocator more than the warm-up does.
_OUT_OF_MEMORY = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUBLAS_STATUS_NOT_INITIALIZED")


def measure_peak(
    decoder: Decoder,
    limits: Limits,
    kv_dtype: str,
    draft_decoder: Decoder | None = None,
    group: Group | None = None,
) -> int:
    """The peak GPU memory of this process apart from its KV pool, by a warm-up on one block.

    No other rank of a group needs more than rank 0, which also has the embedding and the head.
    """
    device = decoder.kernels.device
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    at_rest = torch.cuda.memory_reserved(device)
    Runner(decoder, limits, kv_dtype, 1, draft_decoder, group).warm_up()
    for_steps = torch.cuda.max_memory_reserved(device) - at_rest
    free_unused(device)
    return at_rest + int(for_steps * _FRAGMENTATION) + _COPY_BYTES + DRIVER_BYTES


def free_unused(device: torch.device) -> None:
    """A runner and its graphs refer to each other, so only the garbage collector frees them."""
    gc.collect()
    with torch.cuda.device(device):  # A new thread would open a context on GPU 0.
        torch.cuda.empty_cache()


@contextmanager
def explain_out_of_memory(device: torch.device) -> Iterator[None]:
    """Torch, cuBLAS and Triton each report a full card in their own way, and at length."""
    try:
        yield
    except RuntimeError as error:
        if not any(sign in str(error) for sign in _OUT_OF_MEMORY):
            raise
        raise SetupError(
            f"Out of memory on {device} at start. If other programs use it, lower "
            "--gpu-memory-utilization; else use a smaller --max-num-batched-tokens, "
            "--max-num-seqs or model."
        ) from error
