"""One switch by `baton serve --auto-balance`, on real processes."""

import asyncio

from tests.client import completion, token_prompt
from tests.forked import serve

# With four tokens in a step, these prompts queue on the one prefill worker.
BODIES = [completion(token_prompt(600, seed), 4) for seed in range(8)]
FLAGS = ["--device", "cpu", "--threads", 1, "--check-invariants", "--peer-timeout", 4]
FLAGS += ["--num-prefill", 1, "--num-decode", 2, "--max-num-batched-tokens", 4]


async def test_a_queue_of_prompts_turns_a_decode_worker_into_a_prefill_worker(tiny_model):
    async with serve(tiny_model, *FLAGS, "--auto-balance") as (command, gateway):

        async def ask(body):
            return (await gateway.post("/v1/completions", body))["choices"][0]["token_ids"]

        async def ask_all():
            await gateway.post("/flush_cache")
            return await asyncio.gather(*map(ask, BODIES))

        async def ask_until_the_switch():
            while "Auto-balance" not in command.output:
                assert await ask_all() == expected

        expected = [await ask(body) for body in BODIES]
        await asyncio.wait_for(ask_until_the_switch(), 120)
        assert await ask_all() == expected

        workers = await gateway.idle()
        assert {id: worker["role"] for id, worker in workers.items()} == {
            "prefill-0": "prefill",
            "decode-0": "decode",
            "decode-1": "prefill",
        }
        assert command.output.count("Auto-balance makes") == 1
