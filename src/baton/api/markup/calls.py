"""Reads tool calls in any `ToolFormat`. Text that turns out not to be a call stays unread."""

from collections.abc import Callable
from hashlib import blake2b
from typing import Any

import regex

from baton.api.arguments import dump, read_arguments
from baton.api.markup.config import ParserConfig
from baton.api.markup.formats import Literals, Tags, ToolFormat
from baton.api.markup.scanner import Reading, Scanner, first_tags, split_tags
from baton.api.markup.values import Malformed, ValueReader, read_value
from baton.api.output import CallArguments, CallStart, OutputEvent, Text, ToolCall
from baton.api.schemas import property_of

_BETWEEN = regex.compile(r"([\s,;]*+)")
_ARGUMENTS_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("name", "type", "id")


class CallReader:
    def __init__(
        self,
        scanner: Scanner,
        form: ToolFormat,
        config: ParserConfig,
        emit: Callable[[OutputEvent], None],
        name: str,
    ) -> None:
        self._name = name
        self._scanner = scanner
        self._form = form
        self._config = config
        self._output = emit
        # The grammar constrains only the heads, so a call in a variant would go unchecked.
        self._heads = form.heads if config.is_enforced else (*form.heads, *form.variants)
        self._call = CallStart(-1, "", "")  # the newest call
        self._pieces: list[str] = []  # of that call's arguments

    def read_marked(self) -> Reading[bool]:
        scanner, form, start = self._scanner, self._form, self._scanner.at
        if not ((yield from scanner.accept(form.begin)) and (yield from self._read_one())):
            scanner.at = start
            return False
        while form.begin and (yield from self._read_after_gap(self._read_one)):
            pass
        yield from scanner.accept_tags(form.end)
        return True

    def read_bare(self) -> Reading[bool]:
        return self._read_envelopes(is_bare=True)

    def _read_after_gap(self, read: Callable[[], Reading[bool]]) -> Reading[bool]:
        start = self._scanner.at
        yield from self._scanner.match(_BETWEEN)
        if not (is_call := (yield from read())):
            self._scanner.at = start
        return is_call

    def _read_one(self) -> Reading[bool]:
        scanner, start = self._scanner, self._scanner.at
        for head in self._heads:
            if found := (yield from scanner.accept(head)):
                name = found.groupdict().get("name")
                if (yield from self._read_named(name) if name else self._read_envelopes()):
                    yield from scanner.accept_tags(self._form.tail)
                    return True
            scanner.at = start
        return False

    def _read_named(self, name: str) -> Reading[bool]:
        """Every format may have a JSON object in place of its own arguments."""
        arguments, tail = self._form.arguments, self._form.tail
        starts = ["{"]
        if isinstance(arguments, Tags):
            starts += first_tags([arguments.key, tail])
        elif arguments:
            starts.append(arguments.open)
        for start in starts:
            if (yield from self._scanner.sees(start)):
                self._begin(name)
                yield from self._read_arguments()
                return True
        return False

    def _read_envelopes(self, *, is_bare: bool = False) -> Reading[bool]:
        scanner, start = self._scanner, self._scanner.at
        in_list = (self._form.is_listed or not is_bare) and (yield from scanner.accept("["))
        if not (yield from self._read_envelope(is_bare)):
            scanner.at = start
            return False
        while (yield from self._read_after_gap(lambda: self._read_envelope(is_bare))):
            pass
        if in_list:
            yield from scanner.accept("]")
        return True

    def _read_envelope(self, is_bare: bool) -> Reading[bool]:
        """JSON without a marker before it is a call only if it names a tool."""
        scanner, index, is_whole = self._scanner, self._call.index, False
        members: dict[str, Any] = {}
        if not (yield from scanner.accept("{")):
            return False
        start, keys = scanner.at, self._new_reader()
        try:
            while not (yield from scanner.accept("}")):
                key, has_begun = (yield from keys.key()), self._call.index > index
                if has_begun and not is_whole and key in _ARGUMENTS_KEYS:
                    yield from self._read_arguments()
                    is_whole = True
                elif is_bare and not has_begun and key not in _ARGUMENTS_KEYS + _OTHER_KEYS:
                    return False
                else:
                    members[key] = yield from read_value(scanner)
                if key == "name" and not has_begun:
                    name = members[key]
                    if not (name and isinstance(name, str)):
                        return False
                    if is_bare and name not in self._config.tools:
                        return False
                    self._begin(name)
                start = scanner.at
                yield from scanner.accept(",")
        except Malformed:
            scanner.at = start
            has_arguments = is_whole or members.keys() & _ARGUMENTS_KEYS
            if self._call.index > index and not has_arguments and (yield from self._is_broken()):
                yield from self._give_up(self._new_reader(), start)
                is_whole = True
        if self._call.index > index:
            self._end_envelope(members, is_whole)
        return self._call.index > index

    def _is_broken(self) -> Reading[bool]:
        """Whether more is missing from an envelope than its closing brace."""
        scanner = self._scanner
        if (yield from scanner.sees_end()):
            return scanner.is_cut
        return not (self._form.tail and (yield from scanner.sees(self._form.tail)))

    def _end_envelope(self, members: dict[str, Any], is_whole: bool) -> None:
        """Some models put the arguments before the name, and some put them beside it."""
        others = {key: value for key, value in members.items() if key not in _OTHER_KEYS}
        if not is_whole:
            key = next((key for key in _ARGUMENTS_KEYS if key in others), None)
            if key:
                arguments = others.pop(key)
            else:
                schema = self._config.tools.get(self._call.name, {})
                own = {
                    k: members[k] for k in members.keys() & {"type", "id"} if property_of(schema, k)
                }
                arguments, others = own | others, {}
            self._write(dump(read_arguments(arguments)))
            self._end()
        if others:
            self._output(Text(dump(others)))

    def _read_arguments(self) -> Reading[None]:
        scanner, form = self._scanner, self._form
        yield from scanner.skip_space()
        start, reader = scanner.at, self._new_reader()
        try:
            if (yield from scanner.accept("{")):
                yield from reader.members("}")
            elif isinstance(form.arguments, Tags):
                schema = self._config.tools.get(self._call.name, {})
                is_enforced = self._config.is_enforced
                yield from reader.tagged(form.arguments, form.tail, schema, is_enforced=is_enforced)
            elif form.arguments and (yield from scanner.accept(form.arguments.open)):
                yield from reader.members(form.arguments.close)
            else:  # The arguments may be null, or JSON-encoded twice.
                self._write(dump(read_arguments((yield from read_value(scanner)))))
        except Malformed:
            yield from self._give_up(reader, start)
        else:
            self._end()

    def _give_up(self, reader: ValueReader, start: int) -> Reading[None]:
        """Ends a call whose arguments cannot be read. The call keeps their raw text."""
        scanner, form = self._scanner, self._form
        ends = first_tags([form.tail, *form.openers]) | {*split_tags(form.end)[-1:]}
        if not (yield from scanner.until(ends, len)) and scanner.is_cut:
            reader.break_off()
            self._end(is_cut=True)
        else:
            reader.finish_with(raw := scanner.text[start : scanner.at].strip())
            self._end(dump({"_raw": raw}))

    def _new_reader(self) -> ValueReader:
        arguments = self._form.arguments
        quote = arguments.quote if isinstance(arguments, Literals) else None
        return ValueReader(self._scanner, quote, self._write)

    def _begin(self, name: str) -> None:
        digits = blake2b(f"{self._name} {self._call.index}".encode(), digest_size=12).hexdigest()
        length = self._config.id_length
        id = digits[:length] if length else f"call_{digits}"
        self._call, self._pieces = CallStart(self._call.index + 1, id, name), []
        self._emit(self._call)

    def _write(self, text: str) -> None:
        self._pieces.append(text)
        self._emit(CallArguments(self._call.index, text))

    def _end(self, arguments: str | None = None, *, is_cut: bool = False) -> None:
        call = self._call
        self._emit(
            ToolCall(call.index, call.id, call.name, arguments or "".join(self._pieces), is_cut)
        )

    def _emit(self, event: OutputEvent) -> None:
        if self._config.many_calls or not self._call.index:
            self._output(event)
