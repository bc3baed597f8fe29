"""The events that a choice makes of its tokens, which every dialect encodes."""

import pytest

from baton.api.choice import Choice
from baton.api.output import Finish, FinishReason, Reasoning, Text
from baton.core.protocol.messages import Outcome, Reason
from baton.core.protocol.step import Token
from baton.settings.vllm import translate

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


def events(model, text, reason=Reason.LENGTH, **body):
    tokenizer = model.served.tokenizer
    tokens = tuple(map(Token, tokenizer.encode(text, add_special_tokens=False)))
    return Choice(0, model.prepare(**body), tokenizer).push(tokens, Outcome(reason), None).events


@pytest.mark.parametrize("body", [CHAT, {"prompt": "A"}], ids=["chat", "completion"])
def test_the_finish_names_the_stop_string_that_matched(model, body):
    found = events(model, "one, two; three", stop=["three", "; "], **body)
    assert found == [Text("one, two"), Finish(FinishReason.STOP, "; ")]


@pytest.mark.parametrize("reason", [Reason.STOP, Reason.LENGTH, Reason.ABORT])
def test_any_other_finish_names_no_stop_string(model, reason):
    found = events(model, "one;", reason, prompt="A", stop="; ")
    assert found == [Text("one;"), Finish(FinishReason(reason))]


@pytest.mark.parametrize("parser", ["auto", "qwen3", "deepseek_r1", "none"])
def test_every_reasoning_parser_but_none_reads_a_think_block(with_template, parser):
    model = with_template("{{ messages[0].content }}", **translate("reasoning_parser", parser))
    text = "<think>So.</think>Yes."
    expected = [Text(text)] if parser == "none" else [Reasoning("So."), Text("Yes.")]
    assert events(model, text, **CHAT)[:-1] == expected


def test_a_stop_string_that_is_a_special_token_stops(model):
    stopped = [Text("one"), Finish(FinishReason.STOP, "<turn>")]
    assert events(model, "one<turn>two", prompt="A", stop="<turn>") == stopped
    assert events(model, "one<turn>two", prompt="A", stop="<turn>", min_tokens=5)[0] == Text(
        "onetwo"
    )


@pytest.mark.parametrize(("stop", "reason"), [([], "length"), (["cut"], "stop")])
def test_a_call_that_is_cut_does_not_finish_with_tool_calls(model, stop, reason):
    text = '<tool_call>{"name": "f"}</tool_call><tool_call>{"name": "f", "arguments": {"x": "cut'
    *_, call, finish = events(model, text, **CHAT, tools=[{"function": {"name": "f"}}], stop=stop)
    assert call.is_cut and finish.reason == reason
