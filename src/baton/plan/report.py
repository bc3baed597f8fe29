"""Prints a plan."""

from statistics import fmean

from baton.bench.report import describe_failures, figure, new_table, print_table
from baton.bench.summary import Summary, describe_targets
from baton.core.engine.costs import Terms
from baton.plan.profile import Profile
from baton.plan.search import Round
from baton.plan.trial import Question
from baton.settings.definition import flag_of

_ENOUGH = 0.9  # of the requests within the targets; with fewer, the split is not the trouble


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
    print(f"At an assumed {rate}, sending the KV of as many takes {figure(send_ms)} ms.")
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


def print_round(round: Round, num_requests: int) -> None:
    names = dict.fromkeys(["ttft", "itl", *round.question.targets_ms])
    latencies = [f"{name}\n{p}" for name in names for p in ("p50", "p99")]
    headers = ["goodput\nreq/s", "within\ntargets", "failed", "output\ntok/s", *latencies]
    table, best = new_table(["prefill\n+ decode"], headers), round.ranked[0]
    for split, summary in round.results.items():
        spreads = [summary.latency_ms[name] for name in names]
        table.add_row(
            f"{split}{' *' * (split == best)}{' !' * summary.falls_behind}",
            f"{summary.goodput:,.3f}",
            _attainment(summary),
            f"{summary.failed:,}",
            figure(summary.output_throughput),
            *(figure(ms) for s in spreads for ms in ((s.p50, s.p99) if s else (None, None))),
            style="bold" if split == best else None,
        )
    print(f"\nOn {describe_load(round, num_requests)}, with latencies in milliseconds:\n")
    print_table(table)
    if any(figures.falls_behind for figures in round.results.values()):
        print("! falls behind: its latencies grow for as long as the load lasts.")


def print_advice(round: Round, changes: dict[str, dict[str, object]]) -> None:
    split = round.ranked[0]
    summary, targets = round.results[split], describe_targets(round.question.targets_ms)
    name = f"{split.num_prefill} prefill + {split.num_decode} decode"
    print(
        f"\nRecommended: {name if split.num_prefill else 'no split'}. "
        f"{_attainment(summary)} of the requests meet {targets}."
    )
    for line in describe_failures(summary):
        print(line)
    if summary.falls_behind:
        rate = figure(summary.request_throughput)
        print(f"But even that falls behind: it completes {rate} requests a second. Add workers.")
    elif (summary.attainment or 0) < _ENOUGH:
        print("That is the best of these, but too few. Add workers, or ask less of them.")
    flags = [f"--num-prefill {split.num_prefill}", f"--num-decode {split.num_decode}"]
    for role, own in changes.items():
        for name, value in own.items():
            is_common = all(other.get(name) == value for other in changes.values())
            flags.append(
                f"{flag_of(name)} {value}" if is_common else f"--set {role}.{name}={value}"
            )
    print(f"Add to the measured server's flags: {' '.join(dict.fromkeys(flags))}")


def _attainment(summary: Summary) -> str:
    """Rounded down, so that 100% means all."""
    return f"{int(1000 * (summary.attainment or 0) + 1e-9) / 10:.1f}%"
