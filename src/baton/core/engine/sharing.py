"""Decides how much of the cores a step claims, on a machine whose workers lend each other theirs.

A worker that computes alone has all the cores. Workers that compute at the same time divide them by
the weights of their steps, and a step of prompts has the weight 1. So only streams have a choice:

- A larger weight gives shorter gaps between tokens.
- A smaller weight lets the prompts that queue on prefill end sooner. Their streams then join the
  same steps, and each pass over the model's weights yields more tokens.

Streams take a weight of 2, unless the prompts that wait outnumber them. Then each request counts
alike, but the streams still take what keeps their gaps within five times a lone stream's. With a
target for the gaps, they take just what meets it. For example, a lone stream's step takes 20 ms on
all cores, and a step of four streams takes 30 ms:

    prompts in prefill     weight                      share     gap
    1                      4/1, cut to 2               2/3       45 ms
    4                      4/4                         1/2       60 ms
    16                     4/16, raised to 3/7         3/10      100 ms
"""

from baton.core.protocol.limits import Limits

MAX_WEIGHT = 2.0
"""Above this, the gaps hardly shrink, and time is lost on the serial part of each decode step."""

MAX_STRETCH = 5.0
_MIN_WEIGHT = 0.25


def weigh_streams(limits: Limits, streams_per_prompt: float, step_s: float, gap_s: float) -> float:
    """The weight of a step that takes `step_s` on all the cores, and should end within `gap_s`."""
    if step_s >= gap_s:
        return MAX_WEIGHT
    needed = (limits.num_sharing - 1) * step_s / (gap_s - step_s)
    return min(max(streams_per_prompt, needed, _MIN_WEIGHT), MAX_WEIGHT)


def share_of(limits: Limits, weight: float, others_weight: float) -> float:
    """The share of the cores that a step gets while every other worker claims `others_weight`."""
    return weight / (weight + (limits.num_sharing - 1) * others_weight)
