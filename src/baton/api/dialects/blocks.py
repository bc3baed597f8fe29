"""The base of the APIs whose reply is a list of blocks: reasoning, text and tool calls."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Literal, TypeVar

from pydantic import Field

from baton.api import json_pieces
from baton.api.dialects.interface import Dialect, Json
from baton.api.errors import ApiError
from baton.api.event_ids import END_OF_EVENT
from baton.api.output import (
    CallArguments,
    CallStart,
    Delta,
    Finish,
    FinishReason,
    OutputEvent,
    Reasoning,
    Text,
    ToolCall,
)
from baton.api.params import GenerationParams
from baton.core.protocol import outcomes


class BlockBody(GenerationParams):
    n: Annotated[int, Field(ge=1, le=1)] = 1


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    start: CallStart | None = None
    pieces: list[str] = field(default_factory=list)
    call: ToolCall | None = None  # set once the call has ended
    is_closed: bool = False
    is_cut: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


_BodyT = TypeVar("_BodyT", bound=BlockBody)


@dataclass
class BlockDialect(Dialect[_BodyT]):
    """The abstract methods give the events of a stream. A whole reply is made from `blocks`."""

    blocks: list[Block] = field(default_factory=list)
    finish: Finish | None = None
    _current: Block | None = None

    @abstractmethod
    def _open(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _extend(self, block: Block, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def _close(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _whole(self) -> Json: ...

    def encode_whole(self, choices: list[Delta]) -> Json:
        for event in choices[0].events:
            list(self._follow(event))
        return self._whole()

    def encode_events(self, delta: Delta) -> Iterator[bytes]:
        for event in delta.events:
            yield from self._encode(self._follow(event))

    @property
    def _abort_error(self) -> ApiError | None:
        """These APIs have no finish reason for an abort, so it is an error."""
        is_aborted = self.finish and self.finish.reason == FinishReason.ABORT
        return ApiError.from_outcome(outcomes.ABORTED) if is_aborted else None

    def _encode(self, events: Iterable[Json]) -> Iterator[bytes]:
        return named_events(events)

    def _follow(self, event: OutputEvent) -> Iterator[Json]:
        match event:
            case Text() | Reasoning():
                kind: Literal["text", "reasoning"] = (
                    "text" if isinstance(event, Text) else "reasoning"
                )
                if not (self._current and self._current.kind == kind):
                    yield from self._switch_to(Block(len(self.blocks), kind))
            case CallStart():
                yield from self._switch_to(Block(len(self.blocks), "call", event))
            case ToolCall():
                self.blocks[-1].call, self.blocks[-1].is_cut = event, event.is_cut
                yield from self._switch_to(None)
            case Finish():
                self.finish = event
                if self._current:
                    self._current.is_cut = event.is_cut
                yield from self._switch_to(None)
        if isinstance(event, Text | Reasoning | CallArguments):
            self.blocks[-1].pieces.append(event.text)
            yield from self._extend(self.blocks[-1], event.text)

    def _switch_to(self, block: Block | None) -> Iterator[Json]:
        if self._current:
            self._current.is_closed = True
            yield from self._close(self._current)
        self._current = block
        if block:
            self.blocks.append(block)
            yield from self._open(block)


def named_events(events: Iterable[Json]) -> Iterator[bytes]:
    for event in events:
        yield f"event: {event['type']}\ndata: ".encode()
        yield from json_pieces.encode(event)
        yield END_OF_EVENT
