"""Reasoning and the three families' tool calls, wherever the stream is cut."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.api.assistant import AssistantParser, ParserConfig
from baton.api.output import Delta, Reasoning, Text, ToolCall
from baton.api.tool_formats import FORCED, FORMATS

F, G = '{"name": "f", "arguments": {"x": 1}}', '{"name": "g", "arguments": {}}'
CALL_F, CALL_G = ("f", {"x": 1}), ("g", {})


def hermes(call):
    return f"<tool_call>\n{call}\n</tool_call>"


def config_of(name, **fields):
    form = FORCED if name == "forced" else FORMATS.get(name)
    return ParserConfig(
        **{"may_think": True, "tool_format": form, "tool_names": {"f", "g"}} | fields
    )


def read(config, *pieces):
    """All events as one delta. Call ids are random, so they are checked and then blanked."""
    parser, whole = AssistantParser(config), Delta(0)
    for events in [*map(parser.push, pieces), parser.push("", final=True)]:
        whole.extend(Delta(0, events))
    calls = [event for event in whole.events if isinstance(event, ToolCall)]
    assert [call.index for call in calls] == list(range(len(calls)))
    assert len({call.id for call in calls}) == len(calls)
    return Delta(0, [replace(e, id="") if e in calls else e for e in whole.events])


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
    assert [call.name for call in parser.push(f"_call>{F}</tool_call>")] == ["f"]


def test_events_are_in_the_order_in_which_the_model_wrote_them():
    text = f"<think>So.</think>First {hermes(F)} then {hermes(G)} done."
    f, g = ToolCall(0, "", "f", '{"x": 1}'), ToolCall(1, "", "g", "{}")
    expected = [Reasoning("So."), Text("First"), f, Text("then"), g, Text("done.")]
    for pieces in ([text], text):
        assert read(config_of("hermes"), *pieces).events == expected


WORDS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]"]
WORDS += [F, G, F[:20], *' \n"\\{}[<a']


@settings(derandomize=True, database=None, deadline=None, max_examples=600)
@given(
    st.sampled_from([*FORMATS, "forced"]),
    st.booleans(),
    st.lists(st.sampled_from(WORDS), max_size=10).map("".join),
    st.sets(st.integers(0, 120)),
)
def test_any_text_gives_the_same_events_however_it_is_cut(form, is_thinking, text, cuts):
    config = config_of(form, is_thinking=is_thinking)
    pieces = [text[a:b] for a, b in pairwise(sorted({0, len(text), *cuts}))]
    assert read(config, *pieces) == read(config, *text) == read(config, text)
