"""How much effort a load takes to simulate, and the stretch of it that a given effort allows.

Effort is counted, not timed, so that a plan is the same on every machine. Its unit is about a
millisecond.
"""

import math
from dataclasses import replace
from itertools import accumulate

from baton.bench.workloads import Request
from baton.plan.trial import Question, shape_of, total_tokens

_EFFORT_OF_REQUEST, _EFFORT_OF_CHUNK, _EFFORT_OF_TOKEN, _EFFORT_OF_OUTPUT = 1.4, 0.15, 2e-4, 3e-3
_LEAST_REQUESTS = 100


def effort_of(question: Question) -> float:
    """The effort of playing one split."""
    chunk = question.profile.prefill.max_num_batched_tokens
    return sum(_effort(request, chunk) for request in question.lane.requests)


def cut_stretch(question: Question, effort: float) -> Question | None:
    """The busiest run of consecutive requests with about this effort.

    None if it is most of the load.
    """
    requests, chunk = question.lane.requests, question.profile.prefill.max_num_batched_tokens
    efforts = [0.0, *accumulate(_effort(request, chunk) for request in requests)]
    count = max(_LEAST_REQUESTS, int(len(requests) * effort / efforts[-1]))
    if count > 0.75 * len(requests):
        return None
    tokens = [0, *accumulate(map(total_tokens, requests))]

    def token_rate(first: int) -> float:
        span_s = requests[first + count - 1].at_s - requests[first].at_s
        return (tokens[first + count] - tokens[first]) / span_s if span_s else math.inf

    first = max(range(len(requests) - count + 1), key=token_rate)
    start_s = requests[first].at_s
    kept = [replace(r, at_s=r.at_s - start_s) for r in requests[first : first + count]]
    return replace(question, lane=replace(question.lane, requests=kept))


def _effort(request: Request, chunk: int) -> float:
    length = shape_of(request).length
    for_prompt = length * (_EFFORT_OF_TOKEN + _EFFORT_OF_CHUNK / chunk)
    return _EFFORT_OF_REQUEST + for_prompt + request.output_len * _EFFORT_OF_OUTPUT
