"""Checks a published checkpoint from end to end, through `baton serve`.

    python -m benchmarks.published_weights [--tokens 96] [MODEL [FLAGS OF SERVE]]

A chat goes through a handoff, and must give the greedy tokens of transformers in float32. Then the
same chat runs again while its decode worker is killed, and must give the same tokens and the same
logprobs, bit for bit. The machine needs memory for the model in float32. Exits with 1 on a miss.
"""

import argparse
import asyncio
import os
import signal
import sys

import psutil
import torch
import transformers

from tests.client import Client, Streamed, eventually
from tests.commands import serve

QUESTION = (
    "Our running club is organising a relay race for forty people of very different abilities, on "
    "a hilly course of twelve kilometres in a public park. We have three volunteers, one stopwatch "
    "and no budget. Explain step by step how to form fair teams, where to put the handover zones, "
    "and what should happen when somebody drops the baton."
)
MESSAGES = [{"role": "user", "content": QUESTION}]


def chat(gateway: Client, num_tokens: int, salt: str) -> Streamed:
    body = {"messages": MESSAGES, "max_tokens": num_tokens, "temperature": 0, "cache_salt": salt}
    return gateway.stream(
        body | {"logprobs": True, "return_token_ids": True}, "/v1/chat/completions"
    )


def logprobs_of(stream: Streamed) -> list[float]:
    parts = (choice["logprobs"]["content"] for choice in stream.choices if choice.get("logprobs"))
    return [entry["logprob"] for part in parts for entry in part]


async def chat_twice(
    model: str, num_tokens: int, flags: list[str]
) -> tuple[Streamed, Streamed, dict[str, bool]]:
    async with serve(model, *flags) as (_, gateway):
        calm = await chat(gateway, num_tokens, "calm").finished()
        workers = await gateway.idle()
        for id, worker in workers.items():
            print(f"{id} has {psutil.Process(worker['pid']).memory_info().rss >> 20} MiB resident.")
        decoders = [worker for worker in workers.values() if worker["role"] == "decode"]
        harmed = chat(gateway, num_tokens, "harmed")

        async def is_under_way() -> bool:
            return len(harmed.token_ids) >= len(calm.token_ids) // 3

        await eventually(is_under_way)
        (busy,) = (w for w in (await gateway.workers()).values() if w["seats"]["held"])
        os.kill(busy["pid"], signal.SIGKILL)
        await harmed.finished()
        # In a group, the stream may first move to a member that has not yet noticed the loss.
        resumes = (await gateway.state())["gateway"]["resumes"]
        checks = {
            "the prompt was handed off": sum(w["handoffs"]["completed"] for w in decoders) == 1,
            "the stream was resumed": 1 <= resumes <= len(decoders),
        }
        return calm, harmed, checks


def ask_transformers(model: str, num_tokens: int) -> tuple[list[int], list[float]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    output = oracle.generate(
        torch.tensor([prompt]),
        max_new_tokens=num_tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = output.sequences[0, len(prompt) :].tolist()
    rows = zip(output.logits, tokens, strict=True)
    return tokens, [logits[0].log_softmax(0)[token].item() for logits, token in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="for `baton serve`")
    args = parser.parse_args()
    calm, harmed, checks = asyncio.run(chat_twice(args.model, args.tokens, args.flags))
    print("".join(choice["delta"].get("content") or "" for choice in calm.choices), end="\n\n")
    tokens, logprobs = ask_transformers(args.model, args.tokens)
    checks["the tokens are transformers' greedy ones"] = calm.token_ids == tokens
    checks["the resumed stream has the same tokens"] = harmed.token_ids == calm.token_ids
    checks["and the same logprobs"] = logprobs_of(harmed) == logprobs_of(calm) != []
    for name, has_passed in checks.items():
        print("ok  " if has_passed else "MISS", name)
    errors = [abs(a - b) for a, b in zip(logprobs_of(calm), logprobs, strict=False)]
    print(f"The logprobs of {len(errors)} tokens are within {max(errors):.1e} of transformers'.")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
