"""Builds the parts that Gemma 4 has introduced."""

from dataclasses import replace

from baton.errors import Unsupported
from baton.model import builders as build
from baton.model.part_specs import AttentionSpec, BlockSpec, LayerInputSpec
from baton.model.spec import LayerInputsSpec
from baton.model.tensor_specs import Split

ACTIVATION = "hidden_activation"


def attention(whole: build.Config, index: int) -> AttentionSpec:
    """Each of the last layers reads the KV of the last layer of its kind that has any."""
    config, kinds, window = (
        whole.per_layer_config[index],
        whole.layer_types,
        build.windows(whole)[index],
    )
    spec = build.attention(
        config,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        window=window,
        rope=whole.rope_parameters[kinds[index]],
        may_rotate_partly=whole.rope_parameters[kinds[index]]["rope_type"] == "proportional",
    )
    query_norm, key_norm = build.query_key_norms(config, spec.head_dim, spec.head_dim)
    plain_norm = build.norm(config, None, spec.head_dim)
    if index < (num_writing := len(kinds) - whole.num_kv_shared_layers):
        has_values = bool(window or not config.attention_k_eq_v)
        spec = replace(spec, has_values=has_values, value_norm=plain_norm)
    elif sources := [i for i in range(num_writing) if kinds[i] == kinds[index]]:
        spec, key_norm = replace(spec, kv_layer=sources[-1]), plain_norm
    else:
        raise Unsupported(f"num_kv_shared_layers that leaves no KV for {kinds[index]}")
    count = 1 if spec.kv_layer is not None else 2 + spec.has_values
    qkv = replace(spec.qkv, projections=spec.qkv.projections[:count])
    return replace(spec, qkv=qkv, scale=1.0, head_norms=(query_norm, key_norm))


def experts(config: build.Config) -> BlockSpec:
    config.num_local_experts, config.num_experts_per_tok = config.num_experts, config.top_k_experts
    experts = replace(
        build.experts(config, config.moe_intermediate_size, ACTIVATION),
        router_norm=replace(build.norm(config, "router.norm"), factor=config.hidden_size**-0.5),
        expert_norm=build.norm(config, "pre_feedforward_layernorm_2"),
        scales="router.per_expert_scale",
    )
    return BlockSpec(None, experts, build.norm(config, "post_feedforward_layernorm_2"))


def layer_inputs(config: build.Config) -> LayerInputsSpec:
    if config.vocab_size_per_layer_input != config.vocab_size:
        raise Unsupported(f"vocab_size_per_layer_input {config.vocab_size_per_layer_input}")
    width = config.hidden_size_per_layer_input
    outputs = {"model.per_layer_model_projection": config.num_hidden_layers * width}
    return LayerInputsSpec(
        "model.embed_tokens_per_layer",
        build.linear(outputs, config.hidden_size, False, Split.NOTHING),
        build.norm(config, "model.per_layer_projection_norm", width),
    )


def layer_input(config: build.Config) -> BlockSpec:
    hidden, width = config.hidden_size, config.hidden_size_per_layer_input
    part = LayerInputSpec(
        gate=build.linear({"per_layer_input_gate": width}, hidden, False, Split.NOTHING),
        down=build.linear({"per_layer_projection": hidden}, width, False, Split.NOTHING),
        activation=build.activation(config, ACTIVATION),
    )
    return BlockSpec(None, part, build.norm(config, "post_per_layer_input_norm"))
