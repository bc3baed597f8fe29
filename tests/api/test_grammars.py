"""What a request's grammar lets the model write, and what compiling it may cost."""

import asyncio
import json

import pytest
from llguidance import LLMatcher

from baton.api import grammar_trials

CITY = {"properties": {"city": {"type": "string"}}}
DAYS = {"properties": {"days": {"type": "integer"}}}


@pytest.mark.parametrize(
    ("parameters", "takes_days"),
    [
        (CITY, False),
        (CITY | {"required": ["city"]}, False),
        (CITY | {"additionalProperties": True}, True),
        (CITY | {"required": ["city", "days"]}, True),
        (CITY | {"allOf": [DAYS]}, True),
        (CITY | {"anyOf": [DAYS | {"required": ["days"]}]}, True),
        (CITY | {"$ref": "#/$defs/base", "$defs": {"base": DAYS}}, True),
    ],
    ids=repr,
)
def test_a_required_call_takes_the_arguments_that_are_declared(model, parameters, takes_days):
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    prepared = model.prepare(messages=[{"role": "user"}], tools=[tool], tool_choice="required")
    tokenizer = model.served.tokenizer
    matcher = LLMatcher(tokenizer.grammar_vocabulary(), prepared.generations[0].sampling.grammar)
    call = json.dumps([{"name": "f", "arguments": {"city": "Oslo", "days": 2}}])
    ids = tokenizer.encode(call, add_special_tokens=False)
    assert (matcher.validate_tokens(ids) == len(ids)) == takes_days


async def test_requests_that_bring_one_grammar_at_once_share_its_trial(model, monkeypatch):
    sent, line = [], grammar_trials._line
    monkeypatch.setattr(grammar_trials, "_line", lambda value: sent.append(value) or line(value))
    trials = grammar_trials.GrammarTrials(model.served.tokenizer.describe_for_grammars)
    assert await asyncio.gather(*map(trials.find_problem, ['start: "a"'] * 4)) == [""] * 4
    assert sent.count('start: "a"') == 1
