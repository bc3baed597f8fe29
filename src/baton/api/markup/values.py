"""Rewrites a call's arguments as JSON, while the model is still writing them.

One reader takes JSON, Python's literals and Gemma's, since models mix them. Its output is what
`json.dumps` would give, and can be completed to valid JSON at any point.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import regex

from baton.api.arguments import dump, parse_json
from baton.api.body import MAX_DEPTH
from baton.api.markup.formats import Tags
from baton.api.markup.scanner import Reading, Scanner, split_tags
from baton.api.schemas import Schema, find_text_choices, find_types, property_of, type_of

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_WORD = regex.compile(r"""\s*+([^\s,:=(){}\[\]<"']++)""")
_ASSIGN = regex.compile(r"\s*+[:=]")
_ENDS_VALUE = regex.compile(r"'\s*+[,:)}\]]")
_ESCAPES = (
    regex.compile(r"(?i)\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}"),
    regex.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})'),
)


class Malformed(Exception):
    """The text is not a value, or it ends in the middle of one."""


class ValueReader:
    def __init__(self, scanner: Scanner, quote: str | None, write: Callable[[str], object]) -> None:
        self.written_to = scanner.at  # The text before this position is in the output.
        self._scanner = scanner
        self._quote = quote
        self._output = write
        self._closers: list[str] = []  # of the objects, arrays and strings that are open
        self._pending = ""  # a comma and a key, which wait for their value to begin
        self._has_members = False  # in the outermost object

    def key(self) -> Reading[str]:
        word = yield from self._scanner.match(_WORD)
        pieces: list[str] = []
        if not (word or (yield from self._string(pieces.append))):
            raise Malformed
        if not (yield from self._scanner.match(_ASSIGN)):
            raise Malformed
        return word[1] if word else "".join(pieces)

    def members(self, closer: str) -> Reading[None]:
        """Reads an object whose opening bracket has been consumed."""
        return self._sequence("{}", closer)

    def tagged(self, tags: Tags, tail: str, schema: Schema, *, is_enforced: bool) -> Reading[None]:
        scanner, comma = self._scanner, ""
        self._open("{}")
        while found := (yield from scanner.accept(tags.key)):
            key, is_string = found["key"].strip(), found.groupdict().get("is_string")
            self._pending, comma = f"{comma}{dump(key)}: ", ", "
            yield from scanner.match(regex.compile(tags.padding))
            own = property_of(schema, key)
            if is_enforced and not find_text_choices(own, schema):  # The grammar has made it JSON.
                yield from self.value()
                yield from scanner.accept(tags.end)
                continue
            types: set[str] | None = find_types(own, schema)
            if is_string:
                types = {"string"} if is_string == "true" else None
            yield from self._bare_value(partial(self._bare_text, tags, tail), types)
        if scanner.is_cut and not (yield from scanner.sees(split_tags(tail)[0])):
            raise Malformed
        self._close()

    def finish_with(self, raw: str) -> None:
        """Completes the output after `Malformed`, with the model's own text as a last argument."""
        self._output(self._raw_member(raw) + "}")

    def break_off(self) -> None:
        """Adds the text that has not been rewritten yet, and leaves the start of a JSON object."""
        rest = self._scanner.text[self.written_to :]
        if self._closers[-1:] == ['"']:
            self._write_text(rest)
        elif rest.strip():
            self._output(self._raw_member(rest))
        elif not self._closers:
            self._output("{")

    def _raw_member(self, raw: str) -> str:
        inner = "".join(reversed(self._closers[1:]))
        start = inner + ", " * self._has_members if self._closers else "{"
        return f'{start}"_raw": {dump(raw)}'

    def value(self) -> Reading[None]:
        scanner = self._scanner
        for pair in ("{}", "[]"):
            if (yield from scanner.accept(pair[0])):
                return (yield from self._sequence(pair, pair[1]))
        if word := (yield from scanner.match(_WORD)):
            if (value := parse_json(_CONSTANTS.get(word[1], word[1]))) is ...:
                raise Malformed
            return self._write(dump(value))
        if not (yield from self._string(self._write_text, lambda: self._open('""'))):
            raise Malformed
        self._close()

    def _sequence(self, pair: str, closer: str) -> Reading[None]:
        if len(self._closers) == MAX_DEPTH:
            raise Malformed
        self._open(pair)
        comma = ""
        while not (yield from self._scanner.accept(closer)):
            key = f"{dump((yield from self.key()))}: " if pair == "{}" else ""
            self._pending, comma = comma + key, ", "
            yield from self.value()
            if not (
                (yield from self._scanner.accept(",")) or (yield from self._scanner.sees(closer))
            ):
                raise Malformed
        self._close()

    def _string(
        self, take: Callable[[str], object], on_start: Callable[[], None] = lambda: None
    ) -> Reading[bool]:
        scanner = self._scanner
        for quote in filter(None, (self._quote, '"', "'")):
            if (yield from scanner.accept(quote)):
                break
        else:
            return False
        on_start()
        while (yield from scanner.until([quote] + ["\\"] * (quote != self._quote), take)):
            start = scanner.at
            if scanner.text[start] == "\\":
                take((yield from self._escape(quote)))
            elif quote == "'" and not (yield from scanner.match(_ENDS_VALUE)):
                take(scanner.take_character())  # Templates do not escape an apostrophe.
            else:
                scanner.at = start + len(quote)
                return True
        raise Malformed

    def _escape(self, quote: str) -> Reading[str]:
        """A backslash that begins no escape stands for itself, as in a Windows path."""
        for pattern in _ESCAPES:
            if found := (yield from self._scanner.match(pattern)):
                return str(parse_json(f'"{found[0]}"'))
        self._scanner.at += self._scanner.text.startswith(quote, self._scanner.at + 1)
        return self._scanner.take_character()

    def _bare_value(
        self, read: Callable[[Callable[[str], object]], Reading[None]], types: set[str] | None
    ) -> Reading[None]:
        """`types` is None for a value that is known to be JSON."""
        held = [""]
        is_text = types is not None and types - {"null"} == {"string"}

        def take(piece: str) -> None:
            if not held:
                return self._write_text(piece)
            held[0] += piece
            # A string is passed on as soon as it is too long to be a null.
            if is_text and len(held[0]) > len("null"):
                self._open('""')
                self._write_text(held.pop())

        yield from read(take)
        if held:
            self._write(dump(_give_type(held[0], types)))
        else:
            self._close()

    def _bare_text(self, tags: Tags, tail: str, take: Callable[[str], object]) -> Reading[None]:
        """An end tag counts only before the next key or the tail, since a value may quote it."""
        scanner, last = self._scanner, split_tags(tail)[0]
        ends = {padding + tag for padding in (tags.padding, "") for tag in (tags.end, last)}
        while (yield from scanner.until(ends, take)):
            start = scanner.at
            if (yield from scanner.accept(tags.end)):
                if (
                    (yield from scanner.sees(tags.key))
                    or (yield from scanner.sees(last))
                    or (yield from scanner.sees_end())
                ):
                    return
            elif (yield from scanner.accept(tail)) and (yield from scanner.sees_end()):
                scanner.at = start  # The model has left the end tag out.
                return
            scanner.at = start + 1
            take(scanner.text[start])
        if scanner.is_cut:
            raise Malformed

    def _open(self, pair: str) -> None:
        self._write(pair[0])
        self._closers.append(pair[1])

    def _close(self) -> None:
        self._write(self._closers.pop())

    def _write_text(self, text: str) -> None:
        self._write(dump(text)[1:-1])

    def _write(self, text: str) -> None:
        self._has_members |= bool(self._pending)
        self._output(self._pending + text)
        self._pending, self.written_to = "", self._scanner.at


def read_value(scanner: Scanner) -> Reading[Any]:
    pieces: list[str] = []
    yield from ValueReader(scanner, None, pieces.append).value()
    return json.loads("".join(pieces))


def _give_type(text: str, types: set[str] | None) -> Any:
    """Text stays a string, unless it spells another type that the schema allows or needs."""
    scanner = Scanner()
    scanner.text, scanner.is_final = text, True
    try:
        next(read_value(scanner))
    except StopIteration as done:
        value = done.value
    except Malformed:
        return text
    if text[scanner.at :].strip():
        return text
    if types is None or (types and "string" not in types):
        return value
    is_allowed = not types or type_of(value) in types
    return value if is_allowed and not isinstance(value, str) else text
