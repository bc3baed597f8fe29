"""Whatever a template refuses or drops, the model sees all that the client wrote."""

import pytest

from baton.api.ignored import log_ignored
from tests.api.calls import random_conversation
from tests.api.test_prompts import RESULT, SYSTEM, USER, calling

TOOLS = "{% for t in tools or [] %}({{ t | tojson }}){% endfor %}"
CALLS = "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
TURN = "[{{ m.role }}:{{ m.content }}" + CALLS + "]"


def each(body):
    return TOOLS + "{% for m in messages %}" + body + "{% endfor %}"


# Each has a habit of published templates.
TEMPLATES = {
    "first system only": each("{% if m.role != 'system' or loop.first %}" + TURN + "{% endif %}"),
    "text or calls": each("[{{ m.role }}:{{ m.content if not m.tool_calls }}" + CALLS + "]"),
    "first call only": each(
        "[{{ m.role }}:{{ m.content }}{{ (m.tool_calls or [0])[0] | tojson }}]"
    ),
    "turns alternate": "{% set n = namespace(turn=0) %}"
    + each(
        "{% if m.role in ['user', 'assistant'] and not m.tool_calls %}"
        "{% if (m.role == 'user') != (n.turn % 2 == 0) %}{{ raise_exception('Alternate') }}"
        "{% endif %}{% set n.turn = n.turn + 1 %}{% endif %}" + TURN
    ),
    "system before a last user": each(
        "{% if m.role != 'system' %}{% if loop.last and m.role == 'user' and "
        "messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}" + TURN + "{% endif %}"
    ),
    "last message only": "{{ messages[-1].content }}",
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_random_conversations_lose_no_text(with_template, name):
    model = with_template(TEMPLATES[name])
    for seed in range(150):
        body, words = random_conversation(seed)
        prompt = model.prompt(*body["messages"], tools=body["tools"])
        assert [word for word in words if word not in prompt] == [], seed


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("text or calls", [SYSTEM, SYSTEM, USER, USER], "[system:Be brief]" * 2 + "[user:Hi]" * 2),
        ("first system only", [SYSTEM, SYSTEM, USER, USER], "brief\n\nBe brief][user:Hi][user:Hi]"),
        ("first system only", [SYSTEM, USER, SYSTEM], "[system:Be brief][user:Hi\n\nBe brief]"),
        ("turns alternate", [USER, calling("{}"), RESULT, USER], "sunny][assistant: ][user:Hi]"),
        ("text or calls", [USER, calling("{}", content="Wait")], '[assistant:Wait][assistant:{"'),
    ],
)
def test_only_what_the_template_cannot_take_is_rewritten(with_template, name, messages, expected):
    assert expected in with_template(TEMPLATES[name]).prompt(*messages)


@pytest.mark.parametrize(
    "fields",
    [
        {"content": [{"type": "thinking", "thinking": "So."}, {"type": "text", "text": "Yes."}]},
        {"content": [{"type": "reasoning", "text": "So."}, {"type": "redacted_thinking"}, "Yes."]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "So."}]}, "Yes."]},
        {"content": "Yes.", "reasoning": {"summary": [{"text": "So."}]}},
    ],
)
def test_reasoning_in_the_history_may_have_any_client_s_shape(with_template, fields):
    model = with_template(each("<{{ m.reasoning_content }}>{{ m.content }}"))
    assert model.prompt(USER, {"role": "assistant"} | fields) == "<>Hi<So.>Yes."


def test_each_result_follows_its_call_where_a_message_has_one_call(with_template):
    model = with_template("{# <|channel|> #}" + each("{{ m.content }}" + CALLS))
    calls = [{"id": name, "function": {"name": name}} for name in "ab"]
    results = [RESULT | {"tool_call_id": name, "content": name.upper()} for name in "ba"]
    prompt = model.prompt(USER, {"role": "assistant", "tool_calls": calls}, *results)
    assert prompt == 'Hi{"name": "a", "arguments": {}}A{"name": "b", "arguments": {}}B'


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("{{ '<think></think>' if enable_thinking is false }}", "<think></think>"),
        ("<think>", "<think></think>"),
        ("{# <think> #}", "<think></think>"),
        ("", ""),
    ],
)
def test_an_effort_of_none_turns_thinking_off(with_template, ending, expected):
    model = with_template("{{ messages[0].content }}" + ending)
    assert model.prompt(USER, reasoning_effort="none") == "Hi" + expected
    assert "</think>" not in model.prompt(USER, reasoning_effort="high")


def test_a_field_that_is_ignored_is_logged_once(model, caplog, monkeypatch):
    monkeypatch.setitem(log_ignored.__globals__, "_seen", set())
    for _ in range(2):
        model.prepare(prompt="A", repeat_penalty=1.1, guided_regex="a", **{"miro\nstat": 2})
    assert [record.message.split(",")[0] for record in caplog.records] == [
        "A request has the field 'miro\\nstat'"
    ]
