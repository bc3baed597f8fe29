"""Mistral: Llama without biases, and with a sliding window."""

from baton.model import builders as build
from baton.model.spec import ModelSpec

ARCHITECTURES = ("MistralForCausalLM",)


def describe(config: build.Config) -> ModelSpec:
    mixers = (build.attention(config, window=window) for window in build.windows(config))
    return build.model(config, (build.layer(config, mixer, build.mlp(config)) for mixer in mixers))
