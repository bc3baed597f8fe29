"""`baton plan`: checks the flags, profiles a worker, tries the splits, and reports."""

import math
import re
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
from baton.plan.answer import Answer, write_answer
from baton.plan.demand import count_too_long, explain_impossible
from baton.plan.doubts import print_doubts
from baton.plan.fewest import WorkerSearch
from baton.plan.measure import measure
from baton.plan.options import DEFAULT_MAX_WORKERS, PlanOptions
from baton.plan.profile import Profile, override, parse_overrides, read_profile, write_profile
from baton.plan.report import (
    describe_outcome,
    print_advice,
    print_attempt,
    print_bandwidth,
    print_profile,
    print_round,
)
from baton.plan.rivals import find_rivals
from baton.plan.search import search
from baton.plan.sensitivity import effort_spent, try_cost_errors
from baton.plan.trial import Question

_LEAST_REQUESTS = 500
_DEFAULT_SPAN_S = 60
_REQUESTS_OF_A_CLIENT = 8


def run_plan(options: PlanOptions, load: BenchOptions) -> None:
    """Whatever can be refused without a profile is refused before the server is measured."""
    load = replace(load, dataset_path=options.dataset_path, num_prompts=options.num_prompts)
    _check_flags(options)
    if options.save_profile and not _asks_for_a_plan(options, load):
        print_profile(_find_profile(options, load))
        return

    if not (targets_ms := parse_targets(load.goodput or [])):
        raise SetupError("Give latency targets in milliseconds, like --goodput ttft:2000 tpot:50.")
    share, cost_error = _parse_shares(options)
    changes, bandwidth = parse_overrides(options.overrides or []), _parse_bandwidth(options)
    workload = _build_workload(load)
    profile = override(_find_profile(options, load), changes)
    print_profile(profile)

    lane, is_steady = workload.lanes[0], load.dataset_path is None
    question = Question(profile, workload.name, lane, targets_ms, bandwidth, is_steady)
    answer = Answer(question, share, cost_error)
    if options.num_workers:
        _split_workers(answer, options.num_workers, options)
    else:
        _count_workers(answer, options)
    if answer.rounds:
        answer.rivals = find_rivals(answer.rounds)
        if cost_error:
            effort = effort_spent(list(answer.counts.values()) or answer.rounds)
            answer.scenarios = try_cost_errors(answer.rounds[-1], cost_error, effort, options.jobs)
        print_doubts(answer)
        print_advice(answer, changes)
    _save(answer, options)
    if answer.problem:
        raise SetupError(answer.problem)


def _split_workers(answer: Answer, num_workers: int, options: PlanOptions) -> None:
    question, total = answer.question, len(answer.question.lane.requests)
    count, too_long = count_too_long(question.lane, question.profile)
    if count == total:
        answer.problem = too_long
        return
    if count:
        print(too_long)
    print_bandwidth(question)
    for round in search(question, num_workers, options.jobs, is_exhaustive=options.exhaustive):
        answer.rounds.append(round)
        print_round(round, total)


def _count_workers(answer: Answer, options: PlanOptions) -> None:
    question, most = answer.question, options.max_workers or DEFAULT_MAX_WORKERS
    goal = f"{100 * answer.share:g}% of the requests within the targets"
    print_bandwidth(question)
    if cause := explain_impossible(question, answer.share, options.jobs):
        answer.problem = f"No number of workers can serve {goal}. {cause}"
        return
    count, too_long = count_too_long(question.lane, question.profile)
    if count:
        print(too_long)
    print(f"\nLooking for the fewest workers that serve {goal}:\n")
    finder = WorkerSearch(
        question, answer.share, most, options.jobs, print_attempt, is_exhaustive=options.exhaustive
    )
    found, answer.counts = finder.find_fewest(), finder.rounds
    if found is None:
        split, figures = finder.rounds[most].best, finder.rounds[most].best_figures
        outcome = describe_outcome(figures)
        answer.problem = (
            f"No count up to {most:,} serves {goal}; the best split, {split}, {outcome}. "
            "Raise --max-workers or the targets, or lower --attainment."
        )
        return
    if found.best_figures.intervals:
        answer.sampling_reserve = finder.reserve_for_sampling(found.best)
    if answer.cost_error:
        answer.cost_reserve = finder.reserve_for_costs(found.best, answer.cost_error)
    answer.rounds.append(found)
    print_round(found, len(question.lane.requests))


def _save(answer: Answer, options: PlanOptions) -> None:
    if options.result_filename:
        write_answer(options.result_filename, answer)
        print(f"Wrote {options.result_filename}.")
    if options.plot and (answer.rounds or answer.counts):
        from baton.bench.plot import save_plot
        from baton.plan.plot import draw_plan

        save_plot(lambda: draw_plan(answer), options.plot)
        print(f"Drew {options.plot}.")


def _check_flags(options: PlanOptions) -> None:
    if options.profile and (options.url or options.save_profile):
        other = "A URL" if options.url else "--save-profile"
        raise SetupError(f"{other} does not go with --profile, which takes the place of a server.")
    if options.num_workers and options.max_workers:
        raise SetupError("--max-workers does not go with --num-workers, which fixes the count.")
    if options.save_profile:
        check_writable(options.save_profile, unless=options.dataset_path)
    if options.result_filename:
        for other_file in (options.dataset_path, options.profile or options.save_profile):
            check_writable(options.result_filename, unless=other_file)
    if options.plot:
        check_plot(options.plot)


def _asks_for_a_plan(options: PlanOptions, load: BenchOptions) -> bool:
    """Whether any flag asks for more than a profile."""
    names = ["num_workers", "attainment", "max_workers", "overrides"]
    names += ["cost_error", "result_filename", "plot"]
    is_any_given = any(getattr(options, name) != getattr(PlanOptions, name) for name in names)
    return is_any_given or bool(given_flags(load, LOAD_FLAGS | {"goodput"}))


def _parse_shares(options: PlanOptions) -> tuple[float, float]:
    share, cost_error = _parse_share(options.attainment), _parse_share(options.cost_error)
    if not 0 < share <= 1:
        raise SetupError(f"--attainment {options.attainment} should look like 99% or 0.99.")
    if not 0 <= cost_error < 1:
        raise SetupError(
            f"--cost-error {options.cost_error} should be below 100%, like 10% or 0.1."
        )
    return share, cost_error


def _parse_share(text: str) -> float:
    """A number above 1 is a percentage even without its sign. Any other text gives NaN."""
    if not (found := re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(%?)", text.strip())):
        return math.nan
    return float(f"{found[1]}e-2" if found[2] or float(found[1]) > 1 else found[1])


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
