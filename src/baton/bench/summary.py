"""A run's figures: throughput, latency percentiles and goodput."""

import math
import re
from collections import Counter
from itertools import pairwise
from statistics import fmean

from msgspec import Struct

from baton.bench.results import Run, Sample
from baton.errors import SetupError

LATENCIES = {
    "ttft": "First token",
    "itl": "Between tokens",
    "tpot": "Per output token",
    "e2el": "Whole request",
}


class Spread(Struct):
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class Summary(Struct, kw_only=True):
    completed: int
    failed: int
    failures: dict[str, int]
    input_tokens: int
    cached_tokens: int | None
    output_tokens: int
    tokens_per_chunk: float | None
    request_throughput: float
    output_throughput: float
    total_token_throughput: float
    latency_ms: dict[str, Spread | None]
    request_goodput: float | None
    attainment: float | None  # the share of measured requests that met every target


def parse_targets(words: list[str]) -> dict[str, float]:
    targets = {}
    for word in " ".join(words).lower().replace(",", " ").split():
        found = re.fullmatch(r"(\w+)[:=](\d{1,12}(?:\.\d*)?)(?:ms)?", word)
        if not found or found[1] not in LATENCIES:
            names = ", ".join(LATENCIES)
            raise SetupError(
                f"--goodput {word}: write NAME:MILLISECONDS, like ttft:500. The names are {names}."
            )
        targets[found[1]] = float(found[2])
    return targets


def describe_targets(targets_ms: dict[str, float]) -> str:
    return ", ".join(f"{name} <= {ms:,.10g} ms" for name, ms in targets_ms.items())


def latencies_ms(sample: Sample, name: str) -> list[float]:
    """Inter-token latency is the time between chunks, however many tokens each chunk brings."""
    times = sample.chunks_ms
    if not times:
        return []
    if name == "itl":
        return [later - earlier for earlier, later in pairwise(times)]
    if name == "tpot":
        num_later = sample.output_tokens - 1
        return [(times[-1] - times[0]) / num_later] if num_later > 0 else []
    return [times[0] if name == "ttft" else times[-1]]


def sorted_latencies_ms(run: Run, name: str) -> list[float]:
    samples = (sample for sample in run.requests if sample.is_measured and not sample.error)
    return sorted(value for sample in samples for value in latencies_ms(sample, name))


def percentile(ordered: list[float], percent: int) -> float:
    """The nearest-rank percentile.

    Interpolation would make a rare stall look shorter than it was.
    """
    return ordered[min(len(ordered) - 1, len(ordered) * percent // 100)]


def summarize(run: Run) -> Summary:
    done = [sample for sample in run.requests if not sample.error]
    measured = [sample for sample in run.requests if sample.is_measured]
    num_good = sum(is_good(sample, run.targets_ms) for sample in measured)
    num_input = sum(sample.prompt_tokens or 0 for sample in done)
    num_output = sum(sample.output_tokens for sample in done)
    num_chunks = sum(len(sample.chunks_ms) for sample in done)
    cached = [sample.cached_tokens for sample in done if sample.cached_tokens is not None]
    return Summary(
        completed=len(done),
        failed=len(run.requests) - len(done),
        failures=dict(Counter(s.error for s in run.requests if s.error).most_common()),
        input_tokens=num_input,
        cached_tokens=sum(cached) if cached else None,
        output_tokens=num_output,
        tokens_per_chunk=num_output / num_chunks if num_chunks else None,
        request_throughput=len(done) / run.duration_s,
        output_throughput=num_output / run.duration_s,
        total_token_throughput=(num_input + num_output) / run.duration_s,
        latency_ms={name: _spread(sorted_latencies_ms(run, name)) for name in LATENCIES},
        request_goodput=num_good / run.duration_s if run.targets_ms else None,
        attainment=num_good / len(measured) if run.targets_ms and measured else None,
    )


def is_good(sample: Sample, targets_ms: dict[str, float]) -> bool:
    return not sample.error and all(
        max(latencies_ms(sample, name), default=-math.inf) <= target
        for name, target in targets_ms.items()
    )


def _spread(ordered: list[float]) -> Spread | None:
    if not ordered:
        return None
    p50, p90, p99 = (percentile(ordered, percent) for percent in (50, 90, 99))
    return Spread(*(round(value, 3) for value in (fmean(ordered), p50, p90, p99, ordered[-1])))
