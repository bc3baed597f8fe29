"""The case that hung another server: unequal context limits, long prompts and many clients.

    python -m benchmarks.reported_case [mistral | deepseek_v4 | deepseek_v3] [--small]

Two prefill workers and one decode worker serve a tiny random model. 3% of the requests are too
long for prefill, though not for decode. With deepseek_v4, decode is two data-parallel workers that
share their experts, and deepseek_v3 drafts with MTP. Exits with 1 if a promise is broken.
"""

import argparse
import asyncio
import json
import re
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import psutil

from tests.client import Client, completion, token_prompt
from tests.commands import serve
from tests.drafters import write_mtp
from tests.tiny import write_checkpoint


@dataclass(frozen=True)
class Size:
    prefill_limit: int
    decode_limit: int
    prompt: int
    output: int
    clients: int
    requests: int


FULL = Size(9217, 1_048_576, prompt=8192, output=1024, clients=512, requests=1000)
SMALL = Size(577, 16_384, prompt=512, output=64, clients=48, requests=100)
TINY = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
TINY |= {"max_position_embeddings": FULL.decode_limit}
SPARE_SOCKETS = 8  # a listener, the links to peers and the event loop's own
# Rank 0 has a link to the other member, and gloo's listener and connection. Its store has a
# listener and three connections, two of which also have their other end in this process.
GROUP_SOCKETS = 9
FAMILIES = ("mistral", "deepseek_v4", "deepseek_v3")


def write_model(folder: Path, family: str) -> list[object]:
    """Returns the flags that go with it."""
    if family == "mistral":
        # The window keeps attention cheap. Every token's KV is computed all the same.
        write_checkpoint(folder, family, **TINY, num_hidden_layers=1, sliding_window=128)
        return ["--num-kv-blocks", FULL.decode_limit // 16]
    if family == "deepseek_v3":
        latent = {"kv_lora_rank": 8, "num_key_value_heads": 2, "first_k_dense_replace": 0}
        write_mtp(folder, family, **TINY | latent, num_hidden_layers=1)
        return ["--num-kv-blocks", FULL.decode_limit // 16, "--speculative-method", "mtp"]
    published = {"compress_rates": None, "sliding_window": 128}  # That makes blocks of 128 tokens.
    write_checkpoint(folder, family, **TINY, **published, index_topk=64, index_n_heads=4)
    group = ["--set", "decode.data_parallel_size=2", "--set", "decode.enable_expert_parallel=true"]
    return ["--num-kv-blocks", FULL.decode_limit // 128, *group]


@dataclass
class Figures:
    seconds: float = 0.0
    num_completed: int = 0
    num_handoffs: int = 0
    num_drafts: int = 0
    refusal_s: list[float] = field(default_factory=list)
    first_token_s: list[float] = field(default_factory=list)
    peak_sockets: dict[str, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    @property
    def num_refused(self) -> int:
        return len(self.refusal_s)


async def run(model: Path, family: str, size: Size) -> Figures:
    """`model` is an empty folder."""
    # The pool has room for all that run: a preempted request would be handed off a second time.
    flags = ["--num-prefill", 2, "--device", "cpu", *write_model(model, family)]
    flags += ["--queue-timeout", 3600]  # No timer may hide a request that is stuck.
    flags += ["--set", f"prefill.max_model_len={size.prefill_limit}"]
    flags += ["--set", f"decode.max_model_len={size.decode_limit}"]
    figures, indexes = Figures(), iter(range(size.requests))
    async with serve(model, *flags) as (command, gateway):
        pids = {id: worker["pid"] for id, worker in (await gateway.workers()).items()}
        counting = asyncio.create_task(
            count_sockets(pids | {"gateway": command.process.pid}, figures)
        )

        async def client() -> None:
            for index in indexes:
                await ask(gateway, size, index, figures)
                if index % 100 == 99:
                    seconds = time.monotonic() - began
                    print(f"{figures.num_completed} completed in {seconds:.0f} s", file=sys.stderr)

        began = time.monotonic()
        await asyncio.gather(*(client() for _ in range(size.clients)))
        figures.seconds = time.monotonic() - began
        counting.cancel()
        try:
            workers = await gateway.idle()
        except AssertionError:
            print(await gateway.call("GET", "/state?detail=1"), file=sys.stderr)
            raise
        waits = re.findall(r"outcome=invalid .* queue=([\d.]+)s", command.output)
    if len(waits) != figures.num_refused or any(map(float, waits)):
        figures.problems.append(f"{figures.num_refused} refusals waited in queues for {waits} s")
    decoders = [worker for worker in workers.values() if worker["role"] == "decode"]
    handoffs = [worker["handoffs"] for worker in decoders]
    figures.num_handoffs = sum(own["completed"] for own in handoffs)
    figures.num_drafts = sum(worker["drafts"]["run"] for worker in decoders)
    if any(own["failed"] for own in handoffs) or figures.num_handoffs != figures.num_completed:
        figures.problems.append(f"{figures.num_completed} completed, with handoffs {handoffs}")
    for name, peak in figures.peak_sockets.items():
        own = size.clients if name == "gateway" else GROUP_SOCKETS * bool(workers[name]["group"])
        if peak > SPARE_SOCKETS + own:
            figures.problems.append(f"{name} had {peak} sockets")
    return figures


async def ask(gateway: Client, size: Size, index: int, figures: Figures) -> None:
    is_too_long = index % 100 in (20, 55, 90)
    length = size.prefill_limit - size.output + 1 if is_too_long else size.prompt
    body = completion(token_prompt(length, index), size.output, stream=True)
    began, num_tokens, last = time.monotonic(), 0, b""
    async with gateway.http.post("/v1/completions", json=body) as response:
        waited_s = time.monotonic() - began
        async for line in response.content:
            if b'"choices"' in line or b'"error"' in line:
                choices, last = json.loads(line.removeprefix(b"data:")).get("choices", []), line
                num_tokens += sum(len(choice.get("token_ids") or ()) for choice in choices)
    if is_too_long and response.status == 400:
        figures.refusal_s.append(waited_s)
    elif not is_too_long and num_tokens == size.output and b'"length"' in last:
        figures.num_completed += 1
        figures.first_token_s.append(waited_s)
    else:
        figures.problems.append(f"request {index} ended with {response.status} {last!r}")


async def count_sockets(pids: dict[str, int], figures: Figures) -> None:
    while True:
        # One reading for all: the kernel's table is slow to read.
        counts = Counter(connection.pid for connection in psutil.net_connections("tcp"))
        for name, pid in pids.items():
            count = counts[pid]
            figures.peak_sockets[name] = max(count, figures.peak_sockets.get(name, 0))
        await asyncio.sleep(2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="the size that the tests run")
    parser.add_argument("family", nargs="?", choices=FAMILIES, default=FAMILIES[0])
    args = parser.parse_args()
    size = SMALL if args.small else FULL
    with tempfile.TemporaryDirectory() as folder:
        figures = asyncio.run(run(Path(folder), args.family, size))
    print(f"{size.requests} requests from {size.clients} clients in {figures.seconds:.0f} s")
    print(f"completed: {figures.num_completed}, through {figures.num_handoffs} handoffs")
    print(f"drafts run: {figures.num_drafts}")
    for name, times in (("a 400", figures.refusal_s), ("a first token", figures.first_token_s)):
        if times:
            print(f"{name} ({len(times)}): median {median(times):.3f} s, most {max(times):.3f} s")
    print(f"most sockets: {figures.peak_sockets}")
    print(*figures.problems or ["No failure, and nothing held."], sep="\n")
    sys.exit(bool(figures.problems))


if __name__ == "__main__":
    main()
