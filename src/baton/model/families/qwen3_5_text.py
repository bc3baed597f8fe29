"""Qwen3.5 and its successors: Qwen3-Next with dense MLPs, and with separate projections."""

from baton.model import builders as build
from baton.model.families import qwen3_next
from baton.model.spec import ModelSpec

ARCHITECTURES = ("Qwen3_5ForCausalLM",)


def describe(config: build.Config) -> ModelSpec:
    ffns = [build.mlp(config)] * config.num_hidden_layers
    return qwen3_next.describe_with(config, ffns, is_interleaved=False)
