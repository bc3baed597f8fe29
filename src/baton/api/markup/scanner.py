"""Lets a parser of a stream be written as if it had the whole text.

The methods are generators, which yield whenever the text so far does not decide their result. A
parser that is built of them therefore gives the same result however the text is cut into pieces.
"""

import re
from collections.abc import Callable, Generator, Iterable
from functools import cache
from typing import TypeVar

import regex

from baton.api.text import start_of_partial

_T = TypeVar("_T")
Reading = Generator[None, None, _T]

_FIELDS = {
    "{name}": r"""(?P<name>[^\s<>{}()\[\]"']{1,256})""",
    "{key}": r"(?P<key>[^\n<>]{1,256}?)",
    "{index}": r"(?P<index>\w{0,32})",
    "{is_string}": r"(?P<is_string>true|false)",
}
_SPACE = regex.compile(r"(\s*+)")


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0  # the position in `text`; a parser sets it back to backtrack
        self.is_final = False
        self.is_cut = False  # The text ends because of a limit, and not by the model's choice.

    def match(self, pattern: regex.Pattern[str]) -> Reading[regex.Match[str] | None]:
        """A part of the pattern that could grow with more text must be in a group."""
        while found := pattern.match(self.text, self.at, partial=not self.is_final):
            may_grow = found.lastindex and found.end(found.lastindex) == len(self.text)
            if self.is_final or not (found.partial or may_grow):
                self.at = found.end()
                break
            yield
        return found

    def accept(self, marker: str) -> Reading[regex.Match[str] | None]:
        """Consumes the marker and the white space before it, if the marker comes next."""
        return self.match(_compile(marker))

    def accept_tags(self, marker: str) -> Reading[None]:
        """Consumes those tags of the marker that the model has not left out."""
        for tag in split_tags(marker):
            yield from self.accept(tag)

    def sees(self, marker: str) -> Reading[bool]:
        start = self.at
        found = yield from self.accept(marker)
        self.at = start
        return bool(found)

    def skip_space(self) -> Reading[None]:
        yield from self.match(_SPACE)

    def sees_end(self) -> Reading[bool]:
        start = self.at
        yield from self.skip_space()
        is_at_end, self.at = self.at == len(self.text), start
        return is_at_end

    def until(
        self, stops: Iterable[str], take: Callable[[str], object], *, leaves_space: bool = False
    ) -> Reading[bool]:
        """Gives `take` the text before the first of these strings. False if none of them comes."""
        while True:
            text, start = self.text[self.at :], self.at
            found = [index for stop in stops if (index := text.find(stop)) >= 0]
            partial = [] if self.is_final else [start_of_partial(text, stop) for stop in stops]
            end = min([len(text), *found, *partial])
            before = text[:end].rstrip() if leaves_space and (found or partial) else text[:end]
            self.at = start + len(before)
            if before:
                take(before)
            if end in found or self.is_final:
                return end in found
            yield

    def take_character(self) -> str:
        """The next character that is not white space, with the white space before it."""
        rest = self.text[self.at :]
        count = len(rest) - len(rest.lstrip()) + 1
        self.at += count
        return rest[:count]


def split_tags(marker: str) -> list[str]:
    """The parts of a marker between which a model may put white space."""
    parts = re.split(r"\s+|(?<=>)|(?=<)|(?<=\])|(\{\w+\})", marker)
    return list(filter(None, parts))


def first_tags(markers: Iterable[str]) -> set[str]:
    return {tag for marker in markers for tag in split_tags(marker)[:1]}


@cache
def _compile(marker: str) -> regex.Pattern[str]:
    parts = (_FIELDS.get(tag) or regex.escape(tag) for tag in split_tags(marker))
    return regex.compile("".join(rf"\s*+{part}" for part in parts))
