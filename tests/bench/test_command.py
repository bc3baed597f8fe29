"""`baton bench` as its users meet it."""

import asyncio
import json
import re
import signal
import socket
import subprocess
import sys

import pytest
from aiohttp import web

from baton.bench.command import run_bench
from baton.bench.options import BenchOptions
from baton.errors import SetupError
from tests.bench.mock import full_reply
from tests.client import eventually
from tests.commands import BATON
from tests.forked import run, serve
from tests.vocabulary import VOCAB_SIZE


async def bench(*arguments):
    return await asyncio.to_thread(run, "bench", *arguments)


def saved_run(path):
    [only] = json.loads(path.read_text())["runs"]
    return only


async def test_repeats_are_saved_compared_and_drawn(mock, tmp_path):
    for label in ("zeta", "alpha", "zeta"):
        done = await bench(
            mock.url, "--workload", "single", "--label", label, "--result-dir", tmp_path
        )
        assert done.returncode == 0, done.stderr
        assert "3 completed, 0 failed" in done.stdout
    assert len({tuple(body["prompt"]) for body in mock.bodies}) == len(mock.bodies) == 3 * (2 + 3)

    plot = tmp_path / "plot.png"
    done = await bench("--compare", tmp_path, "--goodput", "ttft:0", "e2el:9", "--plot", plot)
    rows = re.findall(r"single +(\w+) +(\d) +0 .* (\S+)\s*$", done.stdout, re.MULTILINE)
    assert rows == [("zeta", "2", "0.00"), ("alpha", "1", "0.00")]
    assert plot.read_bytes().startswith(b"\x89PNG")


async def test_prompts_go_to_the_chat_route_with_the_key_and_extra_fields(mock, tmp_path):
    (path := tmp_path / "prompts.jsonl").write_text('{"question": "Why?", "max_tokens": 2}\n')
    mock.key = "secret"
    flags = [mock.url, "--dataset-path", path, "--extra-body", '{"top_k": 4, "temperature": null}']
    assert "HTTP 401: Wrong key. Check --api-key." in (await bench(*flags)).stderr
    assert (await bench(*flags, "--api-key", "secret")).returncode == 0
    assert mock.requests[-1] == (
        "/v1/chat/completions",
        {
            "model": "mock",
            "messages": [{"role": "user", "content": "Why?"}],
            "max_tokens": 2,
            "top_k": 4,
            "stream": True,
            "stream_options": {"include_usage": True},
        },
    )


async def test_runs_with_other_extra_fields_stay_apart_and_the_fields_are_not_saved(mock, tmp_path):
    flags = [mock.url, "--num-prompts", 1, "--label", "a", "--result-dir", tmp_path]
    for fields in ('{"top_k": 4, "key": "hush"}', '{"key":"hush","top_k":4}', '{"top_k": 5}'):
        await bench(*flags, "--extra-body", fields)
    table = (await bench("--compare", tmp_path)).stdout
    assert re.findall(r"a --extra-body #\w+ +(\d)", table) == ["2", "1"]
    assert not any("hush" in file.read_text() for file in tmp_path.iterdir())


@pytest.mark.parametrize(("fields", "is_blamed"), [("{}", True), ('{"ignore_eos": null}', False)])
async def test_a_short_reply_is_blamed_only_if_ignore_eos_was_sent(mock, fields, is_blamed):
    mock.reply = lambda body: full_reply({"max_tokens": 2})
    done = await bench(mock.url, "--num-prompts", 1, "--extra-body", fields)
    assert done.returncode == 0
    assert ("in spite of ignore_eos" in done.stdout) == is_blamed


async def test_failures_are_reported_and_set_the_exit_status(mock):
    async def reply(body):
        yield web.json_response({"detail": f"Queue is at {len(mock.requests)}"}, status=503)

    mock.reply = reply
    done = await bench(mock.url, "--num-prompts", 4, "--num-warmups", 0)
    assert done.returncode == 1
    assert "4 failed: HTTP 503: Queue is at" in done.stdout


async def test_ctrl_c_keeps_what_was_measured(mock, tmp_path):
    async def reply(body):
        if len(mock.requests) > 2:
            await asyncio.Event().wait()
        async for piece in full_reply(body):
            yield piece

    async def is_stalled():
        return len(mock.requests) > 2

    mock.reply, path = reply, tmp_path / "out.json"
    flags = ["--workload", "all", "--num-warmups", "0", "--result-filename", path]
    process = await asyncio.create_subprocess_exec(*BATON, "bench", mock.url, *flags)
    await eventually(is_stalled, within_s=60)
    process.send_signal(signal.SIGINT)
    assert await process.wait() == 130
    assert (saved_run(path)["interrupted"], saved_run(path)["summary"]["completed"]) == (True, 2)


def test_a_server_that_is_not_there_gives_one_line():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        done = run("bench", url)
    assert done.returncode == 1
    assert done.stderr == f"baton: Cannot reach {url}/v1: The connection was refused.\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"workload": ["huge"]}, "No workload is named 'huge'"),
        ({"workload": ["batch"], "num_prompts": 3}, "--num-prompts does not go with --workload"),
        ({"time_scale": 2}, "--time-scale does not go with random prompts"),
        ({"goodput": ["ttft"]}, "write NAME:MILLISECONDS"),
        ({"extra_body": "[]"}, "not a JSON object"),
        ({"extra_body": '{"n": 2}'}, "may not change n: the gaps"),
        ({"extra_body": '{"stream": null}'}, "may not change stream"),
        ({"extra_body": '{"max_tokens": 3}'}, "use --random-output-len"),
    ],
)
async def test_bad_flags_are_refused_before_any_request(mock, flags, message):
    with pytest.raises(SetupError, match=message):
        await asyncio.to_thread(run_bench, BenchOptions(url=mock.url, **flags))
    assert mock.requests == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--request-rate", 1, "--burstiness", "1e308"], "from 1e-9 to 1e9"),
        (["--random-input-len", 10**400], "at most 10,000,000"),
        (["--vocab-size", 10**30], "at most 10,000,000"),
        (["--label", "caf\udce9"], "must be UTF-8"),
    ],
    ids=["burstiness", "length", "vocabulary", "label"],
)
async def test_a_value_that_would_fail_later_is_refused_in_one_line(mock, flags, message):
    done = await bench(mock.url, *flags)
    assert (done.returncode, done.stderr.count("\n"), mock.requests) == (2, 1, [])
    assert message in done.stderr


async def test_results_never_replace_the_dataset(mock, tmp_path):
    (path := tmp_path / "prompts.json").write_text('{"prompt": "Hi"}\n')
    options = BenchOptions(url=mock.url, dataset_path=path, result_filename=path)
    with pytest.raises(SetupError, match="would replace"):
        await asyncio.to_thread(run_bench, options)


def test_help_imports_nothing_slow():
    code = "import sys, baton.cli; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"asyncio", "matplotlib", "numpy", "pydantic", "torch", "yaml"}.isdisjoint(modules)


async def test_a_real_server_plays_a_trace_and_finds_its_shared_prefix(tiny_model, tmp_path):
    trace, out = tmp_path / "trace.jsonl", tmp_path / "out.json"
    trace.write_text(
        '{"timestamp": 0, "input_length": 1200, "output_length": 40, "hash_ids": [0, 1, 2]}\n'
        '{"timestamp": 50, "input_length": 800, "output_length": 20, "hash_ids": [0, 3]}\n'
    )
    flags = ["--dataset-path", trace, "--length-scale", 0.25, "--max-concurrency", 1]
    async with serve(tiny_model, "--device", "cpu", "--num-prefill", 0) as (_, gateway):
        assert "--vocab-size" in (await bench(gateway.url, *flags)).stderr
        done = await bench(
            gateway.url, *flags, "--vocab-size", VOCAB_SIZE, "--result-filename", out
        )
    assert done.returncode == 0, done.stderr
    summary = saved_run(out)["summary"]
    counts = [summary[f"{name}_tokens"] for name in ("input", "cached", "output")]
    assert counts == [500, 128, 15]
