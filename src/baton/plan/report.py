"""Prints a plan."""

import shlex

from baton.bench.report import describe_failures, figure, new_table, print_table
from baton.bench.summary import Summary
from baton.core.costs import Terms
from baton.plan.profile import Profile
from baton.plan.search import Round, goodput

_ENOUGH = 0.9  # of the requests within the targets; with fewer, the split is not the trouble


def print_profile(profile: Profile) -> None:
    chunk = profile.prefill.max_num_batched_tokens
    token_ms = 1000 * profile.costs.predict(Terms(1, 1, 1, 1))
    chunk_ms = 1000 * profile.costs.predict(Terms(chunk, chunk * chunk / 2, chunk))
    print(
        f"{profile.model} on {profile.kernels}, measured {profile.date[:10]}: a step takes "
        f"{figure(token_ms)} ms for one token, {figure(chunk_ms)} ms for {chunk:,}."
    )


def describe_load(round: Round, whole: int) -> str:
    requests = round.question.lane.requests
    span_s = max(request.at_s for request in requests)
    count = f"{len(requests):,} requests" + (f" in {span_s:,.0f} s" if span_s >= 1 else "")
    return f"all {count}" if len(requests) == whole else f"the busiest {count}"


def print_round(round: Round, num_requests: int) -> None:
    names = dict.fromkeys(["ttft", "itl", *round.question.targets_ms])
    latencies = [f"{name}\n{p}" for name in names for p in ("p50", "p99")]
    headers = ["goodput\nreq/s", "within\ntargets", "failed", "output\ntok/s", *latencies]
    table, best = new_table(["prefill\n+ decode"], headers), round.ranked[0]
    for split, summary in round.results.items():
        spreads = [summary.latency_ms[name] for name in names]
        table.add_row(
            f"{split}{' *' * (split == best)}",
            f"{goodput(summary):,.3f}",
            _attainment(summary),
            f"{summary.failed:,}",
            figure(summary.output_throughput),
            *(figure(ms) for s in spreads for ms in ((s.p50, s.p99) if s else (None, None))),
            style="bold" if split == best else None,
        )
    print(f"\nOn {describe_load(round, num_requests)}, with latencies in milliseconds:\n")
    print_table(table)


def print_advice(round: Round, overrides: list[str]) -> None:
    split = round.ranked[0]
    summary, profile = round.results[split], round.question.profile
    targets = ", ".join(
        f"{name} <= {ms:,.10g} ms" for name, ms in round.question.targets_ms.items()
    )
    name = f"{split.num_prefill} prefill + {split.num_decode} decode"
    print(
        f"\nRecommended: {name if split.num_prefill else 'no split'}. "
        f"{_attainment(summary)} of the requests meet {targets}."
    )
    for line in describe_failures(summary):
        print(line)
    if (summary.attainment or 0) < _ENOUGH:
        print("No split is enough for these targets. Add workers, or loosen the targets.")
    flags = f"--num-prefill {split.num_prefill} --num-decode {split.num_decode}"
    print(f"\n  baton serve {shlex.quote(profile.model)} {flags}\n")
    if overrides:
        print(f"Add the measured server's own settings, and these: {', '.join(overrides)}.")


def _attainment(summary: Summary) -> str:
    """Rounded down, so that 100% means all."""
    return f"{int(1000 * (summary.attainment or 0) + 1e-9) / 10:.1f}%"
