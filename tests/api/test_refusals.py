"""Bad parameters and the limits: each is a 400 that names its field."""

import math
import socket

import pytest
from llguidance import LLMatcher

from baton.api import grammar_trials
from baton.api.body import parse_body
from baton.api.dialects.completions import CompletionBody
from baton.api.errors import ApiError
from tests.vocabulary import VOCAB_SIZE

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
TOOL = {"type": "function", "function": {"name": "f"}}


def refusal(model, **fields):
    with pytest.raises(ApiError) as raised:
        model.prepare(**({} if "messages" in fields else {"prompt": "A"}) | fields)
    assert raised.value.status == 400
    return raised.value


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("param", "value"),
    [
        *[("temperature", value) for value in (math.nan, math.inf, -1, "1", True)],
        *[("max_tokens", value) for value in (-1, 2**64, 1.5)],
        *[("prompt", value) for value in ([], [[]], [VOCAB_SIZE], [-1], [2**64], [True], [1, "a"])],
        *[("logit_bias", {key: 1}) for key in ("a", "-1", str(VOCAB_SIZE))],
        ("logit_bias", {"5": 101}),
        ("stop_token_ids", [VOCAB_SIZE]),
        ("seed", 2**64),
        ("priority", -(2**64)),
        ("top_p", 1.1),
        ("n", 0),
        ("best_of", 2),
        ("suffix", "end"),
        ("use_beam_search", True),
        ("guided_whitespace_pattern", " "),
        ("truncate_prompt_tokens", -2),
        ("prompt_logprobs", 21),
        *[("allowed_token_ids", value) for value in ([], [VOCAB_SIZE], [-1])],
        ("structured_outputs", {"structural_tag": "{}"}),
        ("structured_outputs", {"regex": "a", "choice": ["a"]}),
        ("structured_outputs", {"json": "not JSON"}),
        ("response_format", {"type": "json_schema"}),
    ],
    ids=repr,
)
def test_a_bad_parameter_is_named(model, param, value):
    assert refusal(model, **{param: value}).param.startswith(param)


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("messages", {"messages": []}),
        ("messages[0].role", {"messages": [{"role": "critic", "content": "a"}]}),
        (
            "messages[0].content",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        ),
        ("tool_choice", {"tool_choice": "required"}),
        ("tool_choice", {"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}),
        ("functions", {"functions": [{"name": "f"}]}),
    ],
)
def test_a_bad_chat_is_named(model, param, fields):
    assert refusal(model, **CHAT | fields).param == param


@pytest.mark.parametrize(
    ("limit", "fields"),
    [
        (128, lambda size: {"n": size}),
        (20, lambda size: {"logprobs": size}),
        (1024, lambda size: {"prompt": ["a"] * size}),
        (8, lambda size: {"prompt": ["a"] * size, "n": 128}),
        (16384, lambda size: {"prompt": [5] * size, "n": 128}),
        (1024, lambda size: {"prompt": [5] * size, "n": 128, "echo": True, "logprobs": 15}),
        (64, lambda size: {"stop": ["a"] * size}),
        (1024, lambda size: {"stop": "a" * size}),
        (1024, lambda size: {"stop_token_ids": [5] * size}),
        (1024, lambda size: {"cache_salt": "a" * size}),
        (64, lambda size: {"unknown": nested(size - 1)}),
        (128, lambda size: CHAT | {"tools": [TOOL] * size}),
        (8192, lambda size: {"messages": CHAT["messages"] * size}),
    ],
)
def test_each_limit_is_where_the_docs_say(model, limit, fields):
    assert model.prepare(**{"prompt": "A"} | fields(limit)).generations
    refusal(model, **fields(limit + 1))


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        (b'{"prompt": "\xff"}', "not UTF-8"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b"[]", "JSON object"),
        (b"[" * 100_000, "nested more than 64"),
        (b"[" + b"[[[]]]," * 300_000 + b"0]", "split the request"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_body_that_cannot_be_read_is_refused(raw, words):
    with pytest.raises(ApiError, match=words):
        parse_body(raw, CompletionBody)


def test_a_huge_prompt_is_refused_without_tokenizing_it_all(model, monkeypatch):
    tokenizer, lengths = model.served.tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **kw: lengths.append(len(text)) or encode(text, **kw)
    )
    assert refusal(model, prompt="a " * 10**7).code == "context_length_exceeded"
    assert 0 < sum(lengths) < 10**5


def chain(length):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


@pytest.mark.parametrize(
    ("constraint", "words"),
    [
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json": {"$ref": "#"}}, "no text satisfies it"),
        ({"json": {"description": "a" * (256 << 10)}}, "the limit is 262,144"),
        ({"json": chain(6000)}, "nested too deeply"),  # It overflows the compiler's stack.
        ({"regex": "(a"}, "invalid regex"),
        ({"grammar": "a = b"}, "neither Lark nor GBNF"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_grammar_that_cannot_be_enforced_is_refused_with_the_reason(model, constraint, words):
    assert words in str(refusal(model, structured_outputs=constraint))
    assert model.prepare(prompt="A", structured_outputs={"regex": f"a{{{len(words)}}}"}).generations


def test_an_unknown_type_is_refused_only_in_a_strict_schema(model):
    def ask_for(*, strict):
        schema = {"name": "paint", "schema": {"type": "colour"}, "strict": strict}
        return {"response_format": {"type": "json_schema", "json_schema": schema}}

    assert "colour" in str(refusal(model, **ask_for(strict=True)))
    assert model.prepare(prompt="A", **ask_for(strict=False)).generations


async def test_a_grammar_that_is_slow_to_compile_is_refused(model, monkeypatch):
    """This one takes a second or two, so under the real limit the machine would decide."""
    monkeypatch.setattr(grammar_trials, "MAX_COMPILE_S", 0.2)
    trials = grammar_trials.GrammarTrials(model.served.tokenizer.describe_for_grammars)
    slow, quick = map(LLMatcher.grammar_from_regex, ["((a{1000}){1000}){1000}", "a{10}"])
    assert await trials.find_problem(slow) == "it takes more than 0.2 s to compile"
    assert await trials.find_problem(quick) == ""


def test_a_schema_cannot_make_the_server_fetch_a_reference(model):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        schema = {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema"}
        refusal(model, structured_outputs={"json": schema})
        with pytest.raises(BlockingIOError):
            listener.accept()
