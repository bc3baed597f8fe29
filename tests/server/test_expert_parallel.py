"""Data-parallel workers that share their experts. All members run in this process."""

import asyncio
import socket
from threading import Event
from unittest.mock import Mock

import pytest

from baton.errors import SetupError
from baton.runner.ranks import exchange
from baton.runner.runner import Runner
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


async def problems_of(servers):
    """Why the two members have exited."""

    async def have_exited():
        ended = [driver.exited.result() for driver in servers.drivers if driver.exited.done()]
        return len(ended) == 2 and ended

    problems = await eventually(have_exited)
    await servers.close()
    return problems


@pytest.mark.parametrize("own", [{"tensor_parallel_size": 2}, {"kernels": "reference"}])
async def test_members_that_compute_differently_do_not_form_a_group(servers, tmp_path, own):
    await servers.group(
        "decode", by_rank={1: own}, model=str(write_checkpoint(tmp_path, "mixtral"))
    )
    assert all("The group cannot form" in problem for problem in await problems_of(servers))


async def test_collectives_that_cannot_connect_end_the_group_at_once(
    servers, tmp_path, monkeypatch
):
    monkeypatch.setattr(exchange, "new_group", Mock(side_effect=RuntimeError("no such address")))
    await servers.group("decode", model=str(write_checkpoint(tmp_path, "mixtral")))
    assert all("no such address" in problem for problem in await problems_of(servers))


async def test_all_members_name_the_one_that_is_stuck(servers, tmp_path, monkeypatch):
    settings = {"model": str(write_checkpoint(tmp_path, "mixtral")), "step_timeout": 3}
    members, begin, freed = await servers.group("decode", **settings), Runner.begin, Event()
    await formed(servers, *members, **settings)

    def stick(runner, *arguments):
        if runner.decoder.shard.member == 1:
            freed.wait()
        return begin(runner, *arguments)

    monkeypatch.setattr(Runner, "begin", stick)
    stream = members[0].stream(completion([5, 6]))
    try:
        await asyncio.wait_for(servers.drivers[0].exited, 60)
    finally:
        freed.set()
    await stream.leave()
    assert all("decode-1 is stuck" in problem for problem in await problems_of(servers))


async def test_each_member_holds_only_its_share_of_the_experts(servers, tmp_path):
    model = str(write_checkpoint(tmp_path / "model", "mixtral", intermediate_size=1024))
    await servers.worker("decode", model=model, weight_cache_dir=str(tmp_path / "whole"))
    await servers.group("decode", model=model, weight_cache_dir=str(tmp_path / "shares"))
    (whole,), shares = (
        [file.stat().st_size for file in (tmp_path / name).glob("*.packed")]
        for name in ("whole", "shares")
    )
    assert shares == [pytest.approx(whole / 2, rel=0.1)] * 2


async def test_groups_on_the_loopback_of_different_machines_are_told_apart(servers, tmp_path):
    model = str(write_checkpoint(tmp_path, "mixtral"))
    gateway = await formed(servers, *await servers.group("decode", model=model), model=model)
    (group,) = {worker["group"] for worker in (await gateway.workers()).values()}
    assert group.endswith(socket.gethostname())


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
