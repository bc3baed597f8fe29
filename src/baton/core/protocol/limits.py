"""Every capacity and every deadline of a worker."""

import math

from msgspec import Struct

_PROMPT_LOGPROB_ROWS = 128


class Limits(Struct, frozen=True, kw_only=True):
    """The one value from which admission and all buffer sizes derive."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    num_blocks: int
    max_inflight_loads: int
    max_queued_requests: int
    min_remote_tokens: int
    steps_in_flight: int = 1
    pipeline_parallel_size: int = 1
    lookahead: bool = False  # a step may be planned on tokens that an earlier one has yet to sample
    max_drafts: int = 0  # for each request in a step
    # A trained drafter's KV at a position depends on the next token too, so block hashes cover it.
    has_drafter: bool = False
    target_step_s: float | None = None
    num_host_blocks: int = 0
    max_loras: int = 1
    num_sharing: int = 1  # the workers that lend each other cores, this one included
    num_members: int = 1  # the workers that share their experts and keep step, this one included
    short_context: int | None = None  # See `Request.is_long`.
    # A sequence has a block table for each of these, and keeps only the window's blocks in it.
    windows: tuple[int | None, ...] = (None,)  # None keeps every block. Those tables come first.
    # The blocks for a sequence's recurrent state, and for each snapshot of it.
    state_blocks: int = 0
    snapshot_interval: int = 0  # in tokens, a multiple of the block size
    handoff_snapshot_interval: int = 0  # A handoff includes the snapshots at multiples of this.

    @property
    def num_seats(self) -> int:
        """An ended request keeps its seat until its steps return, while another takes its place."""
        return self.max_num_seqs * self.steps_in_flight + self.max_inflight_loads

    @property
    def max_running(self) -> int:
        """Each running request must fit into each step."""
        return min(self.max_num_seqs, self.max_num_batched_tokens)

    @property
    def max_logit_rows(self) -> int:
        """A row of logits is large, so a prompt that wants logprobs gets smaller chunks."""
        return min(self.max_running + _PROMPT_LOGPROB_ROWS, self.max_num_batched_tokens)

    @property
    def can_resume_anywhere(self) -> bool:
        """Whether a sequence can go on from any token that it has computed or received."""
        return not (self.state_blocks or self.windows[-1])

    @property
    def window_lead(self) -> int:
        """How far a windowed table reaches beyond the computed tokens, for the steps in flight."""
        return self.steps_in_flight * self.max_num_batched_tokens

    @property
    def pool_tokens(self) -> int:
        """The longest sequence that the pool can hold."""
        return self.longest_sequence(self.window_lead)

    @property
    def num_kv_blocks(self) -> int:
        """The pool as users count it, in blocks that each hold all layers."""
        return self.num_blocks // len(self.windows)

    @property
    def max_blocks_per_seat(self) -> int:
        """The length of the longest block table."""
        return self.blocks_for(min(self.max_model_len, self.pool_tokens))

    def longest_sequence(self, lead: int) -> int:
        """The most tokens that fit, with a state, a snapshot and `lead` tokens past each window."""
        num_left = max(0, self.num_blocks - 2 * self.state_blocks)
        for num_tables, window in enumerate(sorted(self.windows, key=lambda w: w or math.inf)):
            share = num_left // (len(self.windows) - num_tables)
            if window is None or share < (most := self._window_blocks(window, lead)):
                return share * self.block_size
            num_left -= most
        return self.max_model_len

    def window_starts(self, position: int, block_size: int | None = None) -> list[int]:
        """For each table, the first token that a sequence keeps once it has reached `position`.

        It keeps the window of the last block boundary, where the prefix cache can resume it.
        """
        size = block_size or self.block_size
        boundary = position - position % size
        return [max(0, boundary - w) // size * size if w else 0 for w in self.windows]

    def _window_blocks(self, window: int, lead: int) -> int:
        return self.blocks_for(window) + self.blocks_for(lead) + 1

    def block_bytes(self, kv_bytes_per_token: int) -> int:
        """A token takes `kv_bytes_per_token` in all tables together."""
        return kv_bytes_per_token * self.block_size // len(self.windows)

    def is_long(self, num_tokens: int) -> bool:
        return self.short_context is not None and num_tokens > self.short_context

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def block_range(self, start: int, end: int) -> slice:
        """The part of a block table that holds these tokens."""
        return slice(start // self.block_size, self.blocks_for(end) if start < end else 0)


class Timeouts(Struct, frozen=True, kw_only=True):
    """How long each kind of wait may last."""

    queue_s: float
    request_s: float
    peer_s: float
    step_s: float
    shutdown_s: float
    update_s: float = 300.0  # for requests to finish before their worker loads new weights
    load_s: float = 900.0  # for a worker to check new weights, and again to load them
