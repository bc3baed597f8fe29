"""The C kernels of latent attention match the reference, and keep their bits in any step."""

import numpy as np
import pytest
import torch

from baton.kernels.cpu import CpuKernels
from baton.kernels.cpu._native import instruction_sets
from baton.kernels.interface import HEAD_ALIGNMENT, Heads
from baton.kernels.reference import ReferenceKernels
from baton.kernels.steps import Batch
from tests.kernels.caches import new_cache

REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)
LENGTH = 300  # more than one span of the softmax


@pytest.fixture(params=instruction_sets())
def kernels(request):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    return CpuKernels(3, request.param)


def attend_in_chunks(kernels, heads, rows, dtype, block_size, chunk):
    num_blocks, outputs = -(-LENGTH // block_size), []
    cache = new_cache(
        kernels, (2, num_blocks, block_size, 1, heads.head_dim), dtype, is_latent=True
    )
    cache.keys.fill_(torch.nan)
    tables = np.random.default_rng(0).permutation(num_blocks).astype(np.int32)[None, None]
    for start in range(0, LENGTH, chunk):
        part = rows[start : start + chunk].clone()
        arrays = [0] * len(part), [0, len(part)], [start + len(part)], tables, []
        plan = kernels.plan(Batch(*map(np.int32, arrays)), cache)
        rotation = kernels.cos_sin(plan.positions[:, None] * 0.7 ** torch.arange(3))
        outputs.append(kernels.attend(part, heads, rotation, plan, 1).clone())
    return torch.cat(outputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("num_heads", "width"), [(3, 22), (20, 72)])
def test_attention_matches_the_reference_and_keeps_its_bits(kernels, dtype, num_heads, width):
    heads, rows = Heads(num_heads, 1, width, 0.2), torch.randn(LENGTH, (num_heads + 1) * width)
    whole = attend_in_chunks(kernels, heads, rows, dtype, 16, LENGTH)
    expected = attend_in_chunks(REFERENCE, heads, rows, dtype, 7, 50)
    torch.testing.assert_close(whole, expected, rtol=0, atol=1e-5 + torch.finfo(dtype).eps)
    for block_size, chunk in [(5, 1), (100, 13)]:
        assert attend_in_chunks(kernels, heads, rows, dtype, block_size, chunk).equal(whole)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_head_is_multiplied_with_its_own_matrix(kernels, dtype):
    x, weight = torch.randn(61, 5, 19), torch.randn(5, 3 * HEAD_ALIGNMENT, 19).to(dtype)
    matrix = kernels.pack(weight.flatten(0, 1))
    y = kernels.linear_by_head(x, matrix).clone()
    torch.testing.assert_close(y, torch.einsum("rhi,hoi->rho", x, weight.float()))
    assert kernels.linear_by_head(x[7:8], matrix).equal(y[7:8])
    with pytest.raises(ValueError, match="cannot be divided among 7 heads"):
        kernels.linear_by_head(torch.randn(1, 7, 19), matrix)
