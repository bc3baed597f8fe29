"""Prefixes that leave the pool for host memory, and come back."""

import pytest

from tests.client import completion, token_prompt


@pytest.mark.parametrize("split", [False, True], ids=["local", "on prefill"])
async def test_an_evicted_prefix_comes_back_with_the_same_bits(servers, split):
    small = {"num_kv_blocks": 24, "max_model_len": 300}
    offload = {"kv_offload_memory": "4MiB"}
    roles = {"prefill": offload} if split else {"prefill": False, "decode": offload}
    client = await servers.cluster(**small, **roles)

    async def ask(seed):
        body = completion(token_prompt(260, seed), logprobs=2)
        answer = await client.post("/v1/completions", body)
        await client.idle()
        return answer["choices"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    first, _ = await ask(0)
    for seed in (1, 2, 3):
        await ask(seed)
    assert await ask(0) == (first, 256)
    for seed in (1, 2):
        await ask(seed)
    await client.post("/flush_cache")
    assert await ask(0) == (first, 0)
