"""How workers share a GPU's memory, on a card that is only described."""

from types import SimpleNamespace

import pytest
import torch

from baton.errors import SetupError
from baton.runner.gpu_memory import explain_out_of_memory
from baton.runner.sizing import fit_limits
from baton.settings import Settings
from benchmarks.gpu_check.workload import LLAMA_8B

GIB = 1 << 30
GPU = torch.device("cuda:0")
BLOCKS_PER_GIB = 512  # A token of Llama 8B has 128 KiB of KV.


@pytest.fixture(autouse=True)
def card_of_80_gib(monkeypatch):
    card = SimpleNamespace(total_memory=80 * GIB)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)


def fit(**settings):
    """For 16 GiB of weights and 3 GiB of working memory."""
    config = LLAMA_8B.model_spec()
    return fit_limits(Settings(model="m", **settings), config, GPU, "bfloat16", 16 * GIB, 3 * GIB)


@pytest.mark.parametrize(
    ("utilization", "num_workers", "pool_gib"), [(0.9, 1, 53), (0.9, 2, 17), (0.5, 2, 1)]
)
def test_the_pool_is_what_is_left_of_an_equal_share(utilization, num_workers, pool_gib):
    limits = fit(gpu_memory_utilization=utilization, workers_per_device=num_workers)
    assert limits.num_blocks == pool_gib * BLOCKS_PER_GIB


@pytest.mark.parametrize("settings", [{"workers_per_device": 4}, {"kv_cache_memory": "54GiB"}])
def test_a_share_that_is_too_small_is_refused_with_the_numbers(settings):
    with pytest.raises(SetupError, match=r"weights \(16.0 GiB\), the working memory \(3.0 GiB\)"):
        fit(**settings)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.\nSee the docs."),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
    ],
)
def test_running_out_of_memory_at_start_is_one_line(error):
    one_line = r"\AOut of memory on cuda:0 .*--gpu-memory-utilization.*\Z"
    with pytest.raises(SetupError, match=one_line), explain_out_of_memory(GPU):
        raise error


def test_other_failures_are_not_blamed_on_memory():
    with pytest.raises(RuntimeError, match="illegal"), explain_out_of_memory(GPU):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
