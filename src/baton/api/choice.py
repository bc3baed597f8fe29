"""Turns the tokens of one choice into output events, as they arrive."""

from baton.api.errors import ApiError
from baton.api.markup.assistant import AssistantParser
from baton.api.output import Delta, Finish, FinishReason, Text, append_event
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
        self.num_reasoning_tokens = 0
        self.num_cached = 0
        self.finish_reason: FinishReason | None = None
        self._tokenizer = tokenizer
        self._text = TextStream(prepared.stop_strings, keep_stop=prepared.keeps_stop)
        self._parser = AssistantParser(config, f"{prepared.id} {index}") if config else None
        self._silent_ids = tokenizer.special_ids if prepared.skips_special_tokens else frozenset()
        self._silent_ids -= tokenizer.specials_in(config.markers if config else ())
        # A special token that adds no text must still match a stop string.
        self._stop_ids = tokenizer.ids_of(tuple(prepared.stop_strings))
        self._echoes_logprobs = prepared.num_logprobs is not None
        self._has_unsent_scores = prepared.num_prompt_logprobs is not None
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
        delta = Delta(self.index)
        if echo := self._unsent_echo:
            self._unsent_echo = None
            self._add(delta, echo.text)
            if prompt_logprobs is not None and self._echoes_logprobs:
                delta.echoed = [Token(self.generation.prompt[0]), *prompt_logprobs]
                delta.offsets = list(echo.offsets)
        if self._has_unsent_scores and prompt_logprobs is not None:
            delta.scored = [Token(self.generation.prompt[0]), *prompt_logprobs]
            self._has_unsent_scores = False
        for token in tokens:
            self._add_token(delta, token)
            if self._text.matched_stop:
                break
        if outcome and not self._text.matched_stop:
            if outcome.reason not in (Reason.STOP, Reason.LENGTH, Reason.ABORT):
                raise ApiError.from_outcome(outcome)
            self._add(delta, self._text.push(b"", final=True))
        if stop := self._text.matched_stop:
            self._finish(delta, Finish(FinishReason.STOP, stop))
        elif outcome:
            self._finish(delta, Finish(FinishReason(outcome.reason)))
        return delta

    def _add_token(self, delta: Delta, token: Token) -> None:
        self.num_tokens += 1
        delta.tokens.append(token)
        delta.offsets.append(self._echo_length + self._text.length)
        may_stop = self.num_tokens >= self.generation.sampling.min_tokens
        is_silent = token.id in self._silent_ids and not (may_stop and token.id in self._stop_ids)
        data = b"" if is_silent else self._next_bytes(token.id)
        was_thinking = self._is_thinking
        self._add(delta, self._text.push(data, may_stop=may_stop))
        self.num_reasoning_tokens += was_thinking or self._is_thinking

    @property
    def _is_thinking(self) -> bool:
        return bool(self._parser and self._parser.is_thinking)

    def _add(self, delta: Delta, text: str) -> None:
        for event in self._parser.push(text) if self._parser else [Text(text)]:
            append_event(delta.events, event)

    def _finish(self, delta: Delta, finish: Finish) -> None:
        if parser := self._parser:
            for event in parser.end(is_cut=finish.is_cut or bool(finish.stop_string)):
                append_event(delta.events, event)
            if parser.num_calls and not (finish.is_cut or parser.has_cut_call):
                finish = Finish(FinishReason.TOOL_CALLS, finish.stop_string)
        self.finish_reason = finish.reason
        delta.events.append(finish)

    def _next_bytes(self, id: int) -> bytes:
        strips, self._strips_space = self._strips_space, False
        return self._tokenizer.opening_bytes_of(id) if strips else self._tokenizer.bytes_of(id)
