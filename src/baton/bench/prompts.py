"""Prompts from a JSON Lines file."""

import json
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from baton.bench.rows import Row, read_rows
from baton.bench.traces import OUTPUT_LENGTH

Messages = list[dict[str, Any]]

TEXT = ("prompt", "messages", "question", "text", "input")


@dataclass(frozen=True)
class Prompt:
    content: str | Messages
    output_len: int | None = None


def read_prompts(path: Path, *, limit: int | None = None) -> list[Prompt]:
    return [_read_prompt(row) for row in islice(read_rows(path, TEXT), limit)]


def _read_prompt(row: Row) -> Prompt:
    if not row.is_json:
        raise row.error('prompts must be JSON Lines, like {"prompt": "Hello"}.')
    content = row.require(TEXT)
    if not isinstance(content, str):
        content = _read_messages(row, content)
    try:
        json.dumps(content, ensure_ascii=False).encode()
    except UnicodeError as error:
        raise row.error("the prompt holds half of a character (a lone surrogate).") from error
    if row.get(OUTPUT_LENGTH) is None:
        return Prompt(content)
    return Prompt(content, max(1, row.count(OUTPUT_LENGTH)))


def _read_messages(row: Row, value: Any) -> Messages:
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        messages = [
            {name.strip().lower().replace("-", "_"): field for name, field in message.items()}
            for message in value
        ]
        if all(isinstance(message.get("role"), str) for message in messages):
            return [message | {"role": message["role"].strip().lower()} for message in messages]
    raise row.error("the prompt is neither text nor a list of messages that each have a role.")
