"""The kernels with recurrent state."""

from functools import partial

import numpy as np
import torch

from baton.kernels.cuda import CudaKernels
from baton.kernels.interface import Backend, Convolution, Recurrence
from baton.kernels.reference import ReferenceKernels
from baton.kernels.steps import Batch
from benchmarks.gpu_check.kernels.comparing import (
    BF16,
    F32,
    TOLERANCES,
    Check,
    compare,
    random_norm,
)

_OFFSET = 28
# Each sequence's earlier tokens, its rows, and the rows after which it takes a snapshot. The
# second saves its own state after its first row, as it would before three drafts.
_SEQUENCES = [(0, 37, [0, 20, 36]), (5, 4, [1]), (9, 1, []), (0, 2, [])]
_OWN_SAVES = [36, 0, 0, 1]


def check_scan(
    shape: tuple[int, int, int, int], is_delta: bool, dtype: torch.dtype, device: torch.device
) -> str:
    """`shape` is the heads, the key heads, key_dim and value_dim. States span several blocks."""
    torch.manual_seed(0)
    num_heads, num_key_heads, key_dim, value_dim = shape
    channels = 2 * num_key_heads * key_dim + num_heads * value_dim
    randn = partial(torch.randn, device=device)
    convolution = Convolution(randn(4, channels) / 2, randn(channels), True, _OFFSET)
    recurrence = Recurrence(
        num_heads=num_heads,
        num_key_heads=num_key_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        rate=torch.logspace(-2, 1, num_heads, device=device),
        step_bias=randn(num_heads),
        step_limits=(0.2, 1.5),
        skip=None if is_delta else randn(num_heads),
        norm=random_norm(value_dim, dtype, device) if is_delta else None,
        offset=_OFFSET + 12 * channels,
    )
    block_floats = (recurrence.offset // 4 + num_heads * key_dim * value_dim) // 3 + 1
    batch = _make_batch(state_blocks=3)
    x = randn(len(batch.tokens), channels + num_heads * (value_dim + 1 + is_delta)).to(dtype)
    x[20:36] = x[20]  # Equal keys are the hardest case for the delta rule's inverse.
    before = randn(batch.state_targets.max() + 1, block_floats)
    before[batch.state_sources[[0, 3]].flatten()] = torch.nan  # These sequences start from zero.

    results = []
    both: list[Backend] = [CudaKernels(device, dtype), ReferenceKernels(device, F32)]
    for kernels in both:
        memory, rows = before.clone(), x.to(kernels.dtype)
        plan = kernels.plan_pass(batch, [], memory.view(torch.uint8)).state
        assert plan is not None
        qkv = kernels.convolve(rows, convolution, plan)
        y = kernels.scan(qkv.to(dtype).to(kernels.dtype), rows, recurrence, plan)
        results.append([qkv, y, memory.nan_to_num(1)])
    return max(compare(a, b, 3 * TOLERANCES[dtype]) for a, b in zip(*results, strict=True))


def _make_batch(state_blocks: int) -> Batch:
    earlier, counts, snapshots = zip(*_SEQUENCES, strict=True)
    starts = np.array([0, *np.cumsum(counts)], np.int32)
    num_states = len(counts) + sum(map(len, snapshots))
    shuffled = np.random.default_rng(0).permutation(num_states * state_blocks).astype(np.int32)
    states = list(shuffled.reshape(num_states, -1))
    sources = [states.pop() for _ in counts]
    saves = [(starts[i] + row, states.pop()) for i, rows in enumerate(snapshots) for row in rows]
    saves += [(starts[i] + row, sources[i]) for i, row in enumerate(_OWN_SAVES)]
    rows, targets = zip(*sorted(saves, key=lambda save: save[0]), strict=True)
    tokens, tables = np.zeros(starts[-1], np.int32), np.zeros((1, len(counts), 1), np.int32)
    moves = (np.array(part, np.int32) for part in (sources, rows, targets))
    return Batch(tokens, starts, np.add(earlier, counts, dtype=np.int32), tables, tokens, *moves)


CHECKS: dict[str, Check] = {
    "recurrent: the delta rule": partial(check_scan, (4, 2, 6, 30), True, F32),
    "recurrent: Mamba 2": partial(check_scan, (3, 1, 20, 5), False, F32),
}
LARGE_CHECKS: dict[str, Check] = {
    "recurrent: Qwen3.5": partial(check_scan, (32, 16, 128, 128), True, BF16),
    "recurrent: Nemotron-H": partial(check_scan, (64, 8, 128, 64), False, BF16),
}
