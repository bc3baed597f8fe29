"""Every capacity and every deadline of a worker."""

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
    target_step_s: float | None = None
    num_host_blocks: int = 0
    max_loras: int = 1
    num_sharing: int = 1  # the workers that lend each other cores, this one included
    short_context: int | None = None  # See `Request.is_long`.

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
    def pool_tokens(self) -> int:
        return self.num_blocks * self.block_size

    @property
    def max_blocks_per_seat(self) -> int:
        return min(self.blocks_for(self.max_model_len), self.num_blocks)

    def is_long(self, num_tokens: int) -> bool:
        return self.short_context is not None and num_tokens > self.short_context

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def block_range(self, start: int, end: int) -> slice:
        """The part of a block table that holds these tokens."""
        return slice(start // self.block_size, self.blocks_for(end))


class Timeouts(Struct, frozen=True, kw_only=True):
    """How long each kind of wait may last."""

    queue_s: float
    request_s: float
    peer_s: float
    step_s: float
    shutdown_s: float
