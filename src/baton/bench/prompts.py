"""Prompts from a JSON Lines file."""

import json
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from baton.bench.counts import read_counts
from baton.bench.rows import Row, read_rows
from baton.bench.traces import OUTPUT_LENGTH

Messages = list[dict[str, Any]]

TEXT = ("prompt", "messages", "question", "text", "input")


@dataclass(frozen=True)
class Prompt:
    content: str | Messages
    output_len: int | None = None


def read_prompts(path: Path, *, limit: int | None = None) -> list[Prompt]:
    rows = list(islice(read_rows(path, TEXT), limit))
    contents = [_read_content(row) for row in rows]
    counted = [row for row in rows if row.get(OUTPUT_LENGTH) is not None]
    counts = zip(counted, read_counts(counted, OUTPUT_LENGTH), strict=True)
    output_lens = {row.line: max(1, count) for row, count in counts}
    return [Prompt(c, output_lens.get(row.line)) for row, c in zip(rows, contents, strict=True)]


def _read_content(row: Row) -> str | Messages:
    if not row.is_json:
        raise row.error('prompts must be JSON Lines, like {"prompt": "Hello"}.')
    content: str | Messages = row.require(TEXT)
    if not isinstance(content, str):
        content = _read_messages(row, content)
    try:
        json.dumps(content, ensure_ascii=False).encode()
    except UnicodeError as error:
        raise row.error("the prompt holds half of a character (a lone surrogate).") from error
    return content


def _read_messages(row: Row, value: Any) -> Messages:
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        messages = [
            {name.strip().lower().replace("-", "_"): field for name, field in message.items()}
            for message in value
        ]
        if all(isinstance(message.get("role"), str) for message in messages):
            return [message | {"role": message["role"].strip().lower()} for message in messages]
    raise row.error("the prompt is neither text nor a list of messages that each have a role.")
