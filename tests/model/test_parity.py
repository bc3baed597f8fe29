"""Baton's decoder against transformers' in float32."""

import random

import pytest
import torch
import transformers

from baton.core.protocol.step import NewSeat, Sampling, Slice, Step
from baton.model.checkpoint import Checkpoint
from baton.runner.load import load_runner
from baton.settings import Settings
from tests.steps import scatter_blocks
from tests.tiny import FAMILIES, REAL_MODEL, load_oracle, write_checkpoint
from tests.vocabulary import VOCAB_SIZE

TOLERANCE = 1e-3
BACK_ENDS = ["reference", "cpu"]


def generate(model, kernels, prompt, num_tokens, chunk, **others):
    values = {"device": "cpu", "kv_cache_dtype": "float32", "num_kv_blocks": 32} | others
    settings = Settings(model=str(model), kernels=kernels, **values)
    runner, _ = load_runner(settings, Checkpoint.find(str(model)))
    blocks = scatter_blocks(runner.cache_spec, len(prompt) + num_tokens, runner.limits.block_size)
    new = NewSeat(
        seat=0, tokens=prompt, num_prompt_tokens=len(prompt), sampling=Sampling(logprobs=5)
    )
    runner.run(Step(admitted=(new,)))
    done, sampled = 0, []
    while len(sampled) < num_tokens:
        length = len(prompt) + len(sampled)
        end = min(done + chunk, length)
        (result,) = runner.run(Step(slices=(Slice(0, blocks, done, end - done, end == length),)))
        sampled += result.tokens
        done = end
    return sampled


def assert_matches_transformers(model, prompt, sampled):
    oracle = load_oracle(model)
    with torch.no_grad():
        logits = oracle(torch.tensor([prompt + [token.id for token in sampled]])).logits
    expected = logits[0, len(prompt) - 1 : -1].log_softmax(dim=-1)
    for token, row in zip(sampled, expected, strict=True):
        assert row.max() - row[token.id] < TOLERANCE, "not the greedy token, nor a near tie"
        for id_, logprob in [(token.id, token.logprob), *token.top_logprobs]:
            assert logprob == pytest.approx(row[id_].item(), abs=TOLERANCE)


@pytest.mark.parametrize("kernels", BACK_ENDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_architecture_matches_transformers(tmp_path, family, kernels):
    model = write_checkpoint(tmp_path, family)
    prompt = random.Random(1).choices(range(VOCAB_SIZE), k=90)
    assert_matches_transformers(model, prompt, generate(model, kernels, prompt, 24, chunk=37))


@pytest.mark.parametrize("kernels", BACK_ENDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_sharded_checkpoints_of_each_dtype_match_transformers(tmp_path, dtype, kernels):
    model = write_checkpoint(tmp_path, dtype=dtype, max_shard_size="40KB")
    assert len(list(model.glob("*.safetensors"))) > 1
    prompt = list(range(3, 40))
    assert_matches_transformers(model, prompt, generate(model, kernels, prompt, 8, chunk=64))


@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_the_real_model_matches_transformers(kernels):
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    question = "Explain how a relay race works, and what happens when the baton is dropped."
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_dict=False
    )
    sampled = generate(REAL_MODEL, kernels, prompt, 48, chunk=32)
    assert_matches_transformers(REAL_MODEL, prompt, sampled)
