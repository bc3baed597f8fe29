"""How fast a handoff moves KV that prefill has cached, as a share of a bare socket's rate.

    python -m benchmarks.handoff_rate [--model MODEL] [--runs 3] [FLAG ...]

The flags go to `baton serve`, such as `--kv-transport nixl`. The KV is 256 MiB, in as few prompts
as the model's context allows. Run it on a quiet machine.
"""

import argparse
import asyncio
import math
import multiprocessing
import socket
import time
from statistics import median

from tests.client import Client, completion, token_prompt
from tests.commands import serve
from tests.tiny import REAL_MODEL

NUM_BYTES = 256 << 20


def _send(address: tuple[str, int]) -> None:
    data = b"\1" * NUM_BYTES
    with socket.create_connection(address) as sock:
        while sock.recv(1):
            sock.sendall(data)


def time_bare_socket() -> float:
    """The seconds from one process's memory to another's, once both have touched theirs."""
    buffer = bytearray(NUM_BYTES)
    with socket.create_server(("127.0.0.1", 0)) as server:
        sender = multiprocessing.get_context("fork").Process(
            target=_send, args=[server.getsockname()]
        )
        sender.start()
        with server.accept()[0] as sock:
            for _ in range(2):
                began = time.perf_counter()
                sock.sendall(b"?")
                assert sock.recv_into(buffer, NUM_BYTES, socket.MSG_WAITALL) == NUM_BYTES
                elapsed_s = time.perf_counter() - began
    sender.join()
    return elapsed_s


async def time_handoffs(gateway: Client, decode: Client, prompts: list[list[int]]) -> float:
    """The seconds that decode spends on these prompts, from its fetch to the last confirmation."""
    await decode.post("/flush_cache")
    total_s = 0.0
    for prompt in prompts:
        reply = await gateway.post("/v1/completions", completion(prompt, max_tokens=1))
        _, found = await gateway.call("GET", f"/requests/{reply['id']}")
        (timeline,) = (timeline for timeline in found["timelines"] if not timeline["is_handoff"])
        (span,) = (span for span in timeline["spans"] if span["phase"] == "receiving")
        total_s += span["end_s"] - span["start_s"]
    return total_s


async def measure(model: str, num_runs: int, flags: list[str]) -> None:
    async with serve(model, *flags) as (_, gateway):
        worker = (await gateway.workers())["decode-0"]
        num_tokens = NUM_BYTES // worker["kv_bytes_per_token"]
        count = math.ceil(num_tokens / (worker["limits"]["max_model_len"] - 2))
        prompts = [token_prompt(num_tokens // count + 1, seed) for seed in range(count)]
        async with Client(worker["url"]) as decode:
            await time_handoffs(gateway, decode, prompts)  # Prefill computes them.
            shares = []
            for _ in range(num_runs):
                bare_s, handoff_s = (
                    time_bare_socket(),
                    await time_handoffs(gateway, decode, prompts),
                )
                shares.append(bare_s / handoff_s)
                rates = (NUM_BYTES / seconds / 1e9 for seconds in (handoff_s, bare_s))
                print("handoff {:.2f} GB/s, bare socket {:.2f} GB/s".format(*rates))
        handoffs = (await gateway.workers())["decode-0"]["handoffs"]
        assert (handoffs["completed"], handoffs["failed"]) == ((num_runs + 1) * count, 0)
    print(f"median share, in {count} handoffs: {median(shares):.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--runs", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    asyncio.run(measure(arguments.model, arguments.runs, flags))


if __name__ == "__main__":
    main()
