"""What a front end has served lately: the last minutes in figures, and the last requests."""

import time
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from functools import reduce
from itertools import islice
from typing import Any

from msgspec import to_builtins

from baton.core.protocol.events import AttemptSpan, StreamEnded, Timing
from baton.core.protocol.messages import Generation
from baton.core.router.placement import Stream

INTERVAL_S = 2
_NUM_INTERVALS = 150
_NUM_REMEMBERED = 1024


@dataclass
class _Interval:
    index: int  # on the monotonic clock
    num_prompt_tokens: int = 0
    num_output_tokens: int = 0
    first_gaps_s: list[float] = field(default_factory=list)
    later_gaps_s: list[float] = field(default_factory=list)

    def figures(self) -> dict[str, Any]:
        return {
            "prompt_tokens_per_s": self.num_prompt_tokens / INTERVAL_S,
            "output_tokens_per_s": self.num_output_tokens / INTERVAL_S,
            "ttft_s": _percentiles(self.first_gaps_s),
            "itl_s": _percentiles(self.later_gaps_s),
        }


class Activity:
    def __init__(self) -> None:
        self._current = _Interval(_index_now())
        self._past: deque[dict[str, Any]] = deque(maxlen=_NUM_INTERVALS)
        self._ended: OrderedDict[str, dict[str, Any]] = OrderedDict()  # by response id

    @property
    def num_ended(self) -> int:
        return len(self._ended)

    def forget(self, id: str) -> None:
        """A replay has the id of the stream that it continues, and takes its place."""
        self._ended.pop(id, None)

    def count_tokens(
        self, generation: Generation, num_tokens: int, gap_s: float, *, is_first: bool
    ) -> None:
        interval = self._catch_up()
        interval.num_output_tokens += num_tokens
        (interval.first_gaps_s if is_first else interval.later_gaps_s).append(gap_s)
        if is_first and generation.sampling.choice == 0:
            interval.num_prompt_tokens += len(generation.prompt)

    def count_ending(self, generation: Generation, ended: StreamEnded, num_tokens: int) -> None:
        entry = _describe(generation, ended.timing, num_tokens, ended.num_cached)
        entry |= _describe_attempts(ended.num_resumes, ended.attempts)
        entry |= {"outcome": ended.outcome.reason, "message": ended.outcome.message}
        sibling = self._ended.get(entry["id"])
        self._ended[entry["id"]] = _join(sibling, entry) if sibling else entry
        if len(self._ended) > _NUM_REMEMBERED:
            self._ended.popitem(last=False)

    def history(self) -> list[dict[str, Any]]:
        """The intervals that are over, the oldest first."""
        self._catch_up()
        return list(self._past)

    def newest(self, count: int) -> list[dict[str, Any]]:
        return list(islice(reversed(self._ended.values()), count))

    def find(self, name: str) -> dict[str, Any] | None:
        """The newest ended request with this response id or client's id."""
        newest_first = reversed(self._ended.values())
        return next((e for e in newest_first if name in (e["id"], e["client_id"])), None)

    def _catch_up(self) -> _Interval:
        index = _index_now()
        if num_over := min(index - self._current.index, _NUM_INTERVALS + 1):
            self._past.append(self._current.figures())
            self._past.extend([_Interval(index).figures()] * (num_over - 1))
            self._current = _Interval(index)
        return self._current


def describe_open(streams: list[Stream], now: float) -> dict[str, Any]:
    """A request's open choices, in the terms of a request that has ended."""
    entries = (
        _describe(s.generation, s.timing(now), len(s.output), s.num_cached)
        | _describe_attempts(s.num_resumes, s.describe_attempts(now))
        for s in streams
    )
    return reduce(_join, (entry | {"outcome": None, "message": ""} for entry in entries))


def _describe(
    generation: Generation, timing: Timing, num_tokens: int, num_cached: int
) -> dict[str, Any]:
    is_first = generation.sampling.choice == 0  # The others share its prompt.
    return {
        "id": generation.labels.response_id,
        "client_id": generation.labels.client_id,
        "duration_s": round(timing.total_s, 6),
        "ttft_s": round(timing.total_s - timing.decode_s, 6) if num_tokens else None,
        "usage": {
            "prompt": len(generation.prompt) * is_first,
            "cached": num_cached * is_first,
            "output": num_tokens,
        },
    }


def _describe_attempts(num_resumes: int, attempts: tuple[AttemptSpan, ...]) -> dict[str, Any]:
    return {"resumes": num_resumes, "attempts": to_builtins(list(attempts))}


def _join(a: dict[str, Any], b: dict[str, Any]) -> dict[str, Any]:
    """Merges two choices of one request. A choice that was cut short gives the outcome."""
    ttfts = [entry["ttft_s"] for entry in (a, b) if entry["ttft_s"] is not None]
    return (a if a["message"] else b) | {
        "duration_s": max(a["duration_s"], b["duration_s"]),
        "resumes": a["resumes"] + b["resumes"],
        "attempts": max(a["attempts"], b["attempts"], key=len),
        "ttft_s": min(ttfts, default=None),
        "usage": {name: count + b["usage"][name] for name, count in a["usage"].items()},
    }


def _percentiles(values: list[float]) -> dict[str, float] | None:
    if not values:
        return None
    values.sort()
    return {f"p{p}": round(values[len(values) * p // 100], 6) for p in (50, 99)}


def _index_now() -> int:
    return int(time.monotonic() // INTERVAL_S)
