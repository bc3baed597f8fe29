"""One choice of a reply, as its tokens come in."""

from dataclasses import dataclass, field

from baton.api.errors import ApiError
from baton.api.text import TextStream
from baton.api.tokenizer import Tokenizer
from baton.core.messages import Generation, Outcome, Reason
from baton.core.step import Token


@dataclass
class Delta:
    """A stretch of a choice: one chunk's worth, or all of it."""

    index: int
    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # where each token begins in the text
    finish_reason: str | None = None

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.tokens += later.tokens
        self.offsets += later.offsets
        self.finish_reason = later.finish_reason


class Choice:
    def __init__(
        self, index: int, generation: Generation, stops: list[str], tokenizer: Tokenizer
    ) -> None:
        self.index = index
        self.generation = generation
        self.num_tokens = 0
        self.num_cached = 0
        self.finish_reason: str | None = None
        self._tokenizer = tokenizer
        self._silent_ids = tokenizer.special_ids | generation.stop_ids
        self._text = TextStream(stops)

    def push(self, tokens: tuple[Token, ...], outcome: Outcome | None) -> Delta:
        """Raises where the outcome is no way for a choice to finish."""
        delta = Delta(self.index)
        for token in tokens:
            is_silent = token.id in self._silent_ids
            delta.tokens.append(token)
            delta.offsets.append(self._text.length)
            delta.text += self._text.push(b"" if is_silent else self._tokenizer.bytes_of(token.id))
            self.num_tokens += 1
            if self._text.stopped:
                break
        if outcome and not self._text.stopped:
            if outcome.reason not in (Reason.STOP, Reason.LENGTH, Reason.ABORT):
                raise ApiError.from_outcome(outcome)
            delta.text += self._text.push(b"", final=True)
            self.finish_reason = outcome.reason.value
        if self._text.stopped:
            self.finish_reason = "stop"
        delta.finish_reason = self.finish_reason
        return delta
