"""`baton plan`: checks the flags, profiles a worker, tries the splits, and reports."""

import math
from dataclasses import replace

import uvloop
from pydantic import ByteSize, TypeAdapter, ValidationError

from baton.bench.client import parse_base_url
from baton.bench.files import check_plot, check_writable
from baton.bench.options import DEFAULT_URL, MAX_COUNT, BenchOptions
from baton.bench.summary import parse_targets
from baton.bench.traces import Shape
from baton.bench.workloads import LOAD_FLAGS, Workload, build_workloads, given_flags
from baton.errors import SetupError
from baton.plan.measure import measure
from baton.plan.options import PlanOptions
from baton.plan.profile import Profile, override, parse_overrides, read_profile, write_profile
from baton.plan.report import print_advice, print_bandwidth, print_profile, print_round
from baton.plan.search import search
from baton.plan.trial import Question, shape_of

_LEAST_REQUESTS = 500
_DEFAULT_SPAN_S = 60
_REQUESTS_OF_A_CLIENT = 8


def run_plan(options: PlanOptions, load: BenchOptions) -> None:
    """Whatever can be refused without a profile is refused before the server is measured."""
    load = replace(load, dataset_path=options.dataset_path, num_prompts=options.num_prompts)
    if options.profile and (options.url or options.save_profile):
        other = "A URL" if options.url else "--save-profile"
        raise SetupError(f"{other} does not go with --profile, which takes the place of a server.")
    if options.save_profile:
        check_writable(options.save_profile, unless=options.dataset_path)
    if options.num_workers is None:
        is_more_wanted = given_flags(load, LOAD_FLAGS | {"goodput"}) or options.plot
        if is_more_wanted or options.overrides or not options.save_profile:
            raise SetupError("Say how many workers there are to split, with --num-workers.")
        print_profile(_find_profile(options, load))
        return

    if not (targets_ms := parse_targets(load.goodput or [])):
        raise SetupError("Give latency targets in milliseconds, like --goodput ttft:2000 tpot:50.")
    if options.plot:
        check_plot(options.plot)
    changes, bandwidth = parse_overrides(options.overrides or []), _parse_bandwidth(options)
    workload = _build_workload(load)
    profile = override(_find_profile(options, load), changes)
    print_profile(profile)
    _check_fit(workload, profile)

    lane, is_steady = workload.lanes[0], load.dataset_path is None
    question = Question(profile, workload.name, lane, targets_ms, bandwidth, is_steady)
    print_bandwidth(question)
    rounds = []
    for round in search(
        question, options.num_workers, options.jobs, is_exhaustive=options.exhaustive
    ):
        rounds.append(round)
        print_round(round, len(workload.requests))
    print_advice(rounds[-1], changes)
    if options.plot:
        from baton.bench.plot import save_plot
        from baton.plan.plot import draw_plan

        save_plot(lambda: draw_plan(rounds), options.plot)
        print(f"Drew {options.plot}.")


def _find_profile(options: PlanOptions, load: BenchOptions) -> Profile:
    if options.profile:
        return read_profile(options.profile)
    url = parse_base_url(DEFAULT_URL if options.url is None else options.url)
    profile = uvloop.run(measure(url, load.api_key))
    if options.save_profile:
        write_profile(options.save_profile, profile)
        print(f"Wrote {options.save_profile}.")
    return profile


def _parse_bandwidth(options: PlanOptions) -> float:
    """A network's speed is often given in bits, as in 10Gbit."""
    text = options.kv_bandwidth.removesuffix("/s")
    try:
        if not text.endswith("b") and (num_bytes := TypeAdapter(ByteSize).validate_python(text)):
            return float(num_bytes)
    except (ValidationError, OverflowError):
        pass
    raise SetupError(f"--kv-bandwidth {options.kv_bandwidth} should look like 1GB or 25Gbit.")


def _build_workload(load: BenchOptions) -> Workload:
    has_rate = load.request_rate < math.inf
    if not (load.dataset_path or has_rate or load.max_concurrency):
        raise SetupError(
            "Describe the load with --dataset-path, --request-rate or --max-concurrency."
        )
    if not (load.dataset_path or load.num_prompts):
        in_turns = _REQUESTS_OF_A_CLIENT * (load.max_concurrency or 0)
        wanted = _DEFAULT_SPAN_S * load.request_rate if has_rate else in_turns
        load = replace(load, num_prompts=min(max(_LEAST_REQUESTS, int(wanted)), MAX_COUNT))
    (workload,) = build_workloads(load)
    if not isinstance(workload.requests[0].prompt, Shape):
        raise SetupError(f"{load.dataset_path} holds prompts; a plan needs a trace of lengths.")
    return workload


def _check_fit(workload: Workload, profile: Profile) -> None:
    limit = min(profile.prefill.max_model_len, profile.decode.max_model_len)
    pool = profile.limits(profile.decode).pool_tokens
    name, room = ("max_model_len", limit) if limit <= pool else ("num_kv_blocks", pool)
    lengths = [shape_of(request).length + request.output_len for request in workload.requests]
    count = sum(length > room for length in lengths)
    problem = (
        f"{count:,} of the {len(lengths):,} requests exceed a worker's {room:,} tokens, and fail "
        f"on any split; the longest has {max(lengths):,}. Raise the limit with --set {name}=N, or "
        "lower a trace's --length-scale."
    )
    if count == len(lengths):
        raise SetupError(problem)
    if count:
        print(problem)
