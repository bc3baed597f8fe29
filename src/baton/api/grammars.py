"""Turns a request's constraints into one llguidance grammar, and checks that it compiles."""

import json
from typing import Any, NamedTuple

from llguidance import LLMatcher, grammar_from

from baton.api.conversation import Conversation
from baton.api.errors import ApiError
from baton.api.grammar_trials import GrammarTrials
from baton.api.params import GenerationParams

MAX_GRAMMAR_BYTES = 256 << 10

# White space is fixed, because a model that may choose it can write line breaks up to max_tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_OBJECT = {"type": "object"}


class Constraint(NamedTuple):
    param: str  # the request's field that asked for it
    grammar: str  # in Lark's syntax


def find_constraint(
    params: GenerationParams, conversation: Conversation | None = None
) -> Constraint | None:
    found = []
    wanted, structured = params.response_format, params.structured_outputs
    if conversation and conversation.tool_choice.mode == "required":
        found.append(("tools", _calls(conversation)))
    elif wanted.type == "json_object":
        found.append(("response_format", f"start: {_json(_ANY_OBJECT)}"))
    elif wanted.type == "json_schema":
        if wanted.json_schema is None:
            raise ApiError(400, "response_format: json_schema is missing.", param="response_format")
        found.append(("response_format", f"start: {_json(wanted.json_schema.definition)}"))
    grammars = [_read_grammar(structured.grammar)] if structured.grammar else []
    if structured.json_schema is not None:
        grammars.append(f"start: {_json(_read_schema(structured.json_schema))}")
    if structured.json_object:
        grammars.append(f"start: {_json(_ANY_OBJECT)}")
    if structured.regex is not None:
        grammars.append(LLMatcher.grammar_from_regex(structured.regex))
    if structured.choice:
        grammars.append(f"start: CHOICE\nCHOICE: {' | '.join(map(_literal, structured.choice))}")
    found += [("structured_outputs", grammar) for grammar in grammars]
    if len(found) > 1:
        raise ApiError(400, "Give only one constraint on the output.", param=found[-1][0])
    if not found:
        return None
    _check_size(*found[0])
    return Constraint(*found[0])


async def check_grammar(param: str, grammar: str, trials: GrammarTrials) -> None:
    if problem := await trials.find_problem(grammar):
        raise ApiError(400, f"{param}: this cannot be enforced: {problem}.", param=param)


def _check_size(param: str, grammar: str) -> None:
    if (size := len(grammar.encode())) > MAX_GRAMMAR_BYTES:
        problem = f"{param}: the schema takes {size:,} bytes; the limit is {MAX_GRAMMAR_BYTES:,}."
        raise ApiError(400, problem, param=param)


def _read_grammar(grammar: str) -> str:
    """Accepts Lark's syntax, and the GBNF that vLLM's clients send."""
    _check_size("structured_outputs", grammar)
    try:
        return grammar_from("grammar", grammar)
    except ValueError as error:
        problem = (
            f"structured_outputs: grammar is neither Lark nor GBNF: {error.__context__!s:.300}"
        )
        raise ApiError(400, problem, param="structured_outputs") from error


def _calls(conversation: Conversation) -> str:
    """The grammar of required calls. Each schema is its own rule, so that its $refs resolve."""
    options, rules = [], []
    for index, tool in enumerate(conversation.offered_tools):
        head = f'{{"name": {json.dumps(tool.function.name, ensure_ascii=False)}, "arguments": '
        options.append(f'{_literal(head)} arguments_{index} "}}"')
        schema = _ANY_OBJECT | tool.function.parameters
        if _lists_all_properties(schema):  # Other arguments are of no use to the tool.
            schema = {"additionalProperties": False} | schema
        rules.append(f"arguments_{index}: {_json(schema)}")
    more = '(", " call)*' if conversation.allows_many_calls else ""
    return "\n".join([f'start: "[" call {more} "]"', f"call: {' | '.join(options)}", *rules])


def _lists_all_properties(schema: dict[str, Any]) -> bool:
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        isinstance(properties, dict)
        and schema.keys().isdisjoint({"$ref", "allOf", "anyOf", "oneOf", "minProperties"})
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
    )


def _read_schema(schema: Any) -> dict[str, Any]:
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError):
        schema = None
    if not isinstance(schema, dict):
        problem = "structured_outputs: json should be a JSON schema."
        raise ApiError(400, problem, param="structured_outputs")
    return schema


def _json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _LAYOUT})}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
