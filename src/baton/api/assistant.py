"""Splits an assistant's text into reasoning, content and tool calls, as it streams.

The parser is a state machine over a buffer of text:

    _start -> [_thought] -> _lead -> _content <-> _call

`_start` looks for <think>, and `_lead` for a call without a marker, such as Llama's bare JSON. Text
that could be the beginning of a marker stays in the buffer until later text decides it. The events
are therefore the same however the text is cut into pieces.
"""

import secrets
from dataclasses import dataclass

from baton.api.output import OutputEvent, Reasoning, Text, ToolCall, append_event
from baton.api.text import start_of_partial
from baton.api.tool_formats import ToolFormat, is_inside_string, read_calls

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class ParserConfig:
    """Which reasoning and tool-call markers to parse in the output of one request."""

    may_think: bool = False
    is_thinking: bool = False  # True if the prompt ends with <think>
    shows_thought: bool = True
    tool_format: ToolFormat | None = None
    tool_names: frozenset[str] = frozenset()
    many_calls: bool = True
    id_length: int | None = None  # of call ids, if the chat template requires one length

    @property
    def markers(self) -> tuple[str, ...]:
        markers = (THINK, END_THINK) if self.may_think else ()
        if f := self.tool_format:
            return (*markers, *f.openers, *f.special_tokens, *filter(None, [f.closer]))
        return markers


class AssistantParser:
    """A tool call is emitted whole, once it has ended, so that its JSON can be repaired."""

    def __init__(self, config: ParserConfig) -> None:
        self.num_calls = 0
        self._config = config
        self._format = config.tool_format or ToolFormat(())
        self._state = self._thought if config.is_thinking else self._start
        self._events: list[OutputEvent] = []  # of the current push
        self._text = ""  # the buffer: received, but not yet emitted
        self._opener = ""  # the current call's marker, with the white space before it
        self._num_scanned = 0  # characters of the current call already searched for its end
        self._trims = False  # True while the white space after a marker is being dropped

    def push(self, text: str, *, final: bool = False) -> list[OutputEvent]:
        self._text += text
        while self._state(final):
            pass
        events, self._events = self._events, []
        return events

    def _emit(self, event: OutputEvent) -> None:
        if self._config.shows_thought or not isinstance(event, Reasoning):
            append_event(self._events, event)

    # Each state consumes what it can of the buffer, and returns False if it needs more text.

    def _start(self, final: bool) -> bool:
        text = self._text.lstrip()
        if self._config.may_think and text.startswith(THINK):
            self._text, self._state, self._trims = text[len(THINK) :], self._thought, True
        elif self._config.may_think and THINK.startswith(text) and not final:
            return False
        else:
            self._state = self._lead
        return True

    def _thought(self, final: bool) -> bool:
        if (end := self._text.find(END_THINK)) < 0:
            self._emit(Reasoning(self._take_safe((END_THINK,), final)))
            return False
        self._emit(Reasoning(self._take(end).rstrip()))
        self._text, self._state, self._trims = self._text[len(END_THINK) :], self._lead, True
        return True

    def _lead(self, final: bool) -> bool:
        first = self._text.lstrip()[:1]
        if self._format.may_lead and not (first or final):
            return False
        self._state = self._call if first and first in self._format.may_lead else self._content
        return True

    def _content(self, final: bool) -> bool:
        found = [(self._text.find(opener), opener) for opener in self._format.openers]
        if not (found := [place for place in found if place[0] >= 0]):
            self._emit(Text(self._take_safe(self._format.openers, final)))
            return False
        start, opener = min(found)
        before = self._take(start)
        self._emit(Text(before.rstrip()))
        self._opener = before[len(before.rstrip()) :] + opener
        self._text, self._state = self._text[len(opener) :], self._call
        return True

    def _call(self, final: bool) -> bool:
        end, closer = self._find_end()
        if end is None and not final:
            return False
        body, self._text = self._text[:end], "" if end is None else self._text[end + len(closer) :]
        calls = read_calls(body)
        if not self._opener:  # Unmarked JSON is a call only if it names a tool.
            calls = [call for call in calls if call[0] in self._config.tool_names]
        if not calls:
            self._text, text = self._opener + body + closer, self._text
            self._emit(Text(self._take(len(self._text))))
            self._text = text
        for name, arguments in calls:
            if self._config.many_calls or not self.num_calls:
                self._emit(ToolCall(self.num_calls, self._new_id(), name, arguments))
                self.num_calls += 1
        self._state, self._num_scanned, self._trims = self._content, 0, bool(calls)
        return True

    def _find_end(self) -> tuple[int | None, str]:
        """Where the call ends, and its closer if any. Markers inside JSON strings do not count."""
        markers = [*self._format.openers, *filter(None, [self._format.closer])]
        while markers:
            found = [(self._text.find(marker, self._num_scanned), marker) for marker in markers]
            index, marker = min((place for place in found if place[0] >= 0), default=(-1, ""))
            if index < 0:
                self._num_scanned = max(self._num_scanned, len(self._text) - max(map(len, markers)))
                break
            if not is_inside_string(self._text[:index]):
                return index, marker if marker == self._format.closer else ""
            self._num_scanned = index + 1
        return None, ""

    def _take(self, end: int) -> str:
        text, self._text = self._text[:end], self._text[end:]
        if self._trims:
            text = text.lstrip()
            self._trims = not text
        return text

    def _take_safe(self, markers: tuple[str, ...], final: bool) -> str:
        """Takes the buffer, except a tail that may become a marker or white space before one."""
        if final or not markers:
            return self._take(len(self._text))
        end = min(start_of_partial(self._text, marker) for marker in markers)
        return self._take(len(self._text[:end].rstrip()))

    def _new_id(self) -> str:
        length = self._config.id_length
        return secrets.token_hex(12)[:length] if length else f"call_{secrets.token_hex(12)}"
