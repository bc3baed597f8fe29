"""Reads settings from a YAML file, BATON_* variables and flags, in rising order of precedence."""

import difflib
import json
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import yaml
from pydantic import ValidationError
from yaml.reader import Reader, ReaderError

from baton.core.protocol.messages import Role
from baton.errors import SetupError, describe_unknown
from baton.settings import vllm
from baton.settings.definition import (
    LISTS,
    PAIRS,
    Settings,
    choices_of,
    flag_of,
    may_differ_by_role,
)

log = logging.getLogger(__name__)

FILE_VERSION = "1"
ROLES: tuple[Role, ...] = ("prefill", "decode")

_PREFIX = "BATON_"
_KNOWN_NAMES = (*Settings.model_fields, *vllm.SWITCHES, *vllm.WITH_VALUE)
_SECRETS = ("api_key", "admin_key", "cluster_secret")
_LAYOUT = re.compile(
    r"^[ \t\xa0]*(?:[\w-]+[ \t\xa0]*:[ \t\xa0]+)?|[ \t\xa0]+(?=\r?$)", re.MULTILINE
)
"""The blanks around names and values, where editors and web pages put tabs and no-break spaces."""


@dataclass(frozen=True)
class Entry:
    name: str
    value: str
    origin: str  # where the value was given, for error messages
    role: Role | None = None
    is_reset: bool = False  # True restores the setting's default.


@dataclass(frozen=True)
class Configuration:
    shared: Settings
    by_role: dict[Role, Settings]


def load_configuration(
    flags: Mapping[str, str],
    overrides: list[str],
    file: Path | None,
    environ: Mapping[str, str],
) -> Configuration:
    entries = [
        *(sorted(_read_file(file), key=lambda entry: entry.role is not None) if file else ()),
        *_read_variables(environ),
        *(Entry(name, value, flag_of(name)) for name, value in flags.items()),
        *map(_read_override, overrides),
    ]
    drafting = (entry for entry in entries if entry.name == "speculative_config")
    defaults = [replace(entry, name="speculative_tokens", value="4") for entry in drafting]
    entries = defaults + [own for entry in entries for own in _translate(entry)]
    _check_names(entries)
    by_role = {role: _build([e for e in entries if e.role in (None, role)]) for role in ROLES}
    with_own_limit = {e.role for e in entries if e.role and e.name == "max_model_len"}
    if len(with_own_limit) == 1:  # One role's limit also holds for the other role.
        limit = min((s.max_model_len for s in by_role.values() if s.max_model_len), default=None)
        for role in set(ROLES) - with_own_limit:
            by_role[role] = by_role[role].model_copy(update={"max_model_len": limit})
    return Configuration(_build([entry for entry in entries if entry.role is None]), by_role)


def _build(entries: list[Entry]) -> Settings:
    latest = {entry.name: entry for entry in entries}
    latest = {name: entry for name, entry in latest.items() if not entry.is_reset}
    if "model" not in latest:
        raise SetupError("Name a model: a Hugging Face name or a path, as MODEL or in --config.")
    try:
        return Settings.model_validate({name: _spell(entry) for name, entry in latest.items()})
    except ValidationError as error:
        first = error.errors()[0]
        entry = latest[str(first["loc"][0])]
        problem = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if entry.name == "quantization":  # vLLM takes the checkpoint's own method here.
            problem += ". A quantized checkpoint needs no flag"
        value = " ".join(entry.value.splitlines()) if entry.name == PAIRS else entry.value
        shown = "" if entry.name in _SECRETS else f" {value!r}"
        raise SetupError(f"Bad value{shown} for {entry.origin}: {problem}.") from error


def _spell(entry: Entry) -> str:
    """The entry's value. A choice from a fixed list may be written in any letter case."""
    is_choice = choices_of(entry.name) or entry.name == "device"
    return _normalize(entry.value) if is_choice else entry.value


def _translate(entry: Entry) -> list[Entry]:
    try:
        translated = vllm.translate(entry.name, entry.value)
    except ValueError as error:
        raise SetupError(f"Bad value {entry.value!r} for {entry.origin}: {error}.") from error
    return [
        replace(entry, name=name, value=value or "", is_reset=value is None)
        for name, value in translated.items()
    ]


def _check_names(entries: list[Entry]) -> None:
    if unknown := {e.name: e.origin for e in entries if e.name not in Settings.model_fields}:
        raise SetupError(describe_unknown("setting", unknown, (*_KNOWN_NAMES, *ROLES)))
    for entry in entries:
        if entry.role and not may_differ_by_role(entry.name):
            raise SetupError(f"{entry.origin} holds for the whole server, not for one role.")


def _normalize(name: str) -> str:
    return name.strip().lower().lstrip("-").replace("-", "_")


def _read_variables(environ: Mapping[str, str]) -> Iterator[Entry]:
    for variable, value in environ.items():
        if not variable.startswith(_PREFIX):
            continue
        name = _normalize(variable.removeprefix(_PREFIX))
        if not value:
            if name in _SECRETS:
                log.warning(f"{variable} is empty, and guards nothing.")
            continue
        # Kubernetes also sets BATON_* variables, if a service is called baton.
        is_meant = difflib.get_close_matches(name, Settings.model_fields, 1, cutoff=0.75)
        if is_meant and not value.startswith("tcp://"):
            yield Entry(name, value, variable)
        else:
            log.warning(f"{variable} is not a setting, and is ignored.")


def _read_override(text: str) -> Entry:
    target, equals, value = text.partition("=")
    role, _, name = _normalize(target).partition(".")
    if not (equals and name) or role not in ROLES:
        raise SetupError(f"--set {text} should look like prefill.NAME=VALUE or decode.NAME=VALUE.")
    return Entry(name, value, f"--set {target}", role)


def _read_text(file: Path) -> str:
    """The file as YAML's own reader decodes it, with the blanks that YAML refuses replaced."""
    try:
        data = file.expanduser().read_bytes()
        text = Reader(data).prefix(len(data)).strip("\ufeff\0")
    except OSError as error:
        raise SetupError(f"Cannot read {file}: {error.strerror}.") from error
    except ReaderError as error:
        if error.encoding == "unicode":  # It decodes, but holds control characters.
            raise SetupError(f"{file} is not text in UTF-8 or UTF-16.") from error
        line = data[: error.position].count(b"\n") + 1
        raise SetupError(f"{file}, line {line}, is not text in UTF-8. Save it as that.") from error
    return _LAYOUT.sub(lambda found: found[0].replace("\xa0", " ").expandtabs(), text)


def _read_file(file: Path) -> Iterator[Entry]:
    try:
        # Nodes keep their line numbers and their text, so an API key like 0123 stays a string.
        root = yaml.compose(_read_text(file), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise SetupError(f"{file}, line {line}, is not valid YAML: {error.problem}.") from error
    if root is not None:
        yield from _read_section(file, root, None)


def _read_section(file: Path, section: yaml.Node, role: Role | None) -> Iterator[Entry]:
    if not isinstance(section, yaml.MappingNode):
        raise SetupError(f"{file}, line {section.start_mark.line + 1}: expected NAME: VALUE lines.")
    seen = set()
    for key, value in section.value:
        name = _normalize(str(key.value))
        origin = f"{key.value} ({file}, line {key.start_mark.line + 1})"
        if name in seen:
            raise SetupError(f"{origin} is set twice.")
        seen.add(name)
        if value.tag.endswith(":null"):
            if name in _SECRETS and not value.value:  # A key that begins with # reads as a comment.
                raise SetupError(f"{origin} is empty. Put the value in quotes, or drop the line.")
            continue
        if role is None and name in ROLES:
            yield from _read_section(file, value, name)
        elif name == PAIRS and not isinstance(value, yaml.ScalarNode):
            yield Entry(name, _join_pairs(value, origin), origin, role)
        elif not isinstance(value, yaml.ScalarNode):
            yield Entry(name, _flatten(name, value, origin), origin, role)
        elif role is not None or name != "version":
            yield Entry(name, value.value, origin, role)
        elif value.value != FILE_VERSION:
            raise SetupError(f"{origin} is {value.value}; this Baton reads version {FILE_VERSION}.")


def _flatten(name: str, node: yaml.Node, origin: str) -> str:
    """The text that a flag would have in place of this list or mapping."""
    is_mapping = isinstance(node, yaml.MappingNode)
    cells = [cell for row in node.value for cell in row] if is_mapping else node.value
    if all(isinstance(cell, yaml.ScalarNode) for cell in cells):
        if name in LISTS and not is_mapping:
            return "\n".join(cell.value for cell in cells)
        if name == "speculative_config" and is_mapping:
            given = (row for row in node.value if not row[1].tag.endswith(":null"))
            return json.dumps({key.value: value.value for key, value in given})
    if name in _KNOWN_NAMES:
        raise SetupError(f"{origin} takes a single value.")
    return ""  # It is reported with the other unknown names.


def _join_pairs(node: yaml.Node, origin: str) -> str:
    """From a list of NAME=PATH, or from lines of NAME: PATH."""
    rows = node.value if isinstance(node, yaml.MappingNode) else [[item] for item in node.value]
    if not all(isinstance(cell, yaml.ScalarNode) for row in rows for cell in row):
        raise SetupError(f"{origin} takes lines of NAME: PATH, or a list of NAME=PATH.")
    return "".join("=".join(cell.value for cell in row) + "\n" for row in rows)
