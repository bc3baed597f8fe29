"""Parses tool-call arguments, and repairs the malformed JSON that models and clients write."""

import json
import math
import re
from typing import Any

from baton.api.body import check_depth, replace_surrogates

# Valid escapes are matched first, so that the second half of "\\" is not read as a new escape.
_ESCAPE = re.compile(r'(\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}))|\\')
_MAX_WRAPPINGS = 3


def read_arguments(arguments: Any) -> dict[str, Any]:
    """Always a dict, since chat templates iterate over it. Bad input becomes {"_raw": text}."""
    value = arguments
    for _ in range(_MAX_WRAPPINGS):  # Some clients JSON-encode the arguments twice.
        if isinstance(value, str):
            value = parse_json(value) if value.strip() else None
    if value is None:
        return {}
    if isinstance(value, dict):
        return value
    is_text = isinstance(arguments, str)
    return {"_raw": arguments if is_text else dump(arguments)}


def repair_escapes(text: str) -> str:
    """Double each backslash that begins no JSON escape. Valid JSON comes back unchanged."""
    return _ESCAPE.sub(lambda match: match[1] or r"\\", text)


def dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def parse_json(text: str) -> Any:
    try:
        value = json.loads(
            repair_escapes(text), strict=False, parse_constant=_finite, parse_float=_finite
        )
        check_depth(value)
        return replace_surrogates(value, text)
    except (ValueError, RecursionError):
        return ...  # Ellipsis marks a failure, because None is JSON's null.


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} cannot be written back as JSON")
    return number
