"""Memory, handoff bytes and reuse, on random weights in the layer patterns of published models.

    python -m benchmarks.caches [NAME ...]
    python -m benchmarks.caches --write-qwen FOLDER

The caches have their published sizes, and all else is small, so that a long prompt takes seconds.
The second form writes a random model with all of Qwen3.5-0.8B's sizes, for `benchmarks.layouts`.
"""

import argparse
import asyncio
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from baton.model.checkpoint import Checkpoint
from baton.model.config import read_config
from tests.client import Client, completion, eventually, token_prompt
from tests.commands import serve
from tests.tiny import REAL_MODEL, write_checkpoint

LENGTH, NUM_TURNS = 8192, 10


def layers(count: int, period: int, usual: str) -> dict:
    kinds = [usual if (i + 1) % period else "full_attention" for i in range(count)]
    return {"num_hidden_layers": count, "layer_types": kinds}


def heads(count: int, size: int) -> dict:
    return {"num_attention_heads": count, "num_key_value_heads": count, "head_dim": size}


QWEN = layers(24, 4, "linear_attention") | heads(2, 256)
QWEN |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
QWEN |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
MODELS = {
    "Qwen3.5-0.8B": ("qwen3_5_text", QWEN),
    "Gemma-3-1B": (
        "gemma3_text",
        layers(26, 6, "sliding_attention") | heads(1, 256) | {"sliding_window": 512},
    ),
    "gpt-oss-20b": (
        "gpt_oss",
        layers(24, 2, "sliding_attention") | heads(8, 64) | {"sliding_window": 128},
    ),
    "GLM-4.7-Flash": (
        "glm4_moe_lite",
        {"num_hidden_layers": 47, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
        | {"num_attention_heads": 1, "num_key_value_heads": 1},
    ),
}


def count_needed(folder: Path, length: int) -> int:
    spec = read_config(Checkpoint.find(str(folder))).cache("float16")
    return spec.state_bytes + sum(min(g.window or length, length) * g.num_bytes for g in spec.paged)


async def measure_memory(client: Client, folder: Path) -> str:
    stream = await client.stream(completion(token_prompt(LENGTH), 500)).started(within_s=600)

    async def is_past_the_snapshot() -> bool:  # For one step, a sequence also holds that.
        return len(stream.token_ids) > 2

    await eventually(is_past_the_snapshot)
    await client.post("/pause_generation", {"mode": "in_place"})
    worker = (await client.workers(detail=True))["decode-0"]
    block_bytes, length = worker["cache"]["block_bytes"], worker["detail"][0]["tokens"]["known"]
    await stream.leave()
    await client.post("/continue_generation")
    held, sent = worker["blocks"]["held"] * block_bytes, worker["cache"]["received"] * block_bytes
    needed = count_needed(folder, LENGTH)
    return (
        f"needs {needed / 1e6:.1f} MB, holds {held / count_needed(folder, length):.3f}x, "
        f"gets {sent / needed:.3f}x"
    )


async def measure_chat(client: Client) -> str:
    """The new tokens of a turn are the last reply and the next message."""
    prompt, num_before, excess = token_prompt(300, 1), 0, []
    for turn in range(NUM_TURNS):
        prompt = prompt + token_prompt(70 + turn, turn + 2)
        answer = await client.post("/v1/completions", completion(prompt, 50))
        excess.append(num_before - answer["usage"]["prompt_tokens_details"]["cached_tokens"])
        num_before, prompt = len(prompt), prompt + answer["choices"][0]["token_ids"]
    return f"a turn computes at most {max(excess)} tokens beyond its new ones"


async def measure(name: str) -> None:
    family, options = MODELS[name]
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_checkpoint(
            Path(scratch), family, max_position_embeddings=2 * LENGTH, **options
        )
        async with serve(folder, "--weight-cache-size", 0) as (_, client):
            print(
                f"{name}: {await measure_memory(client, folder)}; {await measure_chat(client)}",
                flush=True,
            )


def write_qwen(folder: Path) -> None:
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8}
    config = AutoConfig.for_model("qwen3_5_text", **QWEN | sizes, tie_word_embeddings=True)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(REAL_MODEL).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=MODELS)
    parser.add_argument("--write-qwen", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    if arguments.write_qwen:
        write_qwen(arguments.write_qwen)
    else:
        for name in arguments.names:
            asyncio.run(measure(name))


if __name__ == "__main__":
    main()
