"""Turns a request's constraints into one llguidance grammar, and checks that it compiles."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from llguidance import LLMatcher, grammar_from

from baton.api import schemas
from baton.api.arguments import dump, parse_json
from baton.api.conversation import Conversation, Tool
from baton.api.errors import ApiError
from baton.api.grammar_trials import GrammarTrials
from baton.api.markup.config import ParserConfig
from baton.api.markup.grammar import MAX_GRAMMAR_BYTES, ReplyGrammar, literal
from baton.api.params import GenerationParams
from baton.api.schemas import ANY_OBJECT, Schema


class Constraint(NamedTuple):
    param: str  # the request's field that asked for it
    grammar: str  # in Lark's syntax


def find_answer(params: GenerationParams, conversation: Conversation | None) -> Constraint | None:
    """The constraint on what follows the reasoning. Required calls replace a response_format."""
    found = [Constraint("structured_outputs", grammar) for grammar in _structured(params)]
    wanted = params.response_format
    if conversation and conversation.tool_choice.mode == "required":
        found.insert(0, Constraint("tools", _required_calls(conversation)))
    elif wanted.type != "text":
        if wanted.type == "json_schema" and not wanted.json_schema and wanted.definition is None:
            raise ApiError(400, "response_format: json_schema is missing.", param="response_format")
        given = wanted.json_schema or wanted
        schema = ANY_OBJECT if given.definition is None else given.definition
        found.insert(0, Constraint("response_format", _json(schema, is_strict=given.strict)))
    if len(found) > 1:
        raise ApiError(400, "Give only one constraint on the output.", param=found[-1].param)
    return _checked(*found[0]) if found else None


def constrain_reply(
    answer: Constraint | None,
    config: ParserConfig,
    control_tokens: Mapping[str, int],
    *,
    may_open_thought: bool,
) -> Constraint | None:
    """Lets a chat's reply have reasoning before the answer, and calls in its place."""
    reasoning, thinks = config.reasoning, config.is_thinking or may_open_thought
    if not (config.is_enforced or (answer and (thinks or reasoning.answer))):
        return answer
    grammar, options = ReplyGrammar(control_tokens), []
    if answer or reasoning.answer:
        options.append(grammar.answer(reasoning, answer and answer.grammar))
    if config.is_enforced and (form := config.tool_format):
        many = config.many_calls
        options.append(grammar.calls(form, config.tools, many=many, after_text=not options))
    thought = grammar.thought(reasoning, is_open=config.is_thinking) if thinks else ""
    param = answer.param if answer else "tools"
    return _checked(param, grammar.finish(f"{thought} ({' | '.join(options)})"))


async def check_grammar(param: str, grammar: str, trials: GrammarTrials) -> None:
    if problem := await trials.find_problem(grammar):
        cause = f"{param}: this cannot be enforced"
        raise ApiError(400, f"{cause}: {problem}.", param=param, cause=f"{cause}.")


def _structured(params: GenerationParams) -> Iterator[str]:
    structured = params.structured_outputs
    if structured.grammar:
        yield _read_grammar(structured.grammar)
    if structured.json_schema is not None:
        yield _json(_read_schema(structured.json_schema), is_strict=False)
    if structured.json_object:
        yield _json(ANY_OBJECT, is_strict=True)
    if structured.regex is not None:
        (wrapped,) = json.loads(LLMatcher.grammar_from_regex(structured.regex))["grammars"]
        yield wrapped["lark_grammar"]
    if structured.choice:
        yield f"start: CHOICE\nCHOICE: {' | '.join(map(literal, structured.choice))}"


def _checked(param: str, grammar: str) -> Constraint:
    if (size := len(grammar.encode())) > MAX_GRAMMAR_BYTES:
        problem = f"{param}: the schema takes {size:,} bytes; the limit is {MAX_GRAMMAR_BYTES:,}."
        raise ApiError(400, problem, param=param)
    return Constraint(param, grammar)


def _read_grammar(grammar: str) -> str:
    """Accepts Lark's syntax, and the GBNF that vLLM's and llama.cpp's clients send."""
    _checked("structured_outputs", grammar)
    try:
        return grammar_from("grammar", grammar)
    except ValueError as error:
        cause = "structured_outputs: grammar is neither Lark nor GBNF"
        problem = f"{cause}: {error.__context__!s:.300}"
        raise ApiError(400, problem, param="structured_outputs", cause=f"{cause}.") from error


def _required_calls(conversation: Conversation) -> str:
    """Each schema is its own rule, so that its $refs resolve."""
    options, rules = [], []
    for index, tool in enumerate(conversation.offered_tools):
        head = f'{{"name": {dump(tool.function.name)}, "arguments": '
        options.append(f'{literal(head)} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: {schemas.as_rule(arguments_of(tool))}")
    more = '(", " call)*' if conversation.allows_many_calls else ""
    return "\n".join([f'start: "[" call {more} "]"', f"call: {' | '.join(options)}", *rules])


def arguments_of(tool: Tool) -> Schema:
    """The schema that a grammar enforces for this tool."""
    schema = schemas.for_arguments(tool.function.parameters)
    return schema if tool.function.strict else schemas.relax(schema)


def _read_schema(schema: Any) -> Schema:
    if isinstance(schema, str):
        schema = parse_json(schema)
    if not isinstance(schema, dict):
        problem = "structured_outputs: json should be a JSON schema."
        raise ApiError(400, problem, param="structured_outputs")
    return schema


def _json(schema: Schema, *, is_strict: bool) -> str:
    return f"start: {schemas.as_rule(schema if is_strict else schemas.relax(schema))}"
