"""OpenAI's client repeats a failed request only where that can help."""

import openai
import pytest
import safetensors.torch

from baton.api.served import ServedModel
from tests.tiny import write_checkpoint


async def fail(server, **fields):
    """The status with which a request fails, and how often the client has sent it."""
    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        with pytest.raises(openai.APIStatusError) as raised:
            await client.post("/completions", body={"prompt": [9] * 20} | fields, cast_to=object)
    num_retries = int(raised.value.request.headers["x-stainless-retry-count"])
    return raised.value.status_code, 1 + num_retries


@pytest.mark.parametrize("stream", [False, True])
async def test_a_failed_generation_is_not_retried(servers, tmp_path, stream):
    file = write_checkpoint(tmp_path) / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    tensors["model.embed_tokens.weight"][9] = float("nan")
    safetensors.torch.save_file(tensors, file)
    gateway = await servers.cluster(prefill=False, model=str(tmp_path))
    assert await fail(gateway, stream=stream) == (500, 1)


async def test_an_internal_error_is_not_retried(servers, monkeypatch):
    monkeypatch.setattr(ServedModel, "prepare_prompts", lambda *arguments, **options: 1 / 0)
    assert await fail(await servers.gateway()) == (500, 1)


@pytest.mark.parametrize(("setting", "num_sent"), [("request_timeout", 1), ("queue_timeout", 3)])
async def test_of_the_timeouts_only_the_queues_is_retried(servers, setting, num_sent):
    gateway = await servers.cluster(prefill=False, **{setting: 0.2})
    await gateway.post("/pause_generation", {"mode": "in_place"})
    assert await fail(gateway) == (504, num_sent)


async def test_a_request_that_finds_no_worker_is_retried(servers):
    assert await fail(await servers.gateway()) == (503, 3)
