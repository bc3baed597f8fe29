"""Turns a request's bytes into a typed value, or into a 400 that names the field."""

import json
import re
from functools import cache
from typing import Any, ClassVar, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, ValidationError, model_validator

from baton.api.errors import ApiError
from baton.api.ignored import log_ignored

MAX_BODY_BYTES = 32 << 20
MAX_DEPTH = 64
MAX_VALUES = 1_100_000  # JSON parsing holds the GIL for a time proportional to this count.

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")


class FieldError(ValueError):
    """Lets a validator of the whole body name the field that is wrong."""

    def __init__(self, param: str, problem: str) -> None:
        super().__init__(problem)
        self.param = param


class Body(BaseModel):
    """Types are checked strictly. Null and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True)
    # Further fields of the request that validators read.
    OTHER_NAMES: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


_B = TypeVar("_B", bound=Body)


def parse_body(raw: bytes, kind: type[_B]) -> _B:
    return _validate(_load(raw), kind)


def parse_request(raw: bytes, kind: type[_B]) -> _B:
    """Also logs the fields that `kind` does not have."""
    body = _validate(data := _load(raw), kind)
    known = _names_of(kind)
    log_ignored("field", (k for k, value in data.items() if value is not None and k not in known))
    return body


@cache
def _names_of(kind: type[Body]) -> set[object]:
    aliases = (field.validation_alias for field in kind.model_fields.values())
    choices = (name for a in aliases if isinstance(a, AliasChoices) for name in a.choices)
    return {*kind.model_fields, *kind.OTHER_NAMES, *choices}


def _load(raw: bytes) -> dict[str, Any]:
    if sum(map(raw.count, b",[{")) > MAX_VALUES:
        problem = f"The body has more than {MAX_VALUES:,} commas and brackets; split the request."
        raise ApiError(400, problem)
    try:
        text = raw.decode("utf-8-sig")
        data = json.loads(text) if text.strip() else {}
        check_depth(data)
        data = replace_surrogates(data, text)
    except UnicodeDecodeError as error:
        raise ApiError(400, f"The body is not UTF-8 (at byte {error.start}).") from error
    except RecursionError as error:
        raise ApiError(400, f"The body is nested more than {MAX_DEPTH} levels deep.") from error
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from error
    if not isinstance(data, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return data


def _validate(data: dict[str, Any], kind: type[_B]) -> _B:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        param = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in first["loc"])[1:]
        if isinstance(cause := first.get("ctx", {}).get("error"), FieldError):
            param = cause.param
        param = param[:200]
        message = first["msg"].removeprefix("Value error, ").rstrip(".")
        message = f"{param}: {message}." if param else f"{message}."
        safe = f"{param}: its type is unknown." if first["type"] == "union_tag_invalid" else None
        raise ApiError(400, message, param=param or None, cause=safe) from error


def check_depth(data: Any) -> None:
    """Raises RecursionError for deep nesting, before a validator or a template can overflow."""
    level = [data] if isinstance(data, dict | list) else []
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if type(child) in (dict, list)
        ]
        if not level:
            return
    raise RecursionError


def replace_surrogates(data: Any, source: str) -> Any:
    """Half of a surrogate pair is valid JSON, but no tokenizer takes it as text."""
    if not _SURROGATE_ESCAPE.search(source):
        return data
    return json.loads(_SURROGATE.sub("\ufffd", json.dumps(data, ensure_ascii=False)))
