"""Prints a plan's profile, tables and advice."""

from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

from baton.bench.report import describe_failures, figure, new_table, print_table
from baton.bench.summary import describe_targets
from baton.core.engine.costs import Terms
from baton.plan.answer import Answer
from baton.plan.demand import percent
from baton.plan.estimate import Estimate, Intervals
from baton.plan.intervals import CONFIDENCE, Interval
from baton.plan.profile import Profile
from baton.plan.rounds import Round
from baton.plan.trial import Question, Split
from baton.settings.definition import flag_of


class Column(NamedTuple):
    header: str
    value: Callable[[Estimate], float | None]
    interval: Callable[[Intervals], Interval | None]
    format: Callable[[float], str] = figure

    def spell(self, value: float | None) -> str:
        return "-" if value is None else self.format(value)

    def spell_margin(self, figures: Estimate) -> str:
        """The distance to the farther end of the figure's interval."""
        value = self.value(figures)
        interval = self.interval(figures.intervals) if figures.intervals else None
        if value is None or interval is None:
            return ""
        if interval.high is None:
            return "±?"
        return f"±{self.format(max(value - interval.low, interval.high - value))}"


def print_profile(profile: Profile) -> None:
    chunk = profile.prefill.max_num_batched_tokens
    token_ms = 1000 * profile.costs.predict(Terms(1, 1, 1, 1))
    chunk_ms = _time_chunk_ms(profile)
    print(
        f"{profile.model} on {profile.kernels}, measured {profile.date[:10]}: a step takes "
        f"{figure(token_ms)} ms for one token, {figure(chunk_ms)} ms for {chunk:,}."
    )
    if (count := profile.workers_sharing_cores) > 1:
        print(f"That is on the cores of {count} workers, which lend each other the idle ones.")


def print_bandwidth(question: Question) -> None:
    profile, chunk = question.profile, question.profile.prefill.max_num_batched_tokens
    num_slots = fmean(min(chunk, window or chunk) for window in profile.cache.windows)
    num_bytes = num_slots * profile.kv_bytes_per_token + profile.cache.state_bytes
    send_ms = 1000 * num_bytes / question.kv_bytes_per_s
    rate = f"{question.kv_bytes_per_s / 1e9:.3g} GB/s"
    sending = f"sending the KV of {chunk:,} tokens takes {figure(send_ms)} ms"
    print(f"At an assumed {rate}, {sending}.")
    if send_ms > _time_chunk_ms(profile):
        print("That is longer than computing it, so it decides the plan. Check --kv-bandwidth.")


def _time_chunk_ms(profile: Profile) -> float:
    chunk = profile.prefill.max_num_batched_tokens
    return 1000 * profile.costs.predict(Terms(chunk, chunk * chunk / 2, chunk))


def describe_load(round: Round, whole: int) -> str:
    requests = round.question.lane.requests
    span_s = max(request.at_s for request in requests)
    count = f"{len(requests):,} requests" + (f" in {span_s:,.0f} s" if span_s >= 1 else "")
    return f"all {count}" if len(requests) == whole else f"the busiest {count}"


def describe_split(split: Split) -> str:
    roles = f"{split.num_prefill} prefill + {split.num_decode} decode"
    return roles if split.num_prefill else "no split"


def describe_outcome(figures: Estimate) -> str:
    return "falls behind" if figures.falls_behind else f"serves {percent(figures.share)}"


def list_columns(question: Question) -> list[Column]:
    def latency(name: str, p: str) -> Column:
        return Column(
            f"{name}\n{p}",
            lambda figures: getattr(figures.latency_ms[name], p, None),
            lambda intervals: intervals.latency_ms[name].get(p),
        )

    names = dict.fromkeys(["ttft", "itl", *question.targets_ms])
    return [
        Column(
            "goodput\nreq/s", lambda f: f.goodput, lambda i: i.request_goodput, "{:,.3f}".format
        ),
        Column("within\ntargets", lambda f: f.share, lambda i: i.attainment, percent),
        Column("failed", lambda f: f.failed, lambda i: i.failed, "{:,.0f}".format),
        Column("output\ntok/s", lambda f: f.output_throughput, lambda i: i.output_throughput),
        *(latency(name, p) for name in names for p in ("p50", "p99")),
    ]


def print_round(round: Round, num_requests: int) -> None:
    columns, best = list_columns(round.question), round.best
    table = new_table(["prefill\n+ decode"], [column.header for column in columns])
    margins: list[str] = []
    for split, figures in round.results.items():
        table.add_row(
            f"{split}{' *' * (split == best)}{' !' * figures.falls_behind}",
            *(column.spell(column.value(figures)) for column in columns),
            style="bold" if split == best else None,
        )
        if figures.intervals and not round.is_screening:
            margins += (cells := [column.spell_margin(figures) for column in columns])
            table.add_row("", *cells, style="dim")
    print(f"\nOn {describe_load(round, num_requests)}, with latencies in milliseconds:\n")
    print_table(table)
    if margins:
        unknown = "; ±? needs a longer load" * ("±?" in margins)
        print(f"± is the load's sampling error, at {CONFIDENCE:.0%} confidence{unknown}.")
    if any(figures.falls_behind for figures in round.results.values()):
        print("! falls behind: its latencies grow for as long as the load lasts.")


def print_attempt(split: Split, figures: Estimate) -> None:
    outcome = "falls behind" if figures.falls_behind else f"{percent(figures.share)} within targets"
    print(f"{sum(split):>5} as {split}: {outcome}", flush=True)


def print_advice(answer: Answer, changes: dict[str, dict[str, object]]) -> None:
    split, summary = answer.rounds[-1].best, answer.rounds[-1].best_figures
    count = f"{sum(split):,} worker{'s' * (sum(split) > 1)}, " if answer.counts else ""
    print(
        f"\nRecommended: {count}{describe_split(split)}. {percent(summary.share)} of the requests "
        f"meet {describe_targets(answer.question.targets_ms)}."
    )
    for line in describe_failures(summary):
        print(line)
    if summary.falls_behind:
        rate = figure(summary.request_throughput)
        print(f"But even that falls behind: it completes {rate} requests a second. Add workers.")
    elif not summary.serves(answer.share):
        print("That is the best of these, but too few. Add workers, or ask less of them.")
    if not summary.serves(answer.share):
        print("Without --num-workers, a plan finds how many are needed.")
    flags = [f"--num-prefill {split.num_prefill}", f"--num-decode {split.num_decode}"]
    for role, own in changes.items():
        for name, value in own.items():
            is_common = all(other.get(name) == value for other in changes.values())
            flags.append(
                f"{flag_of(name)} {value}" if is_common else f"--set {role}.{name}={value}"
            )
    print(f"Add to the measured server's flags: {' '.join(dict.fromkeys(flags))}")
