"""Gemma 2: norms before and after each part, and soft caps on the scores and on the logits."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from baton.model import builders as build
from baton.model.part_specs import AttentionSpec, BlockSpec
from baton.model.spec import LayerSpec, ModelSpec

ARCHITECTURES = ("Gemma2ForCausalLM",)
OPTIONS = ("attn_logit_softcapping", "final_logit_softcapping")

NORM_OFFSET = 1.0  # Gemma stores each norm's gain minus one.


def describe(config: build.Config) -> ModelSpec:
    soft_cap, logit_cap = (float(getattr(config, name) or 0) or None for name in OPTIONS)
    mixers = (replace(attention(config, w), soft_cap=soft_cap) for w in build.windows(config))
    return replace(model(config, mixers), logit_cap=logit_cap)


def attention(
    config: build.Config, window: int | None, rope: dict[str, Any] | None = None
) -> AttentionSpec:
    bias = config.attention_bias
    plain = build.attention(config, qkv_bias=bias, output_bias=bias, window=window, rope=rope)
    return replace(plain, scale=config.query_pre_attn_scalar**-0.5)


def model(config: build.Config, mixers: Iterable[AttentionSpec]) -> ModelSpec:
    norm = partial(build.norm, config, offset=NORM_OFFSET)
    mlp = build.mlp(config, activation_option="hidden_activation")
    ffn = BlockSpec(norm("pre_feedforward_layernorm"), mlp, norm("post_feedforward_layernorm"))
    before, after = norm("input_layernorm"), norm("post_attention_layernorm")
    spec = build.model(config, (LayerSpec((BlockSpec(before, m, after), ffn)) for m in mixers))
    return replace(spec, final_norm=norm("model.norm"), embedding_scale=config.hidden_size**0.5)
