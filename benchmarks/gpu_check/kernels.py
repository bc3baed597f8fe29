"""Each Triton kernel against the reference in float32. The tests run these in the interpreter."""

import itertools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from baton.kernels.cuda import CudaKernels
from baton.kernels.interface import Backend, Heads, Norm, SamplingParams
from baton.kernels.options import GELU_TANH, SILU, Activation
from baton.kernels.reference import ReferenceKernels
from baton.kernels.steps import Batch, Cache, Plan, StepShape
from benchmarks.gpu_check.report import Report

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32

# Of a row's norm. A 16-bit result has been rounded a few times, each by up to its epsilon.
TOLERANCES = {BF16: 3 * torch.finfo(BF16).eps, F16: 3 * torch.finfo(F16).eps, F32: 1e-5}


@dataclass(frozen=True)
class Paged:
    """A step of attention. One of up to eight rows runs as a graph, with padding."""

    slices: list[tuple[int, int]]  # for each sequence, its cached tokens and its new ones
    heads: tuple[int, int, int]  # query heads, KV heads, head_dim
    block_size: int = 16
    window: int | None = None
    qk_norm: bool = False
    has_sinks: bool = False
    rotated: float = 1.0  # the share of each head
    dtype: torch.dtype = F32
    kv_dtype: torch.dtype = F32
    far: bool = False  # whether the blocks lie beyond element 2**32 of their layer


def check_attention(case: Paged, device: torch.device) -> str:
    torch.manual_seed(0)
    num_heads, num_kv_heads, head_dim = case.heads
    batch, expected_cache = _scatter_history(case, device)
    cache, own_blocks, first_block = _copy_cache(expected_cache, case)
    moved = Batch(**vars(batch) | {"block_tables": batch.block_tables + first_block})
    frequencies = 1e4 ** -torch.linspace(0, 1, int(case.rotated * head_dim) // 2, device=device)
    q_norm, k_norm = (_norm(head_dim, case.dtype, device) if case.qk_norm else None for _ in "qk")
    sinks = 2 + torch.randn(num_heads, device=device) if case.has_sinks else None
    heads = Heads(*case.heads, 0.9 * head_dim**-0.5, case.window, q_norm, k_norm, sinks)
    num_rows = len(batch.tokens)
    width = (num_heads + 2 * num_kv_heads) * head_dim
    qkv = torch.randn(max(num_rows, 8), width, device=device).to(case.dtype)

    def attend(kernels: Backend, plans: list[Plan]) -> Tensor:
        (plan,) = plans
        rotation = kernels.cos_sin(plan.positions[:, None] * frequencies) if case.rotated else None
        rows = qkv[: len(plan.tokens)].to(kernels.dtype, copy=True)
        return kernels.attend(rows, heads, rotation, plan, 0)

    reference, kernels = ReferenceKernels(device, F32), CudaKernels(device, case.dtype)
    expected = attend(reference, [reference.plan(batch, expected_cache)])
    largest = StepShape(8, 8, batch.block_tables.shape[2], num_heads * head_dim)
    actual = kernels.bind(partial(attend, kernels), [cache], largest)(moved)

    tolerance = max(TOLERANCES[case.dtype], TOLERANCES[case.kv_dtype])
    for name, half in expected_cache.planes.items():
        written = own_blocks.planes[name]
        assert torch.equal(written.isnan(), half.isnan()), f"{name} went to the wrong slots"
        _compare(written.nan_to_num(1), half.nan_to_num(1), tolerance)
    return _compare(actual.reshape(-1, head_dim), expected.reshape(-1, head_dim), tolerance)


def check_layers(width: int, inner: int, dtype: torch.dtype, device: torch.device) -> str:
    """Everything in a step but attention: embedding, norms, activation, products and logits."""
    torch.manual_seed(0)
    norm = _norm(width, dtype, device)
    shapes = [(50, width), (inner, width), (inner, width), (width, inner), (2 * inner,), (width,)]
    table, gate, up, down, gate_up_bias, down_bias = (
        (torch.randn(shape, device=device) / shape[-1] ** 0.5).to(dtype) for shape in shapes
    )
    tokens, results = torch.tensor([49, 0, 7, 7, 3], device=device), []
    both: list[Backend] = [CudaKernels(device, dtype), ReferenceKernels(device, F32)]
    for kernels in both:
        x = kernels.embed(kernels.pack(table), tokens)
        normed, gate_up = kernels.normalize(x, norm), kernels.pack_gated(gate, up, gate_up_bias)
        activations = SILU, GELU_TANH, Activation(alpha=1.702, offset=1.0, limit=0.9)
        gated = [kernels.linear(normed, gate_up, activation) for activation in activations]
        logits = kernels.logits(normed, kernels.pack(table))
        assert logits.dtype == F32
        added = kernels.add_normalize(
            x, kernels.linear(gated[0], kernels.pack(down, down_bias)), norm
        )
        results.append([kernels.linear(normed, kernels.pack(up)), *gated, logits, added, x])
    return max(_compare(a, b, TOLERANCES[dtype]) for a, b in zip(*results, strict=True))


def check_sampling(vocab_size: int, repeats: int, device: torch.device) -> str:
    torch.manual_seed(0)
    cuts = itertools.product([0.7, 2.0], [2, 40, vocab_size], [1e-30, 0.3, 0.9, 1.0])
    choices = [(0.0, vocab_size, 1.0), (1e-5, vocab_size, 0.5), *cuts] * repeats
    logits = 2 * torch.randn(len(choices), vocab_size, device=device)
    logits[::3] = logits[::3].round()  # Ties, at the peak and at the cuts.
    logits[1::5, 5:] = -torch.inf  # Fewer tokens than top_k.
    broken = torch.randn(4, vocab_size, device=device)
    broken[0, -1], broken[1, 0], broken[2, 1], broken[3] = (
        torch.nan,
        torch.nan,
        torch.inf,
        -torch.inf,
    )
    logits, choices = torch.cat([logits, broken]), choices + choices[:4]
    temperature, top_k, top_p = zip(*choices, strict=True)
    params = SamplingParams(
        np.array(temperature, np.float32),
        np.array(top_k, np.int32),
        np.array(top_p, np.float32),
        np.random.default_rng(0).integers(2**32, size=(len(choices), 2), dtype=np.uint32),
    )
    actual = CudaKernels(device, F32).sample(logits, params).tolist()
    expected = ReferenceKernels(device, F32).sample(logits, params).tolist()
    wrong = [row for row in zip(choices, actual, expected, strict=True) if row[1] != row[2]]
    assert not wrong, f"(temperature, top_k, top_p), token, reference's token: {wrong}"
    return f"{len(choices)} equal tokens"


def _scatter_history(case: Paged, device: torch.device) -> tuple[Batch, Cache]:
    """Shuffled blocks with NaN in each unused slot. Unused table entries name a block of NaN."""
    cached, new = np.array(case.slices, np.int32).T
    counts = -(-(cached + new) // case.block_size)
    shape = (2, 1, int(counts.sum()) + 2, case.block_size, *case.heads[1:])
    kv = torch.full(shape, torch.nan, dtype=case.kv_dtype, device=device)
    unused = iter(np.random.default_rng(0).permutation(counts.sum()) + 2)
    tables = np.ones((len(counts), counts.max() + 1), np.int32)
    for table, count, num_cached in zip(tables, counts, cached, strict=True):
        table[:count] = list(itertools.islice(unused, count))
        places, offsets = np.divmod(np.arange(num_cached), case.block_size)
        history = torch.randn(2, num_cached, *case.heads[1:], device=device)
        kv[:, 0, torch.tensor(table[places]), torch.tensor(offsets)] = history.to(kv.dtype)
    rows = np.arange(new.sum(), dtype=np.int32)
    row_starts = np.array([0, *new.cumsum()], np.int32)
    return Batch(rows, row_starts, cached + new, tables[None], rows), _cache(kv[0], kv[1])


def _copy_cache(source: Cache, case: Paged) -> tuple[Cache, Cache, int]:
    """A cache that ends in a copy of `source`, that copy, and the index of its first block."""
    _, count, *block_shape = source.keys.shape
    first = 2**32 // source.keys[0, 0].numel() + 1 if case.far else 0
    size, dtype = (first + 2 * count) * source.keys[0, 0].numel(), source.keys.dtype
    if source.keys.is_cuda:
        memory = source.keys.new_empty(size)
    else:
        with tempfile.NamedTemporaryFile() as file:  # A sparse file needs no memory to speak of.
            memory = torch.from_file(file.name, shared=True, size=size, dtype=dtype)
    memory = memory.view(1, -1, *block_shape)  # The halves overlap where neither is used.
    cache = _cache(memory[:, :-count], memory[:, count:])
    copy = _cache(
        cache.keys[:, first:].copy_(source.keys), cache.values[:, first:].copy_(source.values)
    )
    return cache, copy, first


def _cache(keys: Tensor, values: Tensor) -> Cache:
    return Cache({"keys": keys, "values": values})


def _norm(width: int, dtype: torch.dtype, device: torch.device) -> Norm:
    # The epsilon is large enough for a kernel that dropped it to fail.
    return Norm((1 + 0.3 * torch.randn(width, device=device)).to(dtype).float(), 1e-2)


def _compare(actual: Tensor, expected: Tensor, tolerance: float) -> str:
    assert actual.shape == expected.shape
    errors = (actual.double() - expected.double()).norm(dim=-1) / expected.double().norm(dim=-1)
    error = errors.max().item()
    assert error < tolerance, f"error {error:.1e} in row {errors.argmax()}, over {tolerance:.1e}"
    return f"error {error:.7f}"


Check = Callable[[torch.device], str]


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
    "layers: float32": partial(check_layers, 50, 1100, F32),
    "layers: float16": partial(check_layers, 576, 104, F16),
    "layers: bfloat16": partial(check_layers, 64, 2048, BF16),
    "sampling: 259 tokens": partial(check_sampling, 259, 2),
    "sampling: 9,001 tokens": partial(check_sampling, 9001, 1),
}

_MIXED = [(5000, 1), (0, 1500), (3000, 700), *((37 * i, 1 + i % 7) for i in range(60))]
_LARGE_CHECKS: dict[str, Check] = {
    "attention: Llama 8B, mixed": _paged(Paged(_MIXED, (32, 8, 128), dtype=BF16, kv_dtype=BF16)),
    "attention: Llama 8B, 100,000 tokens": _paged(
        Paged([(100_000, 1), (9, 1), (20_000, 6)], (32, 8, 128), dtype=BF16, kv_dtype=BF16)
    ),
    "attention: seven heads in a group, window 1,024": _paged(
        Paged(_MIXED, (14, 2, 64), window=1024, qk_norm=True, dtype=F16, kv_dtype=F16)
    ),
    "layers: Llama 8B": partial(check_layers, 4096, 14336, BF16),
    "sampling: 128,256 tokens": partial(check_sampling, 128256, 10),
}


def run(device: torch.device, report: Report) -> None:
    if device.type == "cuda":
        checks = CHECKS | _LARGE_CHECKS
    else:  # The tests run them all in the interpreter.
        checks = {name: CHECKS[name] for name in list(CHECKS)[::8]}
    for name, check in checks.items():
        report.check(name, check, device)
