"""What a run measured, and the JSON file that keeps it."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from baton.bench.files import Header, read_file, write_file

FORMAT = "baton-bench"
VERSION = 1


class Sample(Struct, kw_only=True):
    """One request. Its times in milliseconds count from when it was sent."""

    sent_s: float
    late_s: float = 0.0  # how long after its time in the schedule; 0 in a closed loop
    is_measured: bool = True
    error: str | None = None
    max_tokens: int
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int = 0
    has_usage: bool = False  # Without the server's count, a chunk counts as one token.
    ended_early: bool = False  # in spite of ignore_eos
    chunks_ms: list[float] = []


class Run(Struct, kw_only=True):
    label: str
    workload: str
    url: str
    model: str
    date: str
    flags: dict[str, Any] = {}
    targets_ms: dict[str, float] = {}
    duration_s: Annotated[float, Meta(gt=0)]
    client_cpu_s: float = 0.0
    interrupted: bool = False
    summary: dict[str, Any] = {}  # For scripts. Baton works it out afresh from the requests.
    requests: list[Sample]


class _File(Header):
    runs: Annotated[list[Run], Meta(min_length=1)]


def write_runs(path: Path, runs: list[Run]) -> None:
    write_file(path, msgspec.json.encode(_File(FORMAT, VERSION, runs)))


def read_runs(path: Path) -> list[Run]:
    return read_file(path, _File, Header(FORMAT, VERSION), "a result of baton bench").runs
