"""Azure's and Mooncake's traces: when requests came, how long they were, and what they shared."""

import json
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from baton.bench.counts import parse_number, read_counts
from baton.bench.rows import Row, read_rows
from baton.bench.times import TIMESTAMP, read_times
from baton.errors import SetupError

_MAX_EXACT = 10**15  # A spreadsheet keeps 15 digits.

MOONCAKE_BLOCK_SIZE = 512
INPUT_LENGTH = ("ContextTokens", "input_length", "input_tokens", "prompt_tokens", "Request tokens")
OUTPUT_LENGTH = (
    *("GeneratedTokens", "output_length", "output_tokens"),
    *("completion_tokens", "max_tokens", "Response tokens"),
)


@dataclass(frozen=True)
class Shape:
    """A prompt known only by its length, and by the blocks that it starts with."""

    length: int
    blocks: tuple[tuple[int, int], ...] = ()  # (id, length); equal ids mean equal tokens

    def tokens(self, vocabulary: Sequence[int], salt: str, name: str) -> list[int]:
        """Token ids. Prompts of one `salt` share their blocks; `name` decides the rest."""
        tokens: list[int] = []
        for id, length in self.blocks:
            tokens += random.Random(f"{salt} block {id}").choices(vocabulary, k=length)
        rest = random.Random(f"{salt} rest {name}").choices(vocabulary, k=self.length - len(tokens))
        return tokens + rest


@dataclass(frozen=True)
class Arrival:
    at_s: float
    prompt: Shape
    output_len: int


def read_trace(
    path: Path,
    *,
    limit: int | None = None,
    time_scale: float = 1.0,
    length_scale: float = 1.0,
    block_size: int = MOONCAKE_BLOCK_SIZE,
    unit_s: float | None = None,
) -> list[Arrival]:
    """The file's first `limit` requests, in order of arrival from time 0.

    Blocks shrink along with prompts, so that the same share of each prompt stays shared.
    """
    rows = list(islice(read_rows(path, INPUT_LENGTH), limit))
    if not rows:
        raise SetupError(f"{path} has no requests.")
    times = read_times(rows, unit_s)
    lengths = read_counts(rows, INPUT_LENGTH), read_counts(rows, OUTPUT_LENGTH)
    arrivals = [
        Arrival(
            at_s * time_scale,
            _read_shape(row, input_len, block_size, length_scale),
            max(1, round(output_len * length_scale)),
        )
        for row, at_s, input_len, output_len in zip(rows, times, *lengths, strict=True)
    ]
    return sorted(arrivals, key=lambda arrival: arrival.at_s)


def is_trace_row(row: Row) -> bool:
    return row.get(TIMESTAMP) is not None or row.get(INPUT_LENGTH) is not None


def _read_shape(row: Row, full_length: int, block_size: int, scale: float) -> Shape:
    ids = _read_ids(row)
    if len(ids) > math.ceil(max(1, full_length) / block_size):
        raise row.error(
            f"{len(ids)} hash_ids of {block_size} tokens are too many for {full_length} tokens. "
            "Give their size with --timed-trace-chunk-hash-size."
        )
    length = max(1, round(full_length * scale))
    edges = [min(length, round(index * block_size * scale)) for index in range(len(ids) + 1)]
    return Shape(length, tuple((id, edges[i + 1] - edges[i]) for i, id in enumerate(ids)))


def _read_ids(row: Row) -> list[int]:
    value = row.get(["hash_ids"])
    try:
        ids = json.loads(value) if isinstance(value, str) else [] if value is None else value
        if isinstance(ids, list):
            return [_read_id(id) for id in ids]
    except (ValueError, RecursionError):
        pass
    raise row.error(f"hash_ids is {value!r:.40}, which is not a list of whole numbers.")


def _read_id(value: object) -> int:
    """A long id must be in plain digits, since rounding could have made two ids equal."""
    number = None if isinstance(value, int) else parse_number(str(value))
    if number is not None and -_MAX_EXACT < number < _MAX_EXACT and number == int(number):
        return int(number)
    return int(str(value).removesuffix(".0"))
