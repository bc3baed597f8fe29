"""A tool with arguments of every kind, and random conversations that use tools."""

import random
from itertools import count

ARGUMENTS = {
    "text": ' a "b"\n\t</parameter> </arg_value> é 🏃 {x}, ',
    "digits": "12",
    "unit": "km",
    "count": 3,
    "share": -0.5,
    "is_set": True,
    "note": None,
    "day": "2026-01-02",
    "stops": [{"at": "A", "by": [1, False]}],
}
SCHEMA = {
    "type": "object",
    "properties": {
        name: schema | {"description": "It matters."}
        for name, schema in {
            "text": {"type": "string"},
            "digits": {"type": "string"},
            "unit": {"type": "string", "enum": ["km", "kmh"]},
            "count": {"type": "integer", "minimum": 1},
            "share": {"type": "number"},
            "is_set": {"type": "boolean"},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "day": {"type": "string", "format": "date"},
            "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}},
        }.items()
    },
    "required": ["unit", "count"],
    "$defs": {"stop": {"type": "object", "required": ["at"]}},
}
TOOL = {
    "type": "function",
    "function": {"name": "all", "description": "Does.", "parameters": SCHEMA},
}


def random_conversation(seed):
    """A body's `messages` and `tools`, and the words that the prompt must have."""
    rng, numbers, words, messages = random.Random(seed), count(), [], []

    def word():
        words.append(f"word{next(numbers)}z")
        return words[-1]

    for _ in range(rng.randint(1, 6)):
        role = rng.choice(
            ["system", "developer", "user", "user", "user", "assistant", "call", "call"]
        )
        if role != "call":
            messages.append({"role": role, "content": word()})
            continue
        calls = [
            {
                "id": f"call_{next(numbers)}",
                "function": {"name": "all", "arguments": {"text": word()}},
            }
            for _ in range(rng.randint(1, 2))
        ]
        text = word() if rng.random() < 0.5 else None
        thought = rng.choice([None, "So."])
        messages.append(
            {
                "role": "assistant",
                "content": text,
                "reasoning_content": thought,
                "tool_calls": calls,
            }
        )
        messages += [{"role": "tool", "tool_call_id": c["id"], "content": word()} for c in calls]
    tools = rng.choice([[], [TOOL]])
    return {"messages": messages, "tools": tools}, words + ["Does."] * len(tools)
