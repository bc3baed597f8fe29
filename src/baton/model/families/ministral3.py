"""Ministral 3: Mistral with YaRN, whose queries grow beyond the original context."""

from dataclasses import replace

from baton.model import builders as build
from baton.model.spec import ModelSpec

ARCHITECTURES = ("Ministral3ForCausalLM",)


def describe(config: build.Config) -> ModelSpec:
    rope = config.rope_parameters
    growth = float(rope["llama_4_scaling_beta"]), rope["original_max_position_embeddings"]
    attention = replace(build.attention(config, window=config.sliding_window), query_growth=growth)
    layer = build.layer(config, attention, build.mlp(config))
    return build.model(config, [layer] * config.num_hidden_layers)
