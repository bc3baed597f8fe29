"""Tiny models from end to end on the cuda kernels. The tests run these in the interpreter."""

import asyncio
import random
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch

from baton.kernels.cuda import CudaKernels
from baton.runner.runner import Runner
from benchmarks.gpu_check.kernels.comparing import Check
from benchmarks.gpu_check.report import Report
from tests.client import token_prompt
from tests.drafters import write_right_mtp
from tests.model.test_parity import assert_matches_transformers, generate
from tests.model.test_quantized import write
from tests.servers import Servers
from tests.tiny import load_oracle, write_adapter, write_checkpoint
from tests.vocabulary import VOCAB_SIZE

_PROMPT = random.Random(1).choices(range(VOCAB_SIZE), k=21)
_SEEDED = {"temperature": 0.9, "top_p": 0.95, "seed": 7, "logprobs": 2}
_TOLERANCE = 1e-3
_TOLERANCE_16_BITS = 0.4  # Unrelated logits would differ by about 3.

_Scenario = Callable[[Servers, Path, dict[str, Any]], Awaitable[str]]
"""It gets a folder for its files, and the settings that choose the cuda kernels."""


def check_family(family: str, device: torch.device) -> str:
    """A chunk, a short chunk and a decode. Only sparse attention may run without a graph."""
    with tempfile.TemporaryDirectory() as folder, _watch(CudaKernels, "plan_pass") as without_graph:
        model = write_checkpoint(Path(folder), family, dtype=torch.float32)
        assert_matches_transformers(model, _PROMPT, _generate(model, device, without_graph))
    is_sparse = family.startswith(("deepseek_v32", "deepseek_v4", "glm_moe_dsa"))
    assert without_graph.called == is_sparse
    return "without graphs" if is_sparse else "in graphs"


def check_format(format: str, family: str | None, device: torch.device) -> str:
    with tempfile.TemporaryDirectory() as folder, _watch(CudaKernels, "plan_pass") as without_graph:
        model, twin = write(Path(folder), format, family)
        sampled = _generate(model, device, without_graph)
        if "NVFP4" in format:  # Its twin's weights are rounded to bfloat16, so it is no oracle.
            expected = generate(model, "reference", _PROMPT, len(sampled), len(_PROMPT))
            ours, theirs = ([dict(t.top_logprobs) for t in own] for own in (sampled, expected))
            torch.testing.assert_close(ours, theirs, rtol=0, atol=_TOLERANCE)
        else:
            assert_matches_transformers(twin, _PROMPT, sampled)
    assert not without_graph.called
    return "in graphs"


def check_16_bits(family: str, format: str | None, device: torch.device) -> str:
    """Only 16 bits take the tensor cores' paths. On a GPU the prompt fills the largest graph."""
    prompt = _PROMPT * 36 if device.type == "cuda" else _PROMPT[:7]
    with tempfile.TemporaryDirectory() as folder:
        if format:
            model, twin = write(Path(folder), format, family)
        else:
            model = twin = write_checkpoint(Path(folder), family)
        own = {"device": str(device), "dtype": "bfloat16", "kv_cache_dtype": "bfloat16"}
        own |= {"max_num_seqs": 2, "max_num_batched_tokens": len(prompt), "num_kv_blocks": 128}
        sampled = generate(model, "cuda", prompt, 3, len(prompt), **own)
        with torch.no_grad():
            logits = load_oracle(twin)(torch.tensor([prompt + [t.id for t in sampled]])).logits
    rows = zip(sampled, logits[0, len(prompt) - 1 : -1].log_softmax(dim=-1), strict=True)
    error = median(abs(value - row[id].item()) for t, row in rows for id, value in t.top_logprobs)
    assert error < _TOLERANCE_16_BITS, error
    return f"median error {error:.3f}"


async def _mix_features(servers: Servers, folder: Path, cuda: dict[str, Any]) -> str:
    """An adapter, penalties and a grammar in one batch, on an int8 cache."""
    model = write_checkpoint(folder / "model", dtype=torch.float32, num_hidden_layers=1)
    write_adapter(folder / "adapter", model)
    settings = {"model": str(model), "lora_modules": {"tuned": str(folder / "adapter")}}
    settings |= {"kv_cache_dtype": "int8"}
    requests: list[dict[str, Any]] = [
        {"model": "tuned"},
        {"repetition_penalty": 1.5, "frequency_penalty": 2},
        {"structured_outputs": {"regex": "[a-f]{2}[0-9]{9}"}},
    ]

    async def ask(client: Any) -> list[Any]:
        return await asyncio.gather(
            *(
                client.generate(token_prompt(3, i), 4, **_SEEDED, **own)
                for i, own in enumerate(requests)
            )
        )

    expected = await ask(await servers.worker("decode", kernels="reference", **settings))
    client, begin, num_ahead = await servers.worker("decode", **settings | cuda), Runner.begin, 0

    def count(runner: Runner, *arguments: Any) -> Any:
        nonlocal num_ahead
        num_ahead += bool(runner._unread)
        return begin(runner, *arguments)

    with (
        mock.patch.object(Runner, "begin", count),
        _watch(CudaKernels, "plan_pass") as without_graph,
    ):
        _assert_close(await ask(client), expected, 0.02)  # A code may be rounded either way.
    assert num_ahead and not without_graph.called
    return f"in graphs; {num_ahead} steps began before the last one's tokens were read"


async def _draft(servers: Servers, folder: Path, cuda: dict[str, Any]) -> str:
    """A trained drafter takes its hidden states from a graph."""
    settings = write_right_mtp(folder) | {"kv_cache_dtype": "float32", "speculative_tokens": 2}
    clients = [await servers.worker("decode", **settings | own) for own in (cuda, {})]
    answers = [[await c.generate(token_prompt(3), 6, temperature=0, logprobs=0)] for c in clients]
    _assert_close(answers[0], answers[1], _TOLERANCE)
    accepted = (await clients[0].idle())["decode-0"]["drafts"]["accepted"]
    assert accepted
    return f"{accepted} drafts accepted"


async def _shard(flag: str, servers: Servers, folder: Path, cuda: dict[str, Any]) -> str:
    """Every rank of Gemma 4 with per-layer inputs needs the tokens, which rank 0 has sampled."""
    family = "gemma4-small" if flag == "tensor_parallel_size" else "qwen3_5_text"
    settings = {"model": str(write_checkpoint(folder, family)), "kv_cache_dtype": "float32"}
    clients = [await servers.worker("decode", **settings | own) for own in (cuda | {flag: 2}, {})]
    with _watch(CudaKernels, "plan_pass") as without_graph:
        answers = [[await client.generate(token_prompt(3), 3, **_SEEDED)] for client in clients]
    _assert_close(answers[0], answers[1], _TOLERANCE)
    assert not without_graph.called
    return "in graphs"


async def _repeat_bits(family: str, servers: Servers, folder: Path, cuda: dict[str, Any]) -> str:
    """The interpreter stays with float32, which shows the smallest change in a sum's order."""
    on_gpu = cuda["device"] != "cpu"
    layers = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}
    shape = layers if family == "gpt_oss" and not on_gpu else {}
    model = {"model": str(write_checkpoint(folder, family, **shape))}
    own = cuda | model | {"deterministic": True, "dtype": "bfloat16" if on_gpu else "float32"}
    prompt, count, num_others = (token_prompt(900), 40, 40) if on_gpu else (token_prompt(36), 3, 1)
    decode = await servers.worker("decode", **own)

    async def ask(client: Any, known: list[int]) -> list[tuple[int, float]]:
        choice = await client.generate(prompt + known, count - len(known), **_SEEDED)
        return list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))

    alone = await ask(decode, [])
    others = (decode.generate(token_prompt(3 + 7 * i, i + 1), count) for i in range(num_others))
    assert (await asyncio.gather(ask(decode, []), *others))[0] == alone, "cached, in company"
    await decode.post("/flush_cache")
    chunks = {"max_num_batched_tokens": 32, "block_size": 5}
    gateway = await servers.gateway(
        decode, await servers.worker("prefill", **own | chunks), **model
    )
    resumed = await ask(gateway, [token for token, _ in alone[:-1]])
    assert resumed == alone[-1:], "resumed from the tokens, in chunks, and handed off"
    assert (await gateway.idle())["decode-0"]["handoffs"]["completed"] == 1
    return f"{count} equal tokens and log-probabilities"


def _serve(scenario: _Scenario, device: torch.device) -> str:
    async def play(folder: Path) -> str:
        cuda = {"device": str(device), "kernels": "cuda", "dtype": "float32", "max_num_seqs": 32}
        async with AsyncExitStack() as stack:
            return await scenario(Servers(stack, None), folder, cuda)

    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(play(Path(folder)))


def _generate(model: Path, device: torch.device, watch: mock.Mock) -> Any:
    """What the watch sees during the warm-up does not count."""
    warm_up = Runner.warm_up
    small = {"max_num_seqs": 2, "max_num_batched_tokens": 17}  # They make few graphs.
    small |= {"max_model_len": 256}
    with mock.patch.object(Runner, "warm_up", lambda runner: (warm_up(runner), watch.reset_mock())):
        return generate(model, "cuda", _PROMPT, 2, 17, device=str(device), dtype="float32", **small)


def _watch(kind: type, name: str) -> Any:
    return mock.patch.object(kind, name, autospec=True, side_effect=getattr(kind, name))


def _assert_close(choices: list[Any], expected: list[Any], tolerance: float) -> None:
    for choice, reference in zip(choices, expected, strict=True):
        assert choice["token_ids"] == reference["token_ids"]
        ours, theirs = (own["logprobs"]["token_logprobs"] for own in (choice, reference))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


# Between them, these have every kind of layer.
_FAMILIES = ["qwen2", "gemma2", "gemma4_text", "minimax_m2", "deepseek_v3", "deepseek_v32"]
_FAMILIES += ["deepseek_v4", "qwen3_next", "nemotron_h", "lfm2"]
_FORMATS = [("GGUF Q8_0", "llama"), ("MXFP4", "gpt_oss"), ("GPTQ in act order", "llama")]
_FORMATS += [("FP8 blocks", "llama"), ("NVFP4", None)]
_IN_16_BITS = [("deepseek_v3", None), ("deepseek_v32", None), ("qwen3_next", None)]
_IN_16_BITS += [("llama", "FP8 rows"), ("mixtral", "AWQ")]

CHECKS: dict[str, Check] = {
    **{family: partial(check_family, family) for family in _FAMILIES},
    **{
        f"{family} in {format}": partial(check_format, format, family)
        for format, family in _FORMATS
    },
    **{
        f"{own[0]}, {own[1] or 'dense'}, in bfloat16": partial(check_16_bits, *own)
        for own in _IN_16_BITS
    },
    "an adapter, penalties, a grammar and int8 KV": partial(_serve, _mix_features),
    "MTP": partial(_serve, _draft),
    "deterministic: dense": partial(_serve, partial(_repeat_bits, "qwen2")),
    "deterministic: experts": partial(_serve, partial(_repeat_bits, "gpt_oss")),
}
TWO_RANKS: dict[str, Check] = {
    "two tensor shards": partial(_serve, partial(_shard, "tensor_parallel_size")),
    "two pipeline stages": partial(_serve, partial(_shard, "pipeline_parallel_size")),
}


def run(device: torch.device, report: Report) -> None:
    # Without a GPU one check shows that this runs, since the tests run them all.
    checks = CHECKS if device.type == "cuda" else dict([*CHECKS.items()][:1])
    for name, check in checks.items():
        report.check(name, check, device)
    for name in TWO_RANKS if torch.cuda.device_count() > 1 else ():
        report.check(name, _check_in_own_process, name, str(device))


def _check_in_own_process(name: str, device: str) -> None:
    """It exits abruptly, as a worker does. NCCL hangs if it is destroyed before its graphs."""
    call = f"TWO_RANKS[{name!r}](torch.device({device!r}))"
    code = f"import os, torch; from {__name__} import TWO_RANKS; {call}; os._exit(0)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)
