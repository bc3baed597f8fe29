"""Qwen3: Llama with a norm on each query head and each key head."""

from baton.model import builders as build
from baton.model.part_specs import AttentionSpec
from baton.model.spec import ModelSpec

ARCHITECTURES = ("Qwen3ForCausalLM",)


def attention(config: build.Config, window: int | None) -> AttentionSpec:
    bias = config.attention_bias
    return build.attention(config, qkv_bias=bias, output_bias=bias, window=window, head_norms=True)


def describe(config: build.Config) -> ModelSpec:
    mixers = (attention(config, window) for window in build.windows(config))
    return build.model(config, (build.layer(config, mixer, build.mlp(config)) for mixer in mixers))
