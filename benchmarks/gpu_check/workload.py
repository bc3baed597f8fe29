"""The model and the steps that are timed, and the least that they must compute and read."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from baton.model.checkpoint import Checkpoint
from baton.model.config import read_config
from baton.model.part_specs import ExpertsSpec
from baton.model.spec import ModelSpec


@dataclass(frozen=True)
class Workload:
    config: dict[str, Any]  # as in config.json
    prompt_lengths: tuple[int, ...]  # each is prefilled alone, in one step
    batch_sizes: tuple[int, ...]
    contexts: tuple[int, ...]  # the tokens that each sequence has when decoding starts
    num_prefills: int
    num_decodes: int

    def model_spec(self) -> ModelSpec:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(self.config))
            return read_config(Checkpoint.find(folder))

    def prompts(self, count: int, length: int) -> Tensor:
        generator = torch.Generator().manual_seed(length)
        return torch.randint(self.config["vocab_size"], (count, length), generator=generator)


@dataclass(frozen=True)
class Timings:
    """Seconds for a step, by prompt length, and by context and batch size."""

    prefill: dict[int, float]
    decode: dict[tuple[int, int], float]


LLAMA_8B = Workload(
    config={
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    prompt_lengths=(512, 2048, 8192),
    batch_sizes=(1, 32, 128),
    contexts=(256, 1024),
    num_prefills=7,
    num_decodes=40,
)

_TINY_SHAPE = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.16,  # Logits as spread as the large model's.
}
TINY = Workload(LLAMA_8B.config | _TINY_SHAPE, (8,), (1, 2), (4,), num_prefills=1, num_decodes=1)

QWEN3_30B = Workload(
    config={
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 40960,
    },
    prompt_lengths=(),
    batch_sizes=(1, 32),
    contexts=(256,),
    num_prefills=0,
    num_decodes=100,
)
_FEW_EXPERTS = {"moe_intermediate_size": 16, "num_experts": 3, "num_experts_per_tok": 2}
TINY_EXPERTS = Workload(
    QWEN3_30B.config | _TINY_SHAPE | _FEW_EXPERTS | {"head_dim": 16}, (), (1,), (2,), 0, 1
)


def prefill_flops(spec: ModelSpec, num_tokens: int) -> int:
    """The matrix products, with the causal half of attention and the logits of one token."""
    query_width = sum(mixer.output.num_inputs for mixer in spec.mixers)
    products = num_tokens * _layer_parameters(spec) + spec.vocab_size * spec.hidden_size
    return 2 * (products + num_tokens**2 * query_width)


def decode_bytes(spec: ModelSpec, num_cached_tokens: int) -> int:
    """The weights but for the embedding, and the KV of all sequences, at two bytes each."""
    weight_bytes = 2 * (_layer_parameters(spec) + spec.vocab_size * spec.hidden_size)
    return weight_bytes + num_cached_tokens * spec.cache("bfloat16").bytes_per_token


def _layer_parameters(spec: ModelSpec) -> int:
    """Of a mixture of experts, only the router and the experts that one token uses count."""
    parts = (part for layer in spec.layers for part in layer.parts if isinstance(part, ExpertsSpec))
    active = sum(p.hidden_size * (p.num_experts + 3 * p.width * p.routing.top_k) for p in parts)
    return active + sum(outputs * inputs for outputs, inputs in spec.adaptable_shapes().values())
