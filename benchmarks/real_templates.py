"""Checks the tool formats and the fitting of conversations on published chat templates.

    python -m benchmarks.real_templates FOLDER [--seeds 300]

FOLDER is `models/templates` in llama.cpp's source. A call that a template renders must parse back
to itself, whole and in pieces, and random conversations must lose no text. Exits with 1 on a miss.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from itertools import takewhile
from operator import eq
from pathlib import Path

from baton.api.conversation import Conversation
from baton.api.errors import ApiError
from baton.api.markup.assistant import AssistantParser
from baton.api.markup.formats import TOOL_FORMATS
from baton.api.output import ToolCall
from tests.api.calls import ARGUMENTS, TOOL, random_conversation
from tests.api.conftest import Model
from tests.tiny import write_checkpoint

EXPECTED = {
    "deepseek_v3": ["deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"],
    "deepseek_v31": ["deepseek-ai-DeepSeek-V3.1"],
    "deepseek_v32": ["deepseek-ai-DeepSeek-V3.2"],
    "deepseek_v4": ["deepseek-ai-DeepSeek-V4"],
    "gemma4": ["google-gemma-4-31B-it"],
    "glm45": ["GLM-4.6"],
    "glm47": ["GLM-4.7-Flash"],
    "granite": ["ibm-granite-granite-3.3-2B-Instruct"],
    "hermes": [
        *("Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B", "HuggingFaceTB-SmolLM3-3B"),
        *("ibm-granite-granite-4.0", "microsoft-Phi-3.5-mini-instruct", "google-gemma-2-2b-it"),
    ],
    "kimi_k2": ["moonshotai-Kimi-K2", "Kimi-K2-Instruct", "Kimi-K2-Thinking"],
    "lfm2": ["LFM2-8B-A1B", "LFM2.5-Instruct", "LFM2.5-8B-A1B"],
    "llama3_json": ["meta-llama-Llama-3.1-8B-Instruct", "meta-llama-Llama-3.2-3B-Instruct"],
    "minimax_m2": ["MiniMax-M2"],
    "mistral": [
        *("mistralai-Mistral-Nemo-Instruct-2407", "Mistral-Small-3.2-24B-Instruct-2506"),
        "mistralai-Ministral-3-14B-Reasoning-2512",
    ],
    "nemotron": ["NVIDIA-Nemotron-Nano-v2"],
    "openai": ["openai-gpt-oss-120b"],
    "qwen3_coder": ["Qwen3-Coder", "Qwen3.5-4B", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"],
}
USER = {"role": "user", "content": "Go."}


def render(model: Model, **body: object) -> str:
    return model.served.template.render(Conversation.model_validate(body))


def parses_back(model: Model) -> bool:
    call = {"id": "a23456789", "function": {"name": "all", "arguments": ARGUMENTS}}
    turn = [{"role": "assistant", "tool_calls": [call]}]
    turn.append({"role": "tool", "tool_call_id": call["id"], "content": "Done."})
    prompt, whole = (render(model, messages=[USER, *more], tools=[TOOL]) for more in ([], turn))
    asked, after = (text.rpartition(USER["content"])[2] for text in (prompt, whole))
    # The two may part within a marker, so the reply is read from the last white space or tag on.
    shared = after[: sum(takewhile(bool, map(eq, asked, after)))]
    reply = after[max(shared.rfind(end) + 1 for end in ">]\n ") :].partition("Done.")[0]
    config = model.prepare(messages=[USER], tools=[TOOL]).parser_config
    config = type(config)(**vars(config) | {"is_thinking": False})
    for size in (len(reply), 1, 2, 3, 5, 8):
        parser = AssistantParser(config)
        pieces = [reply[start : start + size] for start in range(0, len(reply), size)]
        events = [event for piece in pieces for event in parser.push(piece)] + parser.end()
        calls = [(e.name, json.loads(e.arguments)) for e in events if isinstance(e, ToolCall)]
        if calls != [("all", ARGUMENTS)]:
            print(f"{reply!r} gives {calls}")
            return False
    return True


def find_losses(model: Model, num_seeds: int) -> Counter[str]:
    losses: Counter[str] = Counter()
    for seed in range(num_seeds):
        body, words = random_conversation(seed)
        try:
            prompt = render(model, **body)
            losses["lost text"] += not all(word in prompt for word in words)
        except ApiError as error:
            losses[str(error)] += 1
    return +losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=300)
    arguments, is_good = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = write_checkpoint(Path(scratch), max_position_embeddings=65536)
        for name, file in ((name, file) for name, files in EXPECTED.items() for file in files):
            model = Model(checkpoint, chat_template=str(arguments.folder / f"{file}.jinja"))
            problems = dict(find_losses(model, arguments.seeds))
            if model.served.template.tool_format is not TOOL_FORMATS[name]:
                problems["has another format"] = 1
            if not parses_back(model):
                problems["does not parse back"] = 1
            print(f"{file} ({name}): {problems or 'good'}", flush=True)
            is_good &= not problems
    sys.exit(not is_good)


if __name__ == "__main__":
    main()
