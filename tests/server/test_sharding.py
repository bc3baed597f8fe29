"""Workers of several ranks. Rank 0 is in this process; the others are real processes."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest

from baton.errors import SetupError
from tests.client import completion, token_prompt
from tests.tiny import REAL_MODEL, write_checkpoint


def sizes(tensor, stages):
    return {"tensor_parallel_size": tensor, "pipeline_parallel_size": stages}


async def ask_several(client, **fields):
    prompts = [token_prompt(length, length) for length in (5, 70, 130, 300)]
    return await asyncio.gather(*(client.generate(p, 16, logprobs=0, **fields) for p in prompts))


def assert_close(choices, expected):
    for choice, reference in zip(choices, expected, strict=True):
        assert choice["token_ids"] == reference["token_ids"]
        logprobs = reference["logprobs"]["token_logprobs"]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(logprobs, abs=1e-3)


async def test_the_real_model_with_two_stages_on_prefill_and_three_shards_on_decode(servers):
    settings = {"model": REAL_MODEL, "kv_cache_dtype": "float32", "min_remote_tokens": 8}
    text = "The lighthouse keeper climbed the stairs each night, and one night he found"
    answers = []
    for roles in ({"prefill": False}, {"prefill": sizes(1, 2), "decode": sizes(3, 1)}):
        client = await servers.cluster(**settings, **roles)
        answers.append([await client.generate(text, 16, temperature=0, logprobs=0)])
    assert_close(*answers)
    assert (await client.idle())["decode-1"]["handoffs"]["completed"] == 1


@pytest.mark.parametrize(
    ("family", "kernels", "prefill", "decode"),
    [
        ("qwen2", "cpu", (2, 2), (1, 1)),
        ("qwen3", "reference", (2, 1), (1, 2)),
        ("gpt_oss", "cpu", (1, 2), (2, 1)),  # experts, sinks, and two groups in the cache
        ("deepseek_v3", "cpu", (2, 1), (2, 2)),  # a latent, which the shards pass on
        ("qwen3_5_moe_text", "cpu", (2, 2), (1, 1)),  # state, and a stage without attention
        ("qwen3_next", "reference", (1, 1), (2, 1)),
        ("granitemoehybrid", "cpu", (1, 2), (2, 1)),  # a part of the state is on every shard
        ("nemotron_h", "cpu", (2, 1), (1, 2)),
        ("lfm2", "cpu", (2, 1), (1, 1)),
        ("gemma4", "cpu", (1, 1), (2, 1)),
        ("minimax_m2", "cpu", (2, 1), (1, 1)),  # norms that sum over the shards
    ],
)
async def test_any_two_shardings_hand_over(servers, tmp_path, family, kernels, prefill, decode):
    write_checkpoint(tmp_path, family)
    settings = {"model": str(tmp_path), "kernels": kernels, "kv_cache_dtype": "float32"}
    whole = await servers.cluster(prefill=False, **settings)
    sharded = await servers.cluster(sizes(*prefill) | {"block_size": 6}, sizes(*decode), **settings)
    assert_close(await ask_several(sharded), await ask_several(whole))
    assert (await sharded.idle())["decode-1"]["handoffs"]["completed"] == 3


async def test_micro_batches_outlive_aborts_retraction_and_preemption(servers):
    """Stages change no bit, so the output must equal that of a whole model."""
    whole = await servers.cluster(prefill=False)
    tight = {"num_kv_blocks": 40, "max_model_len": 400, "max_num_batched_tokens": 32}
    staged = await servers.cluster(prefill=False, speculative_tokens=2, **tight, **sizes(1, 2))
    bodies = [completion(token_prompt(40 + 9 * seed, seed), 200) for seed in range(6)]
    expected = [(await whole.post("/v1/completions", b))["choices"][0]["token_ids"] for b in bodies]
    streams = [staged.stream(body) for body in bodies]
    doomed = staged.stream(completion(token_prompt(9), 300, priority=-1))
    await doomed.started()
    assert (await staged.post("/abort_request", {"rid": doomed.events[0]["id"]}))["aborted"] == 1
    await streams[0].started()
    await staged.post("/pause_generation", {"mode": "retract"})
    (worker,) = (await staged.until(lambda ws: not ws["decode-1"]["blocks"]["held"])).values()
    await staged.post("/continue_generation")
    await asyncio.gather(*(stream.finished() for stream in [*streams, doomed]))
    assert [stream.token_ids for stream in streams] == expected
    assert doomed.ending == "abort"
    assert (await staged.idle())["decode-1"]["preemptions"] > worker["preemptions"]


@pytest.mark.parametrize(
    ("shape", "words"), [((4, 1), "2 KV heads .*; 1, 2 do"), ((1, 3), "2 layers; 1, 2 do")]
)
async def test_a_size_that_does_not_divide_the_model_is_refused(servers, shape, words):
    with pytest.raises(SetupError, match=words):
        await servers.worker("decode", **sizes(*shape))


def read_policies(older_threads):
    """The scheduling policies of this process's threads, by whether they are gloo's.

    Earlier tests may have left gloo threads behind, and those do not count.
    """
    policies = {}
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # A thread may end meanwhile.
            is_gloo = (task / "comm").read_text() == "gloo_tcp_loop\n"
            if is_gloo and task.name in older_threads:
                continue
            policies.setdefault(is_gloo, set()).add(os.sched_getscheduler(int(task.name)))
    return policies


def ask_for_batch_policy():
    """The policy that this thread then has. Some sandboxes refuse to change it."""
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    return os.sched_getscheduler(0)


async def test_only_gloo_s_socket_threads_give_up_preempting(servers):
    with ThreadPoolExecutor(1) as thread:
        granted = thread.submit(ask_for_batch_policy).result()
    older_threads = os.listdir("/proc/self/task")
    await servers.worker("decode", tensor_parallel_size=2)
    assert read_policies(older_threads) == {True: {granted}, False: {os.sched_getscheduler(0)}}


async def test_shards_serve_where_a_thread_may_not_change_its_policy(servers):
    with mock.patch.object(os, "sched_setscheduler", side_effect=PermissionError) as refused:
        worker = await servers.worker("decode", tensor_parallel_size=2)
    assert refused.called
    assert len((await worker.generate(token_prompt(5), 2))["token_ids"]) == 2
