"""Computes which tokens a grammar allows next, without letting a slow grammar stall the steps.

Most masks take well under a millisecond, and the step thread computes them itself. Some grammars
need a tenth of a second for each, and one request may have 128 choices. So the step thread computes
a mask only if the grammar's recent masks were fast and the step has time left for masks. Any other
mask is computed on a background thread, and its sequence skips the steps until it is ready. Each
grammar may queue only a little work for that thread, so that grammars take turns there.
"""

import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from llguidance import LLMatcher, LLTokenizer

SLOW_MASK_S = 0.01
MASKS_PER_STEP_S = 0.05
_IDLE_STEP_S = 0.005  # A step waits only this long for a mask, since others are queued.
_DECAY = 0.5  # One fast mask does not make a slow grammar count as fast.

Mask = bytes
"""One bit for each token of the vocabulary. It is empty if the grammar has failed."""


@dataclass
class CompiledGrammar:
    matcher: LLMatcher  # Each sequence advances a copy of its own.
    first_mask: Mask
    mask_s: float = 0.0  # how long its recent masks took, in any sequence
    jobs: list[Future[Mask]] = field(default_factory=list)  # on the background thread

    def may_queue_job(self) -> bool:
        self.jobs = [job for job in self.jobs if not job.done()]
        return len(self.jobs) * self.mask_s < MASKS_PER_STEP_S


def compile_grammar(vocabulary: LLTokenizer, grammar: str) -> CompiledGrammar:
    """This can take seconds, so it must not run on the step thread. It releases the GIL.

    llguidance puts much of the work off until the first mask, and each copy would repeat it.
    """
    matcher = LLMatcher(vocabulary, grammar, log_level=0)
    return CompiledGrammar(matcher, _compute_mask(matcher))


def _compute_mask(matcher: LLMatcher) -> Mask:
    mask = matcher.compute_bitmask()
    return b"" if matcher.is_error() else mask


class GrammarState:
    """One sequence's position in its grammar."""

    def __init__(self, grammar: CompiledGrammar, num_prompt_tokens: int) -> None:
        self.grammar = grammar
        self.pending: Future[Mask] | None = None  # That job owns the matcher until it ends.
        self.num_read = num_prompt_tokens
        self._matcher: LLMatcher | None = None

    def fork(self) -> "GrammarState":
        fork = GrammarState(self.grammar, self.num_read)
        fork._matcher = self._matcher and self._matcher.deep_copy()
        return fork

    def advance(self, tokens: list[int]) -> Mask:
        """Read the sequence's next tokens, and return the mask for the one after them."""
        began_at = time.monotonic()
        self._matcher = self._matcher or self.grammar.matcher.deep_copy()
        self._matcher.consume_tokens(tokens)
        self.num_read += len(tokens)
        mask = _compute_mask(self._matcher)
        self.grammar.mask_s = max(time.monotonic() - began_at, _DECAY * self.grammar.mask_s)
        return mask

    def cancel(self) -> None:
        if self.pending:
            self.pending.cancel()


class Grammars:
    """A runner's compiled grammars. Only the step thread may call this."""

    def __init__(self) -> None:
        self.compiled: dict[str, CompiledGrammar] = {}  # by their text
        self._background = ThreadPoolExecutor(1, "mask")
        self._left_s = MASKS_PER_STEP_S

    def start(self, grammar: str, num_prompt_tokens: int) -> GrammarState:
        return GrammarState(self.compiled[grammar], num_prompt_tokens)

    def begin_step(self) -> None:
        self._left_s = MASKS_PER_STEP_S

    def next_mask(self, state: GrammarState, tokens: list[int]) -> Mask | None:
        """The mask for the token after the sequence `tokens`, or None if it is not ready yet."""
        if state.pending is None:
            if not (new := tokens[state.num_read :]):
                return state.grammar.first_mask
            if self._has_time_for(state):
                return self._advance(state, new)
            if not state.grammar.may_queue_job():
                return None
            state.pending = self._background.submit(state.advance, new)
            state.grammar.jobs.append(state.pending)
        if not state.pending.done():
            return None
        mask, state.pending = state.pending.result(), None
        return mask

    def draft_masks(self, state: GrammarState, drafts: list[int]) -> list[Mask]:
        """The mask after each draft, while the grammar allows it and the step has time."""
        masks: list[Mask] = []
        fork = None
        for draft in drafts:
            if not self._has_time_for(state):
                break
            fork = fork or state.fork()
            if not (mask := self._advance(fork, [draft])):
                break
            masks.append(mask)
        return masks

    def await_any(self, states: list[GrammarState]) -> None:
        """A step in which every sequence waits for its mask calls this, so as not to spin."""
        jobs = [job for state in states for job in state.grammar.jobs if not job.done()]
        wait(jobs, _IDLE_STEP_S, FIRST_COMPLETED)

    def _has_time_for(self, state: GrammarState) -> bool:
        return self._left_s > 0 and state.grammar.mask_s < SLOW_MASK_S

    def _advance(self, state: GrammarState, tokens: list[int]) -> Mask:
        began_at = time.monotonic()
        mask = state.advance(tokens)
        self._left_s -= time.monotonic() - began_at
        return mask
