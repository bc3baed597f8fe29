"""A stand-in for the runner, in which wrong KV shows as a wrong token.

Each slot holds a hash of its token, the weights, the adapter and the slot before it. A token is
drawn from all that its sequence reads back. Python's hashes of integers are the same in every run.
"""

from baton.core.protocol.limits import Limits
from baton.core.protocol.messages import Generation
from baton.core.protocol.step import Adapter, History, Result, Sampling, Slice, Step, Token
from baton.sim.world import Violation

VOCAB_SIZE = 50
_GARBAGE = -7


class Device:
    def __init__(self, limits: Limits, hit_rate: float, weights: int) -> None:
        self.hit_rate = hit_rate
        self.adapters: dict[int, Adapter] = {}  # by slot
        self.grammars: set[str] = set()  # those that are compiled
        self._weights = weights
        self._block_size = limits.block_size
        self._memory = [[_GARBAGE] * limits.block_size for _ in range(limits.num_blocks)]
        self._num_seats = limits.num_seats
        self._host = [[_GARBAGE] * limits.block_size for _ in range(limits.num_host_blocks)]
        self._sampled: dict[int, tuple[History | None, int, int]] = {}  # whose, where and which

    @property
    def seat_buffers(self) -> dict[str, int]:
        return {"block tables": self._num_seats}

    def run(self, step: Step) -> list[Result]:
        seats = [s.seat for s in step.slices]
        if len(set(seats)) < len(seats) or max(seats) >= self._num_seats:
            raise Violation(f"a step uses seats {seats}, of {self._num_seats}")
        return [self._run_slice(s) for s in step.slices]

    def _run_slice(self, s: Slice) -> Result:
        if s.sampling and s.sampling.grammar and s.sampling.grammar not in self.grammars:
            raise Violation(f"seat {s.seat} needs a grammar that is not compiled")
        if s.adapter_slot is not None and s.adapter_slot not in self.adapters:
            raise Violation(f"seat {s.seat} needs an adapter that is not loaded")
        adapter = None if s.adapter_slot is None else self.adapters[s.adapter_slot]
        model, start, tokens = _identify(self._weights, adapter, s.is_long), s.start, s.tokens
        if not tokens:
            history, start, last = self._sampled[s.seat]
            if history is not s.history:
                raise Violation(f"a follow-on in seat {s.seat} goes on from another's token")
            if s.history and last in s.history.stop_ids:
                return Result()
            tokens = [last]
        kv = self.read(s.blocks, 0, start)
        for token in tokens:
            _extend(kv, token, model)
        end, drafts = len(kv), self._draft(s, kv, model)
        if len(kv) > len(s.blocks) * self._block_size:
            raise Violation(f"seat {s.seat} has more rows than its blocks hold")
        self.write(s.blocks, start, kv[start:])
        scores = [_score(self.read(s.blocks, 0, at), t) for at, t in enumerate(s.scored, start + 1)]
        if s.sampling is None:
            return Result(scores=tuple(scores))
        sampled = [_draw(self.read(s.blocks, 0, end), s.sampling)]
        for draft in drafts:
            if draft != sampled[-1]:
                break
            sampled.append(_draw(self.read(s.blocks, 0, end + len(sampled)), s.sampling))
        self._sampled[s.seat] = (s.history, end + len(sampled) - 1, sampled[-1])
        return Result(tuple(map(Token, sampled)), len(drafts), tuple(scores))

    def _draft(self, s: Slice, kv: list[int], model: int) -> list[int]:
        """Guesses, right as often as `hit_rate` says. Their KV goes on `kv`, right or wrong."""
        drafts: list[int] = []
        while s.sampling and s.history and len(drafts) < s.num_drafts:
            misses = hash((kv[-1], len(drafts))) % 100 >= 100 * self.hit_rate
            draft = (_draw(kv, s.sampling) + misses) % VOCAB_SIZE
            if draft in s.history.stop_ids:
                break
            drafts.append(draft)
            _extend(kv, draft, model)
        return drafts

    def read(self, blocks: tuple[int, ...], start: int, end: int) -> list[int]:
        size = self._block_size
        return [self._memory[blocks[at // size]][at % size] for at in range(start, end)]

    def write(self, blocks: tuple[int, ...], start: int, kv: list[int]) -> None:
        for at, value in enumerate(kv, start):
            self._memory[blocks[at // self._block_size]][at % self._block_size] = value

    def store(self, blocks: tuple[int, ...], slots: tuple[int, ...]) -> None:
        for block, slot in zip(blocks, slots, strict=True):
            self._host[slot] = self._memory[block].copy()

    def restore(self, blocks: tuple[int, ...], slots: tuple[int, ...]) -> None:
        for block, slot in zip(blocks, slots, strict=True):
            self._memory[block] = self._host[slot].copy()

    def scramble(self, blocks: list[int]) -> None:
        """Stale KV is often the right KV by luck, which would hide a use after free."""
        for block in blocks:
            self._memory[block] = [_GARBAGE] * self._block_size


def expected_output(
    generation: Generation, max_tokens: int, weights: int = 0, short_context: int | None = None
) -> list[int]:
    """What the request gives with a machine to itself."""
    output: list[int] = []
    while len(output) < max_tokens and not (output and output[-1] in generation.stop_ids):
        tokens = generation.prompt + output
        if not output or len(tokens) - 1 == short_context:
            kv, model = _prefill(tokens, generation.adapter, weights, short_context)
        else:
            _extend(kv, output[-1], model)
        output.append(_draw(kv, generation.sampling))
    return output


def expected_scores(
    generation: Generation, weights: int, short_context: int | None
) -> tuple[Token, ...]:
    prompt = generation.prompt
    kv, _ = _prefill(prompt, generation.adapter, weights, short_context)
    return tuple(_score(kv[:index], prompt[index]) for index in range(1, len(prompt)))


def _prefill(
    tokens: list[int], adapter: Adapter | None, weights: int, short_context: int | None
) -> tuple[list[int], int]:
    """The KV of the tokens, and the model that computed it."""
    kv: list[int] = []
    model = _identify(weights, adapter, short_context is not None and len(tokens) > short_context)
    for token in tokens:
        _extend(kv, token, model)
    return kv, model


def _identify(weights: int, adapter: Adapter | None, is_long: bool) -> int:
    return 1000 * is_long + 100 * weights + (int(adapter.digest) if adapter else 0)


def _score(kv: list[int], token: int) -> Token:
    return Token(token, -float(hash((*kv, token)) % 1000))


def _extend(kv: list[int], token: int, model: int) -> None:
    kv.append(hash((kv[-1] if kv else 0, token, model)))


def _draw(kv: list[int], sampling: Sampling) -> int:
    return hash((*kv, sampling.seed, sampling.choice)) % VOCAB_SIZE
