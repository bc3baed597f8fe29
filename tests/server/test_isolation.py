"""What one request costs a worker does not fall on the others."""

import asyncio
import threading

import pytest

from baton.model.adapters import AdapterFiles
from baton.model.parts.blocks import Block
from baton.runner import grammars
from tests.client import completion, token_prompt
from tests.tiny import write_adapter
from tests.vocabulary import VOCAB_SIZE


@pytest.fixture
def gate():
    """Work that waits for this event is as slow as the test likes."""
    event = threading.Event()
    yield event
    event.set()


async def assert_others_are_served_meanwhile(gateway, slow_bodies, gate):
    slow = [gateway.stream(body) for body in slow_bodies]
    await gateway.until(lambda workers: workers["decode-0"]["requests"]["preparing"] == len(slow))
    await asyncio.sleep(1.5)  # Longer than the step timeout.
    assert len((await gateway.generate(token_prompt(40), 20))["token_ids"]) == 20
    assert not any(stream.events for stream in slow)
    gate.set()
    assert {(await stream.finished()).status for stream in slow} == {200}
    await gateway.idle()


async def test_grammars_compile_beside_the_steps(servers, monkeypatch, gate):
    gateway, matcher = await servers.cluster(step_timeout=1), grammars.LLMatcher
    monkeypatch.setattr(grammars, "LLMatcher", lambda *a, **k: gate.wait() and matcher(*a, **k))
    bodies = [completion("A", structured_outputs={"regex": f"a{{{n}}}"}) for n in range(1, 12)]
    await assert_others_are_served_meanwhile(gateway, bodies, gate)


async def test_adapters_load_beside_the_steps(servers, tiny_model, tmp_path, monkeypatch, gate):
    write_adapter(tmp_path, tiny_model)
    gateway = await servers.cluster(step_timeout=1, lora_modules={"mine": str(tmp_path)})
    read = AdapterFiles.read
    monkeypatch.setattr(AdapterFiles, "read", lambda path: gate.wait() and read(path))
    await assert_others_are_served_meanwhile(gateway, [completion("A", model="mine")] * 2, gate)


async def test_slow_masks_are_computed_beside_the_steps(servers, monkeypatch, gate):
    gateway, compute_mask = await servers.cluster(step_timeout=1), grammars._compute_mask
    body = completion("A", 30, n=64, temperature=1, seed=1, structured_outputs={"regex": "[ab]{6}"})
    expected = [
        choice["text"] for choice in (await gateway.post("/v1/completions", body))["choices"]
    ]
    threads = []

    def slow_mask(matcher):
        threads.append(threading.current_thread().name)
        gate.wait(None if threads[-1].startswith("mask") else 2 * grammars.SLOW_MASK_S)
        return compute_mask(matcher)

    monkeypatch.setattr(grammars, "_compute_mask", slow_mask)
    slow = asyncio.create_task(gateway.post("/v1/completions", body | {"n": 32}))
    await gateway.until(lambda _: len(threads) > 1)
    assert len((await gateway.generate(token_prompt(40), 20))["token_ids"]) == 20
    assert [name.partition("_")[0] for name in threads] == ["step", "mask"]
    gate.set()
    assert [choice["text"] for choice in (await slow)["choices"]] == expected[:32]


async def test_the_steps_of_an_aborted_request_stop_after_their_present_layer(
    servers, monkeypatch, gate
):
    gateway, run_layer, layers = await servers.cluster(prefill=False), Block.add_to, []
    expected = await gateway.generate(token_prompt(40), cache_salt="other")

    def slow_layer(*arguments):
        layers.append(arguments[0])
        gate.wait()
        run_layer(*arguments)

    monkeypatch.setattr(Block, "add_to", slow_layer)
    stream = gateway.stream(completion(token_prompt(2000)))
    await gateway.until(lambda _: layers)
    assert await gateway.post("/abort_request", {"abort_all": True}) == {"aborted": 1}
    gate.set()
    await gateway.idle()
    assert len(layers) == 1, "of the blocks of two layers in each of two steps"
    await stream.finished()
    assert await gateway.generate(token_prompt(40)) == expected


async def test_a_grammar_that_was_dropped_is_compiled_again(servers):
    gateway = await servers.cluster(prefill=False)
    for count in [*range(1, 20), 1]:
        choice = await gateway.generate("A", 30, structured_outputs={"regex": f"a{{{count}}}"})
        assert choice["text"] == "a" * count


async def test_the_largest_request_leaves_the_link_to_its_neighbours(servers):
    gateway = await servers.cluster(check_invariants=False, max_queued_requests=2000)
    neighbour = await gateway.stream(completion([5], 16_000)).started()
    schema = {"type": "object", "description": "x" * 255_000}
    body = completion(
        [token_prompt(2048, seed) for seed in range(8)],
        1,
        n=128,
        response_format={"type": "json_schema", "json_schema": {"schema": schema}},
        cache_salt="s" * 1024,
        logit_bias={str(id): 0.5 for id in range(VOCAB_SIZE)},
        stop_token_ids=[3] * 1024,
    )
    assert len((await gateway.post("/v1/completions", body))["choices"]) == 1024
    assert (await gateway.state())["gateway"]["resumes"] == 0
    assert not any("error" in event for event in neighbour.events)
    await neighbour.leave()
