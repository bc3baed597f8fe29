"""The events that a choice makes of its tokens, which every dialect encodes."""

import pytest

from baton.api.choice import Choice
from baton.api.output import Finish, FinishReason, Reasoning, Text
from baton.core.protocol.messages import Outcome, Reason
from baton.core.protocol.step import Token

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
    model = with_template("{{ messages[0].content }}", reasoning_parser=parser)
    text = "<think>So.</think>Yes."
    expected = [Text(text)] if parser == "none" else [Reasoning("So."), Text("Yes.")]
    assert events(model, text, **CHAT)[:-1] == expected
