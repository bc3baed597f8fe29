"""Real processes on one card: a gateway, a prefill worker and a decode worker."""

import json
import random
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from baton.errors import SetupError
from baton.model.checkpoint import Checkpoint
from baton.runner.load import load_runner
from baton.settings import Settings
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.server import call, serve
from tests.tiny import write_checkpoint
from tests.vocabulary import VOCAB_SIZE

_TOLERANCE = 1e-3  # Of log-probabilities, in float32 on both sides.
_PATTERN = "[0-9]{2,60}"
_STEERED = {"structured_outputs": {"regex": _PATTERN}, "frequency_penalty": 1, "ignore_eos": False}
_TAKE_HALF_THE_CARD = """
import sys, torch
taken = torch.empty(torch.cuda.mem_get_info()[0] // 2, dtype=torch.uint8, device="cuda")
print("taken", flush=True)
sys.stdin.read()
"""


def run(device: torch.device, report: Report) -> None:
    with tempfile.TemporaryDirectory() as folder:
        # Many heads, so that a long prompt's KV takes many copies.
        heads = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128}
        shape = heads if device.type == "cuda" else {}
        model = write_checkpoint(Path(folder), "qwen3", torch.float32, **shape)
        report.check("requests are handed off and match transformers", _check_server, model, device)
        if device.type == "cuda":
            report.check("a full card is one line", _check_full_card, model)


def _check_server(model: Path, device: torch.device) -> str:
    on_gpu = device.type == "cuda"
    lengths, max_tokens = ([*range(70, 1900, 79)], 48) if on_gpu else ([17], 2)
    prompts = [random.Random(n).choices(range(VOCAB_SIZE), k=n) for n in lengths]
    with serve(model, _flags(device)) as url, ThreadPoolExecutor(8) as clients:
        # Several at once, so that copies run beside other requests' steps.
        choices = list(clients.map(partial(_complete, url, max_tokens), prompts))
        workers = call(f"{url}/state")["workers"]
        steered = _complete(url, max_tokens, prompts[0], **_STEERED)
        echoed = _complete(url, 1, prompts[-1], echo=True) if on_gpu else None

    assert sorted(worker["role"] for worker in workers) == ["decode", "prefill"]
    for worker in workers:
        assert worker["kernels"] == "cuda" and not worker["violations"], worker
        assert worker["handoffs"]["completed"] == len(prompts), worker
        assert worker["handoffs"]["failed"] == 0, worker
    pools = [worker["blocks"]["total"] * _block_size(worker["role"]) for worker in workers]
    assert min(pools) > 0.99 * max(pools), f"unfair pools of {pools} tokens"

    oracle = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    errors = []
    for prompt, choice in zip(prompts, choices, strict=True):
        tokens, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        assert len(tokens) == max_tokens
        with torch.no_grad():
            logits = oracle(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        for token, logprob, row in zip(tokens, logprobs, logits.log_softmax(dim=-1), strict=True):
            errors += [abs(logprob - row[token].item()), abs(logprob - row.max().item())]
    assert re.fullmatch(_PATTERN, steered["text"]), steered
    if echoed:  # It takes the interpreter too long.
        ids = torch.tensor(prompts[-1])
        with torch.no_grad():
            rows = oracle(ids[None]).logits[0, :-1].log_softmax(dim=-1)
        scores = torch.tensor(echoed["logprobs"]["token_logprobs"][1:-1])
        errors += (scores - rows.gather(1, ids[1:, None])[:, 0]).abs().tolist()
    assert all(error < _TOLERANCE for error in errors), f"errors of up to {max(errors)}"
    return f"{len(prompts)} within {max(errors):.0e}; pools of {pools[0]:,} and {pools[1]:,} tokens"


def _check_full_card(model: Path) -> str:
    """Another program leaves room for the warm-up, but not for the pool."""
    torch.cuda.empty_cache()
    command = [sys.executable, "-c", _TAKE_HALF_THE_CARD]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout and other.stdout.readline(), "the other program failed"
        try:
            load_runner(Settings(model=str(model)), Checkpoint.find(str(model)))
        except SetupError as error:
            assert str(error).startswith("Out of memory") and "\n" not in str(error), error
            return str(error)
    raise AssertionError("a whole pool fitted into half the card")


def _block_size(role: str) -> int:
    return {"prefill": 24, "decode": 16}[role]


def _flags(device: torch.device) -> str:
    flags = f"--device {device} --kernels cuda --dtype float32 --kv-cache-dtype float32"
    flags += "".join(f" --set {r}.block_size={_block_size(r)}" for r in ("prefill", "decode"))
    return flags + " --kv-cache-memory 6MiB --min-remote-tokens 8" * (device.type == "cpu")


def _complete(url: str, max_tokens: int, prompt: list[int], **changes: Any) -> Any:
    options = {"temperature": 0, "logprobs": 1, "ignore_eos": True, "return_token_ids": True}
    body = {"prompt": prompt, "max_tokens": max_tokens} | options | changes
    return call(f"{url}/v1/completions", json.dumps(body).encode())["choices"][0]
