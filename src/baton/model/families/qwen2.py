"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from baton.model import builders as build
from baton.model.spec import ModelSpec

ARCHITECTURES = ("Qwen2ForCausalLM",)


def describe(config: build.Config) -> ModelSpec:
    mixers = (build.attention(config, qkv_bias=True, window=w) for w in build.windows(config))
    return build.model(config, (build.layer(config, mixer, build.mlp(config)) for mixer in mixers))
