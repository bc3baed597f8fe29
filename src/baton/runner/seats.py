"""What a runner knows of the sequence in a seat."""

from baton.core.protocol.step import NewSeat, Result, Sampling, Slice, Snapshot
from baton.runner.batches import StateUse, Variant
from baton.runner.grammars import Grammars
from baton.runner.logits import LogitsProcessor, edits_logits


class SeatState:
    """The runner keeps its own copy of the tokens, since it is a few steps ahead of the engine."""

    def __init__(self, new: NewSeat, grammars: Grammars, vocab_size: int) -> None:
        self.seat = new.seat
        self.tokens = new.tokens.copy()
        self.num_unread = 0  # Tokens that follow those; they are sampled, but still on the device.
        self.sampling = sampling = new.sampling or Sampling()
        self.stop_ids = new.stop_ids
        self.variant = Variant(new.adapter_slot, new.is_long)
        self.has_ended = False
        self.state_blocks: tuple[int, ...] = ()
        self._state_position: int | None = None  # where the last pass left the recurrent state
        self.processor = LogitsProcessor(new, vocab_size) if edits_logits(sampling) else None
        self.grammar = None
        if sampling.grammar:
            self.grammar = grammars.start(sampling.grammar, new.num_prompt_tokens)

    def use_state(self, s: Slice, start: int, end: int, num_drafts: int) -> StateUse:
        """Plan a pass over the tokens from `start` to `end`, and then the drafts."""
        left_at, self._state_position = self._state_position or start, end
        saves = [at for at in s.snapshots if start < at.position <= end + num_drafts]
        saves = sorted([*saves, Snapshot(end, s.blocks.state)], key=lambda at: at.position)
        if source := next((at.blocks for at in s.snapshots if at.position == start), None):
            return StateUse(source, 0, num_drafts, saves)
        return StateUse(s.blocks.state, start - left_at, num_drafts, saves)

    def extend(self, result: Result) -> None:
        self.tokens += [token.id for token in result.tokens]
        has_stopped = bool(result.tokens) and result.tokens[-1].id in self.stop_ids
        self.has_ended = has_stopped or result.error is not None
