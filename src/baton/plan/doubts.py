"""Prints how sure a plan is."""

from collections.abc import Callable

from baton.bench.report import figure, new_table, print_table
from baton.plan.answer import Answer
from baton.plan.demand import percent
from baton.plan.estimate import LEAST_REQUESTS, goodput_lead
from baton.plan.fewest import Reserve
from baton.plan.intervals import Interval
from baton.plan.report import describe_load, describe_outcome, describe_split, list_columns
from baton.plan.rivals import Rival
from baton.plan.sensitivity import Scenario
from baton.plan.trial import Split

_LEAST_TURNOVERS = 5  # A steady load should last this many times as long as one request.


def print_doubts(answer: Answer) -> None:
    last = answer.rounds[-1]
    if answer.scenarios:
        _print_scenarios(answer)
    print(f"\nHow sure is {last.best}?")
    if len(answer.question.lane.requests) < LEAST_REQUESTS:
        print(f"- With fewer than {LEAST_REQUESTS} requests, the sampling error is unknown.")
    elif last.best_figures.falls_behind:
        print("- It falls behind, so its figures depend on how long the load lasts.")
    for describe in (_describe_share, _describe_rivals, _describe_costs, _describe_count):
        for line in describe(answer):
            print(f"- {line}")


def _print_scenarios(answer: Answer) -> None:
    best, whole = answer.rounds[-1].best, len(answer.question.lane.requests)
    columns = list_columns(answer.question)
    table = new_table(["step costs"], [column.header for column in columns])
    for scenario in answer.scenarios:
        figures = scenario.round.results[best]
        cells = (column.spell(column.value(figures)) for column in columns)
        table.add_row(scenario.name + " !" * figures.falls_behind, *cells)
    load = describe_load(answer.scenarios[0].round, whole)
    print(f"\n{_if_wrong(answer)}, {best} gives this on {load}:\n")
    print_table(table)
    if any(scenario.round.results[best].falls_behind for scenario in answer.scenarios):
        print("! falls behind.")


def _if_wrong(answer: Answer) -> str:
    return f"If the step costs are off by {100 * answer.cost_error:.3g}%"


def _describe_share(answer: Answer) -> list[str]:
    figures, lines = answer.rounds[-1].best_figures, []
    if figures.intervals:
        shares = _spell(figures.intervals.attainment, percent)
        lines.append(f"In the long run, {shares} of the requests meet the targets.")
    lane, e2el = answer.question.lane, figures.latency_ms["e2el"]
    span_s = 0.0 if lane.num_clients or figures.falls_behind else lane.requests[-1].at_s
    if answer.question.is_steady and e2el and 0 < 1000 * span_s < _LEAST_TURNOVERS * e2el.p50:
        lines.append(
            f"The load lasts {figure(span_s)} s and a request takes {figure(e2el.p50 / 1000)} s, "
            "so the workers may never fill up. Raise --num-prompts."
        )
    return lines


def _describe_rivals(answer: Answer) -> list[str]:
    if answer.rounds[-1].best_figures.intervals is None:
        return []
    whole = len(answer.question.lane.requests)
    lines = [_describe_rival(rival, whole) for rival in answer.rivals if rival.is_neighbour]
    others = [
        r for r in answer.rivals if not r.is_neighbour and r.verdict in ("too close", "better")
    ]
    if others:
        lines.append(f"Nor is it clearly better than {', '.join(str(r.split) for r in others)}.")
    return lines


def _describe_rival(rival: Rival, whole: int) -> str:
    if rival.verdict == "falls behind":
        return f"It is better than {rival.split}, which falls behind."
    if rival.interval is None:
        return f"It could not be compared with {rival.split}."
    verdict = {
        "worse": "It is clearly better than",
        "better": "It has less goodput than",
        "too close": "It cannot be told apart from",
    }[rival.verdict]
    lead = f"{rival.lead:+,.3f} ± {rival.lead - rival.interval.low:,.3f} req/s"
    where = f" on the busiest {rival.num_requests:,} requests" * (rival.num_requests < whole)
    return f"{verdict} {rival.split}: its goodput differs by {lead}{where}."


def _describe_costs(answer: Answer) -> list[str]:
    best = answer.rounds[-1].best
    tilted = [scenario for scenario in answer.scenarios if len(scenario.round.results) > 1]
    return [_describe_tilt(scenario, best, answer.cost_error) for scenario in tilted]


def _describe_tilt(scenario: Scenario, best: Split, error: float) -> str:
    results = scenario.round.results
    (other,) = results.keys() - {best}
    ours, theirs = results[best], results[other]
    what = "prompts" if scenario.prompt_factor > 1 else "output tokens"
    slower = f"If {what} are {100 * error:.3g}% slower"
    if ours.falls_behind and theirs.falls_behind:
        return f"{slower}, it falls behind, and so does {other}."
    if ours.falls_behind or theirs.falls_behind:
        behind, ahead = (best, other) if ours.falls_behind else (other, best)
        return f"{slower}, {ahead} keeps up and {behind} falls behind."
    verdict, lead = "does no better", goodput_lead(theirs, ours)
    if theirs.goodput > ours.goodput:
        verdict = "does clearly better" if lead and lead.low > 0 else "may do better"
    return f"{slower}, {other} {verdict}: {theirs.goodput:,.3f} against {ours.goodput:,.3f} req/s."


def _describe_count(answer: Answer) -> list[str]:
    best, lines = answer.rounds[-1].best, []
    if fewer := answer.counts.get(sum(best) - 1):
        figures = fewer.best_figures
        if figures.intervals:
            shares = figures.intervals.attainment
            verdict = "may be enough" if (shares.high or 1) >= answer.share else "is too few"
            outcome = f"serves {percent(figures.share)} ({_spell(shares, percent)})"
        else:
            verdict = "is too few"
            outcome = describe_outcome(figures)
        lines.append(f"One worker fewer {verdict}: its best split, {fewer.best}, {outcome}.")
    if reserve := answer.sampling_reserve:
        hint = " A longer load narrows that error." * (reserve.split is None)
        lines.append(f"To allow for sampling error, {_describe_reserve(reserve, best)}.{hint}")
    if reserve := answer.cost_reserve:
        slower = f"If all steps are {100 * answer.cost_error:.3g}% slower"
        lines.append(f"{slower}, {_describe_reserve(reserve, best)}.")
    return lines


def _describe_reserve(reserve: Reserve, best: Split) -> str:
    if reserve.split is None:
        return f"no count that was tried is enough, up to {reserve.most_tried:,}"
    if reserve.split == best:
        return "no further worker is needed"
    return f"take {sum(reserve.split):,} workers: {describe_split(reserve.split)}"


def _spell(interval: Interval, spell: Callable[[float], str]) -> str:
    high = "more" if interval.high is None else spell(interval.high)
    return f"{spell(interval.low)} to {high}"
