"""LoRA adapters, against peft and through a cluster."""

import asyncio
import json
import math
import shutil

import pytest
import safetensors.torch
import torch

from tests.client import completion, token_prompt
from tests.tiny import write_adapter

KINDS = {
    "everywhere": {},
    "attention": {"target_modules": ["q_proj", "v_proj"], "r": 16, "use_rslora": True},
    "uneven": {
        "target_modules": ["up_proj", "k_proj", "down_proj"],
        "layers_to_transform": [1],
        "rank_pattern": {"up_proj": 3},
        "alpha_pattern": {"k_proj": 32},
    },
}


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    """The paths and peft's models, each by name."""
    paths = {name: str(tmp_path_factory.mktemp(name)) for name in KINDS}
    return paths, {name: write_adapter(paths[name], tiny_model, **KINDS[name]) for name in KINDS}


async def load(client, name, path, route="load", **fields):
    body = {"lora_name": name, "lora_path": str(path), **fields}
    async with client.http.post(f"/v1/{route}_lora_adapter", json=body) as response:
        return response.status, await response.text()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"kernels": "reference"},
        {"prefill": {"pipeline_parallel_size": 2}, "decode": {"tensor_parallel_size": 2}},
    ],
    ids=["cpu", "reference", "sharded"],
)
async def test_adapters_in_one_batch_match_peft(servers, adapters, settings):
    (paths, models), prompt = adapters, token_prompt(90)
    client = await servers.cluster(lora_modules=paths, kv_cache_dtype="float32", **settings)
    names = ["tiny", *KINDS]
    choices = await asyncio.gather(
        *(client.generate(prompt, 12, model=name, logprobs=0) for name in names)
    )
    assert len({tuple(choice["logprobs"]["token_logprobs"]) for choice in choices}) == len(names)
    for name, choice in zip(KINDS, choices[1:], strict=True):
        with torch.no_grad():
            logits = models[name](torch.tensor([prompt + choice["token_ids"]])).logits[0]
        expected = logits[len(prompt) - 1 : -1].log_softmax(-1)[range(12), choice["token_ids"]]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected.tolist(), abs=1e-3)
    assert (await client.idle())["decode-0"]["handoffs"]["completed"] == len(names)


async def test_adapters_take_turns_at_one_slot_and_keep_their_bits(servers, adapters):
    paths, prompt = adapters[0], token_prompt(90)
    roomy = await servers.cluster(prefill=False, lora_modules=paths)
    tight = await servers.cluster(lora_modules=paths, max_loras=1)
    names = ["tiny", *KINDS] * 3
    answers = [
        await asyncio.gather(*(client.generate(prompt, model=name, logprobs=1) for name in names))
        for client in (roomy, tight)
    ]
    assert answers[0] == answers[1]
    assert answers[0][:4] * 3 == answers[0]
    await tight.idle()


async def test_loading_replacing_and_unloading_live(servers, adapters):
    (paths, _), client, prompt = adapters, await servers.cluster(), token_prompt(90)
    body = completion(prompt, model="mine", logprobs=0)
    assert (await client.call("POST", "/v1/completions", body))[0] == 404
    assert (await load(client, "mine", paths["everywhere"]))[0] == 200
    _, listed = await client.call("GET", "/v1/models")
    assert [(m["id"], m["parent"]) for m in listed["data"]] == [("tiny", None), ("mine", "tiny")]
    first = await client.post("/v1/completions", body)
    assert first["model"] == "mine"
    for taken in ("mine", "tiny"):
        assert (await load(client, taken, paths["attention"]))[0] == 400
    assert (await load(client, "mine", paths["attention"], load_inplace=True))[0] == 200
    second = await client.post("/v1/completions", body)
    assert second["choices"] != first["choices"]
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == 0

    await client.post("/pause_generation", {"mode": "in_place"})
    stream = client.stream(body)
    await client.until(lambda workers: any(workers["decode-0"]["requests"].values()))
    async with client.http.get("/metrics") as response:
        assert 'waiting_lora_adapters="mine"' in await response.text()
    assert [(await load(client, "mine", "", "unload"))[0] for _ in range(2)] == [200, 404]
    await client.post("/continue_generation")
    await stream.finished()
    assert stream.token_ids == second["choices"][0]["token_ids"]
    assert (await client.call("POST", "/v1/completions", body))[0] == 404
    await client.idle()


async def test_an_adapter_that_cannot_run_is_refused_at_load(servers, tiny_model, tmp_path):
    client = await servers.cluster(prefill=False, admin_key="admin")
    write_adapter(tmp_path / "dora", tiny_model, use_dora=True)
    write_adapter(tmp_path / "head", tiny_model, modules_to_save=["lm_head"])
    write_adapter(tmp_path / "cut", tiny_model)
    (tmp_path / "cut/adapter_model.safetensors").write_bytes(b"\x08\0\0")
    reasons = {"dora": "use_dora", "head": "lm_head", "cut": "adapter", "none": "not a folder"}
    for name, words in reasons.items():
        status, text = await load(client, name, tmp_path / name)
        assert status == 400
        assert words in text
    status, _ = await client.call("POST", "/v1/load_lora_adapter", headers={"Authorization": ""})
    assert status == 401


async def test_an_adapter_without_finite_numbers_is_refused_at_load(servers, adapters, tmp_path):
    client = await servers.cluster(prefill=False)
    shutil.copytree(adapters[0]["everywhere"], tmp_path, dirs_exist_ok=True)
    options, weights = tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"
    for alpha in (math.nan, 10**400):
        options.write_text(json.dumps({"lora_alpha": alpha}))
        assert (await load(client, "mine", tmp_path))[0] == 400
    options.write_text("{}")
    tensors = safetensors.torch.load(weights.read_bytes())
    next(iter(tensors.values()))[0, 0] = math.inf  # as a run that diverged leaves it
    safetensors.torch.save_file(tensors, weights)
    status, text = await load(client, "mine", tmp_path)
    assert status == 400
    assert "not finite" in text


async def test_files_that_change_after_loading_fail_only_their_requests(
    servers, adapters, tmp_path
):
    paths, client = adapters[0], await servers.cluster()
    shutil.copytree(paths["everywhere"], tmp_path, dirs_exist_ok=True)
    await load(client, "mine", tmp_path)
    shutil.copytree(paths["attention"], tmp_path, dirs_exist_ok=True)
    other = client.stream(completion(token_prompt(90), 200))
    await other.started()
    body = completion(token_prompt(90), model="mine")
    status, answer = await client.call("POST", "/v1/completions", body)
    assert status == 500
    assert "adapter" in answer["error"]["message"]
    await other.finished()
    assert other.ending == "length"
    await client.idle()
