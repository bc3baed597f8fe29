"""One choice of a reply, as its tokens come in."""

from dataclasses import dataclass, field

from baton.api.assistant import AssistantParser, ToolCall
from baton.api.errors import ApiError
from baton.api.prepared import PreparedRequest
from baton.api.schemas import ChatBody
from baton.api.text import TextStream
from baton.core.protocol.messages import Outcome, Reason
from baton.core.protocol.step import Token
from baton.model.tokenizer import Tokenizer


@dataclass
class Delta:
    """A stretch of a choice: one chunk's worth, or all of it."""

    index: int
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    echoed: list[Token] = field(default_factory=list)  # the prompt's, where they have logprobs
    tokens: list[Token] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # where each of both begins in the text
    finish_reason: str | None = None

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.calls += later.calls
        self.echoed += later.echoed
        self.tokens += later.tokens
        self.offsets += later.offsets
        self.finish_reason = later.finish_reason


class Choice:
    def __init__(self, index: int, prepared: PreparedRequest, tokenizer: Tokenizer) -> None:
        body, parser_config = prepared.body, prepared.parser_config
        self.index = index
        self.generation = prepared.generations[index]
        self.num_tokens = 0
        self.num_cached = 0
        self.finish_reason: str | None = None
        self._tokenizer = tokenizer
        self._text = TextStream(body.stop, keep_stop=body.include_stop_str_in_output)
        self._parser = AssistantParser(parser_config) if parser_config else None
        self._silent_ids = tokenizer.special_ids if body.skip_special_tokens else frozenset()
        self._silent_ids -= tokenizer.ids_of(parser_config.markers if parser_config else ())
        if not body.include_stop_str_in_output:
            self._silent_ids |= self.generation.stop_ids
        self._echo = (
            prepared.echoes[index // body.n] if prepared.echoes else None
        )  # until it is sent
        self._echo_length = len(self._echo.text) if self._echo else 0
        # A new message is decoded as a text of its own. Any other reply continues the prompt's
        # text, or has to match a grammar, so its first space is kept.
        self._opens_text = (
            isinstance(body, ChatBody)
            and not body.continue_final_message
            and not self.generation.sampling.grammar
        )

    def push(
        self, tokens: tuple[Token, ...], outcome: Outcome | None, scores: tuple[Token, ...] | None
    ) -> Delta:
        """Raises where the outcome is no way for a choice to finish."""
        delta = Delta(self.index)
        if echo := self._echo:
            delta.text, self._echo = echo.text, None
            if scores is not None:
                delta.echoed = [Token(self.generation.prompt[0]), *scores]
                delta.offsets = list(echo.offsets)
        for token in tokens:
            self.num_tokens += 1
            delta.tokens.append(token)
            delta.offsets.append(self._echo_length + self._text.length)
            delta.text += self._text.push(
                self._next_bytes(token.id),
                may_stop=self.num_tokens >= self.generation.sampling.min_tokens,
            )
            if self._text.stopped:
                break
        if outcome and not self._text.stopped:
            if outcome.reason not in (Reason.STOP, Reason.LENGTH, Reason.ABORT):
                raise ApiError.from_outcome(outcome)
            delta.text += self._text.push(b"", final=True)
            self.finish_reason = outcome.reason.value
        if self._text.stopped:
            self.finish_reason = "stop"
        if self._parser:
            parts = self._parser.push(delta.text, final=self.finish_reason is not None)
            delta.text, delta.reasoning, delta.calls = parts.content, parts.reasoning, parts.calls
            if self.finish_reason == "stop" and self._parser.num_calls:
                self.finish_reason = "tool_calls"
        delta.finish_reason = self.finish_reason
        return delta

    def _next_bytes(self, id: int) -> bytes:
        if id in self._silent_ids:
            return b""
        is_first, self._opens_text = self._opens_text, False
        return self._tokenizer.opening_bytes_of(id) if is_first else self._tokenizer.bytes_of(id)
