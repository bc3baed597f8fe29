"""Data-parallel workers that share their experts. All members run in this process."""

import asyncio

import pytest

from baton.errors import SetupError
from tests.client import completion, eventually, token_prompt
from tests.tiny import write_checkpoint

PROMPTS = [token_prompt(length, length) for length in (5, 70, 130, 300)]


async def ask_several(client):
    choices = await asyncio.gather(*(client.generate(p, 16, logprobs=0) for p in PROMPTS))
    return [(choice["token_ids"], choice["logprobs"]["token_logprobs"]) for choice in choices]


async def formed(servers, *members, **settings):
    gateway = await servers.gateway(*members, **settings)
    await gateway.until(lambda workers: all(w["status"] == "serving" for w in workers.values()))
    return gateway


@pytest.mark.parametrize(
    ("family", "size", "settings"),
    [
        ("granitemoe", 2, {}),
        ("gpt_oss", 4, {}),  # biases, and shares of unequal size
        ("deepseek_v3", 3, {"quantization": "int8"}),  # a dense layer and a shared expert
        ("qwen3_5_moe_text", 2, {"speculative_tokens": 2}),
        ("nemotron_h", 2, {}),  # Its experts are narrower than the model.
        ("gemma4_text", 2, {}),
        ("deepseek_v4", 2, {}),
    ],
)
async def test_a_group_gives_the_bits_of_one_worker(servers, tmp_path, family, size, settings):
    settings = settings | {"model": str(write_checkpoint(tmp_path, family))}
    expected = await ask_several(await servers.cluster(prefill=False, **settings))
    members = await servers.group("decode", size, **settings)
    gateway = await formed(servers, *members, **settings)
    assert await ask_several(gateway) == expected  # Each member has other requests.
    assert await ask_several(members[-1]) == expected  # The other members are idle.
    await gateway.idle()


@pytest.mark.parametrize(
    ("family", "kernels"), [("deepseek_v3", "reference"), ("deepseek_v4", "cpu")]
)
async def test_groups_of_different_layouts_hand_over(servers, tmp_path, family, kernels):
    """DeepSeek-V4 rounds the block size up to a multiple of its compression ratios."""
    settings = {"model": str(write_checkpoint(tmp_path, family)), "kernels": kernels}
    settings |= {"kv_cache_dtype": "float32"}
    expected = await ask_several(await servers.cluster(prefill=False, **settings))
    decode = await servers.group("decode", 2, tensor_parallel_size=2, **settings)
    prefill = await servers.group("prefill", 3, block_size=21, **settings)
    gateway = await formed(servers, *decode, *prefill, **settings)
    for (ids, logprobs), reference in zip(await ask_several(gateway), expected, strict=True):
        assert (ids, logprobs) == (reference[0], pytest.approx(reference[1], abs=1e-3))
    workers = (await gateway.idle()).values()
    assert sum(w["handoffs"]["completed"] for w in workers if w["role"] == "decode") == 3


async def test_trouble_on_one_member_changes_nothing_on_the_other(servers, tmp_path):
    settings = {"model": str(write_checkpoint(tmp_path, "mixtral")), "speculative_tokens": 2}
    body = completion(token_prompt(30), 600)
    whole = await servers.cluster(prefill=False, **settings)
    expected = (await whole.post("/v1/completions", body))["choices"][0]["token_ids"]
    tight = {"num_kv_blocks": 20, "max_model_len": 300, "max_num_seqs": 3}
    calm, troubled = await servers.group("decode", by_rank={1: tight}, **settings)
    await formed(servers, calm, troubled, **settings)
    stream = calm.stream(body)
    crowd = [troubled.stream(completion(token_prompt(60, seed), 150)) for seed in range(6)]
    doomed = troubled.stream(completion([5], 250, priority=-1, guided_regex="(ab){100}"))
    await doomed.started()
    await doomed.leave()
    broken = completion([5], guided_grammar="root ::= missing")
    assert (await troubled.call("POST", "/v1/completions", broken))[0] == 400
    await troubled.post("/pause_generation", {"mode": "retract"})
    assert (await calm.generate([5, 6, 7]))["finish_reason"] == "length"
    await troubled.post("/continue_generation")
    await asyncio.gather(*(other.finished() for other in [stream, *crowd]))
    assert stream.token_ids == expected
    assert {other.ending for other in crowd} == {"length"}
    assert (await troubled.idle())["decode-2"]["preemptions"]


async def test_members_with_different_layouts_do_not_form_a_group(servers, tmp_path):
    model = str(write_checkpoint(tmp_path, "mixtral"))
    await servers.group("decode", by_rank={1: {"tensor_parallel_size": 2}}, model=model)

    async def problems():
        ended = [driver.exited.result() for driver in servers.drivers if driver.exited.done()]
        return len(ended) == 2 and ended

    assert all("The group cannot form" in problem for problem in await eventually(problems))
    await servers.close()


@pytest.mark.parametrize(
    ("family", "size", "settings", "words"),
    [
        ("llama", 2, {}, "needs a mixture of experts"),
        ("mixtral", 7, {}, "exceeds the model's 6 experts"),
        ("mixtral", 2, {"pipeline_parallel_size": 2}, "does not work with --pipeline-parallel"),
    ],
)
async def test_a_layout_that_cannot_work_is_refused(
    servers, tmp_path, family, size, settings, words
):
    model = str(write_checkpoint(tmp_path, family))
    with pytest.raises(SetupError, match=words):
        await servers.group("decode", size, model=model, **settings)
