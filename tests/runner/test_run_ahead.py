"""A step may begin before the last one's tokens are read, and the output stays the same.

The CPU kernels stand in for a GPU's here: they are fast, and give the same bits either way.
"""

import asyncio
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from baton.core.protocol.step import Failure, Result, Sampling
from baton.kernels.cpu import CpuKernels
from baton.model.checkpoint import Checkpoint
from baton.runner.load import load_runner
from baton.runner.runner import Runner
from baton.runner.sampler import Sampled
from baton.settings import Settings
from benchmarks.gpu_check import traffic
from tests.client import token_prompt
from tests.drafters import write_right_mtp
from tests.steps import begin_at, next_step, step_of
from tests.tiny import write_checkpoint
from tests.vocabulary import EOS


@pytest.fixture
def runner(tiny_model, monkeypatch):
    monkeypatch.setattr(CpuKernels, "is_asynchronous", True)
    settings = Settings(model=str(tiny_model), threads=1, num_kv_blocks=16, max_model_len=64)
    runner, _ = load_runner(settings, Checkpoint.find(settings.model))
    traffic.allow_grammars(runner)
    return runner


def chain(samplings, count):
    steps = [step_of([begin_at(i, (i,), [7, 8 + i], 0, own) for i, own in enumerate(samplings)])]
    while len(steps) < count:
        steps.append(next_step(steps[-1]))
    return steps


def run_ahead(runner, steps):
    """Each step begins before the one before it finishes, as the engine launches them."""
    pending, results = runner.begin(steps[0]), []
    for step in steps[1:]:
        pending, last = runner.begin(step), pending
        results.append(last.finish())
    return [*results, pending.finish()]


def test_every_kind_of_sampling_gives_the_same_results(runner):
    steps = chain([*traffic.EDITED, Sampling(temperature=1.0, logprobs=2)], 8)
    expected = [runner.run(step) for step in steps]
    assert expected[2][1].tokens[0].id == EOS and expected[3][1] == Result(), "one has stopped"
    assert run_ahead(runner, steps) == expected


@pytest.mark.parametrize(
    ("sampling", "events"),
    [
        (Sampling(), ["forward", "sample"]),
        (Sampling(frequency_penalty=1.0), ["forward", "read", "sample"]),
        (Sampling(grammar=traffic.DIGITS), ["forward", "read", "sample"]),
    ],
)
def test_the_forward_pass_never_waits_for_the_last_tokens(runner, monkeypatch, sampling, events):
    first, second = chain([sampling], 2)
    runner.begin(first)
    seen = mock.Mock()
    for name, owner, method in [
        ("forward", CpuKernels, "embed"),
        ("read", Sampled, "read"),
        ("sample", CpuKernels, "sample"),
    ]:
        getattr(seen, name).side_effect = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *args, name=name: getattr(seen, name)(*args))
    runner.begin(second)
    assert [name for name, _, _ in seen.mock_calls] == events


def test_a_mask_that_comes_too_late_defers_its_row(runner, monkeypatch):
    steps = chain([Sampling(temperature=1.0, grammar=traffic.DIGITS, logprobs=0)], 4)
    expected = [runner.run(step) for step in steps]
    next_mask, delays = runner.grammars.next_mask, [False, False, True, False]
    monkeypatch.setattr(
        runner.grammars, "next_mask", lambda *args: None if delays.pop() else next_mask(*args)
    )
    assert run_ahead(runner, steps) == [expected[0], [Result(is_deferred=True)], *expected[1:3]]


def test_a_failed_sample_ends_its_sequence_alone(runner, monkeypatch):
    steps = chain([Sampling(), Sampling()], 3)
    expected, logits = [runner.run(step)[1] for step in steps], runner.decoder.kernels.logits

    def spoil_first_row(*args):
        monkeypatch.setattr(runner.decoder.kernels, "logits", logits)
        return logits(*args).index_fill_(0, torch.tensor(0), torch.nan)

    monkeypatch.setattr(runner.decoder.kernels, "logits", spoil_first_row)
    failed, others = zip(*run_ahead(runner, steps), strict=True)
    assert failed == (Result(error=Failure.NOT_FINITE), Result(), Result())
    assert list(others) == expected


def test_the_edits_of_a_large_batch_take_no_more_operations(runner):
    def count_operations(num_copies):
        samplings = traffic.EDITED * num_copies
        (step,) = chain([replace(s, logprobs=None) for s in samplings], 1)
        with mock.patch.object(runner.decoder.kernels, "upload", wraps=torch.from_numpy) as upload:
            runner.run(step)
        return upload.call_count

    assert 0 < count_operations(1) == count_operations(3)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text", "n-grams", "MTP"])
async def test_a_server_that_runs_ahead_gives_the_same_replies(
    servers, tmp_path, monkeypatch, kind
):
    if kind == "MTP":
        settings = write_right_mtp(tmp_path)
    elif kind == "n-grams":
        settings = {"speculative_tokens": 3}
    else:
        settings = {"model": str(write_checkpoint(tmp_path, kind))}
    requests = [
        {"temperature": 0},
        {"repetition_penalty": 1.3, "presence_penalty": 0.5},
        {"structured_outputs": {"regex": "[0-9]{2,30}"}, "ignore_eos": False},
        {"stop_token_ids": list(range(40, 70)), "ignore_eos": False},
    ]

    async def ask():
        client = await servers.cluster(max_num_batched_tokens=32, **settings)
        replies = await asyncio.gather(
            *(
                client.generate(token_prompt(9 + 20 * i, i), 40, seed=i, logprobs=1, **own)
                for i, own in enumerate(requests)
            )
        )
        again = await client.generate(token_prompt(69, 3) + replies[3]["token_ids"], seed=1)
        await client.idle()
        return replies, again

    expected, may_run_ahead, answers = await ask(), Runner.may_run_ahead, []
    monkeypatch.setattr(CpuKernels, "is_asynchronous", True)
    monkeypatch.setattr(
        Runner, "may_run_ahead", lambda *args: answers.append(may_run_ahead(*args)) or answers[-1]
    )
    assert await ask() == expected
    assert expected[0][3]["finish_reason"] == "stop"
    assert any(answers) == (kind != "MTP")
