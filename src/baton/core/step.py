"""What the engine asks of a runner, and what it gets back."""

from msgspec import Struct


class Sampling(Struct, frozen=True, kw_only=True):
    """How to draw a token. Randomness is a function of (seed, choice, position) alone."""

    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    seed: int = 0  # signed, 64 bits
    choice: int = 0
    logprobs: int | None = None  # how many alternatives to report; None reports nothing


class Slice(Struct, frozen=True):
    """One request's share of a step: compute the KV of `tokens`, which begin at `start`."""

    seat: int
    blocks: tuple[int, ...]
    start: int
    tokens: list[int]
    sampling: Sampling | None  # set where the token after these is wanted

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Step(Struct, frozen=True):
    id: int
    slices: list[Slice]


class Token(Struct, frozen=True, array_like=True):
    """A sampled token. Log-probabilities are the model's own, before temperature and cuts."""

    id: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()


NO_TOKEN = -1
"""The id that a runner returns where the logits held NaN or infinity."""
