"""Compares --auto-balance with every fixed split of 16 workers, in the simulator.

Run: python -m benchmarks.auto_balance azure.csv:30,65 mooncake.jsonl:3,5 shifting

After the colon come the speeds at which a load is played, as multiples of its own rate.
"""

import argparse
import gc
import json
import random
from dataclasses import asdict, dataclass
from hashlib import sha256
from itertools import pairwise
from pathlib import Path

from msgspec.structs import replace

from baton.bench.summary import describe_targets, summarize
from baton.bench.traces import Shape, read_trace
from baton.bench.workloads import Lane, Request
from baton.plan.profile import FORMAT, VERSION, Capacity, Costs, Profile, read_profile
from baton.plan.trial import Question, Split, Trial

NUM_WORKERS = 16
STARTS = (8, 1, 15)  # the numbers of prefill workers with which auto-balance begins
PEER_TIMEOUT_S = 5.0  # the default; the fixed splits get the same heartbeats
KV_BYTES_PER_S = 25e9
NEARLY_ALL = 0.95  # If auto-balance serves this share in time, no fixed split can do much better.
TARGETS_MS = [
    {"ttft": 3000.0, "tpot": 25.0},
    {"ttft": 3000.0, "itl": 40.0},
    {"ttft": 10_000.0, "itl": 100.0},
]

_CAPACITY = Capacity(
    max_model_len=131_072,
    max_num_seqs=256,
    max_num_batched_tokens=8192,
    block_size=16,
    num_kv_blocks=25_000,
    max_inflight_loads=16,
    max_queued_requests=1024,
    min_remote_tokens=64,
    queue_timeout=600,
    request_timeout=3600,
)
H100 = Profile(
    format=FORMAT,
    version=VERSION,
    model="Llama-3.1-8B, with costs fitted to the step times in docs/gpu.md",
    kernels="cuda",
    date="",
    kv_bytes_per_token=131_072,
    request_s=0.002,
    costs=Costs(
        step_s=0.0061,
        row_s=[(1, 13e-6), (512, 22.5e-6)],
        pair_s=1.02e-9,
        context_s=41e-9,
        logit_row_s=0,
    ),
    prefill=_CAPACITY,
    decode=_CAPACITY,
)

PHASE_S = 90
PHASES = [
    (8, 28_000, 100),
    (12, 4000, 2000),
    (8, 28_000, 100),
]  # requests a second, prompt and reply tokens


@dataclass
class Outcome:
    attainments: list[float]  # for each of `TARGETS_MS`
    num_failed: int
    switches: list[tuple[float, str]]


def shifting_load(speed: float) -> list[Request]:
    """Long prompts and long replies take turns. Lengths vary by half, and arrivals are Poisson."""
    draw, requests = random.Random(0), []
    for index, (rate, *lengths) in enumerate(PHASES):
        at_s: float = index * PHASE_S
        while (at_s := at_s + draw.expovariate(rate * speed)) < (index + 1) * PHASE_S:
            prompt, reply = (round(length * draw.uniform(0.5, 1.5)) for length in lengths)
            requests.append(Request(Shape(prompt), reply, at_s))
    return requests


def load(name: str, speed: float) -> list[Request]:
    if name == "shifting":
        return shifting_load(speed)
    arrivals = read_trace(Path(name), time_scale=1 / speed)
    return [Request(a.prompt, a.output_len, a.at_s) for a in arrivals]


def play(question: Question, num_prefill: int, *, auto_balance: bool) -> Outcome:
    gc.collect()
    split = Split(num_prefill, NUM_WORKERS - num_prefill)
    trial = Trial(question, split, peer_timeout_s=PEER_TIMEOUT_S, auto_balance=auto_balance)
    run = trial.play()
    return Outcome(
        [summarize(replace(run, targets_ms=targets)).attainment or 0.0 for targets in TARGETS_MS],
        sum(bool(sample.error) for sample in run.requests),
        [(switch.at_s, switch.role) for switch in trial.switches],
    )


class FixedSplits:
    """Plays each fixed split of a load once, and keeps the outcomes in a folder if given one."""

    def __init__(self, question: Question, cache: Path | None) -> None:
        self.outcomes: dict[int, Outcome] = {}  # by the number of prefill workers
        self._question = question
        self._cache = cache
        inputs = (question.profile, question.lane, TARGETS_MS, KV_BYTES_PER_S, NUM_WORKERS)
        self._key = sha256(repr(inputs).encode()).hexdigest()[:16]

    def score(self, num_prefill: int) -> float:
        if num_prefill not in self.outcomes:
            self.outcomes[num_prefill] = self._play(num_prefill)
        return self.outcomes[num_prefill].attainments[0]

    def climb(self, best: int) -> None:
        """Play neighbouring splits until one is no worse than both of its own neighbours."""
        while True:
            nearby = [n for n in (best, best - 1, best + 1) if 0 < n < NUM_WORKERS]
            if (better := max(nearby, key=self.score)) == best:
                return
            best = better

    def _play(self, num_prefill: int) -> Outcome:
        file = self._cache and self._cache / f"{self._key}-{num_prefill}.json"
        if file and file.exists():
            return Outcome(**json.loads(file.read_text()))
        outcome = play(self._question, num_prefill, auto_balance=False)
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(asdict(outcome)))
        return outcome


def compare(question: Question, cache: Path | None, *, is_exhaustive: bool) -> None:
    autos = {start: play(question, start, auto_balance=True) for start in STARTS}
    fixed = FixedSplits(question, cache)
    if is_exhaustive:
        for num_prefill in range(NUM_WORKERS):
            fixed.score(num_prefill)
    elif min(min(outcome.attainments) for outcome in autos.values()) < NEARLY_ALL:
        fixed.score(0)
        fixed.climb(STARTS[0] + sum(_moves(autos[STARTS[0]])))
    best = [
        max((outcome.attainments[i] for outcome in fixed.outcomes.values()), default=0.0)
        for i in range(len(TARGETS_MS))
    ]

    requests = question.lane.requests
    print(f"\n{question.name}: {len(requests):,} requests in {requests[-1].at_s:.0f} s\n")
    _print_row("Split", *map(describe_targets, TARGETS_MS), "Failed", "Switches", "Reversals")
    _print_row(*["---"] * (len(TARGETS_MS) + 4))
    for n, outcome in sorted(fixed.outcomes.items()):
        shares = [f"{share:.1%}" for share in outcome.attainments]
        _print_row(Split(n, NUM_WORKERS - n), *shares, outcome.num_failed, "", "")
    for n, outcome in autos.items():
        shares = [
            f"{share:.1%} ({share / most:.2f})" if most else f"{share:.1%}"
            for share, most in zip(outcome.attainments, best, strict=True)
        ]
        num_reversals = sum(a != b for a, b in pairwise(_moves(outcome)))
        name = f"auto from {Split(n, NUM_WORKERS - n)}"
        _print_row(name, *shares, outcome.num_failed, len(outcome.switches), num_reversals)


def _moves(outcome: Outcome) -> list[int]:
    return [1 if role == "prefill" else -1 for _, role in outcome.switches]


def _print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loads", nargs="+", metavar="LOAD[:SPEED,...]", help="a trace, or shifting")
    parser.add_argument("--profile", type=Path, help="one of baton plan; by default, an H100's")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the fixed splits' outcomes")
    parser.add_argument("--exhaustive", action="store_true", help="play every split of a trace")
    options = parser.parse_args()
    gc.disable()  # Collections would walk all the prompts' tokens, so they come between the runs.
    profile = read_profile(options.profile) if options.profile else H100
    print(f"{profile.model}. The share of requests within the targets, which is in proportion to")
    print("the goodput, and in brackets its ratio to that of the best fixed split.")
    for text in options.loads:
        name, _, speeds = text.partition(":")
        for speed in map(float, (speeds or "1").split(",")):
            title, lane = f"{Path(name).stem} at {speed:g}x", Lane(load(name, speed))
            question = Question(profile, title, lane, {}, KV_BYTES_PER_S)
            # A load that shifts may have several splits that are better than their neighbours.
            compare(question, options.cache, is_exhaustive=options.exhaustive or name == "shifting")


if __name__ == "__main__":
    main()
