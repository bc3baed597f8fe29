"""Prints one run in full, or several side by side."""

import re
from collections import Counter
from collections.abc import Iterator

from msgspec.structs import astuple
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from baton.bench.compare import group_runs
from baton.bench.results import Run
from baton.bench.summary import LATENCIES, Spread, Summary, describe_targets, summarize

_MAX_FAILURES = 5
_LATE_S = 0.1
_BUSY_SHARE = 0.5


def print_run(run: Run) -> None:
    summary, console = summarize(run), Console(highlight=False, soft_wrap=True)
    console.print(Text(f"\n{run.workload}: {run.model} at {run.url}", "bold"))
    for name, text in _totals(run, summary):
        console.print(Text(f"{name:<12}{text}"))
    if any(summary.latency_ms.values()):
        table = new_table(["Milliseconds"], list(Spread.__struct_fields__))
        for name, spread in summary.latency_ms.items():
            if spread:
                table.add_row(f"{LATENCIES[name]} ({name})", *map(figure, astuple(spread)))
        console.print()
        print_table(table)
    for line in describe_failures(summary):
        console.print(Text(line, "red"))
    for note in _notes(run):
        console.print(Text(note, "yellow"))


def print_comparison(runs: list[Run]) -> None:
    headers = {"output_throughput": "output\ntok/s"}
    for name in ("ttft p50", "ttft p99", "itl p50", "itl p99", "itl max"):
        headers[name] = name.replace(" ", "\n")
    if any(run.targets_ms for run in runs):
        headers["request_goodput"] = "goodput\nreq/s"
    table = new_table(["workload", "label"], ["runs", "failed", *headers.values()])
    for workload, row in group_runs(runs).items():
        for repeats in row:
            counts = str(len(repeats.summaries)), str(repeats.num_failed)
            medians = (figure(repeats.median(name)) for name in headers)
            table.add_row(Text(workload), Text(repeats.label), *counts, *medians)
    print()
    print_table(table)
    print("Figures are medians over the runs, and latencies are in milliseconds.")
    if len({frozenset(run.targets_ms.items()) for run in runs}) > 1:
        print("These runs had different targets. Pass --goodput to judge them alike.")
    for name in dict.fromkeys(
        f"{run.label}, {run.workload}" for run in runs if any(s.ended_early for s in run.requests)
    ):
        print(f"{name}: replies ended early in spite of ignore_eos, so the server did less work.")


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.{0 if value >= 1000 else 1 if value >= 10 else 2}f}"


def new_table(names: list[str], figures: list[str]) -> Table:
    table = Table(
        *names, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1)
    )
    for header in figures:
        table.add_column(header, justify="right")
    return table


def print_table(table: Table) -> None:
    """Print the table at its full width, since a narrow console would cut digits off."""
    Console(width=1000).print(table)


def _totals(run: Run, summary: Summary) -> Iterator[tuple[str, str]]:
    ended = f"{summary.completed:,} completed, {summary.failed:,} failed"
    yield "Requests", f"{ended} in {figure(run.duration_s)} s"
    tokens = f"{summary.input_tokens:,} in"
    if summary.cached_tokens is not None:
        tokens += f" ({summary.cached_tokens:,} cached)"
    tokens += f", {summary.output_tokens:,} out"
    if summary.tokens_per_chunk and summary.tokens_per_chunk >= 1.05:
        tokens += f" ({summary.tokens_per_chunk:.2f} a chunk)"
    yield "Tokens", tokens
    rates = [
        f"{figure(summary.output_throughput)} output tokens/s",
        f"{figure(summary.total_token_throughput)} total tokens/s",
        f"{figure(summary.request_throughput)} requests/s",
    ]
    yield "Throughput", ", ".join(rates)
    if summary.attainment is not None:
        targets = describe_targets(run.targets_ms)
        good = f"{figure(summary.request_goodput)} requests/s"
        yield "Goodput", f"{good}; {summary.attainment:.1%} met {targets}"


def describe_failures(summary: Summary) -> Iterator[str]:
    """Errors that differ only in their numbers make one line, with the first as its example."""
    counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for error, count in summary.failures.items():
        kind = re.sub(r"(?<!^HTTP )\b\d[\d,]*", "", error)
        counts[examples.setdefault(kind, error)] += count
    shown = counts.most_common(_MAX_FAILURES)
    for error, count in shown:
        yield f"{count:,} failed: {error}"
    if rest := summary.failed - sum(count for _, count in shown):
        yield f"{rest:,} failed in other ways."


def _notes(run: Run) -> Iterator[str]:
    """Warnings about anything that makes the run's figures less reliable."""
    samples = run.requests
    if run.interrupted:
        yield "Interrupted: requests that were still in flight are left out."
    if count := sum(not sample.is_measured for sample in samples):
        yield f"Latencies and goodput leave out the {count} requests that are the disturbance."
    if any(not (sample.has_usage or sample.error) for sample in samples):
        yield "The server reported no usage, so each chunk counts as one token."
    if count := sum(sample.ended_early for sample in samples):
        yield f"{count:,} replies ended early in spite of ignore_eos, so the server did less work."
    if late := [sample.late_s for sample in samples if sample.late_s > _LATE_S]:
        yield (
            f"{len(late):,} requests left late, by up to {figure(max(late))} s, held back by "
            "--max-concurrency or a busy client. Latencies do not include that wait."
        )
    if run.duration_s > 1 and (share := run.client_cpu_s / run.duration_s) > _BUSY_SHARE:
        yield f"The client used {share:.0%} of a core, so it may have been the limit."
