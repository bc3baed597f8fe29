"""Reasoning and tool calls, wherever the stream is cut."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_core import from_json

from baton.api.markup.assistant import AssistantParser
from baton.api.markup.config import ParserConfig
from baton.api.markup.formats import FORCED, REASONING_FORMATS, TOOL_FORMATS
from baton.api.markup.scanner import split_tags
from baton.api.markup.spelling import spell_calls
from baton.api.output import CallArguments, CallStart, Delta, Reasoning, Text, ToolCall
from tests.api.calls import ARGUMENTS, SCHEMA

F, G = '{"name": "f", "arguments": {"x": 1}}', '{"name": "g", "arguments": {}}'
CALL_F, CALL_G = ("f", {"x": 1}), ("g", {})


def hermes(call):
    return f"<tool_call>\n{call}\n</tool_call>"


def config_of(name, **fields):
    form = FORCED if name == "forced" else TOOL_FORMATS.get(name)
    tools = {"f": {}, "g": {}, "all": SCHEMA}
    return ParserConfig(**{"may_think": True, "tool_format": form, "tools": tools} | fields)


def read(config, *pieces, is_cut=False):
    """All events as one delta. Call ids are random, so they are checked and then blanked."""
    parser, whole = AssistantParser(config), Delta(0)
    for events in [*map(parser.push, pieces), parser.end(is_cut=is_cut)]:
        whole.extend(Delta(0, events))
    calls = [event for event in whole.events if isinstance(event, ToolCall)]
    assert [call.index for call in calls] == list(range(len(calls)))
    assert len({call.id for call in calls}) == len(calls)
    for call in calls:
        start, streamed = whole.events[whole.events.index(call) - 2 :][:2]
        assert start == CallStart(call.index, call.id, call.name)
        if call.is_cut or "_raw" not in json.loads(call.arguments):
            assert streamed == CallArguments(call.index, call.arguments)
        else:
            assert json.loads(streamed.text)["_raw"] == json.loads(call.arguments)["_raw"]
    events = (e for e in whole.events if not isinstance(e, CallStart | CallArguments))
    return Delta(0, [replace(e, id="") if e in calls else e for e in events])


def parse(config, *pieces):
    whole = read(config, *pieces)
    calls = [(e.name, json.loads(e.arguments)) for e in whole.events if isinstance(e, ToolCall)]
    return whole.text_of(Reasoning), whole.text_of(Text), calls


def assert_at_every_split(config, text, expected):
    for cut in range(len(text) + 1):
        assert parse(config, text[:cut], text[cut:]) == expected, cut
    assert parse(config, *text) == expected


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        ("hermes", hermes(F), "", [CALL_F]),
        ("hermes", f"Wait.\n{hermes(F)}\n{hermes(G)}\n", "Wait.", [CALL_F, CALL_G]),
        ("hermes", f"{hermes(F)}\nDone.", "Done.", [CALL_F]),
        ("hermes", f"<tool_call>{F}<tool_call>{G}", "", [CALL_F, CALL_G]),
        ("hermes", hermes('{"arguments": {"x": 1}, "name": "f"}'), "", [CALL_F]),
        ("hermes", hermes(F.replace("1", '"</tool_call>"')), "", [("f", {"x": "</tool_call>"})]),
        ("hermes", hermes(F.replace("1", r'"C:\keys"')), "", [("f", {"x": r"C:\keys"})]),
        ("hermes", hermes(json.dumps({"name": "f", "arguments": '{"x": 1}'})), "", [CALL_F]),
        ("hermes", hermes(F[:-1]), "", [CALL_F]),
        ("hermes", f'<tool_call>{F[:-3]}"cut', "", [("f", {"_raw": '{"x": "cut'})]),
        ("llama3_json", '{"name": "f", "parameters": {"x": 1}}', "", [CALL_F]),
        ("llama3_json", f"\n{F}; {G}", "", [CALL_F, CALL_G]),
        ("llama3_json", f"Wait. <|python_tag|>{F}", "Wait.", [CALL_F]),
        ("mistral", f"[TOOL_CALLS] [{F}, {G}]", "", [CALL_F, CALL_G]),
        ("mistral", 'Hm[TOOL_CALLS]f[ARGS]{"x": 1}[TOOL_CALLS]g{}', "Hm", [CALL_F, CALL_G]),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]a23456789[ARGS]{"x": 1}', "", [CALL_F]),
        ("llama3_json", f"{F} I called it.", "I called it.", [CALL_F]),
        ("llama3_json", F + '; {"name": "gg"}', '; {"name": "gg"}', [CALL_F]),
        ("hermes", hermes(F) + hermes('{"name": "gg"}'), "", [CALL_F, ("gg", {})]),
        ("hermes", hermes(f"{F} Called."), "Called.\n</tool_call>", [CALL_F]),
        ("hermes", hermes('{"name": "f", "x": 1}'), "", [CALL_F]),
        ("hermes", hermes(F.replace("1", "oops")), "", [("f", {"_raw": '{"x": oops}}'})]),
        ("hermes", hermes(F.replace("1", r'"\ud83c\udfc3\ud83c"')), "", [("f", {"x": "🏃\ufffd"})]),
        ("qwen3_coder", "<function=f><parameter=x>1</parameter></function>", "", [CALL_F]),
        (
            "qwen3_coder",
            "<tool_call><function=f><parameter=x>1</function></tool_call>",
            "",
            [CALL_F],
        ),
        ("qwen3_coder", hermes(F), "", [CALL_F]),
        ("lfm2", "<|tool_call_start|>[f(x='it's')]<|tool_call_end|>", "", [("f", {"x": "it's"})]),
        ("forced", f"[{F}, {G}]", "", [CALL_F, CALL_G]),
    ],
)
def test_calls_are_found_at_every_split(form, text, content, calls):
    assert_at_every_split(config_of(form), text, ("", content, calls))


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", " a < b, <tool and <thin "),
        ("hermes", "Write <tool_call> no JSON </tool_call> there."),
        ("hermes", F),
        ("llama3_json", '{"name": "Ada", "born": 1815} is JSON.'),
        ("mistral", "[TOOL_CALLS] is a marker, [TOOL is not."),
        (None, hermes(F)),
        (None, "Late <think>is text</think>."),
    ],
)
def test_text_that_is_no_call_arrives_unchanged(form, text):
    assert_at_every_split(config_of(form), text, ("", text, []))


@pytest.mark.parametrize(
    ("fields", "text", "expected"),
    [
        ({}, "\n<think>\nA < b.\n</think>\n\nYes.", ("A < b.", "Yes.", [])),
        ({}, "<think>\n\n</think>\n\nYes.", ("", "Yes.", [])),
        ({}, "<think>Cut off </thi", ("Cut off </thi", "", [])),
        ({}, f"<think>{hermes(G)}?</think>{hermes(F)}", (f"{hermes(G)}?", "", [CALL_F])),
        ({"is_thinking": True}, "So.</think>Yes.", ("So.", "Yes.", [])),
        ({"may_think": False}, "<think>So.</think>", ("", "<think>So.</think>", [])),
        ({"shows_thought": False}, "<think>So.</think>Yes.", ("", "Yes.", [])),
        ({"many_calls": False}, hermes(F) + hermes(G), ("", "", [CALL_F])),
    ],
)
def test_reasoning_is_set_apart_at_every_split(fields, text, expected):
    assert_at_every_split(config_of("hermes", **fields), text, expected)


def test_content_and_finished_calls_are_not_held_back():
    parser = AssistantParser(config_of("hermes"))
    assert parser.push("Hello <tool") == [Text("Hello")]
    assert parser.push(f"_call>{F}</tool_call>")[-1].arguments == '{"x": 1}'


def test_events_are_in_the_order_in_which_the_model_wrote_them():
    text = f"<think>So.</think>First {hermes(F)} then {hermes(G)} done."
    f, g = ToolCall(0, "", "f", '{"x": 1}'), ToolCall(1, "", "g", "{}")
    expected = [Reasoning("So."), Text("First"), f, Text("then"), g, Text("done.")]
    for pieces in ([text], text):
        assert read(config_of("hermes"), *pieces).events == expected


EVERY_FORMAT = pytest.mark.parametrize("name", TOOL_FORMATS)


@EVERY_FORMAT
def test_each_format_reads_what_it_spells(name):
    calls = [("all", ARGUMENTS), CALL_G][: 1 if name == "openai" else 2]
    text = "Wait." + spell_calls(TOOL_FORMATS[name], calls)
    assert_at_every_split(config_of(name), text, ("", "Wait.", calls))


@EVERY_FORMAT
def test_a_long_string_streams_before_its_call_has_ended(name):
    text = spell_calls(TOOL_FORMATS[name], [("all", {"text": "Once upon a time"})])
    start, arguments = AssistantParser(config_of(name)).push(text.partition(" a time")[0])
    assert (start.name, arguments.text) == ("all", '{"text": "Once upon')


@EVERY_FORMAT
def test_a_call_that_is_cut_anywhere_is_whole_or_no_json(name):
    text, num_cut = spell_calls(TOOL_FORMATS[name], [("all", ARGUMENTS)]), 0
    for end in range(len(text)):
        events = read(config_of(name), text[:end], is_cut=True).events
        for call in (event for event in events if isinstance(event, ToolCall)):
            num_cut += call.is_cut
            if call.is_cut:
                with pytest.raises(ValueError):
                    json.loads(call.arguments)
                # Anthropic's client parses the arguments in this way while they stream.
                assert isinstance(from_json(call.arguments, allow_partial=True), dict)
            else:
                assert json.loads(call.arguments) == ARGUMENTS, text[:end]
    assert num_cut > 100


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "\n  indented\n", "\n  indented\n"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "12", 12),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"type": "object"}, "{'a': [1, None]}", {"a": [1, None]}),
        ({}, "[1]", [1]),
        ({}, "1 apple", "1 apple"),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(schema, text, value):
    tools = {"f": {"properties": {"x": schema}, "$defs": {"code": {"enum": ["12"]}}}}
    call = spell_calls(TOOL_FORMATS["qwen3_coder"], [("f", {"x": text})])
    assert_at_every_split(
        config_of("qwen3_coder", tools=tools), call, ("", "", [("f", {"x": value})])
    )


THOUGHT = "<|channel|>analysis<|message|>So.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("name", "text", "calls"),
    [
        ("gemma4", "<|channel>thought\nSo.\n<channel|>Yes.", []),
        ("mistral", "[THINK]So.[/THINK]Yes.", []),
        ("granite", "<think>So.</think><response>Yes.</response>", []),
        ("openai_gptoss", f"{THOUGHT}<|channel|>final<|message|>Yes.", []),
        (
            "openai_gptoss",
            f"<|channel|>commentary<|message|>Yes.<|end|><|start|>assistant{THOUGHT}"
            '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x":1}',
            [CALL_F],
        ),
    ],
)
def test_each_family_s_reasoning_is_set_apart(name, text, calls):
    config = config_of("openai", reasoning=REASONING_FORMATS[name])
    assert_at_every_split(config, text, ("So.", "Yes.", calls))


WORDS = ["<think>", "</think>", F, G, F[:20], "f", "null", *" \n\"'\\{}[]()<=:,1"]


@settings(derandomize=True, database=None, deadline=None, max_examples=1500)
@given(st.sampled_from([*TOOL_FORMATS, "forced"]), st.booleans(), st.booleans(), st.data())
def test_any_text_gives_the_same_events_however_it_is_cut_and_loses_no_word(
    name, is_thinking, is_cut, data
):
    reasoning = REASONING_FORMATS["openai_gptoss" if name == "openai" else "qwen3"]
    config = config_of(name, is_thinking=is_thinking, reasoning=reasoning)
    call = spell_calls(TOOL_FORMATS.get(name, TOOL_FORMATS["hermes"]), [("all", ARGUMENTS)])
    tags = [tag for marker in config.markers for tag in split_tags(marker)]
    words = st.sampled_from(WORDS + tags) | st.integers(0, len(call)).map(lambda n: call[:n])
    text = "".join(data.draw(st.lists(words, max_size=8))) + data.draw(st.sampled_from(["", " Zq"]))
    cuts = data.draw(st.sets(st.integers(0, 120)))
    pieces = [text[a:b] for a, b in pairwise(sorted({0, len(text), *cuts}))]
    whole = read(config, text, is_cut=is_cut)
    assert read(config, *pieces, is_cut=is_cut) == read(config, *text, is_cut=is_cut) == whole
    assert ("Zq" in repr(whole.events)) == ("Zq" in text)
