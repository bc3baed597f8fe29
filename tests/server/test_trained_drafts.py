"""MTP and EAGLE-3 change no output, and their KV goes wherever the model's goes."""

import pytest

from baton.runner.trained_drafts import TrainedDrafter
from tests.client import completion, token_prompt
from tests.drafters import write_eagle3, write_mtp, write_right_eagle3, write_right_mtp
from tests.server.test_expert_parallel import formed
from tests.server.test_speculation import ask_all, never_back_off  # noqa: F401
from tests.tiny import write_checkpoint

PROMPT = token_prompt(405)
RIGHT = pytest.mark.parametrize("write", [write_right_mtp, write_right_eagle3])


async def count_drafts(worker):
    (state,) = (w for w in (await worker.idle()).values() if w["role"] == "decode")
    return state["drafts"]["run"], state["drafts"]["accepted"]


@pytest.mark.parametrize(
    ("family", "method"),
    [
        *(("deepseek_v3", "mtp"), ("qwen3_5_moe", "mtp"), ("glm_moe_dsa", "mtp")),
        *(("llama", "eagle3"), ("gpt_oss", "eagle3"), ("deepseek_v3", "eagle3")),
    ],
)
async def test_a_random_drafter_changes_nothing(servers, tmp_path, family, method):
    plain = {"model": str(write_checkpoint(tmp_path, family))}
    settings = plain | {"speculative_method": method}
    if method == "mtp":
        write_mtp(tmp_path, family)
    else:
        write_eagle3(tmp_path / "drafter", eagle_aux_hidden_state_layer_ids=[0, 1, 2])
        settings["speculative_model"] = str(tmp_path / "drafter")
    expected = await ask_all(await servers.worker("decode", **plain))
    gateway = await servers.cluster(prefill={"block_size": 5}, **settings)
    assert await ask_all(gateway) == expected, "after a handoff"
    assert (await count_drafts(gateway))[0] > 100
    cramped = await servers.worker("decode", block_size=3, num_kv_blocks=50, **settings)
    assert await ask_all(cramped) == expected, "with preemptions"
    assert (await cramped.idle())["decode-2"]["preemptions"]


@RIGHT
async def test_right_drafts_are_accepted_wherever_the_kv_came_from(servers, tmp_path, write):
    settings = write(tmp_path) | {"speculative_tokens": 3}
    decode = {"num_kv_blocks": 40, "kv_offload_memory": 1 << 24}
    gateway, before = await servers.cluster(decode=decode, **settings), (0, 0)

    async def assert_accepted(prompt):
        nonlocal before
        usage = (await gateway.post("/v1/completions", completion(prompt, 41)))["usage"]
        after = await count_drafts(gateway)
        run, accepted, before = after[0] - before[0], after[1] - before[1], after
        assert accepted >= 0.8 * run > 20
        return usage["prompt_tokens_details"]["cached_tokens"]

    await assert_accepted(PROMPT)
    assert await assert_accepted([*PROMPT, 7]) == 400
    await assert_accepted(token_prompt(590, seed=1))  # It evicts the first prompt from the pool.
    assert await assert_accepted([*PROMPT, 8]) == 400
    assert (await gateway.idle())["decode-0"]["handoffs"]["completed"] == 2


@RIGHT
async def test_those_drafts_miss_if_prefill_sends_wrong_kv(servers, tmp_path, write, monkeypatch):
    """The test above would show that fault."""
    observe = TrainedDrafter.observe

    def observe_other_tokens(drafter, passed):
        saved = [(state, state.tokens) for state, _ in passed if len(state.tokens) == len(PROMPT)]
        for state, _ in saved:  # Only on prefill has the prompt no sampled token after it.
            state.tokens = [3] * len(PROMPT)
        observe(drafter, passed)
        for state, tokens in saved:
            state.tokens = tokens

    monkeypatch.setattr(TrainedDrafter, "observe", observe_other_tokens)
    gateway = await servers.cluster(**write(tmp_path))
    await gateway.generate(PROMPT, 41)
    run, accepted = await count_drafts(gateway)
    assert accepted < 0.2 * run


@RIGHT
async def test_right_drafts_are_accepted_after_a_resume(servers, tmp_path, write):
    settings = write(tmp_path)
    first, second = [await servers.worker("decode", **settings) for _ in range(2)]
    gateway = await servers.gateway(first, shutdown_timeout=0.001, **settings)
    body = completion(PROMPT, 600)
    expected = await first.stream(body).finished()
    stream = await gateway.stream(body).started()
    await first.post("/pause_generation", {"mode": "in_place"})
    await gateway.post("/workers", {"url": second.url})
    await gateway.call("DELETE", "/workers/decode-0")
    assert (await stream.finished()).token_ids == expected.token_ids
    run, accepted = await count_drafts(second)
    assert accepted >= 0.8 * run > 20


async def test_mtp_drafts_in_a_group_of_sharded_workers(servers, tmp_path):
    settings = write_right_mtp(tmp_path)
    members = await servers.group("decode", tensor_parallel_size=2, **settings)
    gateway = await formed(
        servers, *members, await servers.worker("prefill", **settings), **settings
    )
    await gateway.generate(PROMPT, 41)
    drafts = [worker["drafts"] for worker in (await gateway.idle()).values()]
    assert sum(d["accepted"] for d in drafts) >= 0.8 * sum(d["run"] for d in drafts) > 20


async def test_a_prefill_worker_without_the_drafter_is_not_used(servers, tmp_path, caplog):
    settings = write_right_mtp(tmp_path)
    prefill = await servers.worker("prefill", model=settings["model"])
    gateway = await servers.gateway(await servers.worker("decode", **settings), prefill, **settings)
    assert (await gateway.generate(PROMPT, 41))["finish_reason"] == "length"
    assert not (await gateway.idle())["decode-0"]["handoffs"]["completed"]
    assert "drafter is" in caplog.text
