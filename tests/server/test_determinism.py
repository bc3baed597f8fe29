"""A seeded request gives the same tokens and logprobs, bit for bit, however it is computed."""

import asyncio
import itertools

import pytest
import torch
from msgspec.structs import replace

from baton.model.checkpoint import Checkpoint
from baton.model.config import read_config
from baton.runner.sizing import fit_limits
from tests.client import completion, token_prompt
from tests.tiny import MODEL_TYPES, REAL_MODEL, write_checkpoint

PROMPT = token_prompt(75)
SAMPLING = {"temperature": 0.9, "top_p": 0.95, "top_k": 40, "seed": 7, "logprobs": 3}


def count_blocks(num_tokens, servers, values):
    """The smallest --num-kv-blocks that holds a sequence of this length."""
    settings = servers.settings(**values)
    spec = read_config(Checkpoint.find(settings.model))
    limits = fit_limits(settings, spec, torch.device("cpu"), "float16", 0)
    pools = (replace(limits, num_blocks=n * len(limits.windows)) for n in itertools.count())
    return next(n for n, pool in enumerate(pools) if pool.pool_tokens >= num_tokens)


@pytest.mark.parametrize("family", [REAL_MODEL, *MODEL_TYPES])
async def test_output_is_the_same_in_every_circumstance(servers, family, tmp_path):
    model = {"model": family if family == REAL_MODEL else str(write_checkpoint(tmp_path, family))}

    async def ask(client, **fields):
        return await client.generate(PROMPT, 24, **SAMPLING, **fields)

    def company(client, count, max_tokens):
        return [client.generate(token_prompt(5 + 2 * i, i + 1), max_tokens) for i in range(count)]

    plain = await servers.worker("decode", threads=2, **model)
    alone = await ask(plain)
    assert len(set(alone["token_ids"])) > 5
    assert await ask(plain) == alone, "from the prefix cache"
    again = await plain.post("/v1/completions", completion(PROMPT, 1))
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
    await plain.post("/flush_cache")
    among_others, *_ = await asyncio.gather(ask(plain), *company(plain, 16, 20))
    assert among_others == alone

    small = {"max_num_batched_tokens": 7, "block_size": 5, "snapshot_interval": 20} | model
    cramped = await servers.worker(
        "decode", num_kv_blocks=count_blocks(110, servers, small), **small
    )
    assert await ask(cramped) == alone, "in other chunks and blocks"
    await cramped.post("/flush_cache")  # A cached snapshot would keep the second request out.
    await cramped.post("/pause_generation", {"mode": "in_place"})
    both = asyncio.gather(ask(cramped, priority=1), *company(cramped, 1, 50))
    await cramped.until(lambda workers: workers["decode-1"]["requests"]["waiting"] == 2)
    await cramped.post("/continue_generation")
    assert (await both)[0] == alone, "after a preemption"
    assert (await cramped.idle())["decode-1"]["preemptions"] >= 1

    await plain.post("/flush_cache")
    prefill = await servers.worker("prefill", max_num_batched_tokens=20, block_size=8, **model)
    gateway = await servers.gateway(plain, prefill, **model)
    assert await ask(gateway) == alone, "handed off"
    assert (await gateway.idle())["decode-0"]["handoffs"]["completed"] == 1


async def test_seeds_differ_and_a_missing_seed_is_drawn_afresh(servers):
    client = await servers.worker("decode")
    seeds = [1, 2, None, None]
    outputs = [(await client.generate(PROMPT, 16, seed=seed))["token_ids"] for seed in seeds]
    assert len(set(map(tuple, outputs))) == 4


@pytest.mark.parametrize("sharp", [{"temperature": 1e-300}, {"top_k": 1}, {"top_p": 0}])
async def test_the_sharpest_sampling_is_greedy(servers, sharp):
    client = await servers.worker("decode")
    assert await client.generate(PROMPT, **sharp) == await client.generate(PROMPT, temperature=0)
