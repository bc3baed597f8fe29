"""Granite: Llama with four multipliers."""

from dataclasses import replace

from baton.model import builders as build
from baton.model.spec import ExpertsSpec, MlpSpec, ModelSpec

ARCHITECTURES = ("GraniteForCausalLM",)


def describe(config: build.Config) -> ModelSpec:
    return describe_with(config, build.mlp(config, bias=config.mlp_bias))


def describe_with(config: build.Config, ffn: MlpSpec | ExpertsSpec) -> ModelSpec:
    bias = config.attention_bias
    attention = build.attention(config, qkv_bias=bias, output_bias=bias)
    layer = build.layer(config, replace(attention, scale=float(config.attention_multiplier)), ffn)
    return replace(
        build.model(config, [layer] * config.num_hidden_layers),
        embedding_scale=float(config.embedding_multiplier),
        residual_scale=float(config.residual_multiplier),
        logit_divisor=float(config.logits_scaling),
    )
