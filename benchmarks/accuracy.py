"""Perplexity and GSM8K accuracy of one model, through `baton serve`.

    python -m benchmarks.accuracy MODEL [--text FILE] [--chunks 16] [--questions FILE] [FLAG ...]

The flags go to `baton serve`. Perplexity is measured as `llama-perplexity -c 512` does it: the text
is cut into chunks of 512 tokens, and the second half of each is scored. The questions are GSM8K's,
with a "question" and an "answer" on each line. They are asked in the chat template, without
examples, and the last number of a greedy reply counts as its answer.
"""

import argparse
import asyncio
import json
import math
import re
from pathlib import Path
from statistics import fmean

from tests.client import Client
from tests.commands import serve

CHUNK = 512


async def perplexity(client: Client, text: str, num_chunks: int) -> float:
    text = text[: num_chunks * CHUNK * 6]  # A token rarely has more characters than this.
    tokens = (await client.post("/tokenize", {"prompt": text}))["tokens"]
    assert len(tokens) >= num_chunks * CHUNK, f"The text has only {len(tokens)} tokens."
    logprobs = []
    for start in range(0, num_chunks * CHUNK, CHUNK):
        choice = await client.generate(tokens[start : start + CHUNK], 1, echo=True, logprobs=0)
        logprobs += choice["logprobs"]["token_logprobs"][CHUNK // 2 + 1 : CHUNK]
    return math.exp(-fmean(logprobs))


async def is_solved(client: Client, problem: dict[str, str]) -> bool:
    messages = [{"role": "user", "content": problem["question"]}]
    body = {"messages": messages, "temperature": 0, "max_tokens": 320}
    reply = await client.post("/v1/chat/completions", body)
    return last_number(reply["choices"][0]["message"]["content"]) == last_number(problem["answer"])


def last_number(text: str) -> float | None:
    numbers = re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))
    return float(numbers[-1]) if numbers else None


async def measure(arguments: argparse.Namespace, flags: list[str]) -> None:
    async with serve(arguments.model, "--num-prefill", 0, *flags) as (_, client):
        if arguments.text:
            value = await perplexity(client, arguments.text.read_text(), arguments.chunks)
            print(f"Perplexity: {value:.4f}", flush=True)
        if arguments.questions:
            problems = map(json.loads, arguments.questions.read_text().splitlines())
            solved = await asyncio.gather(*(is_solved(client, problem) for problem in problems))
            print(f"GSM8K: {sum(solved)} of {len(solved)} ({fmean(solved):.1%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--questions", type=Path)
    asyncio.run(measure(*parser.parse_known_args()))


if __name__ == "__main__":
    main()
