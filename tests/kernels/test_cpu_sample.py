"""The C kernels' sampler."""

import numpy as np
import pytest
import torch

from baton.kernels.cpu import CpuKernels, instruction_sets
from baton.kernels.interface import SamplingParams
from baton.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)


@pytest.fixture(params=instruction_sets())
def kernels(request):
    torch.set_num_threads(1)  # Torch's threads spin: on a busy machine that costs minutes.
    torch.manual_seed(0)
    return CpuKernels(3, request.param)


def make_params(num_rows, temperatures, top_ks, top_ps):
    """Each row gets one of each list's values."""
    draw = np.random.default_rng(0)
    return SamplingParams(
        temperature=draw.choice(temperatures, num_rows).astype(np.float32),
        top_k=draw.choice(top_ks, num_rows).astype(np.int32),
        top_p=draw.choice(top_ps, num_rows).astype(np.float32),
        keys=draw.integers(2**32, size=(num_rows, 2), dtype=np.uint32),
    )


def varied_params(num_rows, vocab_size):
    top_ks = [min(k, vocab_size) for k in (1, 2, 40, 1000, vocab_size, vocab_size)]
    return make_params(num_rows, [0, 1e-5, 0.3, 1, 1, 2, 1e30], top_ks, [1e-30, 0.13, 0.93, 1, 1])


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize(("num_rows", "vocab_size"), [(9, 1), (200, 5), (300, 259), (24, 49155)])
def test_tokens_match_the_reference(kernels, num_rows, vocab_size, has_ties):
    logits = 3 * torch.randn(num_rows, vocab_size)
    logits[:, 1::3] = -torch.inf
    logits = logits.round() if has_ties else logits
    params = varied_params(num_rows, vocab_size)
    assert kernels.sample(logits, params).tolist() == REFERENCE.sample(logits, params).tolist()


@pytest.mark.parametrize(
    ("top_k", "top_p", "staying"),
    [
        (5, 1, {0, 1, 2, 3, 4}),
        (1, 1, {3}),
        (2, 1, {0, 3, 4}),  # Equal tokens stay or go together.
        (5, 0.39, {3}),
        (5, 0.41, {0, 3, 4}),
        (5, 0.81, {0, 2, 3, 4}),
        (2, 0.45, {3}),  # 0.4 is half of what top_k left.
    ],
)
def test_cuts_keep_exactly_the_tokens_that_the_interface_names(kernels, top_k, top_p, staying):
    logits = torch.tensor([0.2, 0.05, 0.15, 0.4, 0.2]).log().repeat(500, 1)
    assert set(kernels.sample(logits, make_params(500, [1], [top_k], [top_p])).tolist()) == staying


def test_top_k_separates_logits_that_differ_in_the_last_bit(kernels):
    logits = torch.cat([torch.zeros(1), -1 - 2.0**-23 * torch.arange(40)]).repeat(500, 1)
    assert set(kernels.sample(logits, make_params(500, [1], [7], [1])).tolist()) == set(range(7))


@pytest.mark.parametrize("temperature", [0, 1])
def test_rows_with_nan_or_no_finite_maximum_give_no_token(kernels, temperature):
    logits = torch.zeros(5, 37)
    logits[0, 0] = logits[1, 36] = torch.nan
    logits[2, 9], logits[3], logits[4, 36] = torch.inf, -torch.inf, 100
    tokens = kernels.sample(logits, make_params(5, [temperature], [37], [0.5]))
    assert tokens.tolist() == [-1, -1, -1, -1, 36]


def test_a_row_draws_the_same_token_alone(kernels):
    logits, params = torch.randn(60, 3001), varied_params(60, 3001)
    serial = CpuKernels(1, kernels.name.removeprefix("cpu-"))
    for row, token in enumerate(kernels.sample(logits, params).tolist()):
        alone = SamplingParams(
            **{name: values[row : row + 1] for name, values in vars(params).items()}
        )
        assert serial.sample(logits[row : row + 1], alone).item() == token
