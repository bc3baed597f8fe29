"""Rewrites the parts of the docs that come from the code: `make docs`."""

import re
from itertools import groupby
from pathlib import Path

from baton.core.engine.request import TRANSITIONS, Phase
from baton.settings.definition import (
    Settings,
    describe,
    flag_of,
    group_of,
    may_differ_by_role,
    names_for,
    show_default,
)

_PART = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def settings() -> str:
    lines = []
    for group, names in groupby(names_for("serve"), group_of):
        lines += [f"### {group}", "", "| Flag | Default | Meaning | For |", "|---|---|---|---|"]
        lines += [*map(_row, names), ""]
    return "\n".join(lines)


def _row(name: str) -> str:
    default = Settings.model_fields[name].default
    shown = "" if default is None else "off" if default is False else f"`{show_default(name)}`"
    users = [command for command in ("worker", "gateway") if name in names_for(command)]
    users = ["role", *users] if may_differ_by_role(name) else users
    marks = " ".join(user[0].upper() for user in users)
    text = describe(name).replace("<", "&lt;")
    return f"| `{flag_of(name)}` | {shown} | {text} | {marks} |"


def lifecycle() -> str:
    edges = [(old, new) for old in Phase for new in Phase if new in TRANSITIONS[old]]
    lines = [f"    {old} --> {new}" for old, new in [("[*]", Phase.WAITING), *edges]]
    return "\n".join(["```mermaid", "stateDiagram-v2", "    direction LR", *lines, "```", ""])


def regenerate(text: str) -> str:
    parts = {"settings": settings, "lifecycle": lifecycle}
    return _PART.sub(lambda found: found[1] + parts[found[2]]() + found[3], text)


if __name__ == "__main__":
    for page in Path(__file__).parent.glob("*.md"):
        page.write_text(regenerate(page.read_text()))
