"""Steps for a runner that has no engine."""

from baton.core.protocol.step import NewSeat, Sampling, Slice, Step
from tests.tiny import EOS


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
    return new, Slice(seat, blocks, start, num_rows, samples, num_drafts, num_logprobs)


def step_of(sequences: list[tuple[NewSeat, Slice]]) -> Step:
    admitted, slices = zip(*sequences, strict=True)
    return Step(admitted=admitted, slices=slices)


def next_step(step: Step) -> Step:
    """Each sequence of `step` goes on with the token that it has sampled there."""
    return Step(slices=tuple(Slice(s.seat, s.blocks, s.end, 1, samples=True) for s in step.slices))
