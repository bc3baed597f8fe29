"""Matrix products: quantized weights, FP8, experts and adapters."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import torch
from torch.nn import functional

from baton.kernels.cuda import CudaKernels
from baton.kernels.cuda.device_info import DeviceInfo
from baton.kernels.interface import Backend
from baton.kernels.options import SILU
from baton.kernels.reference import ReferenceKernels
from baton.kernels.steps import Batch
from baton.kernels.weight import Coding, Factor, Weight
from benchmarks.gpu_check.kernels.comparing import BF16, F16, F32, TOLERANCES, Check, compare

_I8, _E4M3 = torch.int8, torch.float8_e4m3fn
_FP8_TOLERANCE = 0.06  # Activations in FP8 have three bits of mantissa.
_Factors = list[tuple[torch.dtype, int]]

FORMS: dict[str, tuple[Coding, int, _Factors, _Factors]] = {
    "Q8_0": (Coding.UINT8, 128, [(F16, 32)], []),
    "Q4_K": (Coding.UINT4, 0, [(_I8, 32), (F16, 256)], [(_I8, 32), (F16, 256)]),
    "Q6_K": (Coding.UINT6, 32, [(_I8, 16), (F16, 256)], []),
    "AWQ": (Coding.UINT4, 8, [(BF16, 128)], [(_I8, 128), (F32, 128)]),
    "GPTQ in act order": (Coding.UINT4, 8, [(F16, 24)], []),
    "MXFP4": (Coding.E2M1, 0, [(BF16, 32)], []),
    "NVFP4": (Coding.E2M1, 0, [(_E4M3, 16), (F32, 100_000)], []),
    "FP8 blocks": (Coding.E4M3, 0, [(F32, 128)], []),
    "FP8": (Coding.E4M3, 0, [(BF16, 100_000)], []),
}
"""The coding, its zero, and the dtype and group of each scale and each offset."""


def random_weight(form: str, num_outputs: int, num_inputs: int) -> Weight:
    """Its products are about as large as their inputs. Any other form than `FORMS` is dense."""
    if form not in FORMS:
        return Weight.of((torch.randn(num_outputs, num_inputs) / num_inputs**0.5).bfloat16())
    coding, zero, scales, offsets = FORMS[form]
    typical = {Coding.E2M1: 3, Coding.E4M3: 100}.get(coding, 2**coding.bits / 3)

    def draw(kinds: _Factors) -> tuple[Factor, ...]:
        sizes = [20.0] * (len(kinds) - 1) + [20.0 ** (1 - len(kinds)) / typical / num_inputs**0.5]
        return tuple(
            Factor((size * torch.randn(num_outputs, -(-num_inputs // n))).to(dtype), n)
            for size, (dtype, n) in zip(sizes, kinds, strict=False)
        )

    codes = torch.randint(2**coding.bits, (num_outputs, num_inputs), dtype=torch.uint8)
    if coding is Coding.E4M3:
        codes[codes & 0x7F == 0x7F] = 3  # It would be NaN.
    order = torch.randperm(num_inputs) if "act order" in form else None
    return Weight(codes, num_inputs, coding, zero, draw(scales), draw(offsets), order)


def check_quantized(form: str, shape: tuple[int, int, int], device: torch.device) -> str:
    """Alone as a table, and fused with a projection in another form."""
    torch.manual_seed(0)
    num_rows, num_outputs, num_inputs = shape
    weights = [random_weight(own, num_outputs, num_inputs) for own in (form, "Q6_K")]
    kernels, bias = CudaKernels(device, BF16), torch.randn(2 * num_outputs).bfloat16()
    dense = torch.cat([weight.dequantize() for weight in weights]).to(device)
    x, tokens = torch.randn(num_rows, num_inputs, device=device).bfloat16(), [num_outputs - 1, 0]
    table = kernels.pack(weights[0])
    bits = 4 if weights[0].coding.bits == 4 else 8
    assert table.parts[0].codes.shape[1] < num_inputs * bits / 8 + 16, "the codes were widened"
    compare(kernels.embed(table, torch.tensor(tokens, device=device)), dense[tokens], 1e-2)
    y = kernels.logits(x, kernels.pack_stacked(weights, bias))
    return compare(y, x.float() @ dense.T + bias.to(device), TOLERANCES[BF16])


def check_fp8(form: str, shape: tuple[int, int, int], device: torch.device) -> str:
    """Only a product in FP8 rounds its inputs, so it must be near the exact one but not equal."""
    torch.manual_seed(0)
    num_rows, num_outputs, num_inputs = shape
    weight, bias = random_weight(form, num_outputs, num_inputs), torch.randn(num_outputs) / 10
    x = torch.randn(num_rows, num_inputs, device=device).bfloat16()
    x[0] *= 1000  # Each row has its own scale.
    kernels = CudaKernels(device, BF16)
    with (
        _like_hopper(device),
        mock.patch.object(functional, "scaled_mm", wraps=functional.scaled_mm) as scaled_mm,
    ):
        if not kernels.device_info.multiplies_fp8:
            return "this card has no FP8"
        y = kernels.linear(x, kernels.pack(weight, bias)).float()
    assert scaled_mm.called == (form == "FP8")
    expected = x.float() @ weight.dequantize().to(device).T + bias.to(device)
    assert (y - expected).norm() > 0.01 * expected.norm(), "it did not multiply in FP8"
    return compare(y, expected, _FP8_TOLERANCE)


def check_experts(
    forms: list[str], shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device
) -> str:
    """`forms` has one entry for each expert. The second expert gets no row."""
    torch.manual_seed(0)
    num_rows, top_k, hidden, width = shape
    shapes, has_bias = [(width, hidden), (width, hidden), (hidden, width)], dtype != BF16
    experts = [[random_weight(form, *own) for own in shapes] for form in forms]
    biases = [
        [torch.randn(n).half() if has_bias else None for n in (2 * width, hidden)] for _ in forms
    ]
    odds = torch.ones(num_rows, len(forms)).index_fill(1, torch.tensor(1), 0)
    ids, weights = odds.multinomial(top_k).int().to(device), torch.rand(num_rows, top_k).to(device)
    x, results = torch.randn(num_rows, hidden, device=device).to(dtype), []
    both: list[Backend] = [CudaKernels(device, dtype), ReferenceKernels(device, F32)]
    with (
        _like_hopper(device),
        mock.patch.object(functional, "grouped_mm", wraps=functional.grouped_mm) as grouped_mm,
    ):
        for kernels in both:
            matrices = [
                (kernels.pack_gated(gate, up, first), kernels.pack(down, second))
                for (gate, up, down), (first, second) in zip(experts, biases, strict=True)
            ]
            own = x.to(kernels.dtype)
            results.append(
                kernels.mix_experts(own, kernels.pack_experts(matrices), SILU, ids, weights)
            )
        has_many_rows = num_rows * top_k > 128 * len(forms) and DeviceInfo.of(device).has_grouped_mm
    assert grouped_mm.called == (has_many_rows and forms[0] == "dense" and dtype == BF16)
    tolerance = 2 * (_FP8_TOLERANCE if "FP8" in forms[0] else TOLERANCES[dtype])
    return compare(results[0], results[1], tolerance)


def check_adapters(
    num_outputs: int, num_inputs: int, dtype: torch.dtype, device: torch.device
) -> str:
    """Slot 1 is empty, slot 2 was filled twice, and some sequences have no adapter."""
    torch.manual_seed(0)
    row_starts = np.array([0, 1, 20, 22, 23, 26, 27], np.int32)
    rows, adapters = np.zeros(27, np.int32), np.array([3, 1, 0, 2, 3, 1], np.int32)
    batch = Batch(rows, row_starts, np.diff(row_starts), np.zeros((1, 6, 1), np.int32), rows)
    weight = random_weight("dense", num_outputs, num_inputs)
    factors = [
        (slot, *(random_weight("dense", *own).codes for own in [(r, num_inputs), (num_outputs, r)]))
        for slot, r in [(2, 8), (0, 3), (2, 40)]
    ]
    x, results = torch.randn(27, num_inputs, device=device).to(dtype), []
    both: list[Backend] = [CudaKernels(device, dtype), ReferenceKernels(device, F32)]
    for kernels in both:
        slots = kernels.new_adapter_slots()
        for slot, a, b in factors:
            slots.clear(slot)
            slots.put(slot, a.float(), b.float())
        plan = kernels.plan_pass(replace(batch, adapters=adapters), []).adapters
        results.append(slots.linear(x.to(kernels.dtype), kernels.pack(weight), None, plan))
    return compare(results[0], results[1], TOLERANCES[dtype])


@contextmanager
def _like_hopper(device: torch.device) -> Iterator[None]:
    """In the interpreter, take the paths that an H100 takes."""
    if device.type == "cuda":
        yield
    else:
        with mock.patch.multiple(DeviceInfo, multiplies_fp8=True, has_grouped_mm=True):
            yield


_UNLIKE = ["Q8_0", "Q4_K", "AWQ"]
CHECKS: dict[str, Check] = {
    **{f"products: {form}": partial(check_quantized, form, (3, 37, 296)) for form in FORMS},
    "products: Q4_K, 70 rows": partial(check_quantized, "Q4_K", (70, 70, 160)),
    "products: AWQ, 1,100 rows": partial(check_quantized, "AWQ", (1100, 130, 64)),
    "products in FP8: a scale for each output": partial(check_fp8, "FP8", (5, 48, 272)),
    "products in FP8: blocks": partial(check_fp8, "FP8 blocks", (5, 40, 300)),
    "experts: float32": partial(check_experts, ["dense"] * 5, (30, 3, 40, 24), F32),
    "experts: one row": partial(check_experts, ["dense"] * 20, (1, 2, 40, 24), F16),
    "experts: many rows": partial(check_experts, ["dense"] * 3, (200, 2, 16, 8), BF16),
    "experts: MXFP4": partial(check_experts, ["MXFP4"] * 4, (9, 2, 64, 32), F16),
    "experts: GPTQ": partial(check_experts, ["GPTQ in act order"] * 3, (4, 2, 48, 24), F16),
    "experts: FP8": partial(check_experts, ["FP8 blocks"] * 3, (4, 2, 160, 32), BF16),
    "experts: unlike forms": partial(check_experts, _UNLIKE, (4, 2, 64, 32), F32),
    "adapters": partial(check_adapters, 150, 1100, F16),
}
LARGE_CHECKS: dict[str, Check] = {
    **{
        f"products: {form}, {n} x 4,096": partial(check_quantized, form, (n, 4096, 4096))
        for form in ("Q4_K", "AWQ", "NVFP4")
        for n in (1, 100, 2000)
    },
    **{
        f"products in FP8: {form}, {n} x 4,096": partial(check_fp8, form, (n, 4096, 4096))
        for form in ("FP8", "FP8 blocks")
        for n in (3, 2000)
    },
    **{
        f"experts: {form}, {n} rows": partial(check_experts, [form] * 32, (n, 8, 2048, 768), BF16)
        for form in ("dense", "FP8 blocks")
        for n in (1, 200, 4000)
    },
    "adapters: Llama 8B": partial(check_adapters, 6144, 4096, BF16),
}
