"""Reads CSV and JSON Lines files as people and spreadsheets save them."""

import csv
import io
import json
import math
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

from baton.errors import SetupError

Lines = Iterable[tuple[int, str]]

_DELIMITERS = ",;\t|"
_SKIPPED = ("#", "//", "```")  # Text that was copied from Markdown keeps its fences.
_MAX_TITLE_LINES = 20


@dataclass(frozen=True)
class Row:
    """One record. Field names match whatever their letter case and punctuation."""

    path: Path
    line: int
    fields: dict[str, Any]
    is_json: bool

    def error(self, cause: str) -> SetupError:
        return _error(self.path, self.line, cause)

    def get(self, names: Iterable[str]) -> Any:
        """The value of the first of these fields that has one."""
        values = (self.fields.get(_key(name)) for name in names)
        return next((value for value in values if value not in (None, "")), None)

    def require(self, names: tuple[str, ...]) -> Any:
        if (value := self.get(names)) is None:
            raise self.error(f"it has no {' or '.join(names[:2])}.")
        return value


def read_rows(path: Path, columns: Collection[str]) -> Iterator[Row]:
    """JSON Lines, or else CSV from the first line that names one of `columns`."""
    lines = read_lines(path, _SKIPPED)
    first = next(lines, None)
    if first is None:
        raise SetupError(f"{path} is empty.")
    text, rest = first[1], chain([first], lines)
    if text.startswith(("{", "[")) or path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return _json_rows(path, rest)
    return _csv_rows(path, rest, columns)


def read_lines(path: Path, comments: tuple[str, ...] = ("#", "//")) -> Iterator[tuple[int, str]]:
    """The lines that are neither blank nor comments, with their numbers."""
    try:
        with path.open("rb") as file:
            start = file.peek(4)[:4]
            if start.startswith((b"PK\x03\x04", b"\x1f\x8b", b"PAR1")):
                raise SetupError(f"{path} is not text. Unpack it, or save it as CSV or JSON Lines.")
            encoding = json.detect_encoding(start)
            with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
                for number, line in enumerate(text, 1):
                    line = line.strip(" \r\n\x00\x1a\xa0\ufeff")
                    if line.strip() and not line.startswith(comments):
                        yield number, line
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror or error}.") from error
    except UnicodeError as error:
        raise SetupError(f"{path} is not valid {encoding}. Save it as UTF-8.") from error


def _json_rows(path: Path, lines: Lines) -> Iterator[Row]:
    for number, line in lines:
        if line.startswith("["):
            raise _error(path, number, "a JSON array starts here. Put one object a line.")
        try:
            line.encode()
            record = json.loads(line.removesuffix(","), parse_float=_parse_float)
        except UnicodeError as error:
            raise _error(path, number, "it is not UTF-8. Save the file as UTF-8.") from error
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too large or too deep")
            raise _error(path, number, f"not JSON ({cause}). Put one object a line.") from error
        if not isinstance(record, dict):
            raise _error(path, number, "not a JSON object. Put one object a line.")
        yield Row(path, number, {_key(name): value for name, value in record.items()}, True)


def _parse_float(text: str) -> float | str:
    """A number too large for a float stays text, so that an error can quote it as it stands."""
    return number if math.isfinite(number := float(text)) else text


def _csv_rows(
    path: Path, lines: Iterator[tuple[int, str]], columns: Iterable[str]
) -> Iterator[Row]:
    header, delimiter = _find_header(path, lines, list(columns))
    for number, line in lines:
        cells = _split(path, number, line, delimiter)
        if not any(cells) or _key(cells[0]) == header[0] != "":  # Joined files repeat the header.
            continue
        if any(cells[len(header) :]):
            cause = f"it has {len(cells)} cells, and the header has {len(header)}."
            raise _error(path, number, cause)
        yield Row(path, number, dict(zip(header, cells, strict=False)), False)


def _find_header(
    path: Path, lines: Iterator[tuple[int, str]], columns: list[str]
) -> tuple[list[str], str]:
    wanted, first = set(map(_key, columns)), None
    for _, (number, line) in zip(range(_MAX_TITLE_LINES), lines, strict=False):
        first = first or number
        for delimiter in _DELIMITERS:
            header = [_key(cell) for cell in _split(path, number, line, delimiter)]
            if found := wanted.intersection(header):
                if repeated := [name for name in found if header.count(name) > 1]:
                    raise _error(path, number, f"two columns are named {repeated[0]}.")
                return header, delimiter
    cause = f"expected JSON Lines, or a CSV header with a column such as {columns[0]}."
    raise _error(path, first or 1, cause)


def _split(path: Path, number: int, line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise _error(path, number, f"not CSV ({error}).") from error
    return [cell.strip() for cell in cells]


@lru_cache(maxsize=256)
def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _error(path: Path, line: int, cause: str) -> SetupError:
    return SetupError(f"{path}, line {line}: {cause}")
