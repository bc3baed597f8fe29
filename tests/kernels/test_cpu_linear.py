"""The C kernels' matrix products and embeddings."""

import numpy as np
import pytest
import torch

from baton.kernels.cpu import CpuKernels, instruction_sets
from baton.kernels.interface import Batch, Norm
from baton.kernels.reference import ReferenceKernels

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)


@pytest.fixture(params=instruction_sets())
def kernels(request):
    torch.set_num_threads(1)  # Torch's threads spin: on a busy machine that costs minutes.
    torch.manual_seed(0)
    return CpuKernels(3, request.param)


def random_layer(num_outputs, num_inputs, dtype):
    gate, up = (torch.randn(2, num_outputs, num_inputs) / num_inputs**0.5).to(dtype)
    return gate, up, torch.randn(2 * num_outputs).to(dtype), Norm(torch.randn(num_inputs), 1e-2)


def all_products(kernels, layer, x, residual):
    gate, up, bias, norm = layer
    biased, residual = kernels.pack(gate, bias[: len(gate)]), residual.clone()
    kernels.add_linear(residual, x, biased)
    return torch.stack(
        [
            residual,
            kernels.norm_linear(x, norm, biased).clone(),
            kernels.norm_linear(x, norm, kernels.pack(up)),
            kernels.norm_gated(x, norm, kernels.pack_gated(gate, up, bias)),
        ]
    )


def plan_for(kernels, tokens, logit_rows=()):
    arrays = [tokens, [0, len(tokens)], [len(tokens)], [[0]], logit_rows]
    batch = Batch(*(np.array(values, np.int32) for values in arrays))
    cache = kernels.new_cache((1, 1, len(tokens), 1, 2), torch.float32)
    return kernels.plan(batch, cache, torch.ones(1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("num_rows", "num_outputs", "num_inputs"),
    [(1, 1, 1), (2, 7, 3), (5, 16, 8), (7, 33, 15), (13, 104, 64), (17, 259, 77), (101, 50, 1027)],
)
def test_products_match_the_reference(kernels, dtype, num_rows, num_outputs, num_inputs):
    layer = random_layer(num_outputs, num_inputs, dtype)
    inputs = torch.randn(num_rows, num_inputs), torch.randn(num_rows, num_outputs)
    torch.testing.assert_close(
        all_products(kernels, layer, *inputs), all_products(REFERENCE, layer, *inputs)
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_has_the_same_bits_in_any_batch_on_any_number_of_threads(kernels, dtype):
    layer = random_layer(75, 1027, dtype)
    x, residual = torch.randn(110, 1027), torch.randn(110, 75)
    whole = all_products(kernels, layer, x, residual)
    for size in [*range(1, 18), 49, 97]:
        other = CpuKernels(1 + size % 4, kernels.name.removeprefix("cpu-"))
        rows = torch.randperm(110)[:size]
        assert torch.equal(all_products(other, layer, x[rows], residual[rows]), whole[:, rows])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("num_rows", "num_outputs", "num_inputs"),
    [(1, 1, 1), (7, 33, 15), (17, 259, 77), (101, 50, 1027)],
)
def test_an_adapters_term_joins_before_the_gate(kernels, dtype, num_rows, num_outputs, num_inputs):
    gate, up, bias, norm = random_layer(num_outputs, num_inputs, dtype)
    x, extra = torch.randn(num_rows, num_inputs), torch.randn(num_rows, 2 * num_outputs)
    extra[1::2] = 0  # These rows have no adapter, and must keep their bits.
    matrix = kernels.pack_gated(gate, up, bias)
    actual = kernels.norm_gated(x, norm, matrix, extra).clone()
    expected = REFERENCE.norm_gated(x, norm, REFERENCE.pack_gated(gate, up, bias), extra)
    torch.testing.assert_close(actual, expected)
    assert torch.equal(actual[1::2], kernels.norm_gated(x, norm, matrix)[1::2])


def test_the_gate_is_accurate_far_from_zero(kernels):
    gates = torch.cat([torch.linspace(-80, 80, 2001), torch.tensor([-1e30, 1e30])])[:, None]
    matrix = kernels.pack_gated(gates, torch.ones_like(gates))
    result = kernels.norm_gated(torch.ones(1, 1), Norm(torch.ones(1), 0.0), matrix)
    torch.testing.assert_close(result, torch.nn.functional.silu(gates.T), rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_embeddings_are_the_exact_rows_of_the_table(kernels, dtype):
    table, tokens = torch.randn(259, 37).to(dtype), torch.randperm(259)
    rows = kernels.embed(kernels.pack(table), plan_for(kernels, tokens.tolist()))
    assert torch.equal(rows, table[tokens].float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_weight_widens_exactly(kernels, dtype):
    table = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(64, -1)
    rows = kernels.embed(kernels.pack(table), plan_for(kernels, range(64)))
    torch.testing.assert_close(rows, table.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("logit_rows", [[], [4], [8, 0, 3]])
def test_logits_are_computed_for_the_rows_that_want_them(kernels, logit_rows):
    head, _, _, norm = random_layer(259, 20, torch.bfloat16)
    x = torch.randn(9, 20)
    actual, expected = (
        k.logits(x, norm, k.pack(head), plan_for(k, [0] * 9, logit_rows))
        for k in (kernels, REFERENCE)
    )
    torch.testing.assert_close(actual, expected)


def test_a_weight_need_not_be_contiguous(kernels):
    table = torch.randn(5, 40).T
    assert torch.equal(kernels.embed(kernels.pack(table), plan_for(kernels, range(40))), table)
