"""Compares `baton plan` with real runs. Each round measures one server and predicts three loads."""

import argparse
import asyncio
from pathlib import Path
from statistics import median

from baton.bench.client import connect
from baton.bench.load import Load
from baton.bench.options import BenchOptions
from baton.bench.results import Run
from baton.bench.summary import Summary, summarize
from baton.bench.workloads import Workload, build_workloads
from baton.plan.measure import measure
from baton.plan.trial import Question, Split, try_split
from tests.commands import Command
from tests.tiny import REAL_MODEL

_FIGURES = ("output_throughput", "ttft", "itl", "e2el")


def list_cases(trace: Path) -> list[tuple[str, Split, BenchOptions]]:
    lengths = {"random_input_len": 256, "random_output_len": 64, "random_range_ratio": 0.5}
    return [
        ("Poisson", Split(1, 1), BenchOptions(request_rate=0.6, num_prompts=32, **lengths)),
        (
            "trace",
            Split(1, 1),
            BenchOptions(dataset_path=trace, num_prompts=60, length_scale=0.03, time_scale=3),
        ),
        ("8 clients", Split(0, 2), BenchOptions(max_concurrency=8, num_prompts=48, **lengths)),
    ]


def start(split: Split) -> Command:
    counts = ("--num-prefill", split.num_prefill, "--num-decode", split.num_decode)
    return Command("serve", REAL_MODEL, *counts)


async def run_really(url: str, workload: Workload) -> Summary:
    async with connect(f"{url}/v1", None, 600) as client:
        load = Load(client, {"temperature": 0}, 30000, workload.name)
        await load.play(workload)
    names = dict.fromkeys(("label", "workload", "url", "model", "date"), "")
    return summarize(Run(**names, duration_s=load.elapsed_s, requests=load.samples))


def figures(summary: Summary) -> list[float]:
    assert not summary.failed, summary.failures
    return [summary.output_throughput, *(summary.latency_ms[name].p50 for name in _FIGURES[1:])]


async def main(trace: Path, num_rounds: int) -> None:
    ratios: dict[str, list[list[float]]] = {}
    for _ in range(num_rounds):
        profile = None
        for name, split, options in list_cases(trace):
            (workload,) = build_workloads(options)
            with start(split) as server:
                url = await server.url()
                profile = profile or await measure(f"{url}/v1", None)
                real = figures(await run_really(url, workload))
            planned = figures(try_split(Question(profile, name, workload.lanes[0], {}, 1e9), split))
            pairs = list(zip(planned, real, strict=True))
            ratios.setdefault(f"{split}, {name}", []).append([a / b for a, b in pairs])
            print(f"{split}, {name}:", ", ".join(f"{a:,.1f} for {b:,.1f}" for a, b in pairs))
    print(f"\nPlanned over real, the median and the range: {', '.join(_FIGURES)}")
    for name, rounds in ratios.items():
        columns = zip(*rounds, strict=True)
        print(
            f"{name}:", ", ".join(f"{median(c):.2f} ({min(c):.2f}-{max(c):.2f})" for c in columns)
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="Mooncake's conversation trace")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    asyncio.run(main(arguments.trace, arguments.rounds))
