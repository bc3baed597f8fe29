"""What becomes of the best split if the profile's step costs are wrong.

An error in all costs alike changes how much the workers can serve. An error in only the costs of
prompts, or only those of output tokens, also changes how the workers are best split.
"""

from dataclasses import dataclass, replace

from msgspec import structs

from baton.plan.rounds import Round, play_each
from baton.plan.stretch import cut_stretch, effort_of
from baton.plan.trial import Question, Split

_ADDED_EFFORT = 1 / 3  # of what the search took
_LEAST_EFFORT = 1_500  # for each run; a load of the default size is played whole
_MOST_RUNS = 7


@dataclass(frozen=True)
class Scenario:
    name: str
    prompt_factor: float
    output_factor: float
    round: Round  # the recommended split, and the one that this error would favour


def scale_costs(question: Question, prompt_factor: float, output_factor: float) -> Question:
    """Prompts spend their time on rows and attention, and streams on reading weights and KV."""
    costs = question.profile.costs
    scaled = structs.replace(
        costs,
        row_s=[(beyond, row_s * prompt_factor) for beyond, row_s in costs.row_s],
        pair_s=costs.pair_s * prompt_factor,
        step_s=costs.step_s * output_factor,
        context_s=costs.context_s * output_factor,
        logit_row_s=costs.logit_row_s * output_factor,
    )
    return replace(question, profile=structs.replace(question.profile, costs=scaled))


def try_cost_errors(
    last: Round, error: float, effort_so_far: float, num_processes: int | None
) -> list[Scenario]:
    """The first scenario has no error. A long load is cut to its busiest stretch for all."""
    best = last.best
    effort = max(_LEAST_EFFORT, _ADDED_EFFORT * effort_so_far / _MOST_RUNS)
    stretch = cut_stretch(last.question, effort)
    factors = {
        "as measured": (1.0, 1.0),
        "all faster": (1 - error, 1 - error),
        "all slower": (1 + error, 1 + error),
        "prompts slower": (1 + error, 1.0),
        "output slower": (1.0, 1 + error),
    }
    questions = {name: scale_costs(stretch or last.question, *factors[name]) for name in factors}
    known = {} if stretch else {("as measured", best): last.best_figures}
    cases = [
        (name, split)
        for name, (prompts, output) in factors.items()
        for split in dict.fromkeys([best, _favoured(last, prompts / output)])
        if (name, split) not in known
    ]
    played = play_each([(questions[name], split) for name, split in cases], num_processes)
    results = known | dict(zip(cases, played, strict=True))
    return [
        Scenario(
            name,
            *factors[name],
            Round(question, {split: own for (of, split), own in results.items() if of == name}),
        )
        for name, question in questions.items()
    ]


def effort_spent(rounds: list[Round]) -> float:
    return sum(effort_of(round.question) * len(round.results) for round in rounds)


def _favoured(round: Round, tilt: float) -> Split:
    """The split to try if prompts cost `tilt` times as much, compared with output tokens."""
    best, total = round.best, sum(round.best)
    if tilt == 1 or round.best_figures.falls_behind:
        return best
    if not best.num_prefill:
        return round.ranked[:2][-1]
    weight = tilt * best.num_prefill
    shift = abs(total * weight / (weight + best.num_decode) - best.num_prefill)
    count = best.num_prefill + max(1, int(shift + 0.5)) * (1 if tilt > 1 else -1)
    # Past either end, the count wraps to no prefill workers.
    return Split(count % total, total - count % total)
