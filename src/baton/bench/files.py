"""The files that `baton bench` and `baton plan` write. Their JSON has a format and a version."""

import importlib.util
import json
import math
import os
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from baton.errors import SetupError


class Header(Struct):
    format: str
    version: Annotated[int, Meta(ge=1)]


_File = TypeVar("_File", bound=Header)


def write_file(path: Path, content: bytes) -> None:
    """Replace the file atomically, so that a failed write leaves the earlier one whole."""
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_bytes(content + b"\n")
        draft.replace(target)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from error


def read_file(path: Path, kind: type[_File], newest: Header, title: str) -> _File:
    """`title` completes "It is not ..."."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        # Unlike msgspec, json reads UTF-16 too, and its errors name the line.
        content = json.loads(data, parse_float=_parse_finite, parse_constant=_parse_finite)
        header = msgspec.convert(content, Header)
        if header.format != newest.format:
            raise ValueError(f"its format is {header.format!r:.40}")
        if header.version > newest.version:
            raise SetupError(
                f"{path} has version {header.version} of its format, and this Baton reads "
                f"up to version {newest.version}. Upgrade Baton."
            )
        return msgspec.convert(content, kind)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise SetupError(f"{path} is not {title}: {error}.") from error


def _parse_finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.40} is not a finite number")
    return number


def check_plot(path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise SetupError("--plot needs matplotlib: pip install 'baton-serve[plot]'")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise SetupError(f"--plot {path}: the name must end in .png, .svg or .pdf.")
    check_writable(path)


def check_writable(path: Path, unless: Path | None = None) -> None:
    """Refuse a path that cannot be written, or that would replace the input file `unless`."""
    if unless and path.resolve() == unless.resolve():
        raise SetupError(f"That would replace {unless}. Choose another name.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_replaceable = path.is_file() or not path.exists()
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from error
    if not (is_replaceable and os.access(path.parent, os.W_OK)):
        raise SetupError(f"Cannot write {path}. Name a file in a folder that you may write to.")
