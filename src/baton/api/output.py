"""What a request produces, in no API's format: ordered events, their tokens, and the usage."""

from dataclasses import dataclass, field
from enum import StrEnum

from baton.core.protocol.step import Token


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class CallStart:
    """A call's `CallArguments` follow, and then its `ToolCall`."""

    index: int  # among the calls of its choice
    id: str
    name: str


@dataclass(frozen=True)
class CallArguments:
    """A piece of a call's arguments. The pieces join to a JSON object, unless the call is cut."""

    index: int
    text: str


@dataclass(frozen=True)
class ToolCall:
    index: int
    id: str
    name: str
    arguments: str  # a JSON object; if the call is cut, its beginning, which is not valid JSON
    is_cut: bool = False


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    TOOL_CALLS = "tool_calls"
    ABORT = "abort"


@dataclass(frozen=True)
class Finish:
    """The last event of a choice."""

    reason: FinishReason
    stop_string: str | None = None  # the one that matched, if any did

    @property
    def is_cut(self) -> bool:
        return self.reason in (FinishReason.LENGTH, FinishReason.ABORT)


OutputEvent = Text | Reasoning | CallStart | CallArguments | ToolCall | Finish


def append_event(events: list[OutputEvent], event: OutputEvent) -> None:
    """Drops empty text, and joins text to the event before it if that is of the same kind."""
    match events[-1:], event:
        case _, Text("") | Reasoning("") | CallArguments(_, ""):
            pass
        case [Text(before)], Text(text):
            events[-1] = Text(before + text)
        case [Reasoning(before)], Reasoning(text):
            events[-1] = Reasoning(before + text)
        case [CallArguments(index, before)], CallArguments(_, text):
            events[-1] = CallArguments(index, before + text)
        case _:
            events.append(event)


@dataclass
class Delta:
    """The output of one choice from one step or, once extended, from several."""

    index: int  # of the choice
    events: list[OutputEvent] = field(default_factory=list)  # in the order the model wrote them
    echoed: list[Token] = field(default_factory=list)  # the prompt's tokens, if they have logprobs
    tokens: list[Token] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # in the text, of `echoed` and then `tokens`
    scored: list[Token] = field(default_factory=list)  # the prompt's tokens, for `prompt_logprobs`

    def text_of(self, kind: type[Text | Reasoning]) -> str:
        return "".join(event.text for event in self.events if isinstance(event, kind))

    @property
    def finish_reason(self) -> FinishReason | None:
        return next((e.reason for e in self.events[-1:] if isinstance(e, Finish)), None)

    def extend(self, later: "Delta") -> None:
        for event in later.events:
            append_event(self.events, event)
        self.echoed += later.echoed
        self.scored += later.scored
        self.tokens += later.tokens
        self.offsets += later.offsets


@dataclass(frozen=True)
class Usage:
    """A prompt counts once, however many choices it has."""

    num_prompt_tokens: int
    num_cached_tokens: int  # the prompt tokens that no worker had to compute
    num_output_tokens: int
    num_reasoning_tokens: int  # among the output tokens
