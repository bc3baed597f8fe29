"""Gemma 4. The small models have an input for each layer, and share KV between layers."""

from dataclasses import replace
from functools import partial

from baton.errors import Unsupported
from baton.model import builders as build
from baton.model.builders import gemma4
from baton.model.part_specs import BlockSpec, SumSpec
from baton.model.spec import LayerSpec, ModelSpec, TensorNames

ARCHITECTURES = ("Gemma4ForCausalLM",)
OPTIONS = ("final_logit_softcapping", "per_layer_config", "use_bidirectional_attention")

_RENAMES = (
    (r"(\.\d+)\.experts\.", r"\1.mlp.experts."),
    (r"\.router\.proj\b", ".mlp.gate"),
    (r"\.router\.scale$", ".router.norm.weight"),
)


def describe(config: build.Config) -> ModelSpec:
    if config.use_bidirectional_attention == "all":  # With "vision", text is causal.
        raise Unsupported("use_bidirectional_attention (bidirectional attention)")
    count, num_shared = config.num_hidden_layers, config.num_kv_shared_layers
    unused = (rf"\.layers\.{i}\.self_attn\.[kv]_" for i in range(count)[count - num_shared :])
    return replace(
        build.model(config, (_layer(config, index) for index in range(count))),
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping and float(config.final_logit_softcapping),
        layer_inputs=gemma4.layer_inputs(config) if config.hidden_size_per_layer_input else None,
        names=TensorNames(_RENAMES, tuple(unused)),
    )


def _layer(whole: build.Config, index: int) -> LayerSpec:
    config, attention = whole.per_layer_config[index], gemma4.attention(whole, index)
    is_wide = config.use_double_wide_mlp and attention.kv_layer is not None
    width, norm = config.intermediate_size * (2 if is_wide else 1), partial(build.norm, config)
    mlp = build.mlp(config, width=width, activation_option=gemma4.ACTIVATION)
    ffn = BlockSpec(norm("pre_feedforward_layernorm"), mlp, norm("post_feedforward_layernorm"))
    if config.enable_moe_block:
        dense = replace(ffn, post_norm=norm("post_feedforward_layernorm_1"))
        ffn = replace(ffn, norm=None, part=SumSpec(blocks=(dense, gemma4.experts(config))))
    blocks = [BlockSpec(norm("input_layernorm"), attention, norm("post_attention_layernorm")), ffn]
    blocks += [gemma4.layer_input(config)] if config.hidden_size_per_layer_input else []
    return LayerSpec((*blocks[:-1], replace(blocks[-1], scalar="layer_scalar")))
