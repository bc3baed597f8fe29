"""What is sent, and what is made of the replies."""

import asyncio
from itertools import pairwise
from statistics import fmean, stdev

import pytest
from aiohttp import web

from baton.bench.client import connect, parse_base_url
from baton.bench.load import Load
from baton.bench.options import BenchOptions
from baton.bench.workloads import build_workloads
from baton.errors import SetupError
from tests.bench.mock import DONE, delta, event, full_reply, text, usage
from tests.client import eventually


async def play(mock, timeout_s=60, **flags):
    [workload] = build_workloads(BenchOptions(**flags))
    async with connect(f"{mock.url}/v1", None, timeout_s) as client:
        load = Load(client, {"model": "mock"}, 30000, "salt")
        await load.play(workload)
    return load.samples


async def sample_of(mock, pieces):
    async def reply(body):
        for piece in pieces:
            yield piece

    mock.reply = reply
    [sample] = await play(mock, num_prompts=1, random_output_len=3)
    return sample


def test_the_built_in_workloads_keep_their_shapes():
    """Published figures rest on these: clients, requests, tokens in and out, start."""
    shapes = {
        workload.name: [
            (lane.num_clients, len(lane.requests), one.prompt.length, one.output_len, one.at_s)
            for lane in workload.lanes
            for one in set(lane.requests)
        ]
        for workload in build_workloads(BenchOptions(workload=["all"]))
    }
    assert shapes == {
        "single": [(1, 3, 128, 128, 0)],
        "batch": [(16, 32, 128, 128, 0)],
        "long": [(8, 16, 1024, 128, 0)],
        "prefix": [(8, 24, 1088, 32, 0)],
        "interference": [(4, 4, 32, 384, 0), (1, 4, 1536, 1, 1.5)],
    }


async def test_the_prefix_workload_shares_1024_tokens_and_no_more(mock):
    await play(mock, workload=["prefix"])
    prompts = [tuple(body["prompt"]) for body in mock.bodies]
    assert len({prompt[:1024] for prompt in prompts}) == 1
    assert len({prompt[1024:1026] for prompt in prompts}) == 24
    assert all(body["ignore_eos"] and len(body["prompt"]) == 1088 for body in mock.bodies)


async def test_the_disturbance_waits_for_its_time_and_is_not_measured(mock):
    samples = await play(mock, workload=["interference"])
    assert sorted((s.max_tokens, s.is_measured) for s in samples) == (
        [(1, False)] * 4 + [(384, True)] * 4
    )
    assert all(s.sent_s > 1.49 for s in samples if not s.is_measured)


@pytest.mark.parametrize(
    ("flags", "num_at_once"), [({"max_concurrency": 3}, 3), ({"request_rate": 1000}, 120)]
)
async def test_only_a_closed_loop_waits_for_replies(mock, flags, num_at_once):
    release, seen = asyncio.Event(), []

    async def reply(body):
        seen.append(mock.num_in_flight)
        await release.wait()
        async for piece in full_reply(body):
            yield piece

    async def is_full():
        return mock.num_in_flight >= num_at_once

    mock.reply = reply
    playing = asyncio.create_task(play(mock, num_prompts=120, random_output_len=1, **flags))
    await eventually(is_full)
    release.set()
    assert [sample.error for sample in await playing] == [None] * 120
    assert max(seen) == num_at_once


@pytest.mark.parametrize(("burstiness", "variation"), [(1, 1), (0.25, 2)])
def test_arrivals_have_the_rate_and_the_burstiness(burstiness, variation):
    [workload] = build_workloads(
        BenchOptions(num_prompts=10000, request_rate=4, burstiness=burstiness)
    )
    gaps = [b.at_s - a.at_s for a, b in pairwise(workload.requests)]
    assert fmean(gaps) == pytest.approx(0.25, rel=0.06)
    assert stdev(gaps) / fmean(gaps) == pytest.approx(variation, rel=0.06)


THREE = text("a") + text("b") + text("c", "length") + usage(3) + DONE


@pytest.mark.parametrize(
    ("pieces", "num_chunks"),
    [
        ([THREE], 3),
        ([THREE[i : i + 7] for i in range(0, len(THREE), 7)], 3),
        ([b": ping\r\n\r\n" + THREE.replace(b"\n", b"\r\n").replace(b"data: ", b"data:")], 3),
        ([text("a"), text(""), text("c"), text("", "length"), usage(3)], 3),
        ([text("a"), text("b"), text("", "length"), usage(3)], 3),
        ([text("ab"), text("c", "length"), usage(3)], 2),
        ([text("a"), text("b"), text("c"), DONE], 3),
        ([delta(role="assistant", content=""), *[delta(content="a")] * 3, delta("length")], 3),
    ],
    ids=["whole", "split", "crlf", "notice", "silent end", "two in one", "no usage", "chat"],
)
async def test_tokens_are_counted_in_each_servers_way_of_streaming(mock, pieces, num_chunks):
    sample = await sample_of(mock, pieces)
    assert (sample.error, sample.output_tokens, len(sample.chunks_ms)) == (None, 3, num_chunks)


@pytest.mark.parametrize(
    ("pieces", "error"),
    [
        ([web.json_response({"error": {"message": "Busy"}}, status=429)], "HTTP 429: Busy."),
        ([web.json_response({"choices": [{"text": "abc"}]})], "not a stream of tokens"),
        ([text("a")], "stopped before its end"),
        ([text("a"), event({"error": {"message": "Lost"}}), DONE], "Error in the stream: Lost."),
        ([text("a"), text("", "abort"), DONE], "ended the stream with 'abort'"),
        ([b"data: {oops\n\n"], "not OpenAI's JSON"),
    ],
)
async def test_a_reply_that_is_not_whole_is_a_failure(mock, pieces, error):
    assert error in (await sample_of(mock, pieces)).error


async def test_a_server_that_stops_early_is_noticed(mock):
    assert (await sample_of(mock, [text("a", "stop"), usage(1), DONE])).ended_early
    assert not (await sample_of(mock, [THREE])).ended_early


async def test_a_stalled_stream_times_out(mock):
    async def reply(body):
        yield text("a")
        await asyncio.Event().wait()

    mock.reply = reply
    [sample] = await play(mock, timeout_s=0.2, num_prompts=1)
    assert sample.error == "It timed out."


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_a_url_may_have_its_route_or_not(suffix):
    assert parse_base_url(f"http://127.0.0.1:9/llm{suffix}") == "http://127.0.0.1:9/llm/v1"
    assert parse_base_url(f"127.0.0.1:9{suffix}") == "http://127.0.0.1:9/v1"


@pytest.mark.parametrize("url", ["", "8000", "ftp://127.0.0.1", "127.0.0.1:port", "trace.csv/?a"])
def test_other_text_is_no_url(url):
    with pytest.raises(SetupError, match="is not an address"):
        parse_base_url(url)
