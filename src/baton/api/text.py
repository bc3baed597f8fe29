"""Turns a stream of bytes into text that is safe to send."""

import codecs


class TextStream:
    """Holds back incomplete UTF-8 characters, and text that may yet become a stop string."""

    def __init__(self, stops: list[str], *, keep_stop: bool = False) -> None:
        self.matched_stop: str | None = None
        self.length = 0  # characters decoded so far, including those held back
        self._stops = stops
        self._keep_stop = keep_stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, data: bytes, *, final: bool = False, may_stop: bool = True) -> str:
        if self.matched_stop:
            return ""
        text = self._held + self._decoder.decode(data, final)
        self.length += len(text) - len(self._held)
        found = [(index, stop) for stop in self._stops if (index := text.find(stop)) >= 0]
        if found and may_stop:
            start, stop = min(found)
            self.matched_stop = stop
            return text[: start + len(stop) * self._keep_stop]
        safe = len(text)
        if not final:
            safe = min((start_of_partial(text, stop) for stop in self._stops), default=safe)
        self._held = text[safe:]
        return text[:safe]


def start_of_partial(text: str, stop: str) -> int:
    """The start of the longest suffix of `text` that is a prefix of `stop`, else len(text)."""
    index = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while index >= 0 and not stop.startswith(text[index:]):
        index = text.find(stop[0], index + 1)
    return len(text) if index < 0 else index
