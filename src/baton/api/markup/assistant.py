"""Splits an assistant's text into reasoning, content and tool calls, as it streams.

Text that could be the beginning of a marker is held back until later text decides it. Only markers
and the white space beside them are dropped: everything else outside reasoning and calls is content.
"""

from baton.api.markup.calls import CallReader
from baton.api.markup.config import ParserConfig
from baton.api.markup.scanner import Reading, Scanner, first_tags
from baton.api.output import OutputEvent, Reasoning, Text, ToolCall, append_event


class AssistantParser:
    def __init__(self, config: ParserConfig, name: str = "") -> None:
        """The ids of the calls derive from `name`, so that a replay gives the same ones."""
        self.num_calls = 0  # complete calls only
        self.has_cut_call = False
        self.is_thinking = config.is_thinking
        self._config = config
        self._scanner = Scanner()
        self._events: list[OutputEvent] = []  # of the current push
        self._framing = config.reasoning.framing
        form = config.tool_format
        self._calls = form and CallReader(self._scanner, form, config, self._emit, name)
        self._reading = self._read()

    def end(self, *, is_cut: bool = False) -> list[OutputEvent]:
        """`is_cut` says that a limit or a stop string has ended the text, and not the model."""
        self._scanner.is_final, self._scanner.is_cut = True, is_cut
        return self.push("")

    def push(self, text: str) -> list[OutputEvent]:
        self._scanner.text += text
        next(self._reading, None)
        events, self._events = self._events, []
        return events

    def _read(self) -> Reading[None]:
        scanner, form = self._scanner, self._config.tool_format
        if not (yield from self._read_thought()):
            yield from self._skip_framing()
        if self._calls and form and form.may_be_bare and (yield from self._calls.read_bare()):
            yield from scanner.skip_space()
        stops = first_tags([*self._framing, *(form.openers if form else ())])
        while (yield from scanner.until(stops, self._emit_text, leaves_space=True)):
            if self._calls and (yield from self._calls.read_marked()):
                yield from scanner.skip_space()
            elif not (
                (yield from self._skip_framing())
                or (self._config.reasoning.framing and (yield from self._read_thought()))
            ):
                self._emit_text(scanner.take_character())

    def _read_thought(self) -> Reading[bool]:
        scanner, form = self._scanner, self._config.reasoning
        if not self.is_thinking:
            if not (self._config.may_think and (yield from scanner.accept(form.opener))):
                return False
            self.is_thinking = True
        yield from scanner.skip_space()
        yield from scanner.until([form.closer], self._emit_thought, leaves_space=True)
        yield from scanner.accept(form.closer)
        self.is_thinking = False
        if form.wrapper and (yield from scanner.accept(form.wrapper[0])):
            self._framing += form.wrapper[1:]
        yield from self._skip_framing()
        yield from scanner.skip_space()
        return True

    def _skip_framing(self) -> Reading[bool]:
        for marker in self._framing:
            if (yield from self._scanner.accept(marker)):
                for following in self._framing:
                    yield from self._scanner.accept(following)
                return True
        return False

    def _emit_text(self, text: str) -> None:
        self._emit(Text(text))

    def _emit_thought(self, text: str) -> None:
        if self._config.shows_thought:
            self._emit(Reasoning(text))

    def _emit(self, event: OutputEvent) -> None:
        if isinstance(event, ToolCall):
            self.num_calls += not event.is_cut
            self.has_cut_call |= event.is_cut
        append_event(self._events, event)
