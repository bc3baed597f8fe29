"""The results of a plan, and the JSON file that keeps it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict

from baton.bench.files import write_file
from baton.plan.fewest import Reserve
from baton.plan.intervals import CONFIDENCE
from baton.plan.rivals import Rival
from baton.plan.rounds import Round
from baton.plan.sensitivity import Scenario
from baton.plan.trial import Question, Split

FORMAT = "baton-plan"
VERSION = 1


@dataclass
class Answer:
    question: Question
    share: float  # of the requests that should meet the targets
    cost_error: float
    rounds: list[Round] = field(default_factory=list)  # The last round gives the recommendation.
    rivals: list[Rival] = field(default_factory=list)
    scenarios: list[Scenario] = field(default_factory=list)
    # Only a search for the fewest workers fills in the rest.
    counts: dict[int, Round] = field(default_factory=dict)
    sampling_reserve: Reserve | None = None
    cost_reserve: Reserve | None = None
    problem: str | None = None  # why no number of workers serves the load


def write_answer(path: Path, answer: Answer) -> None:
    question, last = answer.question, answer.rounds[-1] if answer.rounds else None
    content = {
        "format": FORMAT,
        "version": VERSION,
        "model": question.profile.model,
        "workload": question.name,
        "targets_ms": question.targets_ms,
        "attainment": answer.share,
        "confidence": CONFIDENCE,
        "cost_error": answer.cost_error,
        "recommended": last and _result(last, last.best),
        "problem": answer.problem,
        "rivals": [vars(rival) | {"split": _split(rival.split)} for rival in answer.rivals],
        "scenarios": [
            {"name": s.name, "prompt_factor": s.prompt_factor, "output_factor": s.output_factor}
            | _round(s.round)
            for s in answer.scenarios
        ],
        "rounds": [_round(round) for round in answer.rounds],
        "counts": [_round(round) for _, round in sorted(answer.counts.items())],
        "sampling_reserve": _reserve(answer.sampling_reserve),
        "cost_reserve": _reserve(answer.cost_reserve),
    }
    write_file(path, msgspec.json.format(msgspec.json.encode(content)))


def _split(split: Split) -> dict[str, int]:
    return {"num_workers": sum(split), **split._asdict()}


def _result(round: Round, split: Split) -> dict[str, Any]:
    figures = asdict(round.results[split])
    del figures["batch_goodputs"]
    return {"split": _split(split), **figures}


def _round(round: Round) -> dict[str, Any]:
    results = [_result(round, split) for split in round.ranked]
    return {"num_requests": len(round.question.lane.requests), "results": results}


def _reserve(reserve: Reserve | None) -> dict[str, Any] | None:
    if reserve is None:
        return None
    return vars(reserve) | {"split": reserve.split and _split(reserve.split)}
