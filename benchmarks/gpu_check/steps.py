"""Whole steps of a tiny float32 model, on the cuda kernels and on the reference on the CPU."""

import random
import tempfile
from pathlib import Path
from unittest import mock

import torch

from baton.core.protocol.step import Sampling, Step, Token
from baton.model.checkpoint import Checkpoint
from baton.runner.load import load_runner
from baton.runner.runner import Runner
from baton.settings import Settings
from benchmarks.gpu_check import traffic
from benchmarks.gpu_check.report import Report
from tests.steps import begin_at, next_step, planes_of, step_of
from tests.tiny import write_checkpoint
from tests.vocabulary import VOCAB_SIZE

_TOLERANCE = 2e-4
_DRAWN = Sampling(temperature=1.0, top_k=50, top_p=0.9, seed=3, logprobs=2)
_BLOCKS_PER_SEAT = 64

Shapes = list[tuple[int, bool, bool]]
"""For each seat: its rows in a step, whether it samples, and whether all its rows want logits."""


def run(device: torch.device, report: Report) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = write_checkpoint(Path(folder), "llama-biased-tied", torch.float32)
        twins = Twins(model, device, num_seats=32 if device.type == "cuda" else 8)
    report.check("chunks and decodes in padded graphs", twins.check_mixed)
    report.check("more rows of logits than sequences", twins.check_scored)
    report.check("grammars, biases and penalties", twins.check_edited_logits)
    if device.type == "cuda":
        report.check("the same in large steps", twins.check_large)


class Twins:
    """Two runners that get the same steps. Their tokens and their whole pools must agree."""

    def __init__(self, model: Path, device: torch.device, num_seats: int) -> None:
        self._ours = _load(model, "cuda", device, num_seats)
        self._reference = _load(model, "reference", torch.device("cpu"), num_seats)
        self._rng = random.Random(0)
        blocks = self._rng.sample(range(num_seats * _BLOCKS_PER_SEAT), num_seats * _BLOCKS_PER_SEAT)
        self._blocks = [tuple(blocks[seat::num_seats]) for seat in range(num_seats)]

    def check_mixed(self) -> str:
        """Chunks, a step without logits, a chunk beside a decode, and three rows padded to four."""
        return self._play(
            [(18, True, False), (2, False, False)],
            [(2, False, False)],
            [(1, True, False), (17, True, False)],
            [(1, False, False), (1, True, False), (1, True, False)],
        )

    def check_scored(self) -> str:
        """Each sequence samples from several rows, as with drafts. Then a prompt is scored."""
        drafts = [(5, True, True), (1, True, False), (3, True, True)]
        prompt = [(len(self._blocks) + 11, False, True)]
        return self._play(drafts) + "; " + self._play(prompt, in_graphs=False)

    def check_large(self) -> str:
        num_seats = len(self._blocks)
        prompts = [(130 + 7 * seat, False, False) for seat in range(num_seats)]
        drafts = [(1 + seat % 16, True, True) for seat in range(num_seats)]
        remarks = [
            self._play(prompts, [(5, True, True)] * num_seats, drafts),
            self._play([(20, True, True), (3, True, True), (200, True, False)]),
            self._play([(140, True, True), (1, True, False)], in_graphs=False),
        ]
        return "; ".join(remarks)

    def check_edited_logits(self) -> str:
        """Each sequence continues with the token that it sampled, beside one that is not edited."""
        samplings = [*traffic.EDITED, _DRAWN]
        step = step_of(
            [begin_at(i, self._blocks[i], [7, 8 + i], 0, one) for i, one in enumerate(samplings)]
        )
        errors = []
        for _ in range(3):
            errors.append(self._compare(step))
            step = next_step(step)
        return f"within {max(errors):.0e}"

    def _play(self, *steps: Shapes, in_graphs: bool = True) -> str:
        """Start each seat anew. `in_graphs` says whether the last step must be a graph's."""
        starts, errors = [0] * len(self._blocks), []
        kernels = self._ours.decoder.kernels
        for shapes in steps:
            sequences = []
            for seat, (num_rows, samples, is_scored) in enumerate(shapes):
                start, blocks = starts[seat], self._blocks[seat]
                tokens = [0] * start + self._rng.choices(range(VOCAB_SIZE), k=num_rows)
                sampling = _DRAWN if samples else None
                sequences.append(
                    begin_at(seat, blocks, tokens, start, sampling, is_scored=is_scored)
                )
                starts[seat] += num_rows
            with mock.patch.object(
                kernels, "plan_pass", wraps=kernels.plan_pass
            ) as plan_without_graph:
                errors.append(self._compare(step_of(sequences)))
        assert plan_without_graph.called != in_graphs, "the last step took the other path"
        return f"within {max(errors):.0e}"

    def _compare(self, step: Step) -> float:
        runners = (self._ours, self._reference)
        results = [runner.run(step) for runner in runners]
        assert not any(result.error for each in results for result in each), results
        tokens, expected = ([t for r in rs for t in r.prompt_logprobs + r.tokens] for rs in results)
        assert [token.id for token in tokens] == [token.id for token in expected]
        errors = [abs(a - b) for a, b in zip(_logprobs(tokens), _logprobs(expected), strict=True)]
        assert all(error < _TOLERANCE for error in errors), f"errors of up to {max(errors)}"
        pools = ([half.cpu() for half in planes_of(runner)] for runner in runners)
        torch.testing.assert_close(*pools, rtol=0, atol=_TOLERANCE, equal_nan=True)
        return max(errors, default=0)


def _load(model: Path, kernels: str, device: torch.device, num_seats: int) -> Runner:
    settings = Settings.model_validate(
        {
            "model": str(model),
            "device": str(device),
            "kernels": kernels,
            "dtype": "float32",
            "kv_cache_dtype": "float32",
            "num_kv_blocks": num_seats * _BLOCKS_PER_SEAT,
            "max_num_seqs": num_seats,
            "max_num_batched_tokens": 8192,
        }
    )
    runner, _ = load_runner(settings, Checkpoint.find(str(model)))
    traffic.allow_grammars(runner)
    for half in planes_of(runner):
        half.fill_(torch.nan)
    return runner


def _logprobs(tokens: list[Token]) -> list[float]:
    own = [token.logprob for token in tokens if token.logprob is not None]
    return own + [logprob for token in tokens for _, logprob in token.top_logprobs]
