"""What the engine asks of a runner, and what it gets back.

A step is plain data, which shares nothing with the engine and survives serialising. The runner
keeps the tokens of each seat's sequence: it gets them once, in `NewSeat`, and appends what it
samples. A `Slice` therefore names only positions, and may name one whose token an earlier step has
yet to sample.
"""

from enum import StrEnum, auto

from msgspec import Struct

NO_BLOCK = -1
"""Stands in a block table for a block that has left the window."""

NO_TOKEN = -1
"""Stands for a token that is not known. The kernels give it for logits that are not finite."""


class Blocks(Struct, frozen=True, array_like=True):
    """Blocks of one sequence, by what they hold."""

    tables: tuple[tuple[int, ...], ...]  # one for each of `Limits.windows`
    state: tuple[int, ...] = ()  # The recurrent state fills these, one after the other.

    @property
    def all(self) -> tuple[int, ...]:
        return tuple([b for part in (*self.tables, self.state) for b in part if b != NO_BLOCK])


class Snapshot(Struct, frozen=True, array_like=True):
    """The recurrent state of a sequence after its first `position` tokens."""

    position: int
    blocks: tuple[int, ...]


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
    allowed_ids: tuple[int, ...] = ()  # Empty allows every token.
    min_tokens: int = 0
    grammar: str | None = None  # in llguidance's format


class Adapter(Struct, frozen=True):
    """A LoRA adapter. A worker reads it when first needed, so it has no list to keep or lose."""

    name: str
    path: str
    digest: str  # of its files


class NewSeat(Struct, frozen=True, kw_only=True):
    """The sequence that takes a seat. A runner builds all that it knows of a request from this."""

    seat: int
    tokens: list[int]  # the prompt, and any earlier output; for a fetch, also its next token
    num_prompt_tokens: int
    sampling: Sampling | None = None  # None on a prefill worker, which only computes KV
    stop_ids: frozenset[int] = frozenset()
    adapter_slot: int | None = None
    is_long: bool = False  # The sequence uses long rope's second set of frequencies.


class Slice(Struct, frozen=True):
    """One sequence's share of a step: compute the KV of `num_tokens` tokens from `start` on.

    The engine plans as if every earlier step gives all the tokens that it may. If one gave fewer,
    `start` lies beyond the sequence's last token, and the runner goes on from that token instead.

    Recurrent state starts from zero at position 0, from the snapshot at the true start if there is
    one, and otherwise from where the seat's last slice left it. The runner writes each snapshot
    that the rows reach. A rejected draft may spoil one, which is written again when the sequence
    truly gets there. After a slice without drafts, `blocks.state` has the last state.
    """

    seat: int
    blocks: Blocks  # The tables are whole. An entry never changes, except to NO_BLOCK.
    start: int
    num_tokens: int
    samples: bool = False  # whether the token after these is wanted
    num_drafts: int = 0  # how many guesses the runner may append, and verify in the same pass
    num_prompt_logprobs: int = 0  # how many prompt tokens, from start + 1 on, get logprobs
    snapshots: tuple[Snapshot, ...] = ()

    @property
    def end(self) -> int:
        return self.start + self.num_tokens

    @property
    def max_rows(self) -> int:
        return self.num_tokens + self.num_drafts


class Step(Struct, frozen=True, kw_only=True):
    """The runner empties the released seats, fills the admitted ones, and then runs the slices."""

    id: int = 0
    released: tuple[int, ...] = ()
    admitted: tuple[NewSeat, ...] = ()
    slices: tuple[Slice, ...] = ()
    core_weight: float = 1.0  # its claim to cores that other workers want too


class Token(Struct, frozen=True, array_like=True):
    """A sampled token. Log-probabilities are the model's own, before temperature and cuts."""

    id: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()
    rank: int | None = None  # among all tokens, from 1; only with a logprob


class Failure(StrEnum):
    """Why a sequence can have no next token."""

    NOT_FINITE = auto()
    GRAMMAR = auto()


class Result(Struct, frozen=True):
    """The result of one slice. It is empty if an earlier step ended the sequence."""

    tokens: tuple[Token, ...] = ()  # the accepted drafts and one more; a stop token is the last
    num_drafted: int = 0
    prompt_logprobs: tuple[Token, ...] = ()
    error: Failure | None = None  # It ends the sequence after `tokens`.
    is_deferred: bool = False  # The last row was left out, since its grammar mask is not ready.
