"""The Triton kernels compile for real cards, and the warm-up leaves none to compile later."""

import pkgutil
import sys
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from baton.errors import SetupError
from baton.kernels import cuda
from baton.kernels.cuda.device_info import DeviceInfo
from baton.kernels.select import select_kernels
from baton.model.checkpoint import Checkpoint
from baton.runner.load import load_runner
from baton.settings import Settings
from benchmarks.gpu_check import traffic
from benchmarks.gpu_check.kernels import products, recurrent, rowwise, sparse
from benchmarks.gpu_check.kernels.attention import Paged, check_attention
from benchmarks.gpu_check.kernels.comparing import BF16, F16, F32
from tests.kernels.interpreter import process_with
from tests.tiny import write_checkpoint

CPU = torch.device("cpu")
A100 = DeviceInfo(capability=80, num_multiprocessors=108, shared_memory=163 << 10)
RTX_4090 = DeviceInfo(capability=89, num_multiprocessors=128, shared_memory=99 << 10)
H100 = DeviceInfo(capability=90, num_multiprocessors=132, shared_memory=227 << 10)


def attention(heads, dtype=BF16, kv_dtype=None, **options):
    case = Paged([(500, 1), (0, 20)], heads, dtype=dtype, kv_dtype=kv_dtype or dtype, **options)
    return partial(check_attention, case)


# These have the sizes of real models wherever a size decides on registers or shared memory.
EVERY_KERNEL = [
    attention((4, 1, 128), kv_dtype=torch.int8, soft_cap=50.0),
    attention((16, 1, 576), is_latent=True, rotated=1 / 9),
    attention((4, 1, 128), window=100, is_deterministic=True),
    partial(rowwise.check_layers, 64, 64, BF16),
    partial(rowwise.check_sampling, 9001, 1),
    rowwise.check_routing,
    partial(products.check_quantized, "Q4_K", (300, 64, 512)),
    partial(products.check_quantized, "NVFP4", (1, 64, 512)),
    partial(products.check_quantized, "GPTQ in act order", (1, 64, 512)),
    partial(products.check_experts, ["FP8 blocks"] * 3, (200, 2, 512, 256), F16),
    partial(products.check_experts, ["dense"] * 3, (50, 2, 512, 256), BF16),
    partial(products.check_adapters, 256, 4096, BF16),
    partial(recurrent.check_scan, (1, 1, 128, 128), True, BF16),
    partial(recurrent.check_scan, (2, 1, 128, 64), False, BF16),
    partial(sparse.check_choice, 64, 128, 1, BF16),
    partial(sparse.check_attention, 16, 576, 2, BF16),
]
MORE = {
    A100: [
        attention((4, 2, 96), F16, window=100, qk_norm=True),
        attention((4, 2, 64), rotated=0.5),
    ],
    H100: [attention((4, 1, 128)), attention((4, 1, 64), has_sinks=True, window=128)],
}


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("triton"))
    with process_with(
        TRITON_INTERPRET="0", TRITON_DISABLE_LINE_INFO="1", TRITON_CACHE_DIR=cache
    ) as call:
        yield call


@contextmanager
def compiling_for(card):
    """A launch compiles its kernel and runs nothing. Yields the binaries."""
    driver = mock.Mock()
    driver.get_current_device.return_value = object()  # Triton keeps its kernels by device.
    driver.get_current_target.return_value = GPUTarget("cuda", card.capability, 32)
    triton.runtime.driver.set_active(driver)
    launch, binaries = triton.JITFunction.run, set()
    indices = {"_sample": [2], "_route": [2], "_sort_pairs": [1, 2, 3]}  # torch indexes with these.

    def compile_only(kernel, *args, warmup, **options):
        binaries.add(launch(kernel, *args, warmup=True, **options))
        for index in indices.get(kernel.__name__, ()):
            args[index].zero_()

    def describe(device, is_deterministic=False):
        return replace(card, is_deterministic=is_deterministic)

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(DeviceInfo, "of", describe),
        mock.patch.object(products, "_like_hopper", nullcontext),
    ):
        yield binaries


def compile_checks(card, checks):
    """The name, the shared memory and the assembly of each kernel that the checks launch."""
    with compiling_for(card) as binaries:
        for check in checks:
            with suppress(AssertionError):  # No kernel has run, so each check fails at its end.
                check(CPU)
    assert all(binary.asm["cubin"] for binary in binaries)
    return [(binary.name, binary.metadata.shared, binary.asm["ptx"]) for binary in binaries]


def launched_kernels():
    """The kernels that are launched somewhere, as opposed to the functions that those call."""
    names = set()
    for module in pkgutil.iter_modules(cuda.__path__, f"{cuda.__name__}."):
        module = sys.modules[module.name]
        source = module.__loader__.get_source(module.__name__)
        jitted = (name for name, value in vars(module).items() if hasattr(value, "warmup"))
        names |= {name for name in jitted if f" {name}[" in source}
    return names


@pytest.mark.timeout(600)
@pytest.mark.parametrize("card", [A100, H100], ids=["sm_80", "sm_90"])
def test_every_kernel_compiles_and_fits_the_shared_memory(compiler, card):
    checks = EVERY_KERNEL + MORE[card]
    names, sizes, assemblies = zip(*compiler(compile_checks, card, checks), strict=True)
    assert set(names) == launched_kernels() - (set() if card is H100 else {"_round_to_fp8"})
    assert all(f".target sm_{card.capability}" in ptx for ptx in assemblies)
    assert max(sizes) <= card.shared_memory
    assert any("f32.e4m3.e4m3" in ptx for ptx in assemblies) == (card is H100), "products in FP8"


def test_the_largest_tiles_fit_a_card_with_little_shared_memory(compiler):
    experts = partial(products.check_experts, ["dense"] * 3, (200, 2, 512, 256), F16)
    compiled = compiler(compile_checks, RTX_4090, [attention((4, 2, 24), F32), experts])
    assert {"_attend", "_multiply"} <= {name for name, _, _ in compiled}
    assert max(size for _, size, _ in compiled) <= RTX_4090.shared_memory


def warm_up_and_step(model, options):
    """Triton only decides what to compile, which is all that matters here."""
    limits = {"max_model_len": 1500, "max_num_seqs": 40, "max_num_batched_tokens": 300}
    values = {"model": str(model), "device": "cpu", "kernels": "cuda", "num_kv_blocks": 300}
    with (
        compiling_for(H100),
        mock.patch("triton.compiler.compile", lambda *args, **options: mock.Mock()),
        mock.patch.object(cuda, "INTERPRETED", True),
    ):
        runner, _ = load_runner(Settings(**values | limits | options), Checkpoint.find(str(model)))
        with traffic.watch_compiles() as compiled:
            runner.warm_up()
        traffic.check_no_compiles(runner, 40, compiled)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("qwen3", {"quantization": "int4", "kv_cache_dtype": "int8"}),
        ("gpt_oss", {"deterministic": True}),
        ("deepseek_v3", {}),
        ("deepseek_v32", {}),
        ("deepseek_v4", {}),
        ("qwen3_next", {}),
    ],
)
def test_no_step_compiles_a_kernel_after_the_warm_up(compiler, tmp_path, family, options):
    compiler(warm_up_and_step, write_checkpoint(tmp_path, family), options)


def test_a_cpu_needs_the_interpreter(compiler):
    with pytest.raises(SetupError, match="only with TRITON_INTERPRET=1"):
        compiler(select_kernels, "cuda", CPU, torch.float32, 1)
