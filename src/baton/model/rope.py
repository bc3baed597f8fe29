"""Rotary position embeddings, and the ways of stretching them to a longer context.

Pair i of a head turns by the angle position * frequency[i]. Every scaling comes down to dividing
each frequency by a number of its own, and multiplying the result by one magnitude.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from baton.errors import Unsupported

Options = dict[str, Any]


@dataclass(frozen=True)
class Rope:
    num_pairs: int  # The first 2 * num_pairs elements of a head turn, and the others do not.
    theta: float  # Before scaling, frequency[i] is theta ** (-i / num_pairs).
    scaling: str = "default"
    divisors: tuple[float, ...] | None = None
    magnitude: float = 1.0
    # Long rope has other divisors for all positions of a sequence longer than `short_context`.
    short_context: int | None = None
    long_divisors: tuple[float, ...] | None = None
    stretched_context: int = field(default=0, compare=False)  # the length that YaRN is meant for

    def divided(self, divisors: list[float]) -> "Rope":
        pairs = zip(self.divisors or (1.0,) * self.num_pairs, divisors, strict=True)
        return replace(self, scaling="from a table", divisors=tuple(a * b for a, b in pairs))

    def __str__(self) -> str:
        slowest = f" (up to {max(self.divisors):g}x)" if self.divisors else ""
        return f"theta {self.theta:g} on {self.num_pairs} pairs, scaling {self.scaling}{slowest}"


def read_rope(options: Options, head_dim: int, max_positions: int) -> Rope:
    """`options` are a config's rope_parameters."""
    kind = options.get("rope_type", "default")
    width = int(head_dim * (options.get("partial_rotary_factor") or 1))
    if width % 2 or not 0 < width <= head_dim:
        raise Unsupported(f"head_dim {head_dim}, of which {width} elements rotate,")
    if kind == "proportional":  # All elements form pairs, but only the first pairs turn.
        turning = (float(options.get("factor") or 1),) * (width // 2)
        divisors = turning + (math.inf,) * ((head_dim - width) // 2)
        return Rope(head_dim // 2, float(options["rope_theta"]), kind, divisors)
    if kind not in _SCALINGS:
        raise Unsupported(f"rope_type {kind!r}")
    if kind != "default" and options.get("factor") is None:
        options = options | {"factor": max_positions / options["original_max_position_embeddings"]}
    return _SCALINGS[kind](Rope(width // 2, float(options["rope_theta"]), kind), options)


def yarn_boost(factor: float, strength: float) -> float:
    """How much YaRN enlarges queries and keys, to keep attention sharp in a stretched context."""
    return 1 + strength * math.log(max(factor, 1)) / 10


def _linear(rope: Rope, options: Options) -> Rope:
    return replace(rope, divisors=(float(options["factor"]),) * rope.num_pairs)


def _llama3(rope: Rope, options: Options) -> Rope:
    """Pairs that turn only a few times within the original context are slowed down."""
    few, many = options["low_freq_factor"], options["high_freq_factor"]
    most_turns = options["original_max_position_embeddings"] / (2 * math.pi)
    turns = (most_turns * rope.theta ** (-i / rope.num_pairs) for i in range(rope.num_pairs))
    return _blend(rope, options["factor"], [(many - count) / (many - few) for count in turns])


def _yarn(rope: Rope, options: Options) -> Rope:
    """Like Llama 3's scaling, but the blend is linear in the pair's index, not in its turns."""
    factor, context = options["factor"], options["original_max_position_embeddings"]

    def pair_with(turns: float) -> float:
        return rope.num_pairs * math.log(context / (2 * math.pi * turns), rope.theta)

    boost = partial(yarn_boost, factor)
    first, last = (
        pair_with(options.get("beta_fast") or 32),
        pair_with(options.get("beta_slow") or 1),
    )
    if options.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * rope.num_pairs - 1)
    shares = [(i - first) / (last - first or 1e-3) for i in range(rope.num_pairs)]
    if (magnitude := options.get("attention_factor")) is None:
        above, below = options.get("mscale"), options.get("mscale_all_dim")
        magnitude = boost(above) / boost(below) if above and below else boost(1)
    rope = _blend(rope, factor, shares)
    return replace(rope, magnitude=float(magnitude), stretched_context=int(factor * context))


def _long_rope(rope: Rope, options: Options) -> Rope:
    short, long = (tuple(map(float, options[name])) for name in ("short_factor", "long_factor"))
    if not len(short) == len(long) == rope.num_pairs:
        raise Unsupported(f"a short_factor or long_factor without {rope.num_pairs} values")
    context = options["original_max_position_embeddings"]
    if (magnitude := options.get("attention_factor")) is None:
        magnitude = math.sqrt(1 + math.log(max(options["factor"], 1), context))
    return replace(
        rope, divisors=short, magnitude=float(magnitude), short_context=context, long_divisors=long
    )


def _blend(rope: Rope, factor: float, shares: list[float]) -> Rope:
    """Interpolate each frequency between itself (share 0) and itself / `factor` (share 1)."""
    clipped = (min(max(share, 0), 1) for share in shares)
    return replace(rope, divisors=tuple(1 / (1 - share + share / factor) for share in clipped))


_SCALINGS: dict[str, Callable[[Rope, Options], Rope]] = {
    "default": lambda rope, options: rope,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _long_rope,
}
