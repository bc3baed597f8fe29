"""What the engine asks of a runner, and what it gets back."""

from msgspec import Struct


class Sampling(Struct, frozen=True, kw_only=True):
    """How to draw a token. Randomness is a function of (seed, choice, position) alone."""

    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    min_p: float = 0.0
    seed: int = 0  # signed, 64 bits
    choice: int = 0
    logprobs: int | None = None  # how many alternatives to report; None reports nothing
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0
    grammar: str | None = None  # in llguidance's format


class Adapter(Struct, frozen=True):
    """A LoRA adapter. A worker reads it when first needed, so it has no list to keep or lose."""

    name: str
    path: str
    digest: str  # of its files


class History(Struct, frozen=True):
    """What penalties, grammars and drafts depend on. A runner rebuilds its state from this alone.

    Each admission of a request has its own, by which the runner knows a seat's new occupant.
    """

    tokens: list[int]  # the request's own list, which only ever grows
    num_prompt_tokens: int
    stop_ids: frozenset[int]


class Slice(Struct, frozen=True):
    """One request's share of a step: compute the KV of `tokens`, which begin at `start`.

    Without tokens it is a follow-on: it takes the last token that the runner sampled for the seat.
    That lies at `start`, or earlier by as many drafts as have missed since this was planned.
    """

    seat: int
    blocks: tuple[int, ...]
    start: int
    tokens: list[int]
    sampling: Sampling | None  # set where the token after these is wanted
    history: History | None = None
    num_drafts: int = 0  # how many guesses the runner may append, and check in the same pass
    scored: tuple[int, ...] = ()  # prompt tokens whose logprobs are wanted, from start + 1 on
    num_top: int = 0  # and how many alternatives to each
    adapter_slot: int | None = None
    is_long: bool = False  # The sequence uses long rope's second set of frequencies.

    @property
    def end(self) -> int:
        return self.start + (len(self.tokens) or 1)

    @property
    def max_rows(self) -> int:
        return (len(self.tokens) or 1) + self.num_drafts


class Step(Struct, frozen=True):
    id: int
    slices: list[Slice]


class Token(Struct, frozen=True, array_like=True):
    """A sampled token. Log-probabilities are the model's own, before temperature and cuts."""

    id: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()


class Result(Struct, frozen=True):
    """What came of a slice. A follow-on is empty if its sequence had ended."""

    tokens: tuple[Token, ...] = ()  # the drafts that hit, and one more; a stop or failure is last
    num_drafted: int = 0
    scores: tuple[Token, ...] = ()


NO_TOKEN = -1
GRAMMAR_FAILED = -2
FAILURES = {
    NO_TOKEN: "The model's logits were not finite; a wider --kv-cache-dtype may help.",
    GRAMMAR_FAILED: "The grammar became too complex to follow, or allows no next token.",
}
"""The ids that a runner returns in place of a token."""
