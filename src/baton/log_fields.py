"""Log lines that have named fields, which the JSON form of the log keeps apart."""

import json
import logging
import re
from collections.abc import Mapping

_PLAIN = re.compile(r"[\w./,-]+", re.ASCII)


def log_fields(log: logging.Logger, subject: str, fields: Mapping[str, object]) -> None:
    """A field that is None is left out. A float is a time in seconds."""
    given = {name: value for name, value in fields.items() if value is not None}
    words = (f"{name}={_spell(name, value)}" for name, value in given.items())
    log.info(" ".join([subject, *words]), extra={"fields": given})


def _spell(name: str, value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3f}s"
    return str(value) if name != "client_id" and _PLAIN.fullmatch(str(value)) else json.dumps(value)
