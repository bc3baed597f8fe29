"""The commands as their users meet them."""

import asyncio
import json
import os
import re
import shutil
import signal
import socket
import subprocess
from itertools import chain
from urllib.parse import urlsplit

import openai
import psutil
import pytest

from tests import forked
from tests.client import Client, completion, eventually, token_prompt
from tests.commands import Command, is_running, run, serve
from tests.tiny import REAL_MODEL, write_checkpoint


async def all_end(processes):
    async def have_ended():
        return not any(map(is_running, processes))

    await eventually(have_ended, within_s=10)


async def test_serve_answers_the_openai_client_and_ctrl_c_leaves_no_process():
    async with serve(REAL_MODEL, "--device", "cpu") as (command, gateway):
        workers = command.process.children(recursive=True)
        assert sorted(p.name() for p in workers) == ["decode-0", "fork-server", "prefill-0"]
        assert not any("libtorch" in m.path for m in command.process.memory_maps())
        mapped = [[m.path for m in p.memory_maps() if m.path.endswith(".packed")] for p in workers]
        assert sorted(map(len, mapped)) == [0, 1, 1] and len(set(chain(*mapped))) == 1
        curl = re.search(r"^ +(curl .*)", command.output, re.MULTILINE)[1]
        answer = await asyncio.to_thread(subprocess.check_output, f"{curl} -sS", shell=True)
        assert json.loads(answer)["choices"][0]["message"]["role"] == "assistant"

        question = "I am planning a long trip through Europe this summer. " * 5
        messages = [{"role": "user", "content": f"{question}What is the capital of France?"}]
        ask = {"model": REAL_MODEL, "messages": messages, "temperature": 0, "max_tokens": 30}
        async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="none") as client:
            whole = (await client.chat.completions.create(**ask)).choices[0].message.content
            stream = await client.chat.completions.create(**ask, stream=True)
            assert "".join([chunk.choices[0].delta.content async for chunk in stream]) == whole
        assert "Paris" in whole
        assert [w["handoffs"]["completed"] for w in (await gateway.idle()).values()] == [1, 1]

        status = await asyncio.to_thread(run, "status", f"{gateway.url}/v1")
        assert status.returncode == 0
        assert re.search(r"decode-0 +decode +serving +0 +0 +0 +0% +1", status.stdout)

        os.killpg(command.process.pid, signal.SIGINT)
        assert await command.exit_status() == 0
        assert not any(map(is_running, workers))
        assert "Traceback" not in command.output


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("num_children", [1, 3], ids=["importing", "forked"])
async def test_a_signal_while_loading_leaves_no_process(tiny_model, signum, num_children):
    with Command("serve", tiny_model, "--device", "cpu") as command:

        async def have_started():
            return len(children := command.process.children()) >= num_children and children

        workers = await eventually(have_started)
        command.process.send_signal(signum)
        await command.exit_status()
        await all_end(workers)
        assert "Traceback" not in command.output


async def test_workers_die_with_a_killed_launcher_even_when_frozen(tiny_model, tmp_path):
    file = tmp_path / "baton.yaml"
    file.write_text(f"model: {tiny_model}\nmax_num_seqs: 2\nprefill:\n  num_kv_blocks: 9\n")
    async with serve("--config", file) as (command, gateway):
        state = await gateway.workers()
        assert state["prefill-0"]["blocks"]["total"] == 9 != state["decode-0"]["blocks"]["total"]
        workers = command.process.children()
        for worker in workers:
            worker.suspend()
        command.process.kill()
        await all_end(workers)


async def test_sigterm_lets_streams_finish_and_refuses_new_ones(tiny_model):
    async with forked.serve(tiny_model, "--num-prefill", 0) as (command, gateway):
        workers = command.process.children()
        stream = await gateway.stream(completion([5], 4000)).started()
        command.process.terminate()

        async def is_draining():
            return not await gateway.is_healthy()

        await eventually(is_draining)
        assert (await gateway.call("POST", "/v1/completions", completion([5])))[0] == 503
        assert len((await stream.finished()).token_ids) == 4000
        assert await command.exit_status() == 0
        assert not any(map(is_running, workers))


async def test_separate_commands_make_a_cluster_that_outlives_its_workers(tiny_model):
    secret = ["--cluster-secret", "secret", "--device", "cpu", "--threads", 1]
    slow = ["--max-num-batched-tokens", 1]
    with (
        Command("worker", tiny_model, "--role", "prefill", *slow, *secret) as prefill,
        forked.Command("worker", tiny_model, "--role", "decode", *secret) as decode,
    ):
        urls = ["--prefill", await prefill.url(), "--decode", await decode.url()]
        with Command("gateway", tiny_model, *urls, *secret[:2]) as command:
            async with Client(await command.url()) as gateway:
                await gateway.until(lambda workers: len(workers) == 2)
                stream = gateway.stream(completion(token_prompt(8000)))
                await gateway.until(lambda ws: any(w["steps"] > 50 for w in ws.values()))
                prefill.process.terminate()  # mid-transfer
                assert await prefill.exit_status() == 0
                assert (await stream.finished()).ending == "length"
                await decode.says("failed: It is draining")

                decode.process.kill()
                status = await asyncio.to_thread(run, "status", gateway.url)
                assert (status.returncode, status.stdout.count("down")) == (1, 2)
                assert (await gateway.call("POST", "/v1/completions", completion([5])))[0] == 503

                port = urlsplit(urls[3]).port
                with forked.Command("worker", tiny_model, "--role", "decode", *secret, port=port):
                    await eventually(gateway.is_healthy)
                    again = await gateway.generate(token_prompt(8000))
                    assert again["token_ids"] == stream.token_ids


def assert_one_line(result, pattern):
    lines = [line for line in result.stderr.splitlines() if not re.match(r"\d{4}-\d\d-", line)]
    assert len(lines) == 1, result.stderr
    assert re.search(pattern, lines[0]), result.stderr
    assert result.returncode != 0


@pytest.mark.parametrize("command", [["serve"], ["worker", "--role", "decode"], ["gateway"]])
def test_a_busy_port_is_one_clear_line(tiny_model, command):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert_one_line(run(*command, tiny_model, "--port", port), f"Port {port} .* already in use")


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (["serve", "./no-such-folder", "--port", 0], "Unknown model './no-such-folder'"),
        (["serve", "not/cached", "--port", 0], "Cannot get model 'not/cached'"),
        (["serve"], "Name a model"),
        (["serve", "m", "--block-size", "big"], "Bad value 'big' for --block-size"),
        (["serve", "m", "--max-num-seq", 1], "Unknown option.*--max-num-seqs"),
        (["serve", "--config", "missing.yaml"], "Cannot read missing.yaml"),
        (["worker", "m"], "--role"),
        (["gateway", "m", "--decode", "host:port"], "is not an address"),
    ],
)
def test_bad_input_is_one_clear_line(arguments, pattern):
    assert_one_line(run(*arguments, env=os.environ | {"HF_HUB_OFFLINE": "1"}), pattern)


def test_status_of_a_server_that_is_down_is_one_clear_line():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert_one_line(run("status", f"127.0.0.1:{closed.getsockname()[1]}"), "Cannot reach")


def test_too_little_memory_is_one_clear_line(tiny_model):
    memory = 2 * psutil.virtual_memory().total
    result = run("serve", tiny_model, "--port", 0, "--device", "cpu", "--kv-cache-memory", memory)
    assert_one_line(result, "Too little memory")


def test_an_unsupported_model_is_one_clear_line(tiny_model, tmp_path):
    file = shutil.copytree(tiny_model, tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"kv_lora_rank": 8}))
    assert_one_line(run("serve", file.parent, "--port", 0), "latent attention")


def test_deterministic_refuses_a_model_on_a_gpu_before_it_needs_the_weights(tmp_path):
    (write_checkpoint(tmp_path, "lfm2") / "model.safetensors").unlink()
    result = forked.run("serve", tmp_path, "--port", 0, "--device", "cuda:0", "--deterministic")
    assert_one_line(result, "--deterministic does not support a model with recurrent layers")
