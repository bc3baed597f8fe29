"""Odd requests, each a valid one with something changed."""

import asyncio
import copy
import json
import math
import random
import re
from collections import Counter

from tests.client import token_prompt
from tests.vocabulary import VOCAB_SIZE

NUM_REQUESTS = 6000
ERROR = re.compile(r'"error":\{(?!"code":"context_length_exceeded")')
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 4}, "days": {"$ref": "#/$defs/days"}},
    "required": ["city"],
    "$defs": {"days": {"type": "array", "items": {"type": "integer", "minimum": 1}}},
}
TOOL = {"type": "function", "function": {"name": "f", "description": "d", "parameters": SCHEMA}}
CALL = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": '{"city": "A"}'}}
USER = {"role": "user", "content": [{"type": "text", "text": "Is it warm?"}]}
HISTORY = [
    {"role": "developer", "content": "Be brief."},
    {"role": "assistant", "content": None, "reasoning_content": "So.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "sunny"},
]
SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "n": 2, "min_tokens": 1}
PENALTIES = {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.2}
STOPS = {"stop": ["ab"], "stop_token_ids": [7], "logit_bias": {"9": 2}, "ignore_eos": True}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
LEGS = {"kv_transfer_params": {"do_remote_decode": True, "baton_ticket": "a"}}
ROOMS = {"bootstrap_host": ["127.0.0.1"], "bootstrap_port": [None], "bootstrap_room": [7]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
FLAT = {"type": "function", "name": "f", "parameters": SCHEMA, "strict": True}
ITEMS = [
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "So."}]},
    {"type": "function_call", "call_id": "a", "name": "f", "namespace": "n", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "a", "output": "sunny"},
]
OTHER_TOOLS = [
    {"type": "namespace", "name": "n", "tools": [FLAT]},
    {"type": "custom", "name": "c", "format": {"definition": "start: A"}},
    {"type": "web_search"},
]
USE = {"type": "tool_use", "id": "a", "name": "f", "input": {"city": "A"}}
BLOCKS = [
    USER,
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "So."}, USE]},
    {"role": "user", "content": [{"type": "tool_result", "content": "no", "is_error": True}]},
]
SYSTEM = {"system": [{"type": "text", "text": "Be brief."}], "thinking": {"type": "adaptive"}}
USABLE = {"tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": {"type": "any"}}
VALID = [
    (path, body | {"model": "tiny", "seed": 1, "max_tokens": 2})
    for path, bodies in {
        "/v1/completions": [
            {"prompt": "Hello", "priority": 1, "cache_salt": "a", **SAMPLING, **STREAM},
            {"prompt": [token_prompt(20), [5]], "echo": True, "logprobs": 2, "n": 2},
            {"prompt": token_prompt(40), **PENALTIES, **STOPS},
            {"prompt": ["a", "b"], "structured_outputs": {"regex": "[a-c]+", "json": None}},
            {"prompt": "a", "structured_outputs": {"choice": ["yes", "no"]}, **STREAM},
            {"prompt": token_prompt(20), **LEGS},
            {"prompt": token_prompt(20), **ROOMS},
        ],
        "/v1/chat/completions": [
            {"messages": [USER], "logprobs": True, "top_logprobs": 2, **SAMPLING, **STOPS},
            {"messages": HISTORY, "chat_template_kwargs": {"bos_token": "<s>"}, **STREAM},
            {"messages": [USER], "tools": [TOOL], "tool_choice": {"function": {"name": "f"}}},
            {"messages": [USER], "response_format": FORMAT, "continue_final_message": False},
            {"messages": [USER], "prompt_logprobs": 1, "guided_choice": ["a"], "n_predict": 1},
            {"messages": [USER], "allowed_token_ids": [9], "truncate_prompt_tokens": -1},
        ],
        "/v1/responses": [
            {"input": "Hi", "instructions": "Be brief.", "reasoning": {"effort": "none"}},
            {"input": ITEMS, "tools": OTHER_TOOLS, "stream": True},
            {"input": [USER], "tools": [FLAT], "tool_choice": {"type": "function", "name": "f"}},
            {"input": "Hi", "text": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        ],
        "/v1/messages": [
            {"messages": BLOCKS, "stop_sequences": ["ab"], "stream": True, **SYSTEM},
            {"messages": [USER], **USABLE},
            {
                "messages": [USER],
                "output_config": {"format": {"type": "json_schema", "schema": {}}},
            },
        ],
        "/v1/messages/count_tokens": [{"messages": BLOCKS, **SYSTEM, **USABLE}],
        "/tokenize": [{"prompt": "Hello", "return_token_strs": True}, {"messages": HISTORY}],
        "/detokenize": [{"tokens": [0, 35, 200]}],
    }.items()
    for body in bodies
]
NUMBERS = [0, 1, -1, 2, 20, VOCAB_SIZE, 2**31, 2**63 - 1, 2**63, -(2**64), 10**400]
NUMBERS += [0.5, -0.0, 1e-320, 1e6, 1e308, math.nan, math.inf, True, False]
TEXTS = ["", " ", "null", "0", "\0", "\ud800", "🏃", "\\k\\u12", "{{ 1 }}", "</s>", "<think>"]
TEXTS += ['{"a": "', "(", "required", "none", "object", "tool", "#", "a" * 2000]
OTHERS = [None, [], {}, [[]], [None], [""], {"": {}}, json.loads("[" * 70 + "]" * 70)]
FIELDS = [(name, value) for _, body in VALID for name, value in body.items()]


def places(value):
    keys = range(min(len(value), 3)) if isinstance(value, list) else value
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def change(body, rng):
    holder, key = rng.choice(list(places(body)))
    alike = TEXTS if isinstance(holder[key], str) else NUMBERS
    match rng.randrange(8):
        case 0:
            del holder[key]
        case 1:
            holder[key] = rng.choice([[holder[key]], json.dumps(holder[key])])
        case 2:
            body.update([copy.deepcopy(rng.choice(FIELDS))])
        case 3 if isinstance(holder, dict):
            holder[rng.choice(TEXTS)] = holder.pop(key)
        case 3 | 4:
            holder[key] = copy.deepcopy(rng.choice(NUMBERS + TEXTS + OTHERS))
        case _:
            holder[key] = rng.choice(alike)


def odd_request(seed):
    rng = random.Random(seed)
    path, body = copy.deepcopy(rng.choice(VALID))
    if rng.random() < 0.05:
        raw = json.dumps(body).encode()
        at = rng.randrange(len(raw))
        return path, raw[:at] + rng.randbytes(rng.randrange(2)) + rng.choice([b"", raw[at + 1 :]])
    for _ in range(rng.choice([1, 1, 2])):
        change(body, rng)
    if body.get("max_tokens") is None:
        body["stop_token_ids"] = list(range(VOCAB_SIZE // 2))  # Or it would fill the context.
    return path, json.dumps(body).encode()


async def test_odd_requests_cause_no_server_error_no_death_and_no_leak(servers):
    small = {"max_model_len": 512, "num_kv_blocks": 200, "check_invariants": False}
    prefill = await servers.worker("prefill", **small)
    decode = await servers.worker("decode", prefill=[prefill], **small)
    gateway = await servers.gateway(decode, prefill, **small)
    seeds, statuses, faults = iter(range(NUM_REQUESTS)), Counter(), []

    async def send_some():
        for seed in seeds:
            path, raw = odd_request(seed)
            client = [gateway, gateway, decode, prefill][seed % 4]
            async with client.http.post(path, data=raw) as response:
                status, text = response.status, await response.text()
            statuses[status] += 1
            if status not in (200, 400, 404) or bool(ERROR.search(text)) != (status != 200):
                faults.append((seed, status, text[-300:], raw[:1000]))

    await asyncio.gather(*(send_some() for _ in range(16)))
    assert faults == []
    assert min(statuses[200], statuses[400]) > NUM_REQUESTS / 4, statuses
    assert (await gateway.idle())["decode-0"]["handoffs"]["completed"] > 0
    for client in (gateway, decode, prefill):
        assert await client.is_healthy()
        assert (await client.state())["gateway"]["streams"] == 0
