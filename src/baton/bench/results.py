"""What a run measured, and the JSON file that keeps it."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from baton.errors import SetupError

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


class _Header(Struct):
    format: str
    version: Annotated[int, Meta(ge=1)]


class _File(_Header):
    runs: Annotated[list[Run], Meta(min_length=1)]


def write_runs(path: Path, runs: list[Run]) -> None:
    """An earlier file stays whole until the new one is."""
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_bytes(msgspec.json.encode(_File(FORMAT, VERSION, runs)) + b"\n")
        draft.replace(target)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from error


def read_runs(path: Path) -> list[Run]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        text = data.decode(json.detect_encoding(data))
        header = msgspec.json.decode(text, type=_Header)
        if header.format != FORMAT:
            raise ValueError(f"its format is {header.format!r:.40}")
        if header.version > VERSION:
            raise SetupError(
                f"{path} has version {header.version} of the results format, and this Baton reads "
                f"up to version {VERSION}. Upgrade Baton."
            )
        return msgspec.json.decode(text, type=_File).runs
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise SetupError(f"{path} is not a result of baton bench: {error}.") from error
