"""What each parameter does, and that it does the same wherever the request has been."""

import asyncio
import json
import math
import re

import pytest
from llguidance import LLMatcher

from baton.runner import grammars
from tests.client import completion, eventually, token_prompt
from tests.tiny import write_checkpoint
from tests.vocabulary import EOS, VOCAB_SIZE

PROMPT = token_prompt(50)
LENGTH = 400
NUMBERS = {"type": "array", "items": {"enum": [10, 200, "é"]}, "minItems": LENGTH}
FEATURES = {
    "presence": {"presence_penalty": 2},
    "frequency": {"frequency_penalty": 0.5},
    "repetition": {"repetition_penalty": 1.5},
    "bias": {"logit_bias": {"40": 3, "41": -100}},
    "min_p": {"min_p": 0.3},
    "min_tokens": {"min_tokens": LENGTH - 9, "logit_bias": {str(EOS): 100}, "ignore_eos": False},
    "regex": {"structured_outputs": {"regex": "([a-z]{3}[0-9]é)+x{999}"}},
    "schema": {"structured_outputs": {"json": NUMBERS}},
    "choices": {"n": 2, "frequency_penalty": 1},
    "echo": {"echo": True},
}


def merge(choices):
    merged = {}
    for choice in choices:
        into = merged.setdefault(choice["index"], {"text": ""})
        into["text"] += choice["text"]
        into["finish_reason"] = choice["finish_reason"]
        for name, values in choice["logprobs"].items():
            into.setdefault(name, []).extend(values)
    return merged


async def test_every_feature_survives_a_handoff_a_preemption_and_a_resume(servers):
    bodies = {
        name: completion(PROMPT, LENGTH, logprobs=1, cache_salt=name, **fields)
        for name, fields in (FEATURES | {"plain": {}}).items()
    }
    first, second = await servers.worker("decode"), await servers.worker("decode")
    answers = await asyncio.gather(*(second.post("/v1/completions", b) for b in bodies.values()))
    expected = {name: merge(a["choices"]) for name, a in zip(bodies, answers, strict=True)}
    assert len({choices[0]["text"] for choices in expected.values()}) == len(bodies)
    await second.post("/flush_cache")

    gateway = await servers.gateway(first, await servers.worker("prefill"), shutdown_timeout=0.01)
    streams = {name: gateway.stream(body) for name, body in bodies.items()}
    num_choices = len(bodies) + 1

    async def all_advance():
        seen = {name: len(stream.choices) for name, stream in streams.items()}

        async def have_advanced():
            return all(len(streams[name].choices) > seen[name] + 4 for name in streams)

        await eventually(have_advanced)

    await all_advance()
    await first.post("/pause_generation", {"mode": "retract"})
    await first.until(lambda workers: not workers["decode-0"]["blocks"]["held"])
    await first.post("/flush_cache")
    await first.post("/continue_generation")
    await all_advance()
    await first.post("/pause_generation", {"mode": "in_place"})
    await gateway.post("/workers", {"url": second.url})
    await gateway.until(lambda workers: len(workers) == 3)
    await gateway.call("DELETE", "/workers/decode-0")

    for name, stream in streams.items():
        assert merge((await stream.finished()).choices) == expected[name], name
    worker = (await first.idle())["decode-0"]
    assert worker["preemptions"] >= num_choices
    assert worker["handoffs"]["completed"] >= len(bodies) - 1  # Echoed logprobs need no handoff.
    assert (await gateway.metrics())("baton:resumes_total") == num_choices
    await gateway.idle()


@pytest.fixture
async def gateway(servers):
    return await servers.cluster()


async def test_biases_penalties_and_min_p_follow_their_definitions(gateway):
    """Log-probabilities are the model's own, so the edited choice can be worked out from them."""
    greedy = {"temperature": 0, "logprobs": 20, "return_tokens_as_token_ids": True}
    edits = {"presence_penalty": 0.4, "frequency_penalty": 0.3, "logit_bias": {"40": -100}}
    choice = await gateway.generate(PROMPT, 60, **greedy, **edits)
    ids, num_changed = choice["token_ids"], 0
    for position, top in enumerate(choice["logprobs"]["top_logprobs"]):
        scores = {int(name.removeprefix("token_id:")): value for name, value in top.items()}
        counts = {id: ids[:position].count(id) for id in scores}
        edited = {
            id: value - 0.4 * bool(counts[id]) - 0.3 * counts[id] - 100 * (id == 40)
            for id, value in scores.items()
        }
        assert ids[position] == max(edited, key=edited.get)
        num_changed += ids[position] != max(scores, key=scores.get)
    assert num_changed

    logprobs = (await gateway.generate(PROMPT, 60, logprobs=1, min_p=0.5))["logprobs"]
    pairs = zip(logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
    assert math.log(0.5) - 1e-5 <= min(own - max(top.values()) for own, top in pairs) < 0

    fresh = (await gateway.generate(PROMPT, 20, temperature=0, repetition_penalty=100))["token_ids"]
    assert len({*fresh} - {*PROMPT}) == 20


async def test_min_tokens_holds_off_stop_tokens_and_stop_strings(gateway):
    only_a = {"logit_bias": {"35": 100}}
    by_id = await gateway.generate(PROMPT, 9, **only_a, stop_token_ids=[35], min_tokens=3)
    assert (by_id["token_ids"].index(35), by_id["finish_reason"]) == (3, "stop")
    by_text = await gateway.generate(PROMPT, 9, **only_a, stop="A", min_tokens=3)
    assert (len(by_text["token_ids"]), by_text["finish_reason"]) == (3, "stop")
    for stop in ({"stop": "A"}, {"stop_token_ids": [35]}):
        for kept in (False, True):
            choice = await gateway.generate(
                PROMPT, **only_a, **stop, include_stop_str_in_output=kept
            )
            assert choice["text"] == "A" * kept


async def test_each_kind_of_constraint_is_enforced(gateway):
    async def text(**fields):
        choice = await gateway.generate(PROMPT, 500, **fields)
        assert choice["finish_reason"] == "stop"
        return choice["text"]

    assert re.fullmatch(r"\d{3}-日", await text(structured_outputs={"regex": "[0-9]{3}-日"}))
    options = ['say "yes"', "no\n"]
    assert await text(structured_outputs={"choice": options}, min_tokens=99) in options
    assert await text(structured_outputs={"grammar": 'root ::= "a" ("b" | "c")'}) in ("ab", "ac")
    assert await text(structured_outputs={"grammar": 'start: "a" ("b" | "c")'}) in ("ab", "ac")
    closing = {"logit_bias": {"95": 100}}  # Favours "}", or a random model would never finish.
    assert json.loads(await text(response_format={"type": "json_object"}, **closing)) == {}
    tree = {"properties": {"left": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}}
    tree |= {"type": "object", "required": ["left"], "additionalProperties": False}
    recursive = {"type": "json_schema", "json_schema": {"schema": tree}}
    assert list(json.loads(await text(response_format=recursive))) == ["left"]


async def test_a_worker_compiles_a_grammar_once_for_all_choices(gateway, monkeypatch):
    compiled = []
    monkeypatch.setattr(
        grammars, "LLMatcher", lambda *args, **kw: compiled.append(args) or LLMatcher(*args, **kw)
    )
    for regex in ("[a-z]{4}", ""):
        body = completion(PROMPT, 9, n=8, structured_outputs={"regex": regex})
        texts = [c["text"] for c in (await gateway.post("/v1/completions", body))["choices"]]
        assert all(re.fullmatch(regex, text) for text in texts)
        assert (len({*texts}) > 1) == bool(regex)
    assert len(compiled) == 2


async def test_no_stop_cuts_a_required_call_short(gateway):
    parameters = {"properties": {"city": {"const": "Aas"}}, "required": ["city"]}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [tool], "tool_choice": tool}
    for stop in ({"stop": ", "}, {"stop_token_ids": [35]}):
        (choice,) = (await gateway.post("/v1/chat/completions", body | stop))["choices"]
        (call,) = choice["message"]["tool_calls"]
        assert call["function"]["arguments"] == '{"city": "Aas"}'


@pytest.mark.parametrize("family", ["llama", "gemma3", "mistral3"])
async def test_an_image_is_refused_also_by_a_multimodal_checkpoint(servers, tmp_path, family):
    worker = await servers.worker("decode", model=str(write_checkpoint(tmp_path, family)))
    text = {"type": "text", "text": "What is this?"}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}

    def chat(*parts, **fields):
        return {"messages": [{"role": "user", "content": parts}], "max_tokens": 1, **fields}

    for path, body in [
        ("/v1/chat/completions", chat(text, image)),
        ("/v1/chat/completions", chat(image, stream=True)),
        ("/tokenize", chat(text, image)),
    ]:
        status, answer = await worker.call("POST", path, body)
        assert (status, answer["error"]["param"]) == (400, "messages[0].content")
        assert "takes no images" in answer["error"]["message"]
    assert (await worker.post("/v1/chat/completions", chat(text)))["usage"][
        "completion_tokens"
    ] == 1


async def test_a_list_of_prompts_gives_each_its_own_choices_in_order(gateway):
    prompts = [PROMPT, "Hello", token_prompt(30, 1)]
    answer = await gateway.post("/v1/completions", completion(prompts, n=2))
    alone = [await gateway.post("/v1/completions", completion(p, n=2)) for p in prompts]
    choices = [choice for each in alone for choice in each["choices"]]
    assert answer["choices"] == [choice | {"index": i} for i, choice in enumerate(choices)]
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (86, 48)


async def test_one_prompt_that_cannot_fit_refuses_the_list_before_the_first_byte(gateway):
    stream = await gateway.stream(completion([[5], [5] * 16385], 0)).finished()
    assert (stream.status, stream.ending) == (400, "context_length_exceeded")


async def test_an_echo_scores_a_prompt_as_generation_did(servers):
    gateway = await servers.cluster(max_num_batched_tokens=16)
    made = await gateway.generate(PROMPT, 30, logprobs=2)
    for _ in ("cold", "cached"):
        body = completion([PROMPT + made["token_ids"], [5]], 0, echo=True, logprobs=2, n=2)
        answer = await gateway.post("/v1/completions", body)
        first, twin, short, _ = [choice["logprobs"] for choice in answer["choices"]]
        for name in ("tokens", "token_logprobs", "top_logprobs"):
            assert first[name][50:] == made["logprobs"][name]
        assert first == twin
        assert (first["token_logprobs"][0], short["token_logprobs"]) == (None, [None])
        assert answer["usage"]["completion_tokens"] == 0
    await gateway.idle()


async def test_an_echo_repeats_the_text_with_true_offsets(gateway):
    choice = await gateway.generate("é<turn>b", 2, echo=True, logprobs=0, logit_bias={"35": 100})
    assert choice["text"] == "é<turn>bAA"
    spelled = ["<s>", r"bytes:\xc3", r"bytes:\xa9", "<turn>", "b", "A", "A"]
    assert choice["logprobs"]["tokens"] == spelled
    assert choice["logprobs"]["text_offset"] == [0, 0, 0, 1, 7, 8, 9]
    assert (await gateway.generate([0, 35], 0, echo=True))["text"] == "A"


async def test_logprobs_give_the_true_bytes_of_split_characters(gateway):
    body = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 20}
    answer = await gateway.post(
        "/v1/chat/completions", body | {"structured_outputs": {"choice": ["🏃"]}}
    )
    (choice,) = answer["choices"]
    entries = choice["logprobs"]["content"]
    assert choice["message"]["content"] == "🏃"
    assert [entry["bytes"] for entry in entries[:4]] == [[byte] for byte in "🏃".encode()]
    assert len({(top["token"], *top["bytes"]) for top in entries[0]["top_logprobs"]}) == 20


async def test_a_top_k_past_the_vocabulary_is_no_limit(gateway):
    plain = await gateway.generate(PROMPT)
    for top_k in (-1, VOCAB_SIZE + 1, 2**63 - 1):
        assert await gateway.generate(PROMPT, top_k=top_k) == plain


async def test_only_requests_with_the_same_salt_share_the_cache(gateway):
    answers = [
        await gateway.post("/v1/completions", completion(PROMPT, cache_salt=s)) for s in "aba"
    ]
    assert [a["usage"]["prompt_tokens_details"]["cached_tokens"] for a in answers] == [0, 0, 48]


async def test_tokenize_and_detokenize_undo_each_other(gateway):
    answer = await gateway.post("/tokenize", {"prompt": "AB", "return_token_strs": True})
    expected = {"count": 3, "tokens": [0, 35, 36], "token_strs": ["<s>", "A", "B"]}
    assert answer == expected | {"max_model_len": 16384}
    assert await gateway.post("/detokenize", {"tokens": [0, 35, 36]}) == {"prompt": "<s>AB"}
    status, answer = await gateway.call("POST", "/detokenize", {"tokens": [VOCAB_SIZE]})
    assert (status, answer["error"]["param"]) == (400, "tokens")
