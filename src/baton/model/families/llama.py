"""Llama, and the models that share its code, such as SmolLM2."""

from baton.model import builders as build
from baton.model.spec import ModelSpec

ARCHITECTURES = ("LlamaForCausalLM",)


def describe(config: build.Config) -> ModelSpec:
    bias = config.attention_bias
    attention = build.attention(config, qkv_bias=bias, output_bias=bias)
    layer = build.layer(config, attention, build.mlp(config, bias=config.mlp_bias))
    return build.model(config, [layer] * config.num_hidden_layers)
