"""Grammars for strict calls, for answers after reasoning, and for everyday schemas."""

import dataclasses
import datetime
import decimal
import ipaddress
import json
import pathlib
import random
import typing
import uuid
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from llguidance import LLMatcher
from transformers import AutoTokenizer

from baton.api import schemas
from baton.api.choice import Choice
from baton.api.conversation import Tool
from baton.api.errors import ApiError
from baton.api.grammars import arguments_of, constrain_reply
from baton.api.markup.config import ParserConfig
from baton.api.markup.formats import REASONING_FORMATS, TOOL_FORMATS
from baton.api.markup.scanner import split_tags
from baton.api.markup.spelling import spell_calls
from baton.api.output import Reasoning, Text, ToolCall
from baton.core.protocol.messages import Outcome, Reason
from baton.core.protocol.step import Token
from baton.settings.definition import choices_of
from tests.api.calls import SCHEMA, TOOL
from tests.api.conftest import Model
from tests.tiny import write_checkpoint

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
STRICT = TOOL | {"function": TOOL["function"] | {"strict": True}}
LOOSE = {"type": "function", "function": {"name": "all_else"}}
GOOD = {"text": "a <b>\n", "unit": "km", "count": 3, "note": None, "stops": [{"at": 1}]}
ANSWER = {"type": "json_schema", "json_schema": {"schema": {"required": ["n"], "type": "object"}}}


@pytest.fixture(scope="module", params=["text", "tokens"])
def folder(request, tiny_model, tmp_path_factory):
    """Markers are plain text in some vocabularies, and special tokens in others."""
    if request.param == "text":
        return tiny_model
    forms = [*TOOL_FORMATS.values(), *REASONING_FORMATS.values()]
    markers = [m for form in forms for m in (*form.markers, *getattr(form, "framing", ()))]
    tags = {tag for marker in markers for tag in split_tags(marker)}
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    is_token = lambda tag: tag[0] + tag[-1] in ("<>", "[]") and "=" not in tag  # noqa: E731
    tokenizer.add_tokens(sorted(filter(is_token, tags)), special_tokens=True)
    folder = write_checkpoint(tmp_path_factory.mktemp("markers"), vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    return folder


def matcher_of(model, prepared):
    grammar = prepared.generations[0].sampling.grammar
    return LLMatcher(model.served.tokenizer.grammar_vocabulary(), grammar, log_level=0)


def allows(model, prepared, text):
    matcher = matcher_of(model, prepared)
    ids = model.served.tokenizer.encode(text, add_special_tokens=False)
    return all(map(matcher.consume_token, ids)) and matcher.is_accepting()


def events_of(model, prepared, ids):
    choice = Choice(0, prepared, model.served.tokenizer)
    return choice.push(tuple(map(Token, ids)), Outcome(Reason.STOP), None).events[:-1]


def open_model(folder, name):
    reasoning = "openai_gptoss" if name == "openai" else "auto"
    return Model(folder, tool_call_parser=name, reasoning_parser=reasoning)


def test_the_settings_offer_every_format():
    assert set(choices_of("tool_call_parser")) == {"auto", *TOOL_FORMATS}
    assert set(choices_of("reasoning_parser")) == {"auto", "none", *REASONING_FORMATS}


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_strict_calls_are_enforced_in_the_model_s_own_format(folder, name):
    model, form = open_model(folder, name), TOOL_FORMATS[name]
    prepared = model.prepare(**CHAT, tools=[STRICT, LOOSE])
    say = "<|channel|>final<|message|>" * (name == "openai")
    calls = [("all", GOOD), ("all_else", {})][: 1 if form.one_call_a_message and say else 2]
    assert allows(model, prepared, say + "Just text, with < and [.")
    assert allows(model, prepared, "Wait. " * (not say) + spell_calls(form, calls))
    for wrong in (GOOD | {"count": 0}, GOOD | {"unit": "m"}, GOOD | {"more": 1}, {"unit": "km"}):
        assert not allows(model, prepared, spell_calls(form, [("all", wrong)]))
    assert not allows(model, prepared, spell_calls(form, [("other", GOOD)]))

    both = model.prepare(**CHAT, tools=[TOOL], response_format=ANSWER)
    assert allows(model, both, say + '{"n": 1}') and not allows(model, both, say + "Text")
    assert allows(model, both, spell_calls(form, [("all", GOOD)]))


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_any_call_that_the_grammar_allows_is_read_as_a_valid_one(folder, name):
    model, rng = open_model(folder, name), random.Random(0)
    tokenizer = model.served.tokenizer
    prepared = model.prepare(**CHAT, tools=[STRICT], parallel_tool_calls=False)
    opener = split_tags(TOOL_FORMATS[name].openers[0])[0] + "commentary" * (name == "openai")
    # Random text would never end a value, so the walk often tries the text that does.
    endings = [*TOOL_FORMATS[name].markers, '"', "]", "}"]
    endings = [tokenizer.encode(text, add_special_tokens=False) for text in endings]
    exponents = tokenizer.ids_of(("e", "E"))  # Random digits after them would overflow a float.
    for _ in range(8):
        matcher, ids = (
            matcher_of(model, prepared),
            tokenizer.encode(opener, add_special_tokens=False),
        )
        assert matcher.consume_tokens(ids)
        while not matcher.is_accepting():
            mask = np.unpackbits(
                np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little"
            )
            more = rng.choice(endings)
            if rng.random() < 0.5 or matcher.validate_tokens(more) < len(more):
                allowed = np.flatnonzero(mask).tolist()
                more = [rng.choice([id for id in allowed if id not in exponents] or allowed)]
            assert matcher.consume_tokens(more), matcher.get_error()
            ids += more
        (call,) = (e for e in events_of(model, prepared, ids) if isinstance(e, ToolCall))
        jsonschema.validate(json.loads(call.arguments), SCHEMA | {"additionalProperties": False})


@pytest.mark.parametrize("name", REASONING_FORMATS)
@pytest.mark.parametrize(
    ("fields", "answer"),
    [
        ({"response_format": ANSWER}, '{"n": 1}'),
        ({"guided_regex": "a/+"}, "a//"),
        ({"grammar": 'root ::= "yes" | "no"'}, "no"),
    ],
)
def test_a_grammar_applies_after_the_reasoning(folder, name, fields, answer):
    model, form = Model(folder, reasoning_parser=name), REASONING_FORMATS[name]
    prepared = model.prepare(**CHAT, **fields)
    thought = f"{form.opener}So {{.{form.closer}{form.after}{form.answer}"
    assert allows(model, prepared, thought + answer) and allows(
        model, prepared, form.answer + answer
    )
    assert not allows(model, prepared, thought) and not allows(model, prepared, thought + "Text")
    ids = model.served.tokenizer.encode(thought + answer, add_special_tokens=False)
    assert events_of(model, prepared, ids) == [Reasoning("So {."), Text(answer)]
    assert not allows(
        model, model.prepare(**CHAT, **fields, reasoning_effort="none"), thought + answer
    )


def test_reasoning_that_the_prompt_opened_comes_before_required_calls(with_template):
    model = with_template("{{ messages[0].content }}<think>\n")
    prepared = model.prepare(**CHAT, tools=[LOOSE], tool_choice="required")
    calls = '[{"name": "all_else", "arguments": {}}]'
    assert allows(model, prepared, f"So.</think>\n\n{calls}") and not allows(model, prepared, calls)


def test_control_tokens_are_those_of_llguidance(tiny_model, tmp_path):
    pretrained = AutoTokenizer.from_pretrained(tiny_model)
    pretrained.add_tokens(["<think>", "[THINK]", "plain"])
    pretrained.add_tokens(["[ARGS]"], special_tokens=True)
    pretrained.save_pretrained(write_checkpoint(tmp_path, vocab_size=len(pretrained)))
    tokenizer = Model(tmp_path).served.tokenizer
    special = filter(tokenizer.grammar_vocabulary().is_special_token, range(len(pretrained)))
    # The byte 0xFF is llguidance's own mark for special tokens.
    assert {id for id in special if tokenizer.bytes_of(id) != b"\xff"} == set(
        tokenizer.control_tokens.values()
    )


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


def schema_of(annotation):
    return pydantic.create_model("Holder", value=(annotation, ...)).model_json_schema()


def holding(schema):
    return {"type": "object", "properties": {"value": schema}, "required": ["value"]}


EMAIL = r"^(?!\.)(?!.*\.\.)[\w.+-]+@\w+\.\w+$"
RECORD = {"type": "object", "propertyNames": {"type": "string"}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (schema_of(set[int]), [1, 2], ["a"]),
        (schema_of(pathlib.Path), "a/b", 1),
        (schema_of(pydantic.UUID4), str(uuid.UUID(int=2**70, version=4)), "a"),
        (schema_of(decimal.Decimal), "1.5", []),
        (schema_of(ipaddress.IPv4Network), "10.0.0.0/8", 1),
        (schema_of(pydantic.SecretStr), "a", 1),
        (schema_of(bytes), "a", 1),
        (schema_of(typing.Pattern), "a+", 1),
        (schema_of(datetime.date), "2026-01-02", "Monday"),
        (schema_of(dict[Literal["a"], int]), {"a": 1}, {"a": "b"}),
        (schema_of(tuple[int, str]), [1, "a"], ["a", 1]),
        (
            schema_of(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]),
            {"kind": "dog"},
            {},
        ),
        (holding({"type": "string", "pattern": EMAIL}), "a@b.c", 1),
        (holding({"type": "string", "pattern": r"^a\\b$"}), "a\\b", "b"),
        (holding(RECORD | {"additionalProperties": {"type": "number"}}), {"a": 1}, {"a": "b"}),
        (holding({"type": "number", "maximum": 1.7976931348623157e308}), 1.5, "a"),
        (holding({"type": "number", "multipleOf": 1e-12}), 1.5, "a"),
        (holding({"type": "array", "items": {"type": "float"}}), [1.5], 1.5),
        (holding({"type": "object", "patternProperties": {"^a": {}, "b$": {}}}), {"ab": 1}, 1),
        (holding({"type": "string", "pattern": r"^\p{L}{2}[{]$"}), "ab{", "a"),
        *(
            (holding({"type": "string", "pattern": pattern}), "aa", 1)
            for pattern in ("(?P<x>a)(?P=x)", r"a\Z", r"[^\0]", "^{a}$")
        ),
    ],
)
def test_what_can_be_enforced_of_an_everyday_schema_is(model, schema, good, bad):
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    prepared = model.prepare(**CHAT, response_format=wanted)
    assert allows(model, prepared, json.dumps({"value": good}))
    assert not allows(model, prepared, json.dumps({"value": bad}))


def test_a_strict_schema_that_cannot_be_enforced_is_refused(model):
    strict = {"name": "f", "strict": True}
    wanted = {"type": "json_schema", "json_schema": strict | {"schema": schema_of(set[int])}}
    tool = {"function": strict | {"parameters": schema_of(set[int])}}
    for fields in ({"response_format": wanted}, {"tools": [tool]}):
        with pytest.raises(ApiError, match="uniqueItems"):
            model.prepare(**CHAT, **fields)


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"guided_json": {"type": "integer"}}, "1", "a"),
        ({"guided_json": '{"type": "integer"}'}, "1", "a"),
        ({"guided_choice": ["a", "b"]}, "b", "c"),
        ({"guided_grammar": 'start: "a"+'}, "aa", "b"),
        ({"json_schema": {"type": "integer"}}, "1", "a"),
        ({"response_format": {"type": "json_object", "schema": holding({})}}, '{"value": 1}', "{}"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}, "{}", "1"),
    ],
)
def test_other_servers_names_for_constraints_work(model, fields, good, bad):
    prepared = model.prepare(prompt="A", **fields)
    assert allows(model, prepared, good) and not allows(model, prepared, bad)


def test_harmony_may_think_under_a_grammar_although_a_turn_ends_like_a_thought(with_template):
    source = "{# <|channel|>analysis #}<|start|>user<|message|>{{ messages[0].content }}"
    model = with_template(source + "<|end|><|start|>assistant")
    thought = "<|channel|>analysis<|message|>So.<|end|><|start|>assistant"
    prepared = model.prepare(**CHAT, response_format=ANSWER)
    assert allows(model, prepared, thought + '<|channel|>final<|message|>{"n": 1}')
    prompt = model.prompt(*CHAT["messages"], reasoning_effort="none")
    assert prompt.endswith(thought.replace("So.", ""))
    assert model.served.template.closes_thought(prompt)


def test_the_parser_reads_arguments_by_the_schema_that_the_grammar_has(folder):
    model = open_model(folder, "qwen3_coder")
    schema = holding({"type": "string", "pattern": EMAIL})
    tools = [STRICT, {"function": {"name": "mail", "parameters": schema}}]
    prepared = model.prepare(**CHAT, tools=tools)
    text = spell_calls(TOOL_FORMATS["qwen3_coder"], [("mail", {"value": "a@b.c"})])
    assert allows(model, prepared, text)
    ids = model.served.tokenizer.encode(text, add_special_tokens=False)
    assert json.loads(events_of(model, prepared, ids)[-1].arguments) == {"value": "a@b.c"}


def test_each_argument_takes_only_the_definitions_that_it_needs(tiny_model):
    model = open_model(tiny_model, "qwen3_coder")

    def prepare(target_of):
        definitions = {f"d{i}": {"enum": list(range(i, i + 300))} for i in range(100)}
        definitions["all"] = {"anyOf": [{"$ref": f"#/$defs/{name}"} for name in definitions]}
        properties = {f"p{i}": {"$ref": f"#/$defs/{target_of(i)}"} for i in range(100)}
        schema = {"properties": properties, "$defs": definitions}
        tool = {"function": {"name": "f", "strict": True, "parameters": schema}}
        config = ParserConfig(tools={"f": arguments_of(Tool(**tool))}, is_enforced=True)
        config = dataclasses.replace(config, tool_format=model.served.template.tool_format)
        return constrain_reply(None, config, {}, may_open_thought=False)

    assert prepare("d{}".format).grammar.count('"d7": ') == 1
    with pytest.raises(ApiError, match="their grammar takes more than"):
        prepare(lambda _: "all")


def test_schemas_are_read_in_time_proportional_to_their_size():
    nested = {}
    for _ in range(50):  # With two passes for each level, this would never end.
        nested = {"properties": {"a": nested}, "patternProperties": {"(?=a)": {}}}
    assert "patternProperties" not in json.dumps(schemas.relax(nested))
    loop = {"anyOf": [{"$ref": "#/$defs/a"}, {"enum": ["x", None]}]}
    assert schemas.find_text_choices(loop["anyOf"][0], {"$defs": {"a": loop}}) == ["x", None]
