"""A member that dies or freezes ends its group, the group restarts, and the streams go on."""

import asyncio
import os
import signal

import pytest

from tests.client import Client, completion, token_prompt
from tests.forked import Command, run, serve
from tests.tiny import write_checkpoint

SMALL = ("--device", "cpu", "--threads", 1, "--kv-cache-memory", "16MiB")
GROUP = ("--data-parallel-size", 2, "--enable-expert-parallel")
DEADLINES = ("--step-timeout", 3, "--peer-timeout", 3)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("mixture"), "mixtral")


async def test_streams_on_one_member_outlive_each_member(mixture):
    async with serve(mixture, "--num-prefill", 0, *SMALL, *GROUP, *DEADLINES) as (command, client):
        body = completion(token_prompt(600), 400)
        expected = (await client.post("/v1/completions", body))["choices"][0]["token_ids"]
        for signum in (signal.SIGKILL, signal.SIGSTOP):
            for is_busy in (True, False):
                before, said = await client.idle(), len(command.output)
                stream = await client.stream(body).started()
                workers = await client.workers()
                (id,) = (id for id, w in workers.items() if bool(w["seats"]["held"]) == is_busy)
                os.kill(workers[id]["pid"], signum)
                assert len(stream.token_ids) < len(expected)
                await stream.finished()
                assert stream.token_ids == expected
                assert f"Its group has lost {id}" in command.output[said:]
                after = await client.idle()
                assert all(after[id]["pid"] != before[id]["pid"] for id in after)
        assert "Traceback" not in command.output


async def test_data_parallel_workers_without_expert_parallelism_are_ordinary_workers(tiny_model):
    async with serve(tiny_model, *SMALL, "--set", "decode.data_parallel_size=2") as (_, client):
        groups = {id: worker["group"] for id, worker in (await client.idle()).items()}
        assert groups == {"prefill-0": None, "decode-0": None, "decode-1": None}


async def test_members_that_are_started_by_hand_form_a_group_and_stop_together(
    mixture, unused_tcp_port_factory
):
    ports = [unused_tcp_port_factory() for _ in range(2)]
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    flags = ["worker", mixture, "--role", "decode", *SMALL, *GROUP, "--cluster-secret", "secret"]
    flags += [f"--data-parallel-url={url}" for url in urls]
    with Command(*flags, "--data-parallel-rank", 1, port=ports[1]) as second:
        async with Client(await second.url()) as client:
            assert not await client.is_healthy()
            with Command(*flags, port=ports[0]) as first:
                await client.until(lambda ws: {w["status"] for w in ws.values()} == {"serving"})
                stream = await client.stream(completion([5, 6, 7], 500)).started()
                first.process.terminate()
                assert (await stream.finished()).ending == "length"
                assert await asyncio.gather(first.exit_status(), second.exit_status()) == [0, 0]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-dp", 2], "only with --enable-expert-parallel"),
        (GROUP, "needs a --data-parallel-url for each of the 2 members"),
    ],
)
def test_a_worker_says_what_its_group_lacks(mixture, flags, words):
    result = run("worker", mixture, "--role", "decode", *flags)
    assert result.returncode == 1 and words in result.stderr
