"""The Triton kernels without a GPU: run in Triton's interpreter, and compiled for real cards.

Triton chooses between the two when it is imported, so each has a process of its own.
"""

import multiprocessing
import pkgutil
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from baton.core.protocol.limits import Limits
from baton.errors import SetupError
from baton.kernels import cuda
from baton.kernels.cuda.device_info import DeviceInfo
from baton.kernels.select import select_kernels
from baton.kernels.weight import Weight
from baton.model.decoder import Decoder
from baton.runner.runner import Runner
from benchmarks.gpu_check import traffic
from benchmarks.gpu_check.kernels import CHECKS
from benchmarks.gpu_check.workload import TINY
from tests.model.test_parity import assert_matches_transformers, generate
from tests.tiny import VOCAB_SIZE, write_checkpoint

CPU = torch.device("cpu")
A100 = DeviceInfo(capability=80, num_multiprocessors=108, shared_memory=163 << 10)
RTX_4090 = DeviceInfo(capability=89, num_multiprocessors=128, shared_memory=99 << 10)
H100 = DeviceInfo(capability=90, num_multiprocessors=132, shared_memory=227 << 10)
WINDOW = {"use_sliding_window": True, "sliding_window": 100, "max_window_layers": 0}
FEW_EXPERTS = {"num_local_experts": 4}
PARTLY_ROTATED = {"use_qk_norm": True, "partial_rotary_factor": 0.5, "rope_parameters": None}


@contextmanager
def process_with(**variables):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with mock.patch.dict("os.environ", variables):
            process.submit(int)  # The first task starts the process.
        yield lambda function, *args: process.submit(function, *args).result()


@pytest.fixture(scope="module")
def interpret():
    with process_with(TRITON_INTERPRET="1") as call:
        yield call


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("triton"))
    with process_with(TRITON_INTERPRET="0", TRITON_CACHE_DIR=cache) as call:
        yield call


@pytest.mark.parametrize("name", CHECKS)
def test_each_kernel_matches_the_reference(interpret, name):
    interpret(CHECKS[name], CPU)


@pytest.mark.parametrize(
    "family", ["qwen2", "qwen3", "gemma3_text", "smollm3", "gpt_oss", "minimax_m2"]
)
def test_a_tiny_model_matches_transformers(interpret, tmp_path, family):
    model = write_checkpoint(tmp_path, family, dtype=torch.float32)
    prompt = random.Random(1).choices(range(VOCAB_SIZE), k=35)
    assert_matches_transformers(model, prompt, interpret(generate, model, "cuda", prompt, 4, 17))


def test_the_interpreter_is_needed_on_a_cpu_and_refused_on_a_gpu(interpret, compiler):
    with pytest.raises(SetupError, match="only with TRITON_INTERPRET=1"):
        compiler(select_kernels, "cuda", CPU, torch.float32, 1)
    with pytest.raises(SetupError, match="Unset TRITON_INTERPRET"):
        interpret(select_kernels, "auto", torch.device("cuda:0"), torch.float32, 1)


def compile_for(card, dtype, changes):
    """Start a runner and give it traffic, with launches that compile and then do nothing."""
    driver = mock.Mock()
    driver.get_current_device.return_value = (card, dtype)  # Triton keeps kernels by device.
    driver.get_current_target.return_value = GPUTarget("cuda", card.capability, 32)
    triton.runtime.driver.set_active(driver)
    launch, shared_memory = triton.JITFunction.run, {}

    def compile_only(kernel, *args, warmup, **options):
        binary = launch(kernel, *args, warmup=True, **options)
        assert binary.asm["cubin"] and f".target sm_{card.capability}" in binary.asm["ptx"]
        shared_memory[binary.name] = max(binary.metadata.shared, shared_memory.get(binary.name, 0))
        if binary.name == "_sample":
            args[2].zero_()  # The runner uses the tokens as indices.

    kernels = cuda.CudaKernels(CPU, dtype)
    kernels.device_info = card
    spec = replace(TINY, config=TINY.config | {"num_attention_heads": 4} | changes).model_spec()
    zeros = mock.MagicMock(
        take=lambda name, *shape: torch.zeros(shape),
        take_weight=lambda name, *shape, is_transposed: (
            lambda *index: Weight.of(torch.zeros(shape)[index])
        ),
    )
    decoder = Decoder(spec, kernels, zeros, dtype)
    limits = Limits(
        max_model_len=3000,
        max_num_seqs=20,
        max_num_batched_tokens=300,
        block_size=16,
        num_blocks=200,
        max_inflight_loads=1,
        max_queued_requests=1,
        min_remote_tokens=1,
    )
    with mock.patch.object(triton.JITFunction, "run", compile_only):
        with traffic.watch_compiles() as compiled:
            runner = Runner(decoder, limits, str(dtype).removeprefix("torch."))
            runner.warm_up()
        traffic.check_no_compiles(runner, 60, compiled)
    return shared_memory


def launched_kernels():
    """The kernels that are launched somewhere, as opposed to the functions that those call."""
    names = set()
    for module in pkgutil.iter_modules(cuda.__path__, f"{cuda.__name__}."):
        module = sys.modules[module.name]
        source = module.__loader__.get_source(module.__name__)
        jitted = (name for name, value in vars(module).items() if hasattr(value, "warmup"))
        names |= {name for name in jitted if f" {name}[" in source}
    return names


@pytest.mark.parametrize(
    ("card", "dtype", "changes"),
    [
        (H100, torch.bfloat16, {"head_dim": 128}),
        (A100, torch.float16, {"head_dim": 96, "model_type": "qwen3", **WINDOW}),
        (H100, torch.bfloat16, {"head_dim": 64, "model_type": "gpt_oss", **FEW_EXPERTS}),
        (A100, torch.bfloat16, {"head_dim": 64, "model_type": "glm4_moe", **PARTLY_ROTATED}),
        (RTX_4090, torch.float32, {"head_dim": 24}),
    ],
    ids=["sm_90", "sm_80", "sinks", "partial rotation", "sm_89"],
)
def test_warm_up_compiles_every_kernel_and_no_step_compiles_another(compiler, card, dtype, changes):
    shared_memory = compiler(compile_for, card, dtype, changes)
    assert shared_memory.keys() == launched_kernels()
    assert max(shared_memory.values()) <= card.shared_memory
