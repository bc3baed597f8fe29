"""The error that reaches an operator as one line."""

import difflib
from collections.abc import Collection, Mapping


class SetupError(Exception):
    """Baton cannot start as configured. The message says what to change."""


class Unsupported(SetupError):
    """A model has an option that Baton does not implement."""

    def __init__(self, option: str) -> None:
        super().__init__(f"{option} is not supported.")


def describe_unknown(kind: str, places: Mapping[str, str], known: Collection[str]) -> str:
    """Lists unknown names by where they were given, and suggests a known name if one is close."""
    close = {name: difflib.get_close_matches(name, known, 1, cutoff=0.8) for name in places}
    listed = (
        place + "".join(f" (did you mean {near}?)" for near in close[name])
        for name, place in places.items()
    )
    return f"Unknown {kind}{'s' * (len(places) > 1)}: {', '.join(listed)}."
