"""A stand-in for the runner. It keeps the cache of `model.py` in blocks, as a real one does."""

from dataclasses import dataclass

from baton.core.protocol.limits import Limits
from baton.core.protocol.step import (
    NO_BLOCK,
    NO_TOKEN,
    Adapter,
    Blocks,
    NewSeat,
    Result,
    Slice,
    Step,
    Token,
)
from baton.sim.model import VOCAB_SIZE, Model, Sequence
from baton.sim.world import Violation

_GARBAGE = -7


@dataclass
class _Seat:
    new: NewSeat
    tokens: list[int]
    has_ended: bool = False


class Device:
    def __init__(self, limits: Limits, acceptance_rate: float, model: Model) -> None:
        self.acceptance_rate = acceptance_rate
        self.adapters: dict[int, Adapter] = {}  # by slot
        self.grammars: set[str] = set()  # those that are compiled
        self._model = model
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
            for table in s.blocks.tables:
                self.spoil(table, s.start, s.start + s.max_rows)
            unwritten = [b for at in s.snapshots if at.position > s.start for b in at.blocks]
            self.scramble([*s.blocks.state, *unwritten])
        return [Result()] * len(step.slices)

    def _take_seats(self, step: Step) -> None:
        seats = [s.seat for s in step.slices]
        if len(set(seats)) < len(seats) or max(seats, default=0) >= len(self._seats):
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
        is_deferred = s.samples and _lacks_mask(seat, step_id)
        sampling = new.sampling if s.samples and not is_deferred else None
        variant = self._model.identify(adapter, new.is_long)
        following = seat.tokens[1 : start + 1]
        sequence = self._load(s.blocks, variant, start, self._first_state(s, start), following)
        states = {start: sequence.state}  # by position
        for token in seat.tokens[start : start + s.num_tokens - is_deferred]:
            sequence.advance(token)
            states[max(states) + 1] = sequence.state
        end = max(states)
        drafts = self._draft(new, s.num_drafts if sampling else 0, sequence, states)
        for table, kv in zip(s.blocks.tables, sequence.kv, strict=True):
            if len(kv) > len(table) * self.block_size:
                raise Violation(f"seat {s.seat} has more rows than its blocks hold")
            self.write(table, start, kv[start:])

        def read_back(position: int) -> Sequence:
            return self._load(s.blocks, variant, position, states[position], following)

        positions = range(start + 1, start + 1 + s.num_prompt_logprobs)
        logprobs = tuple(read_back(at).score(seat.tokens[at]) for at in positions)
        if sampling is None:
            self._keep_states(s, states, end)
            self._run_drafter(s, seat, start, end)
            return Result(prompt_logprobs=logprobs, is_deferred=is_deferred)
        sampled = [read_back(end).draw(sampling)]
        for draft in drafts:
            if draft != sampled[-1]:
                break
            sampled.append(read_back(end + len(sampled)).draw(sampling))
        self._keep_states(s, states, end + len(sampled) - 1)
        seat.tokens += sampled
        self._run_drafter(s, seat, start, end + len(sampled) - 1)
        seat.has_ended = sampled[-1] in new.stop_ids
        return Result(tuple(map(Token, sampled)), len(drafts), logprobs)

    def _load(
        self, blocks: Blocks, variant: int, position: int, state: list[int], following: list[int]
    ) -> Sequence:
        kv = [self.read(table, 0, position) for table in blocks.tables]
        kv[0][: len(following)] = self._mix(kv[0], following)
        return Sequence(self._model, variant, kv, state)

    def _run_drafter(self, s: Slice, seat: _Seat, start: int, end: int) -> None:
        following = [*seat.tokens, NO_TOKEN][start + 1 : end + 1]
        table = s.blocks.tables[0]
        self.write(table, start, self._mix(self.read(table, start, end), following))

    def _mix(self, kv: list[int], following: list[int]) -> list[int]:
        """A drafter's KV stands here as each position's next token, mixed into the first table.

        Mixing the same tokens in again undoes that, so other next tokens show as a wrong output.
        """
        if not self._model.has_drafter:
            return kv[: len(following)]
        return [value ^ token for value, token in zip(kv, following, strict=False)]

    def _first_state(self, s: Slice, start: int) -> list[int]:
        source = {at.position: at.blocks for at in s.snapshots}.get(start, s.blocks.state)
        return self.read_state(source) if start else [0] * self._model.state_size

    def _keep_states(self, s: Slice, states: dict[int, list[int]], end: int) -> None:
        """`end` is the position after the accepted drafts."""
        self.write(s.blocks.state, 0, states[end])
        for position, blocks in ((at.position, at.blocks) for at in s.snapshots):
            if min(states) < position <= max(states):
                self.write(blocks, 0, states[position])

    def _draft(
        self, new: NewSeat, num_drafts: int, sequence: Sequence, states: dict[int, list[int]]
    ) -> list[int]:
        """Draws drafts that are right at `acceptance_rate`.

        Each advances `sequence`, even if wrong.
        """
        drafts: list[int] = []
        while new.sampling and len(drafts) < num_drafts:
            misses = hash((sequence.kv[0][-1], len(drafts))) % 100 >= 100 * self.acceptance_rate
            draft = (sequence.draw(new.sampling) + misses) % VOCAB_SIZE
            if draft in new.stop_ids:
                break
            drafts.append(draft)
            sequence.advance(draft)
            states[max(states) + 1] = sequence.state
        return drafts

    def read(self, table: tuple[int, ...], start: int, end: int) -> list[int]:
        size = self.block_size
        slots = ((table[at // size], at % size) for at in range(start, end))
        return [_GARBAGE if b == NO_BLOCK else self._memory[b][at] for b, at in slots]

    def read_state(self, blocks: tuple[int, ...]) -> list[int]:
        return self.read(blocks, 0, self._model.state_size)

    def write(self, table: tuple[int, ...], start: int, kv: list[int]) -> None:
        for at, value in enumerate(kv, start):
            if (block := table[at // self.block_size]) == NO_BLOCK:
                raise Violation(f"position {at} is written, but has no block")
            self._memory[block][at % self.block_size] = value

    def spoil(self, blocks: tuple[int, ...], start: int, end: int) -> None:
        self.write(blocks, start, [_GARBAGE] * (end - start))

    def pad(self, blocks: tuple[int, ...], start: int) -> tuple[int, ...]:
        """Make a whole block table of blocks whose first holds token `start`."""
        return (NO_BLOCK,) * (start // self.block_size) + blocks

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
