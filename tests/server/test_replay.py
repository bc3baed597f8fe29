"""A client that sends Last-Event-ID to any gateway gets the rest of its stream."""

from unittest import mock

import pytest
from msgspec.structs import replace

from baton.api import event_ids
from tests.client import token_prompt
from tests.dictation import dictate
from tests.events import fetch_events
from tests.tiny import write_checkpoint

CALLS = 'So: <tool_call>{"name": "f", "arguments": {"a": "é"}}</tool_call>' * 2
HI = [{"role": "user", "content": "Hi"}]
WITH_TOOLS = {
    "/v1/chat/completions": {"messages": HI, "tools": [{"function": {"name": "f"}}]},
    "/v1/responses": {"input": "Hi", "tools": [{"type": "function", "name": "f"}]},
    "/v1/messages": {
        "messages": HI,
        "max_tokens": 200,
        "tools": [{"name": "f", "input_schema": {}}],
    },
}
PATH = "/v1/completions"
UNSEEDED = {"prompt": token_prompt(40), "max_tokens": 12, "ignore_eos": True, "logprobs": 1}


async def two_gateways(servers, **settings):
    workers = [await servers.worker(role, **settings) for role in ("decode", "prefill")]
    return [await servers.gateway(*workers, **settings) for _ in range(2)]


def without_usage(events):
    """A replay finds its prompt cached."""

    def strip(value):
        if isinstance(value, dict):
            return {name: strip(own) for name, own in value.items() if name != "usage"}
        return value

    return [(event.id, strip(event.data)) for event in events]


@pytest.mark.parametrize("path", WITH_TOOLS)
async def test_a_stream_with_tool_calls_goes_on_after_any_event(servers, monkeypatch, path):
    dictate(monkeypatch, lambda _: CALLS)
    first, second = await two_gateways(servers, stream_tool_arguments=True)
    _, whole = await fetch_events(first, path, WITH_TOOLS[path])
    assert str(whole).count("call_") >= 2 and len({event.id for event in whole}) == len(whole)
    for index in sorted({*range(0, len(whole), 7), *range(4), *range(len(whole) - 3, len(whole))}):
        _, rest = await fetch_events(second, path, WITH_TOOLS[path], whole[index].id)
        assert without_usage(rest) == without_usage(whole[index + 1 :])


async def test_choices_without_a_seed_go_on_however_they_are_batched_and_interleaved(servers):
    plain = await servers.gateway(await servers.worker("decode"))
    other = await servers.gateway(
        await servers.worker("decode", speculative_tokens=3, max_num_seqs=1)
    )
    body = UNSEEDED | {"n": 3, "temperature": 0.02, "stream_options": {"include_usage": True}}
    _, whole = await fetch_events(plain, PATH, body)

    def by_choice(events):
        return sorted(
            (e.data for e in events if e.data["choices"]), key=lambda d: d["choices"][0]["index"]
        )

    for index in (0, 4, 17, len(whole) - 2):
        _, rest = await fetch_events(other, PATH, body, whole[index].id)
        _, last = await fetch_events(plain, PATH, body, rest[len(rest) // 2].id)
        joined = [*whole[: index + 1], *rest[: len(rest) // 2 + 1], *last]
        assert by_choice(joined) == by_choice(whole)
        assert joined[-1].data["usage"]["completion_tokens"] == 36
    assert (await other.metrics())("baton:replays_total", result="success") == 4


async def test_each_request_without_an_id_is_a_new_reply(servers):
    worker = await servers.worker("decode")
    replies = [(await fetch_events(worker, PATH, UNSEEDED))[1] for _ in range(2)]
    assert replies[0][0].data["id"] != replies[1][0].data["id"]
    assert [e.data["choices"] for e in replies[0]] != [e.data["choices"] for e in replies[1]]


@pytest.mark.parametrize("keepalive_s", [0, 0.0001])
async def test_a_replay_that_differs_sends_no_text(servers, monkeypatch, keepalive_s):
    gateway = await servers.cluster(sse_keepalive_interval=keepalive_s)
    body = {"input": "Hi", "max_output_tokens": 40, "ignore_eos": True}
    _, whole = await fetch_events(gateway, "/v1/responses", body)
    opening = servers.drivers[-1]._perform.__self__.open

    def open_with_another_seed(generations, *arguments):  # as rounding on a GPU may
        (own,) = generations
        return opening([replace(own, sampling=replace(own.sampling, seed=7))], *arguments)

    monkeypatch.setattr(servers.drivers[-1]._perform.__self__, "open", open_with_another_seed)
    status, answer = await fetch_events(gateway, "/v1/responses", body, whole[-6].id)
    if keepalive_s:
        ((id, failed),) = answer
        assert (id, failed["type"], failed["response"]["output"]) == (None, "response.failed", [])
    else:
        assert (status, answer["code"]) == (409, "replay_differs")
    assert (await gateway.metrics())("baton:replays_total", result="failure") == 1
    await gateway.idle()


async def test_a_replay_is_refused_where_its_weights_are_gone(servers, tmp_path):
    _, whole = await fetch_events(await servers.cluster(), PATH, UNSEEDED)
    other = await servers.cluster(model=str(write_checkpoint(tmp_path, seed=1)))
    status, error = await fetch_events(other, PATH, UNSEEDED, whole[3].id)
    assert status == 503 and f"not {whole[0].data['system_fingerprint']}" in error["message"]
    assert (await other.metrics())("baton:weights_gone_total") == 1


async def test_an_id_opens_nothing_without_its_request_and_its_key(servers):
    worker = await servers.worker("decode", api_key="api", admin_key="admin")
    _, whole = await fetch_events(worker, PATH, UNSEEDED)
    id = whole[3].id
    assert whole[0].data["id"].removeprefix("cmpl-")[:12] not in id
    for body, after, headers in [
        (UNSEEDED | {"prompt": token_prompt(40, 1)}, id, {}),
        (UNSEEDED | {"max_tokens": 13}, id, {}),
        (UNSEEDED, id, {"Authorization": "Bearer api"}),
        (UNSEEDED, id[:-1], {}),
        (UNSEEDED, id.replace(".0-", ".0-0-"), {}),
        (UNSEEDED, "7", {}),
    ]:
        status, error = await fetch_events(worker, PATH, body, after, **headers)
        assert (status, error["code"], error["param"]) == (400, "invalid_event_id", "Last-Event-ID")
    status, answer = await worker.call("POST", PATH, UNSEEDED, headers={"Last-Event-ID": id})
    assert status == 400 and "only a streamed request" in answer["error"]["message"]
    status, error = await fetch_events(worker, PATH, UNSEEDED, id.replace(".0-4-", ".0-99-"))
    assert (status, error["code"]) == (409, "replay_differs")


async def test_a_gateway_with_another_template_refuses_to_go_on(servers, tmp_path):
    (template := tmp_path / "other.jinja").write_text("{{ messages[0].content }}!")
    worker, body = await servers.worker("decode"), {"messages": HI, "max_tokens": 4}
    _, whole = await fetch_events(worker, "/v1/chat/completions", body)
    gateway = await servers.gateway(worker, chat_template=str(template))
    status, error = await fetch_events(gateway, "/v1/chat/completions", body, whole[0].id)
    assert status == 400 and "chat template" in error["message"]


async def test_ids_stay_short_for_many_choices_which_cannot_go_on(servers):
    worker, body = await servers.worker("decode"), UNSEEDED | {"n": 40, "max_tokens": 1}
    _, whole = await fetch_events(worker, PATH, body)
    assert len({event.id for event in whole}) == 40 and max(len(e.id) for e in whole) < 80
    status, error = await fetch_events(worker, PATH, body, whole[5].id)
    assert status == 400 and "more than 32 choices" in error["message"]


async def test_ids_can_be_turned_off_for_clients_that_cannot_skip_them(servers):
    worker = await servers.worker("decode", disable_event_ids=True)
    async with worker.http.post(PATH, json=UNSEEDED | {"stream": True}) as response:
        lines = (await response.read()).split(b"\n")
    assert len(lines) > 12 and all(line.startswith(b"data: ") for line in lines if line)


@pytest.mark.parametrize("is_disabled", [False, True])
async def test_without_ids_neither_the_prompt_nor_the_output_is_hashed(servers, is_disabled):
    worker = await servers.worker("decode", disable_event_ids=is_disabled)
    with mock.patch.object(event_ids, "blake2b", wraps=event_ids.blake2b) as blake2b:
        assert (await worker.stream(UNSEEDED).finished()).ending == "length"
    # The one hash that stays is the key from which the reply's id and seed derive.
    assert (blake2b.call_count == 1) == is_disabled
