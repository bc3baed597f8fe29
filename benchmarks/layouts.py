"""Compares the default layout with `--num-prefill 0` and llama.cpp, on the built-in workloads.

    python -m benchmarks.layouts RESULT_DIR [--llama-server PATH --gguf FILE] [--runs 3]

All servers stay up and get each workload in turn, so that a drift in the machine's speed hits them
alike. The runs are saved in RESULT_DIR, for `baton bench --compare`. Run it on a quiet machine.
"""

import argparse
import asyncio
import socket
import subprocess
from contextlib import AsyncExitStack, suppress
from itertools import product
from pathlib import Path

import aiohttp

from baton.bench.workloads import ALL, BUILT_IN
from baton.host import count_cores
from baton.system import die_with_parent
from tests.client import Client, eventually
from tests.commands import BATON, serve
from tests.tiny import REAL_MODEL

_SHORT_STEPS = ("-b", "128", "-ub", "128")  # They give llama.cpp its shortest gaps beside prompts.


async def start_llama(stack: AsyncExitStack, program: Path, gguf: Path, *flags: str) -> str:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    sizes = f"--host 127.0.0.1 --port {port} -t {count_cores()} -np 16 -c 32768".split()
    command = [program, "-m", gguf, *sizes, *flags]
    process = await asyncio.create_subprocess_exec(
        *command, stderr=subprocess.DEVNULL, preexec_fn=die_with_parent
    )
    stack.push_async_callback(process.wait)
    stack.callback(process.terminate)
    client = await stack.enter_async_context(Client(f"http://127.0.0.1:{port}"))

    async def is_up() -> bool:
        assert process.returncode is None, f"{program} has exited"
        with suppress(aiohttp.ClientError):
            return await client.is_healthy()
        return False

    await eventually(is_up)
    return client.url


def bench(*arguments: str) -> None:
    subprocess.run([*BATON, "bench", *arguments], check=True)


async def compare(arguments: argparse.Namespace) -> None:
    async with AsyncExitStack() as stack:
        urls, for_interference = {}, {}
        layouts = {} if arguments.unsplit_only else {"Baton": ()}
        for label, flags in (layouts | {"Baton, no split": ("--num-prefill", 0)}).items():
            _, client = await stack.enter_async_context(serve(arguments.model, *flags))
            urls[label] = client.url
        if arguments.llama_server:
            llama = stack, arguments.llama_server, arguments.gguf
            urls["llama.cpp"] = await start_llama(*llama)
            if "interference" in arguments.workloads:
                for_interference["llama.cpp"] = await start_llama(*llama, *_SHORT_STEPS)
        urls |= dict(arguments.also)
        for _, workload in product(range(arguments.runs), arguments.workloads):
            servers = urls | for_interference if workload == "interference" else urls
            for label, url in servers.items():
                saving = ["--label", label, "--result-dir", arguments.result_dir]
                await asyncio.to_thread(bench, url, "--workload", workload, *saving)
    bench("--compare", arguments.result_dir)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result_dir")
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--gguf", type=Path, help="the same model, for llama.cpp")
    parser.add_argument(
        "--also",
        nargs=2,
        action="append",
        default=[],
        metavar=("LABEL", "URL"),
        help="a server that is already running",
    )
    parser.add_argument("--unsplit-only", action="store_true", help="leave the default layout out")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=BUILT_IN, default=list(ALL))
    arguments = parser.parse_args()
    if bool(arguments.llama_server) != bool(arguments.gguf):
        parser.error("--llama-server and --gguf go together")
    asyncio.run(compare(arguments))


if __name__ == "__main__":
    main()
