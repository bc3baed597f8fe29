"""Reads tool-call arguments as they were meant, however a model or a client has mangled them."""

import json
import math
import re
from typing import Any

from baton.api.body import check_depth, replace_surrogates

# A valid escape is matched first, so that its second backslash never begins another.
_ESCAPE = re.compile(r'(\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}))|\\')
_MAX_WRAPPINGS = 3


def read_arguments(arguments: Any) -> dict[str, Any]:
    """Always a mapping, since chat templates iterate over it. What cannot be read is `_raw`."""
    value = arguments
    for _ in range(_MAX_WRAPPINGS):  # Some clients encode JSON that is JSON already.
        if isinstance(value, str):
            value = _parse(value) if value.strip() else None
    if value is None:
        return {}
    if isinstance(value, dict):
        return value
    is_text = isinstance(arguments, str)
    return {"_raw": arguments if is_text else json.dumps(arguments, ensure_ascii=False)}


def repair_escapes(text: str) -> str:
    """Double each backslash that begins no JSON escape. Valid JSON comes back unchanged."""
    return _ESCAPE.sub(lambda match: match[1] or r"\\", text)


def _parse(text: str) -> Any:
    try:
        value = json.loads(
            repair_escapes(text), strict=False, parse_constant=_finite, parse_float=_finite
        )
        check_depth(value)
        return replace_surrogates(value, text)
    except (ValueError, RecursionError):
        return ...  # It is neither a mapping, a string nor null.


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} cannot be written back as JSON")
    return number
