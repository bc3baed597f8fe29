"""Windows, latent attention and recurrent state, on real workers: memory, reuse and handoffs."""

import asyncio
import gc
import threading

import pytest

from baton.core.engine.receiver import Receiver
from baton.errors import SetupError
from baton.model.parts.forward import DraftRows
from baton.transport.frames import LinkError
from baton.transport.kv.endpoint import Endpoint
from baton.transport.kv.tcp import TcpTransport
from tests.client import completion, token_prompt
from tests.tiny import write_checkpoint

KINDS = ["gemma3_text", "mistral", "qwen3_5_text", "deepseek_v3"]


def checkpoint(tmp_path, family):
    return {"model": str(write_checkpoint(tmp_path / family, family))}


async def ask(client, prompt, max_tokens=8):
    """The choice, and how many of the prompt's tokens were not computed."""
    answer = await client.post("/v1/completions", completion(prompt, max_tokens, logprobs=1))
    return answer["choices"][0], answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("gemma3_text", {"full_attention": 63, "windows": 2}),
        ("mistral", {"windows": 3}),
        ("qwen3_5_text", {"full_attention": 63, "state": 2}),
    ],
)
async def test_a_sequence_gets_and_holds_only_what_its_layers_need(
    servers, tmp_path, family, expected
):
    client = await servers.cluster(**checkpoint(tmp_path, family))
    await ask(client, token_prompt(1000), 1)
    cache = (await client.idle())["decode-0"]["cache"]
    snapshots = 992 // (cache["handoff_snapshot_interval"] or 1000) * cache["state_blocks"]
    assert cache["received"] == sum(expected.values()) + snapshots
    assert snapshots <= cache["received"] / 8
    assert (await client.metrics())("baton:handoff_bytes_total") == cache["received"] * cache[
        "block_bytes"
    ]

    stream = await client.stream(completion(token_prompt(1000, 1), 1000)).started()
    await client.post("/pause_generation", {"mode": "in_place"})
    worker = (await client.workers(detail=True))["decode-0"]
    held, (request,) = worker["cache"]["held"], worker["detail"]
    assert (
        held["state"] == expected.get("state", 0)
        and held["windows"] <= expected.get("windows", 0) + 1
    )
    assert held["full_attention"] >= expected.get("full_attention", 0)
    assert sum(held.values()) == request["blocks"] == worker["blocks"]["held"]
    total = await client.metrics()
    assert total("baton:kv_held_bytes", kind="state") == held["state"] * cache["block_bytes"]
    await stream.leave()
    await client.post("/continue_generation")
    await client.idle()


@pytest.mark.parametrize("split", [False, True], ids=["one worker", "split"])
@pytest.mark.parametrize("family", KINDS)
async def test_a_chat_reuses_its_earlier_turns_and_a_shared_system_prompt(
    servers, tmp_path, family, split
):
    model = checkpoint(tmp_path, family)
    client, cold = (
        await servers.cluster(prefill=None if split else False, **model),
        await servers.worker("decode", **model),
    )
    system = token_prompt(100)
    prompt, num_before = system, 0
    for turn in range(4):
        prompt = prompt + token_prompt(37, turn + 1)
        choice, num_cached = await ask(client, prompt, 30)
        assert num_cached >= (num_before - 1) // 16 * 16
        await cold.post("/flush_cache")
        assert choice == (await ask(cold, prompt, 30))[0]
        num_before, prompt = len(prompt), prompt + choice["token_ids"]
    # The second chat finds the snapshot of an interval, and leaves one where the two chats part.
    for seed, least in [(10, 64), (11, 96)]:
        choice, num_cached = await ask(client, system + token_prompt(40, seed))
        assert least <= num_cached <= 96
        await cold.post("/flush_cache")
        assert choice == (await ask(cold, system + token_prompt(40, seed)))[0]


@pytest.mark.parametrize("family", KINDS)
async def test_a_prefix_comes_back_from_the_host_tier(servers, tmp_path, family):
    settings = {"num_kv_blocks": 28, "max_model_len": 300, "kv_offload_memory": "4MiB"}
    client = await servers.worker("decode", **settings, **checkpoint(tmp_path, family))
    first, _ = await ask(client, token_prompt(260))
    for seed in (1, 2, 3):
        await client.idle()
        await ask(client, token_prompt(260, seed))
    assert await ask(client, token_prompt(260)) == (first, 256)
    assert (await client.idle())["decode-0"]["offload"]["restored"] > 0


async def test_a_handoff_that_fails_midway_goes_on_from_its_last_snapshot(
    servers, tmp_path, monkeypatch
):
    model, prompt = checkpoint(tmp_path, "qwen3_5_text"), token_prompt(900)
    expected, _ = await ask(await servers.worker("decode", **model), prompt)
    client = await servers.cluster(prefill={"max_num_batched_tokens": 32}, **model)
    interval = (await client.workers())["decode-1"]["cache"]["handoff_snapshot_interval"]
    read, commit, has_snapshot = Endpoint._read, Receiver.commit, threading.Event()

    def note_snapshot(self, handoff, end):
        commit(self, handoff, end)
        if end >= interval:
            has_snapshot.set()

    def fail_late(self, reader, effect):
        if effect.offer.start >= interval:
            has_snapshot.wait(60)
            raise LinkError("it was cut")
        read(self, reader, effect)

    monkeypatch.setattr(Receiver, "commit", note_snapshot)
    monkeypatch.setattr(Endpoint, "_read", fail_late)
    assert (await ask(client, prompt))[0] == expected
    worker = (await client.call("GET", "/state?recent_steps=1"))[1]["workers"]
    (decode,) = (w for w in worker if w["id"] == "decode-1")
    assert decode["handoffs"]["failed"] == 1
    assert sum(step["rows"] for step in decode["recent_steps"]) == 900 - interval + 7


async def test_a_latent_crosses_once_to_a_worker_with_tensor_shards(servers, tmp_path, monkeypatch):
    model, send, num_sent = checkpoint(tmp_path, "deepseek_v3"), TcpTransport._send_pages, {}

    def count(self, sock, request):
        num_sent[self] = num_sent.get(self, 0) + sum(length for _, length in request.runs)
        return send(self, sock, request)

    monkeypatch.setattr(TcpTransport, "_send_pages", count)
    client = await servers.cluster(decode={"tensor_parallel_size": 2}, **model)
    await ask(client, token_prompt(161))
    # Prefill sends it to decode's first shard, which sends it to the second.
    assert list(num_sent.values()) == [160 * 2 * (24 + 8) * 2] * 2


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "nemotron_h"])
async def test_ngram_drafts_across_snapshots_change_no_bit(servers, tmp_path, family):
    model = checkpoint(tmp_path, family) | {"block_size": 2, "snapshot_interval": 4}
    plain = await servers.worker("decode", **model)
    drafting = await servers.worker(
        "decode", speculative_tokens=5, pipeline_parallel_size=1 + (family == "lfm2"), **model
    )
    fields = {"logit_bias": {"7": 30, "9": 29}, "logprobs": 1, "temperature": 1, "seed": 1}
    prompt = [7, 9, 7, 7] * 5
    for _ in range(2):  # The second prompt goes on from a snapshot that a pass with drafts wrote.
        expected = await plain.generate(prompt, 120, **fields)
        assert await drafting.generate(prompt, 120, **fields) == expected
        prompt = prompt + expected["token_ids"][:90]
    drafts = (await drafting.idle())["decode-1"]["drafts"]
    assert drafts["run"] > drafts["accepted"] > 10


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("deepseek_v3", {"kv_cache_dtype": "int8"}, "latent attention, which does not support"),
        ("qwen3_5_text", {"num_kv_blocks": 4}, "holds no request. Its recurrent state takes 2"),
        ("qwen3_5_text", {"tensor_parallel_size": 4}, "2 groups of heads .*; 1, 2 do"),
        ("gemma4", {"pipeline_parallel_size": 2}, "each layer of this model needs the embedding"),
        ("nemotron_h", {"pipeline_parallel_size": 4}, "stage 1 would have only MLPs"),
    ],
)
async def test_what_a_cache_cannot_do_is_refused(servers, tmp_path, family, settings, message):
    with pytest.raises(SetupError, match=message):
        await servers.worker("decode", **settings, **checkpoint(tmp_path, family))


async def test_a_recurrent_model_cannot_draft_for_one_without_state(servers, tmp_path):
    with pytest.raises(SetupError, match="which has no recurrent layers"):
        await servers.worker("decode", speculative_model=checkpoint(tmp_path, "lfm2")["model"])


@pytest.mark.parametrize("split", [False, True], ids=["one worker", "split"])
async def test_the_second_chat_reuses_a_system_prompt_that_is_shorter_than_the_interval(
    servers, tmp_path, split
):
    model = checkpoint(tmp_path, "qwen3_5_text") | {"snapshot_interval": 512}
    client = await servers.cluster(prefill=None if split else False, **model)
    num_cached = []
    for question in ("Who? " * 9, "Why? " * 9):
        messages = [{"role": "system", "content": "x" * 200}, {"role": "user", "content": question}]
        reply = await client.post("/v1/chat/completions", {"messages": messages, "max_tokens": 1})
        num_cached.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert num_cached == [0, 208]


async def test_decode_keeps_a_snapshot_after_a_handoff(servers, tmp_path):
    model = checkpoint(tmp_path, "qwen3_5_text") | {"snapshot_interval": 512}
    decode, prefill = [await servers.worker(role, **model) for role in ("decode", "prefill")]
    choice, _ = await ask(await servers.gateway(decode, prefill, **model), token_prompt(200), 30)
    assert (await ask(decode, token_prompt(200) + choice["token_ids"]))[1] == 208


def count_passes():
    gc.collect()
    return sum(type(found) is DraftRows for found in gc.get_objects())


async def test_requests_that_have_ended_keep_no_whole_pass_of_drafts(servers, tmp_path):
    model = checkpoint(tmp_path, "qwen3_5_text") | {"speculative_tokens": 4}
    client, fields = await servers.worker("decode", **model), {"logit_bias": {"7": 100}}
    num_before = count_passes()
    await asyncio.gather(*(client.generate([7] * 30, 20 + 6 * i, **fields) for i in range(12)))
    assert (await client.idle())["decode-0"]["drafts"]["accepted"] > 100
    assert count_passes() <= num_before + 1
