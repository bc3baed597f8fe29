"""The C kernels' products with quantized weights, and the weight type itself."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from baton.kernels.cpu import CpuKernels, _native, instruction_sets
from baton.kernels.options import SILU
from baton.kernels.reference import ReferenceKernels
from baton.kernels.weight import Coding, Factor, Weight

REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)
F16, BF16, F32, I8 = torch.float16, torch.bfloat16, torch.float32, torch.int8

# The coding, its zero, and the dtype and group of each scale and each offset.
FORMS = {
    "Q8_0": (Coding.UINT8, 128, [(F16, 32)], []),
    "8 bits with offsets": (Coding.UINT8, 0, [(F32, 16)], [(F32, 48)]),
    "Q4_0": (Coding.UINT4, 8, [(F16, 32)], []),
    "Q4_K": (Coding.UINT4, 0, [(I8, 32), (F16, 256)], [(I8, 32), (F16, 256)]),
    "AWQ": (Coding.UINT4, 8, [(BF16, 128)], [(I8, 128), (F32, 128)]),
    "groups of 24": (Coding.UINT4, 8, [(F16, 24)], []),
    "Q5_1": (Coding.UINT5, 0, [(F16, 32)], [(F16, 32)]),
    "Q6_K": (Coding.UINT6, 32, [(I8, 16), (F16, 256)], []),
    "6 bits in groups of 32": (Coding.UINT6, 0, [(F32, 32)], [(F32, 32)]),
    "MXFP4": (Coding.E2M1, 0, [(BF16, 32)], []),
    "NVFP4": (Coding.E2M1, 0, [(torch.float8_e4m3fn, 16), (F32, 10_000)], []),
    "FP8": (Coding.E4M3, 0, [(F32, 128)], []),
}
every_form = pytest.mark.parametrize("form", FORMS)


@pytest.fixture(params=instruction_sets())
def kernels(request, each_layout):
    torch.set_num_threads(1)  # Torch's threads spin: on a busy machine that costs minutes.
    torch.manual_seed(0)
    return CpuKernels(3, request.param)


def random_weight(form, num_outputs, num_inputs, is_shuffled=False):
    coding, zero, scales, offsets = FORMS[form]

    def factors(kinds):
        values = (50 * torch.randn(num_outputs, -(-num_inputs // n)) for _, n in kinds)
        pairs = zip(values, kinds, strict=True)
        return tuple(Factor(v.clamp(-127, 127).to(dtype), n) for v, (dtype, n) in pairs)

    codes = torch.randint(2**coding.bits, (num_outputs, num_inputs), dtype=torch.uint8)
    if coding is Coding.E4M3:
        codes[codes & 0x7F == 0x7F] = 3  # It would be NaN.
    order = torch.randperm(num_inputs) if is_shuffled else None
    return Weight(codes, num_inputs, coding, zero, factors(scales), factors(offsets), order)


def exact_rows(num_rows, weight):
    """Rows that lose nothing to 8 bits: the kernel's every group has a 127 and smaller integers."""
    rows = torch.randint(-127, 128, (num_rows, weight.num_inputs)).float()
    order = weight.select_inputs(0, weight.num_inputs).order
    rows[:, slice(0, None, 16) if order is None else order[::16]] = 127
    return rows * 2.0 ** torch.randint(-3, 3, (num_rows, 1))


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5 * float(expected.abs().max()))


@every_form
@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 16), (7, 45, 104), (70, 33, 600)])
def test_products_and_embeddings_match_the_dequantized_weight(kernels, form, is_shuffled, shape):
    num_rows, num_outputs, num_inputs = shape
    weight = random_weight(form, num_outputs, num_inputs, is_shuffled)
    x, dense, bias = exact_rows(num_rows, weight), weight.dequantize(), torch.randn(num_outputs)
    matrix, tokens = kernels.pack(weight, 1e4 * bias), torch.arange(num_outputs).int().flip(0)
    assert_near(kernels.linear(x, matrix), x @ dense.T + 1e4 * bias)
    assert_near(kernels.embed(matrix, tokens), dense[tokens])
    assert_near(REFERENCE.embed(REFERENCE.pack(weight), tokens), dense[tokens])


@every_form
def test_the_largest_codes_do_not_overflow(kernels, form):
    weight = random_weight(form, 4, 64)
    top = {Coding.E2M1: 7, Coding.E4M3: 0x7E}.get(weight.coding, 2**weight.coding.bits - 1)
    weight.codes[:2], weight.codes[2:] = top, 0
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 64)
    assert_near(kernels.linear(x, kernels.pack(weight)), x @ weight.dequantize().T)


@every_form
def test_a_row_has_the_same_bits_whatever_the_batch_and_threads(kernels, form):
    gate, up = (random_weight(form, 70, 320) for _ in range(2))
    x, alone = torch.randn(150, 320) * 1e-5, CpuKernels(1, kernels.name.removeprefix("cpu-"))
    together = kernels.linear(x, kernels.pack_gated(gate, up), SILU).clone()
    matrix = alone.pack_gated(gate, up)
    for size in (1, 3, 4, 65):
        parts = [alone.linear(rows, matrix, SILU).clone() for rows in x.split(size)]
        assert torch.equal(torch.cat(parts), together)


@every_form
def test_instruction_sets_with_fused_multiply_adds_give_the_same_bits(form):
    weight, x = random_weight(form, 40, 288), torch.randn(6, 288)
    each = [CpuKernels(1, name) for name in instruction_sets() if name != "generic"]
    results = [kernels.linear(x, kernels.pack(weight)) for kernels in each]
    assert all(torch.equal(result, results[0]) for result in results)
    assert_near(
        results[0], CpuKernels(1, "generic").linear(x, CpuKernels(1, "generic").pack(weight))
    )


def test_rounding_a_row_to_8_bits_loses_half_a_step_of_each_group(kernels):
    ones = Factor(torch.ones(64, 1), 64)
    identity = Weight(torch.eye(64, dtype=torch.uint8), 64, Coding.UINT4, 0, (ones,))
    x = torch.randn(5, 64) * torch.tensor([1.0, 1000.0]).repeat_interleave(32)
    errors = (kernels.linear(x, kernels.pack(identity)) - x).view(5, 2, 32).abs().amax(-1)
    assert (errors <= x.view(5, 2, 32).abs().amax(-1) / 253.9).all()


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bad_row_spoils_only_itself(kernels, poison):
    x = torch.randn(6, 64)
    x[1], x[2, 40], x[3] = 0, poison, 1e-42
    y = kernels.linear(x, kernels.pack(random_weight("Q4_K", 9, 64)))
    assert y.isfinite().any(dim=1).tolist() == [True, True, False, True, True, True]
    assert not y[1].any()


@pytest.mark.parametrize("forms", [("Q4_K", "Q4_K"), ("Q4_K", "Q6_K"), ("Q8_0", "Q5_1")])
def test_unlike_weights_are_stacked_and_gated_without_loss(kernels, forms):
    first, second = (random_weight(form, 21, 256) for form in forms)
    x, bias, dense = exact_rows(5, first), 1e4 * torch.randn(63), torch.randn(21, 256)
    expected = x @ torch.cat([first.dequantize(), second.dequantize(), dense]).T + bias
    stacked = kernels.pack_stacked([first, second, Weight.of(dense)], bias)
    assert_near(kernels.linear(x, stacked), expected)
    assert_near(kernels.linear(x, kernels.pack_gated(first, second, bias[:42])), expected[:, :42])
    assert not Weight.join([first, second]).is_dense


def test_a_gate_that_cannot_share_a_coding_with_its_up_is_dequantized(kernels):
    gate, up, x = random_weight("FP8", 8, 32), torch.randn(8, 32), torch.randn(3, 32)
    expected = x @ torch.cat([gate.dequantize(), up]).T
    assert_near(kernels.linear(x, kernels.pack_gated(gate, up)), expected)


@pytest.mark.parametrize("form", ["Q4_K", "MXFP4", "FP8"])
def test_experts_give_the_bits_of_their_own_products(kernels, form):
    def new_expert():
        gate, up, down = (random_weight(form, *shape) for shape in [(48, 64), (48, 64), (64, 48)])
        return kernels.pack_gated(gate, up), kernels.pack(down)

    experts, x = [new_expert() for _ in range(3)], torch.randn(150, 64) * 1e-5
    ids = torch.randint(3, (150, 1), dtype=torch.int32)
    mixed = kernels.mix_experts(x, kernels.pack_experts(experts), SILU, ids, torch.ones(150, 1))
    for id, (gate_up, down) in enumerate(experts):
        rows = ids[:, 0] == id
        assert torch.equal(
            mixed[rows], kernels.linear(kernels.linear(x[rows], gate_up, SILU), down)
        )


@every_form
@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("inputs", [(0, 256), (256, 600), (288, 576), (100, 203), (5, 6)])
def test_any_range_of_inputs_can_be_cut_out(form, is_shuffled, inputs):
    whole, kernels = random_weight(form, 20, 600, is_shuffled), CpuKernels(1)
    part, expected = whole.select_inputs(*inputs), whole.dequantize()[:, slice(*inputs)]
    assert torch.equal(part.dequantize(), expected)
    x = exact_rows(3, part)
    assert_near(kernels.linear(x, kernels.pack(part)), x @ expected.T)


def test_a_cut_between_groups_adds_no_padding_and_keeps_the_groups():
    part = random_weight("Q4_K", 4, 768).select_inputs(384, 768)
    assert (part.codes.shape, part.order) == ((4, 384), None)
    assert [factor.group for factor in part.scales] == [32, 128]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"coding": 9}, "no coding"),
        ({"group_size": 64}, "no groups of 64"),
        ({"num_groups": 1}, "cannot hold"),
        ({"factors": ((7, 1), (0, 0), (0, 0), (0, 0))}, "dtype 7"),
        ({"has_order": True}, "no input"),
    ],
)
def test_a_wrong_layout_is_refused(change, message):
    kernels = CpuKernels(1)
    (layout,) = kernels.pack(random_weight("Q4_0", 4, 64)).layouts
    layout = layout._replace(quantization=layout.quantization._replace(**change))
    with pytest.raises(ValueError, match=message):
        _native.adopt(kernels._context, lambda size: np.full(size, 1, np.uint8), *layout)


def test_codes_with_too_few_scales_are_refused():
    weight = random_weight("Q4_0", 4, 64)
    with pytest.raises(IndexError):
        CpuKernels(1).pack(replace(weight, scales=(Factor(torch.ones(4, 1), 32),)))
