"""A stand-in for the runner, in which wrong KV shows as a wrong token.

Each slot holds a hash of its token, the weights, the adapter and the slot before it. A token is
drawn from all that its sequence reads back. Python's hashes of integers are the same in every run.
"""

from dataclasses import dataclass

from baton.core.protocol.limits import Limits
from baton.core.protocol.messages import Generation
from baton.core.protocol.step import Adapter, NewSeat, Result, Sampling, Slice, Step, Token
from baton.sim.world import Violation

VOCAB_SIZE = 50
_GARBAGE = -7


@dataclass
class _Seat:
    new: NewSeat
    tokens: list[int]
    has_ended: bool = False


class Device:
    def __init__(self, limits: Limits, acceptance_rate: float, weights: int) -> None:
        self.acceptance_rate = acceptance_rate
        self.adapters: dict[int, Adapter] = {}  # by slot
        self.grammars: set[str] = set()  # those that are compiled
        self._weights = weights
        self.block_size = limits.block_size
        self._memory = [[_GARBAGE] * limits.block_size for _ in range(limits.num_blocks)]
        self._host = [[_GARBAGE] * limits.block_size for _ in range(limits.num_host_blocks)]
        self._seats: list[_Seat | None] = [None] * limits.num_seats

    @property
    def seat_buffers(self) -> dict[str, int]:
        return {"sequences": len(self._seats)}

    def computes(self, step: Step, token: int) -> bool:
        """Whether the step, if it ran now, would compute this token."""
        known = {seat.new.seat: seat.tokens for seat in self._seats if seat}
        known |= {new.seat: new.tokens for new in step.admitted}
        return any(token in known.get(s.seat, [])[s.start : s.end] for s in step.slices)

    def run(self, step: Step) -> list[Result]:
        self._take_seats(step)
        return [self._run_slice(s, step.id) for s in step.slices]

    def abandon(self, step: Step) -> list[Result]:
        """Stop halfway, and leave wrong KV in the step's rows."""
        self._take_seats(step)
        for s in step.slices:
            self.spoil(s.blocks, s.start, s.start + s.max_rows)
        return [Result()] * len(step.slices)

    def _take_seats(self, step: Step) -> None:
        seats = [s.seat for s in step.slices]
        if len(set(seats)) < len(seats) or max(seats) >= len(self._seats):
            raise Violation(f"a step uses seats {seats}, of {len(self._seats)}")
        for seat in step.released:
            self._seats[seat] = None
        for new in step.admitted:
            if self._seats[new.seat]:
                raise Violation(f"seat {new.seat} is given away before it was released")
            if new.sampling and new.sampling.grammar not in (None, *self.grammars):
                raise Violation(f"seat {new.seat} needs a grammar that is not compiled")
            self._seats[new.seat] = _Seat(new, new.tokens)

    def _run_slice(self, s: Slice, step_id: int) -> Result:
        if (seat := self._seats[s.seat]) is None:
            raise Violation(f"a step runs seat {s.seat}, which is empty")
        if seat.has_ended:
            return Result()
        new, start = seat.new, min(s.start, len(seat.tokens) - 1)
        if new.adapter_slot is not None and new.adapter_slot not in self.adapters:
            raise Violation(f"seat {s.seat} needs an adapter that is not loaded")
        adapter = None if new.adapter_slot is None else self.adapters[new.adapter_slot]
        model = _identify(self._weights, adapter, new.is_long)
        is_deferred = s.samples and _lacks_mask(seat, step_id)
        sampling = new.sampling if s.samples and not is_deferred else None
        kv = self.read(s.blocks, 0, start)
        for token in seat.tokens[start : start + s.num_tokens - is_deferred]:
            _extend(kv, token, model)
        end, drafts = len(kv), self._draft(new, s.num_drafts if sampling else 0, kv, model)
        if len(kv) > len(s.blocks) * self.block_size:
            raise Violation(f"seat {s.seat} has more rows than its blocks hold")
        self.write(s.blocks, start, kv[start:])
        positions = range(start + 1, start + 1 + s.num_prompt_logprobs)
        logprobs = tuple(_score(self.read(s.blocks, 0, at), seat.tokens[at]) for at in positions)
        if sampling is None:
            return Result(prompt_logprobs=logprobs, is_deferred=is_deferred)
        sampled = [_draw(self.read(s.blocks, 0, end), sampling)]
        for draft in drafts:
            if draft != sampled[-1]:
                break
            sampled.append(_draw(self.read(s.blocks, 0, end + len(sampled)), sampling))
        seat.tokens += sampled
        seat.has_ended = sampled[-1] in new.stop_ids
        return Result(tuple(map(Token, sampled)), len(drafts), logprobs)

    def _draft(self, new: NewSeat, num_drafts: int, kv: list[int], model: int) -> list[int]:
        """Guesses, right as often as `acceptance_rate` says. Right or wrong, they extend `kv`."""
        drafts: list[int] = []
        while new.sampling and len(drafts) < num_drafts:
            misses = hash((kv[-1], len(drafts))) % 100 >= 100 * self.acceptance_rate
            draft = (_draw(kv, new.sampling) + misses) % VOCAB_SIZE
            if draft in new.stop_ids:
                break
            drafts.append(draft)
            _extend(kv, draft, model)
        return drafts

    def read(self, blocks: tuple[int, ...], start: int, end: int) -> list[int]:
        size = self.block_size
        return [self._memory[blocks[at // size]][at % size] for at in range(start, end)]

    def write(self, blocks: tuple[int, ...], start: int, kv: list[int]) -> None:
        for at, value in enumerate(kv, start):
            self._memory[blocks[at // self.block_size]][at % self.block_size] = value

    def spoil(self, blocks: tuple[int, ...], start: int, end: int) -> None:
        self.write(blocks, start, [_GARBAGE] * (end - start))

    def pad(self, blocks: tuple[int, ...], start: int) -> tuple[int, ...]:
        """Make a whole block table of blocks whose first holds token `start`."""
        return (len(self._memory),) * (start // self.block_size) + blocks

    def store(self, blocks: tuple[int, ...], slots: tuple[int, ...]) -> None:
        for block, slot in zip(blocks, slots, strict=True):
            self._host[slot] = self._memory[block].copy()

    def restore(self, blocks: tuple[int, ...], slots: tuple[int, ...]) -> None:
        for block, slot in zip(blocks, slots, strict=True):
            self._memory[block] = self._host[slot].copy()

    def scramble(self, blocks: list[int]) -> None:
        """Stale KV is often the right KV by luck, which would hide a use after free."""
        for block in blocks:
            self._memory[block] = [_GARBAGE] * self.block_size


def _lacks_mask(seat: _Seat, step_id: int) -> bool:
    """In some steps, a grammar's mask is not ready. Only the first is computed in advance."""
    has_grammar = bool(seat.new.sampling and seat.new.sampling.grammar)
    is_first = len(seat.tokens) == seat.new.num_prompt_tokens
    return has_grammar and not is_first and hash((step_id, seat.new.seat)) % 4 == 0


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


def expected_prompt_logprobs(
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
