"""Turns the tokens of one choice into output events, as they arrive."""

from baton.api.assistant import AssistantParser
from baton.api.errors import ApiError
from baton.api.output import Delta, Finish, FinishReason, Text
from baton.api.prepared import PreparedRequest
from baton.api.text import TextStream
from baton.core.protocol.messages import Outcome, Reason
from baton.core.protocol.step import Token
from baton.model.tokenizer import Tokenizer


class Choice:
    def __init__(self, index: int, prepared: PreparedRequest, tokenizer: Tokenizer) -> None:
        config = prepared.parser_config
        self.index = index
        self.generation = prepared.generations[index]
        self.num_tokens = 0
        self.num_cached = 0
        self.finish_reason: FinishReason | None = None
        self._tokenizer = tokenizer
        self._text = TextStream(prepared.stop_strings, keep_stop=prepared.keeps_stop)
        self._parser = AssistantParser(config) if config else None
        self._silent_ids = tokenizer.special_ids if prepared.skips_special_tokens else frozenset()
        self._silent_ids -= tokenizer.ids_of(config.markers if config else ())
        if not prepared.keeps_stop:
            self._silent_ids |= self.generation.stop_ids
        self._unsent_echo = prepared.echoes[index // prepared.n] if prepared.echoes else None
        self._echo_length = len(self._unsent_echo.text) if self._unsent_echo else 0
        self._strips_space = prepared.strips_first_space

    def push(
        self,
        tokens: tuple[Token, ...],
        outcome: Outcome | None,
        prompt_logprobs: tuple[Token, ...] | None,
    ) -> Delta:
        """Raises ApiError if the outcome is a failure."""
        delta, text = Delta(self.index), ""
        if echo := self._unsent_echo:
            text, self._unsent_echo = echo.text, None
            if prompt_logprobs is not None:
                delta.echoed = [Token(self.generation.prompt[0]), *prompt_logprobs]
                delta.offsets = list(echo.offsets)
        for token in tokens:
            self.num_tokens += 1
            delta.tokens.append(token)
            delta.offsets.append(self._echo_length + self._text.length)
            may_stop = self.num_tokens >= self.generation.sampling.min_tokens
            text += self._text.push(self._next_bytes(token.id), may_stop=may_stop)
            if self._text.matched_stop:
                break
        if outcome and not self._text.matched_stop:
            if outcome.reason not in (Reason.STOP, Reason.LENGTH, Reason.ABORT):
                raise ApiError.from_outcome(outcome)
            text += self._text.push(b"", final=True)
            self.finish_reason = FinishReason(outcome.reason)
        if self._text.matched_stop:
            self.finish_reason = FinishReason.STOP
        if self._parser:
            delta.events = self._parser.push(text, final=self.finish_reason is not None)
            if self.finish_reason == FinishReason.STOP and self._parser.num_calls:
                self.finish_reason = FinishReason.TOOL_CALLS
        elif text:
            delta.events.append(Text(text))
        if self.finish_reason:
            delta.events.append(Finish(self.finish_reason, self._text.matched_stop))
        return delta

    def _next_bytes(self, id: int) -> bytes:
        if id in self._silent_ids:
            return b""
        strips, self._strips_space = self._strips_space, False
        return self._tokenizer.opening_bytes_of(id) if strips else self._tokenizer.bytes_of(id)
