"""Turns a GGUF file's metadata into the config.json that the model was converted from.

An option that is set and that nothing here reads is refused by name.
"""

import re

import numpy as np
from gguf import GGMLQuantizationType

from baton.errors import SetupError, Unsupported
from baton.model.formats.gguf.architectures import find_architecture
from baton.model.formats.gguf.file import GgufFile
from baton.model.formats.gguf.options import Config, Options, shortest

ROPE_DIVISORS = "rope_freqs.weight"
"""Llama 3 and Gemma 4 have their rope scaling in a tensor, with a divisor for each frequency."""

_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p"}
_SAMPLING |= {"penalty_repeat": "repetition_penalty"}


def make_config(file: GgufFile) -> Config:
    architecture, options = find_architecture(file), Options(file)
    config = {"model_type": architecture.model_type, **_read_sizes(file, options)}
    config["rms_norm_eps"] = shortest(options.get("attention.layer_norm_rms_epsilon", float))
    config["rope_parameters"] = _read_rope(options, config["max_position_embeddings"])
    for key, name in architecture.options.items():
        if value := options.get(key, float, None):
            config[name] = shortest(value)
    if options.get("expert_count", int, 0):
        options.get_positive("expert_used_count", int)
    if ROPE_DIVISORS in file.tensors:
        config["rope_divisors"] = _read_divisors(file, config["head_dim"])
    config["attention_bias"] = any(name.endswith(".attn_output.bias") for name in file.tensors)
    config["mlp_bias"] = "blk.0.ffn_down.bias" in file.tensors
    head_dim = config["head_dim"]
    config |= architecture.describe(options, config)
    if f"{options.prefix}rope.dimension_count" in options.unread:
        options.expect("rope.dimension_count", head_dim)
    options.expect("attention.causal", True)
    for key in sorted(options.unread):
        if file.metadata[key]:
            raise Unsupported(f"{key!r:.80}")
    return config


def make_sampling_defaults(file: GgufFile) -> Config:
    values = {name: file.get(f"general.sampling.{k}", float, None) for k, name in _SAMPLING.items()}
    return {name: shortest(value) for name, value in values.items() if value is not None}


def _read_sizes(file: GgufFile, options: Options) -> Config:
    if (embedding := file.tensors.get("token_embd.weight")) is None:
        raise SetupError("It has no tensor token_embd.weight.")
    hidden_size, num_heads = map(options.get_size, ("embedding_length", "attention.head_count"))
    head_dim = options.get_size("attention.key_length", hidden_size // num_heads)
    options.expect("attention.value_length", head_dim)
    options.get("vocab_size", int, None)  # The embedding has the true size.
    blocks = {match[1] for name in file.tensors if (match := re.match(r"blk\.(\d+)\.", name))}
    if len(blocks) != (num_blocks := options.get("block_count", int)):
        raise SetupError(f"It has tensors for {len(blocks)} layers, and not for {num_blocks}.")
    # The last layers may be for multi-token prediction, which Baton does not use.
    num_drafting = options.get("nextn_predict_layers", int, 0)
    if not 0 < (num_layers := num_blocks - num_drafting) <= num_blocks:
        raise Unsupported(f"{options.prefix}nextn_predict_layers {num_drafting}")
    widths = options.get_each("feed_forward_length", num_layers, hidden_size)
    if (max_positions := options.get("context_length", int)) < 2:
        raise Unsupported(f"{options.prefix}context_length {max_positions}")
    return {
        "vocab_size": embedding.shape[0],
        "hidden_size": hidden_size,
        "intermediate_size": widths[0],
        "num_hidden_layers": num_layers,
        "num_attention_heads": num_heads,
        "num_key_value_heads": max(
            options.get_each("attention.head_count_kv", num_layers, num_heads)
        ),
        "head_dim": head_dim,
        "max_position_embeddings": max_positions,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _read_rope(options: Options, max_positions: int) -> Config:
    theta = float(options.get_positive("rope.freq_base", float, 1e4))
    rope = {"rope_type": "default", "rope_theta": theta}
    kind = options.get("rope.scaling.type", str, "linear")
    factor = options.get("rope.scaling.factor", float, options.get("rope.scale_linear", float, 1))
    context = options.get("rope.scaling.original_context_length", int, max_positions)
    options.get("rope.scaling.finetuned", bool, None)  # This key does not affect the model.
    if kind not in ("none", "linear", "yarn"):
        raise Unsupported(f"{options.prefix}rope.scaling.type {kind!r:.80}")
    if kind == "none" or factor in (0, 1):
        return rope
    rope |= {"rope_type": kind, "factor": float(factor)}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = context
        rope["truncate"] = options.get("rope.scaling.yarn_truncate", bool, True)
        # The converter fills this from an option that transformers ignores. llama.cpp does too.
        options.get("rope.scaling.yarn_attn_factor", float, None)
        for name in ("beta_fast", "beta_slow"):
            if value := options.get(f"rope.scaling.yarn_{name}", float, None):
                rope[name] = float(value)
    return rope


def _read_divisors(file: GgufFile, head_dim: int) -> list[float]:
    info = file.tensors[ROPE_DIVISORS]
    if info.type == GGMLQuantizationType.F32 and info.shape == (head_dim // 2,):
        divisors = info.map().view(np.float32)
        if np.isfinite(divisors).all() and divisors.min() > 0:
            return list(divisors.tolist())
    raise SetupError(f"Its {ROPE_DIVISORS} is not {head_dim // 2} positive numbers in F32.")
