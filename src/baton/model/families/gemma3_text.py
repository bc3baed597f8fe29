"""Gemma 3: norms before and after each part, and other rotary positions in windowed layers."""

from dataclasses import replace
from functools import partial

from baton.model import builders as build
from baton.model.part_specs import BlockSpec
from baton.model.spec import LayerSpec, ModelSpec
from baton.model.tensor_specs import NormSpec

ARCHITECTURES = ("Gemma3ForCausalLM",)

_NORM_OFFSET = 1.0  # Gemma stores each norm's gain minus one.


def describe(config: build.Config) -> ModelSpec:
    kinds = zip(config.layer_types, build.windows(config), strict=True)
    spec = build.model(config, (_layer(config, kind, window) for kind, window in kinds))
    final_norm = _norm(config, "model.norm")
    return replace(spec, final_norm=final_norm, embedding_scale=config.hidden_size**0.5)


def _layer(config: build.Config, kind: str, window: int | None) -> LayerSpec:
    bias, rope, head_dim = config.attention_bias, config.rope_parameters[kind], config.head_dim
    attention = replace(
        build.attention(config, qkv_bias=bias, output_bias=bias, window=window, rope=rope),
        scale=config.query_pre_attn_scalar**-0.5,
        head_norms=build.query_key_norms(config, head_dim, head_dim, _NORM_OFFSET),
    )
    mlp, norm = build.mlp(config, activation_option="hidden_activation"), partial(_norm, config)
    mixer = BlockSpec(norm("input_layernorm"), attention, norm("post_attention_layernorm"))
    ffn = BlockSpec(norm("pre_feedforward_layernorm"), mlp, norm("post_feedforward_layernorm"))
    return LayerSpec((mixer, ffn))


def _norm(config: build.Config, name: str) -> NormSpec:
    return build.norm(config, name, offset=_NORM_OFFSET)
