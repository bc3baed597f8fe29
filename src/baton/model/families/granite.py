"""Granite: Llama with four multipliers."""

from dataclasses import replace

from baton.model import builders as build
from baton.model.part_specs import AttentionSpec, MixerSpec, PartSpec
from baton.model.spec import ModelSpec

ARCHITECTURES = ("GraniteForCausalLM",)


def describe(config: build.Config) -> ModelSpec:
    return describe_with(config, build.mlp(config, bias=config.mlp_bias))


def attention(config: build.Config, *, has_rope: bool = True) -> AttentionSpec:
    bias = config.attention_bias
    spec = build.attention(config, qkv_bias=bias, output_bias=bias, has_rope=has_rope)
    return replace(spec, scale=float(config.attention_multiplier))


def describe_with(
    config: build.Config, ffn: PartSpec, mixers: list[MixerSpec] | None = None
) -> ModelSpec:
    mixers = mixers or [attention(config)] * config.num_hidden_layers
    return replace(
        build.model(config, (build.layer(config, mixer, ffn) for mixer in mixers)),
        embedding_scale=float(config.embedding_multiplier),
        residual_scale=float(config.residual_multiplier),
        logit_divisor=float(config.logits_scaling),
    )
