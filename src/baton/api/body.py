"""Turns a request's bytes into a typed value, or into a 400 that names the field."""

import json
import re
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from baton.api.errors import ApiError

MAX_BODY_BYTES = 32 << 20

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Body(BaseModel):
    """Strict about types; a null or unknown field is as if absent."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


_B = TypeVar("_B", bound=Body)


def parse_body(raw: bytes, kind: type[_B]) -> _B:
    try:
        text = raw.decode("utf-8-sig")
        data = json.loads(text) if text.strip() else {}
        if _SURROGATE_ESCAPE.search(text):  # Half of a pair is valid JSON, and not valid text.
            data = json.loads(_SURROGATE.sub("\ufffd", json.dumps(data, ensure_ascii=False)))
    except UnicodeDecodeError as error:
        raise ApiError(400, f"The body is not UTF-8 (at byte {error.start}).") from error
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from error
    if not isinstance(data, dict):
        raise ApiError(400, "The body must be a JSON object.")
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        param = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in first["loc"])[1:]
        message = first["msg"].removeprefix("Value error, ")
        message = f"{param}: {message}." if param else f"{message}."
        raise ApiError(400, message, param=param or None) from error
