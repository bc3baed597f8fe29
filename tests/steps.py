"""Steps for a runner that has no engine."""

import random

from torch import Tensor

from baton.cache_spec import CacheSpec
from baton.core.protocol.limits import Limits
from baton.core.protocol.step import Blocks, NewSeat, Sampling, Slice, Step
from baton.runner.runner import Runner
from tests.vocabulary import EOS

LIMITS = Limits(
    max_model_len=128,
    max_num_seqs=1,
    max_num_batched_tokens=128,
    block_size=16,
    num_blocks=8,
    max_inflight_loads=1,
    max_queued_requests=1,
    min_remote_tokens=1,
)


def begin_at(
    seat: int,
    blocks: tuple[int, ...],
    tokens: list[int],
    start: int = 0,
    sampling: Sampling | None = None,
    *,
    num_prompt_tokens: int | None = None,
    num_drafts: int = 0,
    is_scored: bool = False,
) -> tuple[NewSeat, Slice]:
    """A sequence that takes a seat with its KV written up to `start`, and computes the rest."""
    new = NewSeat(
        seat=seat,
        tokens=tokens,
        num_prompt_tokens=num_prompt_tokens or len(tokens),
        sampling=sampling or Sampling(logprobs=3),
        stop_ids=frozenset({EOS}) if sampling and sampling.min_tokens else frozenset(),
    )
    num_rows = len(tokens) - start
    samples, num_logprobs = sampling is not None, (num_rows - 1) * is_scored
    return new, Slice(seat, Blocks((blocks,)), start, num_rows, samples, num_drafts, num_logprobs)


def step_of(sequences: list[tuple[NewSeat, Slice]]) -> Step:
    admitted, slices = zip(*sequences, strict=True)
    return Step(admitted=admitted, slices=slices)


def next_step(step: Step) -> Step:
    """Each sequence of `step` goes on with the token that it has sampled there."""
    return Step(slices=tuple(Slice(s.seat, s.blocks, s.end, 1, samples=True) for s in step.slices))


def planes_of(runner: Runner) -> list[Tensor]:
    return [plane for cache in runner.pool.caches for plane in cache.planes.values()]


def scatter_blocks(spec: CacheSpec, num_tokens: int, block_size: int) -> Blocks:
    """One sequence's blocks, in a random order, which fill the start of a pool."""
    width, num_tables = -(-num_tokens // block_size), len(spec.windows)
    count = num_tables * width + spec.count_state_blocks(block_size)
    blocks = tuple(random.Random(0).sample(range(count), count))
    tables = tuple(blocks[i * width : (i + 1) * width] for i in range(num_tables))
    return Blocks(tables, blocks[num_tables * width :])
