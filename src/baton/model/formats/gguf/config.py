"""Turns a GGUF file's metadata into the config.json that the model was converted from.

An option that is set and that nothing here reads is refused by name.
"""

import math
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

from baton.errors import SetupError, Unsupported
from baton.model.formats.gguf.file import GgufFile

Config = dict[str, Any]

ROPE_DIVISORS = "rope_freqs.weight"
"""Llama 3's rope scaling is saved as a tensor, with the divisor of each frequency."""


@dataclass(frozen=True)
class Architecture:
    model_type: str
    options: dict[str, str] = field(default_factory=dict)  # config.json's name for each key
    pairs_neighbours: bool = False  # Rotation pairs elements 2i and 2i + 1, not the two halves.


_EXPERTS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
ARCHITECTURES = {
    "llama": Architecture("llama", _EXPERTS, pairs_neighbours=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture(
        "qwen3_moe", _EXPERTS | {"expert_feed_forward_length": "moe_intermediate_size"}
    ),
    "granite": Architecture("granite", _MULTIPLIERS, pairs_neighbours=True),
    "granitemoe": Architecture("granitemoe", _EXPERTS | _MULTIPLIERS, pairs_neighbours=True),
    "gemma3": Architecture("gemma3_text"),
}

_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p"}
_SAMPLING |= {"penalty_repeat": "repetition_penalty"}
_GEMMA_27B_LAYERS = 62


class _Options:
    """The keys under the architecture's name."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self._file, self.prefix = file, f"{architecture}."
        self.unread = {key for key in file.metadata if key.startswith(self.prefix)}

    def get(self, key: str, kind: type, default: Any = ...) -> Any:
        self.unread.discard(self.prefix + key)
        value = self._file.get(self.prefix + key, kind, default)
        if isinstance(value, float) and not 0 <= value < math.inf:
            raise Unsupported(f"{self.prefix}{key} {value}")
        return value

    def get_positive(self, key: str, kind: type, default: Any = ...) -> Any:
        if (value := self.get(key, kind, default)) <= 0:
            raise Unsupported(f"{self.prefix}{key} {value}")
        return value

    def expect(self, key: str, value: object) -> None:
        if (found := self.get(key, type(value), value)) != value:
            raise Unsupported(f"{self.prefix}{key} {found}")


def find_architecture(file: GgufFile) -> Architecture:
    if (kind := file.get("general.type", str, "model")) != "model":
        raise SetupError(f"It is a file of the type {kind!r:.80}, and not a model.")
    if (name := file.get("general.architecture", str)) not in ARCHITECTURES:
        raise SetupError(
            f"architecture {name!r:.80} is not supported in GGUF; Baton reads these: "
            f"{', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[name]


def make_config(file: GgufFile) -> Config:
    architecture = find_architecture(file)
    options = _Options(file, file.metadata["general.architecture"])
    config = {"model_type": architecture.model_type, **_read_sizes(file, options)}
    config["rms_norm_eps"] = _shortest(options.get("attention.layer_norm_rms_epsilon", float))
    config["rope_parameters"] = _read_rope(options, config["max_position_embeddings"])
    for key, name in architecture.options.items():
        if value := options.get(key, float, None):
            config[name] = _shortest(value)
    if "num_local_experts" in config:
        options.get_positive("expert_used_count", int)
    if ROPE_DIVISORS in file.tensors:
        config["rope_divisors"] = _read_divisors(file, config["head_dim"])
    if architecture.model_type == "llama" and "num_local_experts" in config:
        config["model_type"] = "mixtral"
    elif architecture.model_type == "qwen3_moe":
        config["norm_topk_prob"] = True
    elif architecture.model_type == "gemma3_text":
        config |= _describe_gemma(options, config)
    config["attention_bias"] = "blk.0.attn_output.bias" in file.tensors
    config["mlp_bias"] = "blk.0.ffn_down.bias" in file.tensors
    options.expect("attention.causal", True)
    for key in sorted(options.unread):
        if file.metadata[key]:
            raise Unsupported(f"{key!r:.80}")
    return config


def make_sampling_defaults(file: GgufFile) -> Config:
    values = {name: file.get(f"general.sampling.{k}", float, None) for k, name in _SAMPLING.items()}
    return {name: _shortest(value) for name, value in values.items() if value is not None}


def _read_sizes(file: GgufFile, options: _Options) -> Config:
    """The sizes that decide how long a spec takes to build are checked against the tensors here."""
    hidden_size = options.get("embedding_length", int)
    num_heads, num_layers = (
        options.get("attention.head_count", int),
        options.get("block_count", int),
    )
    head_dim = options.get("attention.key_length", int, hidden_size // (num_heads or 1))
    options.expect("attention.value_length", head_dim)
    options.expect("rope.dimension_count", head_dim)
    options.get("vocab_size", int, None)  # The embedding has the true size.
    embedding, queries = (_shape_of(file, name) for name in ("token_embd", "blk.0.attn_q"))
    if queries != (num_heads * head_dim, hidden_size) or num_heads < 1:
        raise SetupError(
            f"Its blk.0.attn_q.weight has shape {list(queries)}, but its metadata gives "
            f"{num_heads} heads of {head_dim} and a width of {hidden_size}."
        )
    blocks = {match[1] for name in file.tensors if (match := re.match(r"blk\.(\d+)\.", name))}
    if len(blocks) != num_layers:
        raise SetupError(f"It has tensors for {len(blocks)} layers, and not for {num_layers}.")
    if (max_positions := options.get("context_length", int)) < 2:
        raise Unsupported(f"{options.prefix}context_length {max_positions}")
    return {
        "vocab_size": embedding[0],
        "hidden_size": hidden_size,
        "intermediate_size": options.get("feed_forward_length", int),
        "num_hidden_layers": num_layers,
        "num_attention_heads": num_heads,
        "num_key_value_heads": options.get("attention.head_count_kv", int, num_heads),
        "head_dim": head_dim,
        "max_position_embeddings": max_positions,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _read_rope(options: _Options, max_positions: int) -> Config:
    theta = float(options.get_positive("rope.freq_base", float, 1e4))
    rope = {"rope_type": "default", "rope_theta": theta}
    kind = options.get("rope.scaling.type", str, "linear")
    factor = options.get("rope.scaling.factor", float, options.get("rope.scale_linear", float, 1))
    context = options.get("rope.scaling.original_context_length", int, max_positions)
    options.get("rope.scaling.finetuned", bool, None)  # It is only a remark.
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


def _describe_gemma(options: _Options, config: Config) -> Config:
    """What the file leaves out is what the published Gemma 3 models have."""
    num_layers, window = (
        config["num_hidden_layers"],
        options.get("attention.sliding_window", int, 0),
    )
    pattern = options.get("attention.sliding_window_pattern", object, 6)
    if not isinstance(pattern, list):
        period = options.get("attention.sliding_window_pattern", int, 6)
        pattern = [not period or (i + 1) % period for i in range(num_layers)]
    local_theta = float(options.get_positive("rope.freq_base_swa", float, 1e4))
    mean_head_dim = config["hidden_size"] // config["num_attention_heads"]
    return {
        "sliding_window": window or None,
        "layer_types": ["sliding_attention" if window and s else "full_attention" for s in pattern],
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": {"rope_type": "default", "rope_theta": local_theta},
        },
        "query_pre_attn_scalar": (
            mean_head_dim if num_layers == _GEMMA_27B_LAYERS else config["head_dim"]
        ),
    }


def _shape_of(file: GgufFile, name: str) -> tuple[int, ...]:
    if (info := file.tensors.get(f"{name}.weight")) is None:
        raise SetupError(f"It has no tensor {name}.weight.")
    return info.shape


def _shortest(value: float) -> float:
    """A float32 as it was written before the conversion, such as 0.7 for 0.699999988."""
    return value if isinstance(value, int) else float(f"{value:.7g}")
