"""Speed through HTTP, measured by `baton bench` on a model of Llama-3.1-8B's shape."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch

from baton.bench.results import Run, read_runs
from benchmarks.gpu_check.random_weights import RandomWeights
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.server import call, serve
from benchmarks.gpu_check.workload import LLAMA_8B, TINY

_PENALTIES = {"repetition_penalty": 1.05, "frequency_penalty": 0.1}
# The grammar allows nearly every token, and the bias keeps it from ending.
_GRAMMAR = {"structured_outputs": {"regex": "[a-zA-Z0-9]*"}, "logit_bias": {"1": -100}}


class Servers:
    """Without a GPU, the same commands run a tiny model on the CPU kernels."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._folder, self._on_gpu = folder, device.type == "cuda"
        self._weights = RandomWeights(LLAMA_8B if self._on_gpu else TINY, device)
        self._model = self._weights.save(folder / "bfloat16", in_fp8=False)
        torch.cuda.empty_cache()
        self._flags = f"--device {device} --checkpoint-cache-size 0 --weight-cache-size 0"
        self._flags += "" if self._on_gpu else " --kv-cache-memory 6MiB --max-model-len 200"
        self._plain = self._unsplit_ms = float("nan")

    def time_bfloat16(self) -> str:
        with serve(self._model, f"{self._flags} --num-prefill 0") as url:
            self._plain, self._unsplit_ms = self._saturate(url), self._time_first_token(url)
            shares = [self._saturate(url, own) / self._plain for own in (_PENALTIES, _GRAMMAR)]
        return (
            f"{self._plain:,.0f} output tokens/s (target 9,000); {shares[0]:.0%} of that with "
            f"penalties and {shares[1]:.0%} with a grammar (target 90%)"
        )

    def time_deterministic(self) -> str:
        with serve(self._model, f"{self._flags} --num-prefill 0 --deterministic") as url:
            return f"{self._saturate(url) / self._plain:.0%} of the plain rate (target 75%)"

    def time_handoff(self) -> str:
        with serve(self._model, self._flags) as url:
            split_ms = self._time_first_token(url)
            assert all(w["handoffs"]["completed"] for w in call(f"{url}/state")["workers"])
        added = split_ms / self._unsplit_ms - 1
        return f"it adds {added:.0%} to a first token after {self._unsplit_ms:.0f} ms (target 10%)"

    def time_fp8(self) -> str:
        model = self._weights.save(self._folder / "fp8", in_fp8=True)
        torch.cuda.empty_cache()
        with serve(model, f"{self._flags} --num-prefill 0") as url:
            return f"{self._saturate(url):,.0f} output tokens/s (target 14,000)"

    def _saturate(self, url: str, fields: object = None) -> float:
        count, length = (256, 1000) if self._on_gpu else (2, 4)
        run = self._bench(url, count, count, length, length, fields)
        return sum(request.output_tokens for request in run.requests) / run.duration_s

    def _time_first_token(self, url: str) -> float:
        count, length = (7, 8192) if self._on_gpu else (1, 100)
        return median(r.chunks_ms[0] for r in self._bench(url, count, 1, length, 1, None).requests)

    def _bench(
        self, url: str, count: int, at_once: int, num_in: int, num_out: int, fields: object
    ) -> Run:
        file = self._folder / "result.json"
        flags = f"--num-prompts {count} --max-concurrency {at_once} --random-input-len {num_in}"
        flags += f" --random-output-len {num_out}" + ("" if self._on_gpu else " --vocab-size 300")
        command = [sys.executable, "-m", "baton", "bench", url, *flags.split()]
        command += ["--result-filename", str(file), "--extra-body", json.dumps(fields or {})]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        (run,) = read_runs(file)
        file.unlink()
        assert [(r.error, r.output_tokens) for r in run.requests] == [(None, num_out)] * count
        return run


def run(device: torch.device, report: Report) -> None:
    with tempfile.TemporaryDirectory() as folder:
        servers = Servers(Path(folder), device)
        report.check("bfloat16", servers.time_bfloat16)
        report.check("--deterministic", servers.time_deterministic)
        report.check("a handoff", servers.time_handoff)
        report.check("FP8", servers.time_fp8)
