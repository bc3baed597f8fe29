"""gpt-oss: experts with biases and a clipped activation, and attention with sinks."""

from dataclasses import replace

from baton.kernels.options import Activation
from baton.model import builders as build
from baton.model.spec import ModelSpec, TensorNames

ARCHITECTURES = ("GptOssForCausalLM",)


def describe(config: build.Config) -> ModelSpec:
    activation = Activation(alpha=config.swiglu_alpha, offset=1.0, limit=float(config.swiglu_limit))
    experts = build.experts(config, config.intermediate_size)
    experts = replace(experts, activation=activation, has_biases=True, is_input_major=True)
    bias, layers = config.attention_bias, []
    for window in build.windows(config):
        attention = build.attention(config, qkv_bias=bias, output_bias=bias, window=window)
        layers.append(build.layer(config, replace(attention, sinks="self_attn.sinks"), experts))
    names = TensorNames(renames=((r"\.mlp\.router\.", ".mlp.gate."),))
    return replace(build.model(config, layers), names=names)
