"""Runs one request: opens a router stream for each choice, yields deltas, and records metrics."""

import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from baton.api.choice import Choice
from baton.api.errors import ApiError
from baton.api.output import Delta, FinishReason, Usage
from baton.api.prepared import PreparedRequest
from baton.core.protocol.events import Deliver, DeliverPromptLogprobs, StreamEnded
from baton.core.protocol.messages import Outcome, Reason
from baton.core.protocol.step import Token
from baton.log_fields import log_fields
from baton.model.tokenizer import Tokenizer
from baton.server.metrics import Metrics
from baton.server.router_shell import Inbox, RouterShell
from baton.server.tracing import RequestSpan

log = logging.getLogger(__name__)

_CLIENT_LEFT = Outcome(Reason.CANCELLED, "The client left.")


class Exchange:
    def __init__(
        self,
        prepared: PreparedRequest,
        tokenizer: Tokenizer,
        shell: RouterShell,
        metrics: Metrics,
        span: RequestSpan,
    ) -> None:
        self.version: str | None = None  # the name of the weights that make the reply
        self._span = span
        self._prepared = prepared
        self._choices = [Choice(i, prepared, tokenizer) for i in range(len(prepared.generations))]
        self._shell = shell
        self._metrics = metrics
        self._prompt_logprobs: dict[int, tuple[Token, ...]] = {}  # by prompt
        self._fed_at = [time.monotonic()] * len(self._choices)

    @contextmanager
    def open(self, age_s: float, version: str | None) -> Iterator[AsyncIterator[Delta]]:
        """On any exit from the `with` block, the request is ended on all workers and logged."""
        inbox = self._shell.open(self._prepared.generations, age_s, version)
        try:
            if refusal := _failure(inbox):  # One refused prompt fails the whole request, at once.
                raise ApiError.from_outcome(refusal)
            yield self._deltas(inbox)
        finally:
            outcome = _failure(inbox) or _CLIENT_LEFT
            for stream in inbox.streams:
                self._shell.close(stream, outcome)
            self._account([inbox.endings[s] for s in inbox.streams if s in inbox.endings])

    def usage(self) -> Usage:
        # Only each prompt's first choice counts, since the others reuse the blocks it computed.
        firsts = self._choices[:: self._prepared.n]
        num_cached = sum(choice.num_cached for choice in firsts)
        if (limit := self._prepared.max_cached_tokens) is not None:
            num_cached = min(num_cached, limit)  # KV that the prefill leg computed is not a hit.
        return Usage(
            num_prompt_tokens=sum(len(choice.generation.prompt) for choice in firsts),
            num_cached_tokens=num_cached,
            num_output_tokens=sum(choice.num_tokens for choice in self._choices),
            num_reasoning_tokens=sum(choice.num_reasoning_tokens for choice in self._choices),
        )

    async def _deltas(self, inbox: Inbox) -> AsyncIterator[Delta]:
        """Yields output as it arrives, except where the prompt's logprobs are echoed.

        Only a prompt's first choice computes those. The updates of its other choices are held in
        `early` until the logprobs are known, and are then replayed through `due`.
        """
        unfinished = dict(zip(inbox.streams, self._choices, strict=True))
        early: list[Deliver | StreamEnded] = []
        due: deque[Deliver | StreamEnded] = deque()
        while unfinished:
            update = due.popleft() if due else await inbox.updates.get()
            if (choice := unfinished.get(update.stream)) is None:
                continue  # A stop string has ended this choice, but the worker had run ahead.
            prompt = choice.index // self._prepared.n
            scorer = self._choices[prompt * self._prepared.n]
            if isinstance(update, DeliverPromptLogprobs):
                self._prompt_logprobs[prompt] = update.tokens
            elif (
                scorer.generation.wants_prompt_logprobs
                and choice is not scorer
                and not (prompt in self._prompt_logprobs or scorer.finish_reason)
            ):
                early.append(update)
                continue
            else:
                for delta in self._push(choice.index, update, self._prompt_logprobs.get(prompt)):
                    yield delta
                if choice.finish_reason:
                    del unfinished[update.stream]
            if choice is scorer:
                due.extendleft(reversed(early))
                early.clear()

    def _push(
        self, index: int, update: Deliver | StreamEnded, prompt_logprobs: tuple[Token, ...] | None
    ) -> Iterator[Delta]:
        """Each token gets a delta of its own, so that a stream does not depend on the batching."""
        choice, now = self._choices[index], time.monotonic()
        num_before, choice.num_cached = choice.num_tokens, update.num_cached
        self.version = self.version or update.version
        outcome = update.outcome if isinstance(update, StreamEnded) else None
        for position in range(max(1, len(update.tokens))):
            is_last = position + 1 >= len(update.tokens)
            tokens = update.tokens[position : position + 1]
            delta = choice.push(tokens, outcome if is_last else None, prompt_logprobs)
            if is_last or delta.finish_reason:
                break
            yield delta
        if num_tokens := choice.num_tokens - num_before:
            gap_s, self._fed_at[index] = now - self._fed_at[index], now
            self._metrics.count_tokens(
                choice.generation, num_tokens, gap_s, is_first=not num_before
            )
        if delta.finish_reason:
            self._shell.close(update.stream, Outcome(Reason.STOP))
        yield delta

    def _account(self, endings: list[StreamEnded]) -> None:
        endings = list(map(_as_client_saw_it, self._choices, endings))
        self._metrics.activity.forget(self._prepared.id)
        for choice, ended in zip(self._choices, endings, strict=False):
            self._metrics.count_ending(choice.generation, ended, choice.num_tokens)
        if not endings:
            return  # The router has crashed.
        if all(choice.finish_reason for choice in self._choices):
            self._metrics.count_request(
                self._prepared.generations, [c.num_tokens for c in self._choices]
            )
        self._report(endings)

    def _report(self, endings: list[StreamEnded]) -> None:
        usage, labels = self.usage(), self._prepared.generations[0].labels
        t = max((ended.timing for ended in endings), key=lambda timing: timing.total_s)
        reasons = sorted({ended.outcome.reason.value for ended in endings})
        cause = next((ended.outcome.message for ended in endings if ended.outcome.message), None)
        num_resumes = sum(ended.num_resumes for ended in endings)
        fields = {
            "client_id": labels.client_id,
            "outcome": ",".join(reasons),
            "prompt": usage.num_prompt_tokens,
            "cached": usage.num_cached_tokens,
            "output": usage.num_output_tokens,
            "queue": t.queue_s,
            "handoff": t.handoff_s,
            "prefill": t.prefill_s,
            "decode": t.decode_s,
            "weights": self.version,
            "resumes": num_resumes or None,
            "trace_id": labels.traceparent and labels.traceparent.split("-")[1],
            "cause": cause,
        }
        log_fields(log, labels.response_id, fields)
        self._span.attempts = [attempt for ended in endings for attempt in ended.attempts]
        self._span.attributes |= {
            "gen_ai.response.id": labels.response_id,
            "gen_ai.response.model": self._prepared.model,
            "gen_ai.response.finish_reasons": reasons,
            "gen_ai.usage.input_tokens": usage.num_prompt_tokens,
            "gen_ai.usage.output_tokens": usage.num_output_tokens,
            "baton.weights": self.version,
            "baton.resumes": num_resumes,
        }


def _as_client_saw_it(choice: Choice, ended: StreamEnded) -> StreamEnded:
    """Workers do not see stop strings, so they report "length" for one in the last tokens."""
    has_stopped = choice.finish_reason in (FinishReason.STOP, FinishReason.TOOL_CALLS)
    if ended.outcome.reason == Reason.LENGTH and has_stopped:
        return replace(ended, outcome=Outcome(Reason.STOP))
    return ended


def _failure(inbox: Inbox) -> Outcome | None:
    """The outcome of the first choice that failed, if any. It ends the whole request."""
    outcomes = (ended.outcome for ended in inbox.endings.values())
    return next((o for o in outcomes if o.reason not in (Reason.STOP, Reason.LENGTH)), None)
