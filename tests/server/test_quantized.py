"""The promises, through real workers, on quantized weights and 8-bit KV."""

import asyncio

import pytest
from gguf import GGMLQuantizationType as Type

from tests.client import token_prompt
from tests.gguf_files import write_gguf

PROMPTS = [token_prompt(40 + 130 * seed, seed) for seed in range(3)]


async def ask_together(client):
    return await asyncio.gather(*(client.generate(prompt, 24, logprobs=2) for prompt in PROMPTS))


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
async def test_handoffs_chunks_company_and_drafts_change_no_bit(servers, tmp_path, family):
    model, twin = write_gguf(tmp_path, family, Type.Q4_1)
    settings = {"model": str(model), "kv_cache_dtype": "int8"}
    alone = await servers.cluster(prefill=False, **settings)
    expected = [await alone.generate(prompt, 24, logprobs=2) for prompt in PROMPTS]
    prefill = {"block_size": 5, "max_num_batched_tokens": 23}
    decode = {"threads": 3, "speculative_model": str(twin)}
    split = await servers.cluster(prefill, decode, **settings)
    assert await ask_together(split) == expected
    state = (await split.idle())["decode-1"]
    assert state["handoffs"]["completed"] == 3 and state["drafts"]["accepted"] > 0


async def test_8_bit_kv_moves_between_shardings_and_through_the_host_tier(servers):
    settings = {"quantization": "int4", "kv_cache_dtype": "int8", "max_model_len": 340}
    expected = await ask_together(await servers.cluster(prefill=False, **settings))
    decode = {"num_kv_blocks": 24, "kv_offload_memory": 1 << 20}
    split = await servers.cluster({"pipeline_parallel_size": 2}, decode, **settings)
    for _ in range(2):
        assert await ask_together(split) == expected
    assert (await split.idle())["decode-1"]["handoffs"]["completed"] >= 3


async def test_a_gguf_file_chats_with_its_own_template_and_can_draft(servers, tmp_path):
    model, twin = write_gguf(tmp_path, kind=Type.F32)
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 20, "temperature": 0}
    replies = []
    for settings in ({"model": str(model)}, {"model": str(twin), "speculative_model": str(model)}):
        client = await servers.cluster(prefill=False, **settings)
        replies.append((await client.post("/v1/chat/completions", body))["choices"])
    assert replies[0] == replies[1]


async def test_workers_with_different_quantization_do_not_pair(servers):
    gateway = await servers.cluster(prefill={"quantization": "int8"})
    await gateway.generate(token_prompt(40))
    (problem,) = (await gateway.idle())["decode-0"]["peers"].values()
    assert problem == "quantization is none here and int8 there"
