"""What a handoff costs, what offload and speculation gain, and how much memory a server takes.

    python -m benchmarks.features [handoff] [offload] [memory] [ngram] [draft] [--questions FILE]

Two servers that differ in one setting get the same requests in turn, from one client. Run it on a
quiet machine. FILE has a JSON object with a "question" on each line, as GSM8K does.
"""

import argparse
import asyncio
import json
import time
from pathlib import Path
from statistics import median

from baton.model.checkpoint import Checkpoint
from tests.client import Client, completion, token_prompt
from tests.commands import serve
from tests.tiny import REAL_MODEL

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGEST_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
ALONE = ("--num-prefill", 0)
NUM_RUNS, NUM_QUESTIONS, POOL_BYTES = 3, 8, 256_000_000

Tasks = dict[str, list[str]]


async def timed(client: Client, path: str, body: dict) -> tuple[float, dict]:
    began = time.perf_counter()
    reply = await client.post(path, body)
    return time.perf_counter() - began, reply


async def handoff(_: Tasks) -> None:
    async with (
        serve(REAL_MODEL, *ALONE) as (_, local),
        serve(REAL_MODEL) as (_, split),
    ):
        seconds: dict[Client, list[float]] = {local: [], split: []}
        for seed in range(10):
            for client, times in seconds.items():
                body = completion(token_prompt(1024, seed), max_tokens=1)
                times.append((await timed(client, "/v1/completions", body))[0])
        assert (await split.workers())["decode-0"]["handoffs"]["completed"] == 10
    here, there = (median(times[1:]) for times in seconds.values())
    print(f"first token: {here:.3f} s local, {there:.3f} s handed off, {there / here - 1:+.1%}")


async def offload(tasks: Tasks) -> None:
    """The pool holds one prompt, so each pushes the one before it into host memory."""
    flags = ("--num-kv-blocks", 70, "--kv-offload-memory", "512MiB")
    async with serve(REAL_MODEL, *ALONE, *flags) as (_, client):
        bodies = [completion(token_prompt(1025, seed), max_tokens=1) for seed in range(5)]
        medians = []
        for num_cached in (0, 1024):
            answers = [await timed(client, "/v1/completions", body) for body in bodies]
            for _, reply in answers:
                assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == num_cached
            medians.append(median(seconds for seconds, _ in answers))
    computed, restored = medians
    gain = computed / restored
    print(f"first token: {computed:.3f} s computed, {restored:.3f} s restored, {gain:.1f}x")


def _weight_bytes(model: str) -> int:
    return sum(file.stat().st_size for file in Checkpoint.find(model).weight_files())


async def memory(_: Tasks) -> None:
    """Proportional set sizes count each page once, however many processes map it."""
    weights = _weight_bytes(LARGEST_MODEL)
    async with serve(LARGEST_MODEL, "--kv-cache-memory", POOL_BYTES) as (command, client):
        # These come to more tokens than a pool has, so that all of its pages are touched.
        for seed in range(3):
            await client.generate(token_prompt(512, seed), 16)
        processes = [command.process, *command.process.children(recursive=True)]
        total = sum(process.memory_full_info().pss for process in processes)
    rest = total - weights - 2 * POOL_BYTES
    print(
        f"{len(processes)} processes: {total / 1e6:.0f} MB = {weights / 1e6:.0f} weights + "
        f"2 x {POOL_BYTES / 1e6:.0f} pool + {rest / 1e6:.0f}"
    )


async def speculate(model: str, flags: tuple, tasks: Tasks) -> None:
    async with serve(model, *ALONE) as (_, plain), serve(model, *ALONE, *flags) as (_, drafting):
        for name, prompts in tasks.items():
            runs = [await _in_turn([plain, drafting], prompts) for _ in range(NUM_RUNS)]
            before, after = map(median, zip(*runs, strict=True))
            print(f"{name}: {before:.1f} tok/s, {after:.1f} with drafts, {after / before:.2f}x")


async def _in_turn(clients: list[Client], prompts: list[str]) -> list[float]:
    """Each server's output tokens a second, prefill included."""
    seconds, num_tokens = dict.fromkeys(clients, 0.0), 0
    for prompt in prompts:
        messages = [{"role": "user", "content": prompt}]
        body = {"messages": messages, "temperature": 0, "max_tokens": 192}
        answers = set()
        for client in clients:
            await client.post("/flush_cache")
            elapsed_s, reply = await timed(client, "/v1/chat/completions", body)
            seconds[client] += elapsed_s
            answers.add(reply["choices"][0]["message"]["content"])
        assert len(answers) == 1, answers
        num_tokens += reply["usage"]["completion_tokens"]
    return [num_tokens / total for total in seconds.values()]


async def ngram(tasks: Tasks) -> None:
    await speculate(REAL_MODEL, ("--speculative-tokens", 8), tasks)


async def draft(tasks: Tasks) -> None:
    await speculate(LARGER_MODEL, ("--speculative-model", REAL_MODEL), tasks)


def read_tasks(questions: Path | None) -> Tasks:
    licence = (Path(__file__).parents[1] / "LICENSE").read_text()
    paragraphs = [" ".join(paragraph.split()) for paragraph in licence.split("\n\n")]
    texts = [text for text in paragraphs if 450 < len(text) < 800][:4]
    tasks = {"copying": [f"Repeat this text exactly, word for word:\n\n{text}" for text in texts]}
    if questions:
        lines = questions.read_text().splitlines()[:NUM_QUESTIONS]
        tasks["questions"] = [json.loads(line)["question"] for line in lines]
    return tasks


def main() -> None:
    parts = {part.__name__: part for part in (handoff, offload, memory, ngram, draft)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default, all")
    parser.add_argument("--questions", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"{min(unknown)} is not one of {', '.join(parts)}")
    tasks = read_tasks(arguments.questions)
    for name in arguments.parts or parts:
        print(f"== {name}", flush=True)
        asyncio.run(parts[name](tasks))


if __name__ == "__main__":
    main()
