"""SmolLM3: Llama in which some layers have no rotary positions."""

from dataclasses import replace

from baton.model import builders as build
from baton.model.spec import ModelSpec

ARCHITECTURES = ("SmolLM3ForCausalLM",)


def describe(config: build.Config) -> ModelSpec:
    bias, mlp, layers = config.attention_bias, build.mlp(config, bias=config.mlp_bias), []
    for index, window in enumerate(build.windows(config)):
        attention = build.attention(config, qkv_bias=bias, output_bias=bias, window=window)
        if not config.no_rope_layers[index]:  # Despite the name, 1 means that it has rope.
            attention = replace(attention, rope=None)
        layers.append(build.layer(config, attention, mlp))
    return build.model(config, layers)
