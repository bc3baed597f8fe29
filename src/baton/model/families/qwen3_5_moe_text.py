"""Qwen3.5's mixtures of experts."""

from baton.model import builders as build
from baton.model.families import qwen3_next
from baton.model.spec import ModelSpec

ARCHITECTURES = ("Qwen3_5MoeForCausalLM",)


def describe(config: build.Config) -> ModelSpec:
    ffns = [qwen3_next.experts(config, renormalize=True)] * config.num_hidden_layers
    return qwen3_next.describe_with(config, ffns, is_interleaved=False)
