"""A stand-in for the runner, in which wrong KV shows as a wrong token.

Each slot holds a hash of its token and of the slot before it, and a token is drawn from all that
its sequence reads back. Python's hashes of integers are the same in every run.
"""

from baton.core.limits import Limits
from baton.core.messages import Generation
from baton.core.step import Sampling, Step, Token
from baton.sim.scenario import VOCAB_SIZE
from baton.sim.world import Violation

_GARBAGE = -7


class Device:
    def __init__(self, limits: Limits) -> None:
        self._block_size = limits.block_size
        self._memory = [[_GARBAGE] * limits.block_size for _ in range(limits.num_blocks)]
        self._num_seats = limits.num_seats

    @property
    def seat_buffers(self) -> dict[str, int]:
        return {"block tables": self._num_seats}

    def run(self, step: Step) -> list[Token]:
        seats = [s.seat for s in step.slices]
        if len(set(seats)) < len(seats) or max(seats) >= self._num_seats:
            raise Violation(f"a step uses seats {seats}, of {self._num_seats}")
        tokens = []
        for s in step.slices:
            kv = self.read(s.blocks, 0, s.start)
            for token in s.tokens:
                _extend(kv, token)
            self.write(s.blocks, s.start, kv[s.start :])
            for offset, token in enumerate(s.scored, s.start + 1):
                tokens.append(_score(self.read(s.blocks, 0, offset), token))
            if s.sampling is not None:
                tokens.append(Token(_draw(self.read(s.blocks, 0, s.end), s.sampling)))
        return tokens

    def read(self, blocks: tuple[int, ...], start: int, end: int) -> list[int]:
        size = self._block_size
        return [self._memory[blocks[at // size]][at % size] for at in range(start, end)]

    def write(self, blocks: tuple[int, ...], start: int, kv: list[int]) -> None:
        for at, value in enumerate(kv, start):
            self._memory[blocks[at // self._block_size]][at % self._block_size] = value

    def scramble(self, blocks: list[int]) -> None:
        """Stale KV is often the right KV by luck, which would hide a use after free."""
        for block in blocks:
            self._memory[block] = [_GARBAGE] * self._block_size


def expected_output(generation: Generation, max_tokens: int) -> list[int]:
    """What the request gives with a machine to itself."""
    kv: list[int] = []
    for token in generation.prompt:
        _extend(kv, token)
    output: list[int] = []
    while len(output) < max_tokens and not (output and output[-1] in generation.stop_ids):
        output.append(_draw(kv, generation.sampling))
        _extend(kv, output[-1])
    return output


def expected_scores(prompt: list[int]) -> tuple[Token, ...]:
    kv: list[int] = []
    for token in prompt:
        _extend(kv, token)
    return tuple(_score(kv[:index], prompt[index]) for index in range(1, len(prompt)))


def _score(kv: list[int], token: int) -> Token:
    return Token(token, -float(hash((*kv, token)) % 1000))


def _extend(kv: list[int], token: int) -> None:
    kv.append(hash((kv[-1] if kv else 0, token)))


def _draw(kv: list[int], sampling: Sampling) -> int:
    return hash((*kv, sampling.seed, sampling.choice)) % VOCAB_SIZE
