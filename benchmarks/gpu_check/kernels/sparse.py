"""The kernels of sparse attention."""

from functools import partial
from unittest import mock

import numpy as np
import torch

from baton.cache_spec import entry_group
from baton.kernels import sparse
from baton.kernels.cuda import CudaKernels
from baton.kernels.steps import Batch, Entries, EntryPlan
from benchmarks.gpu_check.kernels.comparing import BF16, F32, TOLERANCES, Check, compare

_ROW_STARTS, _LENGTHS = [0, 1, 8, 10], [300, 7, 133]
_NUM_ROWS, _BLOCK_SIZE = _ROW_STARTS[-1], 16


def check_choice(
    num_heads: int, width: int, ratio: int, dtype: torch.dtype, device: torch.device
) -> str:
    """The first row's scores all tie. The rows are scored in several rounds."""
    torch.manual_seed(0)
    kernels = CudaKernels(device, dtype)
    keys = _random_entries(kernels, width, ratio)
    queries = torch.randn(_NUM_ROWS, num_heads, width, device=device).to(dtype)
    queries[0] = 0
    weights = torch.randn(_NUM_ROWS, num_heads, device=device)
    with mock.patch("baton.kernels.cuda.sparse._MAX_SCORES", 3 * keys.most_complete):
        ids = kernels.choose_entries(queries, weights, keys, keys.num_complete, 9)
    assert torch.equal(ids, sparse.choose_entries(queries, weights, keys, keys.num_complete, 9))
    return f"{ids.numel()} equal ids"


def check_attention(
    num_heads: int, width: int, num_sources: int, dtype: torch.dtype, device: torch.device
) -> str:
    torch.manual_seed(0)
    kernels = CudaKernels(device, dtype)
    recent, pooled = (_random_entries(kernels, width, ratio) for ratio in (1, 8))
    sources = [(recent, recent.newest(19)), (pooled, pooled.newest(pooled.most_complete))]
    queries = torch.randn(_NUM_ROWS, num_heads, width, device=device).to(dtype)
    sinks = torch.randn(num_heads, device=device) if num_sources > 1 else None
    arguments = sources[:num_sources], width**-0.5, sinks
    expected = sparse.attend_chosen(queries.float(), *arguments)
    return compare(kernels.attend_chosen(queries, *arguments), expected, TOLERANCES[dtype])


def _random_entries(kernels: CudaKernels, width: int, ratio: int) -> Entries:
    """Whatever lies beyond a sequence's complete entries is NaN."""
    group = entry_group("some", width, str(kernels.dtype).removeprefix("torch."), 0, ratio=ratio)
    memory = kernels.new_memory(60, _BLOCK_SIZE * group.num_bytes).fill_(255)
    tables = np.random.default_rng(ratio).permutation(60).astype(np.int32).reshape(1, 3, 20)
    rows, starts, lengths = (
        np.array(a, np.int32) for a in ([0] * _NUM_ROWS, _ROW_STARTS, _LENGTHS)
    )
    batch, cache = (
        Batch(rows, starts, lengths, tables, rows),
        kernels.view_cache(group, memory[None]),
    )
    entries = Entries(EntryPlan.of(batch, cache, kernels.upload), 0, width, ratio)
    for table, length in zip(tables[0], _LENGTHS, strict=True):
        blocks, places = np.divmod(np.arange(length // ratio), _BLOCK_SIZE // ratio)
        entries.pages[table[blocks], places] = torch.randn(len(blocks), width).to(entries.pages)
    return entries


CHECKS: dict[str, Check] = {
    "sparse: the indexer's choice": partial(check_choice, 20, 10, 4, F32),
    "sparse: one source": partial(check_attention, 17, 72, 1, F32),
    "sparse: two sources and sinks": partial(check_attention, 3, 37, 2, BF16),
}
LARGE_CHECKS: dict[str, Check] = {
    "sparse: DeepSeek-V3.2's indexer": partial(check_choice, 64, 128, 1, BF16),
    "sparse: DeepSeek-V3.2": partial(check_attention, 128, 576, 1, BF16),
    "sparse: DeepSeek-V4": partial(check_attention, 64, 512, 2, BF16),
}
