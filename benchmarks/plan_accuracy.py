"""Compares `baton plan` with real runs. Each round measures one server and predicts three loads.

With --coverage it needs no server, and counts how often a plan's intervals hold the true figure.
"""

import argparse
import asyncio
from pathlib import Path
from statistics import fmean, median

from baton.bench.client import connect
from baton.bench.load import Load
from baton.bench.options import BenchOptions
from baton.bench.results import Run
from baton.bench.summary import Summary, summarize
from baton.bench.workloads import Workload, build_workloads
from baton.plan.estimate import Estimate, estimate
from baton.plan.intervals import Interval
from baton.plan.measure import measure
from baton.plan.profile import read_profile
from baton.plan.trial import Question, Split
from tests.commands import Command
from tests.tiny import REAL_MODEL

_FIGURES = ("output_throughput", "ttft", "itl", "e2el")
_PROFILE = Path(__file__).parents[1] / "tests/plan/profile-v1.json"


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
            planned = figures(estimate(Question(profile, name, workload.lanes[0], {}, 1e9), split))
            pairs = list(zip(planned, real, strict=True))
            ratios.setdefault(f"{split}, {name}", []).append([a / b for a, b in pairs])
            print(f"{split}, {name}:", ", ".join(f"{a:,.1f} for {b:,.1f}" for a, b in pairs))
    print(f"\nPlanned over real, the median and the range: {', '.join(_FIGURES)}")
    for name, rounds in ratios.items():
        columns = zip(*rounds, strict=True)
        print(
            f"{name}:", ", ".join(f"{median(c):.2f} ({min(c):.2f}-{max(c):.2f})" for c in columns)
        )


def list_intervals(result: Estimate) -> dict[str, tuple[float, Interval]]:
    intervals = result.intervals
    found = {
        name: (getattr(result, name), getattr(intervals, name))
        for name in ("attainment", "request_goodput", "output_throughput")
    }
    for name, p in (("ttft", "p50"), ("ttft", "p99"), ("e2el", "p50")):
        found[f"{name} {p}"] = getattr(result.latency_ms[name], p), intervals.latency_ms[name][p]
    return found


def count_coverage(num_seeds: int) -> None:
    """The true figure is taken to be the mean over all seeds. Prefill is full at 3.8 a second."""
    lengths = {"random_input_len": 256, "random_output_len": 16, "random_range_ratio": 0.5}
    for rate, ttft_ms in ((1.9, 700), (3.0, 1400), (3.4, 2800)):
        runs = []
        for seed in range(num_seeds):
            options = BenchOptions(request_rate=rate, num_prompts=500, seed=seed, **lengths)
            lane = build_workloads(options)[0].lanes[0]
            question = Question(read_profile(_PROFILE), "", lane, {"ttft": ttft_ms}, 1e9)
            runs.append(list_intervals(estimate(question, Split(1, 1))))
        print(f"{rate} requests a second:")
        for name in runs[0]:
            truth = fmean(run[name][0] for run in runs)
            hits = [i.low <= truth <= (i.high or truth) for _, i in (run[name] for run in runs)]
            print(f"  {name} is {truth:,.3f}, and {fmean(hits):.0%} of the intervals hold that")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("trace", type=Path, nargs="?", help="Mooncake's conversation trace")
    what.add_argument("--coverage", type=int, metavar="SEEDS")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.coverage:
        count_coverage(arguments.coverage)
    else:
        asyncio.run(main(arguments.trace, arguments.rounds))
