"""The kernels that take one row at a time: norms, activations, the router and the sampler."""

import itertools
from functools import partial

import numpy as np
import torch

from baton.kernels.cuda import CudaKernels
from baton.kernels.interface import Backend, SamplingParams
from baton.kernels.options import GELU_TANH, SILU, Activation, Routing, Scoring
from baton.kernels.reference import ReferenceKernels
from benchmarks.gpu_check.kernels.comparing import (
    BF16,
    F16,
    F32,
    TOLERANCES,
    Check,
    compare,
    random_norm,
)

_ROUTINGS = [
    Routing(top_k=1),
    Routing(top_k=4, renormalize=False),
    Routing(top_k=6, scoring=Scoring.sqrtsoftplus),
    Routing(top_k=5, scoring=Scoring.sigmoid, scale=2.5, num_groups=6, top_groups=2),
]


def check_layers(width: int, inner: int, dtype: torch.dtype, device: torch.device) -> str:
    """Everything in a step but attention: embedding, norms, activation, products and logits."""
    torch.manual_seed(0)
    norm = random_norm(width, dtype, device)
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
        is_as_apart = torch.equal(added, kernels.normalize(x, norm))
        assert is_as_apart, "adding and normalizing in two kernels gives other bits"
        results.append([kernels.linear(normed, kernels.pack(up)), *gated, logits, added, x])
    return max(compare(a, b, TOLERANCES[dtype]) for a, b in zip(*results, strict=True))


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


def check_routing(device: torch.device) -> str:
    torch.manual_seed(0)
    logits, errors = 3 * torch.randn(8, 36, device=device), []
    logits[:2] = logits[:2].round()  # Among equals, the lower index wins.
    logits[2] -= 12  # Small scores must keep their precision.
    logits[5, 7], logits[6], logits[7] = torch.inf, torch.nan, -torch.inf
    both: list[Backend] = [CudaKernels(device, F32), ReferenceKernels(device, F32)]
    cases = zip(_ROUTINGS, [None, 0.2 * torch.randn(36, device=device)] * 2, strict=True)
    with np.errstate(all="ignore"):
        results = [[kernels.route(logits, *case) for kernels in both] for case in cases]
    for routing, ((ids, weights), expected) in zip(_ROUTINGS, results, strict=True):
        assert torch.equal(ids[:5], expected[0][:5].int()), routing
        assert all(len(set(row) & set(range(36))) == routing.top_k for row in ids.tolist()), ids
        errors.append(compare(weights[:5], expected[1][:5], TOLERANCES[F32]))
    return max(errors)


CHECKS: dict[str, Check] = {
    "layers: float32": partial(check_layers, 50, 1100, F32),
    "layers: float16": partial(check_layers, 576, 104, F16),
    "layers: bfloat16": partial(check_layers, 64, 2048, BF16),
    "sampling: 259 tokens": partial(check_sampling, 259, 2),
    "sampling: 9,001 tokens": partial(check_sampling, 9001, 1),
    "routing": check_routing,
}
LARGE_CHECKS: dict[str, Check] = {
    "layers: Llama 8B": partial(check_layers, 4096, 14336, BF16),
    "sampling: 128,256 tokens": partial(check_sampling, 128256, 10),
}
