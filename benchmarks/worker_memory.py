"""Checks that a worker takes little more memory than its GGUF file and its KV pool.

    python -m benchmarks.worker_memory FILE [FILE ...]

The peak resident size, loading included, must stay under 1.15 times the file, plus the pool, plus
500 MB. Each file is served twice: with an empty weight cache, and then from that cache. Exits
with 1 on a miss. It reads /proc, so it needs Linux.
"""

import argparse
import asyncio
import re
import sys
import tempfile
from pathlib import Path

from tests.client import token_prompt
from tests.commands import serve

POOL_BYTES = 256_000_000


def read_peak_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s+(\d+) kB", status)[0]) * 1024


async def measure_peak(file: Path, cache: str) -> int:
    flags = ("--num-prefill", 0, "--kv-cache-memory", POOL_BYTES, "--weight-cache-dir", cache)
    async with serve(file, *flags) as (_, client):
        # With SmolLM2-1.7B, these prompts overfill the pool, so all of its pages are touched.
        for seed in range(3):
            await client.generate(token_prompt(512, seed), 16)
        (worker,) = (await client.idle()).values()
        return read_peak_bytes(worker["pid"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    has_missed = False
    for file in parser.parse_args().files:
        size = file.stat().st_size
        bound = 1.15 * size + POOL_BYTES + 500e6
        with tempfile.TemporaryDirectory() as cache:
            first, second = (asyncio.run(measure_peak(file, cache)) for _ in range(2))
        print(
            f"{file.name} ({size / 1e6:.0f} MB): {first / 1e6:.0f} MB at the first start and "
            f"{second / 1e6:.0f} MB at the second, against a bound of {bound / 1e6:.0f} MB"
        )
        has_missed |= max(first, second) >= bound
    sys.exit(has_missed)


if __name__ == "__main__":
    main()
