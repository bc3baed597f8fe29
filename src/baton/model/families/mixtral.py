"""Mixtral: Mistral with a mixture of experts in every layer."""

from dataclasses import replace

from baton.model import builders as build
from baton.model.spec import ModelSpec, TensorNames

ARCHITECTURES = ("MixtralForCausalLM",)

NAMES = TensorNames(
    renames=(
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.w1\.", ".gate_proj."),
        (r"\.w2\.", ".down_proj."),
        (r"\.w3\.", ".up_proj."),
    )
)


def describe(config: build.Config) -> ModelSpec:
    attention = build.attention(config, window=config.sliding_window)
    layer = build.layer(config, attention, build.experts(config, config.intermediate_size))
    return replace(build.model(config, [layer] * config.num_hidden_layers), names=NAMES)
