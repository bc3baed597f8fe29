"""A rank that dies, freezes or raises ends its group, and the streams go on."""

import os
import signal

import psutil
import pytest

from tests.client import completion, eventually, token_prompt
from tests.commands import is_running
from tests.forked import serve

ALONE = ("--num-prefill", 0, "--threads", 1, "--kv-cache-memory", "16MiB")
DEADLINES = ("--step-timeout", 3, "--peer-timeout", 3)


@pytest.mark.parametrize("flag", ["--tensor-parallel-size", "--pipeline-parallel-size"])
async def test_a_stream_outlives_each_rank(tiny_model, flag):
    async with serve(tiny_model, *ALONE, *DEADLINES, flag, 2) as (command, client):
        body = completion(token_prompt(50), 400)
        expected = (await client.post("/v1/completions", body))["choices"][0]["token_ids"]
        for rank, signum, words in [
            (1, signal.SIGKILL, r"The rank 1 \(.*\) was ended by signal 9"),
            (1, signal.SIGSTOP, r"The rank 1 \(.*\) is (silent|stuck)"),
            (0, signal.SIGKILL, "decode-0 was ended by signal 9"),
            (0, signal.SIGSTOP, "decode-0 was killed because it did not respond"),
        ]:
            leader = psutil.Process((await client.idle())["decode-0"]["pid"])
            ranks = [leader, *leader.children()]
            stream = client.stream(body)
            await stream.started()
            await client.post("/pause_generation", {"mode": "in_place"})
            assert len(stream.token_ids) < len(expected)
            os.kill(ranks[rank].pid, signum)
            await client.post("/continue_generation")
            await command.says(words)
            await stream.finished()
            assert stream.token_ids == expected

            async def have_ended(ranks=ranks):
                return not any(map(is_running, ranks))

            await eventually(have_ended)
        await client.idle()
        assert "Traceback" not in command.output
