"""The kernels that write the paged cache and attend to it."""

import itertools
import tempfile
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.cache_spec import CacheGroup, key_value_planes, latent_planes
from baton.kernels.cuda import CudaKernels
from baton.kernels.interface import Backend, Heads
from baton.kernels.reference import ReferenceKernels
from baton.kernels.steps import Batch, Cache, Outputs, PassPlan, StepShape
from benchmarks.gpu_check.kernels.comparing import (
    BF16,
    F16,
    F32,
    TOLERANCES,
    Check,
    compare,
    random_norm,
)

_INT8_TOLERANCE = 0.01  # A value halfway between two codes may be rounded either way.


@dataclass(frozen=True)
class Paged:
    """A step of attention. One of up to eight rows runs as a graph, with padding."""

    slices: list[tuple[int, int]]  # for each sequence, its cached tokens and its new ones
    heads: tuple[int, int, int]  # query heads, KV heads, head_dim
    block_size: int = 16
    window: int | None = None
    qk_norm: bool = False
    has_sinks: bool = False
    soft_cap: float | None = None
    is_latent: bool = False
    is_deterministic: bool = False
    rotated: float = 1.0  # the share of each head
    dtype: torch.dtype = F32
    kv_dtype: torch.dtype = F32
    far: bool = False  # whether the blocks lie beyond element 2**32 of their layer


def check_attention(case: Paged, device: torch.device) -> str:
    torch.manual_seed(0)
    num_heads, num_kv_heads, head_dim = case.heads
    reference = ReferenceKernels(device, F32)
    kernels = CudaKernels(device, case.dtype, case.is_deterministic)
    batch, memory = _scatter_history(case, reference)
    whole = _extend(memory, case)
    first_block = len(whole) - len(memory)
    # The cache has the second of two block tables.
    moved = replace(
        batch, block_tables=batch.block_tables + np.int32([0, first_block])[:, None, None]
    )
    frequencies = 1e4 ** -torch.linspace(0, 1, int(case.rotated * head_dim) // 2, device=device)
    norms = (random_norm(head_dim, case.dtype, device) if case.qk_norm else None for _ in "qk")
    sinks = 2 + torch.randn(num_heads, device=device) if case.has_sinks else None
    heads = Heads(*case.heads, 0.9 * head_dim**-0.5, case.window, next(norms), next(norms), sinks)
    heads = replace(heads, soft_cap=case.soft_cap)
    width = (num_heads + (1 if case.is_latent else 2) * num_kv_heads) * head_dim
    qkv = torch.randn(max(len(batch.tokens), 8), width, device=device).to(case.dtype)

    def attend(kernels: Backend, whole: PassPlan) -> Outputs:
        (plan,) = whole.plans
        rotation = kernels.cos_sin(plan.positions[:, None] * frequencies) if case.rotated else None
        rows = qkv[: len(plan.tokens)].to(kernels.dtype, copy=True)
        return Outputs(hidden=kernels.attend(rows, heads, rotation, plan, 0))

    expected = attend(reference, reference.plan_pass(batch, [_view(case, kernels, memory)])).hidden
    caches, largest = (
        [_view(case, kernels, whole)],
        StepShape(8, 8, 2, batch.block_tables.shape[2], 0, 0),
    )
    graph = kernels.record(partial(attend, kernels), caches, None, largest)(moved)
    assert (graph is None) == (len(batch.tokens) > 8)
    actual = (graph.replay() if graph else attend(kernels, kernels.plan_pass(moved, caches))).hidden

    tolerance = max(TOLERANCES[case.dtype], TOLERANCES.get(case.kv_dtype, _INT8_TOLERANCE))
    written = _view(case, kernels, whole[first_block:]).planes
    for name, plane in _view(case, kernels, memory).planes.items():
        assert torch.equal(written[name].isnan(), plane.isnan()), f"{name} went to the wrong slots"
        compare(written[name].nan_to_num(1), plane.nan_to_num(1), tolerance)
    assert actual is not None and expected is not None
    return compare(actual.reshape(-1, head_dim), expected.reshape(-1, head_dim), tolerance)


def _describe(case: Paged) -> CacheGroup:
    dtype, (_, num_kv_heads, head_dim) = str(case.kv_dtype).removeprefix("torch."), case.heads
    if case.is_latent:
        return CacheGroup(latent_planes(head_dim, dtype), None, (0,), table=1)
    return CacheGroup(key_value_planes(num_kv_heads, head_dim, dtype), None, (0,), table=1)


def _view(case: Paged, kernels: Backend, memory: Tensor) -> Cache:
    return kernels.view_cache(_describe(case), memory[None])


def _scatter_history(case: Paged, kernels: Backend) -> tuple[Batch, Tensor]:
    """Shuffled blocks, with NaN in each slot that is unused or has left the window."""
    cached, new = np.array(case.slices, np.int32).T
    counts = -(-(cached + new) // case.block_size)
    memory = kernels.new_memory(counts.sum() + 2, case.block_size * _describe(case).num_bytes)
    planes = _view(case, kernels, memory.fill_(255)).planes
    unused = iter(np.random.default_rng(0).permutation(counts.sum()) + 2)
    tables = np.ones((2, len(counts), counts.max() + 1), np.int32)
    for table, count, num_cached in zip(tables[1], counts, cached, strict=True):
        table[:count] = list(itertools.islice(unused, count))
        first = max(0, num_cached + 1 - case.window) if case.window else 0
        places, offsets = np.divmod(np.arange(first, num_cached), case.block_size)
        for name, plane in planes.items():
            history = torch.randn(len(places), *plane.shape[3:], device=kernels.device)
            if case.kv_dtype == torch.int8:
                history = (
                    history.abs() / 40 if "scales" in name else (40 * history).clamp(-127, 127)
                )
            plane[0, torch.tensor(table[places]), torch.tensor(offsets)] = history.to(plane.dtype)
    rows = np.arange(new.sum(), dtype=np.int32)
    return Batch(rows, np.array([0, *new.cumsum()], np.int32), cached + new, tables, rows), memory


def _extend(memory: Tensor, case: Paged) -> Tensor:
    """A pool that ends in a copy of `memory`."""
    num_blocks, block_bytes = memory.shape
    first = 2**32 * case.kv_dtype.itemsize // block_bytes + 1 if case.far else 0
    size = (first + num_blocks) * block_bytes
    if memory.is_cuda:
        whole = memory.new_empty(size)
    else:
        with tempfile.NamedTemporaryFile() as file:  # A sparse file needs no memory to speak of.
            whole = torch.from_file(file.name, shared=True, size=size, dtype=torch.uint8)
    whole = whole.view(-1, block_bytes)
    whole[first:] = memory
    return whole


def _paged(case: Paged) -> Check:
    return partial(check_attention, case)


CHECKS: dict[str, Check] = {
    "attention: one token": _paged(Paged([(0, 1)], (4, 2, 16))),
    "attention: chunks and decodes around block edges": _paged(
        Paged([(15, 1), (16, 1), (0, 16), (0, 32), (16, 17), (31, 2), (63, 1), (64, 1)], (4, 2, 64))
    ),
    "attention: a chunk of two tiles after a long prefix": _paged(
        Paged([(150, 131)], (3, 1, 24), block_size=5, qk_norm=True)
    ),
    "attention: long decodes in parts, in a padded graph": _paged(
        Paged([(700, 1), (2, 1), (383, 1)], (2, 1, 96), block_size=1)
    ),
    "attention: decodes with drafts, in parts, in a padded graph": _paged(
        Paged([(511, 5), (0, 2)], (5, 1, 16))
    ),
    "attention: drafts across the edges of a window's parts": _paged(
        Paged([(190, 16), (382, 3)], (2, 1, 16), window=66)
    ),
    "attention: a window shorter than a tile": _paged(
        Paged([(600, 1), (0, 40), (100, 19), (200, 9), (12, 1), (13, 1)], (2, 2, 24), window=13)
    ),
    "attention: a window of several tiles": _paged(
        Paged([(900, 1), (400, 30), (190, 20)], (2, 1, 64), block_size=48, window=200)
    ),
    "attention: sinks, and half of each head rotated": _paged(
        Paged([(400, 2), (0, 1), (3, 20)], (4, 2, 24), qk_norm=True, has_sinks=True, rotated=0.5)
    ),
    "attention: no rotation": _paged(Paged([(40, 1), (3, 20)], (2, 1, 16), rotated=0)),
    "attention: more heads in a group than in a tile": _paged(
        Paged([(200, 1), (3, 5), (3, 17)], (20, 1, 16), dtype=F16, kv_dtype=F16)
    ),
    "attention: bfloat16, beyond element 2**32": _paged(
        Paged([(300, 2), (70, 19)], (4, 1, 128), dtype=BF16, kv_dtype=BF16, far=True)
    ),
    "attention: float32 over a float16 cache": _paged(
        Paged([(130, 1), (20, 17)], (2, 2, 256), block_size=256, kv_dtype=F16)
    ),
    "attention: bfloat16 over a float32 cache": _paged(
        Paged([(130, 1), (20, 17)], (2, 1, 128), qk_norm=True, dtype=BF16)
    ),
    "attention: a soft cap": _paged(Paged([(300, 1), (70, 20)], (2, 1, 16), soft_cap=1.5)),
    "attention: an int8 cache": _paged(
        Paged([(200, 2), (0, 1), (70, 18)], (4, 2, 24), qk_norm=True, kv_dtype=torch.int8)
    ),
    "attention: a latent of 64 + 16 elements": _paged(
        Paged([(200, 2), (70, 18)], (5, 1, 80), is_latent=True, rotated=0.2)
    ),
    "attention: deterministic, with a window and sinks, in a padded graph": _paged(
        Paged([(150, 1), (9, 5)], (4, 2, 72), window=45, has_sinks=True, is_deterministic=True)
    ),
}

_MIXED = [(5000, 1), (0, 1500), (3000, 700), *((37 * i, 1 + i % 7) for i in range(60))]
LARGE_CHECKS: dict[str, Check] = {
    "attention: Llama 8B, mixed": _paged(Paged(_MIXED, (32, 8, 128), dtype=BF16, kv_dtype=BF16)),
    "attention: Llama 8B, 100,000 tokens": _paged(
        Paged([(100_000, 1), (9, 1), (20_000, 6)], (32, 8, 128), dtype=BF16, kv_dtype=BF16)
    ),
    "attention: seven heads in a group, window 1,024": _paged(
        Paged(_MIXED, (14, 2, 64), window=1024, qk_norm=True, dtype=F16, kv_dtype=F16)
    ),
    "attention: Llama 8B, int8 cache": _paged(
        Paged(_MIXED, (32, 8, 128), dtype=BF16, kv_dtype=torch.int8)
    ),
    "attention: DeepSeek's latent": _paged(
        Paged(_MIXED, (16, 1, 576), is_latent=True, rotated=1 / 9, dtype=BF16, kv_dtype=BF16)
    ),
}
