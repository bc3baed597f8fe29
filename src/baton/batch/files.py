"""The input and output files of a batch.

A result's id is a digest of its request, so a later run knows which requests have been answered,
even if lines were added, moved or repaired in between.
"""

import json
import os
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from baton.bench.rows import read_lines
from baton.errors import SetupError

Json = dict[str, Any]

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
_ID_PREFIX = "batch_req_"


@dataclass(frozen=True)
class Line:
    id: str
    number: int
    request: Json
    problem: str | None  # why it cannot be sent

    def result(self, response: Json | None, error: Json | None = None) -> Json:
        custom_id = self.request.get("custom_id")
        return {"id": self.id, "custom_id": custom_id, "response": response, "error": error}


def read_requests(path: Path) -> list[Line]:
    lines: list[Line] = []
    seen: Counter[str] = Counter()
    for number, text in read_lines(path.expanduser()):
        if not lines and text.startswith("["):
            raise SetupError(f"{path} holds a JSON array. Put one request on each line.")
        try:
            text.encode()
            request = json.loads(text.removesuffix(","))
            problem, text = _find_problem(request), json.dumps(request, sort_keys=True)
        except UnicodeError:
            request, problem = {}, "it is not UTF-8; save the file as UTF-8"
        except (ValueError, RecursionError) as error:
            request, problem = {}, f"it is not JSON ({getattr(error, 'msg', 'too large or deep')})"
        seen[digest := xxhash.xxh3_128_hexdigest(text.encode(errors="backslashreplace"))] += 1
        id = f"{_ID_PREFIX}{digest}_{seen[digest]}"
        lines.append(Line(id, number, request if isinstance(request, dict) else {}, problem))
    if all(line.problem for line in lines):
        cause = f" Line {lines[0].number}: {lines[0].problem}." if lines else ""
        raise SetupError(f"{path} has no request that can be sent.{cause}")
    return lines


def _find_problem(request: Any) -> str | None:
    if not (isinstance(request, dict) and isinstance(request.get("body"), dict)):
        return 'it should be an object with "custom_id", "method", "url" and "body"'
    if str(request.get("method", "POST")).upper() != "POST":
        return "its method should be POST"
    if request.get("url") not in ROUTES:
        return f"its url should be one of {', '.join(ROUTES)}"
    return "a batch cannot stream" if request["body"].get("stream") else None


class Results:
    """Each result is appended when it comes, so a run that is killed loses none."""

    def __init__(self, path: Path, lines: list[Line]) -> None:
        """Keeps the answers that the file has. Its failures are dropped, to be tried again."""
        self.path = path.expanduser()
        self._lines = lines
        self._is_stream = self.path.exists() and not (self.path.is_file() or self.path.is_dir())
        self.by_id = {} if self._is_stream else self._read_answers()
        self.sort()

    @property
    def num_failed(self) -> int:
        return sum(bool(result["error"]) for result in self.by_id.values())

    def add(self, result: Json) -> None:
        self.by_id[result["id"]] = result
        self._write(self.path, "a", [result])

    def sort(self) -> None:
        """Puts the results into the order of the requests."""
        if not self._is_stream:
            target = self.path.resolve()
            scratch = target.with_name(f".{target.name}.partial")
            self._write(scratch, "w", [self.by_id[x.id] for x in self._lines if x.id in self.by_id])
            if target.exists():
                shutil.copymode(target, scratch)
            os.replace(scratch, target)

    def _write(self, path: Path, mode: str, results: list[Json]) -> None:
        try:
            with path.open(mode) as file:
                file.writelines(json.dumps(result) + "\n" for result in results)
        except OSError as error:
            raise SetupError(f"Cannot write {self.path}: {error.strerror}.") from error

    def _read_answers(self) -> dict[str, Json]:
        answers, ids = {}, {line.id for line in self._lines}
        for number, text in read_lines(self.path, comments=()) if self.path.exists() else ():
            try:
                result = json.loads(text)
                if result["error"] is None:
                    answers[result["id"]] = result
                is_ours = result["id"] in ids if result["error"] is None else _is_ours(text)
            except (ValueError, KeyError, TypeError):
                is_ours = _is_ours(text)  # A run was killed while it wrote this line.
            if not is_ours:
                raise SetupError(
                    f"{self.path}, line {number}, is no result of these requests, and would be "
                    "lost. Name another output file, or remove that line."
                )
        return answers


def _is_ours(text: str) -> bool:
    start = f'{{"id": "{_ID_PREFIX}'
    return text.startswith(start) or start.startswith(text)
