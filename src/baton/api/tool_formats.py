"""How each family of models writes tool calls."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from baton.api.arguments import read_arguments

_STRING_OR_BRACE = re.compile(r'"(?:[^"\\]|\\.)*+"|["{}]', re.DOTALL)
_NAME = re.compile(r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"')
_ARGUMENTS = re.compile(r'"(?:arguments|parameters)"\s*:\s*')
_NAME_THEN_ARGUMENTS = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*(?=\{)")


@dataclass(frozen=True)
class ToolFormat:
    """Calls stand between an opener and the closer, the next opener or the end of the text."""

    openers: tuple[str, ...]
    closer: str | None = None
    may_lead: str = ""  # A reply that starts with one of these may be calls without an opener.
    special_tokens: tuple[str, ...] = ()  # other special tokens that the parser needs to see
    id_length: int | None = None  # of call ids, if the chat template requires one length
    one_call_a_message: bool = False  # True if the chat template renders only one per message

    def spell(self, call: str) -> str:
        """A call's JSON as text, for a template that knows nothing of tools."""
        return "\n".join(filter(None, [self.openers[0], call, self.closer]))


FORMATS = {
    "hermes": ToolFormat(("<tool_call>",), "</tool_call>"),
    "llama3_json": ToolFormat(("<|python_tag|>",), may_lead="{", one_call_a_message=True),
    "mistral": ToolFormat(("[TOOL_CALLS]",), special_tokens=("[ARGS]", "[CALL_ID]"), id_length=9),
}
FORCED = ToolFormat((), may_lead="[")
"""The format of required calls: a grammar makes every model write them as a JSON list."""


def guess_format(template: str) -> ToolFormat:
    if "[TOOL_CALLS]" in template:
        return FORMATS["mistral"]
    if "<|start_header_id|>" in template and "<tool_call>" not in template and "tools" in template:
        return FORMATS["llama3_json"]
    return FORMATS["hermes"]


def read_calls(text: str) -> list[tuple[str, str]]:
    """The (name, arguments) of each call in the text. Arguments are always a JSON object."""
    if named := _NAME_THEN_ARGUMENTS.match(text):
        return [(named[1], _dump(read_arguments(text[named.end() :])))]
    return [call for part in _objects(text) if (call := _read_call(part))]


def _read_call(text: str) -> tuple[str, str] | None:
    call = read_arguments(text)
    if isinstance(name := call.get("name"), str) and name:
        return name, _dump(read_arguments(call.get("arguments", call.get("parameters"))))
    if "_raw" in call and (named := _NAME.match(text)):  # The JSON breaks off after the name.
        rest = _ARGUMENTS.search(text, named.end())
        return named[1], _dump(read_arguments(text[rest.end() :] if rest else None))
    return None


def _objects(text: str) -> Iterator[str]:
    """Yields each top-level {...} in the text. The last one may be unclosed."""
    depth = start = 0
    for match in _STRING_OR_BRACE.finditer(text):
        if match[0] == '"':
            break  # This string never ends.
        if match[0] == "{":
            start, depth = start if depth else match.start(), depth + 1
        elif match[0] == "}" and depth:
            depth -= 1
            if not depth:
                yield text[start : match.end()]
    if depth:
        yield text[start:].rstrip()


def is_inside_string(text: str) -> bool:
    return any(match[0] == '"' for match in _STRING_OR_BRACE.finditer(text))


def _dump(arguments: object) -> str:
    return json.dumps(arguments, ensure_ascii=False)
