"""A stand-in for a model, in which a wrong cache shows as a wrong token.

Each token updates the recurrent state, and adds a hash to each group's KV. That hash covers the
token, the weights, the adapter, the state, and the newest and the oldest KV in the group's window.
A token is drawn from the state and all KV in the windows. Python's hashes of integers are the same
in every run.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise

from baton.core.protocol.messages import Generation
from baton.core.protocol.step import Adapter, Sampling, Token

VOCAB_SIZE = 50


@dataclass(frozen=True)
class Model:
    windows: tuple[int | None, ...] = (None,)  # of each group of layers
    state_size: int = 0  # the integers in its recurrent state
    short_context: int | None = None  # with long rope
    weights: int = 0  # Models with different numbers give different tokens.
    has_drafter: bool = False  # Its KV at each position depends on the next token.

    def identify(self, adapter: Adapter | None, is_long: bool) -> int:
        return 1000 * is_long + 100 * self.weights + (int(adapter.digest) if adapter else 0)


PLAIN = Model()


@dataclass
class Sequence:
    model: Model
    variant: int  # from `Model.identify`
    kv: list[list[int]]  # for each group
    state: list[int]

    def advance(self, token: int) -> None:
        self.state = [hash((part, i, token, self.variant)) for i, part in enumerate(self.state)]
        for group, (kv, window) in enumerate(zip(self.kv, self.model.windows, strict=True)):
            oldest = max(0, len(kv) + 1 - window) if window else 0
            seen = (kv[oldest], kv[-1]) if oldest < len(kv) else ()
            kv.append(hash((*seen, *self.state, group, token, self.variant)))

    def draw(self, sampling: Sampling) -> int:
        return hash((self._summarize(), sampling.seed, sampling.choice)) % VOCAB_SIZE

    def score(self, token: int) -> Token:
        return Token(token, -float(hash((self._summarize(), token)) % 1000))

    def _summarize(self) -> int:
        pairs = zip(self.kv, self.model.windows, strict=True)
        return hash((*self.state, *(tuple(kv[-window:] if window else kv) for kv, window in pairs)))


def expected_output(generation: Generation, max_tokens: int, model: Model = PLAIN) -> list[int]:
    return list(islice(generate(generation, model), max_tokens))


def generate(generation: Generation, model: Model) -> Iterator[int]:
    """The reference output: the tokens that the request would get if it ran alone."""
    tokens = list(generation.prompt)
    while True:
        if len(tokens) == len(generation.prompt) or len(tokens) - 1 == model.short_context:
            sequence = _start(model, generation.adapter, len(tokens))
            for token in tokens[:-1]:
                sequence.advance(token)
        sequence.advance(tokens[-1])
        tokens.append(sequence.draw(generation.sampling))
        yield tokens[-1]
        if tokens[-1] in generation.stop_ids:
            return


def expected_prompt_logprobs(generation: Generation, model: Model) -> tuple[Token, ...]:
    prompt, scores = generation.prompt, []
    sequence = _start(model, generation.adapter, len(prompt))
    for token, following in pairwise(prompt):
        sequence.advance(token)
        scores.append(sequence.score(following))
    return tuple(scores)


def _start(model: Model, adapter: Adapter | None, length: int) -> Sequence:
    is_long = model.short_context is not None and length > model.short_context
    empty: list[list[int]] = [[] for _ in model.windows]
    return Sequence(model, model.identify(adapter, is_long), empty, [0] * model.state_size)
