"""Reads the JSON schemas that clients send, and fits them to what llguidance can enforce.

A schema is not validated before it comes here, so any keyword may hold any JSON.
"""

import json
import re
from collections.abc import Iterator
from types import EllipsisType
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

ANY_OBJECT: Schema = {"type": "object"}

# White space is fixed, because a model that may choose it can write line breaks up to max_tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LENIENT = {"lenient": True, "coerce_one_of": True}
_OPTIONS = "x-guidance"
_DEFINITIONS = ("$defs", "definitions")
_NOTES = {"description", "title", "default", "examples", "deprecated", "$schema", "$comment"}
_MAPS = ("properties", "patternProperties", *_DEFINITIONS)
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_REFERENCE = re.compile(r'"\$ref": "#/(\$defs|definitions)/([^"/]*)')
_MAX_BOUND = 2**63
_MAX_ALTERNATIVES = 256
_MIN_MULTIPLE = 1e-3
_TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")
# llguidance has no look-around, word boundaries, back references, \Z, \0 or unescaped braces.
_NOT_REGULAR = re.compile(r"\(\?[<P]?[=!]|(?<!\\)(?:\\\\)*(?:\\[bBkZ0-9]|(?<![pPux[])\{(?!\d))")


def as_rule(schema: Schema) -> str:
    options = _LAYOUT | (_LENIENT if schema.get(_OPTIONS) is _LENIENT else {})
    return f"%json {json.dumps(schema | {_OPTIONS: options})}"


def relax(schema: Schema) -> Schema:
    """What can be enforced of the schema. The rest of it is left to the model."""
    has_tags = '"oneOf"' in json.dumps(schema)
    return _relax(schema, has_tags) | {_OPTIONS: _LENIENT}


def _relax(schema: Schema, has_tags: bool) -> Schema:
    def inner(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(inner, value))
        return _relax(value, has_tags) if isinstance(value, dict) else value

    if isinstance(patterns := schema.get("patternProperties"), dict) and (
        len(patterns) > 1 or any(map(_NOT_REGULAR.search, patterns))  # Several may overlap.
    ):
        schema = {k: v for k, v in schema.items() if k != "patternProperties"}
        schema["additionalProperties"] = True
    relaxed: Schema = {}
    for key, value in schema.items():
        if key in _MAPS and isinstance(value, dict):
            relaxed[key] = {name: inner(own) for name, own in value.items()}
        elif key in _NESTED:
            relaxed[key] = inner(value)
        elif key == "format" and re.fullmatch(r"uuid\d", str(value)):
            relaxed[key] = "uuid"
        elif _can_enforce(key, value):
            relaxed[key] = value
    if has_tags and isinstance(required := schema.get("required", []), list):
        # A union's tag that has a default is optional, yet validators need it to pick the member.
        tags = [key for key in _properties(schema) if "const" in property_of(schema, key)]
        if missing := [key for key in tags if key not in required]:
            relaxed["required"] = required + missing
    return relaxed


def _can_enforce(key: str, value: Any) -> bool:
    if key == "pattern":
        return not _NOT_REGULAR.search(str(value))
    if key == "type":
        return all(name in _TYPES for name in _as_list(value))
    if key == "multipleOf" and isinstance(value, int | float):
        return value >= _MIN_MULTIPLE
    return not (key in _BOUNDS and isinstance(value, int | float) and abs(value) >= _MAX_BOUND)


def for_arguments(parameters: Schema) -> Schema:
    """A tool has no use for arguments that its schema does not list."""
    schema = ANY_OBJECT | parameters
    return {"additionalProperties": False} | schema if _lists_all_properties(schema) else schema


def has_only_properties(schema: Schema) -> bool:
    """Whether an object is valid if each of its properties is, and the required ones are there."""
    known = {"type", "properties", "required", "additionalProperties", _OPTIONS, *_DEFINITIONS}
    return (
        _lists_all_properties(schema)
        and schema.get("additionalProperties") is False
        and schema["type"] == "object"
        and schema.keys() <= known | _NOTES
        and all(re.fullmatch(r"[\w.$@-]{1,256}", key) for key in schema["properties"])
        and all(isinstance(own, dict) for own in schema["properties"].values())
        and not re.search(r'"\$ref": "#(?!/\$defs/|/definitions/)', json.dumps(schema))
    )


def _lists_all_properties(schema: Schema) -> bool:
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        isinstance(properties, dict)
        and schema.keys().isdisjoint({"$ref", "allOf", "anyOf", "oneOf", "minProperties"})
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
    )


def envelop(name: str, key: str, parameters: Schema) -> Schema:
    """The schema of an object that has a tool's name, and its arguments under `key`."""
    text = json.dumps({k: v for k, v in parameters.items() if k != _OPTIONS})
    moved = json.loads(text.replace('"$ref": "#', f'"$ref": "#/properties/{key}'))
    return ANY_OBJECT | {
        "properties": {"name": {"const": name}, key: moved},
        "required": ["name", key],
        "additionalProperties": False,
        _OPTIONS: parameters.get(_OPTIONS),
    }


def with_definitions(schema: Schema, root: Schema) -> Schema:
    """A property's schema as one that stands alone, with the definitions that it needs."""
    alone = schema | {key: root[key] for key in root.keys() & {_OPTIONS}}
    needed: dict[str, Schema] = {}
    unread = [schema]
    while unread:
        for folder, name in _REFERENCE.findall(json.dumps(unread.pop(), ensure_ascii=False)):
            name = unquote(name).replace("~1", "/").replace("~0", "~")
            if name not in needed.setdefault(folder, {}):
                unread.append(definition := _definition(root, folder, name))
                needed[folder][name] = definition
    return alone | needed


def property_of(schema: Schema, key: str) -> Schema:
    own = _properties(schema).get(key)
    return own if isinstance(own, dict) else {}


def find_types(schema: Schema, root: Schema) -> set[str]:
    """The JSON types that the schema names. Integers count as numbers."""
    types = set()
    for own in _alternatives(schema, root):
        named = _as_list(own.get("type", []))[: len(_TYPES)]
        types |= {"number" if name == "integer" else str(name) for name in named}
        types |= {type_of(kind()) for kind in set(map(type, _constants(own)))}
    return types


def find_text_choices(schema: Schema, root: Schema) -> list[str | EllipsisType | None]:
    """The values that a schema allows, with `...` for any string.

    The list is empty if it allows other types than string and null, or limits a string's form.
    """
    choices: list[str | EllipsisType | None] = []
    for own in _alternatives(schema, root):
        types, values = _as_list(own.get("type", [])), _constants(own)
        if own.keys() - _NOTES - {"type", "enum", "const"} or not (types or values):
            return []
        if not values and any(name not in ("string", "null") for name in types):
            return []
        choices += values or [... if name == "string" else None for name in types]
    return choices if all(isinstance(c, str | EllipsisType | None) for c in choices) else []


def type_of(value: Any) -> str:
    names = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
    return names.get(type(value), "number")


def _alternatives(schema: Schema, root: Schema) -> Iterator[Schema]:
    """The schemas that its unions and references lead to."""
    queue: list[Any] = [schema]
    followed = set()
    for count, own in enumerate(queue):
        if count == _MAX_ALTERNATIVES or not isinstance(own, dict):
            yield {}
            return
        inner = [*_as_list(own.get("anyOf", [])), *_as_list(own.get("oneOf", []))]
        if isinstance(reference := own.get("$ref"), str):
            folder, _, name = reference.removeprefix("#/").partition("/")
            inner += [] if reference in followed else [_definition(root, folder, name)]
            followed.add(reference)
        queue += inner[:_MAX_ALTERNATIVES]
        if not (inner or reference) or own.keys() - _NOTES - {"anyOf", "oneOf", "$ref"}:
            yield own


def _definition(root: Schema, folder: str, name: str) -> Any:
    return root[folder].get(name) if isinstance(root.get(folder), dict) else None


def _constants(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else _as_list(schema.get("enum", []))


def _properties(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
