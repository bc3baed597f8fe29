"""The C kernels' matrix products, norms, activations and embeddings."""

import pytest
import torch

from baton.kernels.cpu import CpuKernels, instruction_sets
from baton.kernels.interface import Norm
from baton.kernels.options import GELU_TANH, SILU, Activation
from baton.kernels.reference import ReferenceKernels

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
CLIPPED = Activation(alpha=1.702, offset=1.0, limit=0.7)
REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)


@pytest.fixture(params=instruction_sets())
def kernels(request, each_layout):
    torch.set_num_threads(1)  # Torch's threads spin: on a busy machine that costs minutes.
    torch.manual_seed(0)
    return CpuKernels(3, request.param)


def random_layer(num_outputs, num_inputs, dtype):
    gate, up = (torch.randn(2, num_outputs, num_inputs) / num_inputs**0.5).to(dtype)
    return gate, up, torch.randn(2 * num_outputs).to(dtype), Norm(torch.randn(num_inputs), 1e-2)


def all_products(kernels, layer, x, residual):
    gate, up, bias, norm = layer
    gated, total = kernels.pack_gated(gate, up, bias), x.clone()
    normed = kernels.normalize(x, norm).clone()
    results = [normed, kernels.add_normalize(total, x.flip(1), norm), total]
    results.append(residual + kernels.linear(x, kernels.pack(gate, bias[: len(gate)])))
    results.append(kernels.linear(normed, kernels.pack(up)).clone())
    results.append(kernels.linear(normed, gated).clone())
    results += [kernels.linear(normed, gated, a).clone() for a in (SILU, GELU_TANH, CLIPPED)]
    return torch.cat([*results, kernels.logits(normed, kernels.pack(up))], dim=1)


def embed(kernels, table, tokens):
    return kernels.embed(kernels.pack(table), torch.tensor(tokens, dtype=torch.int32))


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
        assert torch.equal(all_products(other, layer, x[rows], residual[rows]), whole[rows])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("num_rows", "num_outputs", "num_inputs"),
    [(1, 1, 1), (7, 33, 15), (17, 259, 77), (101, 50, 1027)],
)
def test_an_activation_has_the_same_bits_apart_from_its_product(
    kernels, dtype, num_rows, num_outputs, num_inputs
):
    """In a step with adapters the two are apart, also for the rows that have no adapter."""
    gate, up, bias, _ = random_layer(num_outputs, num_inputs, dtype)
    x, matrix = torch.randn(num_rows, num_inputs), kernels.pack_gated(gate, up, bias)
    for activation in (SILU, GELU_TANH, CLIPPED):
        apart = kernels.activate(kernels.linear(x, matrix), activation)
        assert torch.equal(apart, kernels.linear(x, matrix, activation))


def test_the_gate_is_accurate_far_from_zero(kernels):
    gates = torch.cat([torch.linspace(-80, 80, 2001), torch.tensor([-1e30, 1e30])])[:, None]
    matrix, one = kernels.pack_gated(gates, torch.ones_like(gates)), torch.ones(1, 1)
    silu, gelu = torch.nn.functional.silu(gates.T), torch.nn.GELU("tanh")(gates.T.double())
    torch.testing.assert_close(kernels.linear(one, matrix, SILU), silu, rtol=1e-6, atol=0)
    torch.testing.assert_close(kernels.linear(one, matrix, GELU_TANH), gelu.float())


@pytest.mark.parametrize("dtype", DTYPES)
def test_embeddings_are_the_exact_rows_of_the_table(kernels, dtype):
    table, tokens = torch.randn(259, 37).to(dtype), torch.randperm(259)
    rows = embed(kernels, table, tokens.tolist())
    assert torch.equal(rows, table[tokens].float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_weight_widens_exactly(kernels, dtype):
    table = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(64, -1)
    rows = embed(kernels, table, range(64))
    torch.testing.assert_close(rows, table.float(), rtol=0, atol=0, equal_nan=True)


def test_a_step_may_want_no_logits(kernels):
    head, _, _, norm = random_layer(259, 20, torch.bfloat16)
    assert kernels.logits(
        kernels.normalize(torch.empty(0, 20), norm), kernels.pack(head)
    ).shape == (0, 259)


def test_a_weight_need_not_be_contiguous(kernels):
    table = torch.randn(5, 40).T
    assert torch.equal(embed(kernels, table, range(40)), table)
